"""A stand-in for `functools.lru_cache`, whose entries can be seen and so be made each env's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any


class Cache:
    """Two envs that got one list from a cache would share it, and only the first would run the function."""

    __wrapped__: Callable[..., Any]

    def __init__(self, cached: Any) -> None:
        functools.update_wrapper(self, cached.__wrapped__)
        self.cache_parameters, self._info = cached.cache_parameters, cached.cache_info
        self._most, self._typed = (cached.cache_parameters()[name] for name in ("maxsize", "typed"))
        self.entries: dict[Any, Any] = {}  # The one that was used last comes last.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key: Any = args, *kwargs.items()
        if self._typed:
            key += (*map(type, (*args, *kwargs.values())),)
        result = self.entries.pop(key, self)
        if result is self:
            result = self.__wrapped__(*args, **kwargs)
        self.entries[key] = result
        if self._most is not None and len(self.entries) > self._most:
            del self.entries[next(iter(self.entries))]
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__wrapped__.__qualname__

    def cache_info(self) -> Any:
        return self._info()._replace(currsize=len(self.entries))

    def cache_clear(self) -> None:
        self.entries.clear()
