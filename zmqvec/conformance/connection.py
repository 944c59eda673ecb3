"""One socket to the worker under test. Every reply is held to the rules that all replies share."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import zmq

from zmqvec.conformance.values import MAX_BYTES, Reader, pack
from zmqvec.conformance.verdicts import NoReply, Words, expect, is_list, show
from zmqvec.transport.addresses import Address
from zmqvec.transport.keys import ClientKeys

_ENVELOPE = ("v", "op", "id", "batch")
_ENDINGS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_ENDINGS |= zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_DISCONNECTED


@dataclass
class Reply:
    """A decoded message. Indexing gives a field, or None if it is absent."""

    header: dict[Any, Any]
    delimited: bool
    raw_frames: list[bytes]
    codes: set[int]
    codecs: set[int]

    def __getitem__(self, name: str) -> Any:
        return self.header.get(name)

    @property
    def code(self) -> str | None:
        return None if self["error"] is None else self["error"]["code"]

    @property
    def fields(self) -> Any:
        """What to show of it."""
        if self.code:
            return Words(f"the error {show(self.code)}: {show(self['error']['message'])}")
        body = {key: value for key, value in self.header.items() if key not in _ENVELOPE}
        return Words(f"a good reply: {show(body)}")

    def ok(self) -> Reply:
        expect(self.code is None, f"a good reply to `{self['op']}`", self.fields)
        return self

    def refused(self, *codes: str, to: str = "") -> Reply:
        expect(self.code in codes, f"the error {' or '.join(codes)}" + (to and f" for {to}"), self.fields)
        return self


class Connection:
    """A socket whose every wait ends after `timeout` seconds, or when the worker hangs up."""

    def __init__(
        self, context: zmq.Context, address: Address, keys: ClientKeys | None, timeout: float, kind: int
    ) -> None:
        self.timeout = timeout
        self.numpy_maps = False
        self._socket = context.socket(kind)
        self._socket.linger, self._socket.maxmsgsize, self._socket.ipv6 = 0, MAX_BYTES, address.ipv6
        if keys:
            keys.apply(self._socket)
        self._monitor = self._socket.get_monitor_socket(_ENDINGS)
        self._socket.connect(str(address))

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close()

    def send(self, *frames: bytes) -> None:
        with contextlib.suppress(zmq.Again):  # The connection has ended, which the next wait reports.
            self._socket.send_multipart(frames, zmq.NOBLOCK)

    def wait(self, seconds: float) -> bool:
        """Wait for a message. Returns False once the time is up, or the worker has ended the connection."""
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._monitor, zmq.POLLIN)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if poller.poll(math.ceil(min(left, 60) * 1000)):
                return bool(self._socket.poll(0))
        return False

    def discard(self, seconds: float) -> bool:
        """Throw the next message away unread. Returns False if none came."""
        return self.wait(seconds) and bool(self._socket.recv_multipart())

    @property
    def dropped(self) -> bool:
        return bool(self._monitor.poll(0))

    def receive(self, request: str) -> Reply:
        if not self.wait(self.timeout):
            what = "the worker ended the connection" if self.dropped else f"nothing in {self.timeout:g} s"
            raise NoReply(f"a reply to {request}", Words(what))
        frames = self._socket.recv_multipart()
        delimited = len(frames) > 1 and not frames[0]
        reader = Reader(frames[delimited:], self.numpy_maps)
        header = reader.read()
        reply = Reply(header, delimited, frames[delimited + 1 :], reader.codes, {*reader.codecs.values()})
        expect(all(type(key) is str for key in header), "a header with string keys", header, "1.2")
        expect(type(reply["v"]) is int and reply["v"] == 1, "`v` 1 in every reply", reply["v"], "1.2")
        if (error := reply["error"]) is not None:
            fits = isinstance(error, dict) and is_list([error.get("code"), error.get("message")], str)
            expect(fits, "`error` as a map with the strings `code` and `message`", error, "6")
        warnings = reply["warnings"]
        expect(warnings is None or is_list(warnings, str), "`warnings` as a list of strings", warnings, "5.4")
        return reply

    def ask(self, request: dict[str, Any], frames: Sequence[bytes] = (), *, delimited: bool = False) -> Reply:
        """Send a request that has a valid envelope, and return its reply."""
        self.send(*[b""] * delimited, pack(request), *frames)
        reply = self.receive(f"`{request['op']}`")
        for name in filter(request.__contains__, _ENVELOPE[1:]):
            repeated = type(reply[name]) is type(request[name]) and reply[name] == request[name]
            expect(repeated, f"the request's `{name}`, {show(request[name])}, back", reply[name], "1.2")
        rule = "an empty first frame in the reply if, and only if, the request had one"
        expect(reply.delimited == delimited, rule, Words("one" if reply.delimited else "none"), "1.1")
        return reply
