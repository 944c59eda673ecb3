"""What a batch asks of isolation, and the answers under `share=True`, which keeps nothing apart."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from zmqvec.isolation import generators
from zmqvec.isolation.copying import Copier, Memo, UncopyableError
from zmqvec.isolation.memory import room_for_processes
from zmqvec.isolation.objects import graph_of
from zmqvec.isolation.pages import CopyOnWrite
from zmqvec.isolation.walk import Walk
from zmqvec.protocol.pickles import is_large

Job = tuple[int, int, Any]  # The row, the env's number and its argument.
Recipe = tuple[Any, dict[str, Any]]  # What an env is built from, and its arguments.


class Doubt(Exception):
    """Envs cannot be kept apart in one process.

    Attributes:
        cause: The end of a sentence that starts with "it", the env.
        lasting: It holds for this env whoever opens it, and not only with `threads`.
    """

    def __init__(self, cause: str, *, lasting: bool = True) -> None:
        super().__init__(
            f"the env cannot share a process with others, since it {cause}. Give each env a process with "
            "processes=num_envs, or pass share=True if they may share all their state"
        )
        self.cause, self.lasting = cause, lasting

    def report(self) -> dict[str, Any]:
        """Return the protocol's field `alone`."""
        return {"cause": f"it {self.cause}", "max_batches": room_for_processes(), "lasting": self.lasting}


class SharedGenerators(NamedTuple):
    """The global generators of a process whose envs shared them, in one env's snapshot."""

    state: bytes
    drawn: bool  # Its envs had used them.
    env: int  # The env's number in its batch,
    size: int  # and how many that had.

    def own_seed(self) -> int:
        return xxhash.xxh3_128_intdigest(self.state, self.env)


class Saving(NamedTuple):
    """One env's part of the process, for its snapshot."""

    values: dict[str, Any]  # To capture with the env.
    held: Mapping[int, Any]  # A key for each object of a variable that is as it was, by `id`.
    shared: SharedGenerators | None


class Loading(NamedTuple):
    """The way to put one env's part of the process back. Nothing changes before `apply`."""

    # Takes `Saving.values` and `Saving.shared`, and a function that restores the env itself and returns it.
    apply: Callable[[dict[str, Any], SharedGenerators | None, Callable[[], Any]], Any]
    find: Callable[[Any], Any] | None = None  # Returns the object for a key of `Saving.held`, or MISSING.
    twin: dict[str, Any] | None = None  # What `Saving.values` would be now, had all variables changed.


class Sharing:
    """The envs share the process and all its state. `Isolated` and `Threaded` keep them apart.

    Args:
        in_caller: The process is the user's own, so its global generators are left alone.
    """

    alone: Doubt | None = None  # Why the batch's envs need a process each, if they do.

    def __init__(self, recipes: Sequence[Recipe], *, in_caller: bool = False) -> None:
        self.size, self._recipes, self._in_caller = len(recipes), recipes, in_caller
        self._pages: CopyOnWrite | None = None
        self._copiers: dict[int, Copier] = {}
        self._as_seeded = 0 if in_caller else generators.globals_digest()
        self._engines, self._walked_classes = Walk(), set[type]()

    # Building.

    def start(self) -> None:
        """Call this once, before any env is built."""

    @contextlib.contextmanager
    def building(self, env: int) -> Iterator[Recipe]:
        """Give what to build one env from. Build it inside, and pass it to `built` there."""
        target, kwargs = self._recipes[env]
        if self._pages is None:
            self._pages = CopyOnWrite(graph_of([own for _, own in self._recipes]).objects, lasting=False)
        own, memo = dict(kwargs), Memo()
        for name, value in kwargs.items():
            if hasattr(value, "nbytes") or not is_large(value):
                with contextlib.suppress(UncopyableError):
                    own[name] = self._copy(value, memo, lambda: graph_of(value).objects)  # noqa: B023
        yield target, own

    def _copy(self, value: Any, memo: Memo, objects: Callable[[], list[Any]]) -> Any:
        if id(value) not in self._copiers:
            self._copiers[id(value)] = Copier(objects(), self._pages)
        self._copiers[id(value)].copy_into(memo)
        return memo.get(id(value), value)

    def built(self, env: int, instance: Any) -> None:
        """Take note of an env that its factory has just returned."""

    def discard(self, env: int) -> None:
        """Forget what an env has done to the process, since it is to be built again."""

    def as_one(self) -> None:
        """Take env 0 for the only one, since it is a vector env."""

    def check(self) -> None:
        """Raise Doubt if the envs cannot be kept apart."""

    def finish_building(self) -> None:
        self._recipes, self._pages, self._copiers = (), None, {}

    # Running.

    def begin(self) -> None:
        """Serve another client, which must not go on with the last one's seeds."""

    def meet(self, value: Any) -> None:
        """Take note of a value that a request is about to give to the envs, which may bring code."""

    def turns(self, jobs: Iterable[Job], stepping: bool) -> Iterable[Job]:
        """Yield the jobs, with each env's own state in place until the next is asked for. Raises Doubt."""
        return jobs

    def closing(self, jobs: Iterable[Job]) -> Iterable[Job]:
        """As `turns`, but it never raises."""
        return jobs

    def detached(self, value: Any) -> Any:
        """Return a value that an env gave in its turn, so that it is still the same after that turn."""
        return value

    def after_threads(self) -> None:
        """Called when all threads have done their jobs. Raises Doubt."""

    def seed(self, env: int, seed: int) -> None:
        """Seed the global generators of the env whose turn it is."""
        if not self._in_caller:
            generators.seed_globals(seed)
            self._as_seeded = generators.globals_digest()

    def generators_in_variables(self, env: int) -> dict[str, Any]:
        """Return the variables that may hold generators which are this env's alone."""
        return {}

    # Snapshots, in the env's turn.

    def hidden_state(self, instance: Any) -> str | None:
        """Return where an env keeps state that no snapshot would hold, unless it has `__snapshot__`."""
        if (cls := type(getattr(instance, "unwrapped", instance))) not in self._walked_classes:
            self._walked_classes.add(cls)
            self._engines.meet(instance, "one of its attributes", passing=True)
        self._engines.meet_imports()
        self._engines.run()
        return None if self._engines.found.has_hooks else self._engines.found.hidden

    def save(self, env: int) -> Saving:
        drawn = generators.globals_digest() != self._as_seeded
        shared = (
            None if self._in_caller else SharedGenerators(generators.save_globals(), drawn, env, self.size)
        )
        return Saving({}, {}, shared)

    def loading(self, env: int) -> Loading:
        return Loading(lambda values, shared, restore: restore())

    def loaded(self, rows: Mapping[int, tuple[dict[str, Any], SharedGenerators | None]]) -> list[str]:
        """Finish a restore of these envs, and return warnings for the client."""
        first = next(iter(rows.values()))[1]
        in_place = first and first.size == self.size == len(rows) and not self._in_caller
        if first and in_place and all(shared == first._replace(env=env) for env, (_, shared) in rows.items()):
            generators.load_globals(first.state)
            self._as_seeded = 0 if first.drawn else generators.globals_digest()
        elif any(shared and shared.drawn for _, shared in rows.values()):
            return [DRAWS_DIFFER]
        if any(
            values.get("variables") or type(values.get("generators")) is list for values, _ in rows.values()
        ):
            return [
                "the snapshot's envs had global generators or variables of their own, which envs do not have "
                "with share=True or processes=0, so those were not restored"
            ]
        return []


DRAWS_DIFFER = (
    "the snapshot's envs drew from `random` or `numpy.random` while they shared them, so their draws will "
    "differ here. Restore all envs onto the layout that they had, with share=True"
)
