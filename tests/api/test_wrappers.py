"""Gymnasium's vector wrappers give the same results on top of ours as on top of its own."""

import numpy as np
import pytest
from gymnasium import wrappers as single
from gymnasium.wrappers import vector

from tests.support.reference import MODES, assert_same, assert_same_rollout, sync


def for_control(envs):
    envs = vector.ClipAction(vector.RescaleAction(envs, -1, 1))
    envs = vector.NormalizeObservation(vector.RescaleObservation(envs, -1, 1))
    envs = vector.ClipReward(vector.NormalizeReward(envs), -1, 1)
    return vector.DictInfoToList(vector.TransformReward(envs, np.negative))


def for_pictures(envs):
    envs = vector.VectorizeTransformReward(envs, single.ClipReward, min_reward=0, max_reward=3)
    envs = vector.VectorizeTransformObservation(
        envs, single.TransformObservation, func=np.invert, observation_space=None
    )
    return vector.DtypeObservation(
        vector.ReshapeObservation(vector.GrayscaleObservation(envs), (80, 320)), np.float32
    )


def for_dicts(envs):
    return vector.FlattenObservation(vector.FilterObservation(envs, ["z"]))


@pytest.mark.parametrize(
    ("wrap", "name", "kwargs"),
    [
        (for_control, "Pendulum-v1", {"max_episode_steps": 4}),
        (for_pictures, "Camera", {"length": 4}),
        (for_dicts, "Sampler", {"space": "dict"}),
    ],
)
def test_wrappers_that_transform(open_envs, path, wrap, name, kwargs):
    envs, reference = open_envs(name, path, env_kwargs=kwargs), sync(name, env_kwargs=kwargs)
    assert assert_same_rollout(wrap(envs), wrap(reference), 12) > 5


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_episode_statistics(open_envs, mode):
    results = []
    for envs in (
        open_envs("Counter", autoreset_mode=MODES[mode]),
        sync("Counter", autoreset_mode=MODES[mode]),
    ):
        envs = vector.RecordEpisodeStatistics(envs)
        envs.reset(seed=0)
        for _ in range(20):
            envs.step(np.arange(5))
        results.append((list(envs.return_queue), list(envs.length_queue)))
    assert len(results[0][0]) > 10
    assert_same(*results)


def test_closing_a_wrapper_closes_the_envs(open_envs):
    envs = open_envs("Counter")
    wrapped = vector.NormalizeReward(envs)
    assert wrapped.unwrapped is envs
    wrapped.close()
    assert envs.closed
