"""The life of batches on a worker: finding each a runner, passing its messages, and ending it.

A batch stays in `live`, and keeps its slot and its room, until its runner has really gone or is warm.
"""

from __future__ import annotations

import math
import os
import socket
import time
from collections import OrderedDict
from typing import Any

from zmqvec.envs.redaction import redact
from zmqvec.errors import printable
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.features import HAS_DIRECT
from zmqvec.protocol.messages import ID_BYTES, VERSION, extend, pack
from zmqvec.runner.counters import Counts
from zmqvec.runner.output import Echo
from zmqvec.runner.supervisor import Process, Supervisor
from zmqvec.transport.poller import Poller
from zmqvec.transport.shortage import explain, require_descriptors
from zmqvec.transport.unix_connection import CONTROL, PLAIN
from zmqvec.worker.attach import AttachListener
from zmqvec.worker.capacity import Capacity, Claim, left
from zmqvec.worker.events import Events, Kind
from zmqvec.worker.hosted_batch import HostedBatch
from zmqvec.worker.listener import Listener, Route
from zmqvec.worker.peers import Peers
from zmqvec.worker.pictures import Pictures
from zmqvec.worker.settings import Settings
from zmqvec.worker.snapshot_keys import find_keys
from zmqvec.worker.unshareable import Unshareable
from zmqvec.worker.warm import WarmRunners

_REMEMBERED = 4096
_SPARE_DESCRIPTORS = 24  # Kept for connections: on ipc://, ZeroMQ aborts if it has none for one.
_SHORTAGE_SECONDS = 5.0  # How long a new batch waits for descriptors or memory.
_ORPHAN_CLOSE_SECONDS = 8.0  # For each env of a private worker whose caller was killed.


def _gone(why: str, code: str = "unknown_batch") -> dict[str, Any]:
    """Return the error for requests to a batch that has ended."""
    return {"code": code, "message": why}


def _may_wait(batch: HostedBatch) -> bool:
    """Tell whether a batch whose runner could not be started gets another try."""
    return not batch.opened and time.monotonic() - batch.opened_at < _SHORTAGE_SECONDS


class Batches:
    """All of a worker's batches. `Handlers` calls it for requests, and the `Supervisor` for runners."""

    def __init__(
        self,
        settings: Settings,
        poller: Poller,
        listener: Listener,
        echo: Echo | None,
        forkserver: socket.socket | None,
    ) -> None:
        self.live: dict[bytes, HostedBatch] = {}
        self.ended: OrderedDict[bytes, HostedBatch] = OrderedDict()
        self.capacity = Capacity(settings)
        self.draining = False
        self.past = {served.name: Counts() for served in settings.envs}  # Of batches that have ended.
        self.events = Events(served.name for served in settings.envs)
        self.unshareable = Unshareable()
        self.restarts = self.kills = 0
        self._settings, self._listener = settings, listener
        self.snapshot_keys = (
            find_keys(settings.snapshot_keys, settings.keys) if settings.allow_snapshots else ()
        )
        self._ticked = time.monotonic()
        self._handover_ends = math.inf
        rules: Any = {"snapshot_keys": self.snapshot_keys, "policy_limits": settings.policy_limits}
        self._orders = {each.name: each.order(private=settings.private, **rules) for each in settings.envs}
        self._batch_of: dict[Process, HostedBatch] = {}
        self._joining: dict[HostedBatch, tuple[list[Any], float]] = {}  # The reply to `open`, and a deadline.
        self.peers = Peers(poller, listener, self.find)
        policy_seconds = settings.max_policy_seconds if settings.policy_limits else math.inf
        self.supervisor = Supervisor(
            poller, settings.limits, self._on_message, self._on_exit, echo, forkserver, policy_seconds
        )
        self.warm = WarmRunners(self.supervisor, self.capacity, settings.grace)
        self.pictures = Pictures(self.supervisor, settings.limits.max_message_bytes)
        self._attach_listener = (
            AttachListener(poller, self._attach, own_user_only=settings.own_user_only) if HAS_DIRECT else None
        )

    def find(self, batch_id: bytes) -> HostedBatch | None:
        return self.live.get(batch_id) or self.ended.get(batch_id)

    def held(self, now: float) -> list[Claim]:
        """Return the room that batches hold and would not give up to a new one."""
        return [batch.claim for batch in self.live.values() if not (batch.ending or self.expired(batch, now))]

    def expired(self, batch: HostedBatch, now: float) -> bool:
        # Only a tick learns of direct steps, and of time in which the worker itself was not running.
        silence = min(now, self._ticked) - batch.contact.time
        return not self._settings.private and silence > self._settings.lease

    def counts(self, batch: HostedBatch) -> Counts:
        return self.supervisor.counters.read(batch.process.slot) if batch.process else Counts()

    def add(self, batch: HostedBatch, now: float) -> None:
        """Host a batch that `capacity` has admitted."""
        self.live[batch.id] = batch
        self.make_room(batch.client, now)
        self._start_waiting()

    def make_room(self, client: str, now: float) -> None:
        """Close as few expired batches as the admitted ones and the reservations need."""
        for batch in sorted(self.live.values(), key=lambda batch: batch.contact.time):
            if batch.ending or not self.expired(batch, now):
                continue
            claims = [each.claim for each in self.live.values() if not each.ending] + self.capacity.reserved(
                now
            )
            own = [claim for claim in claims if claim.client == client]
            over_own = batch.client == client and min(left(self.capacity.per_client, own)) < 0
            if over_own or min(left(self.capacity.total, claims)) < 0:
                self.end(batch, _gone("its lease expired, and another batch needed its room"), "expiry")

    def _start_waiting(self) -> None:
        """Give each batch that has no runner a warm one, or a new one if there is room."""
        for batch in [batch for batch in self.live.values() if not batch.process and not batch.ending]:
            if batch.process or batch.ending:  # Ending one batch below comes back here for the others.
                continue
            if (process := self.warm.take(batch)) is None:
                if not self.warm.give_way(batch):
                    continue
                try:
                    require_descriptors(_SPARE_DESCRIPTORS)
                    process = self.supervisor.start(batch.served.slot_environ, batch.size)
                except (OSError, MemoryError) as error:  # Each tick tries again.
                    if not _may_wait(batch):
                        self._fail_open(
                            batch, _gone(f"the worker cannot start a runner: {explain(error)}", "full")
                        )
                    continue
            batch.process, self._batch_of[process] = process, batch
            self.supervisor.tell(process, self._orders[batch.served.name])
            self.forward(batch, batch.opening)

    def forward(self, batch: HostedBatch, frames: list[Any]) -> None:
        """Pass the latest request to the runner. If the runner is dying, its end will answer it."""
        process = batch.process
        if process and not process.link.closed:
            try:
                process.link.send(frames)
            except EOFError:
                pass
            except MemoryError as error:
                self.supervisor.give_up(process, error)

    def answer(self, batch: HostedBatch) -> None:
        """Send the stored reply to the connection that asked last."""
        if batch.reply and (frames := batch.unsent.admit(batch.route, batch.reply)):
            self._listener.send(batch.route, frames)

    def _on_message(self, process: Process, tag: int, message: Any) -> None:
        batch = self._batch_of.get(process)
        if batch is None:
            return
        if tag == CONTROL:
            self._on_report(batch, process, message)
            return
        if tag != PLAIN:
            self.peers.on_message(batch, tag, message)
            return
        batch.busy, batch.reply = False, message
        if batch.request["op"] == "open":
            self._on_open_reply(batch, message)
        self.answer(batch)

    def _on_open_reply(self, batch: HostedBatch, frames: list[Any]) -> None:
        batch.contact.time, batch.opening = time.monotonic(), []
        if not batch.opened:
            error = Decoder(self._settings.limits, opaque=True).decode(frames)["error"]
            why = printable(f"{error.get('type', '')} {error.get('message', '')}".strip(), 300)
            gone = _gone(f"it could not be opened: {why}")
            if error.get("alone"):  # No failure of the simulator: its client opens smaller batches instead.
                self._learn(batch, error["alone"])
                self.end(batch, gone, None)
            else:
                self._fail_open(batch, gone)
        elif batch.group and not batch.ending:
            self._joining[batch] = frames, time.monotonic() + _SHORTAGE_SECONDS
            batch.busy, batch.reply = True, None
            self._join_group(batch)

    def _join_group(self, batch: HostedBatch) -> None:
        """Finish the reply to `open`, unless there is no memory for mailboxes. Each tick then tries again."""
        (frames, deadline), attaches = self._joining[batch], batch.wants_direct and self._attach_listener
        try:
            token = self.peers.join(batch, likely_direct=bool(attaches) and self._settings.private)
        except (OSError, MemoryError) as error:
            if time.monotonic() > deadline:
                self._fail_open(batch, _gone(f"the worker has no shared memory: {explain(error)}", "full"))
            return
        del self._joining[batch]
        frames[0] = extend(frames[0], "token", token)
        if attaches:
            batch.token = os.urandom(ID_BYTES)
            frames[0] = extend(frames[0], "direct", attaches.offer(batch.token))
        batch.busy, batch.reply = False, frames

    def _learn(self, batch: HostedBatch, alone: dict[str, Any] | None) -> None:
        if not self._settings.private:  # There, one name stands for any factory.
            self.unshareable.learn(batch.served.name, alone)

    def _fail_open(self, batch: HostedBatch, error: dict[str, Any]) -> None:
        self.events.on_failed_open(batch, error["message"])
        self.end(batch, error, "failed_open")

    def _on_report(self, batch: HostedBatch, process: Process, report: dict[str, Any]) -> None:
        """Take one of the control messages that runner/main.py lists."""
        if report["op"] == "opened":
            batch.opened, batch.contact.time = True, time.monotonic()
            batch.revision = report["revision"]
            self._learn(batch, report.get("alone"))
            self.events.on_opened(batch, process.pid)
        elif report["op"] == "pictures":
            for picture in report["pictures"]:
                if "reason" in picture:  # It may quote an error of `render`.
                    picture["reason"] = redact(picture["reason"], batch.served.secrets)
            self.pictures.on_report(batch, report, time.monotonic())
        elif report["op"] == "progress":
            self._listener.send(
                batch.contact.route, pack({"v": VERSION, "op": "progress", "batch": batch.id})
            )
        elif report["op"] == "error":
            self.events.on_failed_request(batch, report["request"], report["code"], report["text"])
        elif report["op"] == "closed":
            batch.closed.add(report["env"])
            self._renew_grace(batch)
        elif report["op"] == "detached":
            self.end(batch, _gone("its client closed the direct link"))
        elif report["op"] == "released" and not process.leaving:
            if report["reusable"] and not self.draining:
                self.warm.keep(process, batch)
                self._finish(batch)
            else:
                self.supervisor.stop(process, self._settings.grace)

    def _renew_grace(self, batch: HostedBatch) -> None:
        """Give the next env its own time to close. A shared worker that is shutting down has no more."""
        if batch.process and (self._settings.private or not self.draining):
            grace = _ORPHAN_CLOSE_SECONDS if self.draining else max(batch.grace or 0, self._settings.grace)
            batch.process.kill_at = time.monotonic() + grace

    def _attach(self, message: dict[str, Any], fd: int) -> None:
        token = message.get("token")
        batch = next((each for each in self.live.values() if each.token and each.token == token), None)
        if batch and batch.process and not batch.busy and not batch.ending:
            self.supervisor.tell(batch.process, {"op": "attach"}, [fd])  # First, since it can raise OSError.
            batch.token, batch.direct = None, True
            self.peers.leave(batch, _gone("its client has attached to its runner"))

    def end(self, batch: HostedBatch, error: dict[str, Any], kind: Kind | None = "close") -> None:
        """Begin to end a batch. `error` is for any request that it will not run.

        `kind` is the event to announce, if any. With "kill", the runner gets no time to close its envs.
        """
        first = batch.ending is None
        if first:
            batch.ending = error
            self.peers.on_ending(batch)
        if first and kind:
            self.events.announce(batch, kind, error["message"], in_log="closing: ")
        process = batch.process
        if process is None:
            self._finish(batch)
        elif kind == "kill" or (batch.busy and not batch.opened):
            self.kills += first and batch.opened
            self.supervisor.stop(process, 0)
        elif first and batch.opened and batch.signature and not self.draining:
            self.supervisor.tell(process, {"op": "release"})
            process.kill_at = time.monotonic() + self._settings.grace
        elif first:
            self.supervisor.stop(process, self._settings.grace)

    def close(self, batch: HostedBatch, route: Route, reply: dict[str, Any], *, force: bool) -> None:
        batch.closer = (route, reply)
        self.end(batch, _gone("its client closed it" + " by force" * force), "kill" if force else "close")
        if batch.grace:
            self._renew_grace(batch)

    def _on_exit(self, process: Process, how: str, last_lines: str) -> None:
        self.warm.forget(process)
        if batch := self._batch_of.get(process):
            if process.pid is None and not batch.ending and _may_wait(batch):
                del self._batch_of[process]  # No process could be had, so the next tick tries again.
                batch.process = None
                return
            if not batch.ending:
                self.events.on_crash(batch, how)
                # On a line of its own, since a client's log keeps only an error's first line.
                if not self._settings.private:
                    last_lines = redact(last_lines, batch.served.secrets)
                said = f"\nIts last output:\n{last_lines}" if last_lines else ""
                batch.ending = _gone(f"the runner {how}{said}", "runner_died")
            elif batch.closed and (unclosed := batch.unclosed):
                what = f"its runner {how} with {len(unclosed)} envs yet to close; --grace allows longer"
                self.events.warn(batch, what)
            if batch.closer and batch.progress:
                batch.closer[1]["unclosed"] = batch.unclosed
            self._finish(batch)
        self._start_waiting()

    def _finish(self, batch: HostedBatch) -> None:
        """Free the room of a batch whose runner is gone or warm, and answer whoever waits for it."""
        self.peers.leave(batch, batch.ending or {})
        self.pictures.forget(batch)
        self._joining.pop(batch, None)
        name = batch.served.name
        self.past[name] = self.past[name].plus(self.counts(batch))
        if batch.process:
            self.supervisor.counters.writer(batch.process.slot)(*Counts())
            del self._batch_of[batch.process]
        if batch.closer:
            self._listener.send(batch.closer[0], pack(batch.closer[1]))
        elif batch.busy:
            self._listener.send(batch.route, pack(batch.request | {"error": batch.ending}))
        elif batch.notify and self.draining:
            self._listener.send(
                batch.contact.route,
                pack({"v": VERSION, "op": "notice", "batch": batch.id, "error": batch.ending}),
            )
        batch.retire()
        self.ended[batch.id] = self.live.pop(batch.id)
        if len(self.ended) > _REMEMBERED:
            self.ended.popitem(last=False)
        self._start_waiting()

    def drain(self, now: float) -> None:
        """End every batch: at once, or after the hand-over time if its client wants to move it away."""
        self.draining, self._handover_ends = True, now + self._settings.handover_seconds
        self.warm.stop_all()
        # Those without a runner go first, so that none is started for them.
        for batch in sorted(self.live.values(), key=lambda batch: batch.process is not None):
            if batch.process:
                batch.process.kill_at = min(batch.process.kill_at, now + self._settings.shutdown_seconds)
            self._see_off(batch, now)

    def _see_off(self, batch: HostedBatch, now: float) -> None:
        """During a shutdown, ask a batch's client to move it away, or end it."""
        if batch.handover and batch.opened and not batch.ending and now < self._handover_ends:
            self._listener.send(batch.contact.route, pack({"v": VERSION, "op": "leaving", "batch": batch.id}))
        else:
            self.end(batch, _gone("the worker is shutting down", "draining"))

    def excuse(self, seconds: float, now: float) -> None:
        """Hold against no client and no runner the time for which the worker itself was not running."""
        for contact in {id(batch.contact): batch.contact for batch in self.live.values()}.values():
            contact.time = min(contact.time + seconds, now)
        for process in self.supervisor.processes.values():
            process.kill_at += seconds
        self._handover_ends += seconds

    def tick(self, now: float) -> None:
        self._ticked = now
        self._start_waiting()
        self.supervisor.tick(now)
        self.pictures.tick(now)
        if self._attach_listener:
            self._attach_listener.tick(now)
        self.warm.stop_expired(now)
        for batch in list(self.live.values()):
            if batch.closer and batch.progress:
                route, reply = batch.closer
                self._listener.send(route, pack(reply | {"op": "closing", "unclosed": batch.unclosed}))
            if batch.ending:
                continue
            if batch in self._joining:
                self._join_group(batch)
                self.answer(batch)
            if batch.direct and (steps := self.counts(batch).steps) != batch.steps_seen:
                batch.steps_seen, batch.contact.time = steps, now
            if batch.owner is not None and batch.owner not in self._listener.allowed.names:
                self.end(batch, _gone("its client's key was revoked", "unauthorized"))
            elif now - batch.contact.time > self._settings.longest_silence:
                self.end(
                    batch, _gone(f"its client was silent for {now - batch.contact.time:.0f} s"), "expiry"
                )
            elif self.draining:
                self._see_off(batch, now)

    def close_all(self) -> None:
        if self._attach_listener:
            self._attach_listener.close()
        self.peers.close()
        self.supervisor.close()
