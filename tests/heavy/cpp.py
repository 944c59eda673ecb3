"""Builds the programs of server/cpp into build/, and runs its workers."""

import contextlib
import fcntl
import functools
import select
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.tools import need_program

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "server" / "cpp"
TWIN = SOURCE / "example" / "cartpole.py"


class Running(NamedTuple):
    address: str
    process: subprocess.Popen


@functools.cache
def build(program="cartpole_worker", sanitize=False):
    """Return the path of an up-to-date `program`."""
    cmake = need_program("cmake")
    need_program("c++")
    folder = ROOT / "build" / ("cpp-sanitize" if sanitize else "cpp-release")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test runs in parallel share the folder.
        for arguments in (
            ["-S", SOURCE, "-B", folder, "-DZMQVEC_TESTS=ON", f"-DZMQVEC_SANITIZE={int(sanitize)}"],
            ["--build", folder, "--target", program],
        ):
            done = subprocess.run([cmake, *arguments], capture_output=True, text=True, timeout=500)
            assert done.returncode == 0, f"server/cpp did not build:\n{done.stdout}{done.stderr}"
    return folder / program


@contextlib.contextmanager
def worker(*options, bind="tcp://127.0.0.1:0", program="cartpole_worker", sanitize=False):
    """Run a worker. Unless the caller killed it, it must end with status 0 and no complaint on SIGTERM."""
    command = [build(program, sanitize), "--bind", bind, *map(str, options)]
    command += [] if "--keys" in options else ["--insecure"]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            assert select.select([process.stdout], [], [], 30)[0], "the worker printed no address"
            line = process.stdout.readline()
            assert line.startswith("listening on "), "the worker did not start"
            yield Running(line.split()[-1], process)
        finally:
            process.terminate()
            try:
                status = process.wait(30)
            finally:
                process.kill()
            log.seek(0)
            complaints = log.read()
            assert status in (0, -9) and not complaints, f"the worker ended with {status}:\n{complaints}"
