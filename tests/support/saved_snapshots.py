"""The snapshot files in tests/formats, which every later release must restore.

`python -m tests.support.saved_snapshots [NAME...]` writes those of the newest format, in the venv of
tests/heavy. Once a release has had a format, its files are never written again, and their envs never change.
"""

import importlib.metadata
import json
import os
import random
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import zmqvec
from tests.support.captured_envs import OldGym, Plain
from tests.support.games import Arena, Poker
from tests.support.pickled_envs import Facts, GrowsItsSpaces, Hidden, Learns, Paints, Picklers, Pile

_ROOT = Path(__file__).parents[1] / "formats" / "snapshots"
FOLDERS = {1: _ROOT, 2: _ROOT / "format2"}
_levels = []


class Habits(Plain):
    """Keeps state on its class and in its module, and draws from the global generators."""

    steps_ever = 0

    def start(self):
        _levels.append(random.random())

    def advance(self, action):
        Habits.steps_ever += 1
        _levels[-1] += action
        return Habits.steps_ever + sum(_levels) + random.random() + np.random.random()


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
FIRST = [*ENVS]  # Those that format 1 has too.
ENVS |= {
    "variables": (Habits, None),
    "pickling": (Picklers, None),
    "hidden_state": (Hidden, None),
    "hashes": (Facts, None),
    "spaces": (GrowsItsSpaces, None),
    "pygame": (Paints, None),
    "pymunk": (Pile, None),
    "torch": (Learns, None),
}
_HEAVY = ("dm_control", "pymunk", "torch")


def files(*, heavy):
    """Return the name and the format of each file that needs, or does not need, the heavy packages."""
    found = [*((name, 1) for name in FIRST), *((name, 2) for name in ENVS)]
    return [each for each in found if (each[0] in _HEAVY) == heavy]


def _flat(envs, obs, *more):
    space = envs.observation_space
    return np.concatenate([gym.spaces.flatten(space, obs), *map(np.ravel, more)]).tolist()


def _play(envs, actions):
    return [_flat(envs, *envs.step(_typed(each, envs.action_space))[:4]) for each in actions]


def _typed(action, space):
    if isinstance(action, dict):
        return {agent: _typed(own, space[agent]) for agent, own in action.items()}
    return np.array(action, space.dtype)


def check(name, version=1):
    """Restore a file and compare the steps that follow. Floats may differ a little from CPU to CPU."""
    (make, engine), folder = ENVS[name], FOLDERS[version]
    expected = json.loads((folder / f"{name}.json").read_text())
    # Only in a runner does an env have variables of its own.
    with zmqvec.make_vec(make, 1, processes=int(name == "variables")) as envs:
        try:
            obs, _ = envs.restore(zmqvec.Snapshot.load(folder / f"{name}.snapshot"))
        except Exception as error:
            if not engine or importlib.metadata.version(engine) == expected["engine"]:
                raise
            assert f"Install {engine}=={expected['engine']}" in str(error)
            return
        got = [_flat(envs, obs), *_play(envs, expected["actions"])]
    for ours, theirs in zip(got, expected["results"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def write(name):
    (make, engine), folder = ENVS[name], FOLDERS[max(FOLDERS)]
    folder.mkdir(exist_ok=True)
    share = name == "hidden_state"  # So that one file has no variables and no global generators.
    with (
        zmqvec.make_vec(make, 1, processes=1, share=share) as envs,
        (folder / f"{name}.json").open("w") as file,
    ):
        envs.action_space.seed(0)
        envs.reset(seed=0)
        for _ in range(27):
            obs = envs.step(envs.action_space.sample())[0]
        envs.snapshot().save(folder / f"{name}.snapshot")
        actions = [envs.action_space.sample() for _ in range(10)]
        results = [_flat(envs, obs), *_play(envs, actions)]
        version = engine and importlib.metadata.version(engine)
        results = [[float(f"{x:.7g}") if x % 1 else int(x) for x in row] for row in results]
        fields = {"engine": version, "actions": actions, "results": results}
        print(json.dumps(fields, default=np.ndarray.tolist), file=file)


if __name__ == "__main__":
    from tests.support import saved_snapshots  # Or the files would name the classes of `__main__`.

    for each in sys.argv[1:] or ENVS:
        saved_snapshots.write(each)
