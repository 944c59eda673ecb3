"""The links at their limits: full messages and formats, changes under way, and what must not pile up."""

import gc

import gymnasium as gym
import numpy as np
import psutil
import pytest

import zmqvec
from tests.support.link_envs import Medley, Steady
from tests.support.links import kill_runner
from tests.support.mirror import WAYS, Mirror, info_of
from tests.support.noise import assert_keeps_less, open_files
from tests.support.operating import report
from tests.support.workers import wait_until
from zmqvec.shm import mailboxes
from zmqvec.shm.arena import MOST_LOANS

both_links = pytest.mark.parametrize("link", ["direct", "remote"])
LARGE = 1 << 15


def tagged(count, **kwargs):
    return [{"tag": env, **kwargs} for env in range(count)]


def ones(count):
    return np.ones(count, int)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"size": 40_000, "noise": True},
        {"size": 40_000},
        {"size": 20_000, "infos": "array"},
        {"size": 20_000, "infos": "text"},
        {"size": 52_100, "noise": True},
    ],
    ids=["observations", "compressed", "info_columns", "tails", "nearly_full"],
)
def test_replies_are_split_to_fit_the_message_limit(open_by, kwargs):
    """A batch of two envs fits into a message, and no two batches do."""
    envs = open_by("remote", Steady, 9, 5, env_kwargs=tagged(9, **kwargs), max_message_mb=0.1)
    mirror = Mirror(envs, Steady, tagged(9, **kwargs))
    for way in ("step", "step", "step", "subsets", "send_recv"):
        getattr(mirror, way)()
    mirror.check_kept()


@pytest.mark.parametrize("link", ["direct", "remote", "plain"])
@pytest.mark.parametrize("first_ready", [True, False], ids=["send", "step"])
def test_a_hung_runner_hides_no_neighbour(open_by, tmp_path, link, first_ready):
    gate = tmp_path / "gate"
    envs = open_by(link, Steady, 3, 3, env_kwargs=[{}, {"gate": str(gate)}, {}])
    envs.reset()
    gate.touch()
    if first_ready:
        envs.send(ones(3))
    else:
        envs.step_async(ones(3))
        with pytest.raises(zmqvec.WorkerTimeoutError):
            envs.step_wait(0.01)
    for step in (1, 2, 3):
        obs, *_, ids = envs.recv(2, timeout=30)
        assert (ids.tolist(), obs[:, 0].tolist()) == ([0, 2], [step, step])
        envs.send(ones(2), ids)
    gate.unlink()
    assert envs.recv(3)[0][:, 0].tolist() == [4, 1, 4]
    assert envs.step(ones(3))[0][:, 0].tolist() == [5, 2, 5]


def test_only_the_hung_batch_is_replaced(open_by, tmp_path):
    gate = tmp_path / "gate"
    kwargs = [{}, {"gate": str(gate)}, {}]
    envs = open_by(
        "remote", Steady, 3, 3, env_kwargs=kwargs, on_failure="replay", timeout=1, reset_timeout=30
    )
    envs.reset()
    hung = envs.stats()[1]["pid"]
    gate.touch()
    envs.send(ones(3))
    assert envs.recv(2)[5].tolist() == [0, 2]
    wait_until(lambda: envs.recv(timeout=0) and envs.stats()[1]["pid"] != hung, "a new runner")
    gate.unlink()
    assert envs.recv()[0][:, 0].tolist() == [1]
    assert [row["restarts"] for row in envs.stats()] == [0, 1, 0]


@both_links
def test_more_schemas_than_a_format_takes(open_by, link):
    kwargs = tagged(5, infos="by_action")
    mirror = Mirror(open_by(link, Steady, env_kwargs=kwargs), Steady, kwargs)
    for way in WAYS * 8:  # Each of the 100 actions has a schema of its own.
        getattr(mirror, way)()
    mirror.check_kept()


@both_links
def test_actions_of_many_dtypes_are_replayed_in_their_own(open_by, link):
    envs = open_by(link, Steady, env_kwargs={"infos": "dtype"}, on_failure="replay")
    envs.reset()
    dtypes = [np.dtype(code) for code in "?bBhHiIlLefd" * 2]
    for step, dtype in enumerate(dtypes, 1):
        if step == 18:
            kill_runner(envs, 0)
        obs, _, _, truncations, infos = envs.step(np.ones(5, dtype))
        assert (obs == step).all() and not truncations.any()
        assert infos["dtype"].tolist() == [dtype.name] * 5


@pytest.mark.parametrize("link", ["direct", "remote", "plain"])
@pytest.mark.parametrize("change", ["schema", "action_dtype", "death"])
def test_a_step_under_way_is_untouched_by_later_changes(open_by, tmp_path, link, change):
    gate = tmp_path / "gate"
    kwargs = tagged(3, size=LARGE, infos="by_action")
    kwargs[1]["gate"] = str(gate)
    envs = open_by(link, Steady, 3, 3, env_kwargs=kwargs, on_failure="replay")
    envs.reset()
    totals, kept = np.arange(3), []

    def check(result, ids, action):
        totals[ids] += action
        assert [info_of(result[4], row) for row in range(len(ids))] == [
            {f"key {action}": totals[e]} for e in ids
        ]
        kept.append((result[0], totals[ids]))

    for _ in range(2):
        check(envs.step(ones(3)), [0, 1, 2], 1)
    gate.touch()
    envs.send(ones(3))
    check(envs.recv(2), [0, 2], 1)
    for turn, dtype in enumerate([np.int8, np.int16]):
        if change == "death":
            kill_runner(envs, 2 * turn)
        action = 2 + turn if change == "schema" else 1
        actions = np.full(2, action, dtype if change == "action_dtype" else int)
        for _ in range(3):
            check(envs.step(actions, env_ids=[0, 2]), [0, 2], action)
    gate.unlink()
    check(envs.recv(), [1], 1)
    check(envs.step(ones(3)), [0, 1, 2], 1)
    assert all((obs == expected[:, None]).all() for obs, expected in kept)
    assert envs.stats()[1]["restarts"] == 0


@both_links
@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_first_ready_results_of_many_batches_may_be_kept(open_by, link, on_failure):
    count, rng = MOST_LOANS + 2, np.random.default_rng(0)
    envs = open_by(link, Steady, count, count, env_kwargs=tagged(count, size=LARGE), on_failure=on_failure)
    totals, kept, turns = np.arange(count), [], np.zeros(count, int)
    envs.send_reset()
    while turns.min() < 2 * MOST_LOANS:
        obs, *_, ids = envs.recv(int(rng.integers(1, 4)))
        kept.append((obs, totals[ids] % 256))
        if rng.random() < 0.3:
            obs, expected = kept.pop(rng.integers(len(kept)))
            assert (obs == expected[:, None]).all()
            obs[:] = 0
        envs.send(actions := rng.integers(1, 100, len(ids)), ids)
        totals[ids] += actions
        turns[ids] += 1
    envs.recv(count)
    if on_failure == "restart":
        kill_runner(envs, 3)
        assert (envs.step(np.zeros(count, int))[0] == totals[:, None] % 256).all()
    envs.close()
    assert all((obs == expected[:, None]).all() for obs, expected in kept)


class Unreadable:
    """Pickles, but raises when it is unpickled."""

    def __reduce__(self):
        return int, ("no number",)


class Spoiler(gym.Wrapper):
    """The action 99 gives it an info that the client cannot read."""

    def __init__(self, **kwargs):
        super().__init__(Steady(**kwargs))

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"object": Unreadable()} if action == 99 else {}


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "zeromq"])
def test_tails_that_cannot_be_read_cost_only_their_own_batch(direct):
    options = {"env_kwargs": tagged(4, size=LARGE), "on_failure": "restart", "direct": direct}
    with zmqvec.make_vec(Spoiler, processes=4, **options) as envs:
        envs.reset()
        envs.step(ones(4))
        obs, _, _, truncations, _ = envs.step(np.array([99, 1, 1, 1]))
        assert (obs[:, 0].tolist(), truncations.tolist()) == ([1, 3, 4, 5], [True, False, False, False])
        kill_runner(envs, 3)
        obs, _, _, truncations, _ = envs.step(ones(4))
        assert (obs[:, 0].tolist(), truncations.tolist()) == ([0, 4, 5, 5], [False, False, False, True])


@pytest.mark.parametrize("idle", [[0, 1], [0]], ids=["batch", "env"])
def test_the_journal_stays_small_beside_envs_that_never_step(open_by, idle):
    options = {"env_kwargs": {"max_episode_steps": 5}, "on_failure": "replay", "max_journal_mb": 0.03}
    envs = open_by("direct", Steady, 4, 2, **options)
    envs.reset(seed=0)
    envs.step(ones(4))
    ids = [env for env in range(4) if env not in idle]

    def play():
        for _ in range(500):
            envs.step(ones(len(ids)), env_ids=ids)

    assert_keeps_less(80_000, play)  # To keep every step would take over twice as much.
    kill_runner(envs, 0)
    assert not envs.step(ones(4))[3][0]


@both_links
def test_new_runners_leave_no_descriptors_behind(open_by, unlike_workers, link):
    options = {
        "env_kwargs": {"size": LARGE, "infos": "by_action"},
        "on_failure": "replay",
        "max_restarts": 99,
    }
    envs = open_by(link, Steady, 2, 2, **options)
    envs.reset()
    processes = [psutil.Process(pid) for pid in (None, unlike_workers["full"].pid, envs.stats()[0]["pid"])]

    def descriptors():
        envs.step(ones(2))
        gc.collect()
        return np.array([process.num_fds() for process in processes])

    descriptors()
    before = descriptors()
    for action in range(2, 14):
        envs.step(np.full(2, action))
        if action % 2:
            kill_runner(envs, 1)
    wait_until(lambda: (descriptors() <= before + 2).all(), "the old runners' descriptors to be closed")


@pytest.mark.parametrize("link", ["direct", "plain"])
def test_mailboxes_work_without_bells(open_by, monkeypatch, link):
    monkeypatch.setattr(mailboxes, "HAS_BELLS", False)
    envs = open_by(link, Medley, env_kwargs=tagged(5), on_failure="replay")
    mirror = Mirror(envs, Medley, tagged(5))
    for turn, way in enumerate(WAYS * 3):
        if turn == 5:
            kill_runner(envs, 1)
        getattr(mirror, way)()
    mirror.check_kept()
    assert not any("eventfd" in name for name in open_files(envs.stats()[0]["pid"]).values())


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_the_python_loop_gives_the_same_results(open_by, unlike_workers, mode):
    assert report(unlike_workers["plain"])["loop"] == "python"
    mirror = Mirror(
        open_by("plain", Medley, env_kwargs=tagged(5), autoreset_mode=mode), Medley, tagged(5), mode
    )
    for way in WAYS * 3:
        getattr(mirror, way)()
    mirror.check_kept()
