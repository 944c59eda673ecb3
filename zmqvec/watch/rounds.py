"""Asking workers in threads, so that neither the page nor any other worker waits for a silent one."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from zmqvec.transport.addresses import Address

T = TypeVar("T")


class Rounds(Generic[T]):
    """One thread uses it. A worker has one question under way at most, which bounds threads and answers."""

    def __init__(self) -> None:
        self._asked: dict[Address, threading.Thread] = {}
        self._answers: queue.SimpleQueue[tuple[Address, T]] = queue.SimpleQueue()

    def start(
        self, workers: Iterable[Address], ask: Callable[[list[Address], Callable[[Address, T], None]], None]
    ) -> None:
        """Run `ask(workers, heard)` in a new thread, for those of the workers that are not being asked."""
        free = [each for each in workers if each not in self._asked or not self._asked[each].is_alive()]
        if free:
            arguments = (free, lambda address, answer: self._answers.put((address, answer)))
            thread = threading.Thread(target=ask, args=arguments, name="zmqvec-watch", daemon=True)
            thread.start()
            self._asked |= dict.fromkeys(free, thread)

    def answers(self) -> Iterator[tuple[Address, T]]:
        """Yield the answers that have come, without waiting."""
        while not self._answers.empty():
            address, answer = self._answers.get()
            self._asked.pop(address, None)
            yield address, answer
