"""The journal's log of what was done to the envs, and the forms in which a worker plays it again. No I/O."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from zmqvec.client.requests import Message
from zmqvec.protocol.leaves import Column, FlatSpace, take
from zmqvec.table.spans import Span

# Steps of the same envs with actions of one type: their positions, the envs, and columns by step and row.
Run = tuple[np.ndarray, list[int], list[Any]]


class Entry(NamedTuple):
    """A step with its `actions`, or else a `message`: a reset, a call or a load."""

    position: int
    span: Span
    actions: list[Column]
    seconds: bytes  # A float64 for each batch of the span.
    size: int
    message: Message | None = None


def _own_rows(entries: Sequence[Entry], envs: range) -> Iterator[tuple[Entry, list[int], Any]]:
    """Yield the entries that concern any of `envs`, each with those envs and the index of their rows."""
    found: dict[Span, tuple[list[int], Any]] = {}
    for entry in entries:
        if (own := found.get(entry.span)) is None:
            ids = entry.span.ids
            rows = np.flatnonzero((ids >= envs.start) & (ids < envs.stop))
            own = found[entry.span] = ids[rows].tolist(), rows
        if own[0]:
            yield entry, own[0], own[1]


def _grouped(entries: Sequence[Entry], envs: range) -> Iterator[Message | Run]:
    """An env must get each action in the very type that it first had, so only like steps make a run."""
    steps = [
        (entry, ids, [take(column, rows) for column in entry.actions])
        for entry, ids, rows in _own_rows(entries, envs)
    ]
    for (ids, _, _), run in itertools.groupby(
        steps, lambda step: (step[1], [*map(_form, step[2])], step[0].message and step[0].position + 1)
    ):
        own, _, actions = zip(*run, strict=True)
        if own[0].message:
            yield own[0].message
        else:
            columns = [
                each if type(each[0]) is list else np.array(each) for each in zip(*actions, strict=True)
            ]
            yield np.array([entry.position for entry in own]), ids, columns


def runs(entries: Sequence[Entry], envs: range) -> list[Run]:
    """Return the steps of these envs."""
    steps = [entry for entry in entries if not entry.message]
    return [each for each in _grouped(steps, envs) if not isinstance(each, Message)]


def events(entries: Sequence[Entry], envs: range, first: int, space: FlatSpace) -> list[dict[str, Any]]:
    """Return all that was done to `envs`, as the `log` of a `load` for a batch that starts at `first`."""
    log = []
    for each in _grouped(entries, envs):
        if isinstance(each, Message):
            log.append(each.fields(envs, first))
            continue
        positions, ids, columns = each
        flat = [
            _join(column)
            if type(column) is tuple
            else column.reshape(len(positions) * len(ids), *column.shape[2:])
            for column in columns
        ]
        rows = np.array(ids) - first
        log.append(
            {"op": "steps", "envs": rows.tolist(), "turns": len(positions), "actions": space.as_field(flat)}
        )
    return log


def episode_actions(steps: list[Run], env: int, first: int, stop: int, space: FlatSpace) -> list[Any]:
    """Return one env's actions between two positions, as the chunks of a `restore`."""
    pieces = []
    for positions, envs, columns in steps:
        if env in envs and positions[-1] >= first and positions[0] < stop:
            turns, row = slice(*positions.searchsorted([first, stop])), envs.index(env)
            pieces.append(
                [
                    [step[row] for step in each[turns]] if type(each) is tuple else each[turns, row]
                    for each in columns
                ]
            )
    return [
        space.as_field([_join(column) for column in zip(*run, strict=True)])
        for _, run in itertools.groupby(pieces, lambda piece: [*map(_form, piece)])
    ]


def _form(column: Column) -> Any:
    return None if type(column) is list else (column.dtype, column.shape[1:])


def _join(pieces: tuple[Column, ...]) -> Column:
    return [*itertools.chain(*pieces)] if type(pieces[0]) is list else np.concatenate(pieces)
