"""How a check ends other than by passing, and how it shows what a peer sent."""

from __future__ import annotations

from typing import Any

import numpy as np

from zmqvec.errors import printable


class Failure(Exception):
    """The worker broke a rule. `section` is given if the rule is not the one that the check is about."""

    def __init__(self, expected: str, received: Any, section: str | None = None) -> None:
        super().__init__(expected)
        self.expected = printable(expected, 600)
        self.received = printable(show(received), 600)
        self.section = section


class NoReply(Failure):
    """A deadline passed."""


class Skip(Exception):
    """The check does not apply to this worker or env."""


class Words(str):
    """Our own description of what came, which `show` does not quote."""


def expect(condition: object, expected: str, received: Any, section: str | None = None) -> None:
    if not condition:
        raise Failure(expected, received, section)


def show(value: Any, depth: int = 4) -> str:
    """Return a short text for a decoded value, however large it is."""
    if isinstance(value, Words):
        return value
    if isinstance(value, np.ndarray):
        items = ", ".join(map(str, value.flat[:6])) + (", ..." if value.size > 6 else "")
        return f"{value.dtype}{list(value.shape)}({items})"
    if isinstance(value, dict | list | tuple):
        if not depth:
            return "..."
        more = ", ..." if len(value) > 12 else ""
        if isinstance(value, dict):
            pairs = list(value.items())[:12]
            return "{" + ", ".join(f"{show(k, 0)}: {show(v, depth - 1)}" for k, v in pairs) + more + "}"
        return "[" + ", ".join(show(item, depth - 1) for item in value[:12]) + more + "]"
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"  # Never the bytes themselves: they may be a batch id or a token.
    return "nil" if value is None else printable(repr(value), 300)


def is_int(value: Any, least: int = 0) -> bool:
    return type(value) is int and value >= least


def is_list(value: Any, kind: type, length: int | None = None) -> bool:
    return type(value) is list and length in (None, len(value)) and all(type(item) is kind for item in value)


def is_array(value: Any, dtype: Any, *shape: int) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == dtype and value.shape == shape
