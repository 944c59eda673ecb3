"""What a runner prints: kept for the error if it dies, and passed on to the log.

The forkserver reads the runners' pipes, and forwards to the worker what it has read. If the worker read them
itself, a frozen worker would block an env that prints, even one that its client steps directly.
"""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from zmqvec.errors import printable
from zmqvec.transport.poller import Poller
from zmqvec.transport.unix_connection import UnixConnection

_TAIL_BYTES, _TAIL_LINES = 8192, 30
_LINE_BYTES = 4096
_LINES_PER_SECOND = 500
_CHUNK = 1 << 16
_BACKLOG_BYTES = 1 << 18  # For each runner.
_CHUNK_OVERHEAD = 100  # The memory that a chunk takes in a backlog, beside its bytes.
_FROZEN_SECONDS = 0.5  # A worker that has taken nothing for this long holds up no env any more.

logger = logging.getLogger("zmqvec.env")

Echo = Callable[[int, bytes], None]  # Takes 1 or 2, for standard output or error, and the bytes.


@dataclass(eq=False)
class _Source:
    """One runner's pipes by stream, and the chunks from them that the worker has not been sent."""

    key: int
    pipes: dict[int, int] = field(default_factory=dict)
    backlog: deque[tuple[int, bytes]] = field(default_factory=deque)
    size: int = 0
    dropped: int = 0

    def pop(self) -> tuple[int, bytes]:
        stream, data = self.backlog.popleft()
        self.size -= len(data) + _CHUNK_OVERHEAD
        return stream, data


class Forwarder:
    """The forkserver's end. A slow worker slows a printing env; a frozen one misses all but the latest."""

    def __init__(self, poller: Poller, link: UnixConnection) -> None:
        self._poller, self._link = poller, link
        self._sources: dict[int, _Source] = {}
        self._waiting: dict[_Source, None] = {}  # Those with a backlog, in the order of their turns.
        self._sent_at = 0.0

    @property
    def fds(self) -> list[int]:
        return [fd for source in self._sources.values() for fd in source.pipes.values()]

    def add_pipe(self, key: int, stream: int) -> int:
        """Return the end of a new pipe that a runner is to write to. Raises OSError."""
        source = self._sources.setdefault(key, _Source(key))
        near, far = os.pipe()
        os.set_blocking(near, False)
        source.pipes[stream] = near
        self._poller.add(near, partial(self._on_readable, source, stream))
        return far

    def _on_readable(self, source: _Source, stream: int) -> None:
        if source.size > _BACKLOG_BYTES // 2 and time.monotonic() < self._sent_at + _FROZEN_SECONDS:
            time.sleep(0.001)  # The pipe stays readable, so the next turn of the loop comes back here.
        else:
            self._read(source, stream)

    def _read(self, source: _Source, stream: int) -> bool:
        """Read once from a pipe, and tell whether it gave anything."""
        if stream not in source.pipes:
            return False
        try:
            data = os.read(source.pipes[stream], _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._close(source, stream)
            return False
        source.backlog.append((stream, data))
        source.size += len(data) + _CHUNK_OVERHEAD
        while source.size > _BACKLOG_BYTES:
            source.dropped += len(source.pop()[1])
        self._waiting[source] = None
        return True

    def _close(self, source: _Source, stream: int) -> None:
        self._poller.remove(fd := source.pipes.pop(stream))
        os.close(fd)

    def forward(self) -> None:
        """Send as much as the link takes without waiting."""
        while self._waiting and not self._link.unsent:
            del self._waiting[source := next(iter(self._waiting))]
            self._send(source)
            self._sent_at = time.monotonic()
            if source.backlog:
                self._waiting[source] = None

    def _send(self, source: _Source) -> None:
        stream, data = source.pop()
        fields = {"key": source.key, "stream": stream, "data": data, "dropped": source.dropped}
        self._link.control({"op": "output", **fields})
        source.dropped = 0

    def finish(self, key: int) -> None:
        """Close the pipes of a runner that has ended, and queue all that is left of its output."""
        source = self._sources.pop(key, _Source(key))
        while source.backlog:
            self._send(source)
        for stream in [*source.pipes]:
            for _ in range(32):  # A process that it started may go on writing.
                if self._read(source, stream):
                    self._send(source)
            if stream in source.pipes:
                self._close(source, stream)
        self._waiting.pop(source, None)


class Output:
    """The worker's end, for one runner. With `echo`, the bytes go there instead of the log."""

    def __init__(self, slot: int, echo: Echo | None) -> None:
        self._slot, self._echo = slot, echo
        self._tail = b""
        self._unfinished = {1: b"", 2: b""}
        self._second, self._logged, self._dropped = 0, 0, 0

    def add(self, stream: int, data: bytes, dropped: int) -> None:
        """Take a chunk, which came after `dropped` bytes for which there was no room."""
        if dropped:
            self._pass_on(2, b"\n[%d bytes of output were dropped while the worker was frozen]\n" % dropped)
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        self._pass_on(stream, data)

    def _pass_on(self, stream: int, data: bytes) -> None:
        if self._echo:
            self._echo(stream, data)
            return
        *lines, rest = (self._unfinished[stream] + data).split(b"\n")
        if len(rest) > _LINE_BYTES:
            lines, rest = [*lines, rest], b""
        self._unfinished[stream] = rest
        self._log(lines)

    def _log(self, lines: list[bytes]) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._logged = second, 0
            self._report_dropped()
        lines = [*filter(None, lines)]
        shown = lines[: _LINES_PER_SECOND - self._logged]
        self._logged += len(shown)
        self._dropped += len(lines) - len(shown)
        for line in shown:
            text = printable(line.decode(errors="replace").rstrip(), _LINE_BYTES)
            logger.info("slot %d printed: %s", self._slot, text, extra={"slot": self._slot})

    def _report_dropped(self) -> None:
        if self._dropped:
            logger.warning("slot %d printed %d more lines than the log takes", self._slot, self._dropped)
            self._dropped = 0

    def finish(self) -> str:
        """Log what is left, and return the last lines."""
        self._log([*self._unfinished.values()])
        self._report_dropped()
        lines = self._tail.decode(errors="replace").splitlines()
        # Python's fault handler ends with a long list that would crowd out what the env said.
        kept = [line for line in lines if line.strip() and not line.startswith("Extension modules:")]
        return "\n".join(kept[-_TAIL_LINES:])
