"""Copies of arrays that take memory only for the pages that an env writes."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np

from zmqvec.isolation.objects import Kind, kind_of, owner_of
from zmqvec.shm.files import map_private, shared_file

_MAPPED_BYTES = 1 << 18  # Less than this is simply copied.
_OWN_FILE_BYTES = 1 << 23
_ALIGNMENT = 64


def is_view(array: np.ndarray) -> bool:
    """Tell whether an array's copy is to be a view of its owner's copy."""
    return owner_of(array) is not array and owner_of(array).flags.forc


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


class _File:
    """Some arrays in one nameless file, of which each env gets a private mapping."""

    def __init__(self, arrays: list[np.ndarray], start: int = 0) -> None:
        self.arrays, self._offsets, self._size = arrays, {}, start
        for array in arrays:
            self._offsets[id(array)] = self._size
            self._size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.fd = shared_file(self._size)
        weakref.finalize(self, os.close, self.fd).atexit = False
        with mmap.mmap(self.fd, self._size) as memory:
            for array in arrays:
                self._array_in(memory, array)[...] = array

    def copies(self, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
        address = map_private(self._size, fd=self.fd)
        pages = (ctypes.c_char * self._size).from_address(address)
        unmap = ctypes.CDLL(None).munmap
        weakref.finalize(pages, unmap, ctypes.c_void_p(address), ctypes.c_size_t(self._size)).atexit = False
        return {id(array): self._array_in(memoryview(pages), array) for array in arrays}

    def _array_in(self, memory: Any, like: np.ndarray) -> np.ndarray:
        order: Any = "F" if np.isfortran(like) else "C"
        return np.ndarray(like.shape, like.dtype, memory, self._offsets[id(like)], order=order)


_own_files: dict[int, _File] = {}  # By the `id` of its one array. They last, and a fork inherits them.


def move_to_files(objects: list[Any]) -> None:
    """Give each very large array a file, whose pages the array then uses in place of its own."""
    for array in _arrays_among(objects):
        if array.nbytes >= _OWN_FILE_BYTES and id(array) not in _own_files:
            start, page = address_of(array), mmap.PAGESIZE
            file = _own_files[id(array)] = _File([array], start % page)
            first, end = -(-start // page) * page, (start + array.nbytes) // page * page
            if array.flags.forc and isinstance(array.base, bytes | bytearray | None):
                map_private(end - first, fd=file.fd, address=first, offset=first - start // page * page)


def _arrays_among(objects: list[Any]) -> list[np.ndarray]:
    arrays = [each for each in objects if type(each) is np.ndarray and kind_of(each) is Kind.ARRAY]
    return [] if sys.platform == "win32" else [each for each in arrays if not is_view(each)]


class CopyOnWrite:
    """Makes copies of the arrays among some objects.

    Args:
        lasting: The arrays will never change again, and are there for as long as the process.
    """

    def __init__(self, objects: list[Any], *, lasting: bool = True) -> None:
        if lasting:
            move_to_files(objects)
        arrays = _arrays_among(objects)
        self._files = {id(each): _own_files[id(each)] for each in arrays if id(each) in _own_files}
        rest = [each for each in arrays if id(each) not in self._files]
        if sum(each.nbytes for each in rest) >= _MAPPED_BYTES:
            self._files |= dict.fromkeys(map(id, rest), _File(rest))

    def copies(self, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
        """Return a copy of each of these, by the original's `id`."""
        by_file: dict[_File | None, list[np.ndarray]] = {}
        for array in arrays:
            by_file.setdefault(self._files.get(id(array)), []).append(array)
        copies = {id(array): array.copy("A") for array in by_file.pop(None, ())}
        for file, own in by_file.items():
            copies |= file.copies(own)  # type: ignore[union-attr]
        return copies


def is_unwritten(array: np.ndarray) -> bool:
    """Tell whether Linux shows that no page of a copy-on-write array was written. This reads none."""
    if array.flags.owndata or array.nbytes < _MAPPED_BYTES:
        return False
    first, last = address_of(array) // mmap.PAGESIZE, (address_of(array) + array.nbytes - 1) // mmap.PAGESIZE
    ctypes.string_at(address_of(array), 1)
    try:
        with open("/proc/self/pagemap", "rb") as file:
            file.seek(8 * first)
            flags = np.frombuffer(file.read(8 * (last + 1 - first)), np.uint64) >> np.uint64(61)
    except OSError:
        return False
    # The three highest bits: the page is in memory, it is swapped out, and it is the file's. Some sandboxes
    # show only zeros, so the first page is read in as a check.
    return bool(flags.any()) and not np.any((flags & 6 != 0) & (flags & 1 == 0))
