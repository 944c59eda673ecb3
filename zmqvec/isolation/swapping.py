"""The work that is done around each call of each env. `_compiled_loop.c` has a twin of each function."""

from __future__ import annotations

import gc
import itertools
from typing import Any, NamedTuple

from zmqvec.compiled import fastest
from zmqvec.isolation.copying import refill
from zmqvec.isolation.objects import items_of, same_objects

Parts = tuple[memoryview, ...]

_SEPARATOR = (object(),)  # Or an item that moved from the end of one list to the next would not show.


class Marks(NamedTuple):
    """What some objects held at one moment, in the form that is quickest to compare."""

    holders: list[Any]
    held: list[Any]  # All that they referred to, as the garbage collector sees it.
    mappings: list[
        dict[Any, Any]
    ]  # Some of the holders, in order. The collector passes over strings as keys.
    keys: list[Any]
    buffers: list[memoryview]
    contents: list[bytes]
    notes: bytearray  # For the compiled twin, which passes over a dict that still has the version it noted.

    @classmethod
    def of(cls, holders: list[Any], mappings: list[dict[Any, Any]], buffers: list[memoryview]) -> Marks:
        holders = [each for holder in holders for each in (holder, _SEPARATOR)]
        contents = [*map(bytes, buffers)]
        return cls(
            holders,
            gc.get_referents(*holders),
            mappings,
            _keys(mappings),
            buffers,
            contents,
            bytearray(24 * len(holders)),
        )


def _keys(mappings: list[dict[Any, Any]]) -> list[Any]:
    return [*itertools.chain.from_iterable(map(dict.keys, mappings))]


@fastest
def unchanged(marks: Marks) -> bool:
    holders, held, mappings, keys, buffers, contents, _ = marks
    return (
        same_objects(gc.get_referents(*holders), held)
        and (not mappings or same_objects(_keys(mappings), keys))
        and (not buffers or [*map(bytes, buffers)] == contents)
    )


@fastest
def switch_memory(live: Parts, save: Parts | None, load: Parts | None) -> None:
    """Copy the parts of the generators' memory to `save`, and then fill them from `load`.

    `save` must be what they were last filled from. Any draw or seed changes a part's position or its first
    words, so the compiled twin saves only the parts whose ends differ.
    """
    for part, own in zip(live, save or ()):  # noqa: B905
        own[:] = part
    for part, own in zip(live, load or ()):  # noqa: B905
        part[:] = own


def _swap_contents(one: Any, other: Any) -> None:
    items = items_of(one)
    refill(one, items_of(other))
    refill(other, items)


@fastest
def swap_storage(one: Any, other: Any) -> bool:
    """Exchange the contents of two lists or two dicts in constant time, if possible. Python cannot."""
    return False


def swap_contents(one: Any, other: Any) -> None:
    """Exchange the contents of two containers of one kind, so that all who hold either see the other's."""
    if not swap_storage(one, other):
        _swap_contents(one, other)
