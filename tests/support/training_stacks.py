"""Stacks that people train on, whose state no log of one episode can bring back."""

import gymnasium as gym

from tests.support.stateful_envs import Climber


class LifeLoss(gym.Wrapper):
    """Ends an episode at each lost point, since Pong has no lives, and resets only a finished game."""

    game_over = True

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.game_over = terminated or truncated
        return obs, reward, terminated or reward < 0, truncated, info

    def reset(self, **arguments):
        obs, *_, info = self.env.reset(**arguments) if self.game_over else self.env.step(0)
        return obs, info


def pong():
    env = gym.make("ale_py:ALE/Pong-v5", obs_type="grayscale", repeat_action_probability=0.25)
    return gym.wrappers.FrameStackObservation(LifeLoss(env), 4)


def cheetah():
    env = gym.wrappers.ClipAction(gym.make("HalfCheetah-v5", max_episode_steps=40))
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


def endless():
    return Climber(length=-1)
