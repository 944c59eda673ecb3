"""The protocol's messages over a Unix socket, between a runner and its worker or an attached client.

A message is a prefix, the length of each raw frame, the header, and the raw frames. The prefix has a tag,
which says what kind of message it is. An end sends only what it was asked for and a few control messages,
which bounds the queues here.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import socket
import struct
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from zmqvec.protocol.features import HAS_DIRECT
from zmqvec.transport.poller import Callback, Poller

# Tags.
PLAIN = -1  # A request of protocol 1, or its reply.
CONTROL = -2  # A plain map that the two ends address to each other.
RING = -3  # Look at the mailboxes. It has no content.
PART = -4  # A runner's answer that does not go into its outbox.

_PREFIX = struct.Struct("<QIiI")  # Bytes after the prefix, header bytes, tag, raw frames.
_LENGTH = struct.Struct("<Q")
_RING = _PREFIX.pack(0, 0, RING, 0)
_FDS_IN_FLIGHT_SECONDS = 2.0
_FULL = (errno.EAGAIN, errno.ENOBUFS, errno.EMSGSIZE)  # macOS has three ways to say that a buffer is full.
_FULL_SECONDS = 0.0002
_CHUNK = 1 << 16
_FD_BYTES = 64  # Capacity for the descriptors of one message.
_SOCKET_BUFFER = 4 << 20
_SOCKET_NAME = re.compile(r"zmqvec-[0-9a-f]{32}")

Message = tuple[int, Any]  # The tag, and the frames or the control map.


class UnixConnection:
    """One end of a connection. Its methods raise EOFError when the other end is gone or talks nonsense.

    Args:
        max_bytes: The largest message to accept.
        takes_fds: Collect the descriptors that arrive, in `fds`.
    """

    def __init__(self, sock: socket.socket, max_bytes: int, *, takes_fds: bool = False) -> None:
        sock.setblocking(True)
        with contextlib.suppress(OSError):  # Linux gives what it can, and macOS may refuse.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self.socket = sock
        self.fds: deque[int] = deque()
        self.closed = False
        self._max_bytes = max_bytes + _CHUNK
        self._takes_fds = takes_fds
        self._poller: Poller | None = None
        self._outbox: deque[tuple[memoryview, list[int]]] = deque()
        self._watching_writes = False
        self._unparsed = b""
        self._body: np.ndarray | None = None
        self._filled = 0
        self._prefix = (0, 0, 0, 0)
        _links.add(self)

    def watch(self, poller: Poller, callback: Callback) -> None:
        """From now on, never block: `callback` is to call `receive`, which also sends what is left over."""
        self.defer_writes(poller)
        poller.add(self.socket.fileno(), callback)

    def defer_writes(self, poller: Poller | None) -> None:
        """Stop blocking, with a poller that calls `receive`. With None, block again from the next write."""
        if self._poller and self._watching_writes:
            self._poller.watch_writes(self.socket.fileno(), False)
        self.socket.setblocking(poller is None)
        self._poller, self._watching_writes = poller, False

    @property
    def unsent(self) -> int:
        """How many pieces of messages wait for the other end to read."""
        return len(self._outbox)

    def control(self, fields: dict[str, Any], fds: Sequence[int] = ()) -> None:
        header = msgpack.packb(fields, unicode_errors="surrogateescape")
        self._queue([_PREFIX.pack(len(header), len(header), CONTROL, 0) + header], fds)

    def ring(self) -> None:
        """Have the other end look at the mailboxes. If it is gone, reading reports that."""
        try:
            self._write(_RING)
        except EOFError:
            return

    def send(self, frames: Sequence[Any], tag: int = PLAIN) -> None:
        header, *raw = frames
        start = b"".join([*map(_LENGTH.pack, map(len, raw)), header])
        size = len(start) + sum(map(len, raw))
        parts = [_PREFIX.pack(size, len(header), tag, len(raw)), start, *raw]
        if size > _CHUNK:
            self._queue(parts)
        else:
            self._write(b"".join(parts))  # Each write would wake the other end.

    def _write(self, data: bytes) -> None:
        if not self._outbox:
            try:
                data = data[self.socket.send(data) :]
            except OSError as error:
                if error.errno not in _FULL:
                    raise EOFError from error
        if data:
            self._queue([data])

    def _queue(self, parts: list[Any], fds: Sequence[int] = ()) -> None:
        if self.closed:
            raise EOFError
        self._outbox.append((memoryview(parts[0]), _copies(fds) if fds else []))
        self._outbox.extend((memoryview(part), []) for part in parts[1:])
        self._flush()

    def _flush(self) -> None:
        outbox = self._outbox
        while outbox:
            data, fds = outbox[0]
            try:
                sent = self._send_fds(data, fds) if fds else self.socket.send(data)
            except OSError as error:
                if error.errno not in _FULL:
                    raise EOFError from error
                if self._poller:
                    break
                time.sleep(_FULL_SECONDS)  # As a blocking send would, wait until the peer reads or ends.
                continue
            while fds:
                os.close(fds.pop())
            if sent < len(data):
                outbox[0] = (data[sent:], fds)
            else:
                outbox.popleft()
        if self._poller and self._watching_writes != bool(outbox):
            self._watching_writes = bool(outbox)
            self._poller.watch_writes(self.socket.fileno(), self._watching_writes)

    def _send_fds(self, data: memoryview, fds: list[int]) -> int:
        """Linux limits the descriptors that a user has sent and no one has received, so wait for readers."""
        deadline = time.monotonic() + _FDS_IN_FLIGHT_SECONDS
        while True:
            try:
                return socket.send_fds(self.socket, [data], fds)
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS or time.monotonic() > deadline:
                    raise
                time.sleep(0.001)

    def receive(self) -> list[Message]:
        """Read once, and return the messages that this completes."""
        try:
            if self._outbox:
                self._flush()
            if self._body is not None:
                return self._fill_body(self._body)
            data = self._read_with_fds() if self._takes_fds else self.socket.recv(_CHUNK)
        except BlockingIOError:
            return []
        except OSError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        return [(RING, None)] if data == _RING and not self._unparsed else self._parse(self._unparsed + data)

    def _read_with_fds(self) -> bytes:
        data, extras, _, _ = self.socket.recvmsg(_CHUNK, _FD_BYTES)
        for _, kind, packed in extras:
            for fd in memoryview(packed).cast("i") if kind == socket.SCM_RIGHTS else ():
                os.set_inheritable(fd, False)
                self.fds.append(fd)
        return data

    def _parse(self, data: bytes) -> list[Message]:
        messages = []
        while len(data) >= _PREFIX.size:
            self._prefix = _PREFIX.unpack_from(data)
            size = self._prefix[0]
            if size > self._max_bytes:
                raise EOFError
            arrived = memoryview(data)[_PREFIX.size : _PREFIX.size + size]
            data = data[_PREFIX.size + size :]
            if len(arrived) == size:
                messages.append(self._message(arrived))
            else:
                self._body, self._filled = np.empty(size, np.uint8), len(arrived)
                self._body.data[: self._filled] = arrived
        self._unparsed = data
        return messages

    def _fill_body(self, body: np.ndarray) -> list[Message]:
        count = self.socket.recv_into(body.data[self._filled :])
        if not count:
            raise EOFError
        self._filled += count
        if self._filled < len(body):
            return []
        self._body = None
        return [self._message(body.data)]

    def _message(self, body: memoryview) -> Message:
        _, header_bytes, tag, count = self._prefix
        start = count * _LENGTH.size
        end = start + header_bytes
        if end > len(body):
            raise EOFError
        header = bytes(body[start:end])
        if tag == CONTROL:
            try:
                return tag, dict(msgpack.unpackb(header, unicode_errors="surrogateescape"))
            except (msgpack.UnpackException, TypeError, ValueError) as error:
                raise EOFError from error
        frames: list[Any] = [header]
        for (length,) in _LENGTH.iter_unpack(body[:start]):
            frame, end = body[end : end + length], end + length
            # A view would keep the whole message alive for a caller who keeps one of its arrays.
            frames.append(frame if 2 * length > len(body) else bytearray(frame))
        return tag, frames

    def hang_up(self) -> None:
        """Send no more. The other end reads that as our close, and `receive` tells when it has closed too."""
        self._outbox.clear()
        if self._poller:
            self._poller.watch_writes(self.socket.fileno(), False)
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self._poller:
            self._poller.remove(self.socket.fileno())
        self.socket.close()
        for fd in [*self.fds, *(fd for _, fds in self._outbox for fd in fds)]:
            os.close(fd)
        self.fds.clear()
        self._outbox.clear()
        self._body = None


def _copies(fds: Sequence[int]) -> list[int]:
    """Duplicate all of these descriptors, or raise OSError and keep none."""
    copies: list[int] = []
    try:
        copies.extend(map(os.dup, fds))
    except OSError:
        for fd in copies:
            os.close(fd)
        raise
    return copies


def listen(name: str) -> socket.socket:
    """Return a socket on which clients of this host can attach."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{name}")
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def dial(name: object) -> socket.socket | None:
    """Connect to the socket that a worker offered, or return None if it is not on this host."""
    # A worker must not be able to point us at any other local service.
    if not HAS_DIRECT or not isinstance(name, str) or not _SOCKET_NAME.fullmatch(name):
        return None
    try:
        sock = socket.socket(socket.AF_UNIX)
    except OSError:
        return None
    sock.setblocking(False)
    if sock.connect_ex(f"\0{name}"):
        sock.close()
        return None
    return sock


_links: weakref.WeakSet[UnixConnection] = weakref.WeakSet()


def _close_in_child() -> None:
    """A link tells of its owner's death by closing, which a child's copy of it would prevent."""
    for link in list(_links):
        link._poller = None  # The poller's kernel object is still the parent's.
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
