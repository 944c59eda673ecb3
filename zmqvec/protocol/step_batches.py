"""The list of batches in `step_batches` and its replies (section 7.15 of the protocol)."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from zmqvec.errors import ProtocolError

MAX_PLACES = 1 << 16
OVERHEAD_BYTES = 256  # The most that a message adds for each of its batches, beside their layout and data.

_ENTRY = struct.Struct("<16sI")


def write_batches(batches: Iterable[tuple[bytes, int]]) -> bytes:
    """Return the field `batches`, from each one's id and number of envs."""
    return b"".join(_ENTRY.pack(*each) for each in batches)


def read_batches(data: bytes) -> list[tuple[bytes, int]]:
    if not 0 < len(data) <= MAX_PLACES * _ENTRY.size or len(data) % _ENTRY.size:
        raise ProtocolError(f"`batches` must hold {_ENTRY.size} bytes for each of one or more batches")
    return [*_ENTRY.iter_unpack(data)]
