"""Finding workers: who is at which address now, and what each offers."""

from __future__ import annotations

import getpass
import itertools
import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import WorkerLostError, ZmqVecError
from zmqvec.pool.lookups import Lookup, Lookups
from zmqvec.transport import addresses
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Answer, Job, ask_all, finish
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.shortage import own_trouble

_RETRY_SECONDS = 0.25  # Between two look-ups of a name, or two questions to a worker that is shutting down.
_LOOKUPS_PER_SECOND = 200
_LOOKUP_PATIENCE = 0.25  # Then a search goes by what the name stood for before.
_LISTING_POLL_SECONDS = 0.05  # At most. Most listings are quick, and a recovery waits for one.
_client_numbers = itertools.count(1)

Found = dict[Address, WorkerInfo | ZmqVecError]


@runtime_checkable
class Pool(Protocol):
    """Workers that something else starts and replaces, such as Ray."""

    @property
    def keys(self) -> str | os.PathLike[str] | None: ...

    def addresses(self) -> list[str]: ...


class Hellos:
    """The answers so far to one round of `hello`.

    Attributes:
        lookups: For each name that is being asked, its addresses of both families.
        found: It lacks the addresses that have not answered yet.
    """

    def __init__(self) -> None:
        self.lookups: dict[str, Lookup[list[Address]]] = {}
        self.found: Found = {}

    def _families(self, name: str) -> list[list[Address]]:
        """A host with addresses of both families is one machine, whose worker may listen on either."""
        resolved = self.lookups[name].value or []
        groups = ([each for each in resolved if each.ipv6 == ipv6] for ipv6 in (False, True))
        return [group for group in groups if group]

    def _best_family(self, name: str) -> list[Address]:
        def share_answered(group: list[Address]) -> float:
            return sum(isinstance(self.found.get(each), WorkerInfo) for each in group) / len(group)

        return max(self._families(name), key=share_answered, default=[])

    def workers(self, name: str) -> list[WorkerInfo]:
        """Return those of a name's workers that have answered, in the order of their addresses."""
        answers = map(self.found.get, self._best_family(name))
        return [answer for answer in answers if isinstance(answer, WorkerInfo)]

    def is_complete(self, name: str) -> bool:
        return 0 < len(self.workers(name)) == len(self._best_family(name))

    def has_spoken(self, name: str) -> bool:
        """Tell whether each of a name's workers has answered or refused."""
        return any(all(each in self.found for each in group) for group in self._families(name))

    def errors(self, name: str) -> list[ZmqVecError]:
        """Return why a name is not complete, as far as that is known. Refusals come first."""
        lookup = self.lookups[name]
        if not lookup.value:
            named, cause = addresses.parse(name), own_trouble() or lookup.error or "its look-up did not end"
            return [
                WorkerLostError(f"the name of worker {named} does not resolve: {cause}", worker=str(named))
            ]
        if self.is_complete(name):
            return []
        asked = self._best_family(name) if self.workers(name) else lookup.value
        errors = [error for each in asked if isinstance(error := self.found.get(each), ZmqVecError)]
        return sorted(errors, key=lambda error: isinstance(error, WorkerLostError))

    def is_refused(self, name: str) -> bool:
        answers = map(self.found.get, self.lookups[name].value or [])
        return any(isinstance(answer, ZmqVecError) for answer in answers) and not self.is_complete(name)


class Discovery:
    """Any thread may use it.

    Args:
        names: The workers' addresses as the user gave them, or a pool's function that lists them. That may
            block, and is called again for each search.
    """

    def __init__(self, names: Sequence[str] | Callable[[], Sequence[str]], keys: ClientKeys | None) -> None:
        self._names, self.keys = names, keys
        self.client = f"{_user()}@{socket.gethostname()}:{os.getpid()}#{next(_client_numbers)}"
        self._lookups, self._listings = Lookups[list[Address]](), Lookups[Sequence[str]]()
        self._on_ipv6: set[Address] = set()  # Workers that answered there, though their name has IPv4 too.

    def names(self) -> Sequence[str]:
        return self._names() if callable(self._names) else self._names

    def _list_names(self) -> Job[Sequence[str]]:
        since = time.monotonic()
        while callable(self._names):
            if (listing := self._listings.get("", self._names, since)).asked_at >= since:
                if listing.error:
                    raise listing.error
                return listing.value or []
            if not listing.running:
                break  # No thread can be had, so the other jobs must wait.
            yield [], (now := time.monotonic()) + min(now - since, _LISTING_POLL_SECONDS)
        return self.names()

    def _look_up(self, name: str, since: float) -> Lookup[list[Address]]:
        named = addresses.parse(name)
        if not named.is_name:
            return Lookup(addresses.resolve(named) if named.path else [named], asked_at=math.inf)
        return self._lookups.get(name, partial(addresses.resolve, named, both_families=True), since)

    def _refresh(self, hellos: Hellos, names: Sequence[str], since: float) -> None:
        known = hellos.lookups
        hellos.lookups = {
            name: known[name]
            if name in known and known[name].asked_at >= since
            else self._look_up(name, since)
            for name in names
        }

    def _ask(
        self,
        hellos: Hellos,
        wanted: Callable[[], Iterable[Address]],
        timeout: float,
        enough: Callable[[], bool],
    ) -> Job[None]:
        """Greet each address that `wanted` gives, as often as it is missing from `hellos.found`."""
        pending: set[Address] = set()
        hello = {"op": "hello", "client": self.client}

        def read(answers: dict[Address, Answer]) -> None:
            for address in pending & answers.keys():
                pending.remove(address)
                try:
                    hellos.found[address] = WorkerInfo.read(address, answers[address])
                except ZmqVecError as error:
                    hellos.found[address] = error

        def done(answers: dict[Address, Answer]) -> bool:
            read(answers)
            return enough()

        def more() -> dict[Address, dict[str, Any]]:
            new = {each: hello for each in wanted() if each not in pending and each not in hellos.found}
            pending.update(new)
            return new

        read((yield from ask_all(more(), self.keys, timeout, done, more)))

    def greet(
        self, names: Callable[[], Sequence[str]], timeout: float, enough: Callable[[Hellos], bool]
    ) -> Hellos:
        """Ask all names together until `enough` or the timeout, and look them up afresh meanwhile.

        `names` is called often and must not block. A worker that is shutting down is asked again, for its
        successor.
        """
        hellos, since = Hellos(), time.monotonic()

        def wanted() -> list[Address]:
            nonlocal since
            now, listed = time.monotonic(), names()
            if now - since > max(_RETRY_SECONDS, len(listed) / _LOOKUPS_PER_SECOND):
                since = now
                for address, worker in [*hellos.found.items()]:
                    if isinstance(worker, WorkerInfo) and worker.draining:
                        del hellos.found[address]
            self._refresh(hellos, listed, since)
            return [address for lookup in hellos.lookups.values() for address in lookup.value or ()]

        finish(self._ask(hellos, wanted, max(timeout, _RETRY_SECONDS), lambda: enough(hellos)))
        met = (each.address for name in hellos.lookups for each in hellos.workers(name))
        self._on_ipv6.update(address for address in met if address.ipv6)
        return hellos

    def meet(self, name: str, timeout: float) -> list[WorkerInfo]:
        """Return the worker at each address of a name. Raises unless all of them answer."""
        hellos = self.greet(lambda: [name], timeout, lambda r: r.is_complete(name) or r.is_refused(name))
        if not hellos.is_complete(name):
            raise hellos.errors(name)[0]
        return hellos.workers(name)

    def survey(
        self,
        homes: set[Address],
        timeout: float,
        enough: Callable[[Found], bool],
        skipped: Iterable[Address] = (),
    ) -> Job[Found]:
        """Ask every worker that the names stand for now but the `skipped`, and `homes` if no name can say.

        The `timeout` starts once a pool has listed its workers, and what the pool raises is raised.
        """
        names = yield from self._list_names()
        hellos, started = Hellos(), time.monotonic()
        candidates: set[Address] = set()
        settled = False  # Every look-up has ended.

        def wanted() -> list[Address]:
            nonlocal settled
            if not settled:
                self._refresh(hellos, names, started)
                fresh = [each for each in hellos.lookups.values() if each.asked_at >= started]
                settled = len(fresh) == len(hellos.lookups)
                patient = not settled and time.monotonic() < started + _LOOKUP_PATIENCE
                candidates.clear()
                for resolved in (
                    each.value or [] for each in (fresh if patient else hellos.lookups.values())
                ):
                    candidates.update(
                        each for each in resolved if each.ipv6 == resolved[0].ipv6 or each in self._on_ipv6
                    )
                candidates.update(() if candidates or patient else homes)
                candidates.difference_update(skipped)
            return [*candidates]

        def answers() -> Found:
            return {address: hellos.found[address] for address in candidates if address in hellos.found}

        def done() -> bool:
            found = answers()
            return (settled and len(found) == len(candidates)) or enough(found)

        yield from self._ask(hellos, wanted, timeout, done)
        return dict(sorted(answers().items(), key=lambda item: str(item[0])))


def _user() -> str:
    try:
        return getpass.getuser()
    except (ImportError, KeyError, OSError):  # A container's user may have no name, nor a Windows service.
        return "user"
