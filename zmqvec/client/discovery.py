"""Finding workers: who is at which address now, and what each offers."""

from __future__ import annotations

import getpass
import itertools
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import WorkerLostError, ZmqVecError
from zmqvec.transport import addresses
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Answer, exchange
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.shortage import own_trouble

_RETRY_SECONDS = 0.2
_client_numbers = itertools.count(1)

Found = dict[Address, WorkerInfo | ZmqVecError]


@runtime_checkable
class Pool(Protocol):
    """Workers that something else starts and replaces, such as Ray."""

    @property
    def keys(self) -> str | os.PathLike[str] | None: ...

    def addresses(self) -> list[str]: ...


class Discovery:
    """Args:
    names: Returns the workers' addresses as the user gave them. It is called again for each search.
    """

    def __init__(self, names: Callable[[], Sequence[str]], keys: ClientKeys | None) -> None:
        self.names, self.keys = names, keys
        self.client = f"{_user()}@{socket.gethostname()}:{os.getpid()}#{next(_client_numbers)}"

    def _ask(self, candidates: Sequence[Address], timeout: float, enough: Callable[[Found], bool]) -> Found:
        found: Found = {}

        def read(answers: dict[Address, Answer]) -> Found:
            for address in answers.keys() - found.keys():
                try:
                    found[address] = WorkerInfo.read(address, answers[address])
                except ZmqVecError as error:
                    found[address] = error
            return found

        hellos = dict.fromkeys(candidates, {"op": "hello", "client": self.client})  # noqa: RUF024
        read(exchange(hellos, self.keys, timeout, lambda answers: enough(read(answers))))
        return {address: found[address] for address in candidates}

    def meet(self, name: str, timeout: float) -> list[WorkerInfo]:
        """Return the worker at each address of a name. Raises unless all of them answer."""
        deadline, named = time.monotonic() + timeout, addresses.parse(name)
        while True:
            try:
                resolved = addresses.resolve(named, both_families=True)
                break
            except OSError as error:  # A container's name appears only once it runs.
                if time.monotonic() + _RETRY_SECONDS > deadline:
                    raise WorkerLostError(
                        f"the name of worker {named} does not resolve: {own_trouble() or error}",
                        worker=str(named),
                    ) from error
                time.sleep(_RETRY_SECONDS)
        # A host with addresses of both families is one machine, whose worker may listen on either.
        families = [
            group for ipv6 in (False, True) if (group := [each for each in resolved if each.ipv6 == ipv6])
        ]

        def enough(answers: Found) -> bool:
            refused = any(isinstance(answer, ZmqVecError) for answer in answers.values())
            return refused or any(all(each in answers for each in group) for group in families)

        found = self._ask(resolved, max(deadline - time.monotonic(), _RETRY_SECONDS), enough)
        for group in families:
            infos = [info for each in group if isinstance(info := found[each], WorkerInfo)]
            if len(infos) == len(group):
                return infos
        errors = [each for each in found.values() if isinstance(each, ZmqVecError)]
        raise min(errors, key=lambda error: isinstance(error, WorkerLostError))

    def survey(self, homes: set[Address], timeout: float, enough: Callable[[Found], bool]) -> Found:
        """Ask every worker that the names stand for now, and `homes` if a name cannot say."""
        candidates = {home for home in homes if home.ipv6}
        for name in self.names():
            try:
                candidates.update(addresses.resolve(addresses.parse(name)))
            except OSError:
                continue
        return self._ask(sorted(candidates or homes, key=str), timeout, enough)


def _user() -> str:
    try:
        return getpass.getuser()
    except (ImportError, KeyError, OSError):  # A container's user may have no name, nor a Windows service.
        return "user"
