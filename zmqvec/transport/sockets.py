"""ZeroMQ sockets with our settings, and whole messages on them."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import zmq

from zmqvec.transport.addresses import Address
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.shortage import require_descriptors

ZERO_COPY_BYTES = 1 << 16  # From this size up, ZeroMQ sends from our buffer and keeps a reference to it.
FRAME_SLACK = 1 << 20  # A frame this little over the limit is still read, so that it can be refused in words.
_CONTEXT_DESCRIPTORS = 8  # ZeroMQ aborts the process if it runs out while it starts its threads.

# pyzmq's enums and Python wrappers cost more than the calls beneath them, on a path taken at every step.
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_POLLIN = int(zmq.POLLIN)
_Base: Any = zmq.backend.Socket
_send, _recv = _Base.send, _Base.recv

CONNECTED, DISCONNECTED = int(zmq.EVENT_HANDSHAKE_SUCCEEDED), int(zmq.EVENT_DISCONNECTED)
KEY_REFUSED = int(zmq.EVENT_HANDSHAKE_FAILED_AUTH)
HANDSHAKE_FAILED = int(zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)


def readable(socket: zmq.Socket) -> object:
    """Tell whether a message waits.

    The socket's descriptor signals only changes, and any send can swallow that signal. So call this until it
    is false, after the last send and before waiting on the descriptor.
    """
    return zmq.zmq_poll([(socket, _POLLIN)], 0)


def send_frames(socket: zmq.Socket, frames: Sequence[Any]) -> bool:
    """Send a whole message at once. Returns False if it was dropped: no such peer, or a full queue."""
    try:
        for frame in frames[:-1]:
            _send(socket, frame, _MORE, len(frame) < ZERO_COPY_BYTES)
        _send(socket, frames[-1], _NOBLOCK, len(frames[-1]) < ZERO_COPY_BYTES)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True


def receive_frames(socket: zmq.Socket, most: int) -> list[zmq.Frame]:
    """Take the waiting message. Frames past the first `most` are discarded."""
    frame = _recv(socket, _NOBLOCK, False)
    frames = [frame]
    while frame.more:
        frame = _recv(socket, _NOBLOCK, False)
        if len(frames) < most:
            frames.append(frame)
    return frames


def as_message(frames: Sequence[zmq.Frame]) -> list[Any]:
    """Return the header as bytes, and the raw frames without a copy."""
    return (
        [frames[0].bytes] if len(frames) == 1 else [frames[0].bytes, *(frame.buffer for frame in frames[1:])]
    )


def new_context() -> zmq.Context:
    """Return a running context that allows as many sockets as ZeroMQ can. Raises OSError or ZMQError."""
    require_descriptors(_CONTEXT_DESCRIPTORS)
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    context.socket(zmq.PAIR).close()  # The first socket starts the threads.
    return context


@functools.cache
def _context(pid: int) -> zmq.Context:
    return new_context()  # One for each process: a context does not survive a fork.


_dialed: weakref.WeakKeyDictionary[zmq.Socket, Address] = weakref.WeakKeyDictionary()


def dealer_addresses() -> list[Address]:
    """Return where this process's DEALERs connect to. ZeroMQ does not tell their descriptors."""
    return [*_dialed.values()]


def dealer_socket(address: Address, keys: ClientKeys | None, max_bytes: int) -> zmq.Socket:
    """Return a DEALER that is ready to connect to `address`."""
    socket = _context(os.getpid()).socket(zmq.DEALER)
    socket.linger = 0
    socket.ipv6 = address.ipv6
    _dialed[socket] = address
    socket.maxmsgsize = max_bytes + FRAME_SLACK
    socket.sndhwm = socket.rcvhwm = 4096
    socket.reconnect_ivl, socket.reconnect_ivl_max = 25, 250
    if keys:
        keys.apply(socket)
    return socket


class Dealer:
    """A connection to one worker, with a monitor of its ups and downs. It takes four descriptors.

    Raises one of `shortage.SYSTEM_ERRORS` if it cannot be made, and then holds nothing.
    """

    def __init__(self, address: Address, keys: ClientKeys | None, max_bytes: int) -> None:
        with contextlib.ExitStack() as undo:
            self.socket = undo.enter_context(dealer_socket(address, keys, max_bytes))
            self.monitor = undo.enter_context(self.socket.context.socket(zmq.PAIR))
            self.monitor.linger = 0
            # A full monitor would stall the whole context. Events come no faster than reconnections.
            self.monitor.rcvhwm = 0
            endpoint = f"inproc://monitor-{os.urandom(8).hex()}"
            self.socket.monitor(endpoint, CONNECTED | DISCONNECTED | KEY_REFUSED | HANDSHAKE_FAILED)
            undo.callback(self.socket.monitor, None, 0)
            self.monitor.connect(endpoint)
            self.socket.connect(str(address))
            undo.pop_all()

    def receive(self, max_frames: int) -> list[Any] | None:
        if not readable(self.socket):
            return None
        # One frame more than is allowed is kept, so that the decoder sees the excess.
        return as_message(receive_frames(self.socket, max_frames + 2))

    def events(self) -> list[int]:
        events = []
        while readable(self.monitor):
            events.append(struct.unpack_from("=H", self.monitor.recv_multipart()[0])[0])
        return events

    def close(self) -> None:
        self.socket.monitor(None, 0)
        self.monitor.close()
        self.socket.close()
