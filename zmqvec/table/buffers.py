"""The pool of observation buffers.

A slot has room for every env's large observations, laid out as the arrays that the caller will get. One
rule decides its reuse: a slot is taken for as long as its root array lives. Every view of the slot keeps
the root alive, and so does whatever may still write or send it, such as a link with a request in flight.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import socket
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from zmqvec.protocol.extensions import FRAME_MIN_BYTES

_FORK_COPY_SECONDS = 5.0


def shared_file(size: int) -> int:
    """Return the descriptor of a nameless file, whose pages take memory only once they are written."""
    if not hasattr(os, "memfd_create"):
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    import fcntl

    fd = os.memfd_create("zmqvec", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    # A peer that could shrink the file could crash us with SIGBUS.
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return fd


def address(array: np.ndarray) -> int:
    """Return where an array's data starts."""
    try:  # This takes a third of the time of NumPy's own ways.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It is read-only, empty or not contiguous.
        return array.ctypes.data


def pooled_leaves(row_bytes: Sequence[int], batch_size: int) -> dict[int, int]:
    """Choose the leaves that are worth a place in slots: those that travel as raw frames."""
    return {leaf: size for leaf, size in enumerate(row_bytes) if size * batch_size >= FRAME_MIN_BYTES}


class Slot(NamedTuple):
    number: int
    root: np.ndarray


class SlotPool:
    """Args:
    row_bytes: The size of one env's value, for each leaf that is kept in slots.
    rows: The number of envs.
    shared: Runners will map the pool, through `fd`.
    """

    def __init__(self, row_bytes: dict[int, int], rows: int, slots: int, *, shared: bool) -> None:
        self._row_bytes = row_bytes
        self.offsets: dict[int, int] = {}
        self.slot_bytes = 0
        for leaf, size in row_bytes.items():
            self.offsets[leaf] = self.slot_bytes
            self.slot_bytes += -(-size * rows // mmap.PAGESIZE) * mmap.PAGESIZE
        size = self.slot_bytes * slots
        self.fd = shared_file(size) if shared else -1
        memory = memoryview(
            mmap.mmap(self.fd, size, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY)
        )
        self._memories = [
            memory[start : start + self.slot_bytes] for start in range(0, size, self.slot_bytes)
        ]
        self._roots: list[weakref.ref[np.ndarray] | None] = [None] * slots
        self._retired: list[np.ndarray] = []
        self._current: Slot | None = None
        self._writers: set[Hashable] = set()
        if shared:
            _shared_pools.add(self)

    def window(self, first_row: int) -> dict[str, Any]:
        """Describe the pool to a runner whose envs start at `first_row`."""
        starts = [[leaf, start + first_row * self._row_bytes[leaf]] for leaf, start in self.offsets.items()]
        return {"slots": len(self._roots), "slot_bytes": self.slot_bytes, "leaves": starts}

    def claim(self, writers: Iterable[Hashable]) -> Slot | None:
        """Return a slot whose rows for these batches are unused, or None if all are taken."""
        writers = set(writers)
        if self._current is not None and self._writers.isdisjoint(writers):
            self._writers |= writers
            return self._current
        self._current = self.take()
        self._writers = writers
        return self._current

    def take(self) -> Slot | None:
        """Return the lowest free slot, whole."""
        self._current = None
        for number, reference in enumerate(self._roots):
            if reference is None or reference() is None:
                root = np.frombuffer(self._memories[number], np.uint8)
                self._roots[number] = weakref.ref(root)
                return Slot(number, root)
        return None

    def held(self) -> list[np.ndarray]:
        return [root for reference in self._roots if reference and (root := reference()) is not None]

    def close(self) -> None:
        """Give up the descriptor. The memory lasts as long as any view of it."""
        self._current = None
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
            _closed_roots.update({id(root): root for root in self.held()})
        _shared_pools.discard(self)


# A forked child must keep the observations that it inherits, as it would with ordinary memory. So it swaps
# each held slot for a private copy, and the parent waits for that before either can write again.
_shared_pools: weakref.WeakSet[SlotPool] = weakref.WeakSet()
_closed_roots: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_fork = threading.local()


def _before_fork() -> None:
    pools = list(_shared_pools)
    _fork.held = [(pool, root) for pool in pools for root in pool.held()]
    _fork.held += [(None, root) for root in _closed_roots.values()]
    _fork.pair = socket.socketpair() if _fork.held else None


def _in_parent() -> None:
    held, pair, _fork.held, _fork.pair = _fork.held, _fork.pair, [], None
    if pair is None:
        return
    pair[1].close()
    with pair[0] as ours:
        ours.settimeout(_FORK_COPY_SECONDS)
        try:
            ours.recv(1)
        except OSError:
            for pool, root in held:
                if pool is not None:
                    pool._retired.append(root)


def _in_child() -> None:
    held, pair, _fork.held, _fork.pair = _fork.held, _fork.pair, [], None
    _shared_pools.clear()
    _closed_roots.clear()
    if pair is None:
        return
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = [
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_long,
    ]
    fixed = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10  # MAP_FIXED, on Linux and macOS alike.
    for _, root in held:
        content = root.copy()
        remap(address(root), root.nbytes, mmap.PROT_READ | mmap.PROT_WRITE, fixed, -1, 0)
        root[:] = content
    with pair[0], pair[1], contextlib.suppress(OSError):
        pair[1].send(b".")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
