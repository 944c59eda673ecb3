"""Buffers for large observations, which are lent without a copy.

One rule decides reuse: some batches' rows of a buffer are taken for as long as the root array of their loan
lives. Every view keeps the root alive, and so does whatever may still write or send it: a step under way, a
stored reply, a frame in ZeroMQ's queue.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import socket
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zmqvec.table.spans import BatchSet

BUFFERS = 12
_FORK_COPY_SECONDS = 5.0
_MAP_FIXED = 0x10  # On Linux and macOS alike.
# Linux's own numbers. conda-forge's Pythons are built for an old C library, and have no names for them.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4


def shared_file(size: int) -> int:
    """Return the descriptor of a nameless file, whose pages take memory only once they are written."""
    import fcntl

    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform != "linux" or not hasattr(libc, "memfd_create"):
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    if (fd := libc.memfd_create(b"zmqvec", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(fd, size)
        # A peer that could shrink the file could crash us with SIGBUS.
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_private(size: int, *, fd: int = -1, address: int | None = None, offset: int = 0) -> int:
    """Map a file, or new memory, so that only this mapping sees its writes. Return its address.

    Unlike `mmap.mmap`, this keeps no descriptor, and can replace the pages at `address`.
    """
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    call.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS if fd < 0 else 0) | (_MAP_FIXED if address else 0)
    mapped = call(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if mapped == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(mapped)


class Loan(NamedTuple):
    number: int
    root: np.ndarray  # The whole buffer, as bytes.


class Buffers:
    """Lends these parts of some memory, each of whole pages. `shared` says that runners map it too."""

    def __init__(self, memory: mmap.mmap, places: Sequence[slice], *, shared: bool) -> None:
        self._memory, self._places = memory, places
        self._views = [memoryview(memory)[place] for place in places]
        self._loans: list[list[tuple[weakref.ref[np.ndarray], BatchSet]]] = [[] for _ in places]
        self._retired: list[np.ndarray] = []
        if shared:
            _shared.add(self)

    def lend(self, batches: BatchSet) -> Loan | None:
        """Return the first buffer in which the rows of these batches are free, if there is one."""
        for number, loans in enumerate(self._loans):
            for reference, rows in loans:
                if rows & batches and reference() is not None:
                    break
            else:
                root = np.frombuffer(self._views[number], np.uint8)
                loans[:] = [loan for loan in loans if loan[0]() is not None]
                loans.append((weakref.ref(root), batches))
                return Loan(number, root)
        return None

    def held(self) -> list[np.ndarray]:
        return [root for loans in self._loans for reference, _ in loans if (root := reference()) is not None]

    def close(self) -> None:
        """Lend no more. A buffer lasts as long as any view of it, and the others give their memory back."""
        if self in _shared:
            _shared.discard(self)
            _closed_roots.update({id(root): root for root in self.held()})
            for place, loans in zip(self._places, self._loans, strict=True):
                if loans and all(reference() is None for reference, _ in loans):
                    with contextlib.suppress(AttributeError, OSError):  # Only Linux can.
                        self._memory.madvise(mmap.MADV_REMOVE, place.start, place.stop - place.start)


# A forked child must keep the observations that it inherits, as it would with ordinary memory. So it swaps
# each held buffer for a private copy, and the parent waits for that before either can write again.
_shared: weakref.WeakSet[Buffers] = weakref.WeakSet()
_closed_roots: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_fork = threading.local()


def _before_fork() -> None:
    _fork.held = [(buffers, root) for buffers in list(_shared) for root in buffers.held()]
    _fork.held += [(None, root) for root in _closed_roots.values()]
    _fork.pair = None
    if _fork.held:
        with contextlib.suppress(OSError):  # No descriptors.
            _fork.pair = socket.socketpair()


def _in_parent() -> None:
    held, pair, _fork.held, _fork.pair = _fork.held, _fork.pair, [], None
    if pair:
        pair[1].close()
        with pair[0] as ours, contextlib.suppress(OSError):
            ours.settimeout(_FORK_COPY_SECONDS)
            ours.recv(1)
            return
    for buffers, root in held:  # The child may not have copied them yet, so they are never lent again.
        if buffers is not None:
            buffers._retired.append(root)


def _in_child() -> None:
    held, pair, _fork.held, _fork.pair = _fork.held, _fork.pair, [], None
    _shared.clear()
    _closed_roots.clear()
    if not held:
        return
    for address, root in {root.ctypes.data: root for _, root in held}.items():
        content = root.copy()
        map_private(root.nbytes, address=address)
        root[:] = content
    if pair:
        with pair[0], pair[1], contextlib.suppress(OSError):
            pair[1].send(b".")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
