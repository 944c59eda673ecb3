"""Work of the client's own that takes several requests, such as rebuilding a batch, written as generators."""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

# It yields True to pause in the middle of its work, and None while it waits for something.
Task = Generator[bool | None, None, T]

_TURN_SECONDS = 0.05  # Then Ctrl-C and the other batches get theirs.


class Tasks(dict[object, Task[None]]):
    """Those under way, each by what it is for. To cancel one, remove it."""

    def advance(self) -> bool:
        """Give each a turn, and tell whether any could go on at once."""
        unfinished = False
        for key, task in [*self.items()]:
            until = time.monotonic() + _TURN_SECONDS
            try:
                while self.get(key) is task and next(task):
                    if time.monotonic() > until:
                        unfinished = True
                        break
            except StopIteration:
                if self.get(key) is task:
                    del self[key]
                unfinished = True  # Another may have waited for it, or been started by it.
        return unfinished
