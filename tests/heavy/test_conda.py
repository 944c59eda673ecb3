"""conda-forge's Python, which is built for an old C library and so has no `os.memfd_create`."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

from tests.heavy.conda import conda_python
from tests.support.noise import open_files
from tests.support.workers import ROOT

pytestmark = pytest.mark.timeout(900)

F_GET_SEALS, SEAL_SHRINK_FOR_GOOD = 1034, 3  # The Python that runs this test may be conda-forge's too.


def test_it_gets_sealed_memory_and_the_bells():
    folder = conda_python("native")
    with subprocess.Popen(
        [folder / "bin" / "python", "-m", "tests.support.platform_client", "private", "direct"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(folder / "wheels")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as client:
        try:
            runners = client.stdout.readline().split()
            assert len(runners) == 2
            for pid in (client.pid, *runners):
                files = open_files(pid)
                memory = [fd for fd, name in files.items() if name.startswith("/memfd:zmqvec")]
                assert memory
                for fd in memory:
                    with open(fd, "rb") as file:
                        assert fcntl.fcntl(file, F_GET_SEALS) == SEAL_SHRINK_FOR_GOOD
                shared = [
                    line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "rw-s" in line
                ]
                assert all("/memfd:zmqvec" in line for line in shared)
                if pid != client.pid:  # A runner has no ZeroMQ, which has eventfds of its own.
                    assert [*files.values()].count("anon_inode:[eventfd]") == 2
            client.communicate("\n", timeout=60)
        finally:
            client.kill()
    assert client.returncode == 0
