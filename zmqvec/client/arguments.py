"""Checking the arguments of a call, and making a message of them for each batch. Nothing is sent here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zmqvec.client import seeds
from zmqvec.client.options import Seed
from zmqvec.client.requests import Call, Message, Request
from zmqvec.client.spec import Spec
from zmqvec.envs.attributes import STEPPING_METHODS
from zmqvec.envs.copies import own_copy
from zmqvec.protocol.seals import Sealed, write_sealed
from zmqvec.table.layout import ActionForm
from zmqvec.protocol.leaves import Column, FlatSpace, Leaf, take
from zmqvec.table.spans import Partition, Span, members

EnvIds = Sequence[int] | np.ndarray | None
ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


class Arguments:
    """Raises TypeError or ValueError for a caller's mistake, and RefusedError for a missing feature.

    Args:
        first_seeds: For each env, the seed of its first reset that is given none.
    """

    def __init__(self, spec: Spec, partition: Partition, first_seeds: Sequence[int | None]) -> None:
        self._spec, self._partition, self._first_seeds = spec, partition, list(first_seeds)
        self._checked: dict[object, ActionForm] = {}  # Arrays like these need no second look.
        self.follow_partition()

    def follow_partition(self) -> None:
        self.everyone = self._partition.span((1 << self._partition.num_batches) - 1)

    def span(self, env_ids: EnvIds) -> Span:
        if env_ids is None:
            return self.everyone
        ids = np.asarray(env_ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(
                f"env_ids must be a list of integers, got {env_ids!r}; for a mask, use np.flatnonzero"
            )
        return self._partition.select(ids)

    def actions(self, actions: Any, count: int) -> tuple[list[Column], ActionForm | None]:
        """Return a column for each leaf of the actions of `count` envs, and their form if a table takes it.

        As in Gymnasium, they are not cast.
        """
        like = (actions.dtype, actions.shape, count) if type(actions) is np.ndarray else None
        if form := self._checked.get(like):
            return [actions], form
        space, raw = self._spec.actions, "raw_actions" in self._spec.features
        columns = [_column(leaf, _pick(space, leaf, actions), count, raw) for leaf in space.leaves]
        if (form := self._spec.action_form(columns)) and columns[0] is actions and like:
            self._checked[like] = form
        return columns, form

    def step_many(self, call: Call, actions: Any) -> list[Request]:
        self._spec.require("step_many", "step_many")
        if self._spec.mode.refuses_done:
            raise ValueError(
                "step_many cannot go on past the end of an episode without autoreset; use 'freeze'"
            )
        space = self._spec.actions
        leaves = [_pick(space, leaf, actions) for leaf in space.leaves]
        lengths = {
            len(leaf) if hasattr(leaf, "__len__") and getattr(leaf, "ndim", 1) != 0 else 0 for leaf in leaves
        }
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError("step_many takes actions of shape [T, num_envs, ...], with one T of at least 1")
        turns = [self.actions(space.nest(turn), len(call.span))[0] for turn in zip(*leaves, strict=True)]
        call.turns = len(turns)
        return self.step_messages(call, call.span.batches, turns)

    def step_messages(self, call: Call, batches: int, turns: list[list[Column]]) -> list[Request]:
        """Return a `step` or `step_many` for each of these batches, from the columns of each step."""
        requests = []
        for batch in members(batches):
            part = self._partition.part(call.span, batch)
            rows = call.span.locate(part)
            own = [[take(column, rows) for column in columns] for columns in turns]
            requests.append(self._spec.step_request(part, call, own, self._rows(batch, part)))
        return requests

    def reset(self, call: Call, seed: Seed, options: Any) -> list[Request]:
        ids = call.span.ids.tolist()
        columns: dict[str, list[Any]] = {}
        if isinstance(options, Mapping) and "reset_mask" in options:
            self._spec.require("reset_mask", "options['reset_mask']")
            columns["mask"] = _checked_mask(options["reset_mask"], len(ids))
            options = {key: value for key, value in options.items() if key != "reset_mask"}
        if options is not None:
            columns["options"] = _options_per_env(options, len(ids))
        given = seeds.expand(seed, ids, big="big_seeds" in self._spec.features)
        columns["seeds"] = [
            self._first_seeds[env] if own is None else own for env, own in zip(ids, given, strict=True)
        ]
        requests = []
        for request, fields in self._messages(call, {}, columns, keep=self._spec.options.takes_snapshots):
            request.mask, request.seeds = fields.get("mask"), fields["seeds"]
            request.options = own_copy(fields.get("options")) if self._spec.options.replays else None
            requests.append(request)
        return requests

    def spend_first_seeds(self, span: Span, seed: Seed, options: Any) -> None:
        """Note that a reset with these arguments has been sent."""
        ids = span.ids.tolist()
        mask = options["reset_mask"] if isinstance(options, Mapping) and "reset_mask" in options else None
        for row, (env, own) in enumerate(zip(ids, seeds.expand(seed, ids, big=True), strict=True)):
            if own is None and (mask is None or mask[row]):
                self._first_seeds[env] = None

    def load(self, call: Call, rows: Sequence[Sealed], seed: Seed, *, check: bool) -> list[Request]:
        """Return the requests that give each env its row. With `check`, they only ask whether it fits."""
        if len(rows) != len(call.span):
            raise ValueError(
                f"the snapshot has {len(rows)} envs, but {len(call.span)} are to be restored; choose "
                "rows with snapshot[[...]], or envs with env_ids="
            )
        columns: dict[str, list[Any]] = {"snapshots": [*rows]}
        if seed is not None:
            columns["seeds"] = seeds.expand(seed, call.span.ids.tolist(), big=True)
        keep = self._spec.options.takes_snapshots
        requests = [request for request, _ in self._messages(call, {"check": check}, columns, keep=keep)]
        for request in requests if check else ():
            request.read = lambda _: None
        return requests

    def invocation(self, kind: str, name: str | None) -> dict[str, Any]:
        """Return the fields that every `invoke` has."""
        self._spec.require("invoke", "using an env's attributes and methods")
        if kind != "wrappers" and not isinstance(name, str):
            raise TypeError(f"the name of an attribute must be a string, got {name!r}")
        if kind == "call" and name in STEPPING_METHODS:
            raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        return {"kind": kind, "name": name}

    def question(self, call: Call, shared: dict[str, Any], columns: dict[str, list[Any]]) -> list[Request]:
        """Return the requests of a `render` or an `invoke`. `columns` have an item for each env."""
        for column in columns.values():
            if len(column) != len(call.span):
                raise ValueError(
                    f"{call.name} got {len(column)} items for {len(call.span)} envs; give one each"
                )
        keep = shared.get("kind") in ("set", "call")
        return [request for request, _ in self._messages(call, shared, columns, keep=keep)]

    def _messages(
        self, call: Call, shared: dict[str, Any], columns: dict[str, list[Any]], *, keep: bool
    ) -> list[tuple[Request, dict[str, Any]]]:
        """With `keep`, each request gets its `message`. Arguments are copied if they may be sent again."""
        messages, shared = [], {"op": call.op, **shared}
        if keep and (self._spec.options.takes_snapshots or shared.get("kind") == "set"):
            shared = own_copy(shared)
            columns = columns if call.op == "load" else own_copy(columns)
        for batch in members(call.span.batches):
            request = Request(call.op, self._partition.part(call.span, batch), call)
            rows = call.span.locate(request.span)
            fields = {name: take(column, rows) for name, column in columns.items()}
            sealed = write_sealed(fields["snapshots"]) if call.op == "load" else {}
            request.draft = self._spec.draft(shared | fields | sealed | self._rows(batch, request.span))
            if keep:
                request.message = Message(shared, request.span.ids.tolist(), fields)
            messages.append((request, fields))
        return messages

    def _rows(self, batch: int, part: Span) -> dict[str, Any]:
        """Return the field that names some of a batch's envs, unless these are all of them."""
        if part.whole:
            return {}
        self._spec.require("subsets", "choosing some of a batch's envs")
        return {"envs": (part.ids - self._partition.starts[batch]).tolist()}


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
