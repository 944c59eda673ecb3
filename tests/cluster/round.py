"""What happens on the cluster. Each command that a user would type is read from docs/deployment.md."""

import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

import yaml

from tests.cluster.isolation import furnish
from tests.cluster.node import cluster, kill_container, kubectl, tag_image
from tests.heavy.container_trainer import MODULE, NUM_ENVS, following
from tests.heavy.containers import ROOT, run, wait_until

_MANUAL = (ROOT / "docs" / "deployment.md").read_text().split("\n## Kubernetes\n")[1].split("\n## ")[0]
_GOOD_IMAGE, _BROKEN_IMAGE = "registry.example.com/zmqvec:0.1.0", "registry.example.com/zmqvec:0.2.0"
_WORKERS = "--selector=app.kubernetes.io/name=zmqvec-sim"
_STARTED = time.monotonic()


def say(text):
    print(f"{time.monotonic() - _STARTED:4.0f} s  {text}")


def shell(script):
    say("$ " + script.strip().replace("\n", "\n          "))
    return run("bash", "-euc", script, timeout=900).stdout


def type_in(start):
    """Run the manual's command that starts with these words."""
    (command,) = set(re.findall(f"`({re.escape(start)}[^`]*)`", _MANUAL))
    return shell(command)


def copy_manifests():
    """Copy the manifests with our own simulator, fewer steps, and CPU requests that fit any machine."""
    copy = Path(shutil.copytree(ROOT / "docker" / "kubernetes", "docker/kubernetes"), "kustomization.yaml")

    (job,) = yaml.safe_load((copy.parent / "trainer.yaml").read_text())["spec"]["template"]["spec"][
        "containers"
    ]

    def patch(kind, path, value):
        change = {"op": "replace", "path": f"/spec/template/spec/containers/0/{path}", "value": value}
        return {"target": {"kind": kind}, "patch": json.dumps([change])}

    patches = [
        patch("Deployment", "args/1", "tests.heavy.waiting_env:WaitingCartPole"),
        patch("Job", f"args/{job['args'].index('--steps') + 1}", "100"),
        *(patch(kind, "resources/requests/cpu", "100m") for kind in ("Deployment", "Job")),
    ]
    copy.write_text(yaml.safe_dump(yaml.safe_load(copy.read_text()) | {"patches": patches}))


def start_trainer_pod():
    """Start an idle pod like the Job's, and return the command that runs the checking trainer in it."""
    spec = json.loads(kubectl("get", "job/trainer", "--output=json"))["spec"]["template"]["spec"]
    spec["containers"][0] |= {"command": ["sleep", "infinity"], "args": []}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "checker"}, "spec": spec}
    kubectl("create", "--filename=-", input=json.dumps(pod))
    kubectl("wait", "--for=condition=Ready", "--timeout=100s", "pod/checker")
    return ["kubectl", "exec", "--stdin", "checker", "--", "python", "-m", MODULE]


def worker_pods():
    return json.loads(kubectl("get", "pods", _WORKERS, "--output=json"))["items"]


def ready_workers():
    """Return the names of the pods that are ready and not on their way out, by address."""
    return {
        f"tcp://{pod['status']['podIP']}:5555": pod["metadata"]["name"]
        for pod in worker_pods()
        if "deletionTimestamp" not in pod["metadata"]
        and any(status["ready"] for status in pod["status"].get("containerStatuses", []))
    }


def kill_worker(pod):
    (status,) = json.loads(kubectl("get", "pod", pod, "--output=json"))["status"]["containerStatuses"]
    kill_container(status["containerID"].removeprefix("containerd://"))


def settle(step, count):
    """Wait until each of `count` workers has an equal share, and return the trainer's report."""
    report = None

    def even():
        nonlocal report
        report, workers = step(50), ready_workers()
        return len(workers) == count and report["shares"] == dict.fromkeys(workers, NUM_ENVS // count)

    try:
        wait_until(even, f"{count} workers have equal shares", 240)
    finally:
        say(report)
    return report


def roll_out_a_broken_simulator(step):
    before, workers = step(), ready_workers()
    type_in("kubectl set image")

    def failed_twice():
        statuses = [status for pod in worker_pods() for status in pod["status"].get("containerStatuses", [])]
        return [status["lastState"]["terminated"] for status in statuses if status["restartCount"] >= 2]

    wait_until(failed_twice, "a new pod has failed twice", 180)
    for ending in failed_twice():
        assert ending["exitCode"] == 1 and "this build of the simulator cannot step" in ending["message"]
    stalled = run("kubectl", "rollout", "status", "deployment/sim", "--timeout=5s", check=False)
    assert stalled.returncode != 0 and ready_workers() == workers
    say(f"The rollout stalled. {stalled.stdout.splitlines()[-1]}")
    type_in("kubectl rollout undo")
    type_in("kubectl rollout status")
    after = step()
    assert ready_workers() == workers
    assert (after["shares"], after["restarts"]) == (before["shares"], before["restarts"])


def follow_the_manual():
    copy_manifests()
    printed = shell(re.search(r"```sh\n(.*?)```", _MANUAL, re.DOTALL)[1])
    assert "steps" in printed, printed
    with following(start_trainer_pod()) as step:
        first = settle(step, 4)

        type_in("kubectl rollout restart")
        type_in("kubectl rollout status")
        restarted = settle(step, 4)
        assert not restarted["shares"].keys() & first["shares"].keys()

        type_in("kubectl scale")
        assert settle(step, 6)["restarts"] == 0, "a worker left without handing its envs over"

        shell(f"kubectl delete pod {min(ready_workers().values())}")
        assert settle(step, 6)["restarts"] == 0, "a worker left without handing its envs over"

        # Its envs can only come back from snapshots that the trainer holds, which the others must accept.
        victim = min(ready_workers().values())
        say(f"Killing the worker in {victim}")
        kill_worker(victim)
        wait_until(lambda: step()["restarts"] > 0, "the trainer has recovered")
        settle(step, 6)

        roll_out_a_broken_simulator(step)
        say(f"All {step()['steps']} steps of {NUM_ENVS} envs equal SyncVectorEnv's.")


def main(name, folder):
    furnish(folder)
    os.chdir(folder)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with cluster(folder, name, f"{name}:pause"):
        say(f"The cluster is up.\n{kubectl('get', 'nodes', '--output=wide')}")
        tag_image(f"{name}:good", _GOOD_IMAGE)
        tag_image(f"{name}:broken", _BROKEN_IMAGE)
        try:
            follow_the_manual()
        except Exception:
            for question in (
                "get events",
                "get pods -o wide",
                f"logs --prefix {_WORKERS}",
                "logs job/trainer",
            ):
                print(kubectl(*question.split(), check=False)[-3000:])
            raise


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
