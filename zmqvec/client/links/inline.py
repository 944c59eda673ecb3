"""The link for `processes=0`: the one batch lives in the caller's process, where a debugger can reach it."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from zmqvec.client.batches import Batch, Flight, Receiver
from zmqvec.client.spec import Spec
from zmqvec.envs.attributes import Access
from zmqvec.envs.session import Session
from zmqvec.errors import ProtocolError, WorkerLostError
from zmqvec.protocol.messages import Draft
from zmqvec.protocol.reply import SIZES, Reply, block_layout
from zmqvec.shm.arena import Arena


class InlineLink:
    """Requests are still encoded and decoded, so that results are the same as from a runner."""

    path = "inline"

    def __init__(self, spec: Spec, receiver: Receiver) -> None:
        self._spec, self._receiver = spec, receiver
        self._session: Session | None = None
        self._work: deque[tuple[Batch, Draft | Flight]] = deque()
        self._arena = Arena(shared=False)

    @property
    def unchecked(self) -> bool:
        return bool(self._work)

    def open(self, batch: Batch, draft: Draft) -> None:
        self._work.append((batch, draft))

    def send(self, flight: Flight) -> None:
        self._work.append((next(iter(flight.leg.rows_of)), flight))

    def abandon(self, batch: Batch, *, force: bool) -> None:
        session, self._session = self._session, None
        self._work.clear()
        if session and session.batch:
            session.batch.close()

    def drain(self) -> bool:
        batch, work = self._work.popleft()
        limits = self._spec.options.limits
        self._session = session = self._session or Session(limits, Access(private=True), in_caller=True)
        session.replies.last_failure, errors = None, []
        try:
            answer = (
                self._run(session, work) if isinstance(work, Flight) else self._open(session, batch, work)
            )
        except ProtocolError as error:
            self._receiver.on_lost(batch, error)
            return True
        except BaseException:
            self._receiver.on_lost(
                batch, WorkerLostError("an env was interrupted half way through a request")
            )
            raise
        if isinstance(work, Flight):
            self._receiver.on_reply(work, answer)
            errors = work.pending.errors
        else:
            self._receiver.on_open(batch, answer)
        if raised := batch.error or (errors[-1][0] if errors else None):
            raised.__cause__ = session.replies.last_failure  # For a post-mortem in the env's own frames.
        return True

    def _open(self, session: Session, batch: Batch, draft: Draft) -> Any:
        header, *raw = draft.seal(batch.id or b"", 0)
        # The envs may write into their arguments, and the request may have to be sent again.
        return self._spec.decoder.decode(session.handle([header, *(frame.copy() for frame in raw)]))

    def _run(self, session: Session, flight: Flight) -> Any:
        request, reader = flight.request, self._spec.reader
        flight.large, widths = reader.block(request)
        count, memory = request.env_ids.count, b""
        block: list[np.ndarray] = []
        if widths:
            places, size = block_layout(widths, count)
            region, loan = self._arena.lend(size)
            memory = region.memory  # type: ignore[assignment]
            block = [loan[place] for place in places]
        part = session.parts.answer(memoryview(request.encode(flight.large, reader.schemas)), memory)
        tail, *frames = part.tail
        sizes = SIZES.pack(count, len(part.records), len(tail), 0)
        block = [*map(np.ndarray.copy, block)] if block and self._arena.overdrawn else block
        return Reply(None, sizes, part.times, bytes(part.records), tail, block, frames)
