"""Running the released zmqvec with this interpreter, for the compatibility tests and the benchmarks.

Only the package is unpacked, so `tests` and `benchmarks` still come from this checkout. `python -m` and
`python -c` look in their working directory first, before PYTHONPATH and an editable install, so the release's
folder has to be the working directory. Importing this module does not import zmqvec.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

COMMIT = "b1db2b8"
ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build" / f"release-{COMMIT}"


class ReleaseMissingError(RuntimeError):
    """Git or the released commit is not here, as in a shallow clone."""


def unpack(commit: str = COMMIT) -> Path:
    """Return a folder with the package of the release, or of an earlier one. It is unpacked only once."""
    folder = FOLDER.with_name(f"release-{commit}")
    if (folder / "zmqvec").exists():
        return folder
    try:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ReleaseMissingError(f"the release needs git, and a clone that has commit {commit}") from error
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        # A benchmark must race the release's compiled loop too. Without a compiler, neither side has one.
        if Path(scratch, "build_loop.py").exists():
            subprocess.run([sys.executable, "build_loop.py"], cwd=scratch)
        try:
            Path(scratch, "zmqvec").rename(folder / "zmqvec")
        except OSError:
            if not (folder / "zmqvec").exists():  # If it does, another process unpacked it first.
                raise
    return folder


def holds(path: str) -> bool:
    """Tell whether a file, such as `zmqvec.__file__`, is part of the release."""
    return Path(path).resolve().is_relative_to(FOLDER.resolve())


@functools.cache
def popen_options() -> dict[str, Any]:
    """Return the `cwd` and `env` with which `python -m` imports the release. A trial run checks that."""
    unpack()
    options = {"cwd": FOLDER, "env": {**os.environ, "PYTHONPATH": f"{FOLDER}{os.pathsep}{ROOT}"}}
    trial = "import importlib.util; print(importlib.util.find_spec('zmqvec').origin)"
    _require(subprocess.check_output([sys.executable, "-c", trial], text=True, **options).strip())
    return options


def run(module: str, *arguments: object, timeout: float = 100) -> str:
    """Run `python -m module` on the release, and return its output. It must succeed."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **popen_options())
    if done.returncode:
        raise RuntimeError(f"{module} on the release ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def enter() -> None:
    """Make this process, and each Python that it starts, use the release. Call it before importing zmqvec."""
    options = popen_options()
    os.chdir(options["cwd"])
    os.environ["PYTHONPATH"] = options["env"]["PYTHONPATH"]
    sys.path[:0] = [str(FOLDER), str(ROOT)]
    require_imported()


def require_imported() -> None:
    """Raise unless this process's zmqvec is the release."""
    import zmqvec

    _require(zmqvec.__file__)


def _require(path: str) -> None:
    if not holds(path):
        raise RuntimeError(f"expected zmqvec to come from {FOLDER}, got {path}")
