"""A copy of a large array for each env, at the memory of one copy and the pages that envs change."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from typing import Any, Literal

import numpy as np

from zmqvec.table.buffers import map_private, shared_file


class CopyOnWrite:
    """Makes copies while it is entered. They outlive that."""

    def __init__(self) -> None:
        self._files: dict[int, tuple[np.ndarray, int]] = {}  # By id, an array and a file with its bytes.

    def __enter__(self) -> CopyOnWrite:
        return self

    def copy(self, value: Any) -> Any:
        """Return a copy of an array of numbers. Any other value is returned itself, and so is shared."""
        if type(value) is not np.ndarray or value.dtype.hasobject:
            return value
        if sys.platform == "win32":
            return value.copy("A")
        size = value.nbytes
        order: Literal["C", "F"] = "F" if np.isfortran(value) else "C"
        if id(value) not in self._files:
            _, fd = self._files[id(value)] = value, shared_file(size)
            with mmap.mmap(fd, size) as memory:
                np.ndarray(value.shape, value.dtype, memory, order=order)[...] = value
        address = map_private(size, fd=self._files[id(value)][1])
        pages = (ctypes.c_char * size).from_address(address)
        unmap = ctypes.CDLL(None).munmap
        weakref.finalize(pages, unmap, ctypes.c_void_p(address), ctypes.c_size_t(size)).atexit = False
        return np.ndarray(value.shape, value.dtype, memoryview(pages), order=order)

    def __exit__(self, *_: object) -> None:
        while self._files:
            os.close(self._files.popitem()[1][1])
