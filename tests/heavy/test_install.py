"""The package works when installed outside the checkout."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.tools import need_module, need_program
from tests.workers import ROOT

pytestmark = pytest.mark.timeout(600)


def built_wheel(folder):
    need_module("build")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "zmqvec/py.typed" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)
    assert all(name.startswith("zmqvec") for name in names)
    return wheel


def git_url(folder):
    need_program("git")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_zmqvec_run_works_after_installing(source, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv" / "bin"
    subprocess.run([programs / "pip", "install", "--quiet", source(tmp_path)], check=True)
    command = [programs / "zmqvec", "run", "CartPole-v1", "--num-envs", "3", "--json"]
    summary = json.loads(subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout)
    assert summary["num_envs"] == 3
    assert summary["episodes"] > 0
