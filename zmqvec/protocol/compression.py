"""Lossless compression of raw frames."""

from __future__ import annotations

import contextlib
import functools
import itertools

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


def decompress_blocks(frame: memoryview, sizes: list[int], full_sizes: list[int]) -> bytearray:
    """Return the data of blocks that lie end to end. A block that has its full size is plain data."""
    _keep_freed_memory(sum(full_sizes).bit_length())
    ends = [*itertools.accumulate(sizes)]
    blocks = [
        frame[end - size : end] if size == full else decompress(frame[end - size : end], full)
        for end, size, full in zip(ends, sizes, full_sizes, strict=True)
    ]
    if ends[-1] != len(frame) or [*map(len, blocks)] != full_sizes:
        raise ProtocolError("a frame's blocks do not have the sizes of their rows")
    return blocks[0] if len(blocks) == 1 and type(blocks[0]) is bytearray else bytearray().join(blocks)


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
