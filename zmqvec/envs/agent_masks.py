"""The infos that tell which agents of a game act, and which have just ended. Each has a bool for each agent.

A game's own resets and steps come with them. The functions here make them for the results that are ours: a
frozen or lost step, an env that a masked reset leaves out, and a restored snapshot.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

ACTIVE = "agent_active"  # Whose action the next step uses.
TERMINATED, TRUNCATED = "agent_terminated", "agent_truncated"  # Set only in the step that ends the agent.
PRESENT = "agent_present"  # Who is in the game. Only a turn-based one has it, as elsewhere it equals ACTIVE.

Masks = dict[str, np.ndarray]


def agents_of(metadata: Mapping[str, Any]) -> list[Any] | None:
    """Return the agents if this is a game's metadata, and otherwise None."""
    agents = metadata.get("agents")
    return agents if type(agents) is list and type(metadata.get("turn_based")) is bool else None


def mask_names(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the masks that an env with this metadata has: none, unless it is a game."""
    if agents_of(metadata) is None:
        return ()
    return (
        (ACTIVE, TERMINATED, TRUNCATED, PRESENT)
        if metadata["turn_based"]
        else (ACTIVE, TERMINATED, TRUNCATED)
    )


def at_rest(latest: Masks, *, over: bool) -> Masks:
    """Return the masks of a result in which the game did not move. `over` says that its episode has ended."""
    kept = () if over else (ACTIVE, PRESENT)
    return {name: mask.copy() if name in kept else np.zeros_like(mask) for name, mask in latest.items()}


def at_end(masks: Masks, *, terminated: bool) -> Masks:
    """Return the masks of an episode's last step, which also ends the agents that are still in the game.

    There are some if the episode was lost, or if a wrapper such as TimeLimit ended it.
    """
    ended, flag = at_rest(masks, over=True), TERMINATED if terminated else TRUNCATED
    ended[TERMINATED], ended[TRUNCATED] = masks[TERMINATED].copy(), masks[TRUNCATED].copy()
    ended[flag] |= masks.get(PRESENT, masks[ACTIVE])
    return ended
