"""Finding workers: who is at which address now, and what each offers."""

from __future__ import annotations

import getpass
import itertools
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from zmqvec.client.offers import Offer
from zmqvec.errors import WorkerLostError, ZmqVecError
from zmqvec.transport import addresses
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Answer, exchange
from zmqvec.transport.keys import ClientKeys

_RETRY_SECONDS = 0.2
_client_numbers = itertools.count(1)

Found = dict[Address, Offer | ZmqVecError]


@runtime_checkable
class Pool(Protocol):
    """Workers that something else starts and replaces, such as Ray."""

    @property
    def keys(self) -> str | os.PathLike[str] | None: ...

    def addresses(self) -> list[str]: ...


class Directory:
    """Args:
    names: Returns the workers' addresses as the user gave them. It is called again for each search.
    """

    def __init__(self, names: Callable[[], Sequence[str]], keys: ClientKeys | None) -> None:
        self.names, self.keys = names, keys
        self.client = f"{_user()}@{socket.gethostname()}:{os.getpid()}#{next(_client_numbers)}"

    def _ask(
        self, candidates: Sequence[Address], timeout: float, enough: Callable[[dict[Address, Answer]], bool]
    ) -> Found:
        hello = {"op": "hello", "client": self.client}
        found: Found = {}
        for address, answer in exchange(dict.fromkeys(candidates, hello), self.keys, timeout, enough).items():
            try:
                found[address] = Offer.read(address, answer)
            except ZmqVecError as error:
                found[address] = error
        return found

    def meet(self, name: str, timeout: float) -> list[Offer]:
        """Return the offer of the worker at each address of a name. Raises unless all of them answer."""
        deadline, named = time.monotonic() + timeout, addresses.parse(name)
        while True:
            try:
                resolved = addresses.resolve(named, both_families=True)
                break
            except OSError as error:  # A container's name appears only once it runs.
                if time.monotonic() + _RETRY_SECONDS > deadline:
                    raise WorkerLostError(
                        f"the name of worker {named} does not resolve: {error}", worker=str(named)
                    ) from error
                time.sleep(_RETRY_SECONDS)
        # A host with addresses of both families is one machine, whose worker may listen on either.
        families = [
            group for ipv6 in (False, True) if (group := [each for each in resolved if each.ipv6 == ipv6])
        ]

        def enough(answers: dict[Address, Answer]) -> bool:
            refused = any(isinstance(answer, ZmqVecError) for answer in answers.values())
            return refused or any(all(each in answers for each in group) for group in families)

        found = self._ask(resolved, max(deadline - time.monotonic(), _RETRY_SECONDS), enough)
        for group in families:
            offers = [offer for each in group if isinstance(offer := found[each], Offer)]
            if len(offers) == len(group):
                return offers
        errors = [each for each in found.values() if isinstance(each, ZmqVecError)]
        raise min(errors, key=lambda error: isinstance(error, WorkerLostError))

    def survey(
        self, homes: set[Address], timeout: float, patience: float, cancelled: Callable[[], bool]
    ) -> Found:
        """Ask every worker there is now. Once one has answered, `homes` get `patience` seconds more."""
        candidates = set()
        for name in self.names():
            try:
                candidates.update(addresses.resolve(addresses.parse(name)))
            except OSError:
                continue
        candidates |= homes if not candidates or any(home.ipv6 for home in homes) else set()
        started = time.monotonic()

        def enough(answers: dict[Address, Answer]) -> bool:
            replies = {
                address
                for address, answer in answers.items()
                if isinstance(answer, dict) and not answer.get("draining")
            }
            return (
                cancelled() or homes <= replies or (bool(replies) and time.monotonic() - started > patience)
            )

        return self._ask(sorted(candidates, key=str), timeout, enough)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "user"
