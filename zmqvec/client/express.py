"""The usual `step`, planned once.

Between two steps the envs have had the processor's caches, so each line of Python here runs at several times
its normal cost. A plan only writes the requests and compares the replies with the last ones. It changes no
state until all have matched. Otherwise it hands over what it has sent and read, and the step goes on as an
ordinary call, so that failures are handled in one way only.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from zmqvec.client.batch_state import BatchState
from zmqvec.client.requests import Call
from zmqvec.client.scheduler import Scheduler
from zmqvec.client.selection import Selection
from zmqvec.client.switchboard import Switchboard
from zmqvec.client.usual import Usual
from zmqvec.protocol.forms import ReplyForm, step_draft, step_start
from zmqvec.protocol.messages import STAMPED_BATCH
from zmqvec.table.buffers import Slot
from zmqvec.table.records import Packed, Record
from zmqvec.transport.unix_connection import NO_SLOT, UnixConnection
from zmqvec.transport.zmq_connection import ZmqConnection

# How long to wait on one link, blind to the others and to Ctrl-C. Handing over costs time for each batch.
_LEAST_MS, _MS_PER_BATCH, _MOST_MS = 20, 0.5, 100


class _Track(NamedTuple):
    """What a lane's request is made of."""

    lane: BatchState
    write: Callable[[bytes], Any]
    starts: dict[int, bytes]  # Up to its id, by the number of its slot.
    entries: bytes
    cut: slice  # Its part of the actions' bytes.


class Express:
    """It may be used only while no other call has come since the `step` that it was planned from."""

    def __init__(
        self,
        scheduler: Scheduler,
        port: Switchboard,
        everyone: Selection,
        actions: np.ndarray,
        record: Record,
    ) -> None:
        self._scheduler, self._port, self._record = scheduler, port, record
        self._everyone = everyone
        self._like = actions.dtype, actions.shape
        self._basis = _basis(port)
        self._patience = min(max(_LEAST_MS, _MS_PER_BATCH * len(scheduler.lanes)), _MOST_MS)
        self._buffers = None if record.obs else port.buffers
        self._tracks: list[_Track] = []
        # For each reply: the link to read, and where the header names its batch.
        self._sources: list[tuple[Callable[[float], bytes | None], slice]] = []
        self._readers: dict[
            bytes, tuple[int, BatchState, Callable[[bytes, int], tuple[bytes, float] | None]]
        ] = {}
        # The step under way:
        self.sent = 0
        self._data, self._started = b"", 0.0
        self._slot: Slot | None = None
        self._replies: list[bytes | None] = []

    @classmethod
    def plan(
        cls, scheduler: Scheduler, everyone: Selection, actions: Any, call: Call, old: Express | None
    ) -> Express | None:
        """Return a plan for more steps like this finished one, if it was usual. It may be the `old` one."""
        port, spec = scheduler.port, scheduler.spec
        record = getattr(call.requests[0].result, "record", None)
        if not (
            record
            and isinstance(port, Switchboard)
            and (record.obs or all(map(port.is_direct, scheduler.lanes)))
            and port.calm
            and not scheduler.inbox.size
            and spec.sends_bytes_of(actions)
            and (cuts := everyone.cuts(actions))
            and spec.options.infos == "dict"
            and spec.options.autoreset_mode != "disabled"
            and all(getattr(request.result, "record", None) is record for request in call.requests)
            and all(lane.usual and lane.usual.record is record for lane in scheduler.lanes)
        ):
            return None
        if old and (old._like, old._basis) == ((actions.dtype, actions.shape), _basis(port)):
            return old
        express = cls(scheduler, port, everyone, actions, record)
        for lane, (entries, cut) in zip(scheduler.lanes, cuts, strict=True):
            if not (lane.batch and lane.usual and isinstance(lane.usual.form, ReplyForm)):
                return None
            express._add(lane, lane.batch, lane.usual.form, entries, cut)
        return express

    def _add(self, lane: BatchState, batch_id: bytes, form: ReplyForm, entries: bytes, cut: slice) -> None:
        link, start = self._port.link(lane), step_start(batch_id)
        size = len(start) + 8 + len(entries) + cut.stop - cut.start
        tags = self._buffers.lendable if self._buffers else [NO_SLOT]
        starts = {tag: link.prefix(size, tag) + start for tag in tags}
        prefix = link.prefix(form.size, NO_SLOT)
        self._readers[batch_id] = len(self._tracks), lane, form.behind(prefix).read
        self._tracks.append(_Track(lane, link.write_ahead, starts, entries, cut))
        # The last to start is likely the last to finish, so waiting for it first wakes us only once.
        batch = slice(len(prefix) + STAMPED_BATCH.start, len(prefix) + STAMPED_BATCH.stop)
        self._sources.insert(0, (link.read_ahead, batch))

    def step(self, actions: Any) -> tuple[Any, ...] | None:
        """Return the step's results. Failing that, `hand_over` must follow if any requests were `sent`."""
        if type(actions) is not np.ndarray or (actions.dtype, actions.shape) != self._like:
            return None
        buffers, tracks, tag, slot = self._buffers, self._tracks, NO_SLOT, None
        if buffers:
            if (slot := buffers.lend()) is None:
                return None
            tag = slot.number
        self._data = data = actions.tobytes()
        self._slot, self._started = slot, time.monotonic()
        self._replies = replies = []
        for lane, write, starts, entries, cut in tracks:
            self.sent += 1  # First, so that no exception can leave a request sent but uncounted.
            if not write(starts[tag] + (lane.id + 1).to_bytes(8, "big") + entries + data[cut]):
                self.sent -= 1
                return None
        obs = buffers.columns(slot, 0, len(actions)) if buffers and slot else None  # While the envs work.
        found: list[Any] = [None] * len(tracks)
        for read_ahead, batch in self._sources:
            replies.append(reply := read_ahead(self._patience))
            if not reply or (reader := self._readers.get(reply[batch])) is None:
                return None
            number, lane, read = reader
            if found[number] or (parts := read(reply, lane.id + 1)) is None:
                return None
            found[number] = parts
        records, seconds = zip(*found, strict=True)
        results = self._record.batched(b"".join(records), obs)
        self.sent, self._slot, elapsed = 0, None, time.monotonic() - self._started
        for (lane, _, _, entries, cut), packed, spent in zip(tracks, records, seconds, strict=True):
            lane.id += 1
            lane.count_step(spent, elapsed)
            if lane.mirror.follows_steps:
                steps = Packed(
                    self._record, packed, buffers.rows(slot, lane.whole) if buffers and slot else None
                )
                lane.mirror.follow_step(step_draft(entries, data[cut]), None, steps, spent)
        return results

    def hand_over(self) -> Call:
        """Make the step under way an ordinary call."""
        lanes = self._scheduler.lanes
        self._port.written_ahead.update(lanes[: self.sent])
        drafts = [step_draft(track.entries, self._data[track.cut]) for track in self._tracks]
        slot, self._slot, self.sent = self._slot, None, 0
        call = self._scheduler.submit("step", "step", self._everyone, drafts, slot=slot, now=self._started)
        for lane, (_, link), reply in zip(
            reversed(lanes), reversed(self._basis), self._replies, strict=False
        ):
            self._port.take_back(lane, link, reply)
        return call


def _basis(port: Switchboard) -> list[tuple[Usual | None, UnixConnection | ZmqConnection]]:
    return [(lane.usual, port.link(lane)) for lane in port.lanes]
