"""A Kubernetes cluster of one node, started from its programs. It needs the namespaces of isolation.py.

There is no kube-proxy, since a headless Service needs only DNS.
"""

import contextlib
import json
import os
import secrets
import subprocess
from pathlib import Path

from tests.cluster.isolation import BRIDGE, NODE_IP, SUBNET
from tests.heavy.containers import ROOT, run, succeeds, wait_until

TOOLS = ROOT / "build" / "cluster" / "tools"
CONDA_PACKAGES = ("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd", "coredns")
CNI_PLUGINS = Path("/usr/lib/cni")  # Debian's containernetworking-plugins.

_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
_CTR = ("ctr", "--address", _CONTAINERD_SOCKET, "--namespace", "k8s.io")
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = [
    "io.containerd.internal.v1.opt",
    "io.containerd.snapshotter.v1.aufs",
    "io.containerd.snapshotter.v1.btrfs",
    "io.containerd.snapshotter.v1.devmapper",
    "io.containerd.snapshotter.v1.zfs",
]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{folder}/cni" }}
"""
# Many clusters cache names for 30 s, so a trainer sees workers that are gone, and misses new ones.
_COREDNS = """
cluster.local {{
    bind {address}
    kubernetes {{
        kubeconfig {kubeconfig} admin
        ttl 30
    }}
    cache 30
}}
"""


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options).stdout


def tag_image(image, new_name):
    """Make an image known to the node under the name that it would have in a registry."""
    run(*_CTR, "images", "tag", f"docker.io/library/{image}", new_name)


def kill_container(container_id):
    run(*_CTR, "tasks", "kill", "--all", "--signal", "SIGKILL", container_id)


@contextlib.contextmanager
def cluster(folder, cgroup, pause_image):
    """Start the cluster with the images in `folder`/images.tar, and point `kubectl` at it.

    Its programs end with the pid namespace. After an error, the end of each one's log is printed.
    """
    os.environ["PATH"] = f"{TOOLS / 'bin'}:{os.environ['PATH']}"
    os.environ["KUBECONFIG"] = str(folder / "kubeconfig")
    os.environ["KUBECACHEDIR"] = str(folder / "kubectl-cache")
    try:
        _start_control_plane(folder)
        _start_containerd(folder, pause_image)
        _start_kubelet(folder, cgroup)
        (folder / "Corefile").write_text(_COREDNS.format(address=NODE_IP, kubeconfig=folder / "kubeconfig"))
        _start(folder, "coredns", "-conf", folder / "Corefile")
        wait_until(
            lambda: succeeds("kubectl", "get", "node/node", "serviceaccount/default"), "the node joins"
        )
        kubectl("wait", "--for=condition=Ready", "--timeout=100s", "node/node")
        yield
    except Exception:
        for log in sorted(folder.glob("*.log")):
            print(f"--- {log.name}", *log.read_text().splitlines()[-10:], sep="\n")
        raise


def _start(folder, program, *arguments):
    with (folder / f"{program}.log").open("w") as log:
        subprocess.Popen([program, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder)


def _start_control_plane(folder):
    token, signing_key = secrets.token_hex(), folder / "accounts.pem"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", signing_key, 2048)
    server = {"server": f"https://{NODE_IP}:6443", "certificate-authority": f"{folder}/tls/apiserver.crt"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "admin", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "admin",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    _start(folder, "etcd", "--data-dir=/var/lib/etcd")
    _start(
        folder,
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={NODE_IP}",
        f"--cert-dir={folder}/tls",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        "--feature-gates=SizeBasedListCostEstimate=false",  # It needs a newer etcd than conda-forge's.
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={signing_key}",
        f"--service-account-signing-key-file={signing_key}",
        "--kubelet-preferred-address-types=InternalIP",
    )
    wait_until(lambda: succeeds("kubectl", "get", "--raw=/readyz"), "the API server answers", 180)
    common = [f"--kubeconfig={folder}/kubeconfig", "--leader-elect=false", "--secure-port=0"]
    _start(folder, "kube-controller-manager", *common, f"--flex-volume-plugin-dir={folder}/volume-plugins")
    _start(folder, "kube-scheduler", *common)


def _start_containerd(folder, pause_image):
    bridge = {"type": "bridge", "bridge": BRIDGE, "ipam": {"type": "host-local", "subnet": SUBNET}}
    (folder / "cni").mkdir()
    (folder / "cni" / "pods.conflist").write_text(
        json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
    )
    settings = folder / "containerd.toml"
    settings.write_text(_CONTAINERD.format(folder=folder, pause_image=pause_image, plugins=CNI_PLUGINS))
    _start(folder, "containerd", "--config", settings)
    wait_until(lambda: succeeds(*_CTR, "version"), "containerd answers")
    run(*_CTR, "images", "import", folder / "images.tar", timeout=600)


def _start_kubelet(folder, cgroup):
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{_CONTAINERD_SOCKET}",
        "cgroupRoot": f"/{cgroup}",
        "protectKernelDefaults": True,  # It then checks the kernel's settings, and never writes them.
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "volumePluginDir": f"{folder}/volume-plugins",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [NODE_IP],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        # A full disk must not cost the images, which cannot be pulled again.
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    (folder / "kubelet.json").write_text(json.dumps(settings))
    _start(
        folder,
        "kubelet",
        f"--config={folder}/kubelet.json",
        f"--kubeconfig={folder}/kubeconfig",
        f"--root-dir={folder}/kubelet",
        f"--node-ip={NODE_IP}",
    )
