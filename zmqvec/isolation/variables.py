"""The variables that a batch's envs can reach, and each env's own version of those that have changed.

Between two calls the process holds the *baseline*: what every env would find in a new process. `exchange`
puts one env's versions in its place, and a second `exchange` takes them out again. Anything else that differs
from the baseline after a call was changed by that call, and `claim` makes it the env's own from then on.

A small variable is *watched*, object by object, and exchanged in place so that aliases hold. One that would
be too slow to compare, or whose state cannot be seen, is *copied* for each env at the start.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import types
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from zmqvec.isolation.copying import Copier, Memo, refill
from zmqvec.isolation.fingerprints import fingerprint
from zmqvec.isolation.objects import (
    CELL,
    CONTAINERS,
    MISSING,
    Graph,
    Kind,
    items_of,
    kind_of,
    owner_of,
    read,
    same_objects,
    slots_of,
)
from zmqvec.isolation.swapping import Marks, swap_contents

Address = tuple[
    str, str, str
]  # A module, a qualified name in it or none, and a variable of that closure or none.

MOST_WATCHED_ITEMS = 2000
MOST_WATCHED_BYTES = 8192


class Variable:
    """One place that holds a value. MISSING stands for none.

    Attributes:
        start: Its value in the baseline.
        objects: What that value consists of, once the walk has followed it.
        values: By env, once it is each env's own. For the env that is running, it holds the baseline's.
    """

    def __init__(self, name: str, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        self.name, self.get, self.put = name, get, put
        self.start = get()
        self.objects: list[Any] = []
        self.values: list[Any] | None = None
        self.copier: Copier | None = None
        self.is_private = False  # Only one env can reach it, so it is never exchanged.
        self.is_drawn = False  # Each import gives it another value, so a snapshot must hold this one.

    def exchange(self, env: int) -> None:
        values: Any = self.values
        value, values[env] = values[env], self.get()
        if value is not values[env]:
            self.put(value)

    @functools.cached_property
    def fingerprint(self) -> int:
        """That of `start`. Ask while the baseline is in place."""
        return fingerprint(self.start)


class Scope:
    """The variables of one module, class, function or other owner.

    Attributes:
        holder: What shows the garbage collector all of their values.
        address: By which another process finds the owner, if it can.
        trusted: It is Gymnasium's, so a step changes it only if the user's code writes to what it shares.
        env: The one env that can reach it, if its factory made it.
    """

    def __init__(self, label: str, owner: Any, address: Address | None = None) -> None:
        self.label, self.owner, self.address = label, owner, address
        self.holder = _holder_of(owner)
        self.trusted = False
        self.env: int | None = None
        self.variables: dict[str, Variable] = {}
        self.baseline = dict(contents_of(owner))

    def variable(self, key: str) -> Variable:
        if key not in self.variables:
            live, put = contents_of(self.owner), functools.partial(_put, self.owner, key)
            get: Callable[[], Any] = functools.partial(live.get, key, MISSING)
            if type(live) is _Copy:
                get = lambda: contents_of(self.owner).get(key, MISSING)  # noqa: E731
            self.variables[key] = Variable(f"{self.label}{key}", get, put)
            self.variables[key].start = self.baseline.get(key, MISSING)
            self.variables[key].is_private = self.env is not None
        return self.variables[key]

    def changed(self) -> list[Variable]:
        now, before = contents_of(self.owner), self.baseline
        keys = [key for key in {**before, **now} if now.get(key, MISSING) is not before.get(key, MISSING)]
        return [self.variable(key) for key in keys]

    def accept(self, variable: Variable) -> None:
        """Make a variable's present value part of the baseline."""
        variable.start = variable.get()
        vars(variable).pop("fingerprint", None)
        self.baseline[next(key for key, each in self.variables.items() if each is variable)] = variable.start


class _Copy(dict[str, Any]):
    """Variables as they were at one moment, of an owner that keeps them in no dict."""


def contents_of(owner: Any) -> Mapping[Any, Any]:
    """Return the variables of a module's dict, a class, a function, a closure's cell or `os.environ`."""
    if isinstance(owner, dict):
        return owner
    if owner is os.environ:
        return _Environ()
    if isinstance(owner, type):
        return vars(owner)
    if isinstance(owner, types.CellType):
        return _Copy({"": read(CELL.__get__, owner)})
    if isinstance(owner, ContextVar):
        return _Copy({"": owner.get()})
    if isinstance(owner, types.FunctionType):
        return _Copy(vars(owner), __defaults__=owner.__defaults__, __kwdefaults__=owner.__kwdefaults__)
    return _Copy({slot.__name__: read(slot.__get__, owner) for slot in slots_of(type(owner))})


class _Environ(Mapping[Any, Any]):
    """`os.environ` makes a new string for each look, so this gives the objects that it stores."""

    def __getitem__(self, key: str) -> Any:
        return os.environ._data[os.environ.encodekey(key)]  # type: ignore[attr-defined]

    def __iter__(self) -> Any:
        return iter(os.environ)

    def __len__(self) -> int:
        return len(os.environ)


def _holder_of(owner: Any) -> Any:
    if isinstance(owner, type):
        return gc.get_referents(vars(owner))[0]
    if isinstance(owner, types.FunctionType):
        return vars(owner)
    return os.environ._data if owner is os.environ else owner  # type: ignore[attr-defined]


def _put(owner: Any, key: str, value: Any) -> None:
    if isinstance(owner, dict) or owner is os.environ:
        if value is MISSING:
            owner.pop(key, None)
        elif owner is os.environ:
            owner[key] = os.fsdecode(value)
            vars(owner)["_data"][os.environ.encodekey(key)] = value
        else:
            owner[key] = value
        return
    if isinstance(owner, ContextVar):
        owner.set(value)
        return
    base: Any = type if isinstance(owner, type) else object
    if value is not MISSING:
        base.__setattr__(owner, key or "cell_contents", value)
    else:
        with contextlib.suppress(AttributeError, ValueError):
            base.__delattr__(owner, key or "cell_contents")


class Contents:
    """What one watched container or array holds.

    Attributes:
        shadows: By env, once it is each env's own: a container of the same kind, or an array's bytes.
    """

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.memory = (
            holder.reshape(-1, order="A").view(np.uint8).data if type(holder) is np.ndarray else None
        )
        self.baseline = self.now()
        self.shadows: list[Any] | None = None

    def now(self) -> Any:
        return items_of(self.holder) if self.memory is None else bytes(self.memory)

    def is_changed(self) -> bool:
        now = self.now()
        if self.memory is not None:
            return bool(now != self.baseline)
        if isinstance(self.holder, set):  # Filling a set again may change its order.
            return {*map(id, now)} != {*map(id, self.baseline)}
        return not same_objects(now, self.baseline)

    def shadow(self) -> Any:
        """Return the baseline as an item of `shadows`."""
        if self.memory is not None:
            return self.baseline
        own: Any = next(base for base in CONTAINERS if isinstance(self.holder, base))()
        refill(own, self.baseline)
        return own

    def exchange(self, env: int) -> None:
        shadows: Any = self.shadows
        if self.memory is None:
            swap_contents(self.holder, shadows[env])
        else:
            own, shadows[env] = shadows[env], bytes(self.memory)
            self.memory[:] = own


def can_watch(graph: Graph) -> bool:
    """Tell whether a value is quick to compare after each call, and shows all its state."""
    arrays = {id(owner_of(each)): owner_of(each) for each in graph.objects if type(each) is np.ndarray}
    return (
        graph.items <= MOST_WATCHED_ITEMS
        and sum(each.nbytes for each in arrays.values()) <= MOST_WATCHED_BYTES
        and all(each.flags.forc for each in arrays.values())
        # Two factories that return one env must not get one object, even with its attributes exchanged.
        and not any(kind_of(each) is Kind.OPAQUE or is_env(each) for each in graph.objects)
    )


def is_env(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


class Variables:
    """All that is watched or copied for a batch of `size` envs.

    Attributes:
        own: What `exchange` must exchange.
        memos: For each env, its copies of the objects of copied variables.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.scopes: list[Scope] = []
        self.contents: dict[int, Contents] = {}
        self.watched: dict[int, Any] = {}  # By `id`, the objects that all envs go on sharing.
        self.copied: dict[int, Any] = {}  # Likewise the originals of which each env has a copy.
        self.own: list[Variable | Contents] = []
        self.memos: list[Memo] = [{} for _ in range(size)]
        self._scopes_added = 0

    def add_scopes(self, scopes: list[Scope]) -> None:
        """Take the walk's list of scopes, which only grows."""
        for scope in scopes[self._scopes_added :]:
            self.scopes.append(scope)
            if scope.env is None:
                self.watched[id(scope.owner)] = (
                    scope.owner
                )  # A factory may have the same cell in its closure.
        self._scopes_added = len(scopes)

    def original_of(self, value: Any, env: int) -> Any:
        """Return the baseline's value if this is an env's copy of it, and otherwise `value`."""
        starts = (each.start for each in self.own if isinstance(each, Variable) and each.copier)
        return next((start for start in starts if self.memos[env].get(id(start)) is value), value)

    def watch(self, objects: list[Any]) -> None:
        for each in objects:
            if id(each) not in self.watched:
                self.watched[id(each)] = each
                if isinstance(each, CONTAINERS) or (type(each) is np.ndarray and owner_of(each) is each):
                    self.contents[id(each)] = Contents(each)
                if type(each) is types.CellType or (kind_of(each) is Kind.PLAIN and slots_of(type(each))):
                    self.scopes.append(Scope("", each))

    def copy(self, variable: Variable) -> None:
        """Give each env a copy of a variable's value. Raises UncopyableError."""
        objects = [each for each in variable.objects if id(each) not in self.watched]
        variable.copier = Copier(objects)
        for memo in self.memos:
            variable.copier.copy_into(memo)
        self.copied.update({id(each): each for each in objects})
        self.make_own(variable)[:] = [memo.get(id(variable.start), variable.start) for memo in self.memos]

    def make_own(self, variable: Variable) -> list[Any]:
        if variable.values is None:
            variable.values = [variable.start] * self.size
            self.own.append(variable)
        return variable.values

    def exchange(self, env: int) -> None:
        for each in self.own:
            each.exchange(env)

    def marks(self, *, trusted: bool) -> Marks:
        """Mark the baseline, with or without the trusted scopes."""
        scopes = [each for each in self.scopes if each.env is None and (trusted or not each.trusted)]
        shared = [each for each in self.contents.values() if each.shadows is None]
        containers = [each.holder for each in shared if each.memory is None]
        return Marks.of(
            [*(scope.holder for scope in scopes), *containers],
            [each for each in containers if isinstance(each, dict)],
            [each.memory for each in shared if each.memory is not None],
        )

    def changes(self) -> tuple[list[tuple[Scope, Variable]], list[Contents]]:
        """Return what is not yet each env's own, and differs from the baseline."""
        variables = [(scope, each) for scope in self.scopes if scope.env is None for each in scope.changed()]
        for scope, each in variables:
            if _is_pythons(each):
                scope.accept(each)
        return (
            [
                (scope, each)
                for scope, each in variables
                if each.values is None and each.get() is not each.start
            ],
            [each for each in self.contents.values() if each.shadows is None and each.is_changed()],
        )

    def changed_among(self, objects: list[Any]) -> bool:
        """Tell whether any of these is watched, and now holds something else than in the baseline."""
        ids = self.watched.keys() & map(id, objects)
        return any(self.contents[key].is_changed() for key in ids & self.contents.keys()) or any(
            scope.changed() for scope in self.scopes if ids and not scope.label and id(scope.owner) in ids
        )

    def claim(self, env: int) -> None:
        """Make all that has changed this env's own, and put the baseline back."""
        variables, contents = self.changes()
        for _, variable in variables:
            self.make_own(variable)
            variable.exchange(env)
        for each in contents:
            each.shadows = [each.shadow() for _ in range(self.size)]
            each.exchange(env)
            self.own.append(each)


def _is_pythons(variable: Variable) -> bool:
    """Tell a change that the interpreter makes by itself, such as a submodule that appears in its package."""
    key = variable.name.rpartition(":")[2].rpartition(".")[2]
    if variable.values is not None:
        return False
    if isinstance(variable.get(), types.ModuleType):
        return variable.start is MISSING
    return key in _BOOKKEEPING


_BOOKKEEPING = {
    "__warningregistry__",
    "__slotnames__",
    "__annotate_func__",
    "__annotations__",
    "__annotations_cache__",
    "__builtins__",
}
