"""The lowest version of each dependency that pyproject.toml allows really works."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.tools import missing
from tests.support.workers import ROOT
from zmqvec.worker.config_file import tomllib

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def python():
    """Return a function that runs Python with those versions first on its path. Later runs reuse them."""
    if sys.version_info >= (3, 12):
        missing("Python 3.10 or 3.11, for which the oldest NumPy has wheels,")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = [*project["dependencies"], *project["optional-dependencies"]["atari"]]
    wanted = [requirement.replace(">=", "==") for requirement in allowed]
    folder = ROOT / "build" / "oldest-versions"
    stamp = folder / "installed.txt"

    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(folder)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    if not (stamp.exists() and stamp.read_text().splitlines() == wanted):
        shutil.rmtree(folder, ignore_errors=True)
        python("-m", "pip", "install", "--quiet", "--no-compile", "--target", folder, *wanted)
        stamp.write_text("\n".join(wanted))
    assert python("-c", "import gymnasium; print(gymnasium.__file__)").startswith(str(folder))
    return python


def test_a_rollout_gives_what_it_does_with_the_newest_versions(python):
    run = ("-m", "zmqvec", "run", "--steps=100", "--seed=5", "--on-failure=restore", "--json")
    old, new = json.loads(python(*run)), json.loads(subprocess.check_output([sys.executable, *run]))
    assert (old["episodes"], old["mean_return"]) == (new["episodes"], new["mean_return"])


def test_saved_snapshots_go_on_as_they_did(python):
    python("-c", "from tests.support.saved_snapshots import check; check('classic_control'); check('atari')")


def test_help_describes_arguments_and_defaults(python):
    text = " ".join(python("-m", "zmqvec", "run", "--help").split())
    assert "By default CartPole-v1" in text and "Steps of each env. By default 1000" in text
