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
    """A *limit* costs speed, or one of the two ways of recovery. It is no fault."""

    name: str
    status: Literal["ok", "fault", "limit", "unknown"]
    summary: str
    difference: str | None = None
    way_out: str | None = None
    figures: dict[str, Any] | None = None


def examine(subject: Subject, timeout: float) -> Iterator[Finding]:
    """Yield the findings as they are made. Raises TrialFailed if the env cannot be run at all."""
    run = in_child(trials.first_run, subject, hash_seed=1, timeout=timeout)

    def attempt(trial: Callable[[Subject, Run], Any], hash_seed: int, *failed: Any) -> Any:
        """Return a trial's result. If the env fails, that is the difference, and `failed` is the rest."""
        try:
            return in_child(trial, subject, run, hash_seed=hash_seed, timeout=timeout)
        except TrialFailed as failure:
            return (f"the env {failure}", *failed) if failed else f"the env {failure}"

    unrepeated, unsteady = attempt(trials.repeat, 2, set())
    by_hashes = False
    if unrepeated:
        again, unsteady = attempt(trials.repeat, 1, set())
        by_hashes = not again
    run.records = [each.without(unsteady) for each in run.records]
    yield _seed(unrepeated, by_hashes=by_hashes)
    if unrepeated and not by_hashes:
        sharing = Finding(
            "sharing", "unknown", "Whether two can share a process shows once a seed repeats it."
        )
    else:
        sharing = _sharing(*attempt(trials.share, 1, None))
    yield sharing
    unreplayed, unrestored = attempt(trials.replay, 2), run.refusal or attempt(trials.restore, 2)
    yield _replay(unreplayed, has_snapshots=not unrestored)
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


def _sharing(difference: str | None, doubt: str | None) -> Finding:
    if doubt:
        way_out = "If the envs may share all their state, pass share=True."
        return Finding("sharing", "limit", "Each gets a process of its own.", f"it {doubt}", way_out)
    if not difference:
        return Finding("sharing", "ok", "Two of them can share a process.")
    way_out = (
        "They share something that isolation cannot see, such as a file or a library's own state. Give "
        "each env its own, or a process with processes=num_envs."
    )
    return Finding("sharing", "fault", "Two of them in one process disturb each other.", difference, way_out)


def _replay(difference: str | None, *, has_snapshots: bool) -> Finding:
    if not difference:
        return Finding("replay", "ok", "An episode replays on a new env.")
    summary = 'An episode does not replay on a new env, so on_failure="replay" would truncate it.'
    if has_snapshots:
        return Finding("replay", "limit", summary, difference, 'Use on_failure="restore".')
    way_out = "Let `reset` set all state anew, from `self.np_random` alone. "
    return Finding("replay", "fault", summary, difference, f"{way_out}Or make its snapshots exact.")


def _snapshots(run: Run, difference: str | None, *, replays: bool) -> Finding:
    if not difference:
        summary = f"{len(run.states)} snapshots were exact in a fresh interpreter with another hash seed."
        return Finding("snapshots", "ok", summary)
    if run.refusal:
        way_out = f"To have them, {_HOOKS}." + (' Until then, use on_failure="replay".' if replays else "")
        return Finding(
            "snapshots", "limit" if replays else "fault", "It has no snapshots.", difference, way_out
        )
    way_out = (
        "Keep all state in the env's attributes, and do not depend on the order of a set. "
        f"Or {_HOOKS}, and save all of it there."
    )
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
    elif sharing.status == "limit":
        layout = "Each env gets a process, so leave `processes` out."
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
