"""MO-Gymnasium's envs on a shared worker, against its own vector env."""

import json

import mo_gymnasium
import numpy as np
import pytest
from mo_gymnasium.wrappers.vector import MORecordEpisodeStatistics, MOSyncVectorEnv

import zmqvec
from tests.support.commands import run
from tests.support.links import kill_runner
from tests.support.workers import Worker
from zmqvec.conformance import run_checks

TREASURE = "deep-sea-treasure-v0"


@pytest.fixture(scope="module")
def worker():
    with Worker(f"mo_gymnasium:{TREASURE}") as worker:
        yield worker


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])
@pytest.mark.filterwarnings("ignore:.*precision lowered")  # By MO-Gymnasium's env.
def test_rollouts_equal_mo_gymnasium_s_through_a_kill_and_step_many(worker, direct):
    reference = MORecordEpisodeStatistics(MOSyncVectorEnv([lambda: mo_gymnasium.make(TREASURE)] * 3))
    actions = np.random.default_rng(0).integers(4, size=(40, 3))
    with zmqvec.connect(worker.address, 3, processes=1, direct=direct, on_failure="replay") as envs:
        assert envs.reward_space == envs.get_attr("reward_space")[2] == reference.unwrapped.reward_space
        recorded = MORecordEpisodeStatistics(envs)
        np.testing.assert_equal(recorded.reset(seed=0)[0], reference.reset(seed=0)[0])
        for row in actions:
            np.testing.assert_equal(recorded.step(row)[:4], reference.step(row)[:4])
        assert recorded.episode_count == reference.episode_count > 3
        kill_runner(envs, 0)
        expected = [*map(np.stack, zip(*(reference.step(row)[:4] for row in actions), strict=True))]
        np.testing.assert_equal(envs.step_many(actions)[:4], tuple(expected))


def test_an_env_without_a_reward_space_gives_the_vector_none():
    with zmqvec.make_vec("CartPole-v1", 1, processes=0) as envs:
        assert not hasattr(envs, "reward_space")


def test_run_reports_each_objective(worker):
    arguments = ("--workers", worker.address, "--num-envs", "1", "--steps", "300", "--seed", "0")
    summary = json.loads(run(*arguments, "--json"))
    treasure, time = summary["mean_return"]
    assert treasure > 0
    assert time == pytest.approx(-summary["mean_length"])
    assert f"\n          [1]  mean {time:.2f}, " in run(*arguments)


def test_the_conformance_checks_pass(worker):
    results = [*run_checks(worker.address, only=["vector_rewards_*", "step_gives_*", "autoreset_gives_*"])]
    assert [result.status for result in results] == ["passed"] * len(results) != []
