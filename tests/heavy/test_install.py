"""The package works when installed outside the checkout, with a compiler or without one."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.tools import need_module, need_program
from tests.support.workers import ROOT

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(autouse=True)
def no_chosen_loop(monkeypatch):
    monkeypatch.delenv("ZMQVEC_LOOP", raising=False)


def built(kind, folder):
    need_module("build")
    subprocess.run([sys.executable, "-m", "build", f"--{kind}", "--outdir", folder / kind, ROOT], check=True)
    (package,) = (folder / kind).iterdir()
    return package


def built_wheel(folder):
    wheel = built("wheel", folder)
    names = zipfile.ZipFile(wheel).namelist()
    assert "zmqvec/py.typed" in names
    assert {f"zmqvec/watch/static/{path.name}" for path in ROOT.glob("zmqvec/watch/static/*")} < set(names)
    assert any(name.endswith("licenses/LICENSE") for name in names)
    assert all(name.startswith("zmqvec") for name in names)
    assert any(name.endswith(".so") for name in names) != wheel.name.endswith("py3-none-any.whl")
    return wheel


def built_sdist(folder):
    sdist = built("sdist", folder)
    with tarfile.open(sdist) as archive:
        assert not any(name.endswith(".so") for name in archive.getnames())
    return sdist


def git_url(folder):
    need_program("git")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(
    ("source", "compiler", "loop"),
    [
        (built_wheel, "cc", "compiled"),
        (built_wheel, "false", "python"),
        (built_sdist, "cc", "compiled"),
        (git_url, "no-such-compiler", "python"),
    ],
)
def test_zmqvec_run_works_after_installing(source, compiler, loop, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", need_program(compiler) if loop == "compiled" else compiler)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv" / "bin"
    # A cached wheel would have been built with another compiler.
    subprocess.run([programs / "pip", "install", "--quiet", "--no-cache-dir", source(tmp_path)], check=True)
    command = [programs / "zmqvec", "run", "CartPole-v1", "--num-envs", "3", "--json"]
    summary = json.loads(subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout)
    assert (summary["num_envs"], summary["loop"]) == (3, loop)
    assert summary["episodes"] > 0


def test_make_run_needs_no_compiler_and_rebuilds_a_changed_loop(tmp_path):
    shutil.copytree(ROOT / "zmqvec", tmp_path / "zmqvec", ignore=shutil.ignore_patterns("*.so"))
    for name in ("LICENSE", "Makefile", "README.md", "build_loop.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)

    def loop_of_make_run(compiler):
        command = [need_program("make"), "--silent", "run", f"PYTHON={sys.executable}", "ARGS=--json"]
        variables = os.environ | {"CC": compiler, "MAKEFLAGS": ""}
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0 and "not compiled" not in result.stderr, result.stderr
        return json.loads(result.stdout)["loop"]

    assert loop_of_make_run("false") == "python"
    (tmp_path / "zmqvec/envs/_compiled_loop.c").touch()
    assert loop_of_make_run(need_program("cc")) == "compiled"
    (tmp_path / "zmqvec/envs/_compiled_loop.c").touch()
    assert loop_of_make_run("false") == "python"  # The older build is not kept.
