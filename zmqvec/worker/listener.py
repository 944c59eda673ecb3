"""The worker's ROUTER socket, and who may pass it."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import platform
import socket
import stat
import sys
import time
import weakref
from typing import Any, NamedTuple

import numpy as np
import zmq
from zmq.utils import z85

from zmqvec.errors import RefusedError, printable
from zmqvec.transport import addresses, keys
from zmqvec.transport.poller import Poller
from zmqvec.transport.sockets import (
    FRAME_SLACK,
    ZERO_COPY_BYTES,
    as_message,
    new_context,
    readable,
    receive_frames,
    send_frames,
)
from zmqvec.worker.allowed_keys import AllowedKeys
from zmqvec.worker.own_user import OwnUserGate, Sender
from zmqvec.worker.settings import Settings

_BACKLOG = 1024
_UNSENT_REPLIES = 4
_FLUSH_MS = 500  # For the last replies to leave, at shutdown.
_QUEUED_REQUESTS = 64  # For each connection. A client with more is slowed, and loses none.

logger = logging.getLogger("zmqvec.worker")

Route = tuple[bytes, ...]  # The frames that lead a reply back.


class Incoming(NamedTuple):
    route: Route
    key: bytes | None
    frames: list[Any]
    sender: Sender = "admitted"


class Unsent:
    """Counts the large replies in ZeroMQ's queues, so that a client that does not read cannot fill memory."""

    def __init__(self) -> None:
        self._replies: list[tuple[Route, weakref.ref[np.ndarray]]] = []

    def admit(self, route: Route, frames: list[Any], batches: int = 1) -> list[Any] | None:
        """Return the frames to send, or None if this connection has left several unread for each batch."""
        sizes = [*map(len, frames)]
        if max(sizes) < ZERO_COPY_BYTES:
            return frames
        most = _UNSENT_REPLIES * batches
        self._replies = unsent = [each for each in self._replies[-4 * most :] if each[1]() is not None]
        if len(unsent) >= most and sum(own == route for own, _ in unsent) >= most:
            return None
        # ZeroMQ holds on to a large frame until it has left, so a new view of it lives exactly that long.
        largest = sizes.index(max(sizes))
        view = np.frombuffer(frames[largest], np.uint8)
        unsent.append((route, weakref.ref(view)))
        return [*frames[:largest], view, *frames[largest + 1 :]]


class Listener:
    """Raises ValueError, RefusedError or OSError if it cannot listen as the settings say."""

    def __init__(self, settings: Settings, poller: Poller) -> None:
        address = _bind_address(settings)
        pair = keys.server_keys(settings.keys) if settings.keys else None
        self._most_frames = settings.limits.max_frames + 4  # One too many, after the route and the header.
        self.allowed = AllowedKeys(settings.keys)
        self._quiet_until = 0.0
        self._path: str | None = None  # Of an ipc socket, once it is ours.
        self._context = new_context()
        self._socket = router = self._context.socket(zmq.ROUTER)
        router.linger = _FLUSH_MS
        router.router_mandatory = True
        router.ipv6 = address.ipv6
        router.maxmsgsize = settings.limits.max_message_bytes + FRAME_SLACK
        router.rcvhwm = _QUEUED_REQUESTS
        router.sndhwm = max(256, 2 * settings.max_runners)  # One connection may carry every batch.
        router.backlog = _BACKLOG
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 60
        self._zap: zmq.Socket | None = None
        self._gate = OwnUserGate(router, poller) if _needs_gate(settings, address) else None
        if pair:
            self.allowed.reload()
            router.curve_publickey, router.curve_secretkey = pair
            router.curve_server = True
        if pair or self._gate:
            self._zap = self._context.socket(zmq.REP)
            self._zap.linger = 0
            self._zap.bind("inproc://zeromq.zap.01")
            # With these two, a handshake that no handler answers fails; without them it would succeed.
            router.zap_domain = b"zmqvec"
            router.zap_enforce_domain = True
            poller.add(self._zap.fileno(), self.admit)
        try:
            if address.path is None and address.is_local and hasattr(socket, "TCP_CONGESTION"):
                router.setsockopt(zmq.USE_FD, _unpaced_listener(address))
            elif settings.own_user_only and not settings.private and _is_file(address):
                router.setsockopt(zmq.USE_FD, _own_users_listener(str(address.path)))
            router.bind(str(address))
        except (zmq.ZMQError, OSError) as error:
            self.close()
            reason = f"{os.strerror(error.errno or 0).lower()}. Choose another address with --bind"
            if error.errno == errno.EADDRINUSE:
                reason = "the port is taken. Stop what uses it, or choose another with --bind"
            raise OSError(f"cannot listen on {address}: {reason}") from error
        self.address = router.getsockopt_string(zmq.LAST_ENDPOINT)
        self.host = address.host or "127.0.0.1"
        self._path = address.path
        poller.add(router.fileno(), lambda: None)  # The worker reads the socket at every turn of its loop.

    def receive(self) -> Incoming | None:
        if not readable(self._socket):
            return None
        frames = receive_frames(self._socket, self._most_frames)
        route, key = frames[0].bytes, None
        sender: Sender = "admitted"
        if self._gate:
            sender = self._gate.sender(route, frames[-1])
        elif self._zap:
            key = str(frames[-1].get("User-Id")).encode()  # type: ignore[arg-type]
        if len(frames) > 2 and not len(frames[1]):
            return Incoming((route, b""), key, as_message(frames[2:]), sender)
        return Incoming((route,), key, as_message(frames[1:]), sender)

    def send(self, route: Route, frames: list[Any]) -> None:
        """Send a reply, or drop it if its client is gone or does not read."""
        if not self._gate or route[0] in self._gate.routes:
            send_frames(self._socket, [*route, *frames])

    def refuse(self, route: Route, frames: list[Any]) -> None:
        """Send a stranger the one reply that it may get."""
        send_frames(self._socket, [*route, *frames])

    def admit(self) -> None:
        """Answer ZeroMQ's questions about peers that are shaking hands (the ZAP protocol)."""
        while self._zap and readable(self._zap):
            version, sequence, _, peer, _, mechanism, *credentials = self._zap.recv_multipart()
            if self._gate:
                # Without a peer's address, ZeroMQ would let the peer itself say what its descriptor is.
                verdict = (
                    [b"200", b"OK", self._gate.number_handshake()] if peer else [b"400", b"unknown", b""]
                )
                self._zap.send_multipart([version, sequence, *verdict, b""])
                continue
            key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
            if key not in self.allowed.names or key in self.allowed.in_doubt:
                self.allowed.reload()
            if key in self.allowed.names:
                self._zap.send_multipart([version, sequence, b"200", b"OK", key, b""])
                continue
            self._zap.send_multipart([version, sequence, b"400", b"key not allowed", b"", b""])
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + 1
                logger.warning(
                    "refused a key that is not allowed, from %s", printable(peer.decode("latin-1"))
                )

    def bind_again(self) -> None:
        """Listen anew at an ipc path that was removed. Connections that were made before go on."""
        self._socket.bind(f"ipc://{self._path}")

    def close(self) -> None:
        if self._gate:
            self._socket.monitor(None, 0)
        self._context.destroy()
        if self._path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)


def _is_file(address: addresses.Address) -> bool:
    return address.path is not None and not address.path.startswith("@")


def _needs_gate(settings: Settings, address: addresses.Address) -> bool:
    """Tell whether each connection's user must be looked up.

    The private worker's folder keeps other users out, and so does the mode of a socket's file. That is all
    there is without glibc, where ZeroMQ does not tell the descriptor of an ipc connection.
    """
    if settings.private or not settings.own_user_only:
        return False
    return not _is_file(address) or (sys.platform == "linux" and platform.libc_ver()[0] == "glibc")


def _own_users_listener(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # `_bind_address` has found it stale.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        os.chmod(path, 0o600)
        listener.listen(_BACKLOG)
        listener.setblocking(False)
        return listener.detach()


def _unpaced_listener(address: addresses.Address) -> int:
    """Loopback has no congestion, and a system default such as BBR slows large frames by pacing them."""
    family = socket.AF_INET6 if address.ipv6 else socket.AF_INET
    listener = socket.create_server((address.host, address.port), family=family, backlog=_BACKLOG)
    listener.setblocking(False)
    with contextlib.suppress(OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    return listener.detach()


def _bind_address(settings: Settings) -> addresses.Address:
    named = addresses.parse(settings.bind, bind=True)
    try:
        address = addresses.resolve(named)[0]
    except OSError as error:
        raise OSError(f"cannot listen on {named}: the name does not resolve ({error})") from error
    if not (address.is_local or settings.keys or settings.insecure):
        raise RefusedError(
            f"{named} can be reached from other machines, where anyone could use this worker. "
            "Pass --keys DIR (see `zmqvec keygen`), or --insecure on a network that you trust"
        )
    # ZeroMQ would replace whatever is at the path.
    if address.path and os.path.lexists(address.path):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            stale = probe.connect_ex(address.path) == errno.ECONNREFUSED
        if not (stale and stat.S_ISSOCK(os.lstat(address.path).st_mode)):
            raise OSError(f"cannot listen on {address}: the path is taken. Choose another with --bind")
    return address
