"""Holding Ctrl-C and other signals back until the client's state is whole.

What a signal's handler raises can otherwise strike between any two lines: after a reply is read and before it
is recorded, or between the frames of one message.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps this in enums, at five times the cost.
from types import FrameType
from typing import Any

# Those by which programs stop, time out or save their work. Each costs time only if it has a Python handler.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = tuple(getattr(_signal, name) for name in _NAMES if hasattr(_signal, name))
_get_handler, _set_handler = _signal.getsignal, _signal.signal


class Interrupts:
    """While entered, these signals' handlers run only in `deliver` and at the exit."""

    def __init__(self, *, enabled: bool) -> None:
        self._signals = _SIGNALS if enabled else ()
        self._seen: list[Any] = []  # What each signal had at the last entry.
        self._handlers: dict[int, Any] = {}  # The program's own.
        self._holding, self._stand_in = False, self._note
        self.pending: dict[int, FrameType | None] = {}

    def __enter__(self) -> None:
        if (seen := [*map(_get_handler, self._signals)]) != self._seen:
            self._handlers = {
                number: self._handlers[number] if handler is self._stand_in else handler
                for number, handler in zip(self._signals, seen, strict=True)
                if callable(handler)
            }
            self._seen = seen
        try:
            for number in self._handlers:
                _set_handler(number, self._stand_in)
        except ValueError:
            return  # Not the main thread, so no signal is handled here.
        self._holding = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._holding:
            self.pending[number] = frame
        else:  # Another handler raised while the handlers were being exchanged.
            self._handlers[number](number, frame)

    def deliver(self) -> None:
        """Run the handlers of the signals that have come. They may use the env, and set other handlers."""
        self.__exit__()
        self.__enter__()

    def __exit__(self, *_: object) -> None:
        if self._holding:
            self._holding = False
            for number, handler in self._handlers.items():
                _set_handler(number, handler)
        while self.pending:
            number, frame = self.pending.popitem()
            self._handlers[number](number, frame)
