"""Native vector envs inside a runner. EnvPool and Atari are in tests/heavy."""

import os
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import zmqvec
from tests.support.tools import need_module
from tests.support.workers import Worker

CRASH = 2


class Counter(gym.Env):
    """Its seed decides how long its episodes are."""

    observation_space = spaces.Dict(count=spaces.Box(0, 99, (1,)), length=spaces.Discrete(9))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None or not hasattr(self, "length"):
            self.length = 2 + (seed or 0) % 4
        self.count = (options or {}).get("start", 0)
        return self.observe(), {"fresh": True}

    def step(self, action):
        if action == CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        self.count += 1
        info = {"odd": {"count": self.count, "name": "x"}} if self.count % 2 else {}
        return self.observe(), float(action), self.count >= self.length, False, info

    def observe(self):
        return {"count": np.array([self.count], np.float32), "length": self.length}


def counters(num_envs, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([Counter] * num_envs, autoreset_mode=mode)


class Clocks(VectorEnv):
    """Has no partial reset, reuses its buffer, and returns other dtypes than it should."""

    single_observation_space = spaces.Box(0, 99, (1,), np.float32)
    single_action_space = spaces.Discrete(4)

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.time, self.done = np.zeros((num_envs, 1)), np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        self.time[:], self.done[:] = 0, False
        return self.time, {"seed": seed}

    def step(self, actions):
        if (actions == CRASH).any():
            os.kill(os.getpid(), signal.SIGKILL)
        if (actions == 3).any():
            raise RuntimeError("the spring broke")
        self.time += 1
        self.time[self.done] = 0
        self.done = actions == 1
        return self.time, np.ones(self.num_envs, np.int32), self.done, np.zeros_like(self.done), {}


def assert_same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), f"\n{ours}\n{theirs}"


def refused(match):
    return pytest.raises((zmqvec.RefusedError, ValueError), match=match)


def test_each_batch_of_a_vector_entry_point_is_gymnasiums_own():
    alone = [gym.make_vec("CartPole-v1", 3, max_episode_steps=15) for _ in range(2)]
    with zmqvec.make_vec(
        "CartPole-v1", num_envs=6, processes=2, native=True, env_kwargs={"max_episode_steps": 15}
    ) as envs:
        first = [alone[0].reset(seed=5)[0], alone[1].reset(seed=8)[0]]
        assert_same(envs.reset(seed=5)[0], np.concatenate(first))
        for actions in np.random.default_rng(0).integers(2, size=(50, 6)):
            parts = zip(alone[0].step(actions[:3])[:4], alone[1].step(actions[3:])[:4], strict=True)
            obs, rewards, terminations, truncations = map(np.concatenate, parts)
            assert_same(envs.step(actions), (obs, rewards.astype(np.float64), terminations, truncations, {}))


def test_a_worker_hosts_a_native_env_for_one_client_after_another():
    with Worker("CartPole-v1", "--native") as worker:
        for _ in range(2):
            alone = gym.make_vec("CartPole-v1", 3)
            with zmqvec.connect(worker.address, num_envs=3, processes=1, direct=False) as envs:
                assert_same(envs.reset(seed=2), alone.reset(seed=2))
                chunk = np.ones((15, 3), int)
                assert_same(envs.step_many(chunk)[0], np.stack([alone.step(each)[0] for each in chunk]))


@pytest.mark.parametrize("info_steps", ["all", "done"])
@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ("NextStep", "NextStep"),
        ("NextStep", "SameStep"),
        ("NextStep", "Disabled"),
        ("NextStep", "freeze"),
        ("SameStep", "SameStep"),
        ("Disabled", "SameStep"),
        ("Disabled", "Disabled"),
    ],
)
def test_every_autoreset_mode_matches_single_envs(own, wanted, info_steps):
    options = {"num_envs": 4, "processes": 0, "autoreset_mode": wanted, "info_steps": info_steps}
    with (
        zmqvec.make_vec(counters, env_kwargs={"mode": AutoresetMode(own)}, **options) as envs,
        zmqvec.make_vec(Counter, **options) as singles,
    ):
        assert_same(envs.reset(seed=[3, 0, 9, 2]), singles.reset(seed=[3, 0, 9, 2]))
        for step in range(1, 25):
            result = envs.step(np.array([0, 1, 1, 0]))
            theirs = singles.step(np.array([0, 1, 1, 0]))
            assert_same(result[:4], theirs[:4])
            np.testing.assert_equal(result[4], theirs[4])
            mask = result[2] if wanted == "Disabled" else np.arange(4) % 2 == step % 2
            if mask.any() and (wanted == "Disabled" or step % 7 == 0):
                ours, theirs = (
                    each.reset(options={"reset_mask": mask, "start": 1}) for each in (envs, singles)
                )
                np.testing.assert_equal(ours, theirs)


def test_results_have_the_right_dtypes_and_outlive_the_envs_buffer():
    with zmqvec.make_vec(Clocks, num_envs=2, processes=0) as envs:
        first, infos = envs.reset(seed=7)
        obs, rewards, *_ = envs.step(np.zeros(2, int))
    assert_same(
        (first, obs, rewards), (np.zeros((2, 1), np.float32), np.ones((2, 1), np.float32), np.ones(2))
    )
    assert infos["seed"].tolist() == [7, 7]


def test_every_seed_of_a_list_counts_for_an_env_with_one_generator():
    with zmqvec.make_vec("CartPole-v1", num_envs=2, processes=0, native=True) as envs:
        first, again, other = (envs.reset(seed=seeds)[0] for seeds in ([1, 5], [1, 5], [1, 6]))
        assert np.array_equal(first, again) and not np.array_equal(first, other)
        assert (envs.reset(options={"low": 0.1, "high": 0.1})[0] == np.float32(0.1)).all()


def test_what_a_vector_env_cannot_do_is_refused_and_changes_nothing():
    with zmqvec.make_vec(Clocks, num_envs=2, processes=1) as envs:
        envs.reset()
        envs.step(np.zeros(2, int))
        for match, request in {
            "reset only some|reset_mask": lambda: envs.reset(options={"reset_mask": np.array([True, False])}),
            "step only some|subsets": lambda: envs.step(np.zeros(1, int), env_ids=[1]),
            "different reset options": lambda: envs.reset(options=[{"a": 1}, {"a": 2}]),
            "seeded only for all": lambda: envs.reset(seed=[1, None]),
            "attributes|invoke": lambda: envs.get_attr("time"),
        }.items():
            with refused(match):
                request()
        assert envs.step(np.zeros(2, int))[0].tolist() == [[2], [2]]


@pytest.mark.parametrize(
    ("env", "options", "match"),
    [
        ("Pendulum-v1", {"native": True}, "no vector entry point"),
        (Counter, {"native": True}, "needs a gymnasium.vector.VectorEnv"),
        (lambda: Clocks(3), {}, "3 envs for a batch of 2"),
        (Clocks, {"autoreset_mode": "SameStep"}, "same_step"),
        (Clocks, {"on_failure": "replay"}, "replay"),
        (Clocks, {"threads": 2}, "threads"),
        (Clocks, {"render_mode": "rgb_array"}, "render_mode"),
        (lambda: Clocks(2), {"env_kwargs": {"max_episode_steps": 5}}, "max_episode_steps"),
        (counters, {"env_kwargs": [{"mode": "NextStep"}, {"mode": "SameStep"}]}, "one set of arguments"),
    ],
)
def test_what_cannot_be_hosted_is_refused(env, options, match):
    with refused(match):
        zmqvec.make_vec(env, num_envs=2, processes=0, **options)


@pytest.mark.parametrize("factory", [lambda: Clocks(2), lambda **kwargs: Clocks(kwargs.get("num_envs", 1))])
def test_a_factory_need_not_name_num_envs(factory):
    with zmqvec.make_vec(factory, num_envs=2, processes=0) as envs:
        assert envs.reset()[0].shape == (2, 1)


def test_copies_of_a_closure_are_one_factory_but_other_closures_are_not(tmp_path):
    def factory(path):
        return lambda num_envs: path.exists() or Clocks(num_envs)

    zmqvec.make_vec(factory(tmp_path / "a"), num_envs=3, processes=1).close()
    with refused("one factory"):
        zmqvec.make_vec([factory(tmp_path / "a"), factory(tmp_path / "b")], processes=0)


def test_a_single_env_may_have_a_num_envs_parameter():
    with zmqvec.make_vec(lambda num_envs=1: Counter(), num_envs=2, processes=0) as envs:
        assert envs.reset(seed=0)[0]["length"].tolist() == [2, 3]


def test_an_exception_fails_the_whole_batch_until_a_reset():
    with zmqvec.make_vec(Clocks, num_envs=4, processes=2) as envs:
        envs.reset()
        with pytest.raises(zmqvec.EnvError, match="the spring broke") as caught:
            envs.step(np.array([0, 0, 0, 3]))
        assert list(caught.value.env_ids) == [2, 3]
        envs.reset()
        assert envs.step(np.zeros(4, int))[0].tolist() == [[1]] * 4


def test_restart_ends_the_episodes_of_a_crashed_batch_together():
    with zmqvec.make_vec(Clocks, num_envs=4, processes=2, on_failure="restart") as envs:
        envs.reset()
        envs.step(np.array([0, 0, 1, 0]))
        obs, _, _, truncations, infos = envs.step(np.array([0, 0, 0, CRASH]))
        assert obs[:, 0].tolist() == [2, 2, 1, 1]
        assert truncations.tolist() == infos["worker_failure"].tolist() == [False, False, True, True]
        assert envs.step(np.zeros(4, int))[0][:, 0].tolist() == [3, 3, 0, 0]
        assert envs.step(np.zeros(4, int))[0][:, 0].tolist() == [4, 4, 1, 1]


def test_restart_spares_an_ended_episode_where_envs_reset_alone():
    with zmqvec.make_vec(counters, num_envs=2, processes=1, on_failure="restart") as envs:
        envs.reset(seed=[0, 3])
        envs.step(np.zeros(2, int))
        assert envs.step(np.zeros(2, int))[2].tolist() == [True, False]
        obs, _, _, truncations, _ = envs.step(np.array([0, CRASH]))
        assert (obs["count"][:, 0].tolist(), truncations.tolist()) == ([0, 2], [False, True])
        assert envs.step(np.zeros(2, int))[0]["count"][:, 0].tolist() == [1, 0]


def test_frames_are_the_vector_envs_own():
    need_module("pygame")
    alone = gym.make_vec("CartPole-v1", 2, render_mode="rgb_array")
    alone.reset(seed=1)
    with zmqvec.make_vec(
        "CartPole-v1", num_envs=2, processes=1, native=True, render_mode="rgb_array"
    ) as envs:
        envs.reset(seed=1)
        assert np.array_equal(envs.render(), alone.render())
