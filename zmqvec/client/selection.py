"""Splitting a call's envs, and its actions, among the batches."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.client.batch_state import BatchState
from zmqvec.client.requests import Part
from zmqvec.protocol.forms import step_entries
from zmqvec.table.leaves import Column, FlatSpace, Leaf

_CACHED = 1024

Cut = tuple[bytes, slice]  # A part's `step` up to the data of its actions, and its share of that data.


class Selection:
    def __init__(self, env_ids: Sequence[int], parts: list[Part]) -> None:
        self.env_ids, self.parts = env_ids, parts
        # The parts' results, end to end, are in the order asked for.
        self.in_order = all(type(part.where) is range for part in parts)
        self._like: object = None  # The dtype and shape that these are for:
        self._cuts: list[Cut] | None = None

    def cuts(self, actions: np.ndarray) -> list[Cut] | None:
        """Return how to make requests of the actions' bytes, if each is a whole batch's and small."""
        if (like := (actions.dtype, actions.shape)) != self._like:
            self._like, self._cuts = like, self._cut(actions)
        return self._cuts

    def _cut(self, actions: np.ndarray) -> list[Cut] | None:
        if not (self.in_order and self.parts and actions.shape[:1] == (len(self.env_ids),)):
            return None
        cuts, row_bytes = [], actions.nbytes // len(actions)
        for part in self.parts:
            entries = step_entries(actions.dtype, (len(part.env_ids), *actions.shape[1:]))
            if entries is None or part.rows is not None:
                return None
            cuts.append((entries, slice(part.pick.start * row_bytes, part.pick.stop * row_bytes)))
        return cuts


class Selector:
    def __init__(self, lanes: Sequence[BatchState]) -> None:
        self._lanes = lanes
        self._starts = [lane.env_ids[0] for lane in lanes]
        self.all = self._split(range(lanes[-1].env_ids.stop))
        self._cache: dict[tuple[int, ...], Selection] = {}

    def select(self, env_ids: Any) -> Selection:
        if env_ids is None:
            return self.all
        array = np.asarray(env_ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(
                f"env_ids must be a list of integers, got {env_ids!r}; for a mask, use np.flatnonzero"
            )
        ids = tuple(array.tolist())
        if (selection := self._cache.get(ids)) is None:
            total = len(self.all.env_ids)
            if outside := [env for env in ids if not 0 <= env < total]:
                raise ValueError(f"env_ids must be from 0 to {total - 1}, got {outside[0]}")
            if len(set(ids)) < len(ids):
                raise ValueError(f"env_ids must not repeat an env, got {list(ids)}")
            if len(self._cache) * len(ids) > 16 * _CACHED or len(self._cache) > _CACHED:
                self._cache.clear()
            selection = self._cache[ids] = self._split(ids)
        return selection

    def _split(self, ids: Sequence[int]) -> Selection:
        positions: dict[int, list[int]] = {}
        for position, env in enumerate(ids):
            positions.setdefault(bisect.bisect_right(self._starts, env) - 1, []).append(position)
        parts = []
        for number, where in positions.items():
            lane, own = self._lanes[number], [ids[position] for position in where]
            rows = None if own == list(lane.env_ids) else [env - lane.env_ids[0] for env in own]
            if where[-1] - where[0] == len(where) - 1:
                parts.append(
                    Part(lane, rows, own, range(where[0], where[-1] + 1), slice(where[0], where[-1] + 1))
                )
            else:
                parts.append(Part(lane, rows, own, where, where))
        return Selection(ids, parts)


def action_columns(layout: FlatSpace, actions: Any, count: int, *, raw: bool) -> list[Column]:
    """Check a caller's actions for `count` envs. With `raw` they are not cast, as in Gymnasium."""
    if (
        raw
        and layout.flat
        and type(actions) is np.ndarray
        and actions.shape[:1] == (count,)
        and actions.dtype.kind != "O"
    ):
        return [actions]
    return [_column(leaf, pick_leaf(layout, leaf, actions), count, raw) for leaf in layout.leaves]


def pick_leaf(layout: FlatSpace, leaf: Leaf, actions: Any) -> Any:
    try:
        return leaf.pick(actions)
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"actions{leaf.name} is missing; actions are batched in the shape of {layout.space}"
        ) from error


def _column(leaf: Leaf, column: Any, count: int, raw: bool) -> Column:
    if hasattr(column, "__array__"):
        column = np.asarray(column)
    if isinstance(column, str | dict) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        raise TypeError(f"actions{leaf.name} must hold one action for each of {count} envs, got {column!r}")
    if len(column) != count:
        raise ValueError(f"actions{leaf.name} has {len(column)} actions for {count} envs")
    if leaf.dtype is None or raw:
        stays = leaf.dtype is not None and type(column) is np.ndarray and column.dtype.kind != "O"
        return column if stays else list(column)
    array = np.asarray(column)
    cast = array.astype(leaf.dtype)
    if array.shape[1:] != leaf.shape or (leaf.dtype.kind != "f" and not np.array_equal(cast, array)):
        raise ValueError(
            f"this worker takes actions{leaf.name} as {leaf.dtype} {(count, *leaf.shape)}, "
            f"got {array.dtype} {array.shape}"
        )
    return cast
