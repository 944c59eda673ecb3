"""The code for other systems, run on Linux with its own calls switched off; and failures to get memory."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import zmqvec
from tests.support.faulty_envs import ended
from tests.support.noise import open_files
from tests.support.platform_client import replayed_rollout
from tests.support.reference import sync
from tests.support.workers import ROOT, Worker, wait_until
from zmqvec.shm import group

LIKE_MACOS = {"PYTHONPATH": f"{ROOT / 'tests' / 'support' / 'like_macos'}:{ROOT}"}


def runners_of(parent):
    """Return the runners that are interpreters of their own."""
    return [each for each in parent.children(recursive=True) if "ZMQVEC_RUNNER" in each.cmdline()[-1]]


def test_make_vec_replays_images_and_ends_with_its_caller():
    with subprocess.Popen(
        [sys.executable, "-m", "tests.support.platform_client", "private", "ipc"],
        env=os.environ | LIKE_MACOS,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as client:
        try:
            pids = client.stdout.readline().split()
            assert len(pids) == 2
            assert {str(runner.pid) for runner in runners_of(psutil.Process(client.pid))} == {*pids}
            family = psutil.Process(client.pid).children(recursive=True)
        finally:
            client.kill()
    wait_until(lambda: all(ended(each.pid) for each in family), "the worker and its runners to end")


def test_inherit_forks_where_runners_are_otherwise_new_interpreters():
    program = (
        "import sys, gymnasium, zmqvec; sys.level = 7\n"
        "make = lambda: gymnasium.make('CartPole-v1', max_episode_steps=sys.level)\n"
        "with zmqvec.make_vec([make] * 2, inherit=True) as envs: print(envs.spec.max_episode_steps)"
    )
    command, environ = [sys.executable, "-c", program], os.environ | LIKE_MACOS | {"ALLOW_FORK": "1"}
    assert subprocess.check_output(command, env=environ, timeout=60).split() == [b"7"]


def test_a_worker_serves_a_linux_client_through_a_killed_runner():
    with (
        Worker("tests.support.envs:Camera", "--cores", 2, env=LIKE_MACOS) as worker,
        zmqvec.connect(worker.address, 4, processes=2, on_failure="replay") as envs,
    ):
        assert {batch["path"] for batch in envs.stats()} == {"tcp"}
        victim = runners_of(psutil.Process(worker.pid))[0]
        replayed_rollout(envs, sync("Camera", 4), lambda: victim.send_signal(signal.SIGKILL))


@pytest.mark.parametrize(("module", "call"), [(os, "ftruncate"), (group, "map_shared"), (os, "eventfd")])
def test_mailboxes_that_cannot_be_made_leak_no_descriptor(module, call, monkeypatch):
    def fail(*_):
        raise OSError("no memory")

    def files():
        return {fd for fd, name in open_files().items() if name.startswith("/memfd:zmqvec")}

    before = files()
    monkeypatch.setattr(module, call, fail)
    with pytest.raises(OSError, match="no memory"):
        group.RunnerGroup()
    assert files() <= before
