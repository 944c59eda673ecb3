"""One env's snapshot as it travels and is stored, and the seal that a worker checks before it parses one."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import Refusal, field, list_field

_PURPOSE = b"zmqvec snapshot 1\0"


def fingerprint(key: bytes) -> str:
    """Return a name for a snapshot key, from which the key cannot be had."""
    return hmac.digest(key, b"zmqvec snapshot key\0", "sha256")[:8].hex()


def part_name(part: bytes) -> str:
    return hashlib.sha256(part).hexdigest()


class Sealed(NamedTuple):
    """One env's state, which only a worker reads.

    Attributes:
        parts: The large pieces that it shares with other envs, such as a model, by `part_name`.
        key: The fingerprint of the key that sealed it. With None, `seal` is only a checksum.
    """

    state: bytes
    parts: dict[str, bytes]
    key: str | None
    seal: bytes

    @classmethod
    def of(cls, state: bytes, parts: dict[str, bytes], key: bytes | None) -> Sealed:
        return cls(state, parts, None if key is None else fingerprint(key), _seal(state, parts, key))

    def sealed_by(self, key: bytes | None) -> bool:
        """Tell whether it is as that key sealed it. `read_sealed` has checked its parts."""
        return hmac.compare_digest(self.seal, _seal(self.state, self.parts, key))


def _seal(state: bytes, parts: Mapping[str, bytes], key: bytes | None) -> bytes:
    mac = hmac.new(key or b"", _PURPOSE + "".join(sorted(parts)).encode() + b"\0", "sha256")
    mac.update(state)
    return mac.digest()


def check_seal(row: Sealed, keys: Sequence[bytes]) -> None:
    """Raise Refusal unless one of a shared worker's keys sealed this snapshot."""
    key = next((key for key in keys if fingerprint(key) == row.key), None)
    if key is None:
        origin = "from make_vec, and has no seal" if row.key is None else f"sealed with the key {row.key}"
        raise Refusal(
            "bad_snapshot",
            f"the snapshot is {origin}, but this worker's keys are {', '.join(map(fingerprint, keys))}. If "
            "its operator trusts it, `zmqvec reseal` adopts it; an old key can be added with --snapshot-key",
        )
    if not row.sealed_by(key):
        raise Refusal("bad_snapshot", "the snapshot was altered after it was sealed")


def write_sealed(rows: Sequence[Sealed | None]) -> dict[str, Any]:
    """Return the fields `snapshots` and `parts`, in which a part that several envs share stands once."""
    return {
        "snapshots": [row and row._asdict() | {"parts": [*row.parts]} for row in rows],
        "parts": [*{name: part for row in rows if row for name, part in row.parts.items()}.values()],
    }


def read_sealed(fields: dict[str, Any], count: int | None) -> list[Sealed | None]:
    """Read what `write_sealed` wrote. Raises ProtocolError."""
    parts = {part_name(part): part for part in list_field(fields, "parts", None, [bytes], [])}

    def read(row: dict[str, Any]) -> Sealed:
        names, key = list_field(row, "parts", None, [str]), field(row, "key", str, None)
        if not parts.keys() >= set(names):
            raise ProtocolError("a part of a snapshot is missing, or was altered")
        if key is not None and not (len(key) == 16 and set(key) <= set("0123456789abcdef")):
            raise ProtocolError("a snapshot's `key` must be 16 hexadecimal digits")
        own = {name: parts[name] for name in names}
        return Sealed(field(row, "state", bytes), own, key, field(row, "seal", bytes))

    rows = list_field(fields, "snapshots", count, [dict, type(None)])
    return [None if row is None else read(row) for row in rows]
