"""What kind of thing each object is, and which objects a value consists of."""

from __future__ import annotations

import collections
import contextvars
import ctypes
import enum
import functools
import gc
import io
import mmap
import operator
import sys
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from zmqvec.isolation.caches import Cache
from zmqvec.isolation.packages import PLAIN_PACKAGES, SHARED_CLASSES, SHARED_PACKAGES, is_library, package_of
from zmqvec.isolation.per_class import per_class
from zmqvec.protocol.pickles import C_CACHE, is_by_name

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "<missing>"})()  # Of a variable that is not set.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(MISSING)}
    | {cls for cls in np.sctypeDict.values() if cls is not np.void and cls is not np.object_}
)
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
# What shows a mapping and holds nothing else, each with the function that makes it from that mapping.
VIEWS: dict[type, Callable[[Any], Any]] = {types.MappingProxyType: types.MappingProxyType}
VIEWS |= {
    type(view(base())): view
    for base in (dict, collections.OrderedDict)
    for view in (base.keys, base.values, base.items)
}
_PYTHON_BASES = {*CONTAINERS, collections.defaultdict, tuple, frozenset, object, types.SimpleNamespace}
_PYTHON_BASES |= {int, float, str, bytes}
_HEAP_TYPE = 1 << 9
_CODE = (
    *(type, types.ModuleType, Cache, C_CACHE, property, staticmethod, classmethod, functools.cached_property),
    *(functools.partialmethod, functools.singledispatchmethod, ctypes.CDLL, ctypes._CFuncPtr),  # type: ignore
)


class Kind(enum.Enum):
    CODE = enum.auto()  # A class, a module, or a function of either kind.
    SHARED = enum.auto()  # No env gets one of its own.
    ARRAY = enum.auto()
    PLAIN = enum.auto()  # All that it holds can be seen from Python: `parts_of` gives it.
    OPAQUE = enum.auto()  # It can be copied as a whole at best.


class Graph(NamedTuple):
    objects: list[Any]  # The arrays and the plain and opaque objects, in the same order in every process.
    code: list[Any]  # The classes of those, and all else that is code or is shared.
    items: int  # How many values the objects hold.


def kind_of(value: Any) -> Kind:
    kind = _kind_of_class(cls := type(value))
    if kind is Kind.ARRAY:
        if value.dtype.hasobject:
            return Kind.OPAQUE
        return Kind.SHARED if is_shared_memory(value) or not owner_of(value).flags.writeable else kind
    if kind is Kind.OPAQUE:
        if cls is types.BuiltinFunctionType:  # `log.append` is as much state as `log`.
            return Kind.PLAIN if hasattr(type(value.__self__), value.__name__) else Kind.CODE
        if cls is contextvars.ContextVar:  # Without a default, it could not be put back to having no value.
            return Kind.CODE if contextvars.Context().run(read, cls.get, value) is not MISSING else kind
        module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        if is_shared_memory(value) or (is_library(cls.__module__) and id(value) in map(id, module.values())):
            return Kind.SHARED  # A library's own object, such as `os.environ`, is the library's business.
    return kind


@per_class
def _kind_of_class(cls: Any) -> Kind:
    names = {f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__}
    module = str(cls.__module__)
    if cls is np.ndarray:
        return Kind.ARRAY
    if issubclass(cls, _CODE) or cls.__name__ in ("cython_function_or_method", "fused_cython_function"):
        return Kind.CODE
    if cls in (types.FunctionType, types.MethodType, types.CellType, functools.partial, *VIEWS):
        return Kind.PLAIN
    if "_thread._local" in names:
        return Kind.OPAQUE
    is_file = issubclass(cls, io.IOBase) and not issubclass(cls, io.BytesIO | io.StringIO)
    if (
        is_file
        or hasattr(cls, "__members__")
        or package_of(module) in SHARED_PACKAGES
        or names & SHARED_CLASSES
    ):
        return Kind.SHARED
    if package_of(module) == "Box2D" and cls.__name__.endswith(
        ("Def", "Shape", "Vec2")
    ):  # What bodies are made from.
        return Kind.SHARED
    if is_library(module) and package_of(module) not in PLAIN_PACKAGES:
        return Kind.OPAQUE
    return Kind.PLAIN if all(map(_is_python_class, cls.__mro__)) else Kind.OPAQUE


def _is_python_class(cls: type) -> bool:
    if cls in _PYTHON_BASES or cls.__module__ == "typing":
        return True
    compiled = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType) or "thisown" in vars(cls)
    compiled = compiled or isinstance(vars(cls).get("__init__"), types.WrapperDescriptorType)
    return bool(cls.__flags__ & _HEAP_TYPE) and not compiled


def owner_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def is_shared_memory(value: Any) -> bool:
    """Tell whether other processes see what is written to an array, a buffer, a ctypes value or a tensor."""
    if isinstance(value, np.memmap) and value.mode == "c":
        return False
    if isinstance(value, np.ndarray | memoryview):
        return is_shared_memory(value.base if isinstance(value, np.ndarray) else value.obj)
    if isinstance(value, ctypes.Array | ctypes.Structure | ctypes._SimpleCData):
        held = value._objects.values() if isinstance(value._objects, dict) else [value._objects]
        return any(map(is_shared_memory, held))
    if is_tensor(value):
        return str(value.layout) == "torch.strided" and value.is_shared()
    return isinstance(value, mmap.mmap)


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def own_dict(value: Any) -> dict[str, Any] | None:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


@per_class
def slots_of(cls: Any) -> list[Any]:
    own = (vars(base).values() for base in cls.__mro__ if "__slots__" in vars(base))
    return [each for members in own for each in members if type(each) is types.MemberDescriptorType]


def read(get: Callable[[Any], Any], holder: Any) -> Any:
    """Return what a slot or a cell holds, or MISSING."""
    try:
        return get(holder)
    except (AttributeError, LookupError, ValueError):
        return MISSING


CELL: Any = vars(types.CellType)["cell_contents"]


def items_of(value: Any) -> list[Any]:
    """Return a container's items, or a mapping's keys and then its values. No method of a subclass is run."""
    if isinstance(value, dict):
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        return [*base.keys(value), *base.values(value)]
    for base in (list, tuple, set, frozenset, collections.deque):
        if isinstance(value, base):
            return [*base.__iter__(value)]
    return []


def parts_of(value: Any) -> list[Any]:
    """Return all that a plain object holds."""
    cls = type(value)
    if cls is list or cls is dict:
        return [*value] if cls is list else [*value, *value.values()]
    if cls is types.FunctionType:
        return [value.__defaults__, value.__kwdefaults__, vars(value), *(value.__closure__ or ())]
    if cls is types.CellType:
        return [read(CELL.__get__, value)]
    if cls is types.MethodType or cls is types.BuiltinFunctionType:
        return [value.__self__, getattr(value, "__func__", value.__name__)]
    if cls is functools.partial:
        return [value.func, value.args, value.keywords, vars(value)]
    if cls in VIEWS:
        return gc.get_referents(value)
    parts = items_of(value)
    if cls not in _PYTHON_BASES or cls is types.SimpleNamespace:
        parts += [own_dict(value), *(read(slot.__get__, value) for slot in slots_of(cls))]
    return [*parts, value.default_factory] if isinstance(value, collections.defaultdict) else parts


def same_objects(some: list[Any], others: list[Any]) -> bool:
    """Compare by identity: `==` would take 1 for True, run the user's code, and fail on arrays."""
    return len(some) == len(others) and all(map(operator.is_, some, others))


def is_atom(value: Any) -> bool:
    cls = type(value)
    return cls in ATOMS or ((cls is tuple or cls is frozenset) and ATOMS.issuperset(map(type, value)))


def graph_of(value: Any, *, closures: bool = False, known: Container[object] = ()) -> Graph:
    """Return the objects that a value consists of, short of those whose `id` is `known`.

    Args:
        closures: A function that no module names is an object like another, as in a factory or an env.
    """
    objects, code, items = [], {}, 0
    seen: set[int] = set()
    queue = [value]
    for each in queue:
        if id(each) in seen or id(each) in known or is_atom(each):
            continue
        seen.add(id(each))
        cls, kind = type(each), kind_of(each)
        if kind is Kind.CODE or (cls is types.FunctionType and (not closures or is_by_name(each))):
            code[id(each)] = each
            continue
        code[id(cls)] = cls
        if kind is Kind.SHARED:
            code[id(each)] = each
            continue
        objects.append(each)
        if kind is Kind.PLAIN:
            items += len(parts := parts_of(each))
            if isinstance(each, Space):  # Bounds stay shared. A space's state is its generator.
                seen.update(id(bound) for bound in vars(each).values() if isinstance(bound, np.ndarray))
            if not ATOMS.issuperset(map(type, parts)):
                inner = [part for part in parts if not is_atom(part)]
                queue += sorted(inner, key=_shallow_key) if isinstance(each, set | frozenset) else inner
        elif kind is Kind.ARRAY:
            queue.append(owner_of(each))
    return Graph(objects, [*code.values()], items)


def _shallow_key(value: Any) -> str:
    """Order the members of a set alike in every process."""
    parts = parts_of(value) if kind_of(value) is Kind.PLAIN else []
    parts += [item for part in parts if type(part) is dict for item in part.values()]
    return ascii([part for part in parts if type(part) in ATOMS])
