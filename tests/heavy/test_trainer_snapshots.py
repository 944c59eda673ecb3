"""Snapshots, clones and `on_failure="restore"` through TorchVectorEnv and SB3VecEnv."""

import os
import signal
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError

import zmqvec
from tests.support.tools import need_module
from tests.support.trainer_envs import Masked, normalised_cartpole

need_module("sb3_contrib")

import torch  # noqa: E402
from sb3_contrib import MaskablePPO  # noqa: E402
from stable_baselines3 import PPO  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv  # noqa: E402

from zmqvec.adapters.sb3 import SB3VecEnv  # noqa: E402
from zmqvec.adapters.torch import TorchVectorEnv  # noqa: E402

pytestmark = pytest.mark.timeout(300)

SMALL = {"n_steps": 16, "batch_size": 32, "n_epochs": 1, "seed": 0, "device": "cpu"}


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters())


def test_tensors_come_from_restore_and_clone_and_tensors_may_name_the_envs():
    def play():
        return [envs.step(torch.ones(4, dtype=torch.int64))[:4] for _ in range(30)]

    with TorchVectorEnv(zmqvec.make_vec(normalised_cartpole, 4, processes=2)) as envs:
        envs.reset(seed=0)
        obs, snapshot, future = play()[-1][0], envs.snapshot(), play()
        assert torch.equal(envs.restore(snapshot)[0], obs)
        torch.testing.assert_close(play(), future, rtol=0, atol=0)
        assert torch.equal(envs.restore(snapshot[[1, 0]], torch.tensor([3, 2]))[0], obs[[1, 0]])
        assert torch.equal(envs.clone(torch.tensor(3), torch.arange(2), torch.tensor(5))[0], obs[[1, 1]])
        assert len(envs.snapshot(torch.tensor([2]))) == 1


def test_restore_does_not_skip_a_wrapper_below_torch():
    with TorchVectorEnv(
        gym.wrappers.vector.NormalizeReward(zmqvec.make_vec("CartPole-v1", 2, processes=0))
    ) as envs:
        envs.reset()
        snapshot = envs.snapshot()
        with pytest.raises(TypeError, match="NormalizeReward has no `restore`"):
            envs.restore(snapshot)


def test_sb3_goes_on_from_a_snapshot_with_its_own_state_right():
    def play():
        return [envs.step(np.zeros(3, np.int64)) for _ in range(30)]

    with closing(SB3VecEnv([Masked] * 3, processes=2)) as envs:
        envs.seed(0)
        envs.reset()
        obs, snapshot, future = play()[-1][0], envs.snapshot(), play()
        envs.step_async(np.zeros(3, np.int64))
        for call in (envs.snapshot, lambda: envs.clone(0, 1), lambda: envs.restore(snapshot[0], 0)):
            with pytest.raises(AlreadyPendingCallError):
                call()
        np.testing.assert_equal(envs.restore(snapshot), obs)
        assert envs.reset_infos == [{}] * 3
        np.testing.assert_equal(play(), future)
        np.testing.assert_equal(envs.clone(-1, [0, 1]), future[-1][0][[2, 2]])
        assert envs.reset_infos == [{"episodes": envs.get_attr("episodes", 2)[0]}] * 3
        assert envs.reset_infos[0] is not envs.reset_infos[2]
        envs.seed(7)
        np.testing.assert_equal(envs.restore(snapshot[1], -1), obs[[1]])
        assert envs.reset()[:, 1].tolist() == [
            np.float32(np.random.default_rng(7 + n).random()) for n in range(3)
        ]


def test_sb3s_ppo_resumes_on_another_layout_to_the_same_weights(tmp_path):
    def go_on(model):
        torch.manual_seed(1)  # A saved model holds no generator.
        np.random.seed(1)
        return weights(model.learn(128, reset_num_timesteps=False))

    with closing(SB3VecEnv([normalised_cartpole] * 4, processes=2)) as envs:
        model = PPO("MlpPolicy", envs, **SMALL).learn(128)
        model.save(tmp_path / "model")
        envs.snapshot().save(tmp_path / "envs.snapshot")
        expected = go_on(model)
    with closing(SB3VecEnv([normalised_cartpole] * 4, processes=0)) as envs:
        envs.restore(zmqvec.Snapshot.load(tmp_path / "envs.snapshot"))
        assert torch.equal(go_on(PPO.load(tmp_path / "model", envs, "cpu", force_reset=False)), expected)


class Killer(BaseCallback):
    def _on_step(self):
        if self.n_calls % 25 == 0:
            os.kill(self.training_env.vector_env.stats()[self.n_calls % 2]["pid"], signal.SIGKILL)
        return True


def test_maskable_ppo_learns_the_same_weights_while_runners_are_killed():
    expected = weights(MaskablePPO("MlpPolicy", DummyVecEnv([Masked] * 4), **SMALL).learn(384))
    with closing(SB3VecEnv([Masked] * 4, processes=2, on_failure="restore")) as envs:
        assert torch.equal(weights(MaskablePPO("MlpPolicy", envs, **SMALL).learn(384, Killer())), expected)
        assert [(row["restarts"], row["truncated"]) for row in envs.vector_env.stats()] == [(1, 0), (2, 0)]


@pytest.mark.parametrize("to_file", [False, True])
def test_a_monitor_inside_the_env_keeps_its_episodes_through_a_kill(tmp_path, to_file):
    options = {"vec_env_cls": SB3VecEnv, "vec_env_kwargs": {"processes": 1, "on_failure": "restore"}}
    folder = str(tmp_path) if to_file else None
    with closing(make_vec_env("CartPole-v1", 1, seed=0, monitor_dir=folder, **options)) as envs:
        envs.reset()
        lengths = []
        for step in range(60):
            if step == 35:
                os.kill(envs.vector_env.stats()[0]["pid"], signal.SIGKILL)
            info = envs.step(np.zeros(1, np.int64))[3][0]
            assert "worker_failure" not in info
            lengths += [info["episode"]["l"]] if "episode" in info else []
        assert envs.env_method("get_episode_lengths") == [lengths]
        envs.restore(envs.snapshot())
