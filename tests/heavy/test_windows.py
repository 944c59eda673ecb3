"""A real Windows Python, under Wine, as a client of a Linux worker.

Both run in a network namespace that has only loopback, so nothing that Wine starts can reach further.
"""

import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.heavy.conda import conda_python, output
from tests.support.tools import missing, need_program
from tests.support.worker_programs import ZMQVEC, listening
from tests.support.workers import ROOT, wait_until

pytestmark = pytest.mark.timeout(900)

CLIENT = ("-m", "tests.support.platform_client")
WHAT_WORKS = ("does not work on Windows", "connect('host:port')", "processes=0")


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture(scope="module")
def isolated():
    """The start of a command that runs in the namespace."""
    if os.geteuid():
        missing("root, for a network namespace")
    ip, name = need_program("ip"), f"zmqvec-wine-{os.getpid()}"
    output(ip, "netns", "add", name)
    try:
        output(ip, "-netns", name, "link", "set", "lo", "up")
        yield [ip, "netns", "exec", name]
        wait_until(lambda: not output(ip, "netns", "pids", name), "Wine's processes to end")
    finally:
        output(ip, "netns", "delete", name)


@pytest.fixture(scope="module")
def python(isolated, tmp_path_factory):
    """The start of a command that runs Windows' Python."""
    wine, wineserver = need_program("wine"), need_program("wineserver")
    # Wine 8 lacks functions that NumPy 2 calls. Pip would not add colorama, as it runs on Linux.
    folder = conda_python("win-64", "--platform=win_amd64", "numpy<2", "typer==0.26.*", "colorama")
    # Nor has it the library from which Rust code, such as cramjam, gets random bytes. This one forwards.
    exports = folder / "bcryptprimitives.def"
    exports.write_text("LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    output(
        need_program("ld"), "-mi386pep", "--shared", "--entry=0", exports, "-o", exports.with_suffix(".dll")
    )
    variables = {
        "WINEPREFIX": tmp_path_factory.mktemp("wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",  # No Mono, Gecko or debugger.
        "WINEPATH": windows_path(folder / "Library" / "bin"),
        "PYTHONPATH": f"{windows_path(ROOT)};{windows_path(folder / 'wheels')}",
        "PYTHONUTF8": 1,
    }
    start = [*isolated, "env", "-u", "DISPLAY", "-C", ROOT, *(f"{k}={v}" for k, v in variables.items())]
    # Wine's services live on, and would hold any pipe that they inherited.
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    try:
        subprocess.run([*start, wineserver, "--persistent=120"], check=True, timeout=60, **quiet)
        subprocess.run([*start, wine, "wineboot", "--init"], check=True, timeout=300, **quiet)
        yield [*start, wine, folder / "python.exe"]
    finally:
        subprocess.run([*start, wineserver, "--kill"], timeout=60, **quiet)  # Only that of this prefix.
        shutil.rmtree(variables["WINEPREFIX"], ignore_errors=True)  # It is large, and pytest would keep it.


def run(python, *arguments):
    return output(*python, *arguments, input="")


@pytest.fixture(scope="module")
def worker(isolated, python, tmp_path_factory):
    """A Linux worker's address, and its folder of keys, which were made on Windows."""
    keys = tmp_path_factory.mktemp("keys")
    run(python, "-m", "zmqvec", "keygen", windows_path(keys))
    envs = ["CartPole-v1", "Camera=tests.support.envs:Camera"]
    with listening(*isolated, *ZMQVEC, "serve", *envs, "--keys", keys, "--allow-kwarg", "noise") as address:
        yield address, keys


def test_it_is_windows(python):
    assert run(python, "-c", "import sys, zmqvec; print(sys.platform)").strip() == "win32"


def test_images_with_keys_equal_sync_vector_env_through_a_killed_runner(isolated, python, worker):
    address, keys = worker
    command = [*python, *CLIENT, "remote", address, windows_path(keys), "tcp"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)  # Wine cannot use pytest's files.
    with subprocess.Popen(command, text=True, **pipes) as client:
        try:
            assert client.stdout.readline().strip() == "half way", client.communicate(timeout=60)
            status = json.loads(output(*isolated, *ZMQVEC, "status", address, "--keys", keys, "--json"))
            os.kill(status[0]["batches"][0]["pid"], signal.SIGKILL)
            _, errors = client.communicate("\n", timeout=120)
        finally:
            client.kill()
    assert client.returncode == 0, errors


def test_client_commands_work(python, worker):
    address, keys = worker[0], ("--keys", windows_path(worker[1]))
    assert "CartPole-v1" in run(python, "-m", "zmqvec", "status", address, *keys)
    report = run(python, "-m", "zmqvec", "run", "CartPole-v1", "--workers", address, *keys)
    assert "CartPole-v1" in report


def test_a_worker_passes_the_check_command(python, worker):
    address, keys = worker[0], ("--keys", windows_path(worker[1]))
    report = json.loads(run(python, "-m", "zmqvec", "check", address, "--json", *keys))
    assert report["failed"] == 0
    assert report["passed"] >= 70


def test_a_missing_key_is_explained(python, worker):
    command = [*python, "-m", "zmqvec", "run", "--workers", worker[0]]
    assert (
        "needs a key" in subprocess.run(command, input="", capture_output=True, text=True, timeout=120).stderr
    )


def test_envs_run_in_the_callers_process(python):
    run(python, *CLIENT, "inline")


def test_calls_that_need_unix_name_what_works(python):
    messages = run(python, *CLIENT, "refusals").splitlines()
    assert len(messages) == 3
    assert all(words in message for message in messages for words in WHAT_WORKS)


@pytest.mark.parametrize("command", ["run", "serve CartPole-v1", "status ipc://worker", "check ipc://worker"])
def test_commands_that_need_unix_name_what_works(python, command):
    arguments = [*python, "-m", "zmqvec", *command.split()]
    done = subprocess.run(arguments, input="", capture_output=True, text=True, timeout=120)
    assert done.returncode
    (message,) = done.stderr.splitlines()
    assert all(words in message for words in WHAT_WORKS)
