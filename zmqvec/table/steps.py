"""The results of a step or a reset as a client holds them, and joining them into what the caller gets."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError, RefusedError
from zmqvec.protocol.messages import field
from zmqvec.table import infos as info_forms
from zmqvec.table.infos import InfoParts
from zmqvec.table.leaves import Column, FlatSpace, take
from zmqvec.table.spans import Span, members

_FLOAT, _BOOL = np.dtype(np.float64), np.dtype(bool)
# A batch's slowest env, and its share of the batch's time. The share is 0 if the batch cannot tell.
SLOWEST = np.dtype([("env", "<u4"), ("share", "<f4")])


@dataclass(slots=True)
class Steps:
    """A row for each env of `span`, in memory that nothing else will write. A reset has no reward or flag."""

    span: Span
    obs: list[Column]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: InfoParts
    seconds: bytes = b""  # For each batch a float64: the time that it spent in its envs.
    slowest: bytes = b""  # For each batch a SLOWEST, or else nothing.
    # For recovery:
    digests: np.ndarray | None = None  # Of each row's episode so far.
    starts: Sequence[tuple[int, Any]] = ()  # The rows that were reset, each with how to do that again.
    spare_obs: dict[int, np.ndarray] | None = None  # Copies of some columns that the caller will never see.

    @classmethod
    def blank(cls, span: Span, obs: list[Column]) -> Steps:
        rows = len(span)
        return cls(span, obs, np.zeros(rows), np.zeros(rows, _BOOL), np.zeros(rows, _BOOL), [])

    def only(self, span: Span) -> Steps:
        """Return the results of some of these envs."""
        rows = np.arange(len(self.span))[self.span.locate(span)]
        infos = info_forms.parts_to_list(self.infos, len(self.span))
        new_rows = {row: new for new, row in enumerate(rows.tolist())}
        batches = [*map([*members(self.span.batches)].index, members(span.batches))]
        return Steps(
            span,
            [take(column, rows) for column in self.obs],
            self.rewards[rows],
            self.terminations[rows],
            self.truncations[rows],
            [(info_forms.to_columns([infos[row] for row in rows]), range(len(rows)))],
            np.frombuffer(self.seconds)[batches].tobytes(),
            self.slowest and np.frombuffer(self.slowest, SLOWEST)[batches].tobytes(),
            None if self.digests is None else self.digests[rows],
            [(new_rows[row], start) for row, start in self.starts if row in new_rows],
        )


def read_steps(
    fields: dict[str, Any], space: FlatSpace, span: Span, *, reset: bool, placed: dict[int, Column] | None
) -> Steps:
    """Check one batch's reply to a `reset` or a `step`.

    Args:
        placed: The columns that a runner may have written into shared memory, by the number of their leaf.
    """
    rows = len(span)
    steps = Steps.blank(span, space.read(fields.get("obs"), rows, "obs", exact=True, placed=placed))
    if not reset:
        steps.rewards = read_rewards(fields, rows)
        steps.terminations = _vector(fields, "terminations", [_BOOL], rows)
        steps.truncations = _vector(fields, "truncations", [_BOOL], rows)
    if (infos := fields.get("infos")) is not None:
        steps.infos = [(info_forms.read(infos, rows), range(rows))]
    if fields.get("digests") is not None:
        steps.digests = _vector(fields, "digests", [np.dtype(np.uint64)], rows)
    steps.starts = read_starts(fields, rows)
    steps.seconds = struct.pack("<d", fields["seconds"] if type(fields.get("seconds")) is float else 0.0)
    steps.slowest = read_slowest(fields, 1)
    return steps


def with_seconds_of(turns: Sequence[Steps]) -> Steps:
    """Return the last of one batch's steps, with the seconds of them all."""
    seconds = sum(struct.unpack("<d", each.seconds)[0] for each in turns)
    return replace(turns[-1], seconds=struct.pack("<d", seconds))


def read_slowest(fields: dict[str, Any], batches: int) -> bytes:
    """Return a reply's `slowest`, which is only advice: one of another form is passed over."""
    slowest = fields.get("slowest")
    return slowest if type(slowest) is bytes and len(slowest) == batches * SLOWEST.itemsize else b""


def read_rewards(fields: dict[str, Any], rows: int) -> np.ndarray:
    """Check a reply's rewards, which may be arrays of any one shape."""
    shape = fields["rewards"].shape[1:] if type(fields.get("rewards")) is np.ndarray else ()
    return _vector(fields, "rewards", [_FLOAT], rows, shape)


def read_starts(fields: dict[str, Any], rows: int) -> list[Any]:
    starts = field(fields, "starts", list, [])
    for pair in starts:
        if type(pair) is not list or len(pair) != 2 or type(pair[0]) is not int or not 0 <= pair[0] < rows:
            raise ProtocolError("each of `starts` must be a row and a start")
    return starts


def _vector(
    fields: dict[str, Any], name: str, dtypes: list[np.dtype], rows: int, shape: tuple[int, ...] = ()
) -> np.ndarray:
    array = fields.get(name)
    if type(array) is not np.ndarray or array.dtype not in dtypes or array.shape != (rows, *shape):
        got = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise ProtocolError(f"`{name}` must be a {dtypes[0]} array of {rows} rows, got {got}")
    return array


def shaped_rewards(rewards: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return rewards whose rows have `shape`. A batch that has seen no real reward yet gives zeros of any."""
    if rewards.shape[1:] == shape:
        return rewards
    if rewards.any():
        raise RefusedError(f"the envs' rewards must have one shape, got {rewards.shape[1:]} beside {shape}")
    return np.zeros((len(rewards), *shape))


def join(
    span: Span,
    parts: Sequence[Steps],
    empty_obs: Callable[[int], list[Column]],
    reward_shape: tuple[int, ...],
) -> Steps:
    """Return the results of `span`, in its order, from parts that together hold each of its envs once.

    Args:
        empty_obs: Returns columns of that many rows, to copy observations into.
    """
    joined = Steps.blank(span, empty_obs(len(span)))
    joined.rewards = shaped_rewards(joined.rewards, reward_shape)
    for part in parts:
        where = span.locate(part.span)
        positions = range(where.start, where.stop) if type(where) is slice else where.tolist()
        for column, own in zip(joined.obs, part.obs, strict=True):
            if type(column) is list:
                for position, value in zip(positions, own, strict=True):
                    column[position] = value
            else:
                column[where] = own
        joined.rewards[where] = shaped_rewards(part.rewards, reward_shape)
        joined.terminations[where], joined.truncations[where] = part.terminations, part.truncations
        for columns, rows in part.infos:
            whole = len(rows) == len(positions)
            joined.infos.append((columns, positions if whole else [positions[row] for row in rows]))
    joined.infos.sort(key=lambda each: each[1][0])  # Gymnasium's keys are in the order of the envs.
    return joined
