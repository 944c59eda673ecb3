"""From what a batch did to the frames of a reply, in the form that its client asked for at `open`."""

from __future__ import annotations

import builtins
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from zmqvec.envs.batch import EnvFailures
from zmqvec.envs.copies import Unsendable, as_text
from zmqvec.envs.redaction import without_literals
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol import objects
from zmqvec.protocol.encode import Encoder, UnencodableError
from zmqvec.protocol.infos import replace_in_info, replace_values
from zmqvec.protocol.limits import LimitError, Limits, too_large
from zmqvec.protocol.messages import VERSION, Refusal, pack
from zmqvec.protocol.reply import Tail

_MAX_WARNINGS = 100
_AROUND_TAIL = 3  # The bytes of a map and a list that hold only the tail.
_ENVELOPE_BYTES = 256

Fields = dict[str, Any]


class Replies:
    """Encodes one batch's replies. An info that cannot be sent goes as its repr, with one warning.

    Args:
        redact: Takes the operator's values out of an error's text or a repr.
        in_caller: The envs live in the client's own process.

    Attributes:
        last_failure: What an env raised last.
    """

    def __init__(
        self, limits: Limits, *, pickle: bool, redact: Callable[[str], str], in_caller: bool
    ) -> None:
        self.encoder = self._tails = Encoder(limits)
        self.last_failure: BaseException | None = None
        self._in_caller = in_caller
        self._limits, self._pickle, self._redact = limits, pickle, redact
        self._warned: set[str] = set()

    def use(self, encoder: Encoder) -> None:
        self.encoder = self._tails = encoder
        if not encoder.compresses:
            self._tails = Encoder(encoder.limits, pickle=self._pickle, by_name=encoder.by_name)

    def encode(self, head: Fields, reply: Fields, rows: int) -> tuple[list[Any], bool]:
        """Return a reply in protocol 1, and whether it is `reply` and not the error that it cannot be sent.

        Args:
            rows: How many envs its infos are for.
        """
        try:
            return self._encode(head | reply, rows), True
        except (LimitError, UnencodableError) as error:
            called = {"called": True} if reply.get("called") else {}  # The method has run even so.
            return pack(head | _unsent(error) | called), False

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
        mend = partial(self._mended, warnings := list[str]())
        for result in results:
            if type(infos := result["infos"]) is list:  # A rollout's, by step.
                result["infos"] = [replace_values(each, mend, rows) for each in infos]
            else:
                result["infos"] = replace_values(infos, mend, rows)
        return self.encoder.encode(reply | {"warnings": warnings})

    def encode_tail(self, tail: Tail, *, has_rows: bool, beside: int = 0) -> tuple[list[Any], Tail]:
        """Return a part's tail and raw frames, and `tail` or else the one that says why it cannot be sent.

        Args:
            has_rows: It answers a step, a reset or a load. Large arrays then go into raw frames only to be
                compressed, since a part with frames is not joined with others.
            beside: The bytes of the part's records and of its rows of the block.
        """
        encoder = self._tails if has_rows else self.encoder
        try:
            try:
                header, *raw = encoder.encode({"": [[*tail]]})
            except (UnencodableError, LimitError) as error:
                self._mend(tail, error, is_answer=not has_rows)
                header, *raw = encoder.encode({"": [[*tail]]})
            size = sum(map(len, raw), len(header) + beside + _ENVELOPE_BYTES)
            if size > encoder.limits.max_message_bytes:
                raise too_large(size, encoder.limits.max_message_bytes)
        except (LimitError, UnencodableError) as error:
            tail = Tail.empty(called=tail.called, fields=_unsent(error))
            header, *raw = Encoder(self._limits).encode({"": [[*tail]]})
        return [header[_AROUND_TAIL:], *raw], tail

    def _mend(self, tail: Tail, error: Exception, *, is_answer: bool) -> None:
        if is_answer and isinstance(error, UnencodableError) and not self._pickle and tail.values:
            tail.values[:], tail.fields["objects"] = [*map(self.described, tail.values)], True
            return
        if not (tail.infos or tail.info_columns):
            raise error
        mend = partial(self._mended, warnings := list[str]())
        tail.infos[:] = [replace_in_info(info, mend) for info in tail.infos]
        for each in tail.info_columns:
            each[2] = replace_values(each[2], mend, each[1])
        if warnings:
            tail.fields["warnings"] = [*tail.fields.get("warnings", ()), *warnings]

    def _mended(self, warnings: list[str], key: Any, value: Any) -> Any:
        sendable, name = self.sendable(value), printable(key, 80)
        if sendable is not value and name not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(name)
            kind = value.type_name if type(value) is Unsendable else type(value).__name__
            warnings.append(f"the info `{name}` holds a {kind}, which arrives as its repr")
        return sendable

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

    def error(self, error: Refusal | ProtocolError | EnvFailures) -> Fields:
        """Return the fields of the reply to a request that raised."""
        if isinstance(error, EnvFailures):
            return {"error": self.env_error(error.failures), **error.details}
        fields = error.error if isinstance(error, Refusal) else {"code": "bad_request", "message": str(error)}
        if fields["code"] != "not_allowed":  # That must name its flag in full.
            fields["message"] = self._redact(fields["message"])
        return {"error": fields}

    def env_error(self, failures: dict[int, BaseException]) -> Fields:
        """Return the `error` of a reply for envs that raised. It describes the first."""
        error = self.last_failure = failures[min(failures)]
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
        if fields["type"] == "BdbQuit" and not self._in_caller:
            fields["message"] = "a debugger has no terminal here. Use make_vec(..., processes=0) to reach one"
        if not _passed_through_env(error):
            fields["outside_env"] = True
        if self._pickle and self.sendable(type(error)) is type(error):
            fields["class"] = type(error)
        return fields


def _unsent(error: Exception) -> Fields:
    code = "too_large" if isinstance(error, LimitError) else "unsupported"
    return {"error": {"code": code, "message": f"the reply cannot be sent: {error}"}}


def _passed_through_env(error: BaseException) -> bool:
    """Tell an error of the env's own code from one that we raised, about the env or what it returned."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] not in ("zmqvec", "numpy", "cloudpickle") for module in modules)
