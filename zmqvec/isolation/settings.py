"""Settings that a process has one of, and that only a call can read or write."""

from __future__ import annotations

import contextlib
import decimal
import functools
import os
import sys
from collections.abc import Callable, Collection

import numpy as np

from zmqvec.isolation.variables import Variable


def settings_used(uses: Collection[str]) -> list[str]:
    """Return the functions that change a setting, of those that some code refers to."""
    return [name for name in uses if name in _SETTERS or name.startswith("mujoco.set_mjcb_")]


def setting_of(name: str) -> Variable:
    if name in _SETTERS:
        return _SETTERS[name]()
    mujoco, setter = sys.modules["mujoco"], name.partition(".")[2]
    return Variable(name, getattr(mujoco, f"g{setter[1:]}"), getattr(mujoco, setter))


def _current_folder() -> Variable:
    """A folder that was removed cannot be entered again, and must not end the process."""

    def get() -> str:
        with contextlib.suppress(OSError):
            return os.getcwd()
        return ""

    def put(folder: str) -> None:
        with contextlib.suppress(OSError):
            os.chdir(folder)

    return Variable("the current folder", get, put)


def _decimal_context() -> Variable:
    """Each look gives a copy, since code changes the context in place."""
    return Variable(
        "decimal's context", lambda: decimal.getcontext().copy(), lambda own: decimal.setcontext(own.copy())
    )


def _default_dtype() -> Variable:
    torch = sys.modules["torch"]
    return Variable("PyTorch's default dtype", torch.get_default_dtype, torch.set_default_dtype)


_SETTERS: dict[str, Callable[[], Variable]] = {
    "posix.chdir": _current_folder,
    "numpy.seterr": functools.partial(Variable, "NumPy's errors", np.geterr, lambda own: np.seterr(**own)),
    "decimal.getcontext": _decimal_context,
    "decimal.setcontext": _decimal_context,
    "torch.set_default_dtype": _default_dtype,
}
