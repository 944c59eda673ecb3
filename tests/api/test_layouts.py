"""Records have fields for what earlier steps held, so any change in a later one must be noticed."""

import http

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.envs import Screens
from tests.support.reference import assert_same, assert_same_rollout, sync

NUMBERS = [
    *(1, -(2**63), 2**63 - 1, 0.1, -0.0, np.nan, True, np.bool_(True), np.float16(0.1), np.float32(0.1)),
    *(np.float64(0.1), np.int8(-1), np.int64(-1), np.uint64(2**64 - 1)),
]
INFOS = [
    *({"a": number} for number in NUMBERS),
    *({"a": 1, "b": 2.0}, {"b": 2.0, "a": 1}, {"b": 1, "a": 2.0}, {}, {"é": 1}, {7: 1}),
    *({"a": 1, "text": "x"}, {"a": np.ones(2)}, {"a": {"b": 1}}, {f"key {n}": n for n in range(65)}),
]


@pytest.mark.parametrize("form", ["dict", "list"])
def test_infos_may_change_in_any_way_between_steps(open_envs, path, form):
    envs, reference = open_envs("Puppet", path, infos=form), sync("Puppet")
    envs.reset()
    reference.reset()
    actions = np.zeros(5, int)
    for info in INFOS if form == "dict" else [*INFOS, {"a": 2**63}]:
        envs.set_attr("info", [info] * 5)
        reference.set_attr("info", [info if form == "dict" else {}] * 5)
        for _ in range(3):
            got, expected = envs.step(actions), reference.step(actions)
            assert_same(got, expected if form == "dict" else (*expected[:4], [info] * 5))
            assert list(got[4]) == list(expected[4]) if form == "dict" else list(got[4][0]) == list(info)


def test_batches_may_report_one_key_in_different_types(open_envs, path):
    envs = open_envs("Puppet", path)
    envs.reset()
    envs.set_attr("info", [{"a": value} for value in (1, 1, 0.5, True, True)])
    for _ in range(3):
        assert envs.step(np.zeros(5, int))[4]["a"].tolist() == [1, 1, 0.5, 1, 1]


def test_results_are_separate_and_writable(open_envs, path):
    envs = open_envs("Counter", path, env_kwargs={"length": 99})
    envs.reset(seed=0)
    arrays = []
    for _ in range(3):
        *columns, infos = envs.step(np.ones(5, int))
        arrays += [*columns, *infos.values()]
    assert all(array.flags.writeable and array.flags.c_contiguous and array.flags.aligned for array in arrays)
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])


def test_actions_may_change_their_type_between_steps(open_envs, path):
    envs = open_envs("Sampler", path, env_kwargs={"space": "box"}, autoreset_mode="same_step")
    envs.reset(seed=0)
    # The first three have the same number of bytes.
    kinds = [(np.float64, 3), (np.int64, 3), (np.float32, 6), (np.float32, 3), (np.float64, 3)]
    sent = [np.arange(5 * width, dtype=dtype).reshape(width, 5).T for dtype, width in kinds for _ in range(3)]
    for actions in sent:
        envs.step(actions)
    assert_same(envs.get_attr("actions"), tuple([actions[env] for actions in sent] for env in range(5)))


def test_an_env_that_raises_in_a_table_is_named(open_envs, path):
    envs = open_envs("Counter", path, env_kwargs={"length": 99})
    envs.reset()
    for _ in range(3):
        envs.step(np.zeros(5, int))
    with pytest.raises(zmqvec.EnvError, match="poison") as caught:
        envs.step(np.array([0, 0, 0, 99, 0]))
    assert caught.value.env_ids == (3,)


@pytest.mark.parametrize("compression", [None, "auto", "lz4"])
def test_each_frame_may_shrink_in_one_step_and_not_in_the_next(open_envs, compression):
    envs, reference = open_envs("Screens", "tcp", compression=compression), sync("Screens")
    envs.reset(seed=0)
    reference.reset(seed=0)
    got, expected = [], []
    for turn, action in enumerate([0, 0, 0, 1, 1, 2, 2, 3, 3, 0, 0, 3] * 2):
        actions = np.full(5, action)
        if turn % 3:
            got.append(envs.step(actions))
        else:
            envs.send(actions)
            got.append(envs.recv(min_envs=5)[:5])
        expected.append(reference.step(actions))
    assert_same(got, expected)


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("key", [http.HTTPStatus.OK, (1, 2), np.int64(3), 2**70, "\udc80"], ids=ascii)
def test_a_large_observation_may_lie_under_any_key(key, direct):
    with zmqvec.make_vec(Screens, 5, env_kwargs={"key": key}, direct=direct) as envs:
        assert_same_rollout(envs, sync("Screens", env_kwargs={"key": key}), 5)


@pytest.mark.parametrize("direct", [True, False])
def test_an_empty_part_of_an_observation_may_lie_under_any_key(direct):
    def make():
        env, nothing = Screens(), gym.spaces.Dict({2**70: gym.spaces.Tuple(())})
        space = gym.spaces.Tuple([env.observation_space, nothing])
        return gym.wrappers.TransformObservation(env, lambda obs: (obs, {2**70: ()}), space)

    with zmqvec.make_vec(make, 5, direct=direct) as envs:
        assert_same_rollout(envs, gym.vector.SyncVectorEnv([make] * 5), 5)
