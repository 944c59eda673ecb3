"""A request that was submitted, and what has come of it so far."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from zmqvec.protocol.request import EnvSet, Request
from zmqvec.protocol.result import Result


class Turn(NamedTuple):
    """What the caller gets at once from several requests: one rollout of a loop, or a `step_many`."""

    call: object  # Stands for the whole loop or call.
    number: int = 0


@dataclass(slots=True, eq=False)
class Pending:
    """Each env is answered once, by a result or by an error.

    Attributes:
        waiting: The envs that have neither yet.
        eager: Its envs' results are wanted as they finish, and not all at once.
        own: The client made it, for a checkpoint or to rebuild a batch.
        replaces: It is a reset or a load after a failure, and may replace a lost batch of these envs.
        errors: Each with the envs that it left without a result.
        stall: The error for a deadline that has passed, though the request may still be answered.
        rest: If its steps do not fit one message, the requests that follow this one.
        earlier: For each of those that went before, how many steps it took, and its results.
        name: The method that it came from, as in the `*_wait` that can resume it.
        declined, why_declined: The envs whose workers cannot or may not run it, and have changed nothing.
        given_up_at: Of a rollout, when its caller stopped waiting for it. It is then never sent again.
        turn: What its results are a part of, if other requests add to that.
    """

    request: Request
    waiting: EnvSet
    name: str = ""
    eager: bool = False
    replaces: EnvSet = 0
    own: bool = False
    results: list[Result] = field(default_factory=list)
    errors: list[tuple[Exception, EnvSet]] = field(default_factory=list)
    stall: Exception | None = None
    rest: Iterator[Request] | None = None
    earlier: tuple[tuple[int, list[Result]], ...] = ()
    declined: EnvSet = 0
    why_declined: str = ""
    given_up_at: float = math.inf
    turn: Turn | None = None

    @property
    def is_checkpoint(self) -> bool:
        return self.own and self.request.op == "snapshot"

    def fail(self, error: Exception, envs: EnvSet) -> None:
        self.waiting &= ~envs
        self.errors.append((error, envs))

    def decline(self, envs: EnvSet, why: str) -> None:
        self.waiting &= ~envs
        self.declined, self.why_declined = self.declined | envs, why
