"""Learning what a batch's replies to `step` look like, and reading more of them without decoding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from zmqvec.client.requests import Request
from zmqvec.protocol.forms import FramedForm, ReplyForm
from zmqvec.table.leaves import move_into
from zmqvec.table.records import Packed, Record


class Usual(NamedTuple):
    record: Record
    form: ReplyForm | FramedForm

    @classmethod
    def learn(cls, batch: bytes, request: Request, old: Usual | None) -> Usual | None:
        """Return what to expect after this answered request. It is the `old` unless that taught us more."""
        steps = request.result
        if type(steps) is not Packed or request.part.rows is not None or (old and old.record is steps.record):
            return old
        record, size, rows = steps.record, len(steps.data), request.rows_in_slot
        if not record.has_form:
            return old
        if record.obs or (request.direct and rows and len(rows()) == len(record.layout.leaves)):
            return cls(record, ReplyForm(batch, record.fields, size))
        if not request.direct and FramedForm.suits(steps.obs):
            return cls(record, FramedForm(batch, record.fields, size, steps.obs, record.layout.as_field))
        return old

    def read(self, frames: Sequence[Any], request: Request, request_id: int) -> tuple[Packed, float] | None:
        """Return the steps and the seconds of this reply to a whole batch's `step`, if it is a usual one."""
        record, form = self
        if isinstance(form, FramedForm):
            if (framed := form.read(frames, request_id)) is None:
                return None
            data, seconds, obs = framed
            if request.rows_in_slot:
                move_into(obs, request.rows_in_slot())
            return Packed.beside(record, data, obs), seconds
        # Observations that belong in a slot must be there already, and any others in the records.
        fits = request.slot is None if record.obs else request.slot is not None and request.direct
        if not fits or len(frames) > 1 or (found := form.read(frames[0], request_id)) is None:
            return None
        return Packed(record, found[0], request.rows_in_slot), found[1]
