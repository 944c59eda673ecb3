"""Pythons from conda-forge, with zmqvec's dependencies as wheels. They are kept in build/ for later runs."""

import importlib.metadata
import shutil
import subprocess
import sys

from tests.support.tools import need_program
from tests.support.workers import ROOT

_VERSION = "3.11"


def output(*command, timeout=120, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def conda_python(platform, *pip_arguments):
    """Return the folder of a Python for a conda platform, or "native". Its `wheels` is for PYTHONPATH."""
    folder = ROOT / "build" / f"conda-{platform}"
    wanted = [each for each in importlib.metadata.requires("zmqvec") if ";" not in each]
    wanted += [f"gymnasium=={importlib.metadata.version('gymnasium')}", *pip_arguments]
    stamp = folder / "installed.txt"
    if not (stamp.exists() and stamp.read_text().splitlines() == wanted):
        shutil.rmtree(folder, ignore_errors=True)
        create = [need_program("micromamba"), "create", "--yes", "--quiet", "--prefix", folder]
        create += [] if platform == "native" else ["--platform", platform]
        output(*create, "--override-channels", "--channel", "conda-forge", f"python={_VERSION}", timeout=400)
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder / "wheels"]
        output(*install, "--only-binary", ":all:", "--python-version", _VERSION, *wanted, timeout=400)
        stamp.write_text("\n".join(wanted))
    return folder
