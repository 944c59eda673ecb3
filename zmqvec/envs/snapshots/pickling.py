"""When to go by an object's own way to be pickled, and when by its attributes.

Pickling methods often drop real state, such as a generator or a counter, so they are not simply believed.
Attributes that can all be captured are the whole state, and are used instead. The methods decide only where
the attributes would not do: for hidden state, a handle, or numbers that hold in one process alone.
"""

from __future__ import annotations

import copyreg
import io
import itertools
import pickle
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from typing import Any, NamedTuple

from gymnasium.utils import EzPickle

from zmqvec.envs.snapshots import holdings
from zmqvec.envs.snapshots.classes import is_simulator, own_dict, shape_of
from zmqvec.envs.snapshots.names import loaded, module_of
from zmqvec.isolation.per_class import per_class

_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")
# The pickles of these hold all of an object's state, and its attributes hold caches.
_BELIEVED = frozenset({"pandas", "scipy", "sympy", "matplotlib", "PIL", "xarray", "polars", "shapely", "jax"})


class Reduced(NamedTuple):
    """What `__reduce__` returns, with lists for its iterators."""

    function: Any
    arguments: tuple[Any, ...]
    state: Any = None
    items: Any = None
    pairs: Any = None
    setter: Any = None


@per_class
def has_own_pickling(cls: type) -> bool:
    """Tell whether a class written in Python says how to pickle it. EzPickle keeps no state at all."""
    own = [base for base in cls.__mro__ if module_of(base) not in ("builtins", "collections", "types")]
    defined = any(name in vars(base) for base in own for name in _METHODS)
    return (defined or cls in copyreg.dispatch_table) and not issubclass(cls, EzPickle)


@per_class
def is_believed(cls: type) -> bool:
    modules = [module_of(base) for base in cls.__mro__]
    return "torch.storage" in modules or any(module.partition(".")[0] in _BELIEVED for module in modules)


def reduce(value: Any) -> Reduced | str | None:
    """Return how pickle would rebuild an object, the `module:name` that it goes by, or None if it cannot."""
    cls = type(value)
    if issubclass(cls, EzPickle):
        return None
    before = dict(own := own_dict(value))
    try:
        if issubclass(cls, getattr(sys.modules.get("pandas.core.generic"), "NDFrame", ())):
            value = value.copy()  # Frames share memory until one is written, by counts that no pickle has.
        if reducer := copyreg.dispatch_table.get(cls):
            found: Any = reducer(value)
        elif module_of(cls) == "itertools":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.14 cannot pickle these.
                found = value.__reduce_ex__(4)
        else:
            found = value.__reduce_ex__(4)
        if isinstance(found, str):
            names = (f"{module}:{found}" for module in (module_of(cls), pickle.whichmodule(value, found)))  # type: ignore
            return next((name for name in names if loaded(name) is value), None)
        reduced = Reduced(*found)
        if reduced.state is own:
            reduced = reduced._replace(state=dict(own))
        return reduced._replace(
            items=list(reduced.items or ()) or None, pairs=list(reduced.pairs or ()) or None
        )
    except Exception:  # It runs the object's own code.
        return None
    finally:  # Many a `__getstate__` forgets to copy `__dict__` before it drops something.
        own.update({name: item for name, item in before.items() if own.get(name) is None})


def is_plain(reduced: Reduced) -> bool:
    """Tell whether an object is made empty, and then given its state."""
    return getattr(reduced.function, "__module__", None) == "copyreg"


def is_a_lookup(value: Any, reduced: Reduced) -> bool:
    """Tell whether unpickling may find an object that exists, which others compare by identity."""
    builds = reduced.function is type(value) or is_plain(reduced)
    return not builds and reduced.state is None and shape_of(type(value)).by_identity


def to_rebuild(
    value: Any, attributes: dict[str, Any], reduced: Reduced, judge: Callable[[Any], bool | None]
) -> list[str]:
    """Return the attributes that pickling drops, that could not be captured, and that no state is lost with.

    Args:
        judge: Tells whether an object can be captured, or with None that what it holds decides.
    """
    carried = [*reduced.arguments, *_inside(reduced.state)]
    ids = set(map(id, carried))
    own = set(map(id, attributes.values()))
    rebuilds = hasattr(type(value), "__setstate__") or not is_plain(reduced)
    # A state with something new in it may stand for a handle. One that only lacks the handle cannot.
    converts = rebuilds and any(
        id(each) not in own and not isinstance(each, type | bool | None) and not _is_empty(each)
        for each in carried
    )
    found = []
    for name, item in attributes.items():
        if id(item) in ids:
            continue
        inside = [
            each for _, each in holdings.walk([item], lambda each: each is not value and judge(each) is None)
        ]
        hidden = [each for each in inside if judge(each) is False]
        if hidden:
            if all(_is_stateless(each) or (converts and not is_simulator(type(each))) for each in hidden):
                found.append(name)
        elif any(map(_has_addresses, inside)) or (rebuilds and _is_hash(item, value)):
            found.append(name)
    return found


def _inside(state: Any) -> list[Any]:
    if type(state) is tuple:  # Such as a dict, and another for slots.
        return [item for each in state for item in (_inside(each) if type(each) is dict else [each])]
    return [*state.values()] if type(state) is dict else [*state] if type(state) is list else [state]


def _is_empty(value: Any) -> bool:
    return type(value) in (list, dict, tuple, set, str, bytes) and not value


def _is_stateless(handle: Any) -> bool:
    if isinstance(handle, io.IOBase):
        return handle.closed or (handle.seekable() and not handle.writable() and not handle.tell())
    library = getattr(sys.modules.get("ctypes"), "CDLL", ())
    cached = type(handle).__name__ == "_lru_cache_wrapper"
    return cached or isinstance(handle, (threading.Thread, Executor, library))


def _is_hash(item: Any, holder: Any) -> bool:
    return (
        type(item) is int and bool(abs(item) >> 32) and isinstance(holder, Hashable) and item == hash(holder)
    )


def _has_addresses(value: Any) -> bool:
    """Tell whether a container's keys are numbers as `id` and `hash` give them, of no use elsewhere."""
    keys = [*itertools.islice(value, 8)] if type(value) in (dict, set, frozenset, defaultdict) else []
    return bool(keys) and all(type(key) is int and abs(key) >> 40 for key in keys)


def set_state(value: Any, state: Any, setter: Any = None) -> None:
    """Give an object its state as pickle does."""
    if setter is not None:
        setter(value, state)
    elif hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
    else:
        plain, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
        if plain:
            vars(value).update(plain)
        for name, item in (slots or {}).items():
            object.__setattr__(value, name, item)
