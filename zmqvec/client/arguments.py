"""Checking the arguments of a call, and making a request of them. Nothing is sent here."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zmqvec.client import seeds
from zmqvec.client.options import Seed
from zmqvec.client.spec import Spec
from zmqvec.envs.attributes import STEPPING_METHODS
from zmqvec.protocol.arrays import CODES
from zmqvec.protocol.leaves import Column, FlatSpace, Leaf
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.reply import OUTCOME_BYTES
from zmqvec.protocol.request import Request, Selection, Selections
from zmqvec.protocol.seals import Sealed

EnvIds = Sequence[int] | np.ndarray | None
ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None

# A `step_many` goes in pieces of at most so many env steps, and a rollout too in pieces of so many bytes.
_PIECE_ROWS, _PIECE_BYTES = 1 << 14, 32 * MIB
# Before any step has shown how large the envs' infos are, a piece has few rows, with this room for each.
_UNMEASURED_ROWS, _UNMEASURED_ROW_BYTES = 1024, MIB // 4
_INFOS_BYTES = 64  # For a step's empty dict.
_MOST_KEPT = 1024


class Arguments:
    """Raises TypeError or ValueError for a caller's mistake, and RefusedError for a missing feature.

    Args:
        first_seeds: For each env, the seed of its first reset that is given none.
    """

    def __init__(self, spec: Spec, selections: Selections, first_seeds: Sequence[int | None]) -> None:
        self._spec, self._selections, self._everyone = spec, selections, selections.everyone
        self._first_seeds = {env: seed for env, seed in enumerate(first_seeds) if seed is not None}
        self._checked: set[object] = set()  # Arrays like these need no second look.
        self._ranges: dict[range, Selection] = {}

    def select(self, env_ids: EnvIds) -> Selection:
        if env_ids is None:
            return self._everyone
        if type(env_ids) is range and (known := self._ranges.get(env_ids)):
            return known
        ids = np.asarray(env_ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(
                f"env_ids must be a list of integers, got {env_ids!r}; for a mask, use np.flatnonzero"
            )
        found = self._selections.of(ids)
        if type(env_ids) is range and len(self._ranges) < _MOST_KEPT:
            self._ranges[env_ids] = found
        return found

    def step(self, actions: Any, env_ids: EnvIds) -> Request:
        """As in Gymnasium, actions are not cast."""
        selection = self._everyone if env_ids is None else self.select(env_ids)
        like = (actions.dtype, actions.shape, selection.count) if type(actions) is np.ndarray else None
        if like in self._checked:
            return Request("step", selection, [actions.copy()])
        columns = self._columns(actions, selection.count)
        if like and columns and columns[0] is actions and actions.dtype in CODES:
            self._checked.add(like)
        return Request("step", selection, [*map(self._spec.pack_column, columns)])

    def _columns(self, actions: Any, count: int) -> list[Column]:
        space, raw = self._spec.actions, "raw_actions" in self._spec.features
        return [_column(leaf, _pick(space, leaf, actions), count, raw) for leaf in space.leaves]

    def step_many(self, actions: Any, env_ids: EnvIds, check: Callable[[Request], None]) -> Iterator[Request]:
        """Return the steps in pieces, each of which is made when the one before has been answered.

        Args:
            check: Raises if one step cannot be sent. That must show before any is.
        """
        spec, space, selection = self._spec, self._spec.actions, self.select(env_ids)
        spec.require("step_many", "step_many")
        if spec.mode.refuses_done:
            raise ValueError(
                "step_many cannot go on past the end of an episode without autoreset; use 'freeze'"
            )
        leaves = [_pick(space, leaf, actions) for leaf in space.leaves]
        lengths = {
            len(leaf) if hasattr(leaf, "__len__") and getattr(leaf, "ndim", 1) != 0 else 0 for leaf in leaves
        }
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError("step_many takes actions of shape [T, num_envs, ...], with one T of at least 1")
        steps, count = lengths.pop(), selection.count
        obs_bytes = sum([leaf.row_bytes for leaf in spec.observations.leaves])
        check_memory("step_many", steps * (count * (obs_bytes + OUTCOME_BYTES) + _INFOS_BYTES))
        if (
            all(type(leaf) is np.ndarray and leaf.dtype in CODES for leaf in leaves)
            and "raw_actions" in spec.features
        ):
            first = self._columns(space.nest([leaf[0] for leaf in leaves]), count)
            if list not in map(type, first):
                flat = [leaf.copy().reshape(steps * count, *leaf.shape[2:]) for leaf in leaves]
                return self._pieces([Request("step", selection, flat, steps)], obs_bytes)
        each_step = [self.step(space.nest(step), selection.ids) for step in zip(*leaves, strict=True)]
        sizes = [step.size() for step in each_step]
        for step in itertools.compress(each_step, map(spec.most_request_bytes.__lt__, sizes)):
            check(step)
        alike = itertools.groupby(each_step, Request.forms)
        return self._pieces([Request.joined([*run]) for _, run in alike], obs_bytes, max(sizes))

    def _pieces(self, runs: list[Request], obs_bytes: int, largest_step: int = 0) -> Iterator[Request]:
        measured = bool(self._spec.reader.row_bytes)
        for run in runs:
            count, first = run.env_ids.count or 1, 0
            row_bytes = obs_bytes + max(run.size() // run.steps, largest_step) // count
            while first < run.steps:
                stop = min(
                    first + self.steps_at_once(count, row_bytes, _PIECE_ROWS, measured=measured), run.steps
                )
                yield run.steps_between(first, stop)
                first, measured = stop, True

    def steps_at_once(self, envs: int, row_bytes: int, most_rows: int, *, measured: bool) -> int:
        """Return how many steps of that many envs go into one request.

        Args:
            row_bytes: Of one env's step, beside its record and its info.
            measured: Some step has shown how large those are.
        """
        spec, reader = self._spec, self._spec.reader
        most_bytes = min(spec.most_message_bytes // 4, _PIECE_BYTES)
        rows = most_bytes // (row_bytes + reader.row_bytes + reader.tail_bytes + 1)
        if not measured:
            most_rows = min(_UNMEASURED_ROWS, spec.most_message_bytes // _UNMEASURED_ROW_BYTES)
        return max(min(rows, spec.most_values // (reader.tail_bytes + 1), most_rows) // (envs or 1), 1)

    def reset(self, env_ids: EnvIds, seed: Seed, options: Any) -> Request:
        selection = self.select(env_ids)
        columns: dict[str, list[Any]] = {}
        if isinstance(options, Mapping) and "reset_mask" in options:
            self._spec.require("reset_mask", "options['reset_mask']")
            columns["mask"] = _checked_mask(options["reset_mask"], selection.count)
            options = {key: value for key, value in options.items() if key != "reset_mask"}
        if options is not None:
            columns["options"] = _options_per_env(options, selection.count)
        if seed is not None or self._first_seeds:
            ids = selection.ids.tolist()
            given = zip(ids, seeds.expand(seed, ids, big="big_seeds" in self._spec.features), strict=True)
            columns["seeds"] = [self._first_seeds.get(env) if own is None else own for env, own in given]
        return self._request("reset", selection, {}, columns)

    def spend_first_seeds(self, selection: Selection, seed: Seed, options: Any) -> None:
        """Note that a reset with these arguments has been sent."""
        if self._first_seeds:
            ids = selection.ids.tolist()
            mask = options["reset_mask"] if isinstance(options, Mapping) and "reset_mask" in options else None
            for row, (env, own) in enumerate(zip(ids, seeds.expand(seed, ids, big=True), strict=True)):
                if own is None and (mask is None or mask[row]):
                    self._first_seeds.pop(env, None)

    def load(self, selection: Selection, rows: Sequence[Sealed], seed: Seed, *, check: bool) -> Request:
        """Return the request that gives each env its row. With `check`, it only asks whether that fits."""
        if len(rows) != selection.count:
            raise ValueError(
                f"the snapshot has {len(rows)} envs, but {selection.count} are to be restored; choose "
                "rows with snapshot[[...]], or envs with env_ids="
            )
        columns = {} if seed is None else {"seeds": seeds.expand(seed, selection.ids.tolist(), big=True)}
        request = self._request("load", selection, {"check": True} if check else {}, columns)
        request.snapshots = rows
        return request

    def invoke(
        self,
        kind: str,
        name: str | None,
        env_ids: EnvIds,
        shared: dict[str, Any],
        columns: dict[str, list[Any]],
    ) -> Request:
        """`columns` have an item for each env."""
        selection = self.select(env_ids)
        self._spec.require("invoke", "using an env's attributes and methods")
        if kind != "wrappers" and not isinstance(name, str):
            raise TypeError(f"the name of an attribute must be a string, got {name!r}")
        if kind == "call" and name in STEPPING_METHODS:
            raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        for column in columns.values():
            if len(column) != selection.count:
                method = "set_attr" if kind == "set" else "call_each"
                raise ValueError(
                    f"{method} got {len(column)} items for {selection.count} envs; give one each"
                )
        return self._request("invoke", selection, {"kind": kind, "name": name, **shared}, columns)

    def _request(
        self, op: str, selection: Selection, shared: dict[str, Any], columns: dict[str, Any]
    ) -> Request:
        args = dict(zip(shared, self._spec.pack([*shared.values()]), strict=True)) if shared else {}
        for name, column in columns.items():
            columns[name] = self._spec.pack(column)
        return Request(op, selection, columns=columns, args=args)


def check_memory(call: str, size: int) -> None:
    """Refuse a call whose results, of `size` bytes, this machine could not hold."""
    if size > _PIECE_BYTES and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if 2 * size > memory:  # Its pieces, and then their stack.
            raise ValueError(
                f"{call}'s results would need {2 * size // MIB:,} MiB, and this machine has "
                f"{memory // MIB:,}; take fewer steps in each call"
            )


def _pick(space: FlatSpace, leaf: Leaf, actions: Any) -> Any:
    try:
        return leaf.pick(actions) if leaf.path else actions
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"actions{leaf.name} is missing; actions are batched in the shape of {space.space}"
        ) from error


def _column(leaf: Leaf, column: Any, count: int, raw: bool) -> Column:
    """Check one leaf's actions. Unless `raw`, a worker takes them only in the dtype of their space."""
    if type(column) is not np.ndarray and hasattr(column, "__array__"):
        column = np.asarray(column)
    is_array = type(column) is np.ndarray
    if not column.ndim if is_array else isinstance(column, str | dict) or not hasattr(column, "__len__"):
        raise TypeError(f"actions{leaf.name} must hold one action for each of {count} envs, got {column!r}")
    if len(column) != count:
        raise ValueError(f"actions{leaf.name} has {len(column)} actions for {count} envs")
    if leaf.dtype is None or raw:
        return column if is_array and leaf.dtype is not None and column.dtype.kind != "O" else list(column)
    array = np.asarray(column)
    cast = array.astype(leaf.dtype)
    if count and (
        array.shape[1:] != leaf.shape or (leaf.dtype.kind != "f" and not np.array_equal(cast, array))
    ):
        raise ValueError(
            f"this worker takes actions{leaf.name} as {leaf.dtype} {(count, *leaf.shape)}, "
            f"got {array.dtype} {array.shape}"
        )
    return cast


def _options_per_env(options: Any, count: int) -> list[dict[str, Any] | None]:
    each = list(options) if isinstance(options, list | tuple) else [options] * count
    if len(each) != count:
        raise ValueError(
            f"options lists {len(each)} dicts for {count} envs; give one each, or one dict for all"
        )
    if not all(own is None or isinstance(own, Mapping) for own in each):
        raise TypeError(
            f"options must be a dict, or a list with a dict or None for each env, got {options!r}"
        )
    return [None if own is None else dict(own) for own in each]


def _checked_mask(mask: Any, count: int) -> list[bool]:
    """Gymnasium's checks, in its words, which programs and tests match."""
    name = "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (count,):
        raise ValueError(f"{name} must have shape `({count},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(
            f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}"
        )
    return mask.tolist()
