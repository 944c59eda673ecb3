"""The generators that all envs of a process share: `random` and `numpy.random`."""

from __future__ import annotations

import random
from typing import Any

import msgpack
import numpy as np


def seed_globals(seed: int) -> None:
    random.seed(seed)
    # NumPy's global generator takes 32 bits at a time.
    words = [(seed >> shift) & 0xFFFFFFFF for shift in range(0, seed.bit_length(), 32)]
    np.random.seed(seed if seed < 1 << 32 else words)


class GlobalRandom:
    """Seeds, saves and loads them, and tells whether anyone else has drawn from them."""

    def __init__(self) -> None:
        self._drawn, self._left_at = False, self.save()

    @property
    def drawn(self) -> bool:
        self._drawn = self._drawn or self.save() != self._left_at
        return self._drawn

    def seed(self, seed: int) -> None:
        drawn = self.drawn
        seed_globals(seed)
        if not drawn:
            self._left_at = self.save()

    def save(self) -> bytes:
        version, words, gauss = random.getstate()
        own: Any = np.random.get_state(legacy=False)
        fields = None  # A program may have put another kind of generator there, whose state is left out.
        if own["bit_generator"] == "MT19937":
            key, position = own["state"]["key"].astype("<u4").tobytes(), own["state"]["pos"]
            fields = [key, position, own["has_gauss"], own["gauss"]]
        return msgpack.packb([[version, words, gauss], fields])

    def load(self, saved: bytes, *, drawn: bool) -> None:
        self._drawn = drawn or self.drawn
        (version, words, gauss), fields = msgpack.unpackb(saved)
        random.setstate((version, tuple(words), gauss))
        if fields:
            key, position, has_gauss, gauss = fields
            np.random.set_state(("MT19937", np.frombuffer(key, "<u4"), position, has_gauss, gauss))
        self._left_at = self.save()
