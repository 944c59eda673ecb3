"""The client's picture of one batch's envs, and the requests that put a new batch in the same state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zmqvec.client.journal import Journal
from zmqvec.client.options import Timeouts
from zmqvec.client.requests import Request
from zmqvec.client.spec import Spec
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import Draft, field
from zmqvec.table import records
from zmqvec.table.leaves import move_into
from zmqvec.table.steps import Steps


@dataclass(slots=True)
class Tally:
    restarts: int = 0
    replayed: int = 0
    truncated: int = 0
    steps: int = 0
    env_seconds: float = 0.0
    total_seconds: float = 0.0


class Mirror:
    """Rows are the envs' numbers in the batch."""

    def __init__(self, size: int, spec: Spec, timeouts: Timeouts, tally: Tally) -> None:
        self._size, self._spec, self._timeouts, self._tally = size, spec, timeouts, tally
        self._mode = spec.options.autoreset_mode
        self._tracks_done = self._mode != "same_step" and (
            spec.options.on_failure != "raise"
            or self._mode == "disabled"
            or timeouts.reset != timeouts.request
        )
        self.follows_steps = self._tracks_done or spec.options.on_failure != "raise"
        self._times_resets = self._mode == "next_step" and timeouts.reset != timeouts.request
        self._attributes: dict[str, dict[int, Any]] = {}
        self.start_over()

    def start_over(self) -> None:
        """Every env needs a reset. Only the attributes that were set are kept."""
        self.new = set(range(self._size))
        self.done = np.zeros(self._size, bool)  # Kept up only where something depends on it.
        self._any_done = False  # It may stay true after a reset, until the next step.
        self.journal: Journal | None = None
        self._unflagged: set[int] = set()  # Lost episodes, whose next step will say so.

    def start_journal(self) -> None:
        """Call this once the spaces are known."""
        spec, options = self._spec, self._spec.options
        if options.on_failure != "raise":
            cap = int(options.max_journal_mb * MIB) if options.on_failure == "replay" else None
            self.journal = Journal(self._size, spec.observations, spec.actions, cap, spec.read)

    def step_timeout(self, rows: list[int] | None) -> float:
        resets = self._times_resets and self._any_done and self.done[rows or slice(None)].any()
        return self._timeouts.reset if resets else self._timeouts.request

    def take_steps(self, request: Request, fields: dict[str, Any], turn: int | None = None) -> Steps:
        """Check and note the result of a reset, a step, or one turn of a `step_many`."""
        rows, count, reset = request.part.rows, len(request.part.env_ids), request.op == "reset"
        layout, views = self._spec.observations, request.rows_in_slot() if request.rows_in_slot else {}
        placed = views if request.direct else None
        if fields.get("records") is None or reset:
            steps = Steps.read(fields, layout, count, reset=reset, placed=placed)
        else:
            steps = records.read(fields, layout, count, placed)
        if views:  # Asking packed steps for `obs` would unpack them.
            move_into(steps.obs, views)
        seconds = fields["seconds"] if type(fields.get("seconds")) is float else 0.0
        starts = field(fields, "starts", list, []) if self.journal else []
        self._tally.env_seconds += seconds
        if not reset:
            self.follow_step(request.draft, rows, steps, seconds, starts, turn)
            self._tally.steps += count
            return steps
        if self.journal:
            self.journal.record(request.draft, rows, steps, seconds, starts, reset=True, turn=None)
        mask = self._spec.read(request.draft).get("mask") if request.masked else None
        fresh = [row for at, row in enumerate(rows or range(count)) if not mask or mask[at]]
        self.new.difference_update(fresh)
        self._unflagged.difference_update(fresh)
        self.done[fresh] = False
        return steps

    def follow_step(
        self,
        draft: Draft,
        rows: list[int] | None,
        steps: Steps,
        seconds: float,
        starts: Sequence[Any] = (),
        turn: int | None = None,
    ) -> None:
        if self.journal:
            self.journal.record(draft, rows, steps, seconds, starts, reset=False, turn=turn)
        if self._unflagged:
            self._unflagged.difference_update(rows or range(self._size))
        if self._tracks_done and (self._any_done or steps.any_ended()):
            where = rows or slice(None)
            ended = steps.terminations | steps.truncations
            self.done[where] = ended | self.done[where] if self._mode == "freeze" else ended
            self._any_done = bool(self.done.any())

    def take_invocation(self, request: Request, reply: dict[str, Any], *, succeeded: bool) -> None:
        rows = request.part.rows or range(self._size)
        if request.op == "set" and succeeded:
            sent = self._spec.read(request.draft)
            values = self._attributes.pop(sent["name"], {}) | dict(zip(rows, sent["values"], strict=True))
            self._attributes[sent["name"]] = values  # Now last, to be applied last.
        if request.op == "set" or reply.get("called") is True:
            self.forget(rows)

    def forget(self, rows: Iterable[int]) -> None:
        """These envs' current episodes can no longer be replayed."""
        if self.journal:
            self.journal.forget(rows)

    def attribute_drafts(self) -> Iterator[tuple[list[int], Draft]]:
        for name, values in self._attributes.items():
            fields = {"op": "invoke", "kind": "set", "name": name, "values": list(values.values())}
            yield list(values), self._spec.draft(fields | {"envs": list(values)})

    def restore_draft(self, journal: Journal) -> Draft:
        states = [
            "new" if row in self.new else "done" if done else "running" for row, done in enumerate(self.done)
        ]
        try:
            return self._spec.draft({"op": "restore", **journal.restore_fields(states)})
        except ValueError:  # The episodes do not fit into one message.
            journal.forget(range(self._size))
            return self._spec.draft({"op": "restore", **journal.restore_fields(states)})

    def take_restoration(self, replayed: list[bool]) -> str:
        """Note which envs were replayed, and return that in words."""
        missed = [row for row, whole in enumerate(replayed) if not whole and row not in self.new]
        lost = {row for row in missed if not self.done[row]}
        self.forget(missed)
        self._tally.replayed += sum(replayed)
        self._tally.truncated += len(lost - self._unflagged)
        self._unflagged |= lost
        reseeded = f", {len(missed) - len(lost)} finished ones reseeded" if len(missed) > len(lost) else ""
        return f"recovered with {sum(replayed)} episodes replayed, {len(lost)} truncated{reseeded}"
