"""`close` in the middle of a step loses no env's own `close`."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import zmqvec
from tests.support.faulty_envs import WALK, Trap
from tests.support.noise import user_warnings
from tests.support.workers import Worker, wait_until

ONES = np.ones(2, int)


@pytest.fixture(scope="module")
def worker():
    with Worker(WALK, "--allow-kwarg", "all") as worker:
        yield worker


@pytest.fixture
def stuck(worker, tmp_path):
    """Return a function that gives two envs in one batch, and the trap in which their first step waits."""

    def stuck(path, **options):
        trap = Trap(tmp_path / "trap")
        options |= {"processes": 1, "env_kwargs": {"trap": trap.path, "closed": str(tmp_path / "closed")}}
        if path == "make_vec":
            envs = zmqvec.make_vec(WALK, 2, **options)
        else:
            envs = zmqvec.connect(worker.address, 2, direct=path == "direct", **options)
        envs.reset()
        trap.set("wait", 1)
        return envs, trap

    return stuck


def interrupted_step_many(envs, trap):
    def interrupt():
        wait_until(trap.sprung)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        envs.step_many([ONES, ONES])


def polled_step(envs, _):
    envs.step_async(ONES)
    with pytest.raises(zmqvec.WorkerTimeoutError):
        envs.step_wait(0.01)


@pytest.mark.parametrize(
    ("path", "on_failure", "begin"),
    [
        ("make_vec", "raise", lambda envs, _: envs.step_async(ONES)),
        ("tcp", "replay", lambda envs, _: envs.send(ONES)),
        ("direct", "raise", interrupted_step_many),
        ("make_vec", "raise", polled_step),
        ("tcp", "restart", polled_step),
    ],
)
def test_close_waits_for_a_long_step(stuck, tmp_path, path, on_failure, begin):
    envs, trap = stuck(path, on_failure=on_failure)
    begin(envs, trap)
    wait_until(trap.sprung)
    threading.Timer(1.5, trap.release).start()
    with user_warnings() as seen:
        envs.close()
    assert len((tmp_path / "closed").read_text().split()) == 2
    assert not any("killed" in str(each.message) for each in seen)


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_close_waits_for_a_hung_step_no_longer_than_its_timeout(stuck, on_failure):
    envs, _ = stuck("direct", timeout=1.5, reset_timeout=60, on_failure=on_failure)
    envs.send(ONES)
    started = time.monotonic()
    with user_warnings() as seen:
        envs.close()
    assert time.monotonic() - started < 20
    assert "envs 0-1 were still busy" in str(seen[0].message)


@pytest.mark.parametrize("arguments", [{}, {"timeout": 0.1}, {"terminate": True}])
def test_close_does_not_wait_for_a_step_that_has_timed_out_or_when_told_not_to(stuck, arguments):
    envs, _ = stuck("direct", timeout=600 if arguments else 1, reset_timeout=60)
    envs.step_async(ONES)
    if not arguments:
        with pytest.raises(zmqvec.WorkerTimeoutError):
            envs.step_wait()
    started = time.monotonic()
    with user_warnings():
        envs.close(**arguments)
    assert time.monotonic() - started < 20
