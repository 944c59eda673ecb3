"""An env's states, and what each autoreset mode does at an episode's end (sections 4.3 and 7.3).

Both kinds of batch follow these rules, and the client uses them to tell its envs' states from their results.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zmqvec.protocol.messages import Refusal

# RUNNING is 0, so that the stepping loop tests one truth value. A LOST env's next step is truncated.
RUNNING, DONE, LOST, NEW = range(4)
STATE_NAMES = ("running", "done", "lost", "new")  # On the wire and in snapshots.


class Mode(NamedTuple):
    name: str
    resets_at_once: bool = False  # The step that ends an episode also resets the env, which is never DONE.
    resets_next_step: bool = False  # The step of a DONE env resets it.
    refuses_done: bool = False  # A DONE env cannot be stepped. With none of the three, it repeats itself.

    @property
    def freezes(self) -> bool:
        return not (self.resets_at_once or self.resets_next_step or self.refuses_done)

    @property
    def unready(self) -> tuple[int, ...]:
        """The states in which an env needs a reset before it can step."""
        return (NEW, DONE) if self.refuses_done else (NEW,)


NEXT_STEP = Mode("next_step", resets_next_step=True)
SAME_STEP = Mode("same_step", resets_at_once=True)
DISABLED = Mode("disabled", refuses_done=True)
FREEZE = Mode("freeze")
MODES = {mode.name: mode for mode in (NEXT_STEP, SAME_STEP, DISABLED, FREEZE)}


def require_reset(states: Sequence[int], envs: Iterable[int], unready: tuple[int, ...]) -> None:
    """Refuse a request if any of its envs is in one of the `unready` states."""
    if found := [int(env) for env in envs if states[env] in unready]:
        raise Refusal("needs_reset", f"envs {found[:20]} of the batch need a reset", envs=found)
