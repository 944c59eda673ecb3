"""The requests whose results are for `recv`: those of `send`, and those that a failed call left behind."""

from __future__ import annotations

from gymnasium.error import AlreadyPendingCallError

from zmqvec.client.requests import Call, Part, Request
from zmqvec.client.worker_info import name_envs


class Inbox:
    """Each lane lists its own such requests in `outstanding`, finished or not."""

    def __init__(self) -> None:
        self.size = 0  # Outstanding requests.
        self.ready: list[Request] = []
        self.stall: Exception | None = None  # One of them is overdue, and the caller has not been told.

    def add(self, request: Request) -> None:
        request.part.lane.outstanding.append(request)
        self.size += 1
        if request.done:
            self.ready.append(request)

    def _remove(self, request: Request) -> None:
        request.part.lane.outstanding.remove(request)
        self.size -= 1
        if request.done:
            self.ready.remove(request)

    def keep(self, call: Call) -> None:
        """Take over the results of a call that will not return."""
        call.inbox, call.stall = self, None
        for request in call.requests:
            if request.op in ("step", "reset") and (not request.done or request.result):
                request.optional, request.error = True, None
                self.add(request)
            else:
                request.call = Call("dropped")
        call.requests = []

    def check_idle(self, part: Part, name: str) -> None:
        for other in part.lane.outstanding:
            if not other.optional and (
                busy := set(part.env_ids).intersection(other.part.env_ids) - other.dropped
            ):
                message = f"Calling `{name}` on {name_envs(list(busy))} before `recv` returned them."
                raise AlreadyPendingCallError(message, "recv")

    def pass_over(self, part: Part) -> None:
        """Drop the results of these envs, which are now moving on."""
        for other in part.lane.outstanding[:]:
            other.dropped = other.dropped.union(part.env_ids)
            if other.dropped.issuperset(other.part.env_ids):
                self._remove(other)
                other.call = Call("dropped")

    def has(self, min_envs: int) -> bool:
        """Tell whether `recv` has that many envs to return, or all that it can have, or an error to raise."""
        for request in self.ready:
            min_envs -= len(request.part.env_ids)
            if request.error:
                return True
        return min_envs <= 0 or len(self.ready) == self.size or self.stall is not None

    def raise_trouble(self) -> None:
        """Raise one error that the caller has not seen, if there is any."""
        error, self.stall = self.stall, None
        if error:
            raise error
        for request in self.ready:
            if error := request.error:
                request.error = None
                if not request.result:
                    self._remove(request)
                raise error

    def clear_ready(self) -> None:
        for request in self.ready:
            request.part.lane.outstanding.remove(request)
        self.size -= len(self.ready)
        self.ready.clear()
