"""The loop of `zmqvec run`, and its summary."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from zmqvec import ZmqVectorEnv
from zmqvec.cli.video import Film

_REDRAW_SECONDS = 0.1


class _Episodes:
    """Figures of the finished episodes, in constant memory. The step after an episode's end is a reset."""

    def __init__(self, num_envs: int) -> None:
        self._returns, self._lengths = np.zeros(num_envs), np.zeros(num_envs, int)
        self.count, self.steps = 0, 0
        self.total, self.least, self.most = 0.0, math.inf, -math.inf

    def add(self, rewards: np.ndarray, done: np.ndarray) -> None:
        self._returns += rewards
        self._lengths += 1
        if done.any():
            ended = self._returns[done]
            self.count += len(ended)
            self.steps += int(self._lengths[done].sum())
            self.total += float(ended.sum())
            self.least, self.most = min(self.least, float(ended.min())), max(self.most, float(ended.max()))
            self._returns[done], self._lengths[done] = 0, -1

    def summary(self) -> dict[str, Any]:
        count = self.count or math.nan
        figures = {
            "mean_return": self.total / count,
            "min_return": self.least,
            "max_return": self.most,
            "mean_length": self.steps / count,
        }
        return {"episodes": self.count} | {k: v if math.isfinite(v) else None for k, v in figures.items()}


def roll_out(envs: ZmqVectorEnv, steps: int, seed: int | None, film: Film | None) -> dict[str, Any]:
    """Step until done or interrupted. The speed counts only the time inside `step`."""
    episodes, taken, seconds, redraw_at = _Episodes(envs.num_envs), 0, 0.0, 0.0
    envs.action_space.seed(seed)
    envs.reset(seed=seed)
    with _progress() as progress, contextlib.suppress(KeyboardInterrupt):
        task = progress.add_task("", total=steps)
        while taken < steps:
            actions = envs.action_space.sample()
            started = time.perf_counter()
            _, rewards, terminations, truncations, _ = envs.step(actions)
            now = time.perf_counter()
            taken, seconds = taken + 1, seconds + now - started
            episodes.add(rewards, terminations | truncations)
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
        "restarts": sum(batch["restarts"] for batch in batches),
    }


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
        figures = {name: summary[f"{name}_return"] for name in ("mean", "min", "max")}
        lines["return"] = ", ".join(
            f"{name} {'not finite' if value is None else f'{value:,.2f}'}" for name, value in figures.items()
        )
    lines |= {name: summary[name] for name in ("loop", "restarts", "video") if summary.get(name)}
    return "\n".join(f"{name:<10}{text}" for name, text in lines.items())
