"""PPO in one file, for envs with Box observations and Discrete actions.

    python client/ppo.py --workers sim1:5555,sim2:5555    # `zmqvec serve CartPole-v1 --allow-snapshots`
    python client/ppo.py                                  # Without workers, the envs run on this machine.
    python client/ppo.py --checkpoint run1 --resume       # If it is killed, the same command carries on.

Progress goes to stderr. The last line is JSON, in which `mean_return` is the mean over one fresh episode
per env, played by the trained policy. The settings suit CartPole.

The agents of a parallel PettingZoo game share the policy, and `mean_return` is then that of one agent.
"""

import argparse
import hashlib
import json
import os
import pickle
import sys
import time
from collections import deque
from pathlib import Path

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

import zmqvec
from zmqvec.adapters.pettingzoo import AgentRows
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


def features(obs: torch.Tensor) -> torch.Tensor:
    """Return a fresh copy, since a matrix product's last bits can depend on where its input lies."""
    return obs.flatten(1).to(torch.float32, copy=True)


class Agent(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = network(inputs, actions, 0.01), network(inputs, 1, 1.0)

    def policy(self, obs: torch.Tensor) -> Categorical:
        return Categorical(logits=self.actor(features(obs)), validate_args=False)

    def value(self, obs: torch.Tensor) -> torch.Tensor:
        return self.critic(features(obs)).squeeze(1)


def acting(envs: TorchVectorEnv, infos: dict) -> torch.Tensor:
    """Return the rows whose action the next step uses: all, but for agents that are out of their game."""
    return torch.as_tensor(infos.get("agent_active", [True] * envs.num_envs), device=envs.device)


@torch.no_grad()
def collect(envs: TorchVectorEnv, agent: Agent, now: tuple, returns: torch.Tensor, finished: deque):
    """Step HORIZON times from `now`, an observation and its infos. Return the new `now` and the samples.

    The returns of the episodes that end are added to `finished`.
    """
    steps, (obs, infos) = [], now
    for _ in range(HORIZON):
        actions, active = agent.policy(obs).sample(), acting(envs, infos)
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        dones, rewards = terminations | truncations, rewards.float()
        returns += rewards
        finished.extend(returns[dones].tolist())
        returns[dones] = 0
        rewards *= REWARD_SCALE
        # A truncated episode would have gone on, whether a time limit or a failed worker ended it.
        for env in (truncations & ~terminations).nonzero().flatten().tolist():
            rewards[env] += GAMMA * agent.value(infos["final_obs"][env][None])[0]
        steps.append((obs, actions, rewards, dones, active))  # Results never change, so they need no copy.
        obs = next_obs

    seen, actions, rewards, dones, active = map(torch.stack, zip(*steps, strict=True))
    seen, actions = seen.flatten(0, 1), actions.flatten()
    values = agent.value(torch.cat([seen, obs])).view(HORIZON + 1, -1)
    advantages = torch.zeros_like(values)
    for t in reversed(range(HORIZON)):
        onward = GAMMA * ~dones[t] * (values[t + 1] + LAMBDA * advantages[t + 1])
        advantages[t] = rewards[t] + onward - values[t]
    targets = (advantages + values)[:-1].flatten()
    samples = seen, actions, agent.policy(seen).log_prob(actions), advantages[:-1].flatten(), targets
    return (obs, infos), tuple(column[active.flatten()] for column in samples)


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


class Checkpoints:
    """A folder with all that a run needs to go on, bit for bit, on any workers.

    trainer.pt has the trainer's state, and names the snapshot of the envs beside it. It is replaced last, in
    one step, so a kill at any moment leaves a pair that belongs together.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.file, self.every, self.trust = args.checkpoint / "trainer.pt", args.checkpoint_every, args.trust
        self.settings = {"--num-envs": args.num_envs, "--steps": args.steps, "--seed": args.seed}
        self.saved = None
        if self.file.exists() and not args.resume:
            sys.exit(f"ppo.py: {self.file} is another run's. Pass --resume, or name another folder")
        if self.file.exists():
            try:
                self.saved = torch.load(self.file, "cpu", weights_only=True)
                self.snapshot = zmqvec.Snapshot.load(self.file.with_name(f"{self.saved['update']}.snapshot"))
                settings = self.saved["settings"]
            except (RuntimeError, ValueError, LookupError, EOFError, pickle.UnpicklingError) as error:
                sys.exit(f"ppo.py: cannot resume from {self.file}: {str(error) or 'it is cut short'}")
            if settings != self.settings:
                flags = " ".join(f"{flag} {value}" for flag, value in settings.items())
                sys.exit(f"ppo.py: to resume from {self.file}, pass what that run had: {flags}")
        elif args.resume:
            print(f"there is no {self.file} yet, so this run starts from the beginning", file=sys.stderr)
        args.checkpoint.mkdir(parents=True, exist_ok=True)

    def save(self, update: int, envs: TorchVectorEnv, agent: Agent, optimizer, returns, finished) -> None:
        name = f"{update}.snapshot"
        envs.snapshot().save(self.file.with_name(name))  # With their generators, wrappers and normalisers.
        state = {
            "update": update,
            "settings": self.settings,
            "agent": agent.state_dict(),
            "optimizer": optimizer.state_dict(),
            "returns": returns,
            "finished": list(finished),
            "generator": torch.get_rng_state(),
            "cuda_generator": torch.cuda.get_rng_state(envs.device) if envs.device.type == "cuda" else None,
        }
        with self.file.with_suffix(".partial").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.file)
        for old in self.file.parent.glob("*.snapshot"):
            if old.name != name and old.stem.isdigit():
                old.unlink()

    def load(self, envs: TorchVectorEnv, agent: Agent, optimizer, returns, finished) -> tuple[int, tuple]:
        """Put all back as it was saved. Return the number of updates done, and what `reset` would."""
        state, now = self.saved, envs.restore(self.snapshot, trust=self.trust)
        agent.load_state_dict(state["agent"])
        optimizer.load_state_dict(state["optimizer"])
        returns.copy_(state["returns"])
        finished.extend(state["finished"])
        torch.set_rng_state(state["generator"])
        if state["cuda_generator"] is not None and envs.device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda_generator"], envs.device)
        print(f"resuming after update {state['update']}", file=sys.stderr)
        return state["update"], now


def train(
    envs: TorchVectorEnv, steps: int, seed: int, checkpoints: Checkpoints | None = None
) -> tuple[Agent, int]:
    """Return the trained agent and the number of steps that it took."""
    inputs, actions = gym.spaces.flatdim(envs.single_observation_space), int(envs.single_action_space.n)
    agent = Agent(inputs, actions).to(envs.device)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, foreach=True)
    returns, finished = torch.zeros(envs.num_envs, device=envs.device), deque(maxlen=32)
    run = envs, agent, optimizer, returns, finished
    if checkpoints and checkpoints.saved:
        done, now = checkpoints.load(*run)
    else:
        done, now = 0, envs.reset(seed=seed)
        if checkpoints:
            checkpoints.save(0, *run)  # Envs that have no snapshots are refused before any training.
    per_update = HORIZON * envs.num_envs
    updates = max(1, steps // per_update)
    for update in range(done, updates):
        left = 1 - update / updates
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * left
        now, samples = collect(envs, agent, now, returns, finished)
        learn(agent, optimizer, samples, CLIP * left)
        if checkpoints and ((update + 1) % checkpoints.every == 0 or update + 1 == updates):
            checkpoints.save(update + 1, *run)
        if update % 10 == 9 and finished:
            recent = sum(finished) / len(finished)
            print(f"step {(update + 1) * per_update:>8}  recent return {recent:6.1f}", file=sys.stderr)
    return agent, updates * per_update


@torch.no_grad()
def evaluate(envs: TorchVectorEnv, agent: Agent, seed: int) -> float:
    """Return the mean return of each env's first episode, taking the likeliest actions."""
    obs, infos = envs.reset(seed=seed)
    returns = torch.zeros(envs.num_envs, device=envs.device)
    playing = acting(envs, infos).clone()  # An agent that is not there at the start may never come.
    counted = int(playing.sum())
    while playing.any():
        obs, rewards, terminations, truncations, _ = envs.step(agent.policy(obs).mode)
        returns += rewards * playing
        playing &= ~(terminations | truncations)
    return returns.sum().item() / counted


def open_envs(args: argparse.Namespace) -> zmqvec.ZmqVectorEnv:
    options = {
        "num_envs": args.num_envs,
        "autoreset_mode": "SameStep",
        "on_failure": args.on_failure or "restore",
    }
    if not args.workers:
        return zmqvec.make_vec(args.env or "CartPole-v1", **options)
    try:
        return zmqvec.connect(args.workers, env=args.env, **options)
    except zmqvec.RefusedError as error:
        if args.on_failure or "`run`" not in str(error):
            raise
        print(f"{error}. Using --on-failure restart", file=sys.stderr)  # As with the C++ worker.
        return zmqvec.connect(args.workers, env=args.env, **options | {"on_failure": "restart"})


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
    parser.add_argument(
        "--on-failure",
        choices=["raise", "restart", "replay", "restore"],
        help="by default restore, if the workers can",
    )
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save the run and its envs there")
    parser.add_argument("--checkpoint-every", type=int, default=10, metavar="UPDATES")
    parser.add_argument("--resume", action="store_true", help="go on from --checkpoint, if it holds a run")
    parser.add_argument("--trust", action="store_true", help="resume here from envs that workers saved")
    args = parser.parse_args()
    if args.resume and not args.checkpoint:
        parser.error("--resume needs --checkpoint DIR")
    if args.checkpoint_every < 1:
        parser.error("--checkpoint-every must be at least 1")
    checkpoints = Checkpoints(args) if args.checkpoint else None

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The network is tiny, and the cores are better spent on envs.
    arrays = open_envs(args)
    with arrays:
        if "turn_based" in arrays.metadata:  # These are PettingZoo games.
            try:
                arrays = AgentRows(arrays)
            except ValueError as error:
                sys.exit(f"ppo.py: {error}")
        observations, actions = arrays.single_observation_space, arrays.single_action_space
        if not (isinstance(observations, gym.spaces.Box) and isinstance(actions, gym.spaces.Discrete)):
            sys.exit(f"ppo.py needs Box observations and Discrete actions, not {observations} and {actions}")
        envs = TorchVectorEnv(arrays, device=args.device, scale_images=True)
        began = time.monotonic()
        agent, steps = train(envs, args.steps, args.seed, checkpoints)
        weights = nn.utils.parameters_to_vector(agent.parameters())
        result = {
            "mean_return": evaluate(envs, agent, args.seed + envs.num_envs),
            "steps": steps,
            "weights": hashlib.sha256(weights.numpy(force=True).tobytes()).hexdigest()[:16],
            "seconds": round(time.monotonic() - began, 1),
            "workers": len({batch["worker"] for batch in envs.stats()}),
            "restarts": sum(batch["restarts"] for batch in envs.stats()),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    try:
        main()
    except (zmqvec.ZmqVecError, OSError) as error:
        sys.exit(f"ppo.py: {error}".replace("restore(..., trust=True)", "--trust"))
