"""From what a batch did to the frames of the reply, in the forms that its client asked for at `open`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from zmqvec.envs.batch import Batch, Outcome
from zmqvec.errors import printable
from zmqvec.protocol.encode import Encoder, UnencodableError
from zmqvec.protocol.extensions import FRAME_MIN_BYTES
from zmqvec.protocol.forms import FramedForm, ReplyForm
from zmqvec.protocol.limits import LimitError, Limits
from zmqvec.protocol.messages import VERSION, pack
from zmqvec.table.infos import replace_values, to_columns
from zmqvec.table.leaves import Column
from zmqvec.table.records import OUTCOME_BYTES, Packer, Record, obs_bytes
from zmqvec.table.steps import Steps

_MAX_WARNINGS = 100

Fields = dict[str, Any]
Places = dict[int, np.ndarray]  # Where to write observations, by the number of their leaf.


class Replies:
    def __init__(self, limits: Limits, *, pickle: bool) -> None:
        self.encoder = Encoder(limits)
        self._direct = False  # The buffers are the client's own, so what is written there need not be sent.
        self._limits, self._pickle = limits, pickle
        self._packer: Packer | None = None
        self._size = self._leaves = 0
        self._record: Record | None = None  # Of the latest usual reply, which had this form.
        self._form: ReplyForm | FramedForm | None = None
        self._rows = 0  # Of the latest reset or step.
        self._warned: set[str] = set()

    def go_direct(self, encoder: Encoder) -> None:
        self._direct, self.encoder, self._record = True, encoder, None

    def use_records(self, batch: Batch) -> None:
        """Pack steps as records, as far as they are small."""
        if OUTCOME_BYTES * batch.size < FRAME_MIN_BYTES:
            size = obs_bytes(batch.observations)
            small = size is not None and (size + OUTCOME_BYTES) * batch.size < FRAME_MIN_BYTES
            self._size, self._leaves = batch.size, len(batch.observations.leaves)
            self._packer = Packer(batch.observations, obs=small)

    def in_place(self, buffers: Places | None) -> Steps | None:
        """Return blank steps of the whole batch that lie in its records and `buffers`, if all fit there."""
        packer = self._packer
        if packer is None or packer.rows != self._size:
            return None
        if packer.obs:
            return packer.blank(None)
        return packer.blank([*buffers.values()]) if buffers and len(buffers) == self._leaves else None

    def usual(
        self, batch_id: bytes, request_id: int, outcome: Outcome, seconds: float, buffers: Places | None
    ) -> list[Any] | None:
        """Return the reply to a step of the whole batch, if it needs only records and `buffers`."""
        packer, steps = self._packer, outcome.steps
        if packer is None or outcome.failures or outcome.starts:
            return None
        if not (packer.obs or (buffers and len(buffers) == self._leaves)):
            return None
        if (packed := packer.pack(steps, steps.infos or outcome.infos)) is None:
            return None
        record, data = packed
        if record is not self._record:
            self._record, self._form = record, self._form_for(batch_id, record, len(data), steps.obs)
        form = self._form
        if isinstance(form, ReplyForm):
            return [form.write(request_id, data, seconds)]
        if form is None:
            return None
        return form.write(request_id, data, seconds, [*map(self.encoder.frame, steps.obs)])

    def _form_for(
        self, batch_id: bytes, record: Record, size: int, obs: list[Column]
    ) -> ReplyForm | FramedForm | None:
        if not record.has_form:
            return None
        if record.obs or self._direct:
            form = ReplyForm(batch_id, record.fields, size)
            return form if self.encoder.can_send(form.size) else None
        if not FramedForm.suits(obs):
            return None
        framed = FramedForm(batch_id, record.fields, size, obs, record.layout.as_field)
        return framed if self.encoder.can_send(framed.size, obs) else None

    def fields(
        self, batch: Batch, outcome: Outcome, seconds: float, buffers: Places | None, *, reset: bool
    ) -> Fields:
        steps, placed = outcome.steps, buffers if buffers and self._direct else ()
        packer = None if reset else self._packer
        if packed := packer.pack(steps, steps.infos or outcome.infos) if packer else None:
            steps.infos = {}
        else:
            steps.infos = to_columns(outcome.infos) if any(outcome.infos) else steps.infos
            packed = packer.pack(steps) if packer else None
        fields = steps.fields(batch.observations, reset=reset, placed=placed)
        if packed:
            record, data = packed
            kept = ["obs"] * (not record.obs) + ["infos"] * bool(steps.infos)
            fields = record.fields | {"records": data} | {name: fields[name] for name in kept}
        fields["seconds"], self._rows = seconds, len(steps.rewards)
        if outcome.starts:
            fields["starts"] = outcome.starts
        return fields

    def encode(self, head: Fields, reply: Fields) -> tuple[list[Any], bool]:
        """Return the frames, and whether they are `reply` and not the error that it cannot be sent."""
        try:
            return self._encode(head | reply), True
        except (LimitError, UnencodableError) as error:
            code = "too_large" if isinstance(error, LimitError) else "unsupported"
            return pack(
                head | {"error": {"code": code, "message": f"the reply cannot be sent: {error}"}}
            ), False

    def _encode(self, reply: Fields) -> list[Any]:
        try:
            return self.encoder.encode(reply)
        except (UnencodableError, LimitError):
            results = [each for each in reply.get("steps", [reply]) if "infos" in each]
            if not results:
                raise
        warnings: list[str] = []

        def mend(key: Any, value: Any) -> Any:
            sendable = self.sendable(value)
            name = printable(key, 80)
            if sendable is not value and name not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(name)
                warnings.append(
                    f"the info `{name}` holds a {type(value).__name__}, which arrives as its repr"
                )
            return sendable

        for result in results:
            result["infos"] = replace_values(result["infos"], mend, self._rows)
        return self.encoder.encode(reply | {"warnings": warnings})

    def sendable(self, value: Any) -> Any:
        """Return `value`, or its repr if it has no form on the wire."""
        # The depth leaves room for the columns around the value; its size is for the whole reply to judge.
        limits = replace(self._limits, max_depth=self._limits.max_depth - 16, max_message_bytes=1 << 62)
        try:
            Encoder(limits, frames=True, pickle=self._pickle).encode({"v": VERSION, "value": value})
        except (UnencodableError, LimitError):
            return as_text(value, repr)
        return value


def as_text(value: Any, show: Callable[[Any], str]) -> str:
    try:
        return show(value)
    except Exception:
        return f"<{type(value).__name__}>"
