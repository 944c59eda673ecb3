"""Stepping past Gymnasium's two checking wrappers once they have nothing left to check.

They cost a cheap env about a tenth of its step. They stay in the wrapper chain, for `get_attr` and `spec`.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType
from typing import Any

from gymnasium import Wrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker


def wrappers(env: Any) -> Iterator[Any]:
    """Yield an env's wrappers, from the outside in."""
    while isinstance(env, Wrapper):
        yield env
        env = env.env


def step(wrapper: Any, action: Any) -> Any:
    """Step what lies inside both checkers. It is looked up each time, since an env may rebind its `step`.

    A pickle refers to a bound method by its name, so this must have the name of the one that it replaces.
    """
    return wrapper.env.env.step(action)


def add_shortcuts(env: Any) -> None:
    for outer in wrappers(env):
        if type(outer) is OrderEnforcing and type(inner := outer.env) is PassiveEnvChecker:
            spent = outer.has_reset and inner.checked_step and getattr(inner, "checked_data_reuse", True)
            if spent and "step" not in vars(outer) and "step" not in vars(inner):
                vars(outer)["step"] = MethodType(step, outer)


def remove_shortcuts(env: Any) -> None:
    """Call this before running code that may rearrange the wrappers."""
    for wrapper in wrappers(env):
        if getattr(vars(wrapper).get("step"), "__func__", None) is step:
            del wrapper.step
