"""Namespaces and a cgroup root in which a kubelet can run without changing the machine.

The kubelet sets kernel parameters, writes under /run and /var, and makes cgroups. Here it gets private files
for the first, empty folders for the second, and a root of its own for the third. The network has no way out.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.heavy.containers import ROOT, run, wait_until

BRIDGE, NODE_IP, SUBNET = "pods", "10.244.0.1", "10.244.0.0/24"

# What the kubelet insists on. The kernel has one of each for the whole machine.
_KERNEL_SETTINGS = {
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
_NAMESPACES = ("net", "mnt", "pid", "uts", "ipc")


def machine_state():
    """Return what a cluster would change on the machine if it were not isolated."""
    folders = ("/var/lib/kubelet", "/var/lib/cni", "/var/log/pods", "/var/log/containers")
    return {
        "hostname": os.uname().nodename,
        "bridge": Path("/sys/class/net", BRIDGE).exists(),
        **{name: Path("/proc/sys", name).read_text() for name in _KERNEL_SETTINGS},
        **{folder: Path(folder).exists() for folder in folders},
    }


@contextlib.contextmanager
def cgroup_root(name):
    """Make the cgroup `name` in each hierarchy, and remove it afterwards with all that is under it."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [
        Path(where, name)
        for _, where, kind, *_ in mounts
        if kind in ("cgroup", "cgroup2") and where.startswith("/sys/fs/cgroup")
    ]

    def removed():
        for root in roots:
            for folder, _, _ in os.walk(root, topdown=False):
                with contextlib.suppress(OSError):  # Busy until its last process is gone.
                    os.rmdir(folder)
        return not any(root.exists() for root in roots)

    try:
        for root in roots:
            root.mkdir()
        yield
    finally:
        wait_until(removed, f"the cgroups named {name} are gone")


def run_isolated(*command, timeout):
    """Run a command in new namespaces, and return its status. Whatever it started ends with it."""
    unshare = ["unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--mount-proc", "--kill-child"]
    # As the first process, the shell reaps orphans. When it ends, the kernel kills the rest.
    init = ["bash", "-c", '"$@"; exit $?', "init"]
    outside = " ".join(os.readlink(f"/proc/self/ns/{kind}") for kind in _NAMESPACES)
    variables = os.environ | {"OUTER_NAMESPACES": outside}
    return subprocess.run([*unshare, *init, *command], env=variables, cwd=ROOT, timeout=timeout).returncode


def furnish(folder):
    """Set up the namespaces that `run_isolated` made. Refuses to run anywhere else."""
    outside = os.environ.get("OUTER_NAMESPACES", "").split()
    if not outside or any(os.readlink(f"/proc/self/ns/{kind}") in outside for kind in _NAMESPACES):
        raise SystemExit("this changes mounts and the network, so it runs only through `make cluster`")
    run("hostname", "node")
    # unshare has cut the mounts off from the machine's. From here on they are shared only with the pods.
    run("mount", "--make-rshared", "/")
    for path in ("/run", "/var/lib", "/var/log"):
        run("mount", "--types", "tmpfs", "tmpfs", path)
    run("mount", "--bind", "-o", "ro", "/proc/sys", "/proc/sys")
    for name, value in _KERNEL_SETTINGS.items():
        private = folder / name.replace("/", ".")
        private.write_text(f"{value}\n")
        run("mount", "--bind", private, Path("/proc/sys", name))
    run("ip", "link", "set", "lo", "up")
    # Without an address of its own, a bridge takes one of its ports', and changes it when that pod goes.
    run("ip", "link", "add", BRIDGE, "address", "02:00:00:00:00:01", "up", "type", "bridge")
    run("ip", "address", "add", f"{NODE_IP}/24", "dev", BRIDGE)
    assert not run("ip", "route", "show", "default").stdout
