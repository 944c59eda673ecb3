"""Three agents learn mpe2's simple_spread with one shared policy, by the PPO of ppo.py beside this file.

    zmqvec serve mpe2.simple_spread_v4:parallel_env --allow-policies    # On each worker.
    python client/spread_ppo.py --workers sim1:5555,sim2:5555
    python client/spread_ppo.py    # Without workers, the games run here.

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

import zmqvec
from zmqvec.adapters.pettingzoo import AgentRows
from zmqvec.adapters.torch import TorchVectorEnv

GAME = "mpe2.simple_spread_v4:parallel_env"
EVALUATIONS = 3  # Each plays every game once.
LANDMARKS, OTHER_AGENTS = slice(4, 10), slice(10, 14)  # An observation has the way to each, as x and y.


class NearestFirst(ppo.Agent):
    """Sorts the landmarks and the other agents by distance, so that the policy need not learn each order."""

    def features(self, obs: torch.Tensor) -> torch.Tensor:
        parts = [obs[:, : LANDMARKS.start]]
        for part in (LANDMARKS, OTHER_AGENTS):
            ways = obs[:, part].reshape(-1, (part.stop - part.start) // 2, 2)
            order = ways.square().sum(2, keepdim=True).argsort(1)
            parts.append(ways.gather(1, order.expand_as(ways)).flatten(1))
        return torch.cat([*parts, obs[:, OTHER_AGENTS.stop :]], 1)


class RewardChanges(ppo.Settings):
    """Pays the change in the reward. The reward itself is a distance, which mostly tells how a game began."""

    def rewards(self, rollout: zmqvec.Rollout) -> torch.Tensor:
        rewards = super().rewards(rollout)
        changes = torch.zeros_like(rewards)  # The first step of a rollout or an episode has none.
        changes[1:] = rewards.diff(dim=0) * rollout.valid[:-1]
        return changes


# A rollout is one game: 25 steps, and one that resets.
SETTINGS = RewardChanges(
    horizon=26, epochs=10, minibatches=1, learning_rate=3e-3, gamma=0.9, gae_lambda=0.8, reward_scale=3.0
)


def mean_return(rows: AgentRows, policy, seed: int) -> float:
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
    options = {"num_envs": args.num_envs, "on_failure": args.on_failure}
    if args.workers:
        games = zmqvec.connect(args.workers, env=args.env, **options)
    else:
        games = zmqvec.make_vec(args.env or GAME, **options)
    with games:
        agents = games.metadata.get("agents", ())
        if not str(games.metadata.get("name")).startswith("simple_spread") or len(agents) != 3:
            sys.exit(f"spread_ppo.py is for {GAME} with its three agents; ppo.py takes other envs")
        began, rows = time.monotonic(), AgentRows(games)
        agent = NearestFirst(rows.single_observation_space, rows.single_action_space)
        steps = ppo.train(TorchVectorEnv(rows), agent, SETTINGS, args.steps * len(agents), args.seed)
        agent.eval()
        rows.action_space.seed(args.seed)
        policies = {
            "mean_return": lambda obs: agent(torch.from_numpy(obs))["action"].numpy(),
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
