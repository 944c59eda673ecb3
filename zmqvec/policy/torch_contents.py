"""What a PyTorch module holds: the weights that an update refills, and what an export keeps as constants."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np
import torch
import xxhash

Path = tuple[Any, ...]  # A submodule's name, and then the attributes and keys that lead to a value.

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}
_SCALARS, _MOST_DEPTH = frozenset({bool, int, float, str, type(None)}), 7


class Contents:
    """A module as it is now.

    Attributes:
        weights: Its parameters and buffers, by an export's names.
        settings: Its classes and plain attributes, and which weights are one tensor. Each is something that
            compares equal for as long as its numbers stay the same.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.weights: dict[str, torch.Tensor] = {}
        self.settings: dict[Path, Any] = {}
        self._seen: dict[int, Any] = {}  # By `id`, the first name of each weight, submodule and container.
        modules = [*module.named_modules(prefix="module", remove_duplicate=False)]
        for prefix, each in modules:
            self._seen.setdefault(id(each), prefix)
            for name, tensor in (*each._parameters.items(), *each._buffers.items()):
                if tensor is not None:
                    self.weights[name := f"{prefix}.{name}"] = tensor
                    self.settings[name,] = self._seen.setdefault(id(tensor), name)
        for prefix, each in modules:
            own, self.settings[prefix,] = vars(each), type(each)
            for name in sorted(own.keys() - _OF_EVERY_MODULE):
                self._add((prefix, name), own[name])
            self._add_class((prefix,), type(each))

    def _add(self, path: Path, value: Any) -> None:
        if type(value) in _SCALARS:
            self.settings[path] = repr(value)
        elif id(value) in self._seen:
            self.settings[path] = self._seen[id(value)]
        elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
            self.settings[path] = digest(value)
        elif inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
            self.settings[path] = getattr(value, "__qualname__", value)
        elif len(path) <= _MOST_DEPTH and not isinstance(value, torch.optim.Optimizer):
            self.settings[path] = type(value)
            if not isinstance(value, tuple):  # Equal tuples may or may not be one object.
                self._seen[id(value)] = path
            for key, item in _parts(value):
                self._add((*path, key), item)
            self._add_class(path, type(value))

    def _add_class(self, path: Path, cls: type) -> None:
        for base in _own_classes(cls):
            for name, value in vars(base).items():
                if type(value) in _SCALARS and not name.startswith("__"):
                    self.settings[(*path, base, name)] = repr(value)


@functools.lru_cache(maxsize=256)
def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in ("builtins", "torch")]


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, list | tuple):
        return [*enumerate(value)]
    if isinstance(value, functools.partial):
        return [*enumerate((value.func, value.args, value.keywords))]
    slots = [
        (name, getattr(value, name, None))
        for base in _own_classes(type(value))  # type: ignore[arg-type]
        for name, member in vars(base).items()
        if inspect.ismemberdescriptor(member)
    ]
    return [*getattr(value, "__dict__", {}).items(), *slots]


def digest(array: Any) -> int:
    """Return a hash of the bytes of a tensor or a NumPy value."""
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy()
    return xxhash.xxh3_64_intdigest(array.tobytes())


def differences(one: dict[Path, Any], other: dict[Path, Any]) -> set[Path]:
    """Return the settings that two versions of a module do not share."""
    return (
        set()
        if one == other
        else {path for path in (*one, *other) if one.get(path, ...) != other.get(path, ...)}
    )
