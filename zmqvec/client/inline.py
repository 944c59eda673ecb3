"""The Port for `processes=0`: the batch lives in the caller's process, where a debugger can reach it."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from zmqvec.client.batch_state import BatchState
from zmqvec.client.requests import Request
from zmqvec.client.spec import Spec
from zmqvec.envs.attributes import Access
from zmqvec.envs.session import Session
from zmqvec.errors import ProtocolError, WorkerLostError


class Inline:
    """Requests are still encoded and decoded, so that results are the same as from a runner."""

    buffers = None
    parted = True

    def __init__(self, spec: Spec) -> None:
        self.lanes: list[BatchState] = []
        self._spec = spec
        self._session: Session | None = None
        self._work: deque[tuple[BatchState, list[Any] | None]] = deque()

    def is_direct(self, lane: BatchState) -> bool:
        return False

    def path(self, lane: BatchState) -> str:
        return "inline"

    def send(self, lane: BatchState, frames: list[Any], request: Request, now: float) -> None:
        # The env may write into its actions, and the journal holds these frames.
        self._work.append((lane, [frames[0], *(frame.copy() for frame in frames[1:])]))

    def settle(self, lane: BatchState, now: float) -> None:
        pass

    def attach(self, lane: BatchState, reply: dict[str, Any]) -> bool:
        return False

    def abandon(self, lane: BatchState, *, force: bool) -> None:
        session, self._session = self._session, None
        self._work.clear()
        if session and session.batch:
            session.batch.close()

    def place(self, lane: BatchState) -> None:
        self._work.append((lane, None))

    def poll(self, timeout: float) -> None:
        if not self._work:
            time.sleep(timeout)
            return
        lane, frames = self._work.popleft()
        if frames is None:
            lane.open(lane.offer, time.monotonic())
            return
        self._session = session = self._session or Session(
            self._spec.options.limits, Access(private=True), in_caller=True
        )
        request, session.last_failure = lane.flight, None
        try:
            reply = self._spec.decoder.decode(session.handle(frames))
        except ProtocolError as error:
            lane.fail(error, time.monotonic())
            return
        except BaseException:
            lane.fail(WorkerLostError("an env was interrupted half way through a request"), time.monotonic())
            raise
        lane.on_reply(reply, time.monotonic())
        if raised := (request and request.error) or lane.broken:
            raised.__cause__ = session.last_failure  # For a post-mortem in the env's own frames.

    def catch_up(self) -> None:
        pass

    def tick(self, now: float) -> None:
        pass

    def close(self) -> None:
        self._work.clear()
