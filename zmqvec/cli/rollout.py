"""The loop of `zmqvec run`, and its summary."""

from __future__ import annotations

import contextlib
import math
import textwrap
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from zmqvec import ZmqVectorEnv
from zmqvec.cli.timing import Timing, worker_lines
from zmqvec.cli.video import Film
from zmqvec.envs.agent_masks import action_mask_of, agents_of
from zmqvec.errors import printable

_REDRAW_SECONDS = 0.1
_NAME_WIDTH, _TEXT_WIDTH = 10, 90
_NEXT_LINE = "\n" + " " * _NAME_WIDTH


class _Episodes:
    """Figures of the finished episodes, in constant memory. The step after an episode's end is a reset.

    Where a reward is an array, so is each figure of the returns.
    """

    def __init__(self, num_envs: int) -> None:
        self._returns: np.ndarray = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, int)
        self.count, self.steps = 0, 0
        self.total: Any = 0.0
        self.least: Any = math.inf
        self.most: Any = -math.inf

    def add(self, rewards: np.ndarray, done: np.ndarray) -> None:
        if rewards.shape != self._returns.shape:  # The first real reward settles the shape.
            self._returns = np.zeros(rewards.shape)
        self._returns += rewards
        self._lengths += 1
        if done.any():
            ended = self._returns[done]
            self.count += len(ended)
            self.steps += int(self._lengths[done].sum())
            self.total = self.total + ended.sum(0)
            self.least, self.most = np.fmin(self.least, ended.min(0)), np.fmax(self.most, ended.max(0))
            self._returns[done], self._lengths[done] = 0, -1

    def summary(self) -> dict[str, Any]:
        count = self.count or math.nan
        figures = {
            "mean_return": self.total / count,
            "min_return": self.least,
            "max_return": self.most,
            "mean_length": self.steps / count,
        }
        finite = {
            name: np.where(np.isfinite(value), np.asarray(value, object), None).tolist()  # type: ignore[call-overload]
            for name, value in figures.items()
        }
        return {"episodes": self.count} | finite


def _make_legal(actions: Any, obs: Any, infos: Any, spaces: Any, rng: np.random.Generator) -> None:
    """Draw a game's actions again where an agent has an `action_mask`, in its observation or its info."""
    for agent, space in spaces.items():
        masks = action_mask_of(agent, obs, infos)
        if isinstance(space, Discrete) and np.shape(masks)[1:] == (space.n,):
            actions[agent] = space.start + (rng.random(np.shape(masks)) + (masks != 0)).argmax(1)


def roll_out(
    envs: ZmqVectorEnv, steps: int, seed: int | None, film: Film | None
) -> tuple[dict[str, Any], Timing]:
    """Step until done or interrupted. The speed counts only the time inside `step`."""
    episodes, taken, seconds, redraw_at = _Episodes(envs.num_envs), 0, 0.0, 0.0
    envs.action_space.seed(seed)
    agents, rng = agents_of(envs.metadata), np.random.default_rng(seed)
    obs, infos = envs.reset(seed=seed)
    timing = Timing(envs, steps)
    with _progress() as progress, contextlib.suppress(KeyboardInterrupt):
        task = progress.add_task("", total=steps)
        while taken < steps:
            actions = envs.action_space.sample()
            if agents and isinstance(actions, dict) and isinstance(obs, dict):  # No wrapper reshaped them.
                _make_legal(actions, obs, infos, envs.single_action_space, rng)
            started = time.perf_counter()
            obs, rewards, terminations, truncations, infos = envs.step(actions)
            now = time.perf_counter()
            taken, seconds = taken + 1, seconds + now - started
            episodes.add(rewards, terminations | truncations)
            timing.add(now - started, actions, obs, infos)
            if film:
                film.add(envs)
            if now > redraw_at:
                redraw_at = now + _REDRAW_SECONDS
                speed = f"{taken * envs.num_envs / seconds:,.0f} steps/s, {episodes.count:,} episodes"
                progress.update(task, completed=taken, description=speed, refresh=True)
    batches = envs.stats()
    return {
        "num_envs": envs.num_envs,
        "batches": len(batches),
        "steps": taken,
        "env_steps": taken * envs.num_envs,
        "seconds": seconds,
        "steps_per_second": taken * envs.num_envs / seconds if taken else 0.0,
        **episodes.summary(),
        **({"agents": [*map(str, agents)]} if agents else {}),
        "restarts": sum(batch["restarts"] for batch in batches),
    }, timing


@contextlib.contextmanager
def _progress() -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = BarColumn(24), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    progress = Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    # Stopping a disabled bar prints an empty line in rich 13.
    with progress if console.is_terminal else contextlib.nullcontext():
        yield progress


def describe(summary: dict[str, Any]) -> str:
    where = f"on {summary['workers']}" if summary["workers"] else "on this machine"
    batches = f"{summary['batches']} process{'es' * (summary['batches'] != 1)}"
    lines = {
        "envs": f"{summary['num_envs']:,} x {summary['env'] or 'the served env'} in {batches} {where}",
        "steps": "{steps:,} each, {env_steps:,} in all, in {seconds:.2f} s".format(**summary),
        "speed": "{steps_per_second:,.0f} steps/s".format(**summary),
        "episodes": "none finished; try more --steps",
    }
    if summary["episodes"]:
        lines["episodes"] = "{episodes:,}, of {mean_length:,.1f} steps on average".format(**summary)
        lines["return"] = _NEXT_LINE.join(_return_lines(summary))
    lines |= {name: summary[name] for name in ("loop", "restarts", "video") if summary.get(name)}
    if limit := summary["bottleneck"]:
        lines["a step"] = _NEXT_LINE.join(worker_lines(summary["by_worker"]))
        lines["limit"] = _wrapped(f"{limit['finding']} ({limit['share']:.0%} of the time)")
        lines["try"] = _wrapped(limit["advice"])
    return "\n".join(f"{name:<{_NAME_WIDTH}}{text}" for name, text in lines.items())


def _wrapped(text: str) -> str:
    return _NEXT_LINE.join(textwrap.wrap(text, _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False))


def _return_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yield a line of figures for the return, or one for each agent and each part of a reward."""
    figures = {name: np.array(summary[f"{name}_return"], object) for name in ("mean", "min", "max")}
    agents = [printable(agent, 80) for agent in summary.get("agents", ())]
    by_agent = figures["mean"].shape[:1] == (len(agents),)  # A wrapper may have changed the rewards.
    for index in np.ndindex(figures["mean"].shape):
        parts = "".join(f"[{number}]" for number in index[by_agent:])
        label = (agents[index[0]].ljust(max(map(len, agents))) if by_agent else "") + parts
        values = ", ".join(
            f"{name} {'not finite' if each[index] is None else f'{each[index]:,.2f}'}"
            for name, each in figures.items()
        )
        yield f"{label}  {values}" if label else values
