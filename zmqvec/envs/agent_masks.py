"""The infos that tell which agents of a game act, and which have just ended. Each has a bool for each agent.

A game's own resets and steps come with them. The functions here make them for the results that are ours: a
frozen or lost step, an env that a masked reset leaves out, and a restored snapshot.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from zmqvec.errors import printable

ACTIVE = "agent_active"  # Whose action the next step uses.
TERMINATED, TRUNCATED = "agent_terminated", "agent_truncated"  # Set only in the step that ends the agent.
PRESENT = "agent_present"  # Who is in the game. Only a turn-based one has it, as elsewhere it equals ACTIVE.

Masks = dict[str, np.ndarray]


def agents_of(metadata: Mapping[str, Any]) -> list[Any] | None:
    """Return the agents if this is a game's metadata, and otherwise None."""
    agents = metadata.get("agents")
    return agents if type(agents) is list and type(metadata.get("turn_based")) is bool else None


def blank_masks(metadata: Mapping[str, Any], rows: int) -> Masks:
    """Return masks of nobody for that many envs with this metadata. Unless they are games, there are none."""
    if (agents := agents_of(metadata)) is None:
        return {}
    names = [ACTIVE, TERMINATED, TRUNCATED, *[PRESENT] * metadata["turn_based"]]
    return {name: np.zeros((rows, len(agents)), bool) for name in names}


def action_mask_of(agent: Any, obs: Any, info: Mapping[str, Any]) -> Any:
    """Return the legal moves that an agent's observation or else its info gives, batched or not; or None."""
    own_obs = obs.get(agent) if isinstance(obs, Mapping) else None
    found = (own for own in (own_obs, info.get("agents", {}).get(agent)) if isinstance(own, Mapping))
    return next((own["action_mask"] for own in found if "action_mask" in own), None)


def at_rest(latest: Masks, *, over: bool) -> Masks:
    """Return the masks of a result in which the game did not move. `over` says that its episode has ended."""
    kept = () if over else (ACTIVE, PRESENT)
    return {name: mask.copy() if name in kept else np.zeros_like(mask) for name, mask in latest.items()}


def at_end(latest: Masks, info: Mapping[str, Any], *, terminated: bool) -> Masks:
    """Return the masks of an episode's last step, which also ends the agents that are still in the game.

    There are some if a wrapper such as TimeLimit ended it, or if it was lost: `info` then has no masks.
    """
    masks = {name: info.get(name, mask) for name, mask in at_rest(latest, over=False).items()}
    ended, flag = at_rest(masks, over=True), TERMINATED if terminated else TRUNCATED
    ended[TERMINATED], ended[TRUNCATED] = masks[TERMINATED].copy(), masks[TRUNCATED].copy()
    ended[flag] |= masks.get(PRESENT, masks[ACTIVE])
    return ended


def _describe(metadata: Mapping[str, Any]) -> str:
    """Say what kind of env this is, in words that are equal just if masks and rewards mean the same."""
    if (agents := agents_of(metadata)) is None:
        return "no game"
    return f"a {'turn-based' if metadata['turn_based'] else 'parallel'} game of {', '.join(map(str, agents))}"


def unlike(one: str, first: Mapping[str, Any], another: str, second: Mapping[str, Any]) -> str | None:
    """Return why two envs with this metadata cannot be in one vector, if they cannot. Spaces do not tell."""
    if _describe(first) == _describe(second):
        return None
    kinds = printable(_describe(first), 500), printable(_describe(second), 500)
    return (
        f"all games need the same agents in the same order, but {one} is {kinds[0]}, "
        f"and {another} is {kinds[1]}"
    )
