"""Envs that take turns in one thread, each with its own global generators and variables in place."""

from __future__ import annotations

import contextlib
import importlib
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import FunctionType
from typing import Any

from zmqvec.isolation import generators
from zmqvec.isolation.caches import Cache
from zmqvec.isolation.callers import CallersValues
from zmqvec.isolation.copying import Copier, Memo, UncopyableError, refill
from zmqvec.isolation.generators import PYTHON, SeedsGiven
from zmqvec.isolation.imports import ImportWatcher
from zmqvec.isolation.memory import available_bytes
from zmqvec.isolation.objects import Graph, graph_of, is_atom, items_of
from zmqvec.isolation.packages import has_library_name, is_trusted
from zmqvec.isolation.pages import CopyOnWrite
from zmqvec.isolation.saving import (
    as_at_the_start,
    held_object,
    named_variables,
    place_variables,
    reset_variables,
    saved_variables,
)
from zmqvec.isolation.seeds import EnvSeeds
from zmqvec.isolation.settings import setting_of, settings_used
from zmqvec.isolation.sharing import DRAWS_DIFFER, Job, Loading, Recipe, Saving, SharedGenerators
from zmqvec.isolation.swapping import switch_memory, unchanged
from zmqvec.isolation.variables import Scope, Variable, can_watch
from zmqvec.isolation.walked import Walked
from zmqvec.protocol.pickles import C_CACHE

_BYTES_AN_ITEM = 40  # In a copy of a large container, roughly.


class Isolated(Walked):
    """A batch of one env leaves its state in place for good, and takes it out only to look at the baseline.

    Args:
        seeds: Which global generators were seeded while the factories were loaded.
    """

    def __init__(self, recipes: Sequence[Recipe], caller: CallersValues | None, seeds: SeedsGiven) -> None:
        self._env: int | None = None  # The env whose generators are in place.
        self._in_place = False  # Whether that env's variables are in place too.
        self._watched_env: int | None = None  # The env that is stepping without having been entered.
        self._thread = threading.current_thread()
        super().__init__(recipes, caller)
        self._seeds_given, self._memory = seeds, generators.global_memory()
        if not self._memory:
            self._found.add_doubt("runs where the global generators cannot be copied")
        self._states = [tuple(memoryview(bytearray(part)) for part in self._memory) for _ in recipes]
        self._gaussians: list[float | None] = [None] * self.size
        self._env_seeds = EnvSeeds(self.size, self._variables, self._found)
        self._settings: set[str] = set()
        self._caches: dict[int, tuple[Any, Cache]] = {}
        self._unplaced: list[dict[str, Any]] = [{} for _ in recipes]  # Restored before the walk found them.
        self._has_served = False

    # Taking turns.

    def turns(self, jobs: Iterable[Job], stepping: bool) -> Iterable[Job]:
        found = self._found
        if self.size == 1:
            return jobs
        if not stepping or self._variables.own or found.doubt or found.draws or found.may_draw:
            return self._turns(jobs, stepping)
        # Gymnasium's own envs change no variable.
        return self._quiet_turns(jobs) if found.in_envs else jobs

    def _quiet_turns(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Steps of envs that have nothing of their own yet, and so only need watching.

        An env that changes something, or imports, is entered after the fact. Its state was the baseline.
        """
        jobs = iter(jobs)
        try:
            for job in jobs:
                self._watched_env = job[1]
                yield job
                if self._in_place or not unchanged(self._marks):
                    break
            else:
                return
        finally:
            self._watched_env = None
        self._enter(job[1])
        self._leave()
        yield from self._turns(jobs, True)

    def _turns(self, jobs: Iterable[Job], stepping: bool) -> Iterator[Job]:
        memory, states, gaussians, own = self._memory, self._states, self._gaussians, self._variables.own
        found, last = self._found, None
        try:
            for job in jobs:
                env, marks = job[1], self._marks if stepping else self._all_marks
                if last is None or own or found.doubt or not unchanged(marks):
                    self._leave(stepping=stepping)
                    if found.doubt:
                        self.check()
                    self._enter(env)
                else:  # The usual case, in which only the generators differ between the two envs.
                    switch_memory(memory, states[last], states[env])
                    gaussians[last], PYTHON.gauss_next = PYTHON.gauss_next, gaussians[env]
                    self._env = env
                last = env
                yield job
        finally:
            self._leave(stepping=stepping)

    def _enter(self, env: int) -> None:
        if not self._in_place:
            switch_memory(self._memory, None, self._states[env])
            PYTHON.gauss_next = self._gaussians[env]
            for each in self._variables.own:
                each.exchange(env)
            self._env, self._in_place = env, True

    def _leave(self, *, stepping: bool = False) -> None:
        if (env := self._env) is not None:
            switch_memory(self._memory, self._states[env], None)
            self._gaussians[env] = PYTHON.gauss_next
            for each in self._variables.own:
                each.exchange(env)
            self._env, self._in_place = None, False
            if not unchanged(self._marks if stepping else self._all_marks):
                self._claim(env)

    @contextlib.contextmanager
    def _turn(self, env: int) -> Iterator[None]:
        """Have an env's state in place, also while it is in doubt."""
        self._enter(env)
        try:
            yield
        finally:
            if self.size > 1:
                self._leave()

    def detached(self, value: Any) -> Any:
        if (
            self.size == 1
            or is_atom(value)
            or callable(value)
            or not (self._found.in_envs or self._variables.own)
        ):
            return value
        objects = graph_of(value).objects
        if self._variables.changed_among(objects):
            with contextlib.suppress(UncopyableError):
                Copier(objects, CopyOnWrite([])).copy_into(memo := Memo())
                return memo[id(value)]
        return value

    def closing(self, jobs: Iterable[Job]) -> Iterator[Job]:
        for job in jobs:
            with self._turn(job[1]):
                yield job

    def _claim(self, env: int) -> None:
        self._variables.claim(env)
        self._walked()

    @contextlib.contextmanager
    def _common_changes(self) -> Iterator[None]:
        env = self._env if self._in_place else None
        if env is None:
            yield
            return
        self._variables.exchange(env)
        self._in_place = False
        try:
            yield
        finally:
            self._variables.exchange(env)
            self._in_place = True

    @contextlib.contextmanager
    def _baseline(self) -> Iterator[None]:
        env = self._env if self._in_place else None
        with self._common_changes():
            if env is not None and not unchanged(self._all_marks):
                self._claim(env)
            yield

    # What the walk finds.

    def _follow(self, scope: Scope, variable: Variable) -> Graph:
        variables = self._variables
        if scope.env is not None:
            return graph_of(variable.start)
        if variable.values is None and (start := self._for_baseline(variable.start)) is not variable.start:
            variable.put(start)
            scope.accept(variable)
        graph = self._with_visible_caches(variable.start)
        variable.objects = graph.objects
        if isinstance(scope.owner, ContextVar):  # No change to it would show.
            variables.make_own(variable)
        if can_watch(graph) and variables.copied.keys().isdisjoint(map(id, graph.objects)):
            variables.watch(graph.objects)
        elif id(variable.start) in variables.watched:
            self._found.add_doubt(f"has an import fill `{variable.name}` with too much to watch")
        elif variable.values is None:
            if graph.items * _BYTES_AN_ITEM * self.size > available_bytes():
                raise MemoryError(
                    f"each of {self.size} envs needs its own copy of `{variable.name}`, and those do not "
                    "fit in memory. Keep the data in NumPy arrays, or pass share=True if no env changes it"
                )
            try:
                variables.copy(variable)
            except UncopyableError as error:
                self._found.hide(f"keeps a {error} in `{variable.name}`")
        return graph

    def _with_visible_caches(self, value: Any) -> Graph:
        """Return a value's graph, after replacing the cached functions in its lists and dicts."""
        graph = graph_of(value)
        if not any(isinstance(each, C_CACHE) for each in graph.code):
            return graph
        for each in graph.objects:
            if isinstance(each, list | dict) and any(isinstance(item, C_CACHE) for item in items_of(each)):
                refill(each, [*map(self._for_baseline, items_of(each))])
        return graph_of(value)

    def _for_baseline(self, value: Any) -> Any:
        """Return what a variable is to hold in place of a cache, or of the copy that one env has imported."""
        if isinstance(value, staticmethod | classmethod | property):
            inner = value.fget if isinstance(value, property) else value.__func__
            if (own := self._for_baseline(inner)) is not inner:
                return value.getter(own) if isinstance(value, property) else type(value)(own)
        elif isinstance(value, C_CACHE) and type(value.__wrapped__) is FunctionType:
            if not is_trusted(value.__module__):
                return self._caches.setdefault(id(value), (value, Cache(value)))[1]
        elif self._env is not None and self._variables.copied:
            return self._variables.original_of(value, self._env)
        return value

    def _walked(self) -> None:
        walk, variables = self._walk, self._variables
        for name in settings_used(walk.found.uses):
            if (setting := setting_of(name)).name not in self._settings:
                self._settings.add(setting.name)
                variables.make_own(setting)
        self._env_seeds.follow_torch()
        for env, unplaced in enumerate(self._unplaced):
            if unplaced:
                place_variables(variables, walk.scopes, env, unplaced)
        super()._walked()

    @contextlib.contextmanager
    def _importing(self, spec: ModuleSpec) -> Iterator[None]:
        if threading.current_thread() is not self._thread:
            yield
            return
        if self._watched_env is not None:
            self._enter(self._watched_env)
        with self._baseline():
            self._doubt_import(spec)
        unseeded = SeedsGiven.unseeded()
        is_seeded = self._env is not None and len(unseeded) < 2
        drawing = self._drawing_once(spec) if is_seeded else contextlib.nullcontext()
        try:
            with super()._importing(spec), drawing:
                yield
        finally:
            if self._building:
                self._seeds_given.keep(unseeded)

    @contextlib.contextmanager
    def _drawing_once(self, spec: ModuleSpec) -> Iterator[None]:
        """Only the first env to import a module runs it, so what it draws would depend on the neighbours."""
        has_drawn = generators.watch_draws()
        with contextlib.closing(ImportWatcher(_undoing_draws, has_library_name)), _undoing_draws(spec):
            yield
        if has_drawn() and not is_trusted(spec.name):
            self._found.add_doubt(f"imports {spec.name}, which uses a global generator as it loads")

    def _doubt_import(self, spec: ModuleSpec) -> None:
        """A module that reads one env's variable as it is imported would serve all envs with that value."""
        own = [each for each in self._variables.own if isinstance(each, Variable) and not each.copier]
        if own and self._building and not is_trusted(spec.name) and hasattr(spec.loader, "get_code"):
            names = getattr(spec.loader.get_code(spec.name), "co_names", ())  # type: ignore[union-attr]
            for each in own:
                owner, _, key = each.name.partition(":")
                words = ("environ", "getenv") if owner == "os.environ" else (key.rpartition(".")[2],)
                if any(word in names for word in words):
                    self._found.add_doubt(f"sets `{each.name}` and then imports {spec.name}")

    # Building.

    @contextlib.contextmanager
    def building(self, env: int) -> Iterator[Recipe]:
        recipe = self._own_recipe(env)
        with self._turn(env):
            self._seeds_given.start_env()
            digest = generators.globals_digest()
            with self._traced(env):
                yield recipe
            if generators.globals_digest() == digest and not self._seeds_given.any:
                # A snapshot then needs only the seed.
                self._env_seeds.seed_python_and_numpy(env, secrets.randbits(128))

    def discard(self, env: int) -> None:
        with self._turn(env):
            self._named(env)
            self._reset_variables(env, as_at_the_start(self._variables, env), {})

    def as_one(self) -> None:
        self._enter(0)
        self.size = 1

    def check(self) -> None:
        if self._building and self.size > 1:
            doubt = self._found.beyond_turns(bool(self._variables.own), self._threads_before)
            if doubt:
                self._found.add_doubt(doubt)
        super().check()

    def begin(self) -> None:
        for env in range(self.size) if self._has_served else ():
            with self._turn(env):
                self.seed(env, secrets.randbits(128))
        self._has_served = True

    # Generators.

    def seed(self, env: int, seed: int) -> None:
        self._env_seeds.seed(env, seed)

    def generators_in_variables(self, env: int) -> dict[str, Any]:
        named = self._named(env)
        own = {id(each.holder) for each in self._variables.own if not isinstance(each, Variable)}
        return {
            name: each.get()
            for name, each in sorted(named.items())
            if each.values is not None or each.is_private or not own.isdisjoint(map(id, each.objects))
        }

    # Snapshots.

    def _named(self, env: int) -> dict[str, Variable]:
        """Return an env's variables by name, with all changes accounted for and each fingerprint taken."""
        with self._baseline():
            named = named_variables(self._walk.scopes, env)
            for variable in named.values():
                _ = variable.objects and variable.fingerprint
        return named

    def save(self, env: int) -> Saving:
        values, held = saved_variables(self._variables, self._named(env), env)
        own = self._env_seeds.save(env)
        return Saving({"variables": self._unplaced[env] | values, "generators": own}, held, None)

    def loading(self, env: int) -> Loading:
        named, memo = self._named(env), as_at_the_start(self._variables, env)

        def find(key: tuple[str, int, int]) -> Any:
            name, index, mark = key
            module = name.partition(":")[0]
            if name not in named and any(module == each for each, _ in self._walk.imports):
                importlib.import_module(module)  # The saved env had come to a function that imports it.
                named.update(self._named(env))
            return held_object(named.get(name), index, mark, memo)

        def apply(
            values: dict[str, Any], shared: SharedGenerators | None, restore: Callable[[], Any]
        ) -> None:
            if values.get("variables") is not None:
                self._reset_variables(env, memo, values["variables"])
            self._meet_env(env, [restore(), values.get("variables")], passing=True)
            self._env_seeds.load(env, values.get("generators"), shared)

        return Loading(apply, find, {"variables": {name: each.get() for name, each in named.items()}})

    def _reset_variables(self, env: int, memo: Memo, values: dict[str, Any]) -> None:
        with self._baseline():
            reset_variables(self._variables, env, memo)
            self._unplaced[env] = dict(values)
            if values:
                self._walked()

    def loaded(self, rows: Mapping[int, tuple[dict[str, Any], SharedGenerators | None]]) -> list[str]:
        return [DRAWS_DIFFER] * any(
            shared and shared.drawn and shared.size > 1 for _, shared in rows.values()
        )


@contextlib.contextmanager
def _undoing_draws(spec: ModuleSpec) -> Iterator[None]:
    """What a library draws as it is imported, as rich does, is no env's data."""
    before = generators.save_globals()
    yield
    if is_trusted(spec.name):
        generators.load_globals(before)
