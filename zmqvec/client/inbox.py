"""The calls whose results are for `recv`: those of `send`, and those that failed and left results behind."""

from __future__ import annotations

from dataclasses import replace

from gymnasium.error import AlreadyPendingCallError

from zmqvec.client.requests import Call
from zmqvec.client.worker_info import name_envs
from zmqvec.table.spans import EnvSet, Partition, Span, members
from zmqvec.table.steps import Steps


class Inbox:
    """Keeps calls until `recv` has given all that they bring.

    Attributes:
        owed: The envs that `recv` has a result or an error to give for, now or later.
    """

    def __init__(self, partition: Partition) -> None:
        self.owed: EnvSet = 0
        self._partition = partition
        self._calls: dict[Call, EnvSet] = {}  # Each with its share of `owed`.
        self._busy: EnvSet = 0  # Those of `owed` that were sent. The others' results may be passed over.

    def expect(self, call: Call) -> None:
        """Take in a call of `send` or `send_reset`."""
        if envs := call.span.envs:
            self._calls[call] = envs
            self.owed |= envs
            self._busy |= envs

    def keep(self, call: Call) -> None:
        """Take over the results of a call that will not return. Its errors have been raised already."""
        envs = call.span.envs if call.op in ("step", "reset", "load") else 0
        for _, failed in call.errors:
            envs &= ~failed
        call.errors, call.stall = [], None
        if envs:
            self._calls[call] = envs
            self.owed |= envs

    def check_idle(self, span: Span, name: str) -> None:
        if busy := span.envs & self._busy:
            message = f"Calling `{name}` on {name_envs([*members(busy)])} before `recv` returned them."
            raise AlreadyPendingCallError(message, "recv")

    def drop(self, envs: EnvSet) -> None:
        """Owe nothing more for these envs: `recv` has returned them, or they are moving on."""
        self.owed &= ~envs
        self._busy &= ~envs
        for call, own in [*self._calls.items()]:
            if own & envs:
                self._calls[call] = own = own & ~envs
                call.results = {span: steps for span, steps in call.results.items() if span.envs & own}
                if call.errors:
                    call.errors = [each for each in call.errors if each[1] & own]
                if not own:
                    del self._calls[call]

    def follow_partition(self) -> None:
        """Take in that the envs are divided anew. No call may be waiting for a batch."""
        for call in self._calls:
            results, call.results = call.results.values(), {}
            for steps in results:
                span = self._partition.select(steps.span.ids)
                seconds = bytes(8 * span.batches.bit_count())
                call.results[span] = replace(steps, span=span, seconds=seconds, slowest=b"")

    def has(self, min_envs: int) -> bool:
        """Tell whether `recv` has that many envs to return, or all that it can have, or an error to raise."""
        ready = 0
        for call, own in self._calls.items():
            if call.errors or call.stall:
                return True
            ready |= call.answered & own
        return ready == self.owed or ready.bit_count() >= min_envs

    def raise_trouble(self) -> None:
        """Raise one error that the caller has not seen, if there is any."""
        for call, own in self._calls.items():
            if error := call.stall:
                call.stall = None
                raise error
            if call.errors:
                error, failed = call.errors.pop(0)
                self.drop(failed & own)
                raise error

    def ready(self) -> list[Steps]:
        """Return the results that have come. They stay until they are dropped."""
        parts = []
        for call, own in self._calls.items():
            for span, steps in call.results.items():
                if not span.envs & ~own:
                    parts.append(steps)
                elif span.envs & own:
                    parts.append(steps.only(self._partition.of_envs(span.envs & own)))
        return parts
