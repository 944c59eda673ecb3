"""What `Isolated` and `Threaded` have in common: walking code before it runs, and copying factories."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from zmqvec.isolation.callers import CallersValues
from zmqvec.isolation.copying import UncopyableError
from zmqvec.isolation.generators import is_unseeded, reseed_from_system
from zmqvec.isolation.imports import ImportWatcher, untraced, watch_import_module
from zmqvec.isolation.objects import Graph, graph_of
from zmqvec.isolation.packages import is_trusted
from zmqvec.isolation.pages import CopyOnWrite, move_to_files
from zmqvec.isolation.sharing import Doubt, Recipe, Sharing
from zmqvec.isolation.variables import Scope, Variable, Variables, is_env
from zmqvec.isolation.walk import Walk

# Constructors are traced for this many calls in all, which takes some 30 ms. A class that is only looked up
# later than that is walked when its env is built.
_TRACED_CALLS = 60_000


class Walked(Sharing):
    """Args:
    caller: Gives the variables the values that they have in the program that called `make_vec`.
    """

    def __init__(self, recipes: Sequence[Recipe], caller: CallersValues | None) -> None:
        super().__init__(recipes)
        self._variables, self._caller = Variables(self.size), caller
        self._walk = Walk(
            self._follow, lambda named: self._caller.carry(named, self._walk) if self._caller else []
        )
        self._found = self._walk.found
        self._lock, self._building, self._is_walking = threading.RLock(), True, False
        self._calls_left, self._met = _TRACED_CALLS, set[object]()
        self._threads_before = set(threading.enumerate())
        self._marks = self._all_marks = self._variables.marks(trusted=True)
        self._watcher = ImportWatcher(self._importing)

    def start(self) -> None:
        """Walk what can be reached before any factory runs."""
        targets = {id(target): target for target, _ in self._recipes}.values()
        creators = [_creator_of(target) for target in targets]
        self._walk.meet([creators, [own for _, own in self._recipes]], "its factory", is_factory=True)
        self._run_walk()

    def _follow(self, scope: Scope, variable: Variable) -> Graph:
        raise NotImplementedError

    def _baseline(self) -> contextlib.AbstractContextManager[Any]:
        """Have the baseline in place, with all that has changed until now accounted for."""
        raise NotImplementedError

    def _run_walk(self) -> None:
        walk, variables = self._walk, self._variables
        with self._lock:
            if self._is_walking or not walk.has_work:  # The walk itself may import, and then goes on anyway.
                return
            self._is_walking = True
            try:
                with self._baseline(), untraced():
                    walk.run()
                    while self._caller and self._caller.import_loaded(name for name, _ in walk.imports):
                        walk.run()
                    variables.add_scopes(walk.scopes)
                    self._walked()
            finally:
                self._is_walking = False

    def _walked(self) -> None:
        """Act on what the walk has found, while the baseline is in place."""
        self._all_marks = self._variables.marks(trusted=True)
        self._marks = self._all_marks if self._found.writes else self._variables.marks(trusted=False)
        if self._found.imports_by_name:
            watch_import_module(self._looked_up)

    # Building.

    def _known(self) -> set[object]:
        return {*self._variables.watched, *self._variables.copied}

    def _own_recipe(self, env: int) -> Recipe:
        """Return a copy of an env's factory and arguments. It shares only what all envs can reach anyway."""
        recipe, memo = self._recipes[env], self._variables.memos[env]

        def objects(value: Any) -> list[Any]:
            return graph_of(value, closures=True, known={*self._known(), *self._walk.seen}).objects

        if self.size == 1 and not memo:
            for each in filter(is_unseeded, objects(recipe)):
                reseed_from_system(each)
            return recipe
        if self._pages is None:
            self._pages = CopyOnWrite(objects(self._recipes))
        own = dict(memo)  # What the factory's copies need is theirs to hold.
        try:
            target, kwargs = (self._copy(each, own, lambda: objects(each)) for each in recipe)  # noqa: B023
        except UncopyableError as error:
            self._found.add_doubt(f"is given a {error}, which cannot be copied")
            return recipe
        return target, kwargs

    @contextlib.contextmanager
    def _traced(self, env: int) -> Iterator[None]:
        """Walk each function and class that a factory comes to, in whatever way, before it runs."""

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            self._calls_left -= 1
            if self._calls_left < 0:
                sys.settrace(before)
            elif event == "return":
                modules.pop()
            elif event == "call" and frame.f_code.co_name == "<module>":  # Its variables are yet to be made.
                modules.append(frame)
                frame.f_trace_lines = False
                return trace
            elif not modules and self._walk.meet_frame(frame, env):
                self._run_walk()
            return None

        modules: list[FrameType] = []
        before, key = sys.gettrace(), tuple(map(id, self._recipes[env]))
        if key not in self._met and self._calls_left > 0:
            sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(before)

    def built(self, env: int, instance: Any) -> None:
        with self._lock, untraced():
            layers = [instance]
            while is_env(inner := getattr(layers[-1], "__dict__", {}).get("env")) and len(layers) < 100:
                layers.append(inner)
            keys = {tuple(map(id, self._recipes[env])), tuple(map(type, layers))}
            if not keys <= self._met:
                self._met |= keys
                self._meet_env(env, instance)

    def _meet_env(self, env: int, instance: Any, *, passing: bool = False) -> None:
        known = {*self._known(), *map(id, self._variables.memos[env].values())}
        self._walk.meet(instance, "one of its attributes", env=env, known=known, passing=passing)
        self._run_walk()

    def finish_building(self) -> None:
        super().finish_building()
        self._building, self._caller = False, None

    @property
    def alone(self) -> Doubt | None:  # type: ignore[override]
        return Doubt(self._found.doubt) if self._found.doubt else None

    def check(self) -> None:
        if self.size > 1 and (doubt := self.alone):
            raise doubt

    # Running.

    def meet(self, value: Any) -> None:
        self._walk.meet(value, "a value that it was sent", passing=True)
        self._run_walk()

    @contextlib.contextmanager
    def _importing(self, spec: ModuleSpec) -> Iterator[None]:
        """A module is imported once, for all envs. So what its import changes belongs to the baseline."""
        with untraced():
            try:
                yield
            finally:
                with self._lock, self._common_changes():
                    self._accept_changes()
                    self._walk.meet_imports()
                    if self._found.imports_by_name and not (self._building or is_trusted(spec.name)):
                        self._walk.meet(sys.modules.get(spec.name), "a module that it imports")
                self._run_walk()

    def _looked_up(self, module: ModuleType, asker: str) -> None:
        """Treat a module that an env gets by a computed name as if this had loaded it."""
        if not (self._building or id(module) in self._walk.seen or is_trusted(asker)):
            spec = getattr(module, "__spec__", None)
            if spec and not (is_trusted(spec.name) or self._watcher.is_importing):
                with self._importing(spec):
                    pass

    def _common_changes(self) -> contextlib.AbstractContextManager[Any]:
        """Have the baseline in place, but for the changes that no env is to own."""
        return contextlib.nullcontext()

    def _accept_changes(self) -> None:
        variables, contents = self._variables.changes()
        for scope, variable in variables:
            scope.accept(variable)
        for each in contents:
            each.baseline = each.now()
        changed, again = {id(each.holder) for each in contents}, {id(each) for _, each in variables}
        named = [(scope, each) for scope in self._walk.scopes for each in scope.variables.values()]
        for scope, variable in named:
            if id(variable) in again or not changed.isdisjoint(map(id, variable.objects)):
                vars(variable).pop("fingerprint", None)
                self._walk.follow(scope, variable)
        self._variables.add_scopes(self._walk.scopes)
        self._walked()

    def hidden_state(self, instance: Any) -> str | None:
        return None if self._found.has_hooks else self._found.hidden


def hold_arrays_once(targets: list[Any]) -> None:
    """Before runners are forked from this process, move the large arrays that they will copy to files."""

    def follow(_: Scope, variable: Variable) -> Graph:
        move_to_files((graph := graph_of(variable.start)).objects)
        return graph

    move_to_files(graph_of(targets, closures=True).objects)
    (walk := Walk(follow)).meet(targets, "its factory")
    walk.run()


def _creator_of(target: Any) -> Callable[..., Any] | None:
    """Return the class or the function that a registered id stands for."""
    if not isinstance(target, str):
        return target
    entry = gym.registry[target].entry_point if target in gym.registry else None
    with contextlib.suppress(Exception):  # `gymnasium.make` will report it.
        return load_env_creator(entry) if isinstance(entry, str) else entry
    return None
