"""Log records on their way from `make_vec`'s runners to the caller's loggers.

All runners write to one datagram socket, a record at a time. The caller reads it while it waits for them, so
a call returns only after its records were handled. Between calls a thread reads it.

A runner can also put a question to the caller that way: it sends a socket, on which both then speak pickles.
"""

from __future__ import annotations

import contextlib
import json
import logging
import pickle
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_MAX_BYTES = 1 << 17
_MAX_TEXT = 8000  # Characters in each field of a record that is too large whole.
_RECORDS_PER_TURN = 4096
_IDLE_SECONDS = 0.1
_SEND_SECONDS = 10.0  # Then the record is dropped, with logging's own report on standard error.
_ANSWER_SECONDS = 600.0
_QUESTION = b"?"


class Receiver:
    """The caller's end. Runners get `far`, and `answer` gets the arguments of their `ask`."""

    def __init__(self, answer: Callable[..., Any]) -> None:
        self._answer = answer
        self.socket, self.far = socket.socketpair(type=socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        with contextlib.suppress(OSError):  # Linux gives what it can, and macOS may refuse.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 * _MAX_BYTES)
            self.far.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 * _MAX_BYTES)
        self._lock, self._closed = threading.RLock(), threading.Event()
        threading.Thread(target=self._run, name="zmqvec-records", daemon=True).start()

    def _run(self) -> None:
        while not self._closed.wait(_IDLE_SECONDS):
            self.read()

    def read(self) -> None:
        """Handle the records that have come."""
        with self._lock, contextlib.suppress(OSError):  # Above all, there is none left.
            for _ in range(_RECORDS_PER_TURN):
                # It stays in the socket meanwhile, so that the caller waits for the thread's record too.
                data = self.socket.recv(_MAX_BYTES, socket.MSG_PEEK)
                if data == _QUESTION:
                    self._take_question()
                    continue
                try:
                    _handle(*json.loads(data))
                except Exception:  # Filters and handlers are the program's own code.
                    logging.Handler().handleError(logging.makeLogRecord({"msg": data}))
                finally:
                    self.socket.recv(1)

    def _take_question(self) -> None:
        for fd in socket.recv_fds(self.socket, 1, 1)[1]:
            # The runner may have died, and answering runs the code of the program's objects.
            with (
                socket.socket(fileno=fd) as link,
                link.makefile("rb") as file,
                contextlib.suppress(Exception),
            ):
                link.settimeout(_SEND_SECONDS)
                link.sendall(pickle.dumps(self._answer(*pickle.load(file))))

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self.read()
            self.socket.close()
            self.far.close()


def _handle(fields: dict[str, Any], done: list[str]) -> None:
    """Do as `Logger.handle`, but skip the handlers whose like has had the record in the runner."""
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if record.levelno < logger.level or record.levelno <= logger.manager.disable:
        return
    if not done:
        logger.handle(record)
    elif not logger.disabled and logger.filter(record):
        for label, handler in _handlers(logger):
            if label not in done and record.levelno >= handler.level:
                handler.handle(record)


def _handlers(logger: logging.Logger | None) -> Iterator[tuple[str, logging.Handler]]:
    """Yield the handlers that a logger's records reach, each with a label that holds across processes."""
    while logger:
        for handler in logger.handlers:
            if handler is not _sender:
                yield f"{logger.name} {type(handler).__name__}", handler
        logger = logger.parent if logger.propagate else None


class Levels:
    """Which records the caller's loggers take at this moment, so that a runner makes no others."""

    def __init__(self) -> None:
        # A logger of another class must be made by its own library.
        known = [each for each in [*logging.root.manager.loggerDict.values()] if type(each) is logging.Logger]
        loggers = {"": logging.root} | {each.name: each for each in known}
        self._levels = {name: each.level for name, each in loggers.items() if each.level or not name}
        self._heard = [
            name
            for name, each in loggers.items()
            if any(not isinstance(handler, logging.NullHandler) for handler in each.handlers)
        ]
        self._disabled = logging.root.manager.disable

    def apply(self) -> None:
        """Runs in a runner. A root without handlers stays so, or an env's `basicConfig` would do nothing."""
        logging.disable(self._disabled)
        for name, level in self._levels.items():
            if name or self._heard[:1] == [""] or not logging.root.handlers:
                logging.getLogger(name).setLevel(level)
        for name in self._heard:
            logging.getLogger(name).addHandler(_sender)
        logging.lastResort = _sender


class _Sender(logging.Handler):
    link: socket.socket

    def emit(self, record: logging.LogRecord) -> None:
        if vars(record).get("_sent"):  # By a logger further down.
            return
        try:
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            record._sent = True
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            done = [label for label, _ in _handlers(logging.getLogger(record.name))]
            data = json.dumps([fields, done], default=_plain, skipkeys=True)
            if len(data) > _MAX_BYTES:
                data = json.dumps([{name: _cut(value) for name, value in fields.items()}, done])
            self.link.send(data.encode())
        except ConnectionError:
            pass  # The caller is gone.
        except Exception:
            self.handleError(record)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _cut(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float) else str(value)[:_MAX_TEXT]


_sender = _Sender()


def ask(*question: Any) -> Any:
    """Return what the caller's `answer` gives for these arguments. Runs in a runner."""
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rb") as file:
        ours.settimeout(_ANSWER_SECONDS)
        socket.send_fds(_sender.link, [_QUESTION], [theirs.fileno()])
        if sys.platform == "linux":  # On macOS, a socket arrives dead if its sender has closed it.
            theirs.close()
        ours.sendall(pickle.dumps(question))
        return pickle.load(file)


def send_to(fd: int) -> None:
    """Take the runner's end of the socket."""
    _sender.link = socket.socket(fileno=fd)
    _sender.link.settimeout(_SEND_SECONDS)
