"""PettingZoo's games, parallel or turn-based, as Gymnasium envs. `pettingzoo` is never imported.

One game is one env. Observations and actions are dicts by agent, and the reward is an array with a number for
each. Which agents are in the game is told by the masks of `agent_masks.py`, in every info.
"""

from __future__ import annotations

import itertools
import random
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding
from gymnasium.vector.utils import create_empty_array

from zmqvec.envs.agent_masks import ACTIVE, PRESENT, TERMINATED, TRUNCATED, Masks
from zmqvec.envs.copies import own_copy
from zmqvec.envs.snapshots.names import name_of
from zmqvec.envs.snapshots.state import reseed
from zmqvec.protocol.leaves import FlatSpace

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_INNER_NAMES = ("aec_env", "env")  # Where PettingZoo's wrappers and conversions keep what they wrap.

Agent = Any  # Usually a string.


def from_pettingzoo(env: Any, state: bool = False) -> gymnasium.Env:
    """Return a Gymnasium env for a PettingZoo game. In a turn-based one, a step is a turn.

    A factory for `make_vec` or `zmqvec serve` may also return the game itself. See docs/agents.md.

    Args:
        env: A `ParallelEnv` or an `AECEnv` that lists its `possible_agents`. Its other public attributes can
            be read, set and called through the result.
        state: Put the game's global `state()` into each info, as "state".
    """
    game = env.pettingzoo_env if isinstance(env, Game) else env
    if not is_pettingzoo(game):
        hint = "; call it first" if callable(game) else ""
        raise TypeError(f"from_pettingzoo needs a PettingZoo ParallelEnv or AECEnv, got {game!r}{hint}")
    return (TurnBasedGame if hasattr(type(game), "agent_iter") else ParallelGame)(game, bool(state))


def is_pettingzoo(env: Any) -> bool:
    """Tell whether an object has PettingZoo's API, in which the spaces are methods that take an agent."""
    methods = ("observation_space", "action_space", "reset", "step")
    return not isinstance(env, type) and all(callable(getattr(env, name, None)) for name in methods)


class Game(gymnasium.Env):
    """What parallel and turn-based games have in common.

    A public name here hides the game's own from `get_attr` and `set_attr`, so there are few, and long ones.

    Attributes:
        pettingzoo_env: The game.
        latest_agent_masks: Those of the latest reset or step.
    """

    _turn_based = False

    def __init__(self, game: Any, state: bool) -> None:
        self.pettingzoo_env, self._with_state = game, state
        agents = list(getattr(game, "possible_agents", None) or ())
        if not agents:
            raise ValueError(
                f"the game {game} has no `possible_agents`. Every agent needs its place in the arrays, so "
                "list there all that can ever appear"
            )
        self._places = {agent: place for place, agent in enumerate(agents)}
        # Pairs keep their order, whereas Gymnasium would sort a dict.
        self.observation_space = spaces.Dict([(agent, game.observation_space(agent)) for agent in agents])
        self.action_space = spaces.Dict([(agent, game.action_space(agent)) for agent in agents])
        objectives = getattr(game, "reward_space", None)  # A multi-objective game has this method.
        shape = objectives(agents[0]).shape if callable(objectives) else ()
        self.reward_space = spaces.Box(-np.inf, np.inf, (len(agents), *shape), np.float64)
        self.metadata = {**getattr(game, "metadata", {}), "agents": agents, "turn_based": self._turn_based}
        self.render_mode = getattr(self._owner("render_mode"), "render_mode", None)
        self.latest_agent_masks = self._masks((), (), (), ())
        self._spare_generator: Any = None  # Stands in while the game has none.
        self._generator_waits = False  # The spare one was set from outside, and is meant for the game.

    @property
    def _innermost(self) -> Any:
        return getattr(self.pettingzoo_env, "unwrapped", self.pettingzoo_env)

    @property
    def _snapshot_id(self) -> str:
        game = name_of(type(self._innermost))
        return f"{game} with state=True" if self._with_state else game

    def _begin(self, seed: int | None, options: Any) -> None:
        """Prepare for a reset."""
        if self._generator_waits and seed is None:
            # Many games make their generator in their first reset.
            self.pettingzoo_env.reset(seed=0, options=options)
            self._np_random = self._spare_generator
        self._generator_waits = False
        if seed is not None:
            self._spare_generator, self._np_random_seed = seeding.np_random(seed)

    def _mask(self, agents: Iterable[Agent]) -> np.ndarray:
        mask = np.zeros(len(self._places), bool)
        for agent in agents:
            mask[self._place(agent)] = True
        return mask

    def _masks(self, active: Any, terminated: Any, truncated: Any, present: Any) -> Masks:
        masks = {ACTIVE: active, TERMINATED: terminated, TRUNCATED: truncated}
        if self._turn_based:
            masks[PRESENT] = present
        return {name: self._mask(agents) for name, agents in masks.items()}

    def _place(self, agent: Agent) -> int:
        if agent not in self._places:
            raise ValueError(f"the agent {agent!r} is in the game, but not in its `possible_agents`")
        return self._places[agent]

    def _named(self, mask: str) -> set[Agent]:
        return {*itertools.compress(self._places, self.latest_agent_masks[mask].tolist())}

    def _no_rewards(self) -> np.ndarray:
        return np.zeros(self.reward_space.shape)

    def _pay(self, rewards: np.ndarray, agent: Agent, reward: Any) -> None:
        rewards[self._place(agent)] += reward.reshape(-1)[0] if _is_one_number(reward) else reward

    def _report(
        self, seen: Mapping[Agent, Any], infos: Mapping[Any, Any], masks: Masks
    ) -> tuple[dict[Agent, Any], dict[str, Any]]:
        """Return the observation and the info. `seen` and `infos` leave out the absent agents."""
        obs = {
            agent: _zeros(self.observation_space[agent]) if (own := seen.get(agent)) is None else own  # type: ignore[index]
            for agent in self._places
        }
        self.latest_agent_masks = masks
        info: dict[str, Any] = {name: mask.copy() for name, mask in masks.items()}
        if self._with_state:
            info["state"] = own_copy(self.pettingzoo_env.state())
        # Without the nested dict, an info is only arrays, which fit a record.
        if filled := {agent: own for agent, own in infos.items() if not isinstance(own, dict) or own}:
            info["agents"] = filled
        return obs, info

    def _flags(self) -> tuple[bool, bool]:
        """Return whether the latest step terminated the whole game, and whether it truncated it."""
        masks = self.latest_agent_masks
        if masks.get(PRESENT, masks[ACTIVE]).any():
            return False, False
        terminated = bool(masks[TERMINATED].any())
        return terminated, not terminated

    def assume_agent_masks(self, masks: Masks) -> None:
        """Take over the masks of the lost game that this one replaces, for the step that ends its episode."""
        self.latest_agent_masks |= {name: masks[name] for name in masks.keys() & self.latest_agent_masks}

    def render(self) -> Any:
        return None if self.render_mode is None else self.pettingzoo_env.render()

    def close(self) -> None:
        self.pettingzoo_env.close()

    # Gymnasium's `np_random` reads and writes this. It is the game's own generator, for replay and `clone`.
    @property
    def _np_random(self) -> Any:
        found = self._find_generator()
        return getattr(*found) if found else self._spare_generator

    @_np_random.setter
    def _np_random(self, generator: Any) -> None:
        found = self._find_generator()
        old: Any = getattr(*found) if found else None
        if generator is None:  # A Gymnasium env would make a new one when next asked, but a game would fail.
            reseed(self, secrets.randbits(32))
        elif not found:
            self._spare_generator, self._generator_waits = generator, True
        elif type(getattr(old, "bit_generator", None)) is type(getattr(generator, "bit_generator", ...)):
            old.bit_generator.state = generator.bit_generator.state  # Its engine may hold it too.
        else:
            setattr(*found, generator)

    @property
    def np_random(self) -> Any:
        if self._np_random is None:
            self._spare_generator, self._np_random_seed = seeding.np_random()
        return self._np_random

    @np_random.setter
    def np_random(self, generator: Any) -> None:
        self._np_random, self._np_random_seed = generator, -1

    @property
    def np_random_seed(self) -> int:
        """The latest reset's seed, or -1 for "unknown": asking must not replace the game's generator."""
        return -1 if self._np_random_seed is None else self._np_random_seed

    def _find_generator(self) -> tuple[Any, str] | None:
        """Return the object that holds the game's generator, and the attribute. PettingZoo fixes no name."""
        for layer in game_layers(self._innermost):
            for name in ("np_random", *getattr(layer, "__dict__", ())):
                if isinstance(getattr(layer, name, None), _GENERATORS):
                    return layer, name
        return None

    def _owner(self, name: str) -> Any:
        """Return the outermost layer of the game that has an attribute of its own by this name, or None."""
        for layer in game_layers(self.pettingzoo_env):
            if name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name):
                return layer
        return None

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling ask before there is a game.
        if name.startswith("_") or name == "pettingzoo_env":
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        owner = self._owner(name)
        return getattr(self.pettingzoo_env if owner is None else owner, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set an attribute where it lives: PettingZoo's wrappers pass reads inwards, but not writes."""
        owner = self if name in vars(self) or name == "np_random" else self._owner(name)
        if owner is None and not force:
            return False
        setattr(self._innermost if owner is None else owner, name, value)
        return True

    def __str__(self) -> str:
        return f"<from_pettingzoo {self.pettingzoo_env}>"


class ParallelGame(Game):
    """All agents that are in the game act in each step."""

    _snapshot_alias = "zmqvec:from_pettingzoo.parallel"  # Snapshots hold this, and the attributes' names.

    def __init__(self, game: Any, state: bool) -> None:
        super().__init__(game, state)
        self._ended: set[Agent] = set()  # Their end has been reported, and they have not come back.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self._begin(seed, options)
        self._ended = set()
        seen, infos = self.pettingzoo_env.reset(seed=seed, options=options)
        present = {*self.pettingzoo_env.agents}
        return self._shown(present, seen, infos, self._masks(present, (), (), present))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        before = self._named(ACTIVE)
        actions = {agent: action[agent] for agent in self.pettingzoo_env.agents if agent in before}
        seen, paid, terminations, truncations, infos = self.pettingzoo_env.step(actions)
        # Some games go on listing an agent that has ended, or go on reporting its end.
        flagged = {agent for agent in self._places if terminations.get(agent) or truncations.get(agent)}
        listed = {*self.pettingzoo_env.agents} - flagged
        present = {agent for agent in listed if agent in seen or agent not in self._ended}
        ending = (before | (flagged.intersection(seen) - self._ended)) - present
        self._ended = (self._ended - present) | ending
        terminated = {agent for agent in ending if terminations.get(agent)}
        # An agent that leaves with no flag counts as truncated.
        truncated = {agent for agent in ending if truncations.get(agent) or agent not in terminated}
        rewards = self._no_rewards()
        for agent in present | ending:
            self._pay(rewards, agent, paid.get(agent, 0.0))
        masks = self._masks(present, terminated, truncated, present)
        obs, info = self._shown(present | ending, seen, infos, masks)
        return obs, rewards, *self._flags(), info

    def _shown(self, agents: set[Agent], seen: Any, infos: Any, masks: Masks) -> tuple[Any, dict]:
        """Report only these agents. An info that is under no agent's name, such as "common", stays."""
        kept = {key: own for key, own in (infos or {}).items() if key in agents or key not in self._places}
        own = {agent: seen.get(agent) for agent in agents}
        # `state` may draw into the buffer that an observation is in.
        return self._report(own_copy(own) if self._with_state else own, kept, masks)


class _Shown(NamedTuple):
    """What PettingZoo's `last()` gives an agent, less the reward."""

    obs: Any
    info: Any
    terminated: bool
    truncated: bool


class TurnBasedGame(Game):
    """One agent acts in each step, and every agent gets what that turn paid it.

    PettingZoo keeps an agent that has ended in `agents` until it has been stepped with None. Those steps are
    taken here, as part of the turn before them, and that is when the agent's end is reported: only then has
    it all its rewards, and the observation that `last()` gives.
    """

    _snapshot_alias = "zmqvec:from_pettingzoo.turn_based"  # Snapshots hold this, and the attributes' names.
    _turn_based = True

    def __init__(self, game: Any, state: bool) -> None:
        super().__init__(game, state)
        self._owed = self._no_rewards()  # Paid during the reset, and so given out by the first step.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self._begin(seed, options)
        self.pettingzoo_env.reset(seed=seed, options=options)
        self._owed = self._no_rewards()
        for agent, reward in self.pettingzoo_env._cumulative_rewards.items():
            self._pay(self._owed, agent, reward)
        return self._go_to_next_turn(self._owed, before=set())

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        game, before = self.pettingzoo_env, self._named(PRESENT)
        if not game.agents:
            raise ResetNeeded("no agent is in the game, so it needs a reset")
        game.step(action[game.agent_selection])
        rewards, self._owed = self._owed, self._no_rewards()
        for agent, reward in game.rewards.items():
            self._pay(rewards, agent, reward)
        obs, info = self._go_to_next_turn(rewards, before)
        return obs, rewards, *self._flags(), info

    def _go_to_next_turn(self, rewards: np.ndarray, before: set[Agent]) -> tuple[Any, dict]:
        """Step the ended agents until it is a living one's turn, and report. This adds to `rewards`."""
        game = self.pettingzoo_env
        shown: dict[Agent, _Shown] = {}
        while game.agents and self._is_over(game.agent_selection):
            # A frame stack moves on only in the agent's own turn. But one None step may remove others too.
            others = [agent for agent in game.agents if self._is_over(agent) and agent not in shown]
            for agent in dict.fromkeys([game.agent_selection, *others]):
                shown[agent] = self._show(agent)
            self._step_ended_agent(rewards)
        ended = {agent: own for agent, own in shown.items() if agent not in game.agents}
        terminated = [agent for agent, own in ended.items() if own.terminated]
        truncated = [agent for agent, own in ended.items() if own.truncated]
        # Only now, since an observation's action mask may depend on whose turn it is.
        shown = ended | {agent: self._show(agent) for agent in game.agents}
        truncated += [agent for agent in before if agent not in shown]  # They left with no flag.
        masks = self._masks([game.agent_selection] if game.agents else [], terminated, truncated, game.agents)
        seen = {agent: own.obs for agent, own in shown.items()}
        return self._report(seen, {agent: own.info for agent, own in shown.items()}, masks)

    def _show(self, agent: Agent) -> _Shown:
        """Return copies, since a game may draw every agent's observation into one buffer."""
        game = self.pettingzoo_env
        obs, info = own_copy(game.observe(agent)), game.infos.get(agent)
        info = own_copy(info) if info else {}
        return _Shown(obs, info, bool(game.terminations.get(agent)), bool(game.truncations.get(agent)))

    def _is_over(self, agent: Agent) -> bool:
        return bool(self.pettingzoo_env.terminations.get(agent) or self.pettingzoo_env.truncations.get(agent))

    def _step_ended_agent(self, rewards: np.ndarray) -> None:
        game, agent = self.pettingzoo_env, self.pettingzoo_env.agent_selection
        totals = own_copy(dict(game._cumulative_rewards))
        game.step(None)
        if agent in game.agents and self._is_over(agent):
            raise RuntimeError(
                f"the game still lists {agent!r}, which has ended, after stepping it with None. Its `step` "
                "must call `self._was_dead_step(action)` for such an agent"
            )
        # `rewards` may still be those of the last real turn. They are new only if `last()` would count them.
        for other, reward in game.rewards.items():
            if not np.array_equal(game._cumulative_rewards.get(other, 0), totals.get(other, 0)):
                self._pay(rewards, other, reward)


def game_layers(game: Any) -> Iterator[Any]:
    """Yield a game's wrappers from the outside in, then the game, then the engine that it may hold."""
    met: list[Any] = []
    for layer in (game, getattr(game, "unwrapped", game)):
        while layer is not None and not any(layer is each for each in met):
            met.append(layer)
            yield layer
            attributes = getattr(layer, "__dict__", {})
            layer = next((attributes[name] for name in _INNER_NAMES if name in attributes), None)


def _is_one_number(reward: Any) -> bool:
    return isinstance(reward, np.ndarray) and reward.size == 1


def _zeros(space: spaces.Space) -> Any:
    """Return the observation of an absent agent. For a space that has no zeros it is Gymnasium's filler."""
    flat = FlatSpace(space)
    return flat.nest(
        [
            (create_empty_array(leaf.pick(space), 1) or [None])[0]  # type: ignore[index]
            if leaf.dtype is None
            else np.zeros(leaf.shape, leaf.dtype)[()]
            for leaf in flat.leaves
        ]
    )
