"""Giving a fresh interpreter the variables that the caller of `make_vec` has changed.

While it builds its envs, a runner asks the caller about each variable that the walk finds, before any code
has read it. Only fingerprints travel, unless they differ. `Answers` is the caller's end, and `CallersValues`
the runner's.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import operator
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable
from multiprocessing.connection import Pipe
from types import FunctionType
from typing import Any

import numpy as np

from zmqvec.isolation.findings import Place, place_of
from zmqvec.isolation.fingerprints import fingerprint, fingerprints
from zmqvec.isolation.generators import seed_globals, torch_generator, watch_draws
from zmqvec.isolation.objects import (
    MISSING,
    VIEWS,
    Kind,
    graph_of,
    is_atom,
    is_tensor,
    items_of,
    kind_of,
    parts_of,
)
from zmqvec.isolation.packages import is_library, is_trusted
from zmqvec.isolation.variables import MOST_WATCHED_ITEMS, Address, Scope, contents_of
from zmqvec.isolation.walk import ALL, Named, Walk, data_keys, is_followed
from zmqvec.protocol import pickles
from zmqvec.protocol.messages import Refusal

Key = tuple[Address, str]  # A variable, in any process.
Wanted = dict[Address, list[str]]  # Of a class, and of a module with ALL, all variables are meant.
Marks = dict[Key, list[int]]

_IMPORT_SECONDS = 60.0
_ABSENT = fingerprints(MISSING, 0)


def _owner_at(address: Address) -> Any:
    module, qualified, cell = address
    try:
        owner: Any = (
            operator.attrgetter(qualified)(sys.modules[module]) if qualified else vars(sys.modules[module])
        )
        return owner.__closure__[owner.__code__.co_freevars.index(cell)] if cell else owner
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def _value_at(key: Key) -> Any:
    return contents_of(_owner_at(key[0])).get(key[1], MISSING)


def _marks_of(wanted: Wanted) -> Marks:
    marks: Marks = {}
    for address, keys in wanted.items():
        if (owner := _owner_at(address)) is not None:
            if isinstance(owner, type):
                keys = [*keys, *(key for key in vars(owner) if is_followed(owner, key))]
            elif ALL in keys and isinstance(owner, dict):
                keys = [*keys, *data_keys(owner)]
            contents = contents_of(owner)
            marks |= {
                (address, key): fingerprints(contents.get(key, MISSING), MOST_WATCHED_ITEMS) for key in keys
            }
    return marks


def _file_of(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file and os.path.realpath(file)


class Answers:
    """Each answer is kept, so that a runner which replaces another gets the values of the start."""

    def __init__(self) -> None:
        self._files: dict[str, str | None] = {}
        self._marks: Marks = {}
        self._values: dict[Key, Any] = {}
        self._pickles: dict[tuple[Key, ...], bytes | str] = {}

    def __call__(self, question: str, subject: Any) -> Any:
        if question == "files":
            return self._which_files(subject)
        return self._which_marks(subject) if question == "marks" else self._pickled(subject)

    def _which_files(self, modules: list[str]) -> dict[str, str | None]:
        return {name: self._files.setdefault(name, _file_of(name)) for name in modules}

    def _which_marks(self, wanted: Wanted) -> Marks:
        unknown = {
            at: new for at, keys in wanted.items() if (new := [k for k in keys if (at, k) not in self._marks])
        }
        for key, mark in _marks_of(unknown).items():
            self._marks.setdefault(key, mark)
            self._values.setdefault(key, _value_at(key))
        return {key: mark for key, mark in self._marks.items() if key[0] in wanted}

    def _pickled(self, keys: tuple[Key, ...]) -> bytes | str:
        """Return the pickle of these variables' values, or why there is none."""
        # An object that code compares by identity, as in `tile is WALL`, must stay the runner's own.
        others = {
            id(value): key for key, value in self._values.items() if key not in keys and _is_sentinel(value)
        }

        class Pickler(pickles.Pickler):
            def persistent_id(self, value: Any) -> Any:
                return "missing" if value is MISSING else others.get(id(value))

            def reducer_override(self, value: Any) -> Any:
                if type(value) in VIEWS:  # cloudpickle would give it a mapping of its own.
                    return VIEWS[type(value)], (*parts_of(value),)
                return super().reducer_override(value)

        if keys not in self._pickles:
            try:
                Pickler(file := io.BytesIO()).dump([_by_value(self._values[key], key) for key in keys])
                self._pickles[keys] = file.getvalue()
            except Exception as error:  # Pickling runs the objects' own code.
                self._pickles[keys] = str(error)
        return self._pickles[keys]


def _is_sentinel(value: Any) -> bool:
    plain = not is_atom(value) and not callable(value) and kind_of(value) is Kind.PLAIN
    return plain and type(value).__eq__ is vars(object)["__eq__"]


def _by_value(value: Any, key: Key) -> Any:
    """Return a function so that it is pickled whole. By its name, a patch would be what it has replaced."""
    if type(value) is not FunctionType or (value.__name__ != key[1] and not hasattr(value, "__wrapped__")):
        return value
    own = FunctionType(
        value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__
    )
    own.__qualname__, own.__kwdefaults__, own.__dict__ = value.__qualname__, value.__kwdefaults__, vars(value)
    return own


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, key: Any) -> Any:
        return MISSING if key == "missing" else _value_at(key)


class CallersValues:
    """Args:
    ask: Puts a question to the caller's `Answers`.
    may_fork: This process may be forked, to see what differs between any two imports.
    """

    def __init__(self, ask: Callable[[str, Any], Any], *, may_fork: bool) -> None:
        self._ask, self._may_fork = ask, may_fork
        self._files: dict[str, str | None] = {}  # The caller's, by module.

    def _ask_files(self, modules: Iterable[str]) -> list[str]:
        """Return those of the modules that were not asked about before."""
        if new := [name for name in dict.fromkeys(modules) if name not in self._files]:
            self._files |= self._ask("files", new)
        return new

    def import_loaded(self, modules: Iterable[str]) -> bool:
        """Import those that the caller has, since it may have changed them. Tell whether there was any."""
        new = self._ask_files(name for name in modules if name not in sys.modules and not is_library(name))
        for name in filter(self._files.get, new):
            with contextlib.suppress(Exception):  # The env's own import will report it.
                importlib.import_module(name)
        return any(map(self._files.get, new))

    def carry(self, named: Named, walk: Walk) -> Named:
        """Give variables the caller's values, and return those that only the caller had."""
        scopes = {scope.address: scope for scope, _ in named if scope.address}
        self._ask_files(address[0] for address in scopes)
        wanted: Wanted = {}
        for scope, key in named:
            if (
                scope.address
                and (file := self._files[scope.address[0]])
                and file == _file_of(scope.address[0])
            ):
                wanted.setdefault(scope.address, []).append(key)
        if not wanted:
            return []
        ours, theirs = _marks_of(wanted), self._ask("marks", wanted)
        whole = {at for at, keys in wanted.items() if ALL in keys or isinstance(scopes[at].owner, type)}
        is_new = {key for key in theirs if key not in ours and key[0] in whole}
        keys = [key for key in (*ours, *sorted(is_new)) if theirs.get(key, ours.get(key)) != ours.get(key)]
        # `if not READY: set_up(); READY = True` has not set up this process.
        keys = [key for key in keys if not (_place(key) in walk.found.latches and _value_at(key) is False)]
        # What an import draws is data. So if it draws, two with one seed tell what else differs.
        one, used_random = self._another_import(
            own_code := [key for key in keys if not is_trusted(key[0][0])]
        )
        other = self._another_import(own_code)[0] if used_random else ours
        unsteady = {key for key in one.keys() & other.keys() if _is_noise(theirs[key], one[key], other[key])}
        # A module may have been given a logger or a tracker that only the caller uses.
        optional = unsteady | {key for key in is_new if isinstance(scopes[key[0]].owner, dict)}
        values = self._values(keys, scopes, walk, optional)
        keys = [key for key in values if not (key in unsteady and _is_like(values[key], _value_at(key)))]
        for address, name in keys:
            variable = (scope := scopes[address]).variable(name)
            variable.put(value := values[address, name])
            scope.accept(variable)
            variable.is_drawn = one.get((address, name)) not in (None, ours.get((address, name), _ABSENT))
            if (
                kind_of(value) is Kind.CODE
                and fingerprints(value, MOST_WATCHED_ITEMS) != theirs[address, name]
            ):
                raise _refusal(variable.name, "it has the name of what it replaces")
        return [(scopes[key[0]], key[1]) for key in keys if key in is_new]

    def _values(
        self, keys: list[Key], scopes: dict[Address, Scope], walk: Walk, optional: set[Key]
    ) -> dict[Key, Any]:
        """Fetch values in one pickle, so that what they share stays shared."""
        if not keys:
            return {}
        try:
            if isinstance(answer := self._ask("values", tuple(keys)), str):
                raise pickle.PicklingError(answer)
            return dict(zip(keys, _Unpickler(io.BytesIO(answer)).load(), strict=True))
        except Exception as error:  # Unpickling runs the objects' own code.
            if len(keys) > 1:
                singly = (self._values([each], scopes, walk, optional) for each in keys)
                return {key: value for each in singly for key, value in each.items()}
            own = _value_at(keys[0])
            # An env that ran in the caller has made it, and these envs will make their own.
            is_made = _place(keys[0]) in walk.found.written and (
                own is None or own is MISSING or _is_empty(own)
            )
            if is_made or keys[0] in optional:
                return {}
            raise _refusal(scopes[keys[0][0]].label + keys[0][1], str(error)) from error

    def _another_import(self, keys: list[Key]) -> tuple[Marks, bool]:
        """Import in a fork. Return the fingerprints (none if that fails) and whether it used randomness."""
        if not (keys and self._may_fork):
            return {}, False
        ours, theirs = Pipe(duplex=False)
        if (pid := os.fork()) == 0:
            try:
                theirs.send(self._import_again(keys))
            finally:
                os._exit(0)
        try:
            theirs.close()
            return ours.recv() if ours.poll(_IMPORT_SECONDS) else ({}, False)
        except EOFError:
            return {}, False
        finally:
            ours.close()
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _import_again(self, keys: list[Key]) -> tuple[Marks, bool]:
        with open(os.devnull, "w") as nothing:
            os.dup2(nothing.fileno(), 1)
            os.dup2(nothing.fileno(), 2)
        sys.meta_path[:] = [each for each in sys.meta_path if not type(each).__module__.startswith("zmqvec.")]
        seed_globals(0)
        if torch := torch_generator():
            torch.manual_seed(0)
        has_drawn = watch_draws()
        modules = [
            name
            for name, file in self._files.items()
            if file and name in sys.modules and not is_trusted(name)
        ]
        for name in modules:
            del sys.modules[name]
        for name in modules:
            importlib.import_module(name)
        wanted: Wanted = {}
        for address, key in keys:
            wanted.setdefault(address, []).append(key)
        return _marks_of(wanted), has_drawn()


def _place(key: Key) -> Place:
    return place_of(_owner_at(key[0]), key[1])


def _is_noise(theirs: list[int], one: list[int], other: list[int]) -> bool:
    """Tell whether the caller's value differs from an import's only in parts that two imports disagree on."""
    if not len(theirs) == len(one) == len(other):
        return len(one) != len(other)
    return one != other and all(
        a != b or a == caller for caller, a, b in zip(theirs, one, other, strict=True)
    )


def _is_like(value: Any, own: Any) -> bool:
    """Tell whether a value might be another import's time, path or handle, rather than data or a choice."""

    def outline(whole: Any) -> list[int]:
        """Numbers and texts may differ by two in length. Arrays, by their fingerprints, must be equal."""
        objects = graph_of([whole]).objects
        parts = (part for each in objects if kind_of(each) is Kind.PLAIN for part in parts_of(each))
        return [
            *(len(ascii(part)) for part in parts if type(part) in (int, str)),
            *(fingerprint(each) for each in objects if type(each) is np.ndarray or is_tensor(each)),
        ]

    return all(abs(a - b) <= 2 for a, b in zip(outline(value), outline(own), strict=False))


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | list | set) and not items_of(value)


def _refusal(name: str, cause: str) -> Refusal:
    return Refusal(
        "unsupported",
        f"this program has changed `{name}`, which the env uses, and its value cannot be sent to the env's "
        f"process: {cause}. Pass inherit=True to start the envs from a fork of this process",
    )
