"""Batches that are closing: how far each has come, and a warning for the envs that were cut short."""

from __future__ import annotations

import math
from typing import Any

from zmqvec.client.worker_info import name_envs


class CloseTracker:
    """Follows one vector env's batches from their `close` to its answer.

    Attributes:
        begun: The vector env is closing, so a batch that fails is not built again.
        grace: The seconds that the caller allows, if it named any. Only a private worker heeds them.
        heard_at: When a worker last said that envs are still closing.
    """

    def __init__(self, warnings: set[str], *, private: bool) -> None:
        self.begun = False
        self.grace: float | None = None
        self.heard_at = -math.inf
        self._warnings, self._private = warnings, private
        self._envs: dict[bytes, tuple[range, list[int]]] = {}  # All of a batch's, and those still open.

    def begin(self, batch_id: bytes, env_ids: range, *, force: bool) -> dict[str, Any]:
        """Return the fields of a batch's `close`."""
        if force:
            return {"force": True}
        self._envs[batch_id] = env_ids, [*env_ids]
        return {"force": False, "progress": True, "grace": self.grace}

    def on_message(self, batch_id: bytes, message: dict[str, Any], now: float, *, last: bool) -> None:
        """Take a worker's word that a batch is still closing, or with `last` that it has ended."""
        if batch_id not in self._envs or type(rows := message.get("unclosed")) is not list:
            return
        env_ids, unclosed = self._envs[batch_id]
        unclosed[:] = [env_ids[row] for row in rows if type(row) is int and 0 <= row < len(env_ids)]
        if not last:
            self.heard_at = now
        elif unclosed:
            option = "the option `timeout`, or close(timeout=)" if self._private else "--grace on the worker"
            self._warnings.add(
                f"{name_envs(unclosed)} ended without finishing `close`. To allow longer, use {option}"
            )

    def end(self, batch_id: bytes) -> None:
        self._envs.pop(batch_id, None)

    def give_up(self, busy: list[int], *, waiting: bool) -> None:
        """Note the envs that were killed while `busy`, and if we were `waiting`, those still closing."""
        longer = "To allow longer, use close(timeout=)"
        if busy:
            self._warnings.add(
                f"{name_envs(busy)} were still busy, and were killed without `close`. {longer}"
            )
        if waiting and (unclosed := [env for _, envs in self._envs.values() for env in envs]):
            fate = "were killed" if self._private else "are left to their worker"
            self._warnings.add(f"{name_envs(unclosed)} had not finished `close`, and {fate}. {longer}")
