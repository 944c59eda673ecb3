"""As tests/faults/test_schedules.py, with more seeds, and with the faults that take a timeout to notice."""

import pytest

from tests.support.schedules import (
    MODES,
    SIZE,
    World,
    every_schedule,
    mend_by_resets,
    running,
    two_workers,
    wander,
    wandering,
)
from zmqvec import WorkerLostError

LONG = [{"length": 10**6}] * SIZE
TIMEOUT = 2  # Each hang costs this much.


@pytest.fixture(scope="module")
def workers():
    with two_workers() as workers:
        yield workers


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])
@pytest.mark.parametrize("on_failure", ["restore", "replay", "restart"])
@pytest.mark.parametrize("mode", MODES)
def test_deaths_are_replayed_or_flagged(workers, tmp_path, mode, on_failure, direct):
    with wandering(workers, tmp_path, mode, on_failure, direct=direct) as world:
        wander(world, f"{mode} {on_failure} {direct}", every_schedule(on_failure, direct=direct))


@pytest.mark.parametrize(
    ("mode", "on_failure", "direct", "fault"),
    [
        ("same_step", "restore", True, "stepped hangs"),
        ("freeze", "restore", False, "call hangs"),
        ("disabled", "restart", True, "step hangs"),
    ],
)
def test_hangs_are_replayed_or_flagged(workers, tmp_path, mode, on_failure, direct, fault):
    with wandering(workers, tmp_path, mode, on_failure, direct=direct, timeout=TIMEOUT) as world:
        wander(world, 0, [[fault]])


def test_a_hang_counts_against_a_step_as_a_death_does(workers, tmp_path):
    with World(workers, tmp_path, direct=True, kwargs=LONG, on_failure="replay", timeout=TIMEOUT) as world:
        running(world).arm(["step hangs", "replay"])
        assert world.step()[3].all() and world.spent


def test_under_raise_a_reset_mends_a_hang(workers, tmp_path):
    with World(workers, tmp_path, direct=False, timeout=TIMEOUT) as world:
        mend_by_resets(world, [["stepped hangs", "build"]])


def test_a_runner_that_hangs_in_a_snapshot_now_and_then_goes_on_taking_them(workers, tmp_path):
    options = {"on_failure": "restore", "max_journal_mb": 0.05, "open_timeout": 3}
    with World(workers, tmp_path, direct=True, kwargs=LONG, **options) as world:
        running(world)
        for _ in range(2):
            world.arm(["checkpoint hangs"])
            world.step_until_spent()
            world.step()
        world.envs.call("push", 1e6)
        world.arm(["step"])
        obs, _, _, truncations, _ = world.step()
    assert (obs[:, 1] > 1e6).all() and not truncations.any()


def test_a_search_that_never_succeeds_spends_the_budget(workers, tmp_path):
    options = {"on_failure": "replay", "connect_timeout": 3, "max_restarts": 1}
    with World(workers, tmp_path, direct=False, kwargs=LONG, **options) as world:
        running(world).proxy.refuse()
        world.proxy.cut()
        with pytest.raises(WorkerLostError, match=r"(?s)max_restarts=1.*found no worker"):
            world.step()
        world.proxy.accept()  # So that the batch can be closed.
