"""A worker's capacity: limits, reservations and the line of waiting clients. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from zmqvec.protocol.messages import Refusal
from zmqvec.worker.settings import Settings

_HOLD_SECONDS, _LINE_SECONDS = 10.0, 2.0
_MAX_LINE = 1024


class Claim(NamedTuple):
    """Room that a client has, has reserved or waits for."""

    client: str
    envs: int
    batches: int = 1
    until: float = 0.0  # When a reservation or a place in line lapses.
    since: float = 0.0  # Since when a batch's client has been silent, or a client has stood in line.


class Capacity:
    """Methods take `held`, the claims of the batches that may not be closed to make room."""

    def __init__(self, settings: Settings) -> None:
        self.total = (settings.max_envs, settings.max_runners)
        self.per_client = settings.per_client
        self._lease = None if settings.private else settings.lease
        self._reserved: dict[bytes, Claim] = {}
        self._line: dict[bytes, Claim] = {}

    def _drop_lapsed(self, now: float) -> None:
        for claims in (self._reserved, self._line):
            for ticket in [ticket for ticket, claim in claims.items() if claim.until < now]:
                del claims[ticket]

    def reserved(self, now: float) -> list[Claim]:
        """Return the room that is held for batches that are yet to open."""
        self._drop_lapsed(now)
        return list(self._reserved.values())

    def waiting(self, now: float) -> list[Claim]:
        """Return the clients that stand in line, in their order."""
        self._drop_lapsed(now)
        return list(self._line.values())

    def free(self, client: str, held: list[Claim], now: float) -> tuple[int, int]:
        """Return how many more envs and batches `client` could have."""
        claims = held + self.reserved(now)
        shared = left(self.total, [*claims, *self._line.values()])
        own = left(self.per_client, [claim for claim in claims if claim.client == client])
        return max(0, min(shared[0], own[0])), max(0, min(shared[1], own[1]))

    def reserve(self, ticket: bytes, want: Claim, held: list[Claim], now: float, *, wait: bool) -> None:
        """Hold room for a ticket, or raise Refusal. With `wait`, a refused ticket stands in line."""
        self._drop_lapsed(now)
        before = self._reserved.pop(ticket, None)
        if want.envs and not (before and before[:3] == want[:3]):
            self._check(want, held, now, ticket, wait)
        self._line.pop(ticket, None)
        if want.envs:
            self._reserved[ticket] = want._replace(until=now + _HOLD_SECONDS)

    def admit(self, ticket: bytes | None, want: Claim, held: list[Claim], now: float) -> None:
        """Take room for one batch, from its reservation if it has one."""
        self._drop_lapsed(now)
        claim = self._reserved.pop(ticket, None) if ticket else None
        if not (ticket and claim and claim.client == want.client and claim.envs >= want.envs):
            self._check(want, held, now, None, False)
        elif claim.batches > 1 and claim.envs > want.envs:
            self._reserved[ticket] = Claim(
                want.client, claim.envs - want.envs, claim.batches - 1, now + _HOLD_SECONDS
            )

    def _check(self, want: Claim, held: list[Claim], now: float, ticket: bytes | None, wait: bool) -> None:
        claims = held + self.reserved(now)
        asked = f"no room for {want.envs} envs in {want.batches} batches"
        own = [claim for claim in claims if claim.client == want.client]
        if min(left(self.per_client, [*own, want])) < 0:
            never = min(left(self.per_client, [want])) < 0
            flags = "--max-envs and --max-runners"
            if self.per_client != self.total:
                flags = "--max-envs-per-client and --max-runners-per-client"
            lease = (
                "" if never else self._lease_hint([each for each in held if each.client == want.client], now)
            )
            raise Refusal(
                "full",
                f"{asked}: this client has {_figures(self.per_client, own)} ({flags}){lease}",
                never=never,
            )
        ahead = []
        for other, claim in self._line.items():
            if other == ticket:
                break
            ahead.append(claim)
        if min(left(self.total, [*claims, *ahead, want])) < 0:
            if wait and ticket and (ticket in self._line or len(self._line) < _MAX_LINE):
                since = self._line[ticket].since if ticket in self._line else now
                self._line[ticket] = want._replace(until=now + _LINE_SECONDS, since=since)
            line = f", and {len(ahead)} waiting clients come first" if ahead else ""
            figures, lease = _figures(self.total, claims), self._lease_hint(held, now)
            raise Refusal(
                "full", f"{asked}: the worker has {figures} (--max-envs and --max-runners){line}{lease}"
            )

    def _lease_hint(self, held: list[Claim], now: float) -> str:
        """Say when room comes free if its client was killed, which a worker cannot tell from a pause."""
        if not held or self._lease is None:
            return ""
        client = min(held, key=lambda claim: claim.since).client
        own = [claim for claim in held if claim.client == client]
        envs, silence = sum(claim.envs for claim in own), max(now - min(claim.since for claim in own), 0)
        return (
            f". {client} holds {envs} envs and has been silent for {silence:.0f} s; "
            f"if it has ended, its lease frees room in {math.ceil(max(self._lease - silence, 1))} s (--lease)"
        )


def left(limit: tuple[int, int], claims: Iterable[Claim]) -> tuple[int, int]:
    """Return the envs and batches that remain of `limit`. They are negative if it is passed."""
    envs, batches = limit
    for claim in claims:
        envs, batches = envs - claim.envs, batches - claim.batches
    return envs, batches


def _figures(limit: tuple[int, int], claims: list[Claim]) -> str:
    envs, batches = left(limit, claims)
    return f"{limit[0] - envs} of {limit[0]} envs and {limit[1] - batches} of {limit[1]} runners in use"
