"""A test that hangs for good ends the run, and shows where."""

import subprocess
import sys

from tests.support.workers import ROOT

HANGS = """
import signal, threading, pytest

def hang():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    threading.Event().wait(60)

def test_call():
    for _ in range(30):
        threading.Thread(target=hang).start()
    hang()

def test_teardown(request):
    request.addfinalizer(hang)
    assert False
"""


def hung_run(folder, test):
    (file := folder / "test_hangs.py").write_text(HANGS)
    plugins = ["--disable-plugin-autoload", "-p", "timeout", "-p", "tests.support.watchdog"]
    command = [sys.executable, "-m", "pytest", *plugins, "--timeout", "2", f"{file}::{test}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)


def test_a_hang_in_the_clean_up_of_a_failed_test_ends_the_run_with_its_stack(tmp_path):
    ended = hung_run(tmp_path, "test_teardown")
    assert ended.returncode == 1 and "in hang\n" in ended.stderr


def test_a_hang_that_no_signal_reaches_ends_the_run_and_its_stacks_fit_in_a_few_lines(tmp_path):
    ended = hung_run(tmp_path, "test_call")
    (log := tmp_path / "log").write_text(f"{ended.stderr}make: Error 1\n")
    command = [sys.executable, "-m", "tests.support.stacks", log]
    *_, others, main, last = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60).splitlines()
    assert (ended.returncode, last) == (1, "make: Error 1")
    assert others.startswith("30 in wait (threading.py:") and "hang (test_hangs.py:6)" in others
    assert "hang (test_hangs.py:6) < test_call (test_hangs.py:11)" in main and "runtest" not in main
