"""The manifests, against the API schemas and against each other. `make cluster` runs them on a cluster."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from tests.support.policies import model_for
from tests.support.tools import need_module
from zmqvec.transport.keys import generate
from zmqvec.worker.settings import Settings

need_module("kubernetes_validate")

import kubernetes_validate  # noqa: E402
import yaml  # noqa: E402

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "docker" / "kubernetes"


@pytest.fixture
def manifests():
    files = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
    return {item["kind"]: item for file in files for item in yaml.safe_load_all((FOLDER / file).read_text())}


@pytest.mark.parametrize("version", ["1.30", "1.34"])
def test_manifests_follow_the_api_schemas(manifests, version):
    assert manifests.keys() == {"Service", "Deployment", "PodDisruptionBudget", "Job"}
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, version, strict=True)
        manifest["spec"]["misspelt"] = 1
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(manifest, version, strict=True)


def test_the_service_and_the_budget_select_the_workers(manifests):
    labels = manifests["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert manifests["Service"]["spec"]["clusterIP"] == "None"
    assert manifests["Service"]["spec"]["selector"] == labels
    assert manifests["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    (trainer,) = manifests["Job"]["spec"]["template"]["spec"]["containers"]
    assert {"name": "ZMQVEC_WORKERS", "value": manifests["Service"]["metadata"]["name"]} in trainer["env"]


def test_a_pod_has_time_for_the_handover_and_the_grace(manifests):
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    variables = {item["name"]: item["value"] for item in pod["containers"][0]["env"]}
    assert pod["terminationGracePeriodSeconds"] > float(variables["ZMQVEC_HANDOVER"]) + Settings([]).grace


def secrets_of_the_manual(keys):
    """Return the Secrets that the manual's kubectl commands would make of the folder `keys`."""
    manual = (ROOT / "docs" / "deployment.md").read_text().replace("\\\n", " ")
    return {
        name: {file: (keys / file).read_bytes() for file in re.findall(r"--from-file=keys/(\S+)", flags)}
        for name, flags in re.findall(r"kubectl create secret generic (\S+)(.*)", manual)
    }


def stage(manifest, secrets, folder):
    """Lay out a pod's keys in `folder` as the kubelet would. Returns its container and its variables."""
    pod = manifest["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (volume,) = (volume for volume in pod["volumes"] if volume["name"] == "keys")
    for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
        files = secrets[source["secret"].get("name") or source["secret"]["secretName"]]
        for item in source["secret"].get("items") or [{"key": key, "path": key} for key in files]:
            (folder / item["path"]).parent.mkdir(parents=True, exist_ok=True)
            (folder / item["path"]).write_bytes(files[item["key"]])
    (mount,) = (mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "keys")
    variables = {item["name"]: item["value"].replace(mount, str(folder)) for item in container["env"]}
    return container, os.environ | variables


def test_the_pods_commands_work_with_the_keys_they_are_given(manifests, tmp_path):
    generate(tmp_path / "keys")
    secrets = secrets_of_the_manual(tmp_path / "keys")
    worker, worker_variables = stage(manifests["Deployment"], secrets, tmp_path / "worker")
    trainer, trainer_variables = stage(manifests["Job"], secrets, tmp_path / "trainer")
    assert not (tmp_path / "trainer" / "server.key_secret").exists()

    zmqvec = [sys.executable, "-m", "zmqvec"]
    worker_variables["ZMQVEC_BIND"] = "127.0.0.1:0"
    with subprocess.Popen(
        [*zmqvec, *worker["args"]], env=worker_variables, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            port = next(
                found[1] for line in process.stderr if (found := re.search(r"listening on \S+:(\d+)", line))
            )
            socket.create_connection(("127.0.0.1", int(port)), 10).close()  # The readiness probe.
            liveness = [word.replace("5555", port) for word in worker["livenessProbe"]["exec"]["command"][1:]]
            subprocess.run([*zmqvec, *liveness], env=worker_variables, check=True, timeout=60)
            trainer_variables["ZMQVEC_WORKERS"] = f"127.0.0.1:{port}"
            subprocess.run([*zmqvec, *trainer["args"]], env=trainer_variables, check=True, timeout=60)
            (model := tmp_path / "model.onnx").write_bytes(model_for(gym.make("CartPole-v1")))
            line = [*zmqvec, "run", "--policy", model, "--episodes", "4"]
            done = subprocess.run(line, env=trainer_variables, capture_output=True, text=True, timeout=60)
            assert (done.returncode, done.stderr) == (0, "")  # It warns if the worker declines the model.
        finally:
            process.terminate()
