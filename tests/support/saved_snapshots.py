"""The snapshot files in tests/formats, which every later release must restore.

`python -m tests.support.saved_snapshots NAME` writes a new one. Never write one again.
"""

import importlib.metadata
import json
import os
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import zmqvec
from tests.support.captured_envs import OldGym
from tests.support.games import Arena, Poker

FOLDER = Path(__file__).parents[1] / "formats" / "snapshots"


def _normalised():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    return gym.wrappers.FrameStackObservation(gym.wrappers.NormalizeObservation(env), 2)


def _control():
    """The suite's pendulum without its textures, which would take a megabyte."""
    os.environ.setdefault("MUJOCO_GL", "disable")
    from dm_control.rl.control import Environment
    from dm_control.suite import pendulum
    from shimmy import DmControlCompatibilityV0

    physics = pendulum.Physics.from_xml_string(
        '<mujoco><worldbody><body name="pole"><joint name="hinge" axis="0 1 0"/>'
        '<geom size=".1" pos="0 0 .5"/>'
        '</body></worldbody><actuator><motor joint="hinge" ctrlrange="-1 1"/></actuator></mujoco>'
    )
    return DmControlCompatibilityV0(Environment(physics, pendulum.SwingUp()))


def _minigrid():
    return gym.wrappers.FilterObservation(gym.make("minigrid:MiniGrid-Dynamic-Obstacles-5x5-v0"), ["image"])


# Each env, and the package of an engine whose later versions may be unable to read it.
ENVS = {
    "classic_control": (_normalised, None),
    "toy_text": (partial(gym.make, "FrozenLake-v1"), None),
    "minigrid": (_minigrid, None),
    "from_gym": (lambda: zmqvec.from_gym(OldGym()), None),
    "parallel_game": (partial(Arena, alike=True), None),
    "turn_based_game": (Poker, None),
    "mujoco": (partial(gym.make, "InvertedDoublePendulum-v5"), "mujoco"),
    "atari": (partial(gym.make, "ale_py:ALE/Pong-v5", obs_type="ram"), "ale-py"),
    "dm_control": (_control, "mujoco"),
}


def _flat(envs, obs, *more):
    space = envs.observation_space
    return np.concatenate([gym.spaces.flatten(space, obs), *map(np.ravel, more)]).tolist()


def _play(envs, actions):
    return [_flat(envs, *envs.step(_typed(each, envs.action_space))[:4]) for each in actions]


def _typed(action, space):
    if isinstance(action, dict):
        return {agent: _typed(own, space[agent]) for agent, own in action.items()}
    return np.array(action, space.dtype)


def check(name):
    """Restore a file and compare the steps that follow. Floats may differ a little from CPU to CPU."""
    make, engine = ENVS[name]
    expected = json.loads((FOLDER / f"{name}.json").read_text())
    with zmqvec.make_vec(make, 1, processes=0) as envs:
        try:
            obs, _ = envs.restore(zmqvec.Snapshot.load(FOLDER / f"{name}.snapshot"))
        except Exception as error:
            if not engine or importlib.metadata.version(engine) == expected["engine"]:
                raise
            assert f"Install {engine}=={expected['engine']}" in str(error)
            return
        got = [_flat(envs, obs), *_play(envs, expected["actions"])]
    for ours, theirs in zip(got, expected["results"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def write(name):
    make, engine = ENVS[name]
    with zmqvec.make_vec(make, 1, processes=0) as envs, (FOLDER / f"{name}.json").open("x") as file:
        envs.action_space.seed(0)
        envs.reset(seed=0)
        for _ in range(27):
            obs = envs.step(envs.action_space.sample())[0]
        envs.snapshot().save(FOLDER / f"{name}.snapshot")
        actions = [envs.action_space.sample() for _ in range(10)]
        results = [_flat(envs, obs), *_play(envs, actions)]
        version = engine and importlib.metadata.version(engine)
        results = [[float(f"{x:.7g}") if x % 1 else int(x) for x in row] for row in results]
        fields = {"engine": version, "actions": actions, "results": results}
        print(json.dumps(fields, default=np.ndarray.tolist), file=file)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        write(each)
