"""What a client remembers of one batch so that a new batch can take its place. No I/O."""

from __future__ import annotations

import itertools
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import Draft
from zmqvec.table.leaves import Column, FlatSpace
from zmqvec.table.records import Packed
from zmqvec.table.steps import Steps

_ENTRY_BYTES = 400  # What an entry costs beside its request's bytes.
_TRIM_EVERY = 64


class _Step(NamedTuple):
    """A step is kept as the request that was sent, which costs nothing until it has to be read."""

    draft: Draft
    rows: list[int] | None
    turn: int | None  # Its place in a `step_many`.
    size: int
    seconds: float


class _Start(NamedTuple):
    position: int  # Of the episode's first step in the log.
    token: Any
    reset: tuple[Draft, int] | None  # The request and row that hold its options.


class Journal:
    """Args:
    cap: The most bytes of steps to keep; None keeps none, for `on_failure="restart"`.
    """

    def __init__(
        self,
        size: int,
        observations: FlatSpace,
        actions: FlatSpace,
        cap: int | None,
        read: Callable[[Draft], dict[str, Any]],
    ) -> None:
        self._observations, self._actions = observations, actions
        self._size, self._cap, self._read = size, cap, read
        self._obs = observations.empty(size)
        self._digests = np.zeros(size, np.uint32)
        self._latest: Packed | None = None  # Newer than those two. Its bytes cannot change, so it can wait.
        self._starts: list[_Start | None] = [None] * size
        self._ends: dict[int, int] = {}  # For finished episodes, the position after their last step.
        self._log: deque[_Step] = deque()
        self._position = self._bytes = 0

    def record(
        self,
        draft: Draft,
        rows: list[int] | None,
        steps: Steps,
        seconds: float,
        starts: Sequence[Any],
        *,
        reset: bool,
        turn: int | None,
    ) -> None:
        """`starts` is the reply's field of that name, unchecked."""
        packed = steps if isinstance(steps, Packed) else None
        if self._cap is not None:
            if not (packed.record.digests if packed else steps.digests is not None):
                raise ProtocolError("a reply lacks its `digests`")
            if starts:
                _check_starts(starts, len(rows) if rows else self._size)
        if rows is None and packed and packed.record.obs:
            self._latest = packed
        else:
            self._catch_up()
            self._keep(rows, steps)
        if self._cap is None:
            return
        if not reset:
            size = _ENTRY_BYTES + (0 if turn else draft.size)
            self._log.append(_Step(draft, rows, turn, size, seconds))
            self._position += 1
            self._bytes += size
            if steps.any_ended():
                for row in (steps.terminations | steps.truncations).nonzero()[0].tolist():
                    self._ends[rows[row] if rows else row] = self._position
        for row, token in starts:
            env = rows[row] if rows else row
            self._starts[env] = _Start(self._position, token, (draft, row) if reset else None)
            self._ends.pop(env, None)
        if self._bytes > self._cap or not self._position % _TRIM_EVERY:
            self._trim(self._cap)

    def _catch_up(self) -> None:
        if self._latest is not None:
            self._keep(None, self._latest.record.unpack(self._latest.data, None))
            self._latest = None

    def _keep(self, rows: list[int] | None, steps: Steps) -> None:
        """Copy these rows' observations and digests, since the caller may write into what it is given."""
        where = slice(None) if rows is None else rows
        for own, column in zip(self._obs, steps.obs, strict=True):
            if type(own) is list:
                for row, value in zip(rows or range(self._size), deepcopy(column), strict=True):
                    own[row] = value
            else:
                own[where] = column
        if steps.digests is not None:
            self._digests[where] = steps.digests

    def _trim(self, cap: int) -> None:
        """Drop the steps that no current episode needs, and then the oldest episodes while over the cap."""
        while True:
            oldest = min((start.position for start in self._starts if start), default=self._position)
            while self._position - len(self._log) < oldest:
                self._bytes -= self._log.popleft().size
            if self._bytes <= cap:
                return
            self.forget(env for env, start in enumerate(self._starts) if start and start.position == oldest)

    def forget(self, envs: Iterable[int]) -> None:
        """Give up replaying the current episodes of these envs."""
        for env in envs:
            self._starts[env] = None

    @property
    def replay_seconds(self) -> float:
        return sum(step.seconds for step in self._log if 0 < step.seconds < 1e6)

    def restore_fields(self, states: list[str]) -> dict[str, Any]:
        """Return the fields of a `restore` request."""
        self._catch_up()
        fields = {
            "states": states,
            "seeds": [secrets.randbits(31) for _ in states],  # Some simulators take no more bits.
            "obs": self._observations.as_field(self._obs),
        }
        if any(self._starts):
            history = self._history()
            fields["episodes"] = [self._episode(env, history) for env in range(self._size)]
        return fields

    def _history(self) -> list[tuple[dict[int, int] | None, list[Column]]]:
        history, draft, actions = [], None, None
        for step in self._log:
            if step.draft is not draft:
                draft, actions = step.draft, self._read(step.draft)["actions"]
            nested = actions if step.turn is None else actions[step.turn]  # type: ignore[index]
            row_of = step.rows and {env: row for row, env in enumerate(step.rows)}
            history.append((row_of or None, [leaf.pick(nested) for leaf in self._actions.leaves]))
        return history

    def _episode(self, env: int, history: list[tuple[dict[int, int] | None, list[Column]]]) -> Any:
        if (start := self._starts[env]) is None:
            return None
        first = self._position - len(history)
        taken = []
        for row_of, columns in history[start.position - first : self._ends.get(env, self._position) - first]:
            if (row := env if row_of is None else row_of.get(env)) is not None:
                taken.append([column[row : row + 1] for column in columns])
        # An env must get each action in the very type that it first had, so only like steps are joined.
        chunks = [
            self._actions.as_field([_join(pieces) for pieces in zip(*run, strict=True)])
            for _, run in itertools.groupby(taken, lambda step: [_form(piece) for piece in step])
        ]
        options = self._read(start.reset[0]).get("options") if start.reset else None
        return {
            "start": start.token,
            "options": options[start.reset[1]] if options and start.reset else None,
            "digest": int(self._digests[env]),
            "actions": chunks,
        }


def _check_starts(starts: Sequence[Any], count: int) -> None:
    for pair in starts:
        if type(pair) is not list or len(pair) != 2 or type(pair[0]) is not int or not 0 <= pair[0] < count:
            raise ProtocolError("each of `starts` must be a row and a start")


def _form(piece: Column) -> Any:
    return None if type(piece) is list else (piece.dtype.str, piece.shape)


def _join(pieces: tuple[Column, ...]) -> Column:
    return [piece[0] for piece in pieces] if type(pieces[0]) is list else np.concatenate(pieces)
