"""PPO on rollouts in one file, for envs with Box observations and Discrete or Box actions.

    zmqvec serve CartPole-v1 --allow-policies --allow-snapshots    # On each worker.
    python client/ppo.py --workers sim1:5555,sim2:5555
    python client/ppo.py --env HalfCheetah-v5 --steps 1000000      # Without workers, the envs run here.
    python client/ppo.py --checkpoint run1 --resume                # If it is killed, this carries on.

The policy runs beside the envs, which collect the next rollout while this process learns from the last.

Progress goes to stderr. The last line is JSON, in which `mean_return` is the mean over one fresh episode
per env, played by the trained policy.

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
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import zmqvec
from zmqvec.adapters.pettingzoo import AgentRows
from zmqvec.adapters.torch import TorchVectorEnv


@dataclass
class Settings:
    horizon: int  # Steps per env in a rollout. Each rollout gives one update.
    epochs: int
    minibatches: int
    learning_rate: float
    gamma: float
    gae_lambda: float
    clip: float = 0.2
    reward_scale: float = 0.05  # Keeps values within a few units, which a new network soon reaches.

    def rewards(self, rollout: zmqvec.Rollout) -> torch.Tensor:
        return self.reward_scale * rollout.rewards.float()


# These suit CartPole and HalfCheetah.
DISCRETE = Settings(horizon=32, epochs=10, minibatches=1, learning_rate=2e-3, gamma=0.99, gae_lambda=0.95)
CONTINUOUS = Settings(horizon=64, epochs=5, minibatches=4, learning_rate=2e-3, gamma=0.98, gae_lambda=0.9)


def network(inputs: int, outputs: int) -> nn.Module:
    """Its outputs start near 0, so that a new critic's noise does not drown the first rewards."""
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, 0.01], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
    # The other biases stay random. With centred inputs, it would be slow to learn a constant without them.
    nn.init.zeros_(layers[2].bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Normaliser(nn.Module):
    """The observations' running mean and variance. As buffers, they go to the envs with the weights."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return ((inputs - self.mean) / (self.variance + 1e-8).sqrt()).clamp(-10, 10)

    def update(self, inputs: torch.Tensor) -> None:
        self.count += len(inputs)
        share, shift = len(inputs) / self.count, inputs.mean(0) - self.mean
        self.variance.lerp_(inputs.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean += share * shift


class Agent(nn.Module):
    def __init__(self, observations: gym.spaces.Box, actions: gym.spaces.Discrete | gym.spaces.Box) -> None:
        super().__init__()
        inputs, outputs = gym.spaces.flatdim(observations), gym.spaces.flatdim(actions)
        self.normaliser = Normaliser(inputs)
        self.actor, self.critic = network(inputs, outputs), network(inputs, 1)
        continuous = isinstance(actions, gym.spaces.Box)
        self.log_std = nn.Parameter(torch.full(actions.shape, -0.7)) if continuous else None

    def features(self, obs: torch.Tensor) -> torch.Tensor:
        return obs.flatten(1).float()

    def policy(self, inputs: torch.Tensor) -> Distribution:
        outputs = self.actor(inputs)
        if self.log_std is None:
            return Categorical(logits=outputs, validate_args=False)
        normal = Normal(outputs.view(-1, *self.log_std.shape), self.log_std.exp(), validate_args=False)
        return Independent(normal, self.log_std.ndim)

    def forward(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        """This is what runs beside the envs. After `eval()`, it takes the likeliest actions."""
        policy = self.policy(self.normaliser(self.features(obs)))
        action = policy.sample() if self.training else policy.mode
        return {"action": action, "logprob": policy.log_prob(action)}


@torch.no_grad()
def samples_of(rollout: zmqvec.Rollout, agent: Agent, settings: Settings) -> tuple[torch.Tensor, ...]:
    """Update the normaliser, and return inputs, actions, log-probabilities, advantages and value targets.

    Under next-step autoreset, `obs[t + 1]` is the last observation of an episode that ends in step `t`. Step
    `t + 1` then only resets, and is not valid. Nor is a step that was lost, or that of an absent agent.
    """
    valid, rewards = rollout.valid, settings.rewards(rollout)
    features = agent.features(rollout.obs.flatten(0, 1)).unflatten(0, (len(valid) + 1, -1))
    agent.normaliser.update(features[:-1][valid])
    inputs = agent.normaliser(features)
    values = agent.critic(inputs).squeeze(2)
    advantages = torch.zeros_like(values)
    for t in reversed(range(len(valid))):
        # A truncated episode would have gone on, so it keeps the value of its last observation.
        onward = values[t + 1] + settings.gae_lambda * ~rollout.truncations[t] * advantages[t + 1]
        advantages[t] = valid[t] * (
            rewards[t] + settings.gamma * ~rollout.terminations[t] * onward - values[t]
        )
    columns = (
        inputs[:-1],
        rollout.actions,
        rollout.outputs["logprob"],
        advantages[:-1],
        (advantages + values)[:-1],
    )
    return tuple(column[valid] for column in columns)


def learn(agent: Agent, optimizer: torch.optim.Optimizer, samples: tuple, settings: Settings) -> None:
    inputs, actions, sampled_logprobs, advantages, targets = samples
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    # A queued rollout is one update behind, and that update has used up the room to clip around the policy
    # that acted. So clip around the present one, and weigh each action by how much likelier it has become.
    with torch.no_grad():
        logprobs = agent.policy(inputs).log_prob(actions)
    advantages *= (logprobs - sampled_logprobs).exp().clamp(max=2)
    low, high = 1 - settings.clip, 1 + settings.clip
    for _ in range(settings.epochs):
        for rows in torch.randperm(len(inputs)).chunk(settings.minibatches):
            ratios = (agent.policy(inputs[rows]).log_prob(actions[rows]) - logprobs[rows]).exp()
            gains = torch.min(ratios * advantages[rows], ratios.clamp(low, high) * advantages[rows])
            errors = agent.critic(inputs[rows]).squeeze(1) - targets[rows]
            optimizer.zero_grad()
            (0.5 * errors.square() - gains).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


class Checkpoints:
    """A folder with all that a run needs to go on, bit for bit, on any workers.

    trainer.pt has the trainer's state, and names the snapshot of the envs beside it. It is replaced last, in
    one step, so a kill at any moment leaves a pair that belongs together.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.file, self.trust = args.checkpoint / "trainer.pt", args.trust
        # The queue is empty at the start of each loop, so the loops' length shapes a run that has a queue.
        queue = "--no-queue" if args.no_queue else f"--checkpoint-every {args.checkpoint_every}"
        self.flags = f"--num-envs {args.num_envs} --steps {args.steps} --seed {args.seed} {queue}"
        self.saved = None
        if self.file.exists() and not args.resume:
            sys.exit(f"ppo.py: {self.file} is another run's. Pass --resume, or name another folder")
        if self.file.exists():
            try:
                self.saved = torch.load(self.file, "cpu", weights_only=True)
                self.snapshot = zmqvec.Snapshot.load(self.file.with_name(f"{self.saved['update']}.snapshot"))
                flags = self.saved["flags"]
            except (RuntimeError, ValueError, LookupError, EOFError, pickle.UnpicklingError) as error:
                sys.exit(f"ppo.py: cannot resume from {self.file}: {str(error) or 'it is cut short'}")
            if flags != self.flags:
                sys.exit(f"ppo.py: to resume from {self.file}, pass what that run had: {flags}")
        elif args.resume:
            print(f"there is no {self.file} yet, so this run starts from the beginning", file=sys.stderr)
        args.checkpoint.mkdir(parents=True, exist_ok=True)

    def save(self, update: int, envs: TorchVectorEnv, agent: Agent, optimizer) -> None:
        name = f"{update}.snapshot"
        envs.snapshot().save(self.file.with_name(name))  # With their generators, wrappers and normalisers.
        state = {
            "update": update,
            "flags": self.flags,
            "agent": agent.state_dict(),
            "optimizer": optimizer.state_dict(),
            "generator": torch.get_rng_state(),
        }
        with self.file.with_suffix(".partial").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.file)
        for old in self.file.parent.glob("*.snapshot"):
            if old.name != name and old.stem.isdigit():
                old.unlink()

    def load(self, envs: TorchVectorEnv, agent: Agent, optimizer) -> int:
        """Put all back as it was saved. Return the number of updates done."""
        state = self.saved
        envs.restore(self.snapshot, trust=self.trust)
        agent.load_state_dict(state["agent"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["generator"])
        print(f"resuming after update {state['update']}", file=sys.stderr)
        return state["update"]


def train(
    envs: TorchVectorEnv,
    agent: Agent,
    settings: Settings,
    steps: int,
    seed: int,
    queue: bool = True,
    loop: int = 10,
    checkpoints: Checkpoints | None = None,
) -> int:
    """Train in loops of `loop` updates, with a checkpoint after each. Return the number of steps taken."""
    optimizer = torch.optim.Adam(agent.parameters(), settings.learning_rate, eps=1e-5, foreach=True)
    if checkpoints and checkpoints.saved:
        done = checkpoints.load(envs, agent, optimizer)
    else:
        done = 0
        envs.reset(seed=seed)
        if checkpoints:  # Envs that have no snapshots are refused before any training.
            checkpoints.save(0, envs, agent, optimizer)
    policy, returns = zmqvec.Policy.from_torch(agent, envs), deque(maxlen=32)
    per_update = settings.horizon * envs.num_envs
    updates = max(1, steps // per_update)
    while done < updates:
        count = min(loop, updates - done)
        if queue:
            rollouts = envs.rollouts(policy, settings.horizon, count)
        else:
            rollouts = (envs.rollout(policy, settings.horizon) for _ in range(count))
        for rollout in rollouts:
            if rollout.valid.any():
                optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - done / updates)
                learn(agent, optimizer, samples_of(rollout, agent, settings), settings)
                policy.update(agent)
            returns.extend(rollout.episodes["return"])
            done += 1
            if done % 10 == 0 and returns:
                recent = sum(returns) / len(returns)
                print(f"step {done * per_update:>8}  recent return {recent:6.1f}", file=sys.stderr)
        if checkpoints:  # Between loops, no rollout is under way.
            checkpoints.save(done, envs, agent, optimizer)
    return updates * per_update


def evaluate(envs: TorchVectorEnv, agent: Agent, seed: int) -> float:
    """Return the mean return of each env's first episode, taking the likeliest actions."""
    policy = zmqvec.Policy.from_torch(agent.eval(), envs)
    _, infos = envs.reset(seed=seed)
    # An agent that is not there at the start of its game may never come.
    playing = {row for row, there in enumerate(infos.get("agent_active", [True] * envs.num_envs)) if there}
    returns = {}
    while playing - returns.keys():
        for episode in envs.rollout(policy, 100).episodes:
            returns.setdefault(episode["env"], episode["return"])
    return sum(returns[row] for row in playing) / len(playing)


def open_envs(args: argparse.Namespace) -> zmqvec.ZmqVectorEnv:
    options = {
        "num_envs": args.num_envs,
        "on_failure": args.on_failure or "restore",
        "direct": not args.no_direct,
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
    parser.add_argument("--no-queue", action="store_true", help="collect and learn in turns, on fresh data")
    parser.add_argument("--no-direct", action="store_true", help="use no shared memory with workers here")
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
        settings = {gym.spaces.Discrete: DISCRETE, gym.spaces.Box: CONTINUOUS}.get(type(actions))
        if not (settings and isinstance(observations, gym.spaces.Box)):
            sys.exit(
                f"ppo.py needs Box observations and Discrete or Box actions, not {observations} and {actions}"
            )
        envs = TorchVectorEnv(arrays, device=args.device, scale_images=True)
        agent, began = Agent(observations, actions).to(envs.device), time.monotonic()
        steps = train(
            envs,
            agent,
            settings,
            args.steps,
            args.seed,
            not args.no_queue,
            args.checkpoint_every,
            checkpoints,
        )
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
