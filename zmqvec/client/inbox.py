"""The calls whose results are for `recv`: those of `send`, and those that failed and left results behind."""

from __future__ import annotations

from gymnasium.error import AlreadyPendingCallError

from zmqvec.client.pending import Pending
from zmqvec.client.worker_info import name_envs
from zmqvec.protocol.request import OPS_WITH_ROWS, EnvSet, Selection, Selections, members
from zmqvec.protocol.result import Result


class Inbox:
    """Keeps requests until `recv` has given all that they bring.

    Attributes:
        owed: The envs that `recv` has a result or an error to give for, now or later.
    """

    def __init__(self, selections: Selections) -> None:
        self.owed: EnvSet = 0
        self._selections = selections
        self._kept: dict[Pending, EnvSet] = {}  # Each with its share of `owed`.
        self._busy: EnvSet = 0  # Those of `owed` that were sent. The others' results may be passed over.

    def expect(self, pending: Pending) -> None:
        """Take in a call of `send` or `send_reset`."""
        if envs := pending.request.env_ids.bits:
            self._kept[pending] = envs
            self.owed |= envs
            self._busy |= envs

    def keep(self, pending: Pending) -> None:
        """Take over the results of a call that will not return. Its errors have been raised already."""
        envs = pending.request.env_ids.bits if pending.request.op in OPS_WITH_ROWS and not pending.rest else 0
        for _, failed in pending.errors:
            envs &= ~failed
        pending.errors, pending.stall = [], None
        if envs:
            self._kept[pending] = envs
            self.owed |= envs

    def check_idle(self, envs: EnvSet, name: str) -> None:
        if busy := envs & self._busy:
            message = f"Calling `{name}` on {name_envs([*members(busy)])} before `recv` returned them."
            raise AlreadyPendingCallError(message, "recv")

    def drop(self, envs: EnvSet) -> None:
        """Owe nothing more for these envs: `recv` has returned them, or they are moving on."""
        self.owed &= ~envs
        self._busy &= ~envs
        for pending, own in [*self._kept.items()]:
            if not own & ~envs:
                del self._kept[pending]
            elif own & envs:
                self._kept[pending] = own = own & ~envs
                pending.results = [result for result in pending.results if result.env_ids.bits & own]
                if pending.errors:
                    pending.errors = [each for each in pending.errors if each[1] & own]

    def has(self, min_envs: int) -> bool:
        """Tell whether `recv` has that many envs to return, or all that it can have, or an error to raise."""
        ready = 0
        for pending, own in self._kept.items():
            if pending.errors or pending.stall:
                return True
            ready |= own & ~pending.waiting
        return ready == self.owed or ready.bit_count() >= min_envs

    def ready(self) -> tuple[Selection, list[Result]]:
        """Return the envs and results that have come, which stay until they are dropped.

        Raises one error that the caller has not seen, if there is any.
        """
        parts, ready = [], 0
        for pending, own in self._kept.items():
            if error := pending.stall:
                pending.stall = None
                raise error
            if pending.errors:
                error, failed = pending.errors.pop(0)
                self.drop(failed & own)
                raise error
            for result in pending.results:
                if envs := result.env_ids.bits & own:
                    whole, ready = envs == result.env_ids.bits, ready | envs
                    parts.append(result if whole else result.only(self._selections.of_bits(envs)))
        return self._selections.of_bits(ready), parts
