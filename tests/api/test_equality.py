"""Seeded rollouts equal SyncVectorEnv's bit for bit, infos and dtypes included."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.envs import SPACES
from tests.support.reference import CLIFF_WALKING, MODES, assert_same, assert_same_rollout, sync

every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
PATHS = ["direct", "tcp", "inline"]


def square(names):
    """Give each name every path and every mode, in three cases instead of nine."""
    return [
        pytest.param(name, PATHS[(row + turn) % 3], mode, id=f"{name}-{PATHS[(row + turn) % 3]}-{label}")
        for row, name in enumerate(names)
        for turn, (label, mode) in enumerate(MODES.items())
    ]


@every_mode
def test_every_mode_on_every_path(open_envs, path, mode):
    envs = open_envs("Counter", path, autoreset_mode=mode)
    assert assert_same_rollout(envs, sync("Counter", autoreset_mode=mode), 40) > 20


@pytest.mark.parametrize(
    ("name", "path", "mode"),
    square(["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "FrozenLake-v1", "Blackjack-v1", CLIFF_WALKING]),
)
def test_classic_control_and_toy_text(open_envs, name, path, mode):
    options = {"env_kwargs": {"max_episode_steps": 15}, "autoreset_mode": mode}
    reference = sync(name, **options)
    if name == "FrozenLake-v1":
        # Its reset reports the integer 1, to which Gymnasium would cut the other envs' probabilities.
        keep_fractions(reference)
    assert assert_same_rollout(open_envs(name, path, **options), reference, 40) >= 10


def keep_fractions(reference):
    add_info = reference._add_info

    def widening(infos, info, env):
        if isinstance(info.get("prob"), float) and "prob" in infos:
            infos["prob"] = infos["prob"].astype(float)
        return add_info(infos, info, env)

    reference._add_info = widening


@pytest.mark.parametrize(
    "layout", [[(32, 1)], [(16, 2), (16, 2)], [(1, 1), (31, 3)]], ids=["1x32", "4x8", "uneven"]
)
def test_the_layout_changes_nothing(open_envs, layout):
    envs = open_envs("CartPole-v1", layout=layout)
    assert len(envs.stats()) == sum(batches for _, batches in layout)
    assert assert_same_rollout(envs, sync("CartPole-v1", 32), 40) > 20


@pytest.mark.parametrize(("space", "path", "mode"), square(SPACES))
def test_every_space_as_observation_and_action(open_envs, space, path, mode):
    options = {"env_kwargs": {"space": space}, "autoreset_mode": mode}
    envs, reference = open_envs("Sampler", path, [(3, 2)], **options), sync("Sampler", 3, **options)
    assert assert_same_rollout(envs, reference, 12) > 3
    assert_same(envs.get_attr("actions"), reference.get_attr("actions"))


def test_actions_are_neither_cast_nor_checked(open_envs, path):
    options = {"env_kwargs": {"space": "half_box"}}
    envs, reference = open_envs("Sampler", path, **options), sync("Sampler", **options)
    wide = np.linspace(-9, 9, 30).reshape(5, 2, 3)
    for actions in (
        wide,
        wide.astype(np.int8),
        np.asfortranarray(wide),
        wide[::-1],
        list(wide),
        wide.tolist(),
    ):
        for each in (envs, reference):
            each.reset(seed=0)
            each.step(actions)
    assert_same(envs.get_attr("actions"), reference.get_attr("actions"))


def test_observations_and_rewards_are_cast_as_in_gymnasium(open_envs, path):
    envs, reference = open_envs("Puppet", path), sync("Puppet")
    for each in (envs, reference):
        each.reset()
        each.set_attr(
            "obs", [np.array([0.1, 0.2]), [1, 2], (0.5, 1), np.array([True, False]), np.ones(2, ">f4")]
        )
        each.set_attr("reward", [1, np.float32(0.1), True, np.array(2.5), np.nan])
    assert_same(envs.step([0] * 5), reference.step([0] * 5))


def test_batched_spaces_sample_as_gymnasium_s_do():
    def make():
        env = sync("Sampler", 1, {"space": "dict"}).envs[0]
        env.action_space.seed(3)
        return env

    with zmqvec.make_vec([make] * 3, processes=0) as envs:
        reference = SyncVectorEnv([make] * 3)
        assert list(envs.single_action_space) == ["z", "a"]
        assert_same(envs.action_space.sample(), reference.action_space.sample())
        assert_same(envs.single_action_space.sample(), reference.single_action_space.sample())
