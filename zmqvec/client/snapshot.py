"""`zmqvec.Snapshot`, and its file. docs/snapshots.md describes the format, which is kept for good."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.protocol.seals import Sealed, read_sealed, write_sealed

_MAGIC = b"zmqvec snapshot\n"
_FORMAT = 2  # It differs from format 1 only inside the rows.
_HEAD = struct.Struct("<16sIQ32s")  # The magic, the format, and the length and SHA-256 of the body.


class Snapshot:
    """The saved state of some envs, from `envs.snapshot()` or `Snapshot.load`. It never changes.

    It has a row for each env. `snapshot[[0, 3]]` picks rows, as do a slice, a mask and one number.
    """

    __module__ = "zmqvec"  # Pickles are stored too, so they must name no module that may move.
    _rows: tuple[Sealed, ...]

    def __init__(self) -> None:
        raise TypeError("a Snapshot comes from envs.snapshot() or zmqvec.Snapshot.load(path)")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: int | slice | Sequence[int] | np.ndarray) -> Snapshot:
        picked = np.arange(len(self))[[*rows] if isinstance(rows, tuple) else rows]
        return snapshot_of([self._rows[row] for row in np.ravel(picked)])

    def __repr__(self) -> str:
        return f"<zmqvec.Snapshot of {len(self)} envs>"

    def __getstate__(self) -> bytes:
        body = msgpack.packb(write_sealed(self._rows))
        return _HEAD.pack(_MAGIC, _FORMAT, len(body), hashlib.sha256(body).digest()) + body

    def __setstate__(self, data: bytes) -> None:
        self._rows = _read(data, "the pickled snapshot")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file. However this ends, `path` holds all of this snapshot, or what it held before."""
        target = Path(path).expanduser().resolve()
        partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as file:
                with contextlib.suppress(OSError):  # A file that was private stays so.
                    partial.chmod(target.stat().st_mode)
                file.write(self.__getstate__())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            raise OSError(error.errno, f"cannot save the snapshot: {error.strerror}", str(path)) from None
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Snapshot:
        """Read a file, without parsing any env's state. Raises ValueError if it is cut short or altered."""
        return snapshot_of(_read(Path(path).expanduser().read_bytes(), str(path)))


def snapshot_of(rows: Sequence[Sealed]) -> Snapshot:
    snapshot = Snapshot.__new__(Snapshot)
    snapshot._rows = tuple(rows)
    return snapshot


def rows_of(snapshot: Snapshot) -> tuple[Sealed, ...]:
    if not isinstance(snapshot, Snapshot):
        hint = "; read a file with zmqvec.Snapshot.load" if isinstance(snapshot, str | os.PathLike) else ""
        raise TypeError(f"expected a zmqvec.Snapshot, got a {type(snapshot).__name__}{hint}")
    return snapshot._rows


def _read(data: bytes, name: str) -> tuple[Sealed, ...]:
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        as_text = data.startswith(_MAGIC[:-1] + b"\r")
        why = "was altered by a copy in text mode; copy it as binary" if as_text else "is not a snapshot file"
        raise ValueError(f"{name} {why}")
    if len(data) < _HEAD.size:
        raise ValueError(f"{name} is cut short: it has only {len(data)} bytes")
    _, version, length, checksum = _HEAD.unpack_from(data)
    if not 1 <= version <= _FORMAT:
        raise ValueError(
            f"{name} has format {version}, and this zmqvec reads up to {_FORMAT}. "
            "Upgrade zmqvec, unless the file was altered"
        )
    body = memoryview(data)[_HEAD.size :]
    if hashlib.sha256(body).digest() != checksum or len(body) != length:
        if len(body) < length:
            raise ValueError(f"{name} is cut short: it has {len(data):,} of {_HEAD.size + length:,} bytes")
        raise ValueError(f"{name} was altered: its checksum is wrong")
    try:
        fields: Any = msgpack.unpackb(body)
        rows = read_sealed(fields, None) if type(fields) is dict else [None]
    except (ProtocolError, ValueError, TypeError) as error:
        raise ValueError(f"{name} was altered: {str(error) or 'it is not msgpack'}") from None
    if None in rows:
        raise ValueError(f"{name} was altered: it lacks an env's state")
    return tuple(row for row in rows if row)
