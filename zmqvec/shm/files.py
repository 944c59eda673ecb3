"""Nameless files, and mappings of them that keep no descriptor."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any

_MAP_FIXED = 0x10  # On Linux and macOS alike.
# Linux's own numbers. conda-forge's Pythons are built for an old C library, and have no names for them.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _MADV_REMOVE = 1, 2, 9
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK = 1033, 1, 2


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def shared_file(size: int) -> int:
    """Return the descriptor of a file that can only grow, and whose pages take memory once they are used."""
    import fcntl

    if sys.platform != "linux" or not hasattr(_libc(), "memfd_create"):
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    if (fd := _libc().memfd_create(b"zmqvec", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise _last_error()
    try:
        os.ftruncate(fd, size)
        # A peer that could shrink the file could crash us with SIGBUS.
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_SEAL)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _map(address: int | None, size: int, flags: int, fd: int, offset: int) -> int:
    mapped = _libc().mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if mapped == ctypes.c_void_p(-1).value:
        raise _last_error()
    return int(mapped)


def map_private(size: int, *, fd: int = -1, address: int | None = None, offset: int = 0) -> int:
    """Map a file, or new memory, so that only this mapping sees its writes. Return its address.

    Unlike `mmap.mmap`, this can replace the pages at `address`.
    """
    flags = mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS if fd < 0 else 0) | (_MAP_FIXED if address else 0)
    return _map(address, size, flags, fd, offset)


def map_shared(fd: int, offset: int, size: int, *, grow: bool = False) -> memoryview:
    """Return some bytes of a file, which stay mapped while any view of them lives. Raises OSError.

    Unless the file may `grow`, it raises ValueError for bytes past its end.
    """
    if os.fstat(fd).st_size < offset + size:
        if not grow:
            raise ValueError("shared memory is shorter than its owner says")
        os.ftruncate(fd, offset + size)
    address = _map(None, size, mmap.MAP_SHARED, fd, offset)
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return memoryview(memory).cast("B")


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_ubyte.from_buffer(memory))


def give_back(memory: memoryview) -> None:
    """Free the pages of a shared mapping, which then reads as zeros. Only Linux can."""
    if sys.platform == "linux":
        _libc().madvise(address_of(memory), len(memory), _MADV_REMOVE)
