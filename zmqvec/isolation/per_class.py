"""Remembering what was worked out about a class."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of a class. The bound is for envs that define new classes as they run."""
    return lru_cache(1024)(function)
