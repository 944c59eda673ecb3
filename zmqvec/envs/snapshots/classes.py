"""What a class's instances consist of, and so how they are captured."""

from __future__ import annotations

import enum
from collections import OrderedDict, defaultdict, deque
from types import (
    BuiltinFunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, Generic, NamedTuple

from zmqvec.envs.snapshots.left_out import attributes_left_out, is_left_out
from zmqvec.envs.snapshots.names import loaded, module_of, name_of
from zmqvec.isolation.per_class import per_class

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
MUTABLE_BASES = (OrderedDict, defaultdict, dict, list, set, deque)
IMMUTABLE_BASES = (tuple, frozenset, int, float, str, bytes)
_BASES = (*MUTABLE_BASES, *IMMUTABLE_BASES, SimpleNamespace, object)
_HEAP_TYPE = 1 << 9
# These are written in Python, but their attributes are only numbers for something outside it: a process, a
# descriptor or a world. A package is followed by a dot.
_HANDLES = (
    *("subprocess:", "threading:Thread", "tempfile:", "ctypes:", "selectors:", "multiprocessing."),
    *("concurrent.", "asyncio.", "ray.", "zmq.", "shelve:"),
)
_C_DATA = frozenset({"_ctypes:_SimpleCData", "_ctypes:Array", "_ctypes:Structure"})


class Shape(NamedTuple):
    name: str
    base: Any  # The built-in class that holds its contents, or None if it has state that Python cannot see.
    slots: dict[str, MemberDescriptorType]
    hooks: bool  # It has `__snapshot__` or `__restore__`.
    in_place: bool  # An instance is changed and not replaced, since it is an env or cleans up when dropped.
    left_out: bool
    skipped: frozenset[str]  # Attributes that are left out.
    homeless: bool  # No other process could import it.
    by_identity: bool  # A copy of an instance would not be equal to it.


@per_class
def shape_of(cls: Any) -> Shape:
    base = next(each for each in cls.__mro__ if each in _BASES)
    own = [each for each in cls.__mro__ if each not in _BASES and each is not Generic]
    slots = {
        name: slot
        for each in reversed(own)
        if "__slots__" in vars(each)  # A C type's members are not ours to set.
        for name, slot in vars(each).items()
        if type(slot) is MemberDescriptorType
    }
    hooks = hasattr(cls, "__snapshot__") or hasattr(cls, "__restore__")
    is_env = hasattr(cls, "step") and hasattr(cls, "reset")
    return Shape(
        name_of(cls),
        base if all(map(_shows_its_state, own)) and not issubclass(cls, enum.Enum) else None,
        slots,
        hooks,
        base is object and (is_env or hasattr(cls, "__del__")),
        not hooks and not is_env and is_left_out(cls),
        attributes_left_out(cls),
        is_homeless(cls),
        cls.__eq__ is object.__eq__,
    )


@per_class
def is_homeless(cls: type) -> bool:
    name = name_of(cls)
    if not cls.__flags__ & _HEAP_TYPE or module_of(cls).startswith("zmqvec"):
        return False
    return name.startswith("__main__:") or (loaded(name) is not cls and _shows_its_state(cls))


@per_class
def is_handle(cls: type) -> bool:
    """Tell whether an instance only stands for something outside Python, so that its pickle is no copy."""
    names = [*map(name_of, cls.__mro__)]
    data = not _C_DATA.isdisjoint(names)
    return is_simulator(cls) or (not data and any(name.startswith(_HANDLES) for name in names))


def is_simulator(cls: type) -> bool:
    # SWIG gives its proxies a `thisown`.
    return any("thisown" in vars(base) or name_of(base).startswith("pybullet") for base in cls.__mro__)


def _shows_its_state(cls: type) -> bool:
    members = vars(cls)
    if not cls.__flags__ & _HEAP_TYPE or is_handle(cls):
        return False
    return not isinstance(members.get("__new__"), BuiltinFunctionType) and not any(
        isinstance(member, WrapperDescriptorType | MethodDescriptorType) and member.__objclass__ is cls
        for member in members.values()
    )


def own_dict(value: Any) -> dict[str, Any]:
    """Return an object's `__dict__`, or an empty one if it has none."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def set_attributes(value: Any, shape: Shape, attributes: dict[str, Any]) -> None:
    """Set an object's slots and `__dict__`, running no property and no `__setattr__`."""
    if shape.slots:
        for name in shape.slots.keys() & attributes.keys():
            shape.slots[name].__set__(value, attributes[name])
        attributes = {name: item for name, item in attributes.items() if name not in shape.slots}
    own_dict(value).update(attributes)
