"""Memory for requests and for blocks of large observations, which are lent without a copy.

One rule decides reuse: a region is taken for as long as the array of its loan lives. Every view keeps that
array alive, and so does whatever may still write or send it: a request under way, a stored reply, a frame in
ZeroMQ's queue.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from zmqvec.shm.files import address_of, give_back, map_private, map_shared, shared_file

MOST_LOANS = 12  # Of the largest size so far. A caller that keeps more gets copies.
_LEAST_BITS = 16  # A multiple of every system's page size.
_SIZE_BITS = 0x3F
_MOST_MAPPED = 128
_BYTE = np.dtype(np.uint8)
_FORK_COPY_SECONDS = 5.0


@dataclass(slots=True, eq=False)
class Region:
    place: int  # Its offset in the file, plus the base-2 logarithm of its size.
    memory: memoryview
    free: list[Region]  # To free it, append it to this.
    idle: bool = False  # It has been free since the last `trim`.


class Arena:
    """Hands out regions whose sizes are powers of two. Raises OSError or MemoryError if it cannot.

    Args:
        shared: They lie in a file that runners map too. Otherwise they only save faulting in new pages.
    """

    def __init__(self, *, shared: bool) -> None:
        self.fd = shared_file(0) if shared else -1
        self._top = self._largest = 0
        self._free: dict[int, list[Region]] = defaultdict(list)
        self._loans: dict[Region, weakref.ref[np.ndarray]] = {}

    def take(self, size: int) -> Region:
        bits = (size - 1).bit_length() if size > 1 << _LEAST_BITS else _LEAST_BITS
        if free := self._free[bits]:
            region = free.pop()
            region.idle = False
            return region
        if self.fd < 0:
            return Region(0, np.empty(1 << bits, np.uint8).data, free)
        region = Region(self._top | bits, map_shared(self.fd, self._top, 1 << bits, grow=True), free)
        self._top += 1 << bits
        return region

    def lend(self, size: int) -> tuple[Region, np.ndarray]:
        """Return a region, and an array of its first bytes whose end frees it."""
        region, loans, shared = self.take(size), self._loans, self.fd >= 0
        self._largest = max(self._largest, len(region.memory))

        def on_end(_: object) -> None:
            loans.pop(region, None)
            _shared_loans.pop(region, None)
            region.free.append(region)

        array = np.frombuffer(region.memory, _BYTE, size)
        loans[region] = reference = weakref.ref(array, on_end)
        if shared:
            _shared_loans[region] = reference
        return region, array

    @property
    def overdrawn(self) -> bool:
        """So much is on loan that results should be copied out."""
        if len(self._loans) <= MOST_LOANS:
            return False
        return sum(len(each.memory) for each in [*self._loans]) > MOST_LOANS * self._largest

    def retire(self, region: Region) -> None:
        """Never hand out a region again, since a runner that was given up may still use it."""
        region.free = _Retired()

    def trim(self) -> None:
        """Give back the memory of the regions that have not been used since the last call."""
        for free in self._free.values():
            for region in free[:]:
                if region.idle:
                    free.remove(region)
                    if self.fd >= 0:
                        give_back(region.memory)
                region.idle = True

    def close(self) -> None:
        """Hand out no more. A region lasts as long as any view of it; the others free their memory."""
        self.trim()
        self.trim()
        if self.fd >= 0:
            for region in [*self._loans]:
                self.retire(region)
            os.close(self.fd)


class _Retired(list[Region]):
    def append(self, region: Region) -> None:
        give_back(region.memory)


class ArenaView:
    """A runner's side of an arena. It maps regions as they are named."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.mapped: dict[int, memoryview] = {}

    def map(self, place: int) -> memoryview:
        """Return a region. Raises ValueError or OSError."""
        if (memory := self.mapped.get(place)) is None:
            if len(self.mapped) >= _MOST_MAPPED:
                self.mapped.clear()
            if place < 0 or not _LEAST_BITS <= place % (1 << _LEAST_BITS) <= _SIZE_BITS:
                raise ValueError("there is no such region")
            memory = self.mapped[place] = map_shared(self.fd, place & ~_SIZE_BITS, 1 << (place & _SIZE_BITS))
        return memory


# A forked child must keep the observations that it inherits, as it would with ordinary memory. So it swaps
# each loan for a private copy, and the parent waits for that before either can write again.

_shared_loans: dict[Region, weakref.ref[np.ndarray]] = {}
_fork = threading.local()


def _before_fork() -> None:
    loans = [(region, reference()) for region, reference in _shared_loans.copy().items()]
    _fork.held, _fork.pair = [loan for loan in loans if loan[1] is not None], None
    if _fork.held:
        with contextlib.suppress(OSError):  # No descriptors.
            _fork.pair = socket.socketpair()


def _after_fork() -> tuple[list[Any], Any]:
    held, pair, _fork.held, _fork.pair = _fork.held, _fork.pair, [], None
    return held, pair


def _in_parent() -> None:
    held, pair = _after_fork()
    if pair:
        pair[1].close()
        with pair[0] as ours, contextlib.suppress(OSError):
            ours.settimeout(_FORK_COPY_SECONDS)
            ours.recv(1)
            return
    for region, _ in held:  # The child may not have copied them yet, so they are left as they are for good.
        region.free = []


def _in_child() -> None:
    held, pair = _after_fork()
    _shared_loans.clear()
    for region, array in held:
        content, region.free = array.copy(), []
        map_private(len(region.memory), address=address_of(region.memory))
        array[:] = content
    if pair:
        with pair[0], pair[1], contextlib.suppress(OSError):
            pair[1].send(b".")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
