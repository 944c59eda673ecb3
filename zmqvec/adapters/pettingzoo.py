"""AgentRows: a vector env of parallel games, seen as one with a row for each agent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from zmqvec.client.rollout import Rollout, find_episodes
from zmqvec.client.snapshot import Snapshot
from zmqvec.client.vector_env import ZmqVectorEnv
from zmqvec.envs.agent_masks import ACTIVE, TERMINATED, TRUNCATED, agents_of
from zmqvec.envs.progress import summed
from zmqvec.policy.policy import Policy
from zmqvec.protocol.infos import from_batched, to_batched, to_columns
from zmqvec.protocol.leaves import FlatSpace

_MASKS = (ACTIVE, TERMINATED, TRUNCATED)
_ONLY_MASKS = frozenset({*_MASKS, *(f"_{name}" for name in _MASKS)})
_NOT_SHARED = frozenset({*_MASKS, "agents", "final_obs", "final_info"})  # Of a game's info, with its rows.
# A snapshot has no agent's own return. An episode with this length so far is left out of `episodes`.
_UNKNOWN_LENGTH = -(1 << 48)


class AgentRows(VectorWrapper):
    """Gives each agent of each game a row, so that a single-agent trainer learns one shared policy.

    Agent `a` of game `g` has row `g * len(agents) + a`. A row is terminated or truncated once, in the step
    that ends its agent. Until the agent is back, the row is filler: zeros, reward 0 and no flags.
    `infos["agent_active"]` is False where the next step will ignore the row's action, so leave those steps
    out of the loss. A row's info is its agent's own, with the game's beside it, such as "state".

    Args:
        envs: Parallel PettingZoo games, from `make_vec` or `connect`, whose agents have equal spaces.

    Attributes:
        agents: The names of one game's agents, in the order of their rows.
        env: The games, for calls that have a result for each game, such as `get_attr` and `stats`.
    """

    def __init__(self, envs: VectorEnv) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"AgentRows takes a vector env, as in AgentRows(zmqvec.make_vec(...)), got {envs!r}"
            )
        super().__init__(envs)
        if (agents := agents_of(envs.metadata)) is None:
            raise ValueError(
                "AgentRows needs PettingZoo games, with an observation and an action for each agent, but the "
                "metadata of these envs lists no `agents`"
            )
        if envs.metadata["turn_based"]:
            raise ValueError(
                "AgentRows cannot take a turn-based game: only one agent acts in a step, and its reward may "
                "come in another's turn, so a row would not be one agent's transitions. Use the game's "
                "`parallel_env` if it has one, or step the games themselves and follow infos['agent_active']"
            )
        self.agents = agents
        self.single_observation_space = _common(envs.single_observation_space, agents, "observation")
        self.single_action_space = _common(envs.single_action_space, agents, "action")
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._row_metadata = {k: v for k, v in envs.metadata.items() if k not in ("agents", "turn_based")}
        self._observations = FlatSpace(self.single_observation_space)
        self._actions = FlatSpace(self.single_action_space)
        self._same_step = envs.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
        self._active = np.zeros((envs.num_envs, len(agents)), bool)
        self._returns = np.zeros(self.num_envs)  # Of each row's episode so far, for rollouts.
        self._lengths = np.zeros(self.num_envs, np.int64)
        self._latest: tuple[Any, bool] | None = None  # The games' observations, and whether infos are lists.

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        return self.env.num_envs * len(self.agents)

    @property
    def metadata(self) -> dict[str, Any]:  # type: ignore[override]
        """The games' metadata, less what would make these rows pass for games."""
        return self._row_metadata

    @metadata.setter
    def metadata(self, value: dict[str, Any]) -> None:
        self._row_metadata = value

    def __enter__(self) -> AgentRows:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        """Reset the games.

        Args:
            seed: An integer gives game `g` the seed `seed + g`. A list has one for each game, or else one for
                each row, of which a game takes its first.
            options: A dict, or such a list. A `reset_mask` is for the rows. It resets the games in which it
                marks a row and leaves out no active one, so a mask of the rows that just ended is right.
        """
        if isinstance(options, Mapping) and "reset_mask" in options:
            games = self._games_to_reset(options["reset_mask"])
            if not games.any() and self._latest:
                obs, as_list = self._latest
                rows = [{ACTIVE: active} for active in self._active.ravel().tolist()]
                return self._obs_rows(obs), rows if as_list else _batched(rows)
            options = {**options, "reset_mask": games}
        obs, infos = self.env.reset(seed=self._for_games(seed), options=self._for_games(options))
        obs, *_, infos = self._rows(obs, infos)
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None
        fresh = slice(None) if mask is None else mask.repeat(len(self.agents))
        self._returns[fresh] = self._lengths[fresh] = 0
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        return self._step_rows(*self.env.step(self._by_agent(actions)))

    def step_async(self, actions: Any) -> None:
        self.env.step_async(self._by_agent(actions))  # type: ignore[attr-defined]

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, Any]:
        return self._step_rows(*self.env.step_wait(timeout))  # type: ignore[attr-defined]

    def rollout(self, policy: Policy, steps: int) -> Rollout:
        """As the games' own, with the policy for each agent. `valid` is False where one is absent."""
        return next(self.rollouts(policy, steps, 1))

    def rollouts(self, policy: Policy, steps: int, count: int | None = None) -> Iterator[Rollout]:
        games = self.env
        if not isinstance(games, ZmqVectorEnv):
            raise TypeError(
                f"a rollout would skip {type(games).__name__}. Put AgentRows directly around the result of "
                "zmqvec.make_vec or zmqvec.connect"
            )
        return games._rollouts.loop(games, policy, steps, count, None, self.agents, self._rollout_rows)

    def _rollout_rows(self, games: Rollout) -> Rollout:
        leaves = (game_obs := FlatSpace(self.env.single_observation_space)).leaves
        each_step = [
            self._rows(game_obs.nest([leaf.pick(games.obs)[step] for leaf in leaves]), infos)[1:]
            for step, infos in enumerate(games.infos, 1)
        ]
        terminations, truncations, infos = zip(*each_step, strict=True)
        rows = replace(
            games,
            obs=self._side_by_side(self._observations, games.obs, 1),
            actions=self._side_by_side(self._actions, games.actions, 1),
            rewards=games.rewards.reshape(len(infos), self.num_envs, *games.rewards.shape[3:]),
            terminations=np.stack(terminations),
            truncations=np.stack(truncations),
            infos=list(infos),
        )
        ended = rows.terminations | rows.truncations
        episodes = find_episodes(rows.rewards, ended, rows.valid, self._returns, self._lengths)
        return replace(rows, episodes=episodes[episodes["length"] > 0])

    def snapshot(self) -> Snapshot:
        """Return the state of all games, with a row for each game."""
        return self.env.snapshot()  # type: ignore[attr-defined]

    def restore(self, snapshot: Snapshot, env_ids: None = None, *, trust: bool = False) -> tuple[Any, Any]:
        """Give all games the snapshot's states, and return observations and infos as `reset` does."""
        if env_ids is not None:
            raise ValueError("AgentRows restores all its games at once, so it takes no env_ids")
        obs, *_, infos = self._rows(*self.env.restore(snapshot, trust=trust))  # type: ignore[attr-defined]
        self._returns[:], self._lengths[:] = 0, _UNKNOWN_LENGTH * self._active.ravel()
        return obs, infos

    def _for_games(self, given: Any) -> Any:
        for_rows = isinstance(given, list | tuple | np.ndarray) and len(given) == self.num_envs
        return given[:: len(self.agents)] if for_rows else given

    def _games_to_reset(self, mask: Any) -> np.ndarray:
        if not isinstance(mask, np.ndarray) or mask.dtype != bool or mask.shape != (self.num_envs,):
            raise ValueError(f"reset_mask must be an array of {self.num_envs} bools, one a row, got {mask!r}")
        mask = mask.reshape(self._active.shape)
        going_on = (self._active & ~mask).any(1)
        if (torn := going_on & (self._active & mask).any(1)).any():
            raise ValueError(
                f"reset_mask marks some active agents of the games {np.flatnonzero(torn).tolist()}, but not "
                "all. A game is reset as a whole"
            )
        return mask.any(1) & ~going_on

    def _by_agent(self, actions: Any) -> dict[Any, Any]:
        columns, count = [leaf.pick(actions) for leaf in self._actions.leaves], len(self.agents)
        for column in columns:
            if len(column) != self.num_envs:
                raise ValueError(
                    f"got {len(column)} actions for {self.num_envs} rows: {count} agents in each of "
                    f"{self.env.num_envs} games"
                )
        return {
            agent: self._actions.nest([column[place::count] for column in columns])
            for place, agent in enumerate(self.agents)
        }

    def _obs_rows(self, obs: Any) -> Any:
        return self._side_by_side(self._observations, obs, 0)

    def _side_by_side(self, space: FlatSpace, by_agent: Any, axis: int) -> Any:
        """Return values with a row for each agent on `axis`, from those with a row for each game there."""

        def listed(parts: Any) -> tuple[Any, ...]:
            return tuple(value for game in zip(*parts, strict=True) for value in game)

        columns: list[Any] = []
        for leaf in space.leaves:
            parts = [leaf.pick(by_agent[agent]) for agent in self.agents]
            if leaf.dtype is None:
                columns.append(tuple(map(listed, zip(*parts, strict=True))) if axis else listed(parts))
            else:
                columns.append(
                    np.stack(parts, axis + 1).reshape(*parts[0].shape[:axis], self.num_envs, *leaf.shape)
                )
        return space.nest(columns)

    def _step_rows(self, obs: Any, rewards: Any, _: Any, __: Any, infos: Any) -> tuple[Any, ...]:
        self._lengths += self._active.ravel()
        obs, terminations, truncations, infos = self._rows(obs, infos)
        rewards, ended = rewards.reshape(self.num_envs, *rewards.shape[2:]), terminations | truncations
        self._returns += summed(rewards)
        self._returns[ended] = self._lengths[ended] = 0
        return obs, rewards, terminations, truncations, infos

    def _rows(self, obs: Any, infos: Any) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        """Return the observations, terminations, truncations and infos of the rows, from the games'."""
        as_list, rows_obs = isinstance(infos, list), self._obs_rows(obs)
        self._latest = obs, as_list
        if not as_list and infos.keys() == _ONLY_MASKS:  # The usual step needs no loop over the rows.
            active, terminations, truncations = (infos[name].ravel() for name in _MASKS)
            if not (self._same_step and (terminations | truncations).any()):
                self._active = infos[ACTIVE].copy()
                return rows_obs, terminations, truncations, {ACTIVE: active, f"_{ACTIVE}": active | True}
        games = infos if as_list else from_batched(infos, self.env.num_envs)
        # In same-step mode, a game that ended has its reset's info, and the last step's inside that.
        lasts = [game.get("final_info", game) for game in games]
        terminations, truncations = (np.ravel([last[name] for last in lasts]) for name in _MASKS[1:])
        self._active = np.array([game[ACTIVE] for game in games])
        rows = [self._row_info(game, place) for game in games for place in range(len(self.agents))]
        for row in np.flatnonzero(terminations | truncations).tolist() if self._same_step else ():
            game, place = divmod(row, len(self.agents))
            if "final_obs" in games[game]:
                final = games[game]["final_obs"][self.agents[place]]
            else:  # The game goes on without this agent, whose row has its last observation.
                leaves = self._observations.leaves
                final = self._observations.nest([deepcopy(leaf.pick(rows_obs)[row]) for leaf in leaves])
            rows[row] |= {"final_obs": final, "final_info": self._row_info(lasts[game], place)}
        return rows_obs, terminations, truncations, rows if as_list else _batched(rows)

    def _row_info(self, game: dict[str, Any], place: int) -> dict[str, Any]:
        shared = {key: value for key, value in game.items() if key not in _NOT_SHARED}
        own = game.get("agents", {}).get(self.agents[place], {})
        return {**own, **shared, ACTIVE: bool(game[ACTIVE][place])}


def _batched(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return to_batched([(to_columns(rows), range(len(rows)))], len(rows))


def _common(by_agent: Any, agents: list[Any], kind: str) -> Space:
    """Return the space that all agents have."""
    if set(getattr(by_agent, "keys", tuple)()) != set(agents):
        raise ValueError(
            f"AgentRows needs one {kind} for each of the agents {agents}, got the space {by_agent}"
        )
    first = by_agent[agents[0]]
    for agent in agents:
        if by_agent[agent] != first:
            raise ValueError(
                f"AgentRows is for agents that share a policy, so they need the same {kind} space, but "
                f"{agents[0]!r} has {first} and {agent!r} has {by_agent[agent]}. Pad them in the game's "
                "factory, or step the games themselves, which have a space for each agent"
            )
    return first
