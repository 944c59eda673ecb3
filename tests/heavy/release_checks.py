"""What a client does in test_release.py, and the env that it does it to.

Both versions import this module, so it uses only the public API of the release. `python -m` runs one check
with the release's client.
"""

import json
import os
import signal
import sys
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import zmqvec
from tests.support import release
from tests.support.reference import assert_same, assert_same_rollout

ENV = "tests.heavy.release_checks:Drift"
NUM_ENVS = 6
BATCHES = 3


class Drift(gym.Env):
    """A random walk that can be replayed. Every step draws a number, so one that is lost or repeated shows.

    Args:
        picture: "noise" or "plain" adds a large image to the observation. A plain one travels compressed.
    """

    def __init__(self, picture=None):
        self.observation_space = state = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
        if picture:
            image = gym.spaces.Box(0, 255, (160, 160, 3), np.uint8)
            self.observation_space = gym.spaces.Dict(image=image, state=state)
        self.action_space = gym.spaces.Discrete(3)
        self.picture, self.gain = picture, 1.0
        self.runs_on_release = release.holds(zmqvec.__file__)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.position = 0, self.np_random.random()
        self.length = int(self.np_random.integers(4, 12))
        return self._observe(), {"length": self.length}

    def step(self, action):
        self.steps += 1
        self.position += self.gain * (int(action) - 1) + self.np_random.random()
        info = {"steps": self.steps, "position": self.position, "pair": np.float32([self.position, action])}
        if self.steps % 3 == 0:
            info |= {"note": f"step {self.steps}", "nested": {"even": self.steps % 2 == 0}}
        return self._observe(), self.position, self.steps == self.length, False, info

    def _observe(self):
        state = np.float32([self.steps, self.position, self.gain])
        if not self.picture:
            return state
        image = np.empty((160, 160, 3), np.uint8)
        image[:] = self.np_random.integers(0, 256, image.shape if self.picture == "noise" else 3, np.uint8)
        return {"image": image, "state": state}


def make_reference(picture=None, num_envs=NUM_ENVS, **options):
    return SyncVectorEnv([partial(Drift, picture)] * num_envs, **options)


def draw_actions(*shape):
    return np.random.default_rng(0).integers(0, 3, shape)


def assert_same_steps(envs, reference, count):
    for number, actions in enumerate(draw_actions(count, envs.num_envs)):
        assert_same(envs.step(actions), reference.step(actions), f"step {number}")


def total(envs, count):
    return sum(batch[count] for batch in envs.stats())


def small_observations(connect):
    with connect() as envs:
        assert assert_same_rollout(envs, make_reference(), 60) > NUM_ENVS


def images(connect):
    for picture in ("noise", "plain"):
        with connect(picture) as envs:
            assert assert_same_rollout(envs, make_reference(picture), 25) > NUM_ENVS


def same_step_mode(connect):
    mode = {"autoreset_mode": AutoresetMode.SAME_STEP}
    for picture in (None, "noise"):
        with connect(picture, **mode) as envs:
            assert assert_same_rollout(envs, make_reference(picture, **mode), 25) > NUM_ENVS


def _reset_singly(envs):
    """Reset the envs, and return a reference for each that can be stepped apart from the others."""
    envs.reset(seed=7)
    references = [make_reference(num_envs=1) for _ in range(NUM_ENVS)]
    for env_id, reference in enumerate(references):
        reference.reset(seed=7 + env_id)
    return references


def _assert_same_rows(results, references, actions, env_ids):
    """Step each env's own reference with `actions[env_id]`, and compare it with that env's row."""
    *arrays, infos = results
    assert len(arrays[0]) == len(env_ids)
    for row, env_id in enumerate(env_ids):
        *expected, expected_infos = references[env_id].step(actions[[env_id]])
        assert_same([array[[row]] for array in arrays], expected, f"env {env_id}")
        for key in ("steps", "position", "pair", "length"):
            assert (key in infos and infos[f"_{key}"][row]) == (key in expected_infos), key
            if key in expected_infos:
                assert_same(infos[key][[row]], expected_infos[key], f"{key} of env {env_id}")


def subsets(connect):
    with connect() as envs:
        references, random = _reset_singly(envs), np.random.default_rng(1)
        for actions in draw_actions(60, NUM_ENVS):
            ids = random.permutation(NUM_ENVS)[: random.integers(1, NUM_ENVS + 1)]
            _assert_same_rows(envs.step(actions[ids], env_ids=ids), references, actions, ids)
        assert_same(envs.reset(seed=[3], env_ids=[4]), references[4].reset(seed=3))


def send_and_recv(connect):
    with connect() as envs:
        references, sent, ids = _reset_singly(envs), np.zeros(NUM_ENVS, int), np.arange(NUM_ENVS)
        for actions in draw_actions(80, NUM_ENVS):
            sent[ids] = actions[ids]
            envs.send(actions[ids], ids)
            *results, ids = envs.recv()
            _assert_same_rows(results, references, sent, ids)


def step_many(connect):
    for picture in (None, "plain"):
        with connect(picture) as envs:
            reference, chunk = make_reference(picture), draw_actions(16, NUM_ENVS)
            assert_same(envs.reset(seed=7), reference.reset(seed=7))
            obs, *others = envs.step_many(chunk)
            for number, actions in enumerate(chunk):
                own = {key: leaf[number] for key, leaf in obs.items()} if picture else obs[number]
                got = (own, *(column[number] for column in others))
                assert_same(got, reference.step(actions), f"step {number} of the chunk")
            assert_same_steps(envs, reference, 3)


def attributes(connect):
    with connect() as envs:
        reference = make_reference()
        for each in (envs, reference):
            each.reset(seed=7)
            each.set_attr("gain", [0.5 * number for number in range(NUM_ENVS)])
        assert_same_steps(envs, reference, 5)
        for name in ("gain", "position"):
            assert_same(envs.get_attr(name), reference.get_attr(name), name)
        assert envs.get_attr("gain", env_ids=[4, 1]) == (2.0, 0.5)


def killed_runner(connect):
    for picture, mode in ((None, AutoresetMode.NEXT_STEP), ("noise", AutoresetMode.SAME_STEP)):
        with connect(picture, autoreset_mode=mode, on_failure="replay") as envs:
            reference = make_reference(picture, autoreset_mode=mode)
            assert_same_rollout(envs, reference, 14)
            for kills, batch in enumerate((0, 2, 0), 1):
                os.kill(envs.stats()[batch]["pid"], signal.SIGKILL)
                assert_same_steps(envs, reference, 9)
                assert total(envs, "restarts") == kills
            assert total(envs, "replayed") > 0
            assert total(envs, "truncated") == 0


CHECKS = {
    check.__name__: check
    for check in (
        small_observations,
        images,
        same_step_mode,
        subsets,
        send_and_recv,
        step_many,
        attributes,
        killed_runner,
    )
}


def run(check, address, **common):
    """Run a check against the worker at `address`, which must be of the other version than this client."""

    def connect(picture=None, **options):
        envs = zmqvec.connect(
            address,
            num_envs=NUM_ENVS,
            processes=BATCHES,
            env_kwargs={"picture": picture},
            **common,
            **options,
        )
        try:
            assert set(envs.get_attr("runs_on_release")) == {not release.holds(zmqvec.__file__)}
            # Peers with different versions of the direct link fall back to ZeroMQ.
            paths = {"direct", "tcp"} if common["direct"] else {"tcp"}
            assert {batch["path"] for batch in envs.stats()} <= paths
        except BaseException:
            envs.close()
            raise
        return envs

    CHECKS[check](connect)


if __name__ == "__main__":
    release.require_imported()
    run(**json.loads(sys.argv[1]))
