"""Telling the messages of the worker's own user from other users', for a worker without keys.

A message tells its routing id, which any peer can choose, and its connection's descriptor, which a later
connection may have by the time that the message is read. So neither is an identity. Instead, each handshake
gets a serial number, which ZeroMQ attaches to that connection's messages and no peer can set.

The socket's monitor reports a connection before its handshake begins, and its end before its descriptor is
closed. The reports are read before each number is given out. So a number and a descriptor name one
connection, and its user was looked up while it still waited for the handshake.
"""

from __future__ import annotations

import contextlib
import math
import socket
import struct
from typing import Literal

import zmq

from zmqvec.transport.poller import Poller
from zmqvec.transport.sockets import readable
from zmqvec.worker.peer_user import is_own_user, kernel_socket

_MONITOR = "inproc://connections"

# A sender is "gone" if its connection has closed, and is not known to have been our user's.
Sender = Literal["admitted", "stranger", "gone"]


class OwnUserGate:
    """Make it before `router` binds.

    Attributes:
        routes: The routing id and the number of each connection of our user that is open and has sent a
            message. A reply to any other id could reach a stranger who has taken that id.
    """

    def __init__(self, router: zmq.Socket, poller: Poller) -> None:
        kernel_socket()
        self.routes: dict[bytes, object] = {}
        self._next = 0
        # By descriptor: the number from which all its connections have been our user's, the number from
        # which its present connection has been open, and that connection's routing id.
        self._own_since: dict[int, int] = {}
        self._open_since: dict[int, int] = {}
        self._route_of: dict[int, bytes] = {}
        self._monitor = router.context.socket(zmq.PAIR)
        self._monitor.linger = 0
        self._monitor.rcvhwm = 0  # A full monitor would stall the whole context.
        router.monitor(_MONITOR, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._monitor.connect(_MONITOR)
        poller.add(self._monitor.fileno(), self._read_monitor)
        self._read_monitor()

    def number_handshake(self) -> bytes:
        """Return the user id with which to answer a ZAP request that has been received."""
        self._read_monitor()
        self._next += 1
        return b"%d" % (self._next - 1)

    def sender(self, route: bytes, frame: zmq.Frame) -> Sender:
        """Tell whom a frame of a message came from."""
        label = frame.get("User-Id")  # type: ignore[arg-type]
        if self.routes.get(route) == label:
            return "admitted"
        self._read_monitor()
        number, fd = int(label), int(frame.get(zmq.SRCFD))
        is_open = number >= self._open_since.get(fd, math.inf)
        if number < self._own_since.get(fd, math.inf):
            return "stranger" if is_open else "gone"
        if is_open:
            self.routes[route], self._route_of[fd] = label, route
        return "admitted"

    def _read_monitor(self) -> None:
        while readable(self._monitor):
            event, fd = struct.unpack("=HI", self._monitor.recv_multipart()[0])
            self._open_since.pop(fd, None)
            self.routes.pop(self._route_of.pop(fd, b""), None)
            if event == zmq.EVENT_ACCEPTED:
                self._open_since[fd], since = self._next, self._own_since.pop(fd, self._next)
                if _is_own(fd):
                    self._own_since[fd] = since


def _is_own(fd: int) -> bool:
    """If the descriptor was closed meanwhile, the answer does not matter: its connection gets no number."""
    with contextlib.suppress(OSError, ValueError, TypeError):  # It may be any kind of file by now.
        connection = socket.socket(fileno=fd)
        try:
            return is_own_user(connection)
        finally:
            connection.detach()
    return False
