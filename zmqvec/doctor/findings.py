"""Turning trials into findings: what holds for an env, and otherwise the first difference and the way out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from zmqvec.doctor import trials
from zmqvec.doctor.children import TrialFailed, in_child
from zmqvec.doctor.trials import Run, Subject

_HOOKS = "define `__snapshot__()` and `__restore__(state)`"
_CHEAP_SECONDS = 50e-6  # About what it costs to wake a process and hear back.
_SLOW_SECONDS = 1e-3


@dataclass
class Finding:
    """A *limit* is a way of recovery that the env lacks while it has the other. It is no fault."""

    name: str
    status: Literal["ok", "fault", "limit", "unknown"]
    summary: str
    difference: str | None = None
    way_out: str | None = None
    figures: dict[str, Any] | None = None


def examine(subject: Subject, timeout: float) -> Iterator[Finding]:
    """Yield the findings as they are made. Raises TrialFailed if the env cannot be run at all."""
    run = in_child(trials.first_run, subject, hash_seed=1, timeout=timeout)

    def difference(trial: Callable[[Subject, Run], str | None], hash_seed: int = 2) -> str | None:
        try:
            return in_child(trial, subject, run, hash_seed=hash_seed, timeout=timeout)
        except TrialFailed as failure:
            return f"the env {failure}"

    unrepeated = difference(trials.repeat)
    by_hashes = bool(unrepeated) and not difference(trials.repeat, hash_seed=1)
    yield _seed(unrepeated, by_hashes=by_hashes)
    if unrepeated and not by_hashes:
        sharing = Finding(
            "sharing", "unknown", "Whether two can share a process shows once a seed repeats it."
        )
    else:
        sharing = _sharing(run, difference(trials.share, hash_seed=1))
    yield sharing
    unreplayed, unrestored = difference(trials.replay), run.refusal or difference(trials.restore)
    yield _replay(run, unreplayed, has_snapshots=not unrestored)
    yield _snapshots(run, unrestored, replays=not unreplayed)
    try:
        yield _cost(in_child(trials.measure, subject, run, hash_seed=1, timeout=timeout), sharing)
    except TrialFailed as failure:
        yield Finding("cost", "fault", "It could not be timed.", f"the env {failure}", "Fix that first.")


def _seed(difference: str | None, *, by_hashes: bool) -> Finding:
    if not difference:
        return Finding("seed", "ok", "A seed repeats it in another interpreter.")
    way_out = (
        "It depends on Python's hash seed, as the order of a set of strings does. Sort it, or use a dict."
        if by_hashes
        else "Call `super().reset(seed=seed)`, draw only from `self.np_random`, and seed any engine from it. "
        "Read no clock, and let no result depend on the timing of threads."
    )
    return Finding("seed", "fault", "A seed does not repeat it.", difference, way_out)


def _suspects(run: Run, *, generators: bool = True) -> str:
    """Return sentences about the state outside the env that the first run saw change."""
    text = ""
    if generators and run.drew_globals:
        text += "It draws from `random` or `numpy.random`: draw from `self.np_random`. "
    if run.changed:
        text += f"It changes {', '.join(f'`{name}`' for name in run.changed[:5])}: keep that on the env. "
    return text


def _sharing(run: Run, difference: str | None) -> Finding:
    if not difference:
        return Finding("sharing", "ok", "Two of them can share a process.")
    cause = _suspects(run) or "Its engine may have one world for each process: give each env its own. "
    way_out = f"{cause}Or give each env a process, with processes=num_envs."
    return Finding("sharing", "fault", "Two of them in one process disturb each other.", difference, way_out)


def _replay(run: Run, difference: str | None, *, has_snapshots: bool) -> Finding:
    if not difference:
        return Finding("replay", "ok", "An episode replays on a new env.")
    summary = 'An episode does not replay on a new env, so on_failure="replay" would truncate it.'
    if has_snapshots:
        return Finding("replay", "limit", summary, difference, 'Use on_failure="restore".')
    way_out = _suspects(run) or "Let `reset` set all state anew, from `self.np_random` alone. "
    return Finding("replay", "fault", summary, difference, f"{way_out}Or make its snapshots exact.")


def _snapshots(run: Run, difference: str | None, *, replays: bool) -> Finding:
    if not difference:
        note = " They hold the process's global generators, so restore them on the same layout."
        summary = "Its snapshots are exact in a fresh interpreter with another hash seed."
        return Finding("snapshots", "ok", summary + (note if run.drew_globals else ""))
    if run.refusal:
        way_out = f"To have them, {_HOOKS}." + (' Until then, use on_failure="replay".' if replays else "")
        return Finding(
            "snapshots", "limit" if replays else "fault", "It has no snapshots.", difference, way_out
        )
    cause = _suspects(run, generators=False) or (
        "Keep all state in the env's attributes, and do not depend on the order of a set. "
    )
    way_out = f"{cause}Or {_HOOKS}, and save all of it there."
    return Finding(
        "snapshots", "fault", "A restored env does not go on as it would have.", difference, way_out
    )


def _cost(figures: dict[str, Any], sharing: Finding) -> Finding:
    step, cpu = figures["step_seconds"], figures["step_cpu_seconds"]
    summary = f"A step takes {_time(step)}, of which {_time(cpu)} is its own process's CPU time. "
    summary += f"A reset takes {_time(figures['reset_seconds'])}."
    if figures["snapshot_bytes"]:
        kilobytes = figures["snapshot_bytes"] / 1000
        summary += f" A snapshot takes {_time(figures['snapshot_cpu_seconds'])} and {kilobytes:,.0f} kB."
    if sharing.status == "fault":
        layout = "Give each env a process, with processes=num_envs."
    elif step > _SLOW_SECONDS and cpu < step / 2:
        layout = "It mostly waits, so run more at once than there are cores: raise `processes`, or `threads`."
    elif step < _CHEAP_SECONDS:
        count = max(round(10 * _CHEAP_SECONDS / max(step, 1e-6), -1), 10)
        layout = f"Keep one process for each core, the default, and give each {count:.0f} envs or more."
    elif step < _SLOW_SECONDS:
        layout = "Keep one process for each core, the default, and give each a few envs."
    else:
        layout = "Keep one process for each core, the default. It is slow enough to gain from more machines."
    return Finding("cost", "ok", summary, way_out=layout, figures=figures)


def _time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.999 else f"{seconds:.1f} s"
