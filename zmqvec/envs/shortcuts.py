"""Stepping past Gymnasium's two checking wrappers once they have nothing left to check.

They cost a cheap env about a tenth of its step. They stay in the wrapper chain, for `get_attr` and `spec`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gymnasium import Wrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker


def wrappers(env: Any) -> Iterator[Any]:
    """Yield an env's wrappers, from the outside in."""
    while isinstance(env, Wrapper):
        yield env
        env = env.env


def _is_spent(wrapper: Any) -> bool:
    if type(wrapper) is OrderEnforcing:
        return wrapper.has_reset
    if type(wrapper) is PassiveEnvChecker:
        return wrapper.checked_step and getattr(wrapper, "checked_data_reuse", True)
    return False


def add_shortcuts(env: Any) -> None:
    for wrapper in reversed(list(wrappers(env))):
        if _is_spent(wrapper) and "step" not in vars(wrapper):
            wrapper.step = wrapper._zmqvec_shortcut = wrapper.env.step


def remove_shortcuts(env: Any) -> None:
    """Call this before running code that may rearrange the wrappers."""
    for wrapper in wrappers(env):
        if vars(wrapper).pop("_zmqvec_shortcut", None) is not None:
            del wrapper.step
