"""The runner: the process that hosts one batch, for its worker or for an attached client.

Control messages from the worker: `serve` (expect an `open`), `attach` (a client's socket), `release` (forget
the client, keep the envs), `records` (a socket for log records), `preflight` (try one env), `pictures`
and `exit`.
To the worker: `opened`, ahead of the reply to an `open` that worked;
`detached` (the client's connection closed); `released`; `closed`, for each env at the end; `error`, for a
request that failed; `progress`, during a long rollout; `tried`, after `preflight`; `pictures`.
Whichever of the two posts the batch's requests also sends `mailboxes`.
"""

from __future__ import annotations

import contextlib
import pickle
import socket
import threading
import time
from typing import Any

from zmqvec.envs.attributes import Access, PolicyLimits
from zmqvec.envs.batch import Batch
from zmqvec.envs.policies import Overseer
from zmqvec.envs.preflight import try_env
from zmqvec.envs.revisions import Revision
from zmqvec.envs.session import Session
from zmqvec.envs.single import EnvBatch
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import field
from zmqvec.runner import records
from zmqvec.runner.counters import Counters
from zmqvec.runner.lanes import Lanes
from zmqvec.runner.pictures import Photographer
from zmqvec.runner.spin import Spinner
from zmqvec.shm.mailboxes import DEPTH, BadMailboxesError, Mailbox
from zmqvec.transport.poller import Poller
from zmqvec.transport.unix_connection import CONTROL, RING, UnixConnection

_MOST_UNSENT = 1000  # Reports of errors that are kept for a worker that does not read.


class Runner:
    def __init__(self, worker: UnixConnection, limits: Limits, counters: Counters, slot: int) -> None:
        self._worker, self._limits, self._counters = worker, limits, counters
        self._count = counters.writer(slot)
        self._busy_since = counters.busy_since(slot)
        self._overseer = Overseer(counters.in_policy(slot), self._report_progress)
        self._photographer: Photographer | None = None
        self._pictures_wanted: dict[str, Any] | None = None  # An order that waits for all envs to be at rest.
        self._client: UnixConnection | None = None
        self._session = Session(limits, Access())
        self._batch: Batch | None = None
        self._revision: Revision | None = None
        self._mailbox: Mailbox | None = None
        self._lanes: Lanes | None = None  # Only for a batch with threads.
        self._poller = Poller()
        self._poller.add(worker.socket.fileno(), self._read_worker)
        self._running = True
        self._closing = threading.Lock()  # Envs close in their own threads.

    def run(self) -> None:
        spinner, busy_since = Spinner(self._poller), self._busy_since
        try:
            while self._running:
                if self._lanes and self._lanes.busy:
                    busy_since[0] = self._lanes.busy_since()
                    ready = self._lanes.wait()
                else:
                    busy_since[0] = 0.0
                    ready = spinner.wait(may_spin=not self._counters.crowded)
                    busy_since[0] = spinner.woke_at
                # All that is ready runs, so that a request already sent is answered before an `exit`.
                for callback in ready:
                    callback()
                    if self._pictures_wanted and not (self._lanes and self._lanes.busy):
                        self._take_pictures(self._pictures_wanted)
        except EOFError:
            pass  # The worker is gone.
        finally:
            self._detach()
            if self._batch:
                self._report_closed(None)
                self._batch.close(self._report_closed)

    def _take_pictures(self, order: dict[str, Any]) -> None:
        self._pictures_wanted = None
        if self._batch:
            self._photographer = self._photographer or Photographer(self._batch, self._worker.control)
            self._photographer.take(order["count"], order["size"])

    def _report_closed(self, env: int | None) -> None:
        """Tell the worker that an env has closed, or with None that the first is about to."""
        with self._closing, contextlib.suppress(EOFError):
            self._worker.control({"op": "closed", "env": env})

    def _report_error(self, op: str, error: dict[str, Any]) -> None:
        """Tell the worker of a failed request, since it reads no replies and sees no direct ones."""
        if self._worker.unsent >= _MOST_UNSENT:
            return
        text = printable(f"{error.get('type', '')} {error['message']}".strip(), 300)
        with contextlib.suppress(EOFError):
            self._worker.control({"op": "error", "request": op, "code": error["code"], "text": text})

    def _report_progress(self) -> None:
        self._count(*self._session.executor.counts)
        self._busy_since[0] = time.monotonic()
        if self._worker.unsent < _MOST_UNSENT:
            with contextlib.suppress(EOFError):
                self._worker.control({"op": "progress"})

    def _take_requests(self) -> None:
        """Run what is in the mailboxes. A later request rings anew, so it cannot starve the worker."""
        mailbox, session = self._mailbox, self._session
        try:
            for _ in range(DEPTH):
                if not (mailbox and (order := mailbox.take())):
                    break
                if self._lanes:
                    self._lanes.start(order)
                    continue
                part = session.parts.answer(order.message, order.block)
                self._count(*session.executor.counts)
                mailbox.answer(order, part)
        except (EOFError, BadMailboxesError):
            if not self._client:
                raise
            self._lose_client()

    def _read_worker(self) -> None:
        for tag, message in self._worker.receive():
            if tag == CONTROL and message["op"] != "mailboxes":
                self._obey(message)
            else:
                self._serve(self._worker, tag, message)

    def _read_client(self) -> None:
        try:
            if client := self._client:
                for tag, message in client.receive():
                    self._serve(client, tag, message)
                if client.fds:
                    raise EOFError
        except (EOFError, BadMailboxesError, ProtocolError):  # Or it sent bad mailboxes.
            self._lose_client()

    def _lose_client(self) -> None:
        self._detach()
        self._worker.control({"op": "detached"})

    def _serve(self, owner: UnixConnection, tag: int, message: Any) -> None:
        if tag == CONTROL:
            self._use_mailboxes(owner, message)
        if tag in (CONTROL, RING):
            self._take_requests()
            return
        if self._lanes:
            self._lanes.finish()
        session, was_open = self._session, self._session.opened
        reply = session.handle(message)
        self._batch = session.batch
        if session.opened:
            self._count(*session.executor.counts)
        if session.opened and not was_open:
            revision = self._revision and self._revision.text
            self._worker.control({"op": "opened", "revision": revision, "alone": session.alone})
        owner.send(reply)

    def _use_mailboxes(self, owner: UnixConnection, fields: dict[str, Any]) -> None:
        self._drop_mailboxes()
        session, batch = self._session, self._batch
        if not session.opened:
            raise ProtocolError("a batch takes mailboxes once it is open")
        number = field(fields, "number", int)
        self._mailbox = mailbox = Mailbox(number, [owner.fds.popleft() for _ in range(len(owner.fds))], owner)
        if mailbox.bell is not None:
            try:
                self._poller.add(mailbox.bell, self._take_requests, edges=True)
            except OSError as error:
                raise BadMailboxesError("the bell cannot be watched") from error
        if isinstance(batch, EnvBatch) and batch.threads.count > 1:
            self._lanes = Lanes(
                mailbox, session.parts, batch, self._poller, lambda: self._count(*session.executor.counts)
            )

    def _drop_mailboxes(self) -> None:
        mailbox, lanes, self._mailbox, self._lanes = self._mailbox, self._lanes, None, None
        if lanes:
            lanes.close()
        if mailbox:
            if mailbox.bell is not None:
                with contextlib.suppress(KeyError, OSError):  # It may have been nothing that can be watched.
                    self._poller.remove(mailbox.bell)
            mailbox.close()

    def _obey(self, order: dict[str, Any]) -> None:
        match order["op"]:
            case "serve":
                limits = order["policy_limits"] and PolicyLimits(*order["policy_limits"])
                access = Access(
                    order["allow_attrs"], order["private"], order["snapshot_keys"], order["secrets"], limits
                )
                if not (self._revision or access.private):  # A warm runner keeps the one that it has.
                    self._revision = Revision(order["revision"], order["script"])
                self._session = Session(
                    self._limits,
                    access,
                    lambda: pickle.loads(order["recipe"]),
                    native=order["native"],
                    share=order["share"],
                    batch=self._batch,
                    revision=self._revision,
                    on_error=self._report_error,
                    overseer=self._overseer,
                )
            case "preflight":
                failure, self._batch = try_env(self._session, self._limits), self._session.batch
                self._worker.control(
                    {
                        "op": "tried",
                        "failure": failure and printable(failure, 8000, lines=True),
                        "alone": self._session.alone,
                    }
                )
            case "attach":
                self._attach(socket.socket(fileno=self._worker.fds.popleft()))
            case "pictures":
                self._pictures_wanted = order
            case "release":
                self._detach()
                self._photographer = self._pictures_wanted = None
                spoilt = self._session.executor.changed or self._session.replies.last_failure is not None
                self._worker.control({"op": "released", "reusable": not spoilt})
            case "records":
                records.send_to(self._worker.fds.popleft())
            case "exit":
                self._take_requests()  # One that was posted before is still answered.
                self._running = False

    def _attach(self, sock: socket.socket) -> None:
        self._drop_mailboxes()
        self._client = client = UnixConnection(sock, self._limits.max_message_bytes, takes_fds=True)
        self._poller.add(sock.fileno(), self._read_client)
        self._worker.defer_writes(self._poller)  # A frozen worker must not hold up this client.
        self._session.go_direct()
        with contextlib.suppress(EOFError):  # The next read reports it.
            client.control({"op": "attached"})

    def _detach(self) -> None:
        self._drop_mailboxes()
        if self._client:
            self._poller.remove(self._client.socket.fileno())
            self._client.close()
            self._client = None
            self._worker.defer_writes(None)
