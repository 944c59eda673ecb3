"""The Port of a real client: it carries each lane's messages over ZeroMQ or a direct link."""

from __future__ import annotations

import contextlib
import socket
import time
from functools import partial
from typing import Any

from zmqvec.client.batch_state import BatchState
from zmqvec.client.buffers import Buffers
from zmqvec.client.discovery import Discovery
from zmqvec.client.leases import Leases
from zmqvec.client.requests import Request
from zmqvec.client.search import Search
from zmqvec.client.spec import Spec
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import ProtocolError, RefusedError, WorkerLostError, ZmqVecError
from zmqvec.protocol.messages import STAMPED_BATCH, VERSION, is_id, pack, peek
from zmqvec.transport.addresses import Address
from zmqvec.transport.poller import Poller
from zmqvec.transport.unix_connection import CAN_ATTACH, CONTROL, LINK_VERSION, UnixConnection, dial
from zmqvec.transport.zmq_connection import ZmqConnection

FAREWELL_SECONDS = 10.0
_PARTING_SECONDS = 2.0  # How long `close` tries to reach a worker.
# How long a broken connection has to come back. Replay loses nothing by moving, so it waits less.
_GRACE_SECONDS = {"raise": 3.0, "restart": 3.0, "replay": 1.0}


class Switchboard:
    def __init__(self, spec: Spec, discovery: Discovery) -> None:
        self.lanes: list[BatchState] = []
        self.buffers: Buffers | None = None
        self.written_ahead: set[BatchState] = set()  # `Express` has sent their next request already.
        self._spec, self._discovery = spec, discovery
        self._poller = Poller()
        self._finder = Search(discovery, spec, self.lanes, self._poller)
        self._leases = Leases(discovery.keys)
        self._links: dict[Address, ZmqConnection] = {}
        self._link_of: dict[BatchState, ZmqConnection] = {}
        self._lane_of: dict[bytes, BatchState] = {}
        self._direct: dict[BatchState, UnixConnection] = {}
        self._attaching: dict[BatchState, UnixConnection] = {}
        self._severed: set[BatchState] = set()  # Their direct link closed; only the worker can say why.
        self._graves: set[UnixConnection] = (
            set()
        )  # To abandoned runners, which may still write to their slot.
        self._sent: dict[BatchState, list[Any]] = {}
        self._farewells: dict[bytes, tuple[ZmqConnection, float]] = {}

    def is_direct(self, lane: BatchState) -> bool:
        return lane in self._direct

    def link(self, lane: BatchState) -> UnixConnection | ZmqConnection:
        return self._direct.get(lane) or self._link_of[lane]

    @property
    def calm(self) -> bool:
        """Nothing is under way, so nothing needs `poll` or `tick`."""
        unsettled = self._farewells or self._graves or self._severed
        return not unsettled and all(link.calm for link in self._links.values())

    def path(self, lane: BatchState) -> str:
        return "direct" if lane in self._direct else "ipc" if lane.offer.address.path else "tcp"

    def send(self, lane: BatchState, frames: list[Any], request: Request, now: float) -> None:
        if ahead := lane in self.written_ahead:
            self.written_ahead.remove(lane)
        request.direct = lane in self._direct
        if direct := self._direct.get(lane):
            self._sent[lane], direct.slot = frames, request.slot
            try:
                if not ahead:
                    direct.request(frames, request.slot)
            except EOFError:
                self._sever(lane)
            return
        assert lane.batch is not None
        if request.op == "open":
            self._link_of[lane], self._lane_of[lane.batch] = self._link_to(lane), lane
        link = self._link_of[lane]
        (link.expect if ahead else link.send)(lane.batch, frames, now, request.timeout)

    def take_back(self, lane: BatchState, link: UnixConnection | ZmqConnection, data: bytes | None) -> None:
        """Handle what `read_ahead` returned for this lane's link."""
        if data is None:
            return
        if isinstance(link, UnixConnection):
            self._read_direct(lane, link, data)
        else:
            self._on_message(link.address, [data])

    def _link_to(self, lane: BatchState) -> ZmqConnection:
        offer: WorkerInfo = lane.offer
        if offer.address not in self._links:
            self._links[offer.address] = ZmqConnection(
                offer.address,
                self._discovery.keys,
                self._spec.options.limits,
                self._poller,
                resends="resend" in offer.features,
                grace=min(_GRACE_SECONDS[self._spec.options.on_failure], lane.timeouts.connect),
                on_message=partial(self._on_message, offer.address),
                on_lost=partial(self._on_lost, offer.address),
            )
        link = self._links[offer.address]
        link.expect_back(time.monotonic())  # Its worker has just answered a hello.
        return link

    def settle(self, lane: BatchState, now: float) -> None:
        if lane not in self._direct:
            self._link_of[lane].settle(lane.batch, now)

    def attach(self, lane: BatchState, reply: dict[str, Any]) -> bool:
        assert lane.batch is not None
        options = self._spec.options
        if lane.offer.lease is not None:
            self._leases.keep(lane.batch, lane.offer.address, lane.offer.lease)
        if self.buffers is None:
            self.buffers = Buffers(self._spec.observations, self.lanes, shared=options.direct and CAN_ATTACH)
        offered = reply.get("direct")
        if not options.direct or type(offered) is not dict or not is_id(offered.get("token")):
            return False
        if (
            type(offered.get("link")) is not int
            or offered["link"] != LINK_VERSION
            or not (sock := dial(offered.get("socket")))
        ):
            return False
        self._attaching[lane] = link = UnixConnection(sock, options.limits.max_message_bytes)
        link.watch(self._poller, partial(self._read_direct, lane, link))
        pool = self.buffers.pool
        window = pool.window(lane.env_ids[0]) if pool else None
        with contextlib.suppress(EOFError):  # Reading from it reports that.
            link.control({"token": offered["token"], "window": window}, [pool.fd] if pool else [])
        return True

    def _read_direct(self, lane: BatchState, link: UnixConnection, data: bytes | None = None) -> None:
        if link.closed:
            return
        try:
            messages = link.receive(data)
        except EOFError:
            messages = None
        if self._direct.get(lane) is link:
            if messages is None:
                self._sever(lane)
            for tag, frames in messages or ():
                if tag != CONTROL and self._direct.get(lane) is link:
                    self._deliver(lane, frames)
        elif messages is None or messages:
            attaching = self._attaching.get(lane) is link
            if attaching and messages:
                self._direct[lane] = link
            else:
                link.close()
                self._graves.discard(link)
            if attaching:
                del self._attaching[lane]
                lane.attached(time.monotonic())

    def _sever(self, lane: BatchState) -> None:
        self._direct.pop(lane).close()
        self._severed.add(lane)
        if lane.flight:
            self.send(lane, self._sent[lane], lane.flight, time.monotonic())

    def _deliver(self, lane: BatchState, frames: list[Any]) -> None:
        if lane.on_usual_reply(frames, time.monotonic()):
            return
        try:
            reply = self._spec.decoder.decode(frames)
        except ProtocolError as error:
            lane.fail(error, time.monotonic())
        else:
            lane.on_reply(reply, time.monotonic())

    def _on_message(self, address: Address, frames: list[Any]) -> None:
        lane = self._lane_of.get(frames[0][STAMPED_BATCH])
        if lane and lane.on_usual_reply(frames, time.monotonic()):
            return
        problem = None
        try:
            reply = self._spec.decoder.decode(frames)
        except ProtocolError as error:
            problem, reply = error, {}
            with contextlib.suppress(ProtocolError):
                reply = peek(frames[0])
        batch: Any = reply.get("batch")
        if not is_id(batch):
            self._on_lost(address, problem or ProtocolError("a reply names no batch"))
        elif (lane := self._lane_of.get(batch)) is None:
            if batch in self._farewells and type(op := reply.get("op")) is str and op == "close":
                self._end_farewell(batch)
        elif problem:
            lane.fail(problem, time.monotonic())
        else:
            if direct := self._direct.get(lane):  # A notice must not overtake the runner's last reply.
                for _ in range(256):
                    self._read_direct(lane, direct)
            if lane.batch == batch:
                lane.on_reply(reply, time.monotonic())

    def _on_lost(self, address: Address, error: ZmqVecError) -> None:
        now = time.monotonic()
        for lane, link in list(self._link_of.items()):
            if link.address == address and lane.flight and lane not in self._direct:
                code = "unauthorized" if isinstance(error, RefusedError) else ""
                lane.fail(type(error)(str(error)), now, code=code)

    def abandon(self, lane: BatchState, *, force: bool) -> None:
        batch, now = lane.batch, time.monotonic()
        assert batch is not None
        link = self._link_of.pop(lane)
        del self._lane_of[batch]
        self._leases.drop(batch)
        self._severed.discard(lane)
        self._sent.pop(lane, None)
        if direct := self._direct.pop(lane, None) or self._attaching.pop(lane, None):
            if direct.slot:
                self._graves.add(direct)
                with contextlib.suppress(OSError):
                    direct.socket.shutdown(socket.SHUT_WR)
            else:
                direct.close()
        self._farewells[batch] = (link, now + FAREWELL_SECONDS)
        link.send(
            batch,
            pack({"v": VERSION, "op": "close", "id": 0, "batch": batch, "force": force}),
            now,
            FAREWELL_SECONDS,
        )

    def _end_farewell(self, batch: bytes) -> None:
        self._farewells.pop(batch)[0].settle(batch)

    @property
    def parted(self) -> bool:
        """Every `close` has been answered, or its worker is gone."""
        now = time.monotonic()
        return all(
            link.down_since is not None or link.unreachable(now, _PARTING_SECONDS)
            for link, _ in self._farewells.values()
        )

    def place(self, lane: BatchState) -> None:
        self._finder.search()

    def poll(self, timeout: float) -> None:
        """Handle what has arrived, waiting up to `timeout` for something."""
        links, found = self._links.values(), False
        for link in list(links):
            if link.unchecked and link.drain():
                found = True
        if found:
            if not any(link.unchecked for link in links):
                return
            timeout = 0  # A busy link must not starve the others.
        for callback in self._poller.wait(timeout):
            callback()

    def catch_up(self) -> None:
        """Handle all that has arrived, without waiting."""
        for link in list(self._links.values()):
            link.drain()
        for callback in self._poller.wait(0):
            callback()

    def tick(self, now: float) -> None:
        for batch in [batch for batch, (_, deadline) in self._farewells.items() if deadline < now]:
            self._end_farewell(batch)
        for lane in list(self._severed):
            if lane.flight and self._link_of[lane].down_since is not None:
                lane.fail(WorkerLostError("the worker is gone, and the runner with it"), now)
        # A simulator may take minutes to build, but its worker must answer the door meanwhile.
        for link in [link for link in self._links.values() if link.dialing_since is not None]:
            for lane in [lane for lane, own in self._link_of.items() if own is link and lane.flight]:
                if lane.flight and lane.flight.op == "open" and link.unreachable(now, lane.timeouts.connect):
                    lane.fail(
                        WorkerLostError(f"the worker was not reached within {lane.timeouts.connect:g} s"), now
                    )
        used = {*self._link_of.values(), *(link for link, _ in self._farewells.values())}
        for address, link in list(self._links.items()):
            if link in used:
                link.tick(now)
            else:
                self._links.pop(address).close()

    def close(self) -> None:
        self._finder.close()
        self._leases.close()
        for link in self._links.values():
            link.close()
        for grave in self._graves:
            grave.close()
        if self.buffers:
            self.buffers.close()
        self._poller.close()
