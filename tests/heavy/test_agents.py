"""Training on PettingZoo games, and MO-Gymnasium's envs under PyTorch."""
# ruff: noqa: E402

import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import zmqvec
from tests.support.tools import need_module
from tests.support.workers import ROOT, Worker

need_module("stable_baselines3")
need_module("supersuit")

import supersuit
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor

from tests.support.games import Arena, poker
from zmqvec.adapters.pettingzoo import AgentRows
from zmqvec.adapters.sb3 import SB3VecEnv
from zmqvec.adapters.torch import TorchVectorEnv

pytestmark = pytest.mark.timeout(600)


def result_of(script, *args):
    command = [sys.executable, ROOT / "client" / script, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_shared_policy_learns_simple_spread_on_two_workers():
    serve = ("mpe2.simple_spread_v4:parallel_env", "--cores", 1)
    with Worker(*serve) as first, Worker(*serve) as second:
        result = result_of("spread_ppo.py", "--workers", f"{first.address},{second.address}", "--steps", 6400)
    assert result["workers"] == 2
    assert result["mean_return"] > result["random_return"] + 4


def test_our_ppo_learns_a_game_in_which_agents_come_and_go():
    """Arena pays 1.5 plus the action, which is 0, 1 or 2. Whatever they do, agents live for 3.1 steps."""
    result = result_of("ppo.py", "--env", "tests.support.games:alike", "--workers", "", "--steps", 8192)
    assert result["mean_return"] > 3.1 * (1.5 + 1.75)


@pytest.mark.parametrize("given", ["factory", "rows"])
def test_stable_baselines3_learns_a_shared_policy(given):
    torch.set_num_threads(1)
    options = {"num_envs": 4, "processes": 0, "env_kwargs": {"alike": True}}
    if given == "rows":
        envs = SB3VecEnv(AgentRows(zmqvec.make_vec(Arena, autoreset_mode="SameStep", **options)))
    else:
        envs = SB3VecEnv(Arena, **options)
    with closing(envs):
        settings = {"n_steps": 32, "batch_size": 512, "gamma": 0.0, "learning_rate": 3e-3, "seed": 0}
        model = PPO("MlpPolicy", VecMonitor(envs), device="cpu", **settings).learn(3000)
        obs = torch.as_tensor(envs.reset()[:2])
        assert model.policy.get_distribution(obs).distribution.probs[:, 2].min() > 0.6  # Action 2 pays most.
        snapshot, actions = envs.snapshot(), np.ones(16, int)
        ahead = envs.step(actions)[:3]
        assert envs.restore(snapshot).shape == (16, 2)
        np.testing.assert_equal(envs.step(actions)[:3], ahead)
        envs.set_attr("length", 3, indices=[4, 5])
        assert envs.get_attr("length") == [7] * 4 + [3] * 4 + [7] * 8
        with pytest.raises(ValueError, match="without their games"):
            envs.env_method("reset", indices=0)


def test_stable_baselines3_is_told_what_it_cannot_take():
    with pytest.raises(ValueError, match="turn-based"):
        SB3VecEnv(poker, num_envs=1, processes=0)
    with AgentRows(zmqvec.make_vec(Arena, 1, processes=0, env_kwargs={"alike": True})) as rows:  # noqa: SIM117
        with pytest.raises(ValueError, match="SameStep"):
            SB3VecEnv(rows)


def test_the_rows_equal_supersuit_s():
    game = simple_spread_v4.parallel_env(max_cycles=4)
    theirs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(game), 2)
    with closing(
        SB3VecEnv(simple_spread_v4.parallel_env, num_envs=2, processes=0, env_kwargs={"max_cycles": 4})
    ) as ours:
        ours._seeds = [5, None, None, 6, None, None]
        np.testing.assert_equal(ours.reset(), theirs.reset(seed=5)[0])
        for actions in np.random.default_rng(0).integers(5, size=(9, 6)):
            obs, rewards, dones, infos = ours.step(actions)
            expected = theirs.step(actions)
            np.testing.assert_equal((obs, rewards, dones), (*expected[:2], expected[2] | expected[3]))
            for info, other in zip(infos, expected[4], strict=True):
                np.testing.assert_equal(info.get("terminal_observation"), other.get("terminal_observation"))


@pytest.mark.parametrize("env", ["mo_gymnasium:deep-sea-treasure-v0", simple_spread_v4.parallel_env])
def test_vector_rewards_become_tensors(env):
    def make():
        return zmqvec.make_vec(env, 2, processes=0, seed=0, autoreset_mode="SameStep")

    with make() as arrays, TorchVectorEnv(make()) as envs:
        arrays.reset(), envs.reset()
        arrays.action_space.seed(0)
        for _ in range(30):
            actions = arrays.action_space.sample()
            rewards = envs.step(actions)[1]
            assert rewards.ndim == 2
            assert torch.equal(rewards, torch.from_numpy(arrays.step(actions)[1]))
