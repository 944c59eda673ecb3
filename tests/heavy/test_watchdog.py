"""A test that hangs for good ends the run, and shows where."""

import subprocess
import sys

import pytest

from tests.support.workers import ROOT

HANGS = """
import signal, threading, pytest

def hang():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    threading.Event().wait(60)

def test_call():
    hang()

def test_teardown(request):
    request.addfinalizer(hang)
    assert False
"""


@pytest.mark.parametrize("test", ["test_call", "test_teardown"])
def test_a_hang_that_no_signal_reaches_ends_the_run_with_its_stack(tmp_path, test):
    (file := tmp_path / "test_hangs.py").write_text(HANGS)
    plugins = ["--disable-plugin-autoload", "-p", "timeout", "-p", "tests.support.watchdog"]
    command = [sys.executable, "-m", "pytest", *plugins, "--timeout", "2", f"{file}::{test}"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert ended.returncode == 1 and "in hang\n" in ended.stderr
