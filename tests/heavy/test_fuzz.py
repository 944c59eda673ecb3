"""A short round of the fuzzer, from a fixed seed. `make fuzz` runs a long one."""

import subprocess
import sys

import pytest

from tests.support.tools import need_module
from tests.support.workers import ROOT

need_module("atheris")


@pytest.mark.timeout(1200)
def test_a_short_round_finds_nothing(tmp_path):
    command = [sys.executable, "-m", "tests.fuzz", "--runs", "50000", "--kills", "100", "--seed", "1"]
    command += ["--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    count, _, result = done.stdout.splitlines()[-1].partition(" ")
    assert result == "inputs with seed 1: 0 findings"
    assert int(count.replace(",", "")) >= 50_000  # libFuzzer may run a few more than it is asked to.
