"""PPO in one file, for envs with Box observations and Discrete actions.

    python client/ppo.py --workers sim1:5555,sim2:5555    # Each runs `zmqvec serve CartPole-v1`.
    python client/ppo.py                                  # Without workers, the envs run on this machine.

Progress goes to stderr. The last line is JSON, in which `mean_return` is the mean over one fresh episode
per env, played by the trained policy. The settings suit CartPole.
"""

import argparse
import json
import os
import sys
import time
from collections import deque

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

import zmqvec
from zmqvec.adapters.torch import TorchVectorEnv

HORIZON, EPOCHS = 32, 10  # Steps per env between updates; gradient steps per update.
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 2e-3
REWARD_SCALE = 0.05  # Keeps values near the size that a new network puts out.


def network(inputs: int, outputs: int, last_gain: float) -> nn.Module:
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, last_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = network(inputs, actions, 0.01), network(inputs, 1, 1.0)

    def policy(self, obs: torch.Tensor) -> Categorical:
        return Categorical(logits=self.actor(obs.flatten(1).float()), validate_args=False)

    def value(self, obs: torch.Tensor) -> torch.Tensor:
        return self.critic(obs.flatten(1).float()).squeeze(1)


@torch.no_grad()
def collect(envs: TorchVectorEnv, agent: Agent, obs: torch.Tensor, returns: torch.Tensor, finished: deque):
    """Step HORIZON times. Return the last observation and the samples; add ended episodes to `finished`."""
    steps = []
    for _ in range(HORIZON):
        actions = agent.policy(obs).sample()
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        dones, rewards = terminations | truncations, rewards.float()
        returns += rewards
        finished.extend(returns[dones].tolist())
        returns[dones] = 0
        rewards *= REWARD_SCALE
        # A truncated episode would have gone on, whether a time limit or a failed worker ended it.
        for env in (truncations & ~terminations).nonzero().flatten().tolist():
            rewards[env] += GAMMA * agent.value(infos["final_obs"][env][None])[0]
        steps.append((obs, actions, rewards, dones))  # No copy is needed: results never change afterwards.
        obs = next_obs

    seen, actions, rewards, dones = map(torch.stack, zip(*steps, strict=True))
    seen, actions = seen.flatten(0, 1), actions.flatten()
    values = agent.value(torch.cat([seen, obs])).view(HORIZON + 1, -1)
    advantages = torch.zeros_like(values)
    for t in reversed(range(HORIZON)):
        onward = GAMMA * ~dones[t] * (values[t + 1] + LAMBDA * advantages[t + 1])
        advantages[t] = rewards[t] + onward - values[t]
    targets = (advantages + values)[:-1].flatten()
    return obs, (seen, actions, agent.policy(seen).log_prob(actions), advantages[:-1].flatten(), targets)


def learn(agent: Agent, optimizer: torch.optim.Optimizer, samples: tuple, clip: float) -> None:
    obs, actions, old_log_probs, advantages, targets = samples
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        ratios = (agent.policy(obs).log_prob(actions) - old_log_probs).exp()
        gain = torch.min(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()
        loss = 0.5 * (agent.value(obs) - targets).square().mean() - gain
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()


def train(envs: TorchVectorEnv, steps: int, seed: int) -> tuple[Agent, int]:
    """Return the trained agent and the number of steps that it took."""
    inputs, actions = gym.spaces.flatdim(envs.single_observation_space), int(envs.single_action_space.n)
    agent = Agent(inputs, actions).to(envs.device)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, foreach=True)
    obs, _ = envs.reset(seed=seed)
    returns, finished = torch.zeros(envs.num_envs, device=envs.device), deque(maxlen=32)
    per_update = HORIZON * envs.num_envs
    updates = max(1, steps // per_update)
    for update in range(updates):
        left = 1 - update / updates
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * left
        obs, samples = collect(envs, agent, obs, returns, finished)
        learn(agent, optimizer, samples, CLIP * left)
        if update % 10 == 9 and finished:
            recent = sum(finished) / len(finished)
            print(f"step {(update + 1) * per_update:>8}  recent return {recent:6.1f}", file=sys.stderr)
    return agent, updates * per_update


@torch.no_grad()
def evaluate(envs: TorchVectorEnv, agent: Agent, seed: int) -> float:
    """Return the mean return of each env's first episode, taking the likeliest actions."""
    obs, _ = envs.reset(seed=seed)
    returns = torch.zeros(envs.num_envs, device=envs.device)
    playing = torch.ones_like(returns, dtype=torch.bool)
    while playing.any():
        obs, rewards, terminations, truncations, _ = envs.step(agent.policy(obs).mode)
        returns += rewards * playing
        playing &= ~(terminations | truncations)
    return returns.mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--workers", default=os.environ.get("ZMQVEC_WORKERS"), help="comma-separated addresses"
    )
    parser.add_argument("--env", help="by default the workers' only env, or CartPole-v1 without workers")
    parser.add_argument("--num-envs", type=int, default=16)
    parser.add_argument("--steps", type=int, default=80_000, help="in all envs together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--on-failure", choices=["raise", "restart", "replay"], default="restart")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The network is tiny, and the cores are better spent on envs.
    options = {"num_envs": args.num_envs, "autoreset_mode": "SameStep", "on_failure": args.on_failure}
    if args.workers:
        arrays = zmqvec.connect(args.workers, env=args.env, **options)
    else:
        arrays = zmqvec.make_vec(args.env or "CartPole-v1", **options)
    with arrays:
        observations, actions = arrays.single_observation_space, arrays.single_action_space
        if not (isinstance(observations, gym.spaces.Box) and isinstance(actions, gym.spaces.Discrete)):
            sys.exit(f"ppo.py needs Box observations and Discrete actions, not {observations} and {actions}")
        envs = TorchVectorEnv(arrays, device=args.device, scale_images=True)
        began = time.monotonic()
        agent, steps = train(envs, args.steps, args.seed)
        result = {
            "mean_return": evaluate(envs, agent, args.seed + envs.num_envs),
            "steps": steps,
            "seconds": round(time.monotonic() - began, 1),
            "workers": len({batch["worker"] for batch in envs.stats()}),
            "restarts": sum(batch["restarts"] for batch in envs.stats()),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    try:
        main()
    except zmqvec.ZmqVecError as error:
        sys.exit(f"ppo.py: {error}")
