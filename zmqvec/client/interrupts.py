"""Holding Ctrl-C back until the client's state is whole.

A KeyboardInterrupt can otherwise strike between any two lines: after a reply is read and before it is
recorded, or between the frames of one message.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps this in enums, at five times the cost.
from types import FrameType
from typing import Any


class Interrupts:
    """While entered, SIGINT's handler runs only in `deliver` and at the exit."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._handler: Any = None
        self.pending: tuple[int, FrameType | None] | None = None

    def __enter__(self) -> None:
        handler = _signal.getsignal(_signal.SIGINT)
        if self._enabled and callable(handler):
            try:
                _signal.signal(_signal.SIGINT, self._note)
            except ValueError:
                return  # Not the main thread, so no signal is handled here.
            self._handler = handler

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.pending = (number, frame)

    def deliver(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            self._handler(*pending)

    def __exit__(self, *_: object) -> None:
        handler = self._handler
        if handler is not None:
            _signal.signal(_signal.SIGINT, handler)
            pending, self.pending, self._handler = self.pending, None, None
            if pending:
                handler(*pending)
