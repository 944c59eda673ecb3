"""`make cluster`: run docs/deployment.md's Kubernetes recipe on a real cluster, which is gone afterwards."""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.cluster.images import save_images
from tests.cluster.isolation import cgroup_root, machine_state, run_isolated
from tests.cluster.node import CNI_PLUGINS, CONDA_PACKAGES, TOOLS
from tests.heavy.containers import project_name, run

_PROGRAMS = (
    "cc",
    "containerd",
    "ctr",
    "debootstrap",
    "docker",
    "ip",
    "micromamba",
    "openssl",
    "runc",
    "unshare",
)
_ROUND_SECONDS = 1800


def main():
    lacking = [program for program in _PROGRAMS if not shutil.which(program)]
    lacking += [] if (CNI_PLUGINS / "bridge").exists() else ["Debian's containernetworking-plugins"]
    lacking += [] if os.geteuid() == 0 else ["root"]
    if lacking:
        sys.exit(f"the cluster needs {', '.join(lacking)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    if not (TOOLS / "bin" / "kubelet").exists():
        print("Installing Kubernetes from conda-forge", flush=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        run("micromamba", "create", "--yes", "--prefix", TOOLS, *channel, *CONDA_PACKAGES, timeout=900)

    before = machine_state()
    with project_name() as name, tempfile.TemporaryDirectory(prefix=name) as folder, cgroup_root(name):
        print("Building the images", flush=True)
        save_images(name, Path(folder))
        status = run_isolated(
            sys.executable, "-um", "tests.cluster.round", name, folder, timeout=_ROUND_SECONDS
        )
    assert machine_state() == before, "the cluster changed the machine"
    print("The round failed." if status else "The round passed.", "The cluster is gone.")
    sys.exit(status)


if __name__ == "__main__":
    main()
