"""Three agents learn mpe2's simple_spread with one shared policy, by the PPO of ppo.py beside this file.

    zmqvec serve mpe2.simple_spread_v4:parallel_env              # On each worker.
    python client/spread_ppo.py --workers sim1:5555,sim2:5555
    python client/spread_ppo.py                                  # Without workers, the games run here.

The last line is JSON. `mean_return` is one agent's mean return in fresh games, by the game's own rewards, and
`random_return` is that of a random policy in the same games.
"""

import argparse
import json
import os
import sys
import time

import numpy as np
import ppo
import torch
from gymnasium.vector import VectorWrapper

import zmqvec
from zmqvec.adapters.pettingzoo import AgentRows
from zmqvec.adapters.torch import TorchVectorEnv

GAME = "mpe2.simple_spread_v4:parallel_env"
EVALUATIONS = 3  # Each plays every game once.
LANDMARKS, OTHER_AGENTS = slice(4, 10), slice(10, 14)  # An observation has the way to each, as x and y.

ppo.HORIZON, ppo.GAMMA, ppo.LAMBDA, ppo.LEARNING_RATE, ppo.REWARD_SCALE = 25, 0.9, 0.8, 3e-3, 3.0


class NearestFirst(VectorWrapper):
    """Sorts the landmarks and the other agents by distance, so that the policy need not learn each order."""

    def reset(self, **kwargs):
        obs, infos = self.env.reset(**kwargs)
        return self.sort(obs), infos

    def step(self, actions):
        obs, *outcome, infos = self.env.step(actions)
        for row in np.flatnonzero(infos.get("_final_obs", ())):
            infos["final_obs"][row] = self.sort(infos["final_obs"][row][None])[0]
        return self.sort(obs), *outcome, infos

    @staticmethod
    def sort(obs: np.ndarray) -> np.ndarray:
        obs = obs.copy()
        for part in (LANDMARKS, OTHER_AGENTS):
            ways = obs[:, part].reshape(len(obs), -1, 2)
            order = np.square(ways).sum(2, keepdims=True).argsort(1)
            obs[:, part] = np.take_along_axis(ways, order, 1).reshape(len(obs), -1)
        return obs


class RewardChanges(VectorWrapper):
    """Pays the change in the reward. The reward itself is a distance, which mostly tells how a game began."""

    def reset(self, **kwargs):
        self.before = np.full(self.num_envs, np.nan)
        return self.env.reset(**kwargs)

    def step(self, actions):
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        changes = np.nan_to_num(rewards - self.before)  # An episode's first step has none.
        self.before = np.where(terminations | truncations, np.nan, rewards)
        return obs, changes, terminations, truncations, infos


def mean_return(rows: VectorWrapper, policy, seed: int) -> float:
    """Play each game EVALUATIONS times. `policy` turns observations into actions."""
    total = 0.0
    for number in range(EVALUATIONS):
        obs, _ = rows.reset(seed=seed + number * rows.num_envs)
        playing = np.ones(rows.num_envs, bool)
        while playing.any():
            obs, rewards, terminations, truncations, _ = rows.step(policy(obs))
            total += rewards[playing].sum()
            playing &= ~(terminations | truncations)
    return total / (EVALUATIONS * rows.num_envs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--workers", default=os.environ.get("ZMQVEC_WORKERS"), help="comma-separated addresses"
    )
    parser.add_argument("--env", help="simple_spread's name, if the workers serve several envs")
    parser.add_argument("--num-envs", type=int, default=16, help="games")
    parser.add_argument("--steps", type=int, default=30_000, help="in all games together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--on-failure", choices=["raise", "restart", "replay", "restore"], default="restart")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The network is tiny, and the cores are better spent on games.
    options = {"num_envs": args.num_envs, "autoreset_mode": "SameStep", "on_failure": args.on_failure}
    if args.workers:
        games = zmqvec.connect(args.workers, env=args.env, **options)
    else:
        games = zmqvec.make_vec(args.env or GAME, **options)
    with games:
        agents = games.metadata.get("agents", ())
        if not str(games.metadata.get("name")).startswith("simple_spread") or len(agents) != 3:
            sys.exit(f"spread_ppo.py is for {GAME} with its three agents; ppo.py takes other envs")
        began, rows = time.monotonic(), NearestFirst(AgentRows(games))
        agent, steps = ppo.train(TorchVectorEnv(RewardChanges(rows)), args.steps * len(agents), args.seed)
        rows.action_space.seed(args.seed)
        policies = {
            "mean_return": lambda obs: agent.policy(torch.from_numpy(obs)).mode.numpy(),
            "random_return": lambda _: rows.action_space.sample(),
        }
        result = {
            name: mean_return(rows, each, args.seed + games.num_envs) for name, each in policies.items()
        }
        result |= {
            "steps": steps // len(agents),
            "seconds": round(time.monotonic() - began, 1),
            "workers": len({batch["worker"] for batch in games.stats()}),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    try:
        main()
    except zmqvec.ZmqVecError as error:
        sys.exit(f"spread_ppo.py: {error}")
