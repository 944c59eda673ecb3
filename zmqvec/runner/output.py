"""What a runner prints: kept for the error if it dies, and passed on to the log."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from functools import partial

from zmqvec.errors import printable
from zmqvec.transport.poller import Poller

_TAIL_BYTES, _TAIL_LINES = 8192, 30
_LINE_BYTES = 4096
_LINES_PER_SECOND = 500
_CHUNK = 1 << 16

logger = logging.getLogger("zmqvec.env")

Echo = Callable[[int, bytes], None]  # Takes 1 or 2, for standard output or error, and the bytes.


class Output:
    """Reads a runner's two pipes. With `echo`, the bytes go there instead of the log."""

    def __init__(self, poller: Poller, pipes: dict[int, int], slot: int, echo: Echo | None) -> None:
        self._poller, self._pipes, self._slot, self._echo = poller, pipes, slot, echo
        self._tail = b""
        self._unfinished = dict.fromkeys(pipes, b"")
        self._second, self._logged, self._dropped = 0, 0, 0
        for stream, fd in pipes.items():
            os.set_blocking(fd, False)
            poller.add(fd, partial(self._read, stream))

    def _read(self, stream: int) -> bool:
        """Read once from a pipe, and tell whether it gave anything."""
        if stream not in self._pipes:
            return False
        try:
            data = os.read(self._pipes[stream], _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._close(stream)
            return False
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self._echo:
            self._echo(stream, data)
            return True
        *lines, rest = (self._unfinished[stream] + data).split(b"\n")
        if len(rest) > _LINE_BYTES:
            lines, rest = [*lines, rest], b""
        self._unfinished[stream] = rest
        self._log(lines)
        return True

    def _log(self, lines: list[bytes]) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._logged = second, 0
            self._report_dropped()
        shown = lines[: _LINES_PER_SECOND - self._logged]
        self._logged += len(shown)
        self._dropped += len(lines) - len(shown)
        for line in filter(None, shown):
            text = printable(line.decode(errors="replace").rstrip(), _LINE_BYTES)
            logger.info("slot %d printed: %s", self._slot, text, extra={"slot": self._slot})

    def _report_dropped(self) -> None:
        if self._dropped:
            logger.warning("slot %d printed %d more lines than the log takes", self._slot, self._dropped)
            self._dropped = 0

    def _close(self, stream: int) -> None:
        fd = self._pipes.pop(stream)
        self._poller.remove(fd)
        os.close(fd)
        self._log([self._unfinished[stream]])

    def finish(self) -> str:
        """Read what is left, close the pipes, and return the last lines."""
        for stream in list(self._pipes):
            for _ in range(32):
                if not self._read(stream):
                    break
            if stream in self._pipes:
                self._close(stream)
        self._report_dropped()
        lines = self._tail.decode(errors="replace").splitlines()
        # Python's fault handler ends with a long list that would crowd out what the env said.
        kept = [line for line in lines if line.strip() and not line.startswith("Extension modules:")]
        return "\n".join(kept[-_TAIL_LINES:])
