"""Pickling factories so that all functions of one module still have one set of globals.

cloudpickle sends a lambda, a local function and all of `__main__` with a copy of the globals that it names,
and each pickle makes a new dict of those. A factory that sets a global would then set one that its env never
reads.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from zmqvec.isolation.fingerprints import fingerprint
from zmqvec.isolation.objects import MISSING
from zmqvec.protocol import pickles

Pickled = tuple[list[str], bytes]  # The modules that a pickle names, and the pickle.

_scopes: dict[int, dict[str, Any]] = {}  # In a runner: the globals that no module has, by the caller's `id`.
_arrived: list[tuple[dict[str, Any], dict[str, Any]]] = []  # A module's globals, and the caller's values.


def dump(value: Any) -> Pickled:
    (pickler := _Pickler(file := io.BytesIO())).dump(value)
    return sorted(pickler.modules & sys.modules.keys() - {"__main__"}), file.getvalue()


def load(pickled: Pickled) -> Any:
    for name in pickled[0]:
        importlib.import_module(name)
    value = pickle.loads(pickled[1])
    while _arrived:
        scope, values = _arrived.pop()
        # An equal copy must not replace a module's own object, which its other code may hold too.
        scope |= {
            key: new
            for key, new in values.items()
            if fingerprint(new) != fingerprint(scope.get(key, MISSING))
        }
    return value


class _Pickler(pickles.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if type(value) is ModuleType:
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and reduced is NotImplemented:
            self.modules.add(value.__module__)
        elif type(value) is FunctionType:
            make, (code, scope, *rest), *state, fill = reduced
            module = sys.modules.get(name := str(scope.get("__name__")))
            is_modules = name != "__main__" and getattr(module, "__dict__", None) is value.__globals__
            find = functools.partial(_scope_for, id(value.__globals__), name if is_modules else "")
            return _make_function, (make, code, find, scope, *rest), *state, functools.partial(_fill, fill)
        return reduced


def _scope_for(key: int, module: str, new: dict[str, Any]) -> dict[str, Any]:
    """A module that nothing else needs is not imported for this, since it may be the whole trainer."""
    return vars(sys.modules[module]) if module in sys.modules else _scopes.setdefault(key, new)


def _make_function(make: Callable[..., Any], code: Any, find: Any, scope: dict[str, Any], *rest: Any) -> Any:
    return make(code, find(scope), *rest)


def _fill(fill: Callable[..., None], function: FunctionType, state: tuple[Any, dict[str, Any]]) -> None:
    if not any(function.__globals__ is each for each in _scopes.values()):
        _arrived.append((function.__globals__, state[1]["__globals__"]))
        state = state[0], state[1] | {"__globals__": {}}
    fill(function, state)
