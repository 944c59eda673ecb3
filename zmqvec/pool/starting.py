"""Which workers a run starts with: all that were named, or with `min_workers` those that answer in time."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zmqvec.client.options import Options, Remote, Tasks
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import RefusedError, WorkerLostError, ZmqVecError, printable
from zmqvec.pool.discovery import Discovery, Hellos
from zmqvec.pool.lookups import Lookups
from zmqvec.transport import addresses

_STRAGGLER_SECONDS = 1.0  # For the others, once `min_workers` have answered.
_RELIST_SECONDS = 1.0  # Between two questions to a pool.
_MOST_NAMED = 8  # Of the workers that are missing.


class Present(NamedTuple):
    """The workers that a run can start with.

    Attributes:
        workers: For each Remote in order, its workers. Only under `min_workers` can one have none.
        absent: Why each of the others is not used.
    """

    workers: list[tuple[Remote, list[WorkerInfo]]]
    absent: list[ZmqVecError]

    @property
    def distinct(self) -> list[WorkerInfo]:
        return [*{worker.worker_id: worker for _, own in self.workers for worker in own}.values()]


class Starters:
    """Asks the named workers for their `hello`, and waits until enough have answered.

    Args:
        remotes: None takes them from `discovery.names`, which is a pool's and is asked again while we wait.
    """

    def __init__(
        self, discovery: Discovery, remotes: Sequence[Remote] | None, options: Options, env: Tasks
    ) -> None:
        self._discovery, self._options, self._env, self._is_pool = discovery, options, env, remotes is None
        self._remotes = read_remotes(discovery.names()) if remotes is None else remotes
        self._listings, self._listed_at = Lookups[list[Remote]](), time.monotonic()
        if not self._remotes and not (self._is_pool and options.min_workers):
            raise ValueError(
                "no workers were named: pass addresses such as 'sim1,sim2:6000', or set ZMQVEC_WORKERS"
            )
        named = {addresses.parse(remote.address) for remote in self._remotes}
        self._can_grow = self._is_pool or any(address.is_name for address in named)
        if not self._can_grow and len(named) < (options.min_workers or 0):
            raise ValueError(
                f"min_workers is {options.min_workers}, but only {len(named)} addresses were given"
            )

    def _names(self) -> list[str]:
        if self._is_pool and (now := time.monotonic()) > self._listed_at + _RELIST_SECONDS:
            listing = self._listings.get(
                "", lambda: read_remotes(self._discovery.names()), now - _RELIST_SECONDS
            )
            self._remotes = listing.value or self._remotes
        return [remote.address for remote in self._remotes]

    def _timeout(self) -> float:
        own = (self._options.timeouts(remote).connect for remote in self._remotes)
        return max(own, default=self._options.timeouts().connect)

    def everyone(self) -> Present:
        """Wait for all the workers. Raises the error of the first that refuses, or is late."""
        started, longest = time.monotonic(), self._timeout()

        def enough(hellos: Hellos) -> bool:
            missing = [remote for remote in self._remotes if not hellos.is_complete(remote.address)]
            waited = time.monotonic() - started
            return not missing or any(
                hellos.is_refused(remote.address)
                or self._options.timeouts(remote).connect < min(waited, longest)
                for remote in missing
            )

        hellos = self._discovery.greet(self._names, self._timeout(), enough)
        remotes = sorted(self._remotes, key=lambda remote: self._options.timeouts(remote).connect)
        if errors := [error for remote in remotes for error in hellos.errors(remote.address)]:
            first = min(errors, key=lambda error: isinstance(error, WorkerLostError))
            if isinstance(first, WorkerLostError) and any(map(hellos.workers, hellos.lookups)):
                others = list_absent([error for error in errors if error is not first])
                first.args = (f"{first}{others}\nTo start with the workers that answer, pass min_workers=",)
            raise first
        workers = [(remote, _distinct(hellos.workers(remote.address))) for remote in self._remotes]
        # A name may list a worker that is on its way out.
        return Present([(remote, [w for w in own if not w.draining] or own) for remote, own in workers], [])

    def at_least(self, count: int, left_out: Mapping[str, ZmqVecError]) -> Present:
        """Wait for that many workers that can serve us. `left_out` has, by address, why some cannot."""
        reached_at = math.inf

        def enough(hellos: Hellos) -> bool:
            nonlocal reached_at
            usable = {
                worker.worker_id
                for name in hellos.lookups
                for worker in hellos.workers(name)
                if not self._objection(worker, left_out)
            }
            all_spoke = bool(hellos.lookups) and all(map(hellos.has_spoken, hellos.lookups))
            if len(usable) >= count:
                reached_at = min(reached_at, time.monotonic())
                return all_spoke or time.monotonic() > reached_at + _STRAGGLER_SECONDS
            # A name or a pool may yet gain workers, but if all so far turn us away, the cause lies with us.
            leaving = any(isinstance(each, WorkerInfo) and each.draining for each in hellos.found.values())
            return all_spoke and not leaving and (not usable or not self._can_grow)

        hellos = self._discovery.greet(self._names, self._timeout(), enough)
        present = Present([], [])
        for remote in self._remotes:
            answered = _distinct(hellos.workers(remote.address))
            objections = [self._objection(worker, left_out) for worker in answered]
            usable = [worker for worker, error in zip(answered, objections, strict=True) if not error]
            present.workers.append((remote, usable))
            present.absent.extend([*filter(None, objections), *hellos.errors(remote.address)])
        if (found := len(present.distinct)) < count:
            raise _too_few(found, count, present.absent, self._timeout())
        return present

    def _objection(self, worker: WorkerInfo, left_out: Mapping[str, ZmqVecError]) -> ZmqVecError | None:
        address = str(worker.address)
        if worker.draining:
            return WorkerLostError(f"worker {address} is shutting down", worker=address)
        try:
            wanted = (
                [*self._env] if isinstance(self._env, tuple) else [r.env or self._env for r in self._remotes]
            )
            if not any(entry.name in wanted for entry in worker.catalog):
                # This raises, unless no env was named and the worker serves only one.
                worker.entry(None if None in wanted else wanted[0])
            worker.require(self._options.features())
        except RefusedError as error:
            return error
        return left_out.get(address)


def read_remotes(workers: Any) -> list[Remote]:
    """Read `connect`'s first argument, if that is not a pool."""
    remotes = []
    for item in [workers] if isinstance(workers, str | Remote) else workers:
        if not isinstance(item, str | Remote):
            raise TypeError(f"a worker is an address or a zmqvec.Remote, got {item!r}")
        remotes += (
            [item] if isinstance(item, Remote) else [Remote(str(each)) for each in addresses.parse_list(item)]
        )
    return remotes


def list_absent(errors: Sequence[ZmqVecError]) -> str:
    """Return a line for each of the first few."""
    lines = [printable(str(error).partition("\n")[0], 500) for error in errors[:_MOST_NAMED]]
    more = [f"and {len(errors) - _MOST_NAMED} more"] if len(errors) > _MOST_NAMED else []
    return "".join(f"\n  {line}" for line in lines + more)


def _distinct(workers: list[WorkerInfo]) -> list[WorkerInfo]:
    """A name may list one worker twice."""
    first: dict[str, WorkerInfo] = {}
    return [worker for worker in workers if first.setdefault(worker.worker_id, worker) is worker]


def _too_few(found: int, count: int, absent: list[ZmqVecError], timeout: float) -> ZmqVecError:
    """Return the most telling of the workers' own errors, so that an env's keeps its class and traceback."""
    summary = f"{count} workers are needed (min_workers), but only {found} can be used"
    telling = [error for error in absent if not isinstance(error, WorkerLostError)]
    if not telling:
        return WorkerLostError(f"{summary} after {timeout:g} s (connect_timeout){list_absent(absent)}")
    telling[0].args = (f"{telling[0]}\n\n{summary}{list_absent(absent)}",)
    return telling[0]
