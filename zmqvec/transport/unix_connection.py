"""The local link: the protocol's messages over a Unix socket, with large arrays in shared memory.

A message is a prefix, a table with one entry per raw frame, the header, and the raw frames that are not in
shared memory. The prefix's tag is a slot number, NO_SLOT, or CONTROL for a plain map that the two ends
address to each other. In a request, a slot number says where the reply's observations may be written.

Each end has one request and a few control messages under way at most, which bounds the queues here.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from zmqvec.table.buffers import Slot, address
from zmqvec.transport.poller import Callback, Poller, waiter

LINK_VERSION = 1  # Raise this with any change to the framing or to the `attach` message.
NO_SLOT, CONTROL = -1, -2
CAN_ATTACH = sys.platform == "linux"  # The direct path needs abstract socket names.

_PREFIX = struct.Struct("<QIiI")  # Bytes after the prefix, header bytes, tag, raw frames.
_ENTRY = struct.Struct("<qQ")  # A raw frame's offset in the slot, or -1 if it follows; its length.
_CHUNK = 1 << 16
_FD_BYTES = 64  # Capacity for the descriptors of one message.
_SOCKET_BUFFER = 4 << 20
_SOCKET_NAME = re.compile(r"zmqvec-[0-9a-f]{32}")

Message = tuple[int, Any]  # The tag, and the frames or the control map.


class UnixConnection:
    """One end of a local link. Its methods raise EOFError when the other end is gone or talks nonsense.

    Args:
        max_bytes: The largest message to accept.
        takes_fds: Collect the descriptors that arrive, in `fds`.
    """

    def __init__(self, sock: socket.socket, max_bytes: int, *, takes_fds: bool = False) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self.socket = sock
        self.fds: deque[int] = deque()
        self.slot: Slot | None = None  # What the other end may be writing. Holding it keeps it taken.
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
        self.socket.setblocking(False)
        self._poller = poller
        self._ready = waiter(self.socket.fileno())
        poller.add(self.socket.fileno(), callback)

    def request(self, frames: Sequence[Any], slot: Slot | None) -> None:
        self.slot = slot
        self.send(frames, NO_SLOT if slot is None else slot.number)

    @staticmethod
    def prefix(header_bytes: int, tag: int) -> bytes:
        """Return what goes before a message that has no raw frames."""
        return _PREFIX.pack(header_bytes, header_bytes, tag, 0)

    def write_ahead(self, data: bytes) -> bool:
        """Send a small message, with its `prefix`, on an idle link. False leaves it unsent."""
        try:
            sent = self.socket.send(data)
        except OSError:
            return False
        if sent < len(data):
            with contextlib.suppress(EOFError):  # Reading from it reports that.
                self._queue([data[sent:]])
        return True

    def read_ahead(self, milliseconds: float) -> bytes | None:
        """Wait that long to read once. Unless that is one whole message, it must be passed to `receive`."""
        if not self._ready(milliseconds):
            return None
        try:
            return self.socket.recv(_CHUNK)
        except OSError:
            return b""

    def control(self, fields: dict[str, Any], fds: Sequence[int] = ()) -> None:
        header = msgpack.packb(fields, unicode_errors="surrogateescape")
        self._queue([self.prefix(len(header), CONTROL) + header], fds)

    def send(self, frames: Sequence[Any], tag: int = NO_SLOT, shared: np.ndarray | None = None) -> None:
        """Send a message. Raw frames that lie within `shared`, a slot, are sent as references."""
        header = frames[0]
        if len(frames) == 1:
            data = self.prefix(len(header), tag) + header
        else:
            parts = _with_table(frames, tag, shared)
            if sum(map(len, parts)) > _CHUNK:
                self._queue(parts)
                return
            data = b"".join(parts)  # Each write would wake the other end.
        if not self._outbox:
            try:
                data = data[self.socket.send(data) :]
            except BlockingIOError:
                pass
            except OSError as error:
                raise EOFError from error
        if data:
            self._queue([data])

    def _queue(self, parts: list[Any], fds: Sequence[int] = ()) -> None:
        self._outbox.append((memoryview(parts[0]), [os.dup(fd) for fd in fds]))
        self._outbox.extend((memoryview(part), []) for part in parts[1:])
        self._flush()

    def _flush(self) -> None:
        outbox = self._outbox
        try:
            while outbox:
                data, fds = outbox[0]
                sent = socket.send_fds(self.socket, [data], fds) if fds else self.socket.send(data)
                while fds:
                    os.close(fds.pop())
                if sent < len(data):
                    outbox[0] = (data[sent:], fds)
                else:
                    outbox.popleft()
        except BlockingIOError:
            pass
        except OSError as error:
            raise EOFError from error
        if self._poller and self._watching_writes != bool(outbox):
            self._watching_writes = bool(outbox)
            self._poller.watch_writes(self.socket.fileno(), self._watching_writes)

    def receive(self, data: bytes | None = None) -> list[Message]:
        """Read once, unless the caller has read `data` itself. Return the messages that this completes."""
        try:
            if self._outbox:
                self._flush()
            if self._body is not None:
                return self._fill_body(self._body)
            if data is None:
                data = self._read_with_fds() if self._takes_fds else self.socket.recv(_CHUNK)
        except BlockingIOError:
            return []
        except OSError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        if not self._unparsed and len(data) > _PREFIX.size:
            size, _, tag, count = self._prefix = _PREFIX.unpack_from(data)
            if len(data) - _PREFIX.size == size:
                if count or tag == CONTROL:
                    return [self._message(memoryview(data)[_PREFIX.size :])]
                self.slot = None
                return [(tag, [data[_PREFIX.size :]])]
        return self._parse(self._unparsed + data)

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
        start = count * _ENTRY.size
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
        for offset, length in _ENTRY.iter_unpack(body[:start]):
            if offset < 0:
                frames.append(body[end : end + length])
                end += length
            elif self.slot is not None:
                frames.append(self.slot.root[offset : offset + length])
            else:
                raise EOFError
        self.slot = None
        return tag, frames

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
        self.slot = self._body = None


def _with_table(frames: Sequence[Any], tag: int, shared: np.ndarray | None) -> list[Any]:
    """Return what to write for a message that has raw frames."""
    header, table, inline = frames[0], [], []
    for frame in frames[1:]:
        offset = address(frame) - address(shared) if shared is not None and type(frame) is np.ndarray else -1
        if shared is None or not 0 <= offset <= len(shared) - len(frame):
            offset = -1
            inline.append(frame)
        table.append(_ENTRY.pack(offset, len(frame)))
    start = b"".join([*table, header])
    size = len(start) + sum(map(len, inline))
    return [_PREFIX.pack(size, len(header), tag, len(table)) + start, *inline]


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
    if not CAN_ATTACH or not isinstance(name, str) or not _SOCKET_NAME.fullmatch(name):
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
