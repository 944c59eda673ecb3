"""What chooses the actions of `zmqvec run`: chance, or a model."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from zmqvec import Policy, ZmqVectorEnv
from zmqvec.cli.episodes import Episodes
from zmqvec.envs.agent_masks import action_mask_of, agents_of
from zmqvec.policy.policy import require_extra
from zmqvec.policy.signature import Fit
from zmqvec.protocol.leaves import FlatSpace

# Rollouts double in length until one takes so long: enough to hide a link, and brief enough for the bar.
_ROLLOUT_SECONDS, _MOST_ROLLOUT_STEPS = 0.25, 4096


class Played(NamedTuple):
    steps: int
    seconds: float  # Inside `step` or `rollout`.
    carried: tuple[Any, Any, Any] | None  # The actions, observations and infos of a `step`.


class RandomPlayer:
    """Resets the envs, and then steps them with random actions."""

    def __init__(self, envs: ZmqVectorEnv, seed: int | None) -> None:
        envs.action_space.seed(seed)
        self._envs, self._agents, self._rng = envs, agents_of(envs.metadata), np.random.default_rng(seed)
        self._obs, self._infos = envs.reset(seed=seed)

    def play(self, most_steps: int, episodes: Episodes) -> Played:
        actions = self._envs.action_space.sample()
        if self._agents and isinstance(actions, dict) and isinstance(self._obs, dict):  # Not reshaped.
            self._make_legal(actions, self._envs.single_action_space)
        started = time.perf_counter()
        self._obs, rewards, terminations, truncations, self._infos = self._envs.step(actions)
        seconds = time.perf_counter() - started
        episodes.add(rewards, terminations | truncations, self._infos.get("_worker_failure"))
        return Played(1, seconds, (actions, self._obs, self._infos))

    def _make_legal(self, actions: Any, spaces: Any) -> None:
        """Draw a game's actions again where an agent has an `action_mask`, in its observation or its info."""
        for agent, space in spaces.items():
            masks = action_mask_of(agent, self._obs, self._infos)
            if isinstance(space, Discrete) and np.shape(masks)[1:] == (space.n,):
                actions[agent] = space.start + (self._rng.random(np.shape(masks)) + (masks != 0)).argmax(1)


class ModelPlayer:
    """Resets the envs, and then takes rollouts. Raises ValueError if the model does not fit the envs."""

    def __init__(self, envs: ZmqVectorEnv, policy: Policy, seed: int | None) -> None:
        self._envs, self._policy, self._agents, self._steps = envs, policy, _sharing_agents(envs, policy), 1
        envs.reset(seed=seed)

    def play(self, most_steps: int, episodes: Episodes) -> Played:
        envs, steps, started = self._envs, min(self._steps, most_steps), time.perf_counter()
        # Unlike that of AgentRows, this rollout tells when each game ends.
        (rollout,) = envs._rollouts.loop(envs, self._policy, steps, 1, None, self._agents)
        if (seconds := time.perf_counter() - started) < _ROLLOUT_SECONDS:
            self._steps = min(2 * steps, _MOST_ROLLOUT_STEPS)
        ignored = ~rollout.valid.reshape(steps, envs.num_envs, -1).any(2)
        for step in zip(rollout.rewards, rollout.terminations | rollout.truncations, ignored, strict=True):
            episodes.add(*step)
        return Played(steps, seconds, None)


Player = RandomPlayer | ModelPlayer


def read_policy(path: Path) -> Policy:
    """Raises ValueError, or ImportError without the extra."""
    require_extra("--policy")
    try:
        return Policy(path)
    except OSError as error:
        raise ValueError(
            f"cannot read {path}: {error.strerror}. --policy takes an ONNX file, as `policy.save` writes"
        ) from error


def _sharing_agents(envs: ZmqVectorEnv, policy: Policy) -> Sequence[Any]:
    """Return the agents that each play by the model, or none if it plays a whole env. Raises ValueError."""
    spaces = FlatSpace(envs.single_observation_space), FlatSpace(envs.single_action_space)

    def misfit(agents: Sequence[Any]) -> ValueError | None:
        try:
            Fit(policy._model.signature, *spaces, agents)
        except ValueError as error:
            return error
        return None

    if not (as_whole := misfit(())):
        return ()
    if not (agents := agents_of(envs.metadata)):
        raise ValueError(f"--policy does not fit the env: {as_whole}")
    if envs.metadata.get("turn_based"):
        raise ValueError(
            f"the agents of a turn-based game cannot share --policy, and it does not fit the whole game: "
            f"{as_whole}"
        )
    if as_agent := misfit(agents):
        raise ValueError(f"--policy does not fit each agent: {as_agent}. Nor the whole game: {as_whole}")
    return agents
