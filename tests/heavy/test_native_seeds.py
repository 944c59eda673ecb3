"""Batches of a native vector env differ, though one factory builds them all. EnvPool has its own file."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.api.test_native import Clocks, assert_same, refused
from tests.support.drawing_envs import draw, sync_draws


class Noise(Clocks):
    """It takes a seed only when it is built."""

    def __init__(self, num_envs, draw):
        super().__init__(num_envs)
        self.draw = draw

    def reset(self, *, seed=None, options=None):
        return self.draw((self.num_envs, 1)), {}


def noise(num_envs, seed):
    return Noise(num_envs, np.random.default_rng(seed).random)


def global_noise(num_envs):
    np.random.seed(0)
    return Noise(num_envs, np.random.random)


def seeded_cartpoles(num_envs, mode):
    envs = gym.make_vec("CartPole-v1", num_envs, vectorization_mode=mode)
    envs.reset(seed=0)
    return envs


@pytest.mark.parametrize(
    ("factory", "kwargs"),
    [
        (noise, {"seed": 5}),
        (partial(noise, seed=5), {}),
        (lambda num_envs: noise(num_envs, 5), {}),
        (global_noise, {}),
        (lambda num_envs: Noise(num_envs, draw), {}),
        (sync_draws, {}),
        (seeded_cartpoles, {"mode": "async"}),
    ],
)
def test_batches_with_a_fixed_seed_differ_and_repeat(factory, kwargs):
    runs = []
    for seed in (None, 3, 3):
        with zmqvec.make_vec(factory, num_envs=4, processes=2, env_kwargs=kwargs) as envs:
            runs.append(envs.reset(seed=seed)[0])
        assert len(np.unique(runs[-1], axis=0)) == 4
    assert_same(runs[1], runs[2])


def test_a_sync_vector_env_is_not_split_among_the_cores():
    with zmqvec.make_vec(sync_draws, num_envs=4) as envs:
        assert len(envs.stats()) == 1
        assert_same(envs.reset(seed=0)[0], np.random.default_rng(0).random((4, 1)))


def test_a_list_of_seeds_for_every_batch_is_refused():
    with refused("same episodes"):
        zmqvec.make_vec(noise, num_envs=4, processes=2, env_kwargs={"seed": [4, 9]})
