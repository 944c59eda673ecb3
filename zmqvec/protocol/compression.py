"""Lossless compression of raw frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cramjam
import lz4.block
import numpy as np

from zmqvec.errors import ProtocolError

RAW, LZ4 = 0, 1

# LZ4 outruns a loopback connection only on data that shrinks this much, so "auto" leaves the rest alone.
_AUTO_RATIO = 10
_SAMPLE_BYTES = 32 * 1024
_AUTO_PAUSE = 64  # Frames of one size to pass over after one of them did not shrink.
_LARGEST_BLOCK = 0x7E000000  # That LZ4 takes.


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


def decompress(frame: Any, sizes: Sequence[int], full_sizes: Sequence[int]) -> np.ndarray:
    """Return the bytes of LZ4 blocks that lie end to end in `frame`. Raises ProtocolError.

    Args:
        sizes: Of each block.
        full_sizes: Of each block's data.
    """
    data, blocks, start = np.empty(sum(full_sizes), np.uint8), memoryview(frame), 0
    if sum(sizes) != len(blocks):
        raise ProtocolError(f"a frame of {len(blocks)} bytes does not hold blocks of {sum(sizes)}")
    for size, full in zip(sizes, full_sizes, strict=True):
        block, blocks, place = blocks[:size], blocks[size:], data.data[start : (start := start + full)]
        try:  # The lz4 package can only decompress into memory of its own, which costs two more copies.
            written = cramjam.lz4.decompress_block_into(block, place, output_len=full) if size else 0
        except (cramjam.DecompressionError, OverflowError):
            written = -1
        if written != full:
            raise ProtocolError(f"a frame is not an LZ4 block of {full} bytes")
    return data
