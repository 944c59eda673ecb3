"""Plain objects as data: an env's spec, or a normaliser's statistics (section 7.6 of the protocol).

An object travels as a map of its public attributes, with its class's name under one more key. The receiver
imports nothing: it builds Gymnasium's two spec classes, and a namespace for any other.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from gymnasium import Env
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.error import Error as GymnasiumError

from zmqvec.protocol.pickles import is_large

_CLASS = "__class__"
_SPECS: dict[str, Any] = {"EnvSpec": EnvSpec, "WrapperSpec": WrapperSpec}
_MAX_DEPTH, _MAX_OBJECTS = 8, 10_000
_MAX_ID_CHARS = 256


def describe(value: Any, is_data: Callable[[Any], bool]) -> Any:
    """Return `value` with maps for the plain objects in it. Attributes that are no data are left out."""
    budget = _MAX_OBJECTS

    def visit(value: Any, above: tuple[int, ...]) -> Any:
        nonlocal budget
        if budget <= 0 or len(above) > _MAX_DEPTH or id(value) in above or is_data(value):
            return value
        budget, above = budget - 1, (*above, id(value))
        if isinstance(value, dict):
            return {key: visit(item, above) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(visit(item, above) for item in value)
        attributes = {name: visit(item, above) for name, item in _attributes(value).items()}
        if isinstance(value, EnvSpec | WrapperSpec) and isinstance(kwargs := attributes["kwargs"], dict):
            attributes["kwargs"] = {
                name: item for name, item in kwargs.items() if not is_large(item) and is_data(item)
            }
        data = {name: item for name, item in attributes.items() if is_data(item)}
        return {_CLASS: type(value).__name__, **data} if data else value

    return visit(value, ())


def _attributes(value: Any) -> dict[str, Any]:
    if callable(value) or isinstance(value, Env | ModuleType):
        return {}
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    found |= getattr(value, "__dict__", {})
    if isinstance(value, EnvSpec):
        for name in ("entry_point", "vector_entry_point"):
            if hasattr(point := found.get(name), "__qualname__"):
                found[name] = f"{point.__module__}:{getattr(point, '__qualname__', '')}"
    return {name: item for name, item in found.items() if type(name) is str and not name.startswith("_")}


def build(value: Any) -> Any:
    """Return a peer's value with objects for the maps that `describe` made."""
    if type(value) in (list, tuple):
        return type(value)(map(build, value))
    if type(value) is not dict:
        return value
    items = {key: build(item) for key, item in value.items()}
    if type(kind := items.get(_CLASS)) is not str:
        return items
    public = {name: item for name, item in items.items() if type(name) is str and not name.startswith("_")}
    if kind in _SPECS and type(env_id := public.get("id", "")) is str and len(env_id) <= _MAX_ID_CHARS:
        names = {each.name for each in dataclasses.fields(_SPECS[kind]) if each.init}
        with contextlib.suppress(TypeError, GymnasiumError):
            return _SPECS[kind](**{name: public[name] for name in names & public.keys()})
    return SimpleNamespace(**public)
