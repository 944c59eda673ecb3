"""The observations of a turn-based game, against PettingZoo's own loop."""

from collections import defaultdict
from functools import partial
from itertools import compress

import numpy as np
import pytest
from pettingzoo.utils.wrappers import FrameStackV3

import zmqvec
from tests.support.games import MASKS, Poker, poker
from tests.support.tools import need_module

need_module("mpe2")

from mpe2 import simple_spread_v4  # noqa: E402


class OneCanvas(Poker):
    """It draws every observation into one buffer, and shows whose it is."""

    def observe(self, agent):
        canvas = vars(self).setdefault("canvas", np.zeros(2, np.int64))
        canvas[:] = self.turns + 1, self.possible_agents.index(agent)
        return canvas


@pytest.mark.parametrize(
    "make",
    [
        lambda: FrameStackV3(simple_spread_v4.env(max_cycles=3), 3),
        lambda: FrameStackV3(poker(), 3),
        lambda: FrameStackV3(poker(style="patient"), 3),
        OneCanvas,
        partial(OneCanvas, style="patient"),
    ],
)
def test_each_agent_sees_what_last_gives_in_its_turns_and_at_its_end(make):
    env, plain = zmqvec.from_pettingzoo(make()), make()
    for seed in range(10):
        plain.reset(seed=seed)
        wanted, seen = defaultdict(list), defaultdict(list)
        for agent in plain.agent_iter():
            obs, _, terminated, truncated, _ = plain.last()
            wanted[agent].append(obs.tolist())
            plain.step(None if terminated or truncated else 1)
        obs, info = env.reset(seed=seed)
        while True:
            for agent in compress(obs, sum(info[mask] for mask in MASKS)):
                seen[agent].append(obs[agent].tolist())
            if not info["agent_active"].any():
                break
            obs, *_, info = env.step(dict.fromkeys(obs, 1))
        assert seen == wanted
