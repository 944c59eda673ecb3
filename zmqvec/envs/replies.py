"""From what a batch did to the frames of a reply, in the form that its client asked for at `open`."""

from __future__ import annotations

import builtins
import traceback
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

from zmqvec.envs.batch import Batch
from zmqvec.envs.copies import Unsendable, as_text
from zmqvec.envs.redaction import without_literals
from zmqvec.envs.results import Results
from zmqvec.errors import printable
from zmqvec.protocol import objects
from zmqvec.protocol.encode import Encoder, UnencodableError
from zmqvec.protocol.limits import LimitError, Limits
from zmqvec.protocol.messages import VERSION, pack
from zmqvec.table.infos import replace_values

_MAX_WARNINGS = 100

Fields = dict[str, Any]


def result_fields(
    batch: Batch, out: Results, seconds: float, placed: Container[int], *, reset: bool
) -> Fields:
    """Return a whole reply to `reset` or `step`. The `placed` leaves, which the client has, are nil."""
    fields: Fields = {"obs": _obs_field(batch, out, placed), "seconds": seconds}
    if not reset:
        fields["rewards"] = out.shaped_rewards(batch.rewards.shape)
        fields["terminations"], fields["truncations"] = out.terminations, out.truncations
        if batch.slowest:
            fields["slowest"] = batch.slowest
    if infos := out.info_columns(odd_only=False):
        fields["infos"] = infos
    if out.digests is not None:
        fields["digests"] = out.digests
    if out.starts:
        fields["starts"] = out.starts
    return fields


def extra_fields(batch: Batch, out: Results, tabled: set[int]) -> Fields:
    """Return those fields of a step that its table has no column for; usually none."""
    fields: Fields = {}
    if len(tabled) < len(out.obs):
        fields["obs"] = _obs_field(batch, out, tabled)
    if out.odd_rewards:
        fields["rewards"] = out.shaped_rewards(batch.rewards.shape)
    if out.odd_infos or out.odd_columns:
        fields["infos"] = out.info_columns(odd_only=True)
    if out.starts:
        fields["starts"] = out.starts
    return fields


def _obs_field(batch: Batch, out: Results, placed: Container[int]) -> Any:
    return batch.observations.as_field([None if n in placed else column for n, column in enumerate(out.obs)])


class Replies:
    """Encodes one batch's replies. An info that cannot be sent goes as its repr, with one warning.

    Args:
        redact: Takes the operator's values out of an error's text or a repr.
    """

    def __init__(self, limits: Limits, *, pickle: bool, redact: Callable[[str], str] = str) -> None:
        self.encoder = Encoder(limits)
        self._limits, self._pickle, self._redact = limits, pickle, redact
        self._warned: set[str] = set()

    def encode(self, head: Fields, reply: Fields, rows: int) -> tuple[list[Any], bool]:
        """Return the frames, and whether they are `reply` and not the error that it cannot be sent.

        Args:
            rows: How many envs its infos are for.
        """
        if "error" in reply and reply["error"]["code"] != "not_allowed":  # That must name its flag in full.
            reply["error"]["message"] = self._redact(reply["error"]["message"])
        try:
            return self._encode(head | reply, rows), True
        except (LimitError, UnencodableError) as error:
            code = "too_large" if isinstance(error, LimitError) else "unsupported"
            refusal: Fields = {"error": {"code": code, "message": f"the reply cannot be sent: {error}"}}
            if reply.get("called"):  # The method has run even so.
                refusal["called"] = True
            return pack(head | refusal), False

    def _encode(self, reply: Fields, rows: int) -> list[Any]:
        try:
            return self.encoder.encode(reply)
        except (UnencodableError, LimitError) as error:
            if isinstance(error, UnencodableError) and not self._pickle and "results" in reply:
                described = [*map(self.described, reply["results"])]
                return self.encoder.encode(reply | {"results": described, "objects": True})
            results = [each for each in reply.get("steps", [reply]) if "infos" in each]
            if not results:
                raise
        warnings: list[str] = []

        def mend(key: Any, value: Any) -> Any:
            sendable = self.sendable(value)
            name = printable(key, 80)
            if sendable is not value and name not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(name)
                kind = value.type_name if type(value) is Unsendable else type(value).__name__
                warnings.append(f"the info `{name}` holds a {kind}, which arrives as its repr")
            return sendable

        for result in results:
            result["infos"] = replace_values(result["infos"], mend, rows)
        return self.encoder.encode(reply | {"warnings": warnings})

    def sendable(self, value: Any) -> Any:
        """Return `value`, or its repr if it has no form on the wire."""
        return value if self._has_form(value, pickle=self._pickle) else self._redact(as_text(value, repr))

    def described(self, value: Any) -> Any:
        """Return `value` with maps in place of plain objects."""
        try:
            return objects.describe(value, partial(self._has_form, pickle=False))
        except Exception:  # Reading attributes runs the objects' own code.
            return value

    def _has_form(self, value: Any, *, pickle: bool) -> bool:
        # The depth leaves room for the columns around the value; its size is for the whole reply to judge.
        limits = replace(self._limits, max_depth=self._limits.max_depth - 16, max_message_bytes=1 << 62)
        try:
            Encoder(limits, frames=True, pickle=pickle, by_name=self.encoder.by_name).encode(
                {"v": VERSION, "value": value}
            )
        except (UnencodableError, LimitError):
            return False
        return True

    def env_error(self, failures: dict[int, BaseException]) -> Fields:
        """Return the `error` of a reply for envs that raised. It describes the first."""
        error = failures[min(failures)]
        bases = [cls for cls in type(error).__mro__ if getattr(builtins, cls.__name__, None) is cls]
        trace = self._redact("".join(traceback.format_exception(error)))
        fields: Fields = {
            "code": "env_error",
            "message": printable(self._redact(as_text(error, str)), lines=True),
            "envs": sorted(failures),
            "type": type(error).__name__,
            "traceback": printable(trace if self._pickle else without_literals(trace), 20000, lines=True),
            "bases": [cls.__name__ for cls in bases],
        }
        if not _passed_through_env(error):
            fields["outside_env"] = True
        if self._pickle and self.sendable(type(error)) is type(error):
            fields["class"] = type(error)
        return fields


def _passed_through_env(error: BaseException) -> bool:
    """Tell an error of the env's own code from one that we raised, about the env or what it returned."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] not in ("zmqvec", "numpy", "cloudpickle") for module in modules)
