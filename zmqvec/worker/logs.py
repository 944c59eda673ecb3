"""The worker's log, as text or JSON lines. A stalled terminal or pipe must not stall the worker."""

from __future__ import annotations

import contextlib
import datetime
import json
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Hashable, Iterator

_QUEUE_ITEMS = 4096
_FLUSH_SECONDS = 1.0
_THROTTLED_LINES, _THROTTLE_SECONDS = 20, 10.0
_EXTRAS = ("slot", "client", "env", "address")


class Writer:
    """Writes to descriptors from a thread, and drops what a stalled reader leaves no room for."""

    def __init__(self) -> None:
        self._queue: queue.Queue[tuple[int, bytes] | None] = queue.Queue(_QUEUE_ITEMS)
        self._thread = threading.Thread(target=self._run, name="zmqvec-log", daemon=True)
        self._thread.start()

    def write(self, fd: int, data: bytes) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait((fd, data))

    def _run(self) -> None:
        while item := self._queue.get():
            fd, data = item
            with contextlib.suppress(OSError, MemoryError):
                while data:
                    data = data[os.write(fd, data) :]

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put(None, timeout=_FLUSH_SECONDS)
            self._thread.join(_FLUSH_SECONDS)


class _Handler(logging.Handler):
    def __init__(self, writer: Writer, as_json: bool) -> None:
        super().__init__()
        self._writer, self._as_json = writer, as_json

    def emit(self, record: logging.LogRecord) -> None:
        when = datetime.datetime.fromtimestamp(record.created).astimezone()
        message = self.format(record)
        if self._as_json:
            extras = {name: getattr(record, name) for name in _EXTRAS if hasattr(record, name)}
            head = {"time": when.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
            line = json.dumps({**head, "logger": record.name, "message": message, **extras})
        else:
            line = f"{when:%Y-%m-%d %H:%M:%S} {record.levelname:<7} {message}"
        self._writer.write(
            2, f"{line}\n".encode(getattr(sys.stderr, "encoding", None) or "utf-8", "backslashreplace")
        )


@contextlib.contextmanager
def logging_to_stderr(log_format: str) -> Iterator[None]:
    """Log to standard error for a while, unless the program has set up logging itself."""
    logger = logging.getLogger("zmqvec")
    if logger.hasHandlers():
        yield
        return
    writer, level = Writer(), logger.level
    handler = _Handler(writer, log_format == "json")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        writer.close()


class Throttle:
    """Keeps what clients can cause at will from flooding the log."""

    def __init__(self) -> None:
        self._quiet_until: dict[Hashable, float] = {}

    def allows(self, kind: Hashable) -> bool:
        """Tell whether to log a line of this kind: one of each, and only so many in all, for a while."""
        now = time.monotonic()
        self._quiet_until = quiet = {each: until for each, until in self._quiet_until.items() if until > now}
        if kind in quiet or len(quiet) >= _THROTTLED_LINES:
            return False
        quiet[kind] = now + _THROTTLE_SECONDS
        return True
