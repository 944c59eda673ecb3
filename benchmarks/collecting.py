"""Collecting what PPO learns from: T steps under a policy whose weights are new for each rollout.

Every contender keeps the observations, actions, rewards, flags, log-probabilities and values. The release
runs this module too, so it imports nothing of zmqvec's but through `ours`.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from benchmarks import ours, rivals
from benchmarks.hosts import CORES
from benchmarks.loops import Run
from benchmarks.workloads import Workload

LSTM_WIDTH = 128


class Task(NamedTuple):
    workload: Workload
    steps: int = 128
    net: str = "mlp"  # Or "lstm", or "cnn".
    width: int = 64

    def __str__(self) -> str:
        net = {"mlp": f"{self.width} x {self.width}", "lstm": "an LSTM", "cnn": "a CNN"}[self.net]
        return f"{self.workload}, {self.steps:,} steps, {net}"

    @property
    def env_steps(self) -> int:
        return self.steps * self.workload.num_envs


class Agent(nn.Module):
    """An actor and a critic: two nets of two layers, or two heads on an LSTM or on Atari's usual CNN."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        torch.manual_seed(0)
        with contextlib.closing(task.workload.make()) as env:
            size, space = math.prod(env.observation_space.shape), env.action_space
        self.net, width = task.net, task.width
        outputs = int(space.n) if isinstance(space, gym.spaces.Discrete) else space.shape[0]
        self.log_std = nn.Parameter(torch.zeros(outputs)) if space.shape else None
        self.state = {"h": (LSTM_WIDTH,), "c": (LSTM_WIDTH,)} if self.net == "lstm" else {}
        if self.net == "lstm":
            self.core = nn.LSTM(size, LSTM_WIDTH)
        elif self.net == "cnn":
            sizes = (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)
            layers = [layer for each in sizes for layer in (nn.Conv2d(*each), nn.ReLU())]
            self.core = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU())

        def head(outputs: int) -> nn.Module:
            if self.net != "mlp":
                return nn.Linear(LSTM_WIDTH if self.state else 512, outputs)
            hidden = nn.Linear(size, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
            return nn.Sequential(*hidden, nn.Linear(width, outputs))

        self.actor, self.critic = head(outputs), head(1)

    def forward(self, obs: torch.Tensor, state: Any = None) -> dict[str, Any]:
        made, hidden = {}, obs.float()
        if self.net == "lstm":
            _, (h, c) = self.core(hidden[None], (state["h"][None], state["c"][None]))
            hidden, made = h[0], {"next_state": {"h": h[0], "c": c[0]}}
        elif self.net == "cnn":
            hidden = self.core(hidden / 255)
        if self.log_std is None:
            choice = Categorical(logits=self.actor(hidden), validate_args=False)
        else:
            normal = Normal(self.actor(hidden), self.log_std.exp(), validate_args=False)
            choice = Independent(normal, 1, validate_args=False)
        action = choice.sample()
        return {
            "action": action,
            "logprob": choice.log_prob(action),
            "value": self.critic(hidden)[:, 0],
            **made,
        }

    @torch.no_grad()
    def learn(self) -> None:
        """Stand in for an update, so that no contender can reuse the last weights."""
        next(self.critic.parameters()).add_(1e-6)


def _counted(task: Task, collect: Callable[[int], None]) -> Run:
    """Time `collect(count)`, with as many rollouts as should fill a turn, and at least two."""
    rate = 0.0

    def run(seconds: float) -> float:
        nonlocal rate
        count, start = max(2, round(seconds * rate / task.env_steps)), time.perf_counter()
        collect(count)
        rate = count * task.env_steps / (time.perf_counter() - start)
        return rate

    return run


@contextlib.contextmanager
def rollouts(task: Task, *, queued: bool = True, cpu: bool = False, **options: Any) -> Iterator[Run]:
    """zmqvec's rollouts over TCP. With `cpu`, a turn gives the client's µs of CPU for each env step."""
    import warnings

    import zmqvec

    warnings.filterwarnings("error", "the policy runs in this process")
    with ours.open_envs("tcp", task.workload, flags=["--allow-policies"], **options) as envs:
        agent = Agent(task)
        policy = zmqvec.Policy.from_torch(agent, envs, agent.state)

        def collect(count: int) -> None:
            one_by_one = (envs.rollout(policy, task.steps) for _ in range(count))
            for _ in envs.rollouts(policy, task.steps, count) if queued else one_by_one:
                agent.learn()
                policy.update(agent)

        def cpu_per_step(seconds: float) -> float:
            start, used = time.perf_counter(), time.process_time()
            rate = timed(seconds)
            return 1e6 * (time.process_time() - used) / (rate * (time.perf_counter() - start))

        timed = _counted(task, collect)
        yield cpu_per_step if cpu else timed


@contextlib.contextmanager
def _loop_over_step(task: Task, envs: Any, obs: np.ndarray, threads: int) -> Iterator[Run]:
    """The usual loop, with the policy in PyTorch. A turn may end in the middle of a rollout."""
    agent, count, space = (
        Agent(task),
        task.workload.num_envs,
        getattr(envs, "single_action_space", envs.action_space),
    )
    state = {name: torch.zeros(count, *shape) for name, shape in agent.state.items()}
    kept: list[np.ndarray] = []
    taken = 0

    def step() -> None:
        nonlocal obs, state, taken
        made = agent(torch.from_numpy(obs), state)
        sampled = made["action"].numpy()
        after, rewards, *flags, _ = envs.step(sampled.clip(space.low, space.high) if space.shape else sampled)
        row = obs, sampled, made["logprob"].numpy(), made["value"].numpy(), rewards, *flags
        kept[:] = kept or [np.empty((task.steps, *each.shape), each.dtype) for each in row]
        for column, values in zip(kept, row, strict=True):
            column[taken % task.steps] = values
        if state:
            going = torch.from_numpy(~(flags[0] | flags[1]))[:, None]
            state = {name: each * going for name, each in made["next_state"].items()}
        obs, taken = after, taken + 1
        if not taken % task.steps:
            agent.learn()

    def run(seconds: float) -> float:
        torch.set_num_threads(threads)
        before, start = taken, time.perf_counter()
        with torch.no_grad():
            while (elapsed := time.perf_counter() - start) < seconds:
                step()
        return (taken - before) * count / elapsed

    yield run


@contextlib.contextmanager
def stepping(task: Task, path: str, **options: Any) -> Iterator[Run]:
    """zmqvec's `step`."""
    with ours.open_envs(path, task.workload, **options) as envs:

        @contextlib.contextmanager
        def variant(threads: int) -> Iterator[Run]:
            with _loop_over_step(task, envs, envs.reset(seed=0)[0], threads) as run:
                yield run

        with rivals.Fastest(
            {f"{n} PyTorch threads": partial(variant, n) for n in {1, len(CORES)}}
        ) as fastest:
            yield fastest


@contextlib.contextmanager
def async_env(task: Task) -> Iterator[Run]:
    envs = gym.vector.AsyncVectorEnv([task.workload.make] * task.workload.num_envs)
    with contextlib.closing(envs), _loop_over_step(task, envs, envs.reset(seed=0)[0], 1) as run:
        yield run


def envpool(task: Task) -> rivals.Fastest:
    @contextlib.contextmanager
    def variant(**settings: int) -> Iterator[Run]:
        with (
            rivals.open_envpool(task.workload, **settings) as envs,
            _loop_over_step(task, envs, envs.reset()[0], 1) as run,
        ):
            yield run

    return rivals.Fastest({name: partial(variant, **own) for name, own in rivals.ENVPOOL_SETTINGS.items()})


def torchrl(task: Task) -> rivals.Fastest:
    """TorchRL's collectors with a process for each core, each of which steps its share of the envs."""
    return rivals.Fastest(
        {
            f"{kind}, {inner}": partial(_torchrl, task, kind, inner)
            for kind in ("MultiSyncCollector", "MultiAsyncCollector")
            for inner in ("SerialEnv", "SyncVectorEnv")
        }
    )


class _TorchRLPolicy(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        made = self.agent(obs)
        return made["action"], made["logprob"], made["value"]


def _torchrl_envs(workload: Workload, count: int, inner: str) -> Any:
    from torchrl.envs import GymWrapper, SerialEnv

    wrap = partial(GymWrapper, categorical_action_encoding=True)
    if inner == "SerialEnv":
        return SerialEnv(count, lambda: wrap(workload.make()))
    return wrap(
        gym.vector.SyncVectorEnv([workload.make] * count, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
    )


@contextlib.contextmanager
def _torchrl(task: Task, kind: str, inner: str) -> Iterator[Run]:
    from tensordict.nn import TensorDictModule
    from torchrl import collectors

    agent, shares = Agent(task), len(CORES)
    policy = TensorDictModule(_TorchRLPolicy(agent), ["observation"], ["action", "logprob", "value"])
    parts = shares if kind == "MultiAsyncCollector" else 1  # That gives each process's batch alone.
    collector = getattr(collectors, kind)(
        [partial(_torchrl_envs, task.workload, task.workload.num_envs // shares, inner)] * shares,
        policy,
        frames_per_batch=task.env_steps // parts,
        trust_policy=True,
    )
    batches = iter(collector)

    def collect(count: int) -> None:
        for _ in range(count):
            assert sum(next(batches).numel() for _ in range(parts)) == task.env_steps
            agent.learn()
            collector.update_policy_weights_()

    try:
        yield _counted(task, collect)
    finally:
        collector.shutdown()
