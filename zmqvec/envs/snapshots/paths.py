"""Where an object lies in an env: as steps that find its twin in another env, and as text for a person."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from types import FunctionType, MemberDescriptorType
from typing import Any

from zmqvec.isolation.objects import MISSING

# A step from an object to one that it holds: ATTRIBUTE and a name, ITEM and an index or a key, or VARIABLE
# and the name of a closure's variable. No other env can be searched along an UNKNOWN one.
ATTRIBUTE, ITEM, VARIABLE, UNKNOWN = range(4)
Edge = Sequence[Any]  # The holder's number, the kind of step, and its name or key.


def follow(holder: Any, kind: int, key: Any) -> Any:
    """Return what `holder` has at this step, or MISSING. It runs no property and no `__getattr__`."""
    try:
        if kind == ATTRIBUTE:
            if isinstance(slot := getattr(type(holder), key, None), MemberDescriptorType):
                return slot.__get__(holder)
            if key in ("cell_contents", "__defaults__", "__kwdefaults__"):
                return object.__getattribute__(holder, key)
            return object.__getattribute__(holder, "__dict__")[key]
        if kind == ITEM:
            if isinstance(holder, dict):
                return dict.get(holder, key, MISSING)
            return holder[key] if isinstance(holder, list | tuple | deque) else MISSING
        if kind == VARIABLE and isinstance(holder, FunctionType):
            return (holder.__closure__ or ())[holder.__code__.co_freevars.index(key)]
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    return MISSING


def describe(number: int, roots: Sequence[str], first_edge: Callable[[int], Edge]) -> str:
    """Return a path such as `env.bodies[2].shape`. The first objects have the names in `roots`.

    The last of those may hold `variables`, each of which goes by its own name, as in `module:NAME[3]`.
    """
    steps: list[str] = []
    while number >= len(roots):
        holder, kind, key = first_edge(number)
        if not 0 <= holder < number:
            raise ValueError("an object is its own holder")
        if kind == ITEM:
            steps.append(f"[{key!r}]")
        elif kind == VARIABLE:
            steps.append(f".<variable {key}>")
        elif kind == UNKNOWN:
            steps.append(key)
        elif key != "cell_contents":
            steps.append(f".{key}")
        number = holder
    root = roots[number]
    if number == len(roots) - 1 and len(steps) > 1 and steps[-1] == "['variables']":
        root, steps = steps[-2][1:-1].strip("'"), steps[:-2]
    if len(steps) > 12:
        steps[4:-4] = ["..."]
    return root + "".join(reversed(steps))


def root_names(layers: Sequence[Any]) -> list[str]:
    """Name each wrapper by its class, the innermost env `env`, and last the values that are kept with it."""
    return [*(type(layer).__name__ for layer in layers[:-1]), "env", "(the last observation and info)"]
