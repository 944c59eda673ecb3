"""The generators that a process has one of: `random`, `numpy.random` and PyTorch's."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import linecache
import random
import secrets
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np
import xxhash

PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
NUMPY: Any = np.random.mtrand._rand

_WORDS = 624  # In the state of a Mersenne Twister.
_MASK = 0xFFFFFFFF
source_files: set[str] = set()  # Of the envs' code, where a seed of 128 bits may stand.


def seed_globals(seed: int) -> None:
    random.seed(seed)
    # NumPy takes 32 bits at a time. Without the last word, both generators would give the same numbers.
    words = [(seed >> shift) & _MASK for shift in range(0, seed.bit_length(), 32)]
    np.random.seed(seed if seed <= _MASK else [*words, 0])


def save_globals() -> bytes:
    version, words, gauss = random.getstate()
    own: Any = np.random.get_state(legacy=False)
    fields = None  # A program may have put another kind of generator there, whose state is left out.
    if own["bit_generator"] == "MT19937":
        key, position = own["state"]["key"].astype("<u4").tobytes(), own["state"]["pos"]
        fields = [key, position, own["has_gauss"], own["gauss"]]
    return msgpack.packb([[version, words, gauss], fields])


def load_globals(saved: bytes) -> None:
    (version, words, gauss), fields = msgpack.unpackb(saved)
    random.setstate((version, tuple(words), gauss))
    if fields:
        key, position, has_gauss, gauss = fields
        np.random.set_state(("MT19937", np.frombuffer(key, "<u4"), position, has_gauss, gauss))


def globals_digest() -> int:
    """Return a number that changes when someone draws from either generator."""
    memory = b"".join(global_memory()) or save_globals()
    return xxhash.xxh3_64_intdigest(memory + ascii(PYTHON.gauss_next).encode())


def global_memory() -> tuple[memoryview, ...]:
    """Return the memory of both states, all but `PYTHON.gauss_next`; or nothing if it cannot be found.

    Copying that memory is several hundred times as fast as `getstate` and `setstate`.
    """
    return _find_memory(NUMPY._bit_generator)


@functools.lru_cache(1)
def _find_memory(bits: Any) -> tuple[memoryview, ...]:
    """Look for values that were written through the public calls, so that no offset is assumed."""

    def find(address: int, size: int, content: bytes) -> memoryview:
        start = address + ctypes.string_at(address, size).index(content)
        return memoryview((ctypes.c_char * len(content)).from_address(start)).cast("B")

    if type(bits) is not np.random.MT19937:
        return ()
    before, words = save_globals(), np.arange(1, _WORDS + 1, dtype=np.uint32)
    random.setstate((random.Random.VERSION, (*words.tolist(), 7), None))
    np.random.set_state(("MT19937", words, 7, 1, 0.125))
    position = struct.pack("i", 7)
    try:
        return (
            find(id(PYTHON), type(PYTHON).__basicsize__, position + words.tobytes()),
            find(bits.ctypes.state_address, words.nbytes + len(position), words.tobytes() + position),
            find(id(NUMPY), type(NUMPY).__basicsize__, struct.pack("id", 1, 0.125)),  # A spare gaussian.
        )
    except ValueError:
        return ()
    finally:
        load_globals(before)


class SeedsGiven:
    """Notices that an import has seeded a global generator. Every env must then start from that state."""

    def __init__(self) -> None:
        self._states: dict[str, Any] = {}

    @property
    def any(self) -> bool:
        return bool(self._states)

    @staticmethod
    def unseeded() -> set[str]:
        """Return which generators no one has given a seed.

        NumPy's drops its seed sequence at any call of `seed`, and Python's the spare gaussian of `start_env`.
        """
        bits = NUMPY._bit_generator
        numpy = type(bits) is not np.random.MT19937 or getattr(bits, "_seed_seq", None) is not None
        numpy = numpy or _has_random_key(bits.state["state"]["key"].tolist())
        python = PYTHON.gauss_next is not None or _has_random_key(random.getstate()[1])
        return {name for name, unseeded in (("numpy", numpy), ("random", python)) if unseeded}

    def keep(self, unseeded: set[str]) -> None:
        """Keep the state of those that were `unseeded` and no longer are."""
        for name in unseeded - self.unseeded():
            self._states[name] = random.getstate() if name == "random" else np.random.get_state(legacy=False)

    def start_env(self) -> None:
        """Give the generators the state in which a new process would have them."""
        random.seed(secrets.randbits(128))
        random.gauss(0, 1)
        np.random.seed(0)  # Drops a spare gaussian.
        reseed_from_system(NUMPY._bit_generator)
        for name, state in self._states.items():
            (random.setstate if name == "random" else np.random.set_state)(state)


def torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def watch_draws() -> Callable[[], bool]:
    """Return a function that tells whether a global generator has been drawn from or seeded since."""
    torch = torch_generator()

    def mark() -> tuple[int, bytes | None]:
        return globals_digest(), torch and torch.get_state().numpy().tobytes()

    before = mark()
    return lambda: mark() != before


def seeded_torch_state(seed: int) -> Any:
    """Return the state for PyTorch's generator on the CPU, and seed those of the GPUs, once they start."""
    torch, seed = sys.modules["torch"], seed & (1 << 64) - 1
    torch.cuda.manual_seed_all(seed)
    return torch.Generator().manual_seed(seed).get_state()


def save_torch() -> list[bytes]:
    """Return the states of PyTorch's generators: the CPU's, and the GPUs' if those have started."""
    torch = sys.modules["torch"]
    own = torch.default_generator, *torch.cuda.default_generators
    return [each.get_state().numpy().tobytes() for each in own]


def load_torch(states: Sequence[bytes]) -> None:
    torch = sys.modules["torch"]
    cpu, *gpus = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in states)
    torch.cuda.manual_seed_all(torch.default_generator.set_state(cpu).initial_seed())
    if gpus and torch.cuda.is_available():
        torch.cuda.init()  # Or the seed, which waits for this, would come after the states.
    for generator, state in zip(torch.cuda.default_generators, gpus, strict=False):
        generator.set_state(state)


def is_unseeded(value: Any) -> bool:
    """Tell whether this is a generator that took its seed from the system. Copies of it must not agree."""
    if type(value) is random.Random:
        return _has_random_key(value.getstate()[1])
    if isinstance(value, np.random.Generator | np.random.RandomState):
        value = value.bit_generator if isinstance(value, np.random.Generator) else value._bit_generator
    sequence = getattr(value, "_seed_seq", None) if isinstance(value, np.random.BitGenerator) else None
    entropy = getattr(sequence, "entropy", None)
    if type(entropy) is not int or not 96 < entropy.bit_length() <= 128:
        return False
    # NumPy advises seeds that look just like the system's. One that was chosen stands in the source.
    with contextlib.suppress(IndexError):
        source_files.add(sys.argv[0])
    source = (
        "".join(line for file in source_files for line in linecache.getlines(file)).replace("_", "").lower()
    )
    return str(entropy) not in source and f"{entropy:x}" not in source


def _has_random_key(words: Sequence[int]) -> bool:
    """Tell whether a Mersenne Twister that has not been drawn from was seeded with a key as long as itself.

    `random.Random()` takes 624 words from the system, while a seed is a few words that are used over and
    over. This undoes the two mixing passes of the reference `init_by_array`, to get back the words that went
    in.
    """
    if words[0] != 1 << 31:
        return False
    fixed, first = [19650218], [0, 0, 0]
    for i in range(1, _WORDS):
        fixed.append((1812433253 * (fixed[-1] ^ fixed[-1] >> 30) + i) & _MASK)
    first += [
        ((words[i] + i) ^ (words[i - 1] ^ words[i - 1] >> 30) * 1566083941) & _MASK for i in range(3, _WORDS)
    ]
    mixed = [
        (first[i] - (fixed[i] ^ (first[i - 1] ^ first[i - 1] >> 30) * 1664525)) & _MASK
        for i in range(4, _WORDS)
    ]
    return len({*mixed}) > 0.9 * len(mixed)


def reseed_from_system(value: Any) -> None:
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        bits.__init__()  # Also renews the sequence that `spawn` draws on.
    else:
        value.seed()
