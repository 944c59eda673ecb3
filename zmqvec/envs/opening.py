"""The fields of `open`, checked. The worker reads them to admit a batch, and the runner to build it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from zmqvec.envs.autoreset import MODES
from zmqvec.envs.batch import Rules
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.encode import Encoder, NumpyMapEncoder
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import Refusal, count_field, field, is_id, list_field

MAX_BATCH_ENVS = 65536
MAX_THREADS = 256
_LEAST_MESSAGE_BYTES = 4096  # Leaves room for the error that states the limit.


@dataclass(frozen=True)
class Opening:
    kwargs: list[dict[str, Any]]  # One for each env.
    rules: Rules
    threads: int
    native: bool
    frames: bool
    vector_rewards: bool
    compression: str | None
    numpy_maps: bool
    max_message_bytes: int
    share: bool
    inherited: bool
    group: bytes | None  # Batches with the same one can be named in one `run`.
    replaces: bool  # Its envs have run before, in a batch that failed or is moving.

    @classmethod
    def read(cls, request: dict[str, Any], most_envs: int = MAX_BATCH_ENVS) -> Opening:
        size = count_field(request, "num_envs", 1, most_envs)
        if type(request.get("kwargs")) is list:
            kwargs = list_field(request, "kwargs", size, [dict])
        else:
            kwargs = [field(request, "kwargs", dict, {})]
        if not all(type(name) is str for each in kwargs for name in each):
            raise ProtocolError("the keys of `kwargs` must be strings")
        journal = field(request, "journal", bool, False)
        if request.get("group") is not None and not is_id(request["group"]):
            raise ProtocolError("`group` must be 16 bytes of msgpack binary")
        if request.get("group") is not None and request.get("encoding") is not None:
            raise ProtocolError("`group` cannot go with `encoding`")
        rules = Rules(
            autoreset=MODES[_choice(request, "autoreset", tuple(MODES)) or "next_step"],
            done_infos_only=_choice(request, "info_steps", ("all", "done")) == "done",
            digests=journal,
            first_env=count_field(request, "first_env", 0, 1 << 62, 0),
        )
        return cls(
            kwargs=kwargs * (size // len(kwargs)),
            rules=rules,
            threads=count_field(request, "threads", 1, MAX_THREADS, 1),
            native=field(request, "native", bool, False),
            vector_rewards=field(request, "vector_rewards", bool, False),
            frames=field(request, "frames", bool, False),
            compression=_choice(request, "compression", ("auto", "lz4")),
            group=request.get("group"),
            share=field(request, "share", bool, False),
            inherited=field(request, "inherited", bool, False),
            replaces=field(request, "restart", bool, False) or field(request, "move", bool, False),
            numpy_maps=_choice(request, "encoding", ("msgpack-numpy",)) is not None,
            max_message_bytes=max(
                count_field(request, "max_message_bytes", 1, 1 << 62, 1 << 62), _LEAST_MESSAGE_BYTES
            ),
        )

    def encoder(self, limits: Limits, *, pickle: bool, compress: bool, copy_frames: bool = False) -> Encoder:
        """Return the encoder for the batch's replies."""
        limits = replace(limits, max_message_bytes=min(limits.max_message_bytes, self.max_message_bytes))
        if self.numpy_maps:
            return NumpyMapEncoder(limits)
        compression = self.compression if compress else None
        return Encoder(
            limits,
            frames=self.frames,
            compression=compression,
            pickle=pickle,
            by_name=self.inherited,
            copy_frames=copy_frames,
        )


def _choice(request: dict[str, Any], name: str, choices: tuple[str, ...]) -> str | None:
    value: str | None = field(request, name, str, None)
    if value is not None and value not in choices:
        raise Refusal(
            "unsupported", f"`{name}` must be one of {', '.join(choices)}, got {printable(value, 40)}"
        )
    return value
