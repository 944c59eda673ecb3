"""The one thing that most limits a run, and what to try: a pure function of the run's figures.

A step is split into what typical envs need, what stragglers add, and the overhead of the worker that answers
last. That overhead is split again by what it would take to carry nothing, and by what it carries. The
largest part beside the envs' is the limit, if it takes a third of the step. docs/tuning.md explains each.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from zmqvec.client.worker_info import name_envs

_IN_THE_WAY = 1 / 3  # Of a step.
_NEAR_SECONDS = 0.001  # A quicker round trip is the work of the two ends, and no delay of the link.
_FIXED_SECONDS = 0.0005  # About what a step costs beside its envs when it carries nothing.
_VALUE_SECONDS = 2e-6  # About what one Python value of an info costs, to copy, pack, unpack and batch.
# A step that carries less than both of these is not slow because of its load.
_FEW_BYTES, _FEW_VALUES = 1 << 13, 200


class BatchFigures(NamedTuple):
    """A row of `stats()`, with its seconds as means for one step."""

    worker: str
    path: str
    env_ids: Sequence[int]
    in_envs: float  # With transport, if the worker does not time its envs.
    waiting: float
    transport: float | None
    slowest_env: int | None = None
    slowest_env_share: float | None = None

    @property
    def typical(self) -> float:
        """Its time in the envs if its slowest env were like the others."""
        if self.slowest_env_share is None or (size := len(self.env_ids)) == 1:
            return self.in_envs
        return self.in_envs * min(1.0, (1 - self.slowest_env_share) * size / (size - 1))


class Load(NamedTuple):
    """What a step carries, before compression."""

    array_bytes: float  # Actions and observations.
    info_bytes: float
    info_values: float  # The Python objects in infos that are handled one by one.


class Bottleneck(NamedTuple):
    kind: str  # envs, straggler, small_batches, link_delay, link_width or infos.
    share: float  # Of a step's time.
    finding: str
    advice: str


def last_batch(batches: Sequence[BatchFigures]) -> BatchFigures:
    """Return the batch that the others wait for."""
    return min(batches, key=lambda batch: batch.waiting)


def find_bottleneck(
    step: float, batches: Sequence[BatchFigures], load: Load, round_trip: float
) -> Bottleneck:
    """Return what most limits steps that take `step` seconds.

    Args:
        load: That of one env.
        round_trip: The seconds that an empty request takes, to the worker of `last_batch` and back.
    """
    last = last_batch(batches)
    # The time that a step spends on the envs, stragglers included. An untimed batch's includes its link's.
    stepping = min(step, last.in_envs + last.waiting)
    stepping -= min(stepping, round_trip) if last.transport is None else 0.0
    typical = min(stepping, statistics.median_low(batch.typical for batch in batches))
    overhead = step - stepping

    delay = min(overhead, round_trip) if round_trip >= _NEAR_SECONDS else 0.0
    carried = sum(len(batch.env_ids) for batch in batches if batch.worker == last.worker)
    array_bytes = 0.0 if last.path == "direct" else load.array_bytes * carried
    info_bytes, values = load.info_bytes * carried, load.info_values * carried
    heavy = array_bytes + info_bytes >= _FEW_BYTES or values >= _FEW_VALUES
    carrying = max(0.0, overhead - delay - _FIXED_SECONDS) if heavy else 0.0
    by_bytes = max(0.0, carrying - values * _VALUE_SECONDS)
    width = by_bytes * array_bytes / (array_bytes + info_bytes) if array_bytes else 0.0

    obstacles = [
        _straggler((stepping - typical) / step, batches, stepping, typical),
        Bottleneck(
            "small_batches",
            (fixed := overhead - delay - carrying) / step,
            f"too few envs per batch: a step costs {duration(fixed)} beside {duration(stepping)} in the envs",
            "more envs or fewer processes, on cores that nothing else needs; for so little work, "
            "SyncVectorEnv may be faster",
        ),
        Bottleneck(
            "link_delay",
            delay / step,
            f"the link's delay: a round trip to {last.worker} takes {duration(round_trip)}",
            "rollouts, which run your policy beside the envs, as --policy does; or more envs, step_many, "
            "send and recv, or a client nearer to that worker",
        ),
        Bottleneck(
            "link_width",
            width / step,
            f"the link's width: the {_size(array_bytes)} of a step on {last.worker} take {duration(width)}",
            'compression="lz4", or smaller observations from a wrapper in the env; or a wider link',
        ),
        Bottleneck(
            "infos",
            (carrying - width) / step,
            f"infos: those of a step on {last.worker} hold {values:,.0f} values and {_size(info_bytes)}",
            'info_steps="done", or fewer and smaller infos, with numbers and arrays in a flat dict',
        ),
    ]
    if (worst := max(obstacles, key=lambda each: each.share)).share >= _IN_THE_WAY:
        return worst
    untimed = ", with any transport that their worker does not tell apart" * (last.transport is None)
    return Bottleneck(
        "envs",
        stepping / step,
        f"the envs themselves{untimed}: they take {duration(stepping)} of a step",
        "more cores or workers, or a faster env, such as its native vector form",
    )


def _straggler(share: float, batches: Sequence[BatchFigures], stepping: float, typical: float) -> Bottleneck:
    """Blame one env, one batch, or else chance, by which explains half of what stragglers add."""
    slowest, half = max(batches, key=lambda batch: batch.in_envs), (stepping - typical) / 2
    if slowest.slowest_env_share and slowest.in_envs - slowest.typical >= half:
        own, others = slowest.in_envs * slowest.slowest_env_share, slowest.typical / len(slowest.env_ids)
        finding = (
            f"env {slowest.slowest_env} on {slowest.worker} takes {duration(own)} a step, and the others of "
            f"its batch {duration(others)} each"
        )
        advice = "find out why that env is slow, or give it a batch of its own and use send and recv"
    elif slowest.in_envs - typical >= half:
        finding = (
            f"the batch of {name_envs(slowest.env_ids)} on {slowest.worker} takes "
            f"{duration(slowest.in_envs)} a step, and a typical one {duration(typical)}"
        )
        advice = "fewer envs there, by Remote(num_envs=) or rebalance=True; or send and recv"
    else:
        finding = (
            f"now one batch is slow and now another, so a step waits {duration(stepping)} for envs that "
            f"typically take {duration(typical)}"
        )
        advice = "send and recv, which wait for no slow batch; or more envs per batch, which evens them out"
    return Bottleneck("straggler", share, f"a straggler: {finding}", advice)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:,.{2 if seconds < 0.01 else 0}f} ms"


def _size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"
