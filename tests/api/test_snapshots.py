"""`snapshot`, `restore`, `clone` and snapshot files."""

import copy
import os
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ResetNeeded

import zmqvec
from tests.support.link_envs import Medley
from tests.support.links import LINKS, kill_runner
from tests.support.reference import assert_same, sync
from tests.support.stateful_envs import Climber, Opaque
from tests.support.workers import Worker

MODES = ["next_step", "same_step", "disabled", "freeze"]
ONES = np.ones(5, int)


def rollout(envs, steps, seed=0):
    """Return all results, through several episodes' ends."""
    envs.action_space.seed(seed)
    results = []
    for _ in range(steps):
        results.append(envs.step(envs.action_space.sample()))
        done = results[-1][2] | results[-1][3]
        if done.any() and envs.autoreset_mode.name == "DISABLED":
            results.append(envs.reset(options={"reset_mask": done}))
    return results


@pytest.fixture(scope="module")
def climbers():
    with zmqvec.make_vec(Climber, 5, processes=0) as envs:
        yield envs


@pytest.fixture
def snapshot(climbers):
    climbers.reset(seed=1)
    return climbers.snapshot()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("link", LINKS)
def test_a_run_goes_on_bit_for_bit_on_another_layout(open_by, link, mode):
    first, twin = (open_by(link, Medley, 5, 3, autoreset_mode=mode) for _ in range(2))
    for envs in (first, twin):
        envs.reset(seed=3)
        last = rollout(envs, 9)[-1]
    snapshot = first.snapshot()
    expected = rollout(twin, 15, seed=1)
    assert_same(rollout(first, 15, seed=1), expected, "after taking a snapshot")
    for envs in (first, open_by(link, Medley, 5, 4, autoreset_mode=mode)):
        assert_same(envs.restore(snapshot), (last[0], {}))
        assert_same(rollout(envs, 15, seed=1), expected)


@pytest.mark.parametrize("mode", ["next_step", "disabled", "freeze"])
def test_an_env_between_episodes_stays_there(open_envs, mode):
    envs, other = (open_envs("Counter", autoreset_mode=mode, env_kwargs={"length": 1}) for _ in range(2))
    envs.reset(seed=0)
    envs.step(ONES)
    other.restore(snapshot := envs.snapshot())
    if mode == "disabled":
        with pytest.raises(ResetNeeded):
            other.step(ONES)
    else:
        assert_same(other.step(ONES), envs.step(ONES))
    with pytest.raises(zmqvec.RefusedError, match="between two episodes"):
        open_envs("Counter", autoreset_mode="same_step", env_kwargs={"length": 1}).restore(snapshot)


def test_subsets_follow_the_order_of_their_ids(open_envs, path):
    envs, reference = open_envs("CartPole-v1", path), sync("CartPole-v1")
    obs, _ = envs.reset(seed=0)
    snapshot = envs.snapshot([4, 0, 2])
    assert (len(snapshot), len(snapshot[1]), len(snapshot[1:]), len(snapshot[[]])) == (3, 1, 2, 0)
    assert_same(envs.restore(snapshot[[2, 0]], [3, 1])[0], obs[[2, 4]])
    reference.reset(seed=[0, 4, 2, 2, 4])
    for _ in range(30):
        assert_same(envs.step(ONES), reference.step(ONES))
    assert len(envs.snapshot([])) == len(envs.restore(snapshot[[]], [])[0]) == len(envs.clone(0, [])[0]) == 0
    with pytest.raises(ValueError, match="has 3 envs, but 5"):
        envs.restore(snapshot)


def test_clones_are_copies_until_they_get_seeds(open_envs, path):
    envs = open_envs("Counter", path, env_kwargs={"length": 50})
    obs, _ = envs.reset(seed=0)
    assert_same(envs.clone(2, [4, 0, 1])[0], obs[[2, 2, 2]])
    obs = envs.step(ONES)[0]
    assert (obs[[0, 1, 4]] == obs[2]).all() and (obs[3] != obs[2]).any()
    envs.clone(2, [4, 1], seed=10)
    draws = [np.random.default_rng(10 + env).integers(2**40) for env in (4, 1)]
    assert envs.step(ONES)[0][[4, 1], 3].tolist() == draws


def test_a_refused_row_leaves_every_env_as_it_was(open_envs, path):
    kwargs = [{"tag": 0}] * 4 + [{"tag": 1}]
    envs, reference = open_envs("Counter", path, env_kwargs=kwargs), sync("Counter", env_kwargs=kwargs)
    other = open_envs("CartPole-v1", path)
    for each in (envs, reference, other):
        each.reset(seed=0)
    with pytest.raises(zmqvec.RefusedError, match=r"env 4.*tag"):
        envs.clone(0, [1, 2, 3, 4])
    with pytest.raises(zmqvec.RefusedError, match="CartPole"):
        envs.restore(other.snapshot())
    for _ in range(8):
        assert_same(envs.step(ONES), reference.step(ONES))


class Board(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, key="cells", size=2, dtype=np.int64):
        self.observation_space = gym.spaces.Dict({key: gym.spaces.Box(0, 9, (size,), dtype)})
        self.obs = {key: np.ones(size, dtype)}

    def reset(self, *, seed=None, options=None):
        return self.obs, {}


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"size": 3}, r"had observation\['cells'\] \(3,\), and this one has \(2,\)"),
        ({"key": "tiles"}, r"had observation\['tiles'\] \(2,\), and this one has none"),
        ({"dtype": np.float32}, "last observation does not fit.*float32"),
    ],
)
def test_arguments_that_a_factory_hides_are_told_by_the_spaces(other, cause):
    with zmqvec.make_vec([partial(Board, **other)], processes=0) as source:
        source.reset()
        snapshot = source.snapshot()
    with zmqvec.make_vec([Board], processes=0) as envs:
        before = envs.reset()
        with pytest.raises(zmqvec.RefusedError, match=cause):
            envs.restore(snapshot)
        assert_same(envs.reset(), before)


def test_busy_envs_and_new_ones_are_refused(open_envs):
    envs = open_envs("Counter")
    with pytest.raises(ResetNeeded, match="envs 0-4"):
        envs.snapshot()
    envs.reset()
    snapshot = envs.snapshot()
    envs.send([1], [2])
    for call in (envs.snapshot, partial(envs.restore, snapshot), partial(envs.clone, 0, [2])):
        with pytest.raises(AlreadyPendingCallError):
            call()
    assert len(envs.snapshot([0, 4])) == 2
    envs.recv()
    envs.step_async(ONES)
    with pytest.raises(AlreadyPendingCallError):
        envs.snapshot()
    envs.step_wait()


def test_restore_replaces_a_lost_batch(open_envs):
    envs = open_envs("Counter")
    envs.reset(seed=0)
    snapshot, expected = envs.snapshot(), envs.step(ONES)
    kill_runner(envs, 1)
    with pytest.raises(zmqvec.WorkerLostError):
        envs.step(ONES)
    envs.restore(snapshot)
    assert_same(envs.step(ONES), expected)


def test_shared_global_generators_are_kept_on_the_same_layout_and_warned_of_on_another():
    make = partial(zmqvec.make_vec, Climber, 4, env_kwargs={"source": "globals"}, share=True)
    with make(processes=2) as envs, make(processes=2) as same, make(processes=1) as other:
        envs.reset(seed=0)
        rollout(envs, 3)
        same.restore(snapshot := envs.snapshot())
        assert_same(rollout(same, 9), rollout(envs, 9))
        with pytest.warns(UserWarning, match="numpy.random"):
            other.restore(snapshot)


def test_what_cannot_be_captured_is_named():
    with zmqvec.make_vec(Opaque, 2, processes=0) as envs:
        envs.reset()
        with pytest.raises(zmqvec.RefusedError, match=r"env\.world.*__snapshot__"):
            envs.snapshot()
        envs.step([0, 0])
    with zmqvec.make_vec("CartPole-v1", 2, processes=0, native=True) as envs:
        envs.reset()
        with pytest.raises(zmqvec.RefusedError, match="native vector env has no snapshots"):
            envs.snapshot()


def test_who_takes_whose_snapshots(open_envs, tmp_path):
    shared, own = open_envs("CartPole-v1"), open_envs("CartPole-v1", "inline")
    obs, _ = shared.reset(seed=0)
    own.reset(seed=9)
    with pytest.raises(zmqvec.RefusedError, match=r"from make_vec.*reseal"):
        shared.restore(own.snapshot())
    with pytest.raises(zmqvec.RefusedError, match="trust=True"):
        own.restore(shared.snapshot())
    assert_same(own.restore(shared.snapshot(), trust=True)[0], obs)
    (key := tmp_path / "key").write_text("another pool's key, quite unlike ours")
    for flags, why in [([], "--allow-snapshots"), (["--allow-snapshots", "--snapshot-key", key], "reseal")]:
        with Worker("CartPole-v1", *flags) as worker, zmqvec.connect(worker.address, 5, processes=1) as envs:
            with pytest.raises(zmqvec.RefusedError, match=why):
                envs.restore(shared.snapshot())
            envs.reset()


def test_a_worker_checks_the_seal_of_a_file_whose_checksum_is_right(open_envs):
    envs = open_envs("CartPole-v1")
    envs.reset(seed=0)
    snapshot = envs.snapshot([0, 1])
    forged = copy.copy(snapshot)
    forged._rows = (snapshot._rows[0]._replace(state=snapshot._rows[1].state),)
    with pytest.raises(zmqvec.RefusedError, match="altered"):
        envs.restore(pickle.loads(pickle.dumps(forged)), [0])


def test_files_and_pickles_hold_all_of_a_snapshot(climbers, snapshot, tmp_path):
    expected = rollout(climbers, 9)
    snapshot.save(tmp_path / "run.snapshot")
    pickled = pickle.dumps(snapshot)
    assert b"zmqvec.client" not in pickled
    for read in (zmqvec.Snapshot.load(str(tmp_path / "run.snapshot")), pickle.loads(pickled)):
        climbers.restore(read)
        assert_same(rollout(climbers, 9), expected)
    with pytest.raises(TypeError, match=r"Snapshot\.load"):
        climbers.restore(tmp_path / "run.snapshot")


def test_a_damaged_file_is_refused_with_the_cause(snapshot, tmp_path):
    snapshot.save(path := tmp_path / "run.snapshot")
    data = path.read_bytes()
    cases = [(data[:length], "cut short") for length in (0, 5, 30, len(data) // 2, len(data) - 1)]
    cases += [
        (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "altered") for at in (17, 40, 99, len(data) - 1)
    ]
    cases += [
        (data + b"\n", "altered"),
        (data.replace(b"\n", b"\r\n"), "text mode"),
        (b"PK\3\4" * 20, "not a snap"),
    ]
    for damaged, cause in cases:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=cause):
            zmqvec.Snapshot.load(path)


def test_a_save_that_fails_leaves_the_old_file(snapshot, tmp_path, monkeypatch):
    snapshot[:2].save(path := tmp_path / "run.snapshot")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*run\.snapshot"):
        snapshot.save(path)
    assert len(zmqvec.Snapshot.load(path)) == 2
    assert [*tmp_path.iterdir()] == [path]
