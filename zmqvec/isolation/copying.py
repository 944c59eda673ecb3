"""Copies of a value, one for each env, as a fork would have them: no `__init__` or `__getstate__` runs."""

from __future__ import annotations

import collections
import copy
import functools
import gc
import itertools
import sys
import types
import weakref
from typing import Any

import numpy as np

from zmqvec.isolation.fingerprints import fingerprint, pickled
from zmqvec.isolation.generators import NUMPY, PYTHON, is_unseeded, reseed_from_system
from zmqvec.isolation.objects import (
    ATOMS,
    CELL,
    CONTAINERS,
    MISSING,
    VIEWS,
    Kind,
    is_atom,
    items_of,
    kind_of,
    own_dict,
    owner_of,
    parts_of,
    read,
    same_objects,
    slots_of,
)
from zmqvec.isolation.pages import CopyOnWrite, address_of, is_unwritten, is_view

Memo = dict[int, Any]  # As `copy.deepcopy` has it: each object's copy, by the original's `id`.

_IMMUTABLE = (tuple, frozenset, int, float, str, bytes)
_BUILT_WHOLE = (types.MethodType, types.BuiltinFunctionType, functools.partial, *VIEWS)


class UncopyableError(Exception):
    """Its text is the name of a class that has state which Python can neither see nor copy."""


class Copier:
    """Copies the objects of one graph. Whatever else they refer to is shared, unless a memo has its copy."""

    def __init__(self, objects: list[Any], pages: CopyOnWrite | None = None) -> None:
        """`pages` has the arrays of several graphs, so that they are held once for all."""
        self._objects, self._pages = {id(each): each for each in objects}, pages or CopyOnWrite(objects)
        self._arrays: list[np.ndarray] = []
        self._views: list[np.ndarray] = []
        self._opaque: list[tuple[Any, bool]] = []  # Each with whether it is a generator that no one seeded.
        self._others: list[Any] = []
        # Large tables consist of lists and dicts. Those are copied whole, and only then given their objects.
        self._quick: dict[int, Any] = {}
        self._places: list[
            tuple[int, Any, Any]
        ] = []  # A container's `id`, a key in it, and the object there.
        for each in objects:
            if type(each) is list or (type(each) in (dict, set) and all(map(is_atom, each))):
                self._quick[key := id(each)] = each
                pairs = each.items() if type(each) is dict else enumerate(each)
                if not ATOMS.issuperset(map(type, each.values() if type(each) is dict else each)):
                    self._places += [(key, at, item) for at, item in pairs if not is_atom(item)]
            elif (kind := kind_of(each)) is Kind.ARRAY:
                (self._views if is_view(each) else self._arrays).append(each)
            elif kind is Kind.OPAQUE:
                self._opaque.append((each, is_unseeded(each)))
            else:
                self._others.append(each)

    def copy_into(self, memo: Memo) -> None:
        """Add a copy of each object that `memo` lacks. Raises UncopyableError."""
        memo.update(self._pages.copies([each for each in self._arrays if id(each) not in memo]))
        for view in self._views:
            if id(view) not in memo and id(owner_of(view)) in memo:
                memo[id(view)] = _same_view(view, memo[id(owner_of(view))])
        memo.update(quick := {key: each.copy() for key, each in self._quick.items() if key not in memo})
        new = [each for each in self._others if id(each) not in memo]
        # All start empty, so that they can hold each other, and so that a long chain needs no recursion.
        for each in new:
            if not isinstance(each, (*_IMMUTABLE, *_BUILT_WHOLE, types.FunctionType)):
                memo[id(each)] = _empty(each)
            if isinstance(each, types.SimpleNamespace):  # Its dict cannot be replaced, so that is the copy.
                memo[id(vars(each))] = quick[id(vars(each))] = vars(memo[id(each)])
                memo[id(vars(each))].update(vars(each))
        for each, unseeded in self._opaque:
            memo.update({id(PYTHON): PYTHON, id(NUMPY): NUMPY})  # SciPy's distributions hold one.
            try:
                own = memo[id(each)] = _copy_whole(each, memo)
            except Exception as error:  # Copying runs the object's own code.
                raise UncopyableError(f"{type(each).__module__}.{type(each).__qualname__}") from error
            if unseeded:
                reseed_from_system(own)
        for key, at, item in self._places:
            if key in quick:
                quick[key][at] = memo[id(item)] if id(item) in memo else self._of(item, memo)
        # Keys are hashed last, when they have their attributes.
        for each in sorted(new, key=_hashes_objects):
            self._fill(each, self._of(each, memo), memo)

    def is_intact(self, memo: Memo) -> bool:
        """Tell whether the copies in `memo` are still what they were made as."""

        def own(values: list[Any]) -> list[Any]:
            return [*map(memo.get, map(id, values), values)]

        def held(containers: list[Any]) -> list[Any]:
            return [
                *gc.get_referents(*containers),
                *itertools.chain(*(c for c in containers if type(c) is dict)),
            ]

        sets = [each for each in self._objects.values() if isinstance(each, set | frozenset)]
        quick = [each for each in self._quick.values() if type(each) is not set]
        others = [each for each in self._others if not isinstance(each, (set, frozenset, *_BUILT_WHOLE))]
        return (
            [*map(len, quick)] == [*map(len, own(quick))]
            and same_objects(own(held(quick)), held(own(quick)))
            and all({*map(id, own(items_of(each)))} == {*map(id, items_of(memo[id(each)]))} for each in sets)
            and all(same_objects(own(parts_of(each)), parts_of(memo[id(each)])) for each in others)
            and all(b"" != pickled(each) == pickled(memo[id(each)]) for each, _ in self._opaque)
            and all(
                is_unwritten(copy) or fingerprint(copy) == fingerprint(each)
                for each, copy in zip(self._arrays, own(self._arrays), strict=True)
            )
        )

    def _of(self, value: Any, memo: Memo) -> Any:
        """Return a value's copy. One that cannot start empty is built now."""
        if id(value) in memo or id(value) not in self._objects:
            return memo.get(id(value), value)
        cls, own = type(value), value
        if cls is types.FunctionType:
            cells = tuple(self._of(cell, memo) for cell in value.__closure__ or ())
            own = cls(value.__code__, value.__globals__, value.__name__, None, cells)
            own.__qualname__, own.__module__, own.__doc__ = (
                value.__qualname__,
                value.__module__,
                value.__doc__,
            )
        elif cls is types.MethodType:
            own = cls(self._of(value.__func__, memo), self._of(value.__self__, memo))
        elif cls is types.BuiltinFunctionType:
            own = getattr(self._of(value.__self__, memo), value.__name__)
        elif cls is functools.partial:
            own = cls(print)
        elif cls in VIEWS:
            own = VIEWS[cls](self._of(parts_of(value)[0], memo))
        elif base := next((each for each in _IMMUTABLE if isinstance(value, each)), None):
            items = [self._of(item, memo) for item in items_of(value)]
            own = base.__new__(cls, items if base in (tuple, frozenset) else base.__getnewargs__(value)[0])  # type: ignore
        memo[id(value)] = own
        return own

    def _fill(self, value: Any, own: Any, memo: Memo) -> None:
        cls, of = type(value), functools.partial(self._of, memo=memo)
        if cls is types.FunctionType:
            own.__defaults__, own.__kwdefaults__, own.__dict__ = map(of, parts_of(value)[:3])
        elif cls is functools.partial:
            own.__setstate__(tuple(map(of, parts_of(value))))
        elif cls is types.CellType:
            if (content := read(CELL.__get__, value)) is not MISSING:
                own.cell_contents = of(content)
        elif cls not in _BUILT_WHOLE:
            if isinstance(value, CONTAINERS):
                refill(own, [item if type(item) in ATOMS else of(item) for item in items_of(value)])
            if isinstance(value, collections.defaultdict):
                object.__setattr__(own, "default_factory", of(value.default_factory))
            for slot in slots_of(cls):
                if (content := read(slot.__get__, value)) is not MISSING:
                    slot.__set__(own, of(content))
            if own_dict(value) is not None and not isinstance(value, types.SimpleNamespace):
                object.__setattr__(own, "__dict__", of(own_dict(value)))


def _copy_whole(value: Any, memo: Memo) -> Any:
    if id(value) not in memo:
        if type(value) is weakref.WeakSet:  # A deep copy would report its dead to the original.
            return value.copy()
        pandas = sys.modules.get("pandas")
        if pandas and type(value) in (pandas.DataFrame, pandas.Series) and pandas.__version__ >= "3":
            return value.copy(deep=False)  # It copies on write.
    return copy.deepcopy(value, memo)


def refill(container: Any, items: list[Any]) -> None:
    """Replace a container's contents with what `items_of` gave. No method of a subclass is run."""
    base: Any = next(each for each in CONTAINERS if isinstance(container, each))
    base.clear(container)
    if base is collections.OrderedDict:
        for pair in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            base.__setitem__(container, *pair)
    elif base is dict:
        dict.update(container, zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
    else:
        (set.update if base is set else base.extend)(container, items)


def _hashes_objects(value: Any) -> bool:
    return isinstance(value, dict | set | frozenset) and not ATOMS.issuperset(map(type, _keys(value)))


def _keys(value: Any) -> list[Any]:
    return [*dict.keys(value)] if isinstance(value, dict) else items_of(value)


def _empty(value: Any) -> Any:
    if type(value) is types.CellType:
        return types.CellType()
    bases = (collections.defaultdict, *CONTAINERS, types.SimpleNamespace, object)
    own = next(base for base in bases if isinstance(value, base)).__new__(type(value))  # type: ignore
    if isinstance(value, collections.deque):
        collections.deque.__init__(own, (), value.maxlen)
    return own


def _same_view(view: np.ndarray, owner: np.ndarray) -> np.ndarray:
    offset = address_of(view) - address_of(owner_of(view))
    own = np.ndarray(
        view.shape, view.dtype, owner.reshape(-1, order="A").view(np.uint8), offset, view.strides
    )
    own.flags.writeable = view.flags.writeable
    return own
