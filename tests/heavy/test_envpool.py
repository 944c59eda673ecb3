"""EnvPool inside runners, against EnvPool alone."""

import os
import signal

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.api.test_native import assert_same, refused
from tests.support.tools import need_module

need_module("envpool")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def pool(num_envs, seed=0, task="CartPole-v1", **kwargs):
    import envpool

    return envpool.make_gymnasium(task, num_envs=num_envs, seed=seed, num_threads=1, **kwargs)


def ones(count):
    return np.ones(count, int)


@pytest.mark.parametrize("task", ["CartPole-v1", "HalfCheetah-v4", "MiniGrid-Empty-5x5-v0"])
def test_two_batches_match_one_pool_after_each_seeded_reset(task):
    kwargs = {"task": task, "max_episode_steps": 12}
    with zmqvec.make_vec(pool, num_envs=5, processes=2, env_kwargs=kwargs) as envs:
        envs.action_space.seed(0)
        for seed in (3, 3, [9, 2, 7, 7, 0]):
            alone = pool(5, seed, **kwargs)
            np.testing.assert_equal(envs.reset(seed=seed)[0], alone.reset()[0])
            for _ in range(30):
                actions = envs.action_space.sample()
                *ours, infos = envs.step(actions)
                *theirs, their_infos = alone.step(actions)
                np.testing.assert_equal(ours, theirs)
                assert ours[1].dtype == np.float64
                assert {key for key in infos if key[0] != "_"} == set(their_infos) - {"env_id", "players"}
                assert_same(infos["elapsed_step"], their_infos["elapsed_step"])


def test_unseeded_batches_differ_and_big_seeds_repeat():
    with zmqvec.make_vec(pool, num_envs=4, processes=2) as envs:
        assert len(np.unique(envs.reset()[0], axis=0)) == 4
        first, again = (envs.reset(seed=2**63)[0] for _ in range(2))
        assert np.array_equal(first, again) and len(np.unique(first, axis=0)) == 4


def test_a_pool_that_is_normalized_as_a_whole_is_one_batch():
    def normalized(num_envs):
        return gym.wrappers.vector.NormalizeReward(pool(num_envs))

    with zmqvec.make_vec(normalized, num_envs=4) as envs:
        assert len({row["pid"] for row in envs.stats()}) == 1


def clipped(envs):
    return gym.wrappers.vector.ClipReward(envs, max_reward=0.5)


@pytest.mark.parametrize(
    ("factory", "kwargs"),
    [
        (pool, {"seed": 7}),
        (lambda num_envs: pool(num_envs, 7), {}),
        (lambda num_envs, **kwargs: pool(num_envs, seed=7, **kwargs), {}),
        (lambda num_envs: clipped(pool(num_envs, 7)), {}),
    ],
)
def test_batches_with_a_fixed_seed_are_one_pool_with_that_seed(factory, kwargs):
    with zmqvec.make_vec(factory, num_envs=5, processes=2, env_kwargs=kwargs) as envs:
        assert_same(envs.reset()[0], pool(5, 7).reset()[0])
        for seed in (2, [9, 2, 7, 7, 0], 7):
            alone = pool(5, seed)
            assert_same(envs.reset(seed=seed)[0], alone.reset()[0])
            assert_same(envs.step(ones(5))[0], alone.step(ones(5))[0])


def test_a_factory_that_drops_its_seed_is_seeded_all_the_same():
    def deaf(num_envs, seed):
        return pool(num_envs, render_mode="rgb_array")

    with zmqvec.make_vec(deaf, num_envs=4, processes=2) as envs:
        assert len(np.unique(envs.reset()[0], axis=0)) == 4
        assert_same(envs.reset(seed=5)[0], pool(4, 5).reset()[0])
        assert envs.render()[3].shape == (400, 600, 3)


def test_subsets_and_masks_leave_the_other_envs_alone():
    alone = pool(4, 1)
    expected = alone.reset()[0]
    with zmqvec.make_vec(pool, num_envs=4, processes=1) as envs:
        envs.reset(seed=1)
        expected[[3, 0]] = alone.step(np.array([1, 0]), np.array([3, 0]))[0]
        assert_same(envs.step(np.array([1, 0]), env_ids=[3, 0])[0], expected[[3, 0]])
        assert_same(envs.reset(env_ids=[2, 0])[0], (fresh := alone.reset(np.array([2, 0]))[0]))
        expected[[2, 0]], expected[[1]] = fresh, alone.reset(np.array([1]))[0]
        obs, infos = envs.reset(options={"reset_mask": np.arange(4) == 1})
        assert_same(obs, expected)
        assert infos["_elapsed_step"].tolist() == [False, True, False, False]
        with refused("all envs of a batch"):
            envs.reset(seed=1, env_ids=[0])
        with pytest.raises((zmqvec.ZmqVecError, ValueError), match="shape"):
            envs.step(np.ones((4, 2), int))
        assert_same(envs.step(ones(4))[0], alone.step(ones(4))[0])


def test_same_step_has_the_pools_own_episodes():
    alone = pool(1, 6)
    alone.reset()
    with zmqvec.make_vec(pool, num_envs=3, processes=0, autoreset_mode="SameStep") as envs:
        envs.reset(seed=4)
        endings = 0
        for _ in range(40):
            obs, _, terminations, _, infos = envs.step(ones(3))
            theirs, _, terminated, _, _ = alone.step(ones(1))
            assert terminations[2] == terminated[0]
            if terminated[0]:
                endings += 1
                assert_same(infos["final_obs"][2], theirs[0])
                theirs = alone.step(ones(1))[0]
            assert_same(obs[2], theirs[0])
        assert endings > 2


def test_frozen_envs_stand_still_even_in_their_pictures():
    with zmqvec.make_vec(
        pool, num_envs=2, processes=0, autoreset_mode="freeze", render_mode="rgb_array"
    ) as envs:
        envs.reset(seed=0)
        assert sum(envs.step(ones(2))[2] for _ in range(20)).tolist() == [1, 1]
        frames = envs.render()
        assert envs.step(ones(2))[4]["frozen"].all()
        assert frames[0].shape == (400, 600, 3) and np.array_equal(frames, envs.render())


def test_restart_gives_a_killed_pool_new_episodes(tmp_path):
    def telling(num_envs, seed):
        (tmp_path / "pid").write_text(str(os.getpid()))
        return pool(num_envs, seed)

    with zmqvec.make_vec(telling, num_envs=2, processes=1, on_failure="restart") as envs:
        first = envs.reset(seed=0)[0]
        last = envs.step(ones(2))[0]
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        obs, _, _, truncations, infos = envs.step(ones(2))
        assert np.array_equal(obs, last) and truncations.all() and infos["worker_failure"].all()
        obs, _, _, _, infos = envs.step(ones(2))
        assert not infos["elapsed_step"].any() and not np.array_equal(obs, first)
        assert envs.step(ones(2))[4]["elapsed_step"].tolist() == [1, 1]


def test_a_wrapped_pool_is_seeded_but_not_reset_in_part():
    def wrapped(num_envs, seed):
        return gym.wrappers.vector.ClipReward(pool(num_envs, seed), max_reward=0.5)

    with zmqvec.make_vec(wrapped, num_envs=2, processes=0) as envs:
        assert_same(envs.reset(seed=8)[0], pool(2, 8).reset()[0])
        assert envs.step(ones(2))[1].tolist() == [0.5, 0.5]
        with refused("only some|reset_mask"):
            envs.reset(options={"reset_mask": np.array([True, False])})


def test_an_asynchronous_pool_is_refused():
    with refused("asynchronous"):
        zmqvec.make_vec(pool, num_envs=4, processes=0, env_kwargs={"batch_size": 2})
