"""One batch under schedules of faults, by the public API alone. tests/heavy has more seeds, and the hangs."""

import pytest

import zmqvec
from tests.support.faulty_envs import Trap
from tests.support.schedules import (
    MODES,
    ROWS,
    SIZE,
    World,
    every_schedule,
    kill,
    mend_by_resets,
    running,
    two_workers,
    wander,
    wandering,
)
from zmqvec import EnvError, WorkerLostError, ZmqVecError

ONES = [1] * SIZE

both_paths = pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])
by_tcp = pytest.mark.parametrize("direct", [False], ids=["tcp"])


@pytest.fixture(scope="module")
def workers():
    with two_workers() as workers:
        yield workers


@pytest.fixture
def direct():
    return True


@pytest.fixture
def start(workers, stack, tmp_path, direct):
    """Return a function that gives a world whose envs are all two steps into long episodes."""

    def start(on_failure="replay", kwargs=({},) * SIZE, **options):
        options |= {"on_failure": on_failure, "kwargs": [{"length": 10**6, **each} for each in kwargs]}
        return running(stack.enter_context(World(workers, tmp_path, direct=direct, **options)))

    return start


@pytest.fixture
def start_tuned(workers, stack, direct):
    """As `start`, but it gives a vector env of Tuned."""

    def start_tuned(on_failure="restore"):
        options = {"processes": 1, "direct": direct, "on_failure": on_failure, "env_kwargs": {"length": 1000}}
        envs = stack.enter_context(zmqvec.connect(workers[0], SIZE, env="tuned", **options))
        envs.reset(seed=0)
        envs.step(ONES)
        envs.step(ONES)
        return envs

    return start_tuned


@pytest.mark.parametrize("on_failure", ["restore", "replay", "restart"])
@pytest.mark.parametrize("mode", MODES)
def test_deaths_are_replayed_or_flagged(workers, tmp_path, mode, on_failure):
    """Two modes go by each path, and share its schedules."""
    seed = MODES.index(mode)
    direct = (seed + (on_failure == "replay")) % 2 == 0
    with wandering(workers, tmp_path, mode, on_failure, direct=direct) as world:
        wander(world, seed, every_schedule(on_failure, direct=direct)[seed // 2 :: 2])


@both_paths
def test_under_raise_a_reset_mends_any_failure(workers, tmp_path, direct):
    schedules = [["step"], ["stepped", "build"], ["reset"], ["kill"], ["step", "set"], ["step", "reset"]]
    with World(workers, tmp_path, direct=direct) as world:
        mend_by_resets(world, schedules + [["cut"], ["vanish"]] * (not direct))


@both_paths
def test_requests_that_wait_behind_a_death_each_run_once(start):
    world = start()
    world.arm(["stepped"])
    for row, action in zip(ROWS, world.actions(ONES), strict=True):
        world.envs.send([action], [row])
    obs, *_, ids = world.envs.recv(SIZE)
    assert world.spent and sorted(ids) == ROWS and obs[:, 0].tolist() == [3] * SIZE
    assert world.step()[0][:, 0].tolist() == [4] * SIZE


@pytest.mark.parametrize(
    ("schedule", "truncated"),
    [
        (["step", "step"], True),
        (["step", "replay"], True),
        (["step", "build"], False),  # No action can be to blame for a death in a constructor.
    ],
    ids=str,
)
@both_paths
def test_a_step_that_fails_twice_is_truncated(start, schedule, truncated):
    world = start()
    world.arm(schedule)
    assert world.step()[3].tolist() == [truncated] * SIZE and world.spent


@by_tcp
def test_the_loss_of_a_worker_does_not_count_against_a_step(start):
    world = start()
    world.arm(["vanish", "step"])
    assert world.step()[0][:, 0].tolist() == [3] * SIZE and world.spent


@both_paths
def test_only_the_env_that_raises_twice_is_truncated(start, tmp_path):
    trap = Trap(tmp_path / "trap")
    world = start(kwargs=[{"trap": trap.path if row == 2 else None} for row in ROWS])
    trap.set("raise", step=3, times=2)
    obs, _, _, truncations, _ = world.step()
    assert truncations.tolist() == [False, False, True, False]
    assert obs[:, 0].tolist() == [3, 3, 2, 3]


def test_a_call_or_a_set_gives_up_the_episodes_that_it_touched_and_a_read_does_not(start):
    world = start()
    world.envs.set_attr("gain", [2.0], env_ids=[0])
    world.envs.call("push", 0.0, env_ids=[1])
    world.envs.get_attr("gain", env_ids=[2])
    world.arm(["step"])
    assert world.step()[3].tolist() == [True, True, False, False]
    assert world.envs.get_attr("gain") == (2.0, 1.0, 1.0, 1.0)


@both_paths
def test_a_journal_over_its_cap_gives_up_only_its_oldest_episodes(start):
    world = start(max_journal_mb=0.01)
    for number in range(40):
        world.step()
        if number % 10 == 5:
            world.envs.reset(env_ids=[1, 3])
    world.arm(["step"])
    assert world.step()[3].tolist() == [True, False, True, False]


@by_tcp
def test_an_episode_that_is_lost_twice_before_its_flag_is_counted_once(start):
    world = start("restart")
    world.arm(["step"])
    assert world.step([1], [0])[3].all()
    world.arm(["kill"])
    assert world.step([1, 1, 1], [1, 2, 3])[3].all()
    assert (world.count("restarts"), world.count("truncated")) == (2, SIZE)


@pytest.mark.parametrize("on_failure", ["restore", "replay"])
def test_a_recovery_that_ended_in_an_error_leaves_nothing_to_the_next(start, on_failure):
    world = start(on_failure, max_restarts=2)
    world.arm(["step", "step", "build"])  # The episodes are given up, and then the batch.
    with pytest.raises(WorkerLostError, match="max_restarts=2"):
        world.step()
    world.envs.reset()
    for _ in range(2):  # The whole budget is back.
        world.arm(["step"])
        assert not world.step()[3].any() and world.spent
    assert world.count("truncated") == 0


def test_a_runner_that_dies_in_a_snapshot_now_and_then_goes_on_taking_them(start):
    world = start("restore", max_journal_mb=0.05, max_restarts=1)
    for _ in range(4):
        world.arm(["checkpoint"])
        world.step_until_spent()
        world.step()
    world.envs.call("push", 1e6)
    world.arm(["step"])
    obs, _, _, truncations, _ = world.step()
    assert (obs[:, 1] > 1e6).all() and not truncations.any()


@by_tcp
def test_an_attribute_that_only_a_running_env_can_take_is_restored(start_tuned):
    envs = start_tuned()
    envs.set_attr("end", 3)
    kill(envs)
    assert envs.step(ONES)[2].all()


@pytest.mark.parametrize("on_failure", ["restore", "replay"])
@by_tcp
def test_a_call_whose_result_cannot_be_sent_has_still_run(start_tuned, on_failure):
    envs = start_tuned(on_failure)
    with pytest.raises(ZmqVecError, match="cannot be sent"):
        envs.call("promote_and_tell", env_ids=[1])
    kill(envs)
    obs, _, _, truncations, _ = envs.step(ONES)
    assert truncations.tolist() == [False, on_failure == "replay", False, False]
    assert obs[:, 2].tolist() == [0, on_failure == "restore", 0, 0]


def test_a_call_that_raises_only_when_it_is_played_again_is_reported_as_lost(start_tuned, tmp_path, caplog):
    envs = start_tuned()
    with pytest.raises(EnvError, match="FileNotFoundError"):
        envs.call("read_level", str(tmp_path / "missing"))
    (level := tmp_path / "level").write_text("7")
    envs.call("read_level", str(level), env_ids=[1])
    level.unlink()
    kill(envs)
    assert envs.step(ONES)[3].tolist() == [False, True, False, False]
    assert "env 1 came out differently" in caplog.text
    assert "Lost: any effect of the calls to `read_level`" in caplog.text
