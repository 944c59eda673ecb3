"""The link for `processes=0`: the one batch lives in the caller's process, where a debugger can reach it."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from zmqvec.client.batch_state import BatchState
from zmqvec.client.links.link import Link, LinkContext
from zmqvec.client.requests import Request
from zmqvec.envs.attributes import Access
from zmqvec.envs.session import Session
from zmqvec.errors import ProtocolError, WorkerLostError


class InlineLink(Link):
    """Requests are still encoded and decoded, so that results are the same as from a runner."""

    path = "inline"

    def __init__(self, context: LinkContext) -> None:
        self._spec = context.spec
        self._session: Session | None = None
        self._work: deque[tuple[BatchState, list[Any] | None]] = deque()

    @property
    def unchecked(self) -> bool:
        return bool(self._work)

    def send(self, batch: BatchState, frames: list[Any], request: Request, now: float) -> None:
        # The env may write into its actions, and the request may have to be sent again.
        self._work.append((batch, [frames[0], *(frame.copy() for frame in frames[1:])]))

    def reopen(self, batch: BatchState) -> None:
        self._work.append((batch, None))

    def abandon(self, batch: BatchState, *, force: bool) -> None:
        session, self._session = self._session, None
        self._work.clear()
        if session and session.batch:
            session.batch.close()

    def drain(self) -> bool:
        if not self._work:
            return False
        batch, frames = self._work.popleft()
        if frames is None:
            batch.open(batch.worker, time.monotonic())
            return True
        limits = self._spec.options.limits
        self._session = session = self._session or Session(limits, Access(private=True), in_caller=True)
        request, session.last_failure = batch.flight, None
        try:
            reply = self._spec.decoder.decode(session.handle(frames))
        except ProtocolError as error:
            batch.fail(error, time.monotonic())
            return True
        except BaseException:
            batch.fail(WorkerLostError("an env was interrupted half way through a request"), time.monotonic())
            raise
        batch.on_reply(reply, time.monotonic())
        errors = request.call.errors if request and request.call else []
        if raised := batch.error or (errors[-1][0] if errors else None):
            raised.__cause__ = session.last_failure  # For a post-mortem in the env's own frames.
        return True

    def close(self) -> None:
        self._work.clear()
