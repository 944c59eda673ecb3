"""Seeding, saving and restoring the global generators of each env that `Isolated` gives its own."""

from __future__ import annotations

import importlib
import secrets
import sys
from typing import Any

from zmqvec.isolation import generators
from zmqvec.isolation.findings import Findings
from zmqvec.isolation.generators import seeded_torch_state
from zmqvec.isolation.sharing import SharedGenerators
from zmqvec.isolation.variables import Variable, Variables

_LARGEST_CHOSEN_SEED = 1 << 48  # PyTorch's own seed has 64 random bits.


class EnvSeeds:
    """What each env's generators were seeded with. A method that takes an env must be called in its turn."""

    def __init__(self, size: int, variables: Variables, found: Findings) -> None:
        self._variables, self._found = variables, found
        # Each env's last seed and the digest that it gave. Until it draws, the seed stands for the state.
        self._seeded: list[tuple[int, int] | None] = [None] * size
        self._torch: Variable | None = None

    def follow_torch(self) -> None:
        """Give each env its own state of PyTorch's generator, once the walk has found a use of PyTorch."""
        if self._torch is None and "torch" in self._found.uses and (rng := generators.torch_generator()):
            self._torch = Variable("PyTorch's generator", self._torch_state, rng.set_state)
            states = self._variables.make_own(self._torch)
            chosen = rng.initial_seed() < _LARGEST_CHOSEN_SEED
            for env, seeded in enumerate(self._seeded):
                if seeded or not chosen:
                    states[env] = seeded_torch_state(seeded[0] if seeded else secrets.randbits(64))

    def seed(self, env: int, seed: int) -> None:
        self.seed_python_and_numpy(env, seed)
        if self._torch:
            self._torch.put(seeded_torch_state(seed))

    def _torch_state(self) -> Any:
        """Return the state on the CPU, as each turn starts and ends. That on a GPU stays the process's."""
        torch = sys.modules["torch"]
        if self._found.torch_draws and torch.cuda.is_initialized():
            self._found.add_doubt("draws from PyTorch's global generators and uses a GPU")
        return torch.default_generator.get_state()

    def seed_python_and_numpy(self, env: int, seed: int) -> None:
        generators.seed_globals(seed)
        self._seeded[env] = seed, generators.globals_digest()

    def save(self, env: int) -> Any:
        """Return the env's seed if that still stands for its generators, and else their states."""
        seed, digest = self._seeded[env] or (None, None)
        if self._torch or generators.globals_digest() != digest:
            return [generators.save_globals(), *(generators.save_torch() if self._torch else [None])]
        return seed

    def load(self, env: int, own: Any, shared: SharedGenerators | None) -> None:
        """Restore what `save` returned, or else the generators that the saved env shared with others."""
        if type(own) is int:
            self.seed(env, own)
        elif own is not None:
            generators.load_globals(own[0])
            if own[1] and importlib.import_module("torch") and self._torch:
                generators.load_torch(own[1:])
        elif shared and shared.size == 1:
            generators.load_globals(shared.state)
        elif shared:
            self.seed(env, shared.own_seed())
