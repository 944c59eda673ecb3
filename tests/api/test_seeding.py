"""Every form of seed, on any layout."""

import random

import numpy as np
import pytest

import zmqvec
from tests.support.reference import assert_same, sync


def test_every_form_of_seed(open_envs, path):
    envs, reference = open_envs("Counter", path), sync("Counter")
    for given, meant in [
        (0, 0),
        (np.int32(2**31 - 1), 2**31 - 1),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (2**127, 2**127),
        ([5, 5, None, np.uint8(3), 2**80], [5, 5, None, 3, 2**80]),
        (np.arange(5)[::-1], [4, 3, 2, 1, 0]),
        (None, None),
    ]:
        assert_same(envs.reset(seed=given), reference.reset(seed=meant), f"seed {given}")
        assert envs.np_random_seed == reference.np_random_seed
    assert [rng.random() for rng in envs.np_random] == [rng.random() for rng in reference.np_random]


def test_a_bad_seed_resets_nothing(open_envs):
    envs = open_envs("Counter")
    for seed in (-1, 1.5, "7", True, [1, 2], [0, 1, 2, 3, -4], np.zeros(5)):
        with pytest.raises((TypeError, ValueError), match="seed"):
            envs.reset(seed=seed)
    assert envs.get_attr("episodes") == (0,) * 5


def test_a_seed_sequence_gives_streams_of_its_own(open_envs):
    envs, inline = open_envs("Counter"), open_envs("Counter", "inline")
    seed = np.random.SeedSequence(1)
    assert_same(envs.reset(seed=seed), inline.reset(seed=seed))
    first = envs.np_random_seed
    envs.reset(seed=np.random.SeedSequence(2))
    assert len({*first, *envs.np_random_seed}) == 10
    envs.reset(seed=seed, env_ids=[3])
    assert envs.np_random_seed[3] == first[3]


def test_the_seed_option_serves_only_the_first_reset(open_envs):
    envs, reference = open_envs("Counter", seed=11), sync("Counter")
    assert_same(envs.reset(), reference.reset(seed=11))
    assert_same(envs.reset(), reference.reset())


def test_each_worker_may_have_its_own_seed_and_arguments(shared_workers):
    first, second = shared_workers
    remotes = [
        zmqvec.Remote(first, num_envs=3, seed=0),
        zmqvec.Remote(second, num_envs=2, seed=1000, env_kwargs={"tag": 2}),
    ]
    with zmqvec.connect(
        remotes, env="tests.support.envs:Counter", env_kwargs={"tag": 1, "length": 4}
    ) as envs:
        _, infos = envs.reset()
        assert (infos["tag"].tolist(), infos["limit"].tolist()) == ([1, 1, 1, 2, 2], [4] * 5)
        assert envs.np_random_seed == (0, 1, 2, 1000, 1001)
        envs.reset(seed=50)
        assert envs.np_random_seed == (50, 51, 52, 53, 54)


def test_unseeded_envs_and_runners_all_differ(open_envs):
    envs = open_envs("Counter")
    assert len(set(envs.reset()[0][:, 3])) == 5
    assert len(set(np.ravel(envs.call("global_draws")))) == 10


def test_a_seeded_reset_seeds_the_runner_s_global_generators(open_envs):
    envs, draws = open_envs("Counter"), []
    for seed in (1, 1, 9):
        envs.reset(seed=seed)
        draws.append(envs.call("global_draws"))
    assert draws[0] == draws[1]
    assert len(set(np.ravel(draws[1:]))) == 20


def test_the_caller_s_global_generators_are_left_alone(open_envs, path):
    before = random.getstate(), np.random.get_state()
    open_envs("Counter", path).reset(seed=1)
    assert_same((random.getstate(), np.random.get_state()), before)
