"""States of envs whose packages are large: dm_control, Stable-Baselines3's wrappers, OpenCV's and Box2D."""

import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from tests.support import saved_snapshots
from tests.support.captured_envs import LifeLoss
from tests.support.captures import (
    actions_for,
    build,
    copy_into,
    differences_in_fresh_interpreter,
    first_difference,
    play,
    started,
)
from zmqvec.envs.snapshots.state import SnapshotError, capture, reseed

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(400)]


def control(name, **arguments):
    os.environ.setdefault("MUJOCO_GL", "disable")
    return gym.make(f"shimmy:dm_control/{name}-v0", **arguments)


def preprocessed():
    env = wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Breakout-v5", frameskip=1))
    return wrappers.FrameStackObservation(LifeLoss(env), 4)


def baselines():
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    env = gym.make("ale_py:ALE/Breakout-v5", frameskip=1)
    return Monitor(AtariWrapper(env, action_repeat_probability=0.1))


def resized():
    env = wrappers.AddRenderObservation(gym.make("CartPole-v1", render_mode="rgb_array"))
    return wrappers.ResizeObservation(env, (20, 20))


def converted():
    return wrappers.ArrayConversion(gym.make("Pendulum-v1"), np, np)


TASKS = [
    "cheetah-run",
    "humanoid-run",
    "reacher-hard",
    "finger-turn_hard",
    "manipulator-bring_ball",
]
CASES = {
    **{name: partial(control, name, max_episode_steps=50) for name in TASKS},
    **{make.__name__: make for make in (preprocessed, baselines, resized, converted)},
}


@pytest.fixture(scope="module")
def differences():
    return differences_in_fresh_interpreter(CASES, steps=80)


@pytest.mark.parametrize("name", CASES)
def test_a_state_is_exact_in_a_fresh_interpreter(differences, name):
    assert differences[name] is None


def test_a_seed_reaches_the_task_of_dm_control():
    make = CASES["reacher-hard"]
    source, copy, results = started(make), build(make), []
    for seed in (5, 5, 6):
        reseed(copy_into(copy, source), seed)
        results.append(play(copy, actions_for(copy, 40)))
    assert first_difference(results[0], results[1]) is None
    assert first_difference(results[0], results[2]) is not None


def test_a_monitor_keeps_its_own_file(tmp_path):
    from stable_baselines3.common.monitor import Monitor

    def make(name):
        (tmp_path / name).mkdir()
        return Monitor(gym.make("CartPole-v1"), str(tmp_path / name))

    copy = copy_into(make("copy"), started(partial(make, "source"), steps=3))
    while not copy.step(0)[2]:
        pass
    lines = [(tmp_path / name / "monitor.csv").read_text().count("\n") for name in ("source", "copy")]
    assert lines == [2, 3]  # The header has two.


def test_box2d_is_refused():
    with pytest.raises(SnapshotError, match=r"`env.world` is a Box2D.*__snapshot__"):
        capture(started(partial(gym.make, "LunarLander-v3")), {}, {})


def test_a_seed_reaches_an_env_that_cannot_be_captured():
    reseed(env := started(partial(gym.make, "LunarLander-v3")), 5)
    assert env.np_random.random() == np.random.default_rng(5).random()


@pytest.mark.parametrize(("name", "version"), saved_snapshots.files(heavy=True))
def test_a_file_goes_on_as_it_did(name, version):
    saved_snapshots.check(name, version)
