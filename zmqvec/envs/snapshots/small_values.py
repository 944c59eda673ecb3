"""Values of the standard library that consist of a few others, each under a name that is stored for good."""

from __future__ import annotations

import array
import datetime
import decimal
import gc
import operator
import pathlib
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from zmqvec.isolation.objects import VIEWS


class Small(NamedTuple):
    cls: type
    split: Callable[[Any], Any]
    join: Callable[..., Any]


def _fields(cls: type, *names: str) -> Small:
    return Small(cls, lambda value: [getattr(value, name) for name in names], cls)


def _text(cls: type, join: Callable[[str], Any]) -> Small:
    return Small(cls, lambda value: [str(value)], join)


_DAY, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
SMALL = {
    "complex": _fields(complex, "real", "imag"),
    "range": _fields(range, "start", "stop", "step"),
    "slice": _fields(slice, "start", "stop", "step"),
    "ellipsis": Small(type(...), lambda _: [], lambda: ...),
    "bytearray": Small(
        bytearray, lambda value: [bytes(value)], lambda content: bytearray(memoryview(content))
    ),
    "array.array": Small(array.array, lambda value: [value.typecode, value.tobytes()], array.array),
    **{cls.__name__: Small(cls, gc.get_referents, view) for cls, view in VIEWS.items()},
    "decimal": _text(decimal.Decimal, decimal.Decimal),
    "path": _text(type(pathlib.Path()), pathlib.Path),
    "pattern": Small(re.Pattern, operator.attrgetter("pattern", "flags"), re.compile),
    "struct": _fields(struct.Struct, "format"),
    "date": _fields(datetime.date, *_DAY),
    "time": _fields(datetime.time, *_TIME),
    "datetime": _fields(datetime.datetime, *_DAY, *_TIME),
    "timedelta": _fields(datetime.timedelta, "days", "seconds", "microseconds"),
    "timezone": Small(datetime.timezone, lambda value: [value.utcoffset(None)], datetime.timezone),
}
SMALL_NAMES = {small.cls: name for name, small in SMALL.items()}
# Iterators over a sequence, which consist of it and a position.
ITERATORS = frozenset(map(type, (iter([0]), iter((0,)), iter(range(0)), iter(""), iter("é"), iter(b""))))
