"""Names for classes and functions, and the search for them by those names.

What cloudpickle sent from a script's `__main__`, and what was defined inside a
function, belongs to no module, and is found from the env's own classes instead.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import xxhash

from zmqvec.envs.snapshots.errors import Unfit
from zmqvec.isolation.objects import MISSING

_NOT_LOADED = "which this process cannot find. Install its package, and use the code that was saved"


def module_of(value: Any) -> str:
    return str(getattr(value, "__module__", None) or "")  # SWIG's types have none.


def name_of(value: Any) -> str:
    """Return `module:qualified.name`. A class of zmqvec has a `_snapshot_alias`, so that it can move."""
    if isinstance(value, type) and (alias := vars(value).get("_snapshot_alias")):
        return alias
    module = module_of(value)
    qualified = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    return f"{'__main__' if module == '__mp_main__' else module}:{qualified}"


def loaded(name: str) -> Any:
    """Return what a loaded module has under this name, or MISSING."""
    module, _, qualified = name.partition(":")
    value = sys.modules.get(module, MISSING)
    for part in qualified.split(".") if qualified else ():
        if not isinstance(value, ModuleType | type):
            return MISSING
        value = vars(value).get(part, MISSING)
        if isinstance(value, staticmethod):
            value = value.__func__
    return value


def imported(name: str) -> Any:
    """Return the same, but import the module if need be."""
    module = name.partition(":")[0]
    if module and module not in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    return loaded(name)


def find_named(name: str) -> Any:
    if (value := imported(name)) is MISSING:
        raise Unfit(f"is {name}, {_NOT_LOADED}")
    return value


@lru_cache(4096)
def fingerprint(code: CodeType) -> str:
    """Tell apart functions of one name, such as two lambdas in a method. It changes with Python's version."""
    constants = [each for each in code.co_consts if type(each) in (int, float, str, bytes, bool)]
    return xxhash.xxh32_hexdigest(code.co_code + ascii((code.co_names, constants)).encode())


class Code(NamedTuple):
    classes: set[str]
    functions: set[CodeType]
    scopes: set[int]  # The `id` of each function's globals.


def is_code(value: Any) -> bool:
    return type(value) is FunctionType or issubclass(type(value), type)


def code_near(starts: list[Any]) -> Code:
    """Return these classes and functions, and those that can be found from them."""
    found = _reach(starts)
    functions = [each for each in found if type(each) is FunctionType]
    codes = [each.__code__ for each in functions]
    for code in codes:
        codes += _code_inside([code])
    classes = {name_of(each) for each in found if isinstance(each, type)}
    return Code(classes, {*codes}, {id(each.__globals__) for each in functions})


class Finder:
    """Finds the classes and functions that a state names, preferring those that one env's code uses."""

    def __init__(self, layers: list[Any], carried_class: Callable[[str], type | None]) -> None:
        self._layers, self._carried_class = layers, carried_class
        self._classes = {name_of(type(layer)): type(layer) for layer in layers}
        self._near: list[Any] | None = None
        self._code: dict[tuple[str, str], tuple[CodeType, dict[str, Any]]] = {}

    def find_class(self, name: str) -> type:
        if name not in self._classes:
            found = MISSING if name.startswith("__main__:") else imported(name)
            if not isinstance(found, type):
                found = _class_among(self.near(), name) or loaded(name)
            if not isinstance(found, type):
                found = _class_among(reversed(_all_classes()), name) or self._carried_class(name)
            if found is None:
                raise Unfit(f"is of the class {name}, {_NOT_LOADED}")
            self._classes[name] = found
        return self._classes[name]

    def find_code(
        self, name: str, mark: str, variables: tuple[str, ...], twin: Any, carried: Callable[[], Any]
    ) -> tuple[CodeType, dict[str, Any]]:
        """Return a function's code and globals. `twin` is what the env has in that function's place."""
        alike = type(twin) is FunctionType and name_of(twin) == name
        alike = alike and twin.__code__.co_freevars == variables
        if alike and fingerprint(twin.__code__) == mark:
            return twin.__code__, twin.__globals__
        if (name, mark) in self._code:
            return self._code[name, mark]
        candidates: dict[CodeType, dict[str, Any]] = {}
        for search in (self.near, partial(_in_module, name), gc.get_objects):
            for code, scope in _code_among(search(), name):
                if code.co_freevars == variables:
                    if fingerprint(code) == mark:
                        self._code[name, mark] = code, scope
                        return code, scope
                    candidates[code] = scope
        if function := carried():
            return function.__code__, function.__globals__
        # The function has been edited, or this is another version of Python.
        if alike:
            return twin.__code__, twin.__globals__
        if len(candidates) == 1:
            self._code[name, mark] = candidates.popitem()
            return self._code[name, mark]
        raise Unfit(f"is the function {name}, {_NOT_LOADED}")

    def near(self) -> list[Any]:
        """Return the classes and functions that the env's wrappers and their code refer to."""
        if self._near is None:
            starts = [value for layer in self._layers for value in getattr(layer, "__dict__", {}).values()]
            self._near = _reach([*map(type, self._layers), *starts, *map(type, starts)])
        return self._near


def _reach(queue: list[Any]) -> list[Any]:
    """Return the classes and functions in `queue`, and what those outside any module refer to."""
    found: dict[int, Any] = {}
    for value in queue:
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        elif type(value) is CellType:
            queue += gc.get_referents(value)
        if id(value) in found or not (isinstance(value, type) or type(value) is FunctionType):
            continue
        found[id(value)] = value
        if isinstance(value, type):
            queue += (*value.__bases__, *vars(value).values())
        else:
            queue += value.__closure__ or ()
            module = sys.modules.get(value.__module__)
            if value.__module__ == "__main__" or getattr(module, "__dict__", None) is not value.__globals__:
                queue += value.__globals__.values() if id(value.__globals__) not in found else ()
                found[id(value.__globals__)] = None
    return [value for value in found.values() if value is not None]


def _in_module(name: str) -> list[Any]:
    module = imported(name.partition(":")[0])
    return _reach([*getattr(module, "__dict__", {}).values()])


def _all_classes() -> list[type]:
    found: dict[int, type] = {}
    queue: list[type] = [object]
    for cls in queue:
        below: list[type] = type.__subclasses__(cls)
        new = {id(each): each for each in below if id(each) not in found}
        found |= new
        queue += new.values()
    return queue


def _class_among(values: Iterable[Any], name: str) -> type | None:
    return next((each for each in values if isinstance(each, type) and name_of(each) == name), None)


def _code_among(values: Iterable[Any], name: str) -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """Yield the functions of this name, and the code that would make one when a function around it runs."""
    for value in values:
        if type(value) is FunctionType:
            own = name_of(value)
            if own == name:
                yield value.__code__, value.__globals__
            elif name.startswith(f"{own}.<locals>."):
                codes = [value.__code__]
                for part in name[len(own) + 1 :].replace("<locals>.", "").split("."):
                    inner = _code_inside(codes)
                    # A comprehension is a function only before Python 3.12.
                    inner += _code_inside([code for code in inner if code.co_name.endswith("comp>")])
                    codes = [code for code in inner if code.co_name == part]
                yield from ((code, value.__globals__) for code in codes)


def _code_inside(codes: list[CodeType]) -> list[CodeType]:
    return [each for code in codes for each in code.co_consts if isinstance(each, CodeType)]
