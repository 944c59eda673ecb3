"""The loop of `zmqvec run`, and its summary."""

from __future__ import annotations

import contextlib
import textwrap
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from zmqvec import ZmqVectorEnv
from zmqvec.cli.episodes import Episodes
from zmqvec.cli.players import ModelPlayer, Player
from zmqvec.cli.timing import Timing, worker_lines
from zmqvec.cli.video import Film
from zmqvec.envs.agent_masks import agents_of
from zmqvec.errors import printable

_REDRAW_SECONDS = 0.1
_NAME_WIDTH, _TEXT_WIDTH = 10, 90
_NEXT_LINE = "\n" + " " * _NAME_WIDTH


def play(
    envs: ZmqVectorEnv, player: Player, steps: int, episodes: Episodes, timing: Timing, film: Film | None
) -> tuple[dict[str, Any], bool]:
    """Play until the steps or the episodes are reached. Return the figures, and whether Ctrl-C came first."""
    taken, seconds, speed, redraw_at, interrupted = 0, 0.0, 0.0, 0.0, False
    loading = 0, 0.0  # The steps and seconds of a first rollout, in which the runners load the model.
    try:
        with _progress() as progress:
            task = progress.add_task("", total=episodes.wanted or steps)
            while taken < steps and episodes.ended != episodes.wanted:
                played = player.play(1 if film else steps - taken, episodes)
                taken, seconds = taken + played.steps, seconds + played.seconds
                speed = (taken - loading[0]) * envs.num_envs / (seconds - loading[1])
                if taken == played.steps and isinstance(player, ModelPlayer):
                    loading = taken, seconds
                timing.add(*played)
                if film:
                    film.add(envs)
                if (now := time.perf_counter()) > redraw_at:
                    redraw_at = now + _REDRAW_SECONDS
                    text = f"{speed:,.0f} steps/s, {episodes.ended:,} episodes"
                    completed = episodes.ended if episodes.wanted else taken
                    progress.update(task, completed=completed, description=text, refresh=True)
    except KeyboardInterrupt:
        interrupted = True
    batches, agents = envs.stats(), agents_of(envs.metadata)
    return {
        "num_envs": envs.num_envs,
        "batches": len(batches),
        "steps": taken,
        "env_steps": taken * envs.num_envs,
        "seconds": seconds,
        "steps_per_second": speed,
        **episodes.summary(),
        **({"agents": [*map(str, agents)]} if agents else {}),
        "restarts": sum(batch["restarts"] for batch in batches),
    }, interrupted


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
        **({"policy": summary["policy"]} if summary["policy"] else {}),
        "steps": "{steps:,} each, {env_steps:,} in all, in {seconds:.2f} s".format(**summary),
        "speed": "{steps_per_second:,.0f} steps/s".format(**summary),
        "episodes": f"none finished{' in all envs' * ('episodes_wanted' in summary)}; try more --steps",
    }
    if summary["episodes"]:
        lines["episodes"] = "{episodes:,}, of {mean_length:,.1f} steps on average".format(**summary)
        if summary["episodes"] < (wanted := summary.get("episodes_wanted") or 0):
            lines["episodes"] += f"; the run ended short of {wanted:,}"
        lines["return"] = _NEXT_LINE.join(_return_lines(summary))
    lines |= {name: summary[name] for name in ("loop", "restarts", "video") if summary.get(name)}
    if summary["by_worker"]:
        lines["a step"] = _NEXT_LINE.join(worker_lines(summary["by_worker"]))
    if limit := summary["bottleneck"]:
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
