"""Lossless compression of raw frames."""

from __future__ import annotations

import contextlib
import functools

import lz4.block
import numpy as np

from zmqvec.errors import ProtocolError

RAW, LZ4 = 0, 1

# LZ4 outruns a loopback connection only on data that shrinks this much, so "auto" leaves the rest alone.
_AUTO_RATIO = 10
_SAMPLE_BYTES = 32 * 1024
_AUTO_PAUSE = 64  # Frames of one size to pass over after one of them did not shrink.
_LARGEST_BLOCK = 0x7E000000  # That LZ4 takes.
_LARGEST_KEPT_BYTES = 31 << 20  # glibc takes no notice of blocks over 32 MiB.


class Compressor:
    """Decides, frame by frame, whether to compress."""

    def __init__(self, mode: str) -> None:
        self._auto = mode == "auto"
        self._paused: dict[int, int] = {}

    def compress(self, data: np.ndarray) -> bytes | None:
        """Return the LZ4 block for the bytes `data`, or None if they should travel as they are."""
        size = len(data)
        if size > _LARGEST_BLOCK:
            return None
        if not self._auto:
            block = lz4.block.compress(data, store_size=False)
            return block if len(block) < size else None
        if self._paused.get(size):
            self._paused[size] -= 1
            return None
        sample = data[size // 2 :][:_SAMPLE_BYTES]
        if len(lz4.block.compress(sample, store_size=False)) * _AUTO_RATIO <= 2 * len(sample):
            block = lz4.block.compress(data, store_size=False)
            if len(block) * _AUTO_RATIO <= size:
                return block
        if len(self._paused) > 256:
            self._paused.clear()
        self._paused[size] = _AUTO_PAUSE
        return None


def codec_of(frame_bytes: int, array_bytes: int) -> int:
    """Tell how one of our own frames was made: a Compressor returns only blocks that shrank."""
    return LZ4 if frame_bytes < array_bytes else RAW


def decompress(block: memoryview, size: int) -> bytearray:
    """Return at most `size` bytes."""
    _keep_freed_memory(size.bit_length())
    try:
        return lz4.block.decompress(block, uncompressed_size=size, return_bytearray=True)
    except (lz4.block.LZ4BlockError, OverflowError) as error:
        raise ProtocolError(f"a frame is not an LZ4 block of {size} bytes") from error


@functools.cache
def _keep_freed_memory(bits: int) -> None:
    """Spare each frame of that many bits of size the cost of faulting its pages in anew.

    The lz4 package holds two copies of a frame at once. glibc gives free memory back to the system when there
    is twice as much of it as in the largest block yet freed, which those two are. So we free a larger one.
    """
    with contextlib.suppress(MemoryError):
        np.empty(min(4 << bits, _LARGEST_KEPT_BYTES), np.uint8)
