"""From an env's captured state to the sealed snapshot that leaves its runner, and back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import lz4.block
import msgpack

from zmqvec.envs.snapshots.state import Captured
from zmqvec.isolation.sharing import SharedGenerators
from zmqvec.protocol.messages import Refusal
from zmqvec.protocol.seals import Sealed, check_seal, part_name

_CACHED_PARTS = 8  # An engine's model is in every snapshot, and seldom changes.


class Saved(NamedTuple):
    captured: Captured
    generators: SharedGenerators | None


class _Part(NamedTuple):
    name: str
    content: bytes

    def __hash__(self) -> int:
        return hash(self.name)  # Hashing a model's bytes again would take a fifth of its snapshot's time.


def seal(saved: Saved, keys: Sequence[bytes]) -> Sealed:
    """Without keys, the seal is only a checksum."""
    captured, generators = saved
    parts = {name: _packed(_Part(name, part)) for name, part in captured.parts.items()}
    fields = {"data": captured.data, "parts": {name: packed[0] for name, packed in parts.items()}}
    blocks = dict(parts.values())
    if generators:
        blocks[name := part_name(generators.state)] = generators.state
        fields["generators"] = generators._asdict() | {"state": name}
    return Sealed.of(lz4.block.compress(msgpack.packb(fields)), blocks, keys[0] if keys else None)


def unseal(row: Sealed, keys: Sequence[bytes]) -> Saved:
    """Check the seal, and only then parse. Without keys, the client answers for what a key has sealed."""
    if keys:
        check_seal(row, keys)
    elif row.key is None and not row.sealed_by(None):
        raise Refusal("bad_snapshot", "the snapshot was altered: its checksum is wrong")
    try:
        fields = msgpack.unpackb(lz4.block.decompress(row.state))
        parts = {name: _unpacked(row.parts[block]) for name, block in fields["parts"].items()}
        own = fields.get("generators")
        generators = own and SharedGenerators(**own | {"state": row.parts[own["state"]]})
        return Saved(Captured(fields["data"], parts), generators)
    except (lz4.block.LZ4BlockError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refusal("bad_snapshot", "the snapshot's state is not one that this worker can read") from error


@functools.lru_cache(_CACHED_PARTS)
def _packed(part: _Part) -> tuple[str, bytes]:
    block = lz4.block.compress(part.content)
    return part_name(block), block


@functools.lru_cache(_CACHED_PARTS)
def _unpacked(block: bytes) -> bytes:
    return lz4.block.decompress(block)
