"""Envs that are given a secret, and are careless with it."""

import os
import sys
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.utils import RecordConstructorArgs

RAISE, CRASH = {"do": "raise"}, {"do": "crash"}  # Options for `reset`.


class Login:
    def __init__(self, token):
        self.token = token

    def __repr__(self):
        return f"Login({self.token!r})"


class Licensed(CartPoleEnv):
    def __init__(self, token, level=1, witness=None, render_mode=None):
        super().__init__(render_mode=render_mode)
        self.token, self.level, self.witness, self.agents = token, level, witness, [token]
        self.metadata = {**self.metadata, "config": {"token": token}, "login": Login(token), "author": "ada"}
        self.metadata |= {"name": f"sim-{token}", "render_modes": ["rgb_array", f"stream-{token}"]}

    @property
    def audited(self):
        Path(self.witness).touch()
        return self.token

    def reset(self, *, seed=None, options=None):
        words = f"no seat for {self.token} at {os.environ.get('SIM_SERVER')}"
        if options == RAISE:
            raise PermissionError(words)
        if options == CRASH:
            print(words, file=sys.stderr, flush=True)
            os._exit(3)
        return super().reset(seed=seed)[0], {"login": Login(self.token)}


class Metered(gym.Wrapper, RecordConstructorArgs):
    def __init__(self, env, account):
        RecordConstructorArgs.__init__(self, account=account)
        super().__init__(env)


gym.register("Licensed-v0", Licensed, max_episode_steps=77, kwargs={"token": "secret-of-the-registry"})


def metered(**kwargs):
    return Metered(gym.make("Licensed-v0", token="secret-of-the-factory", **kwargs), "secret-of-the-wrapper")
