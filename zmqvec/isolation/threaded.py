"""Envs in several threads at once. Nothing can be exchanged for them, so they must change nothing shared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from zmqvec.isolation.objects import Graph, Kind, graph_of, kind_of
from zmqvec.isolation.packages import package_of
from zmqvec.isolation.settings import settings_used
from zmqvec.isolation.sharing import Doubt, Job, Recipe
from zmqvec.isolation.swapping import unchanged
from zmqvec.isolation.variables import MOST_WATCHED_BYTES, Scope, Variable, is_env
from zmqvec.isolation.walked import Walked

_TABLES = (
    "pandas",
    "polars",
    "pyarrow",
    "scipy",
    "torch",
    "xarray",
)  # Their objects are taken for constants.


class Threaded(Walked):
    _changes: str | None = None  # What an env changes, or may.
    _seeded_space: str | None = None  # A shared space has a generator, which only `sample` changes.
    _is_closing = False

    def _follow(self, scope: Scope, variable: Variable) -> Graph:
        graph = graph_of(variable.start)
        if scope.env is not None:
            return graph
        variable.objects = []
        of_spaces = {id(vars(each).get("_np_random")) for each in graph.objects if isinstance(each, Space)}
        for each in graph.objects:
            if id(each) in of_spaces:
                self._seeded_space = f"may sample from `{variable.name}`"
            elif is_env(each) or (
                kind_of(each) is Kind.OPAQUE and package_of(type(each).__module__) not in _TABLES
            ):
                self._changes = self._changes or f"shares a {type(each).__name__} through `{variable.name}`"
            if type(each) is np.ndarray and (each.nbytes > MOST_WATCHED_BYTES or not each.flags.forc):
                each.flags.writeable = False
            else:
                variable.objects.append(each)
        self._variables.watch(variable.objects)
        return graph

    def _baseline(self) -> contextlib.AbstractContextManager[Any]:
        self._note_changes()
        return contextlib.nullcontext()

    def _note_changes(self) -> None:
        if self._changes or unchanged(self._all_marks):
            return
        variables, contents = self._variables.changes()
        holders = {id(each.holder) for each in contents}
        named = [each for scope in self._walk.scopes for each in scope.variables.values()]
        changed = [each for _, each in variables] + [
            each for each in named if holders & {*map(id, each.objects)}
        ]
        self._changes = f"changes `{changed[0].name}`" if changed else None
        self._walked()

    @contextlib.contextmanager
    def _importing(self, spec: Any) -> Iterator[None]:
        with self._lock:
            self._note_changes()
        with super()._importing(spec):
            yield

    @contextlib.contextmanager
    def building(self, env: int) -> Iterator[Recipe]:
        with self._lock:
            recipe = self._own_recipe(env)
        with self._traced(env):
            yield recipe

    @property
    def alone(self) -> Doubt | None:  # type: ignore[override]
        setting = next((f"calls {name}" for name in settings_used(self._found.uses)), None)
        sampled = self._seeded_space if "sample" in self._found.names else None
        cause = self._changes or self._found.draws or self._found.writes or setting or sampled
        return super().alone or (Doubt(f"{cause}, and runs in threads", lasting=False) if cause else None)

    def as_one(self) -> None:
        self.size = 1

    def check(self) -> None:
        with self._lock:
            self._note_changes()
        super().check()

    def closing(self, jobs: Iterable[Job]) -> Iterable[Job]:
        self._is_closing = True
        return jobs

    def after_threads(self) -> None:
        if not (self._building or self._is_closing):
            self.check()
