"""What a batch of single envs knows of each, and the hooks that write its rows and do the autoreset."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from zmqvec.envs.agent_masks import at_end, at_rest
from zmqvec.envs.autoreset import DONE, NEW, RUNNING
from zmqvec.envs.batch import Batch, Rules
from zmqvec.envs.copies import own_copy, own_info
from zmqvec.envs.episodes import Digests, capture_start
from zmqvec.envs.factories import takes_options
from zmqvec.envs.games import Game
from zmqvec.envs.loop import store_info, store_obs
from zmqvec.envs.output import Output
from zmqvec.envs.snapshots.seeding import seed_variables


class ClientState:
    """What a batch knows of its envs, for one client."""

    def __init__(self, batch: Batch, envs: list[Any], rules: Rules) -> None:
        self.envs, self.rules = envs, rules
        self.observations, self.rewards = batch.observations, batch.rewards
        self.states = [NEW] * len(envs)
        self.takes_options = [*map(takes_options, envs)]
        self.last_obs: list[Any] = [None] * len(envs)
        self.digests = Digests(len(envs)) if rules.digests else None
        self.isolation = batch.isolation
        inner: list[tuple[int, Any]] = [*enumerate(getattr(env, "unwrapped", None) for env in envs)]
        # Envs from `from_gym` that cannot be given a seed. They cannot tell which variables are their own.
        self.seedless = {
            number for number, env in inner if hasattr(type(env), "_takes_no_seed") and env._takes_no_seed()
        }
        self.games = {number: env for number, env in inner if isinstance(env, Game)}
        # An episode's end and the reset after it need nothing but the env, so the loop does them itself.
        self.plain_episodes = (
            rules.autoreset.resets_next_step
            and all(self.takes_options)
            and not (rules.digests or rules.done_infos_only or self.games)
        )


class Writer:
    """Writes what the loop leaves of one request's rows. These are its hooks, and they do the autoreset."""

    __slots__ = ("_state", "out", "unstepped")

    def __init__(self, state: ClientState, out: Output) -> None:
        self._state, self.out = state, out
        self.unstepped: list[int] = []  # Rows whose observation does not continue the env's episode.

    def step_idle(self, row: int, env: int) -> None:
        """Answer a step for an env that is not running, whose action is therefore ignored."""
        state = self._state
        if state.states[env] == DONE and state.rules.autoreset.resets_next_step:
            info = self.reset(row, env, None, None)
            if info and not state.rules.done_infos_only:
                self.write_info(row, info)
            return
        self.unstepped.append(row)
        self.write_obs(row, state.last_obs[env])
        if state.states[env] == DONE:
            self.write_at_rest(row, env, {"frozen": True})
        else:
            self.end_episode(row, env, False, True, {"worker_failure": True})
            if state.rules.autoreset.resets_at_once:
                self.out.odd_infos[row]["worker_failure"] = True

    def end_episode(self, row: int, env: int, terminated: Any, truncated: Any, info: Any) -> None:
        state, out, mode = self._state, self.out, self._state.rules.autoreset
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = one_flag("terminated", terminated), one_flag("truncated", truncated)
        out.terminations[row], out.truncations[row] = terminated, truncated
        if env in state.games:
            info = {**info, **at_end(state.games[env].latest_agent_masks, info, terminated=terminated)}
        if not mode.resets_next_step:  # It is still needed after other envs have stepped.
            state.last_obs[env] = own_copy(state.last_obs[env])
        if mode.resets_at_once:
            if state.digests:  # The reset is about to overwrite the row.
                reward = out.odd_rewards.get(row, out.rewards[row])
                state.digests.add(env, out.obs, row, reward, terminated, truncated)
            final = {"final_obs": state.last_obs[env], "final_info": own_info(info, state.rules.pickles)}
            out.odd_infos[row] = final | own_info(self.reset(row, env, None, None), state.rules.pickles)
        else:
            state.states[env] = DONE
            self.write_info(row, info)

    def reset(self, row: int, env: int, seed: int | None, options: Any) -> Any:
        """Reset an env, write its observation, and return its info."""
        state = self._state
        if seed is not None:
            state.isolation.seed(env, seed)
            if env in state.seedless:
                seed_variables(state.isolation.generators_in_variables(env), seed)
        start = capture_start(state.envs[env], seed) if state.digests else {}
        if options is not None or state.takes_options[env]:
            obs, info = state.envs[env].reset(seed=seed, options=options)
        else:
            obs, info = state.envs[env].reset(seed=seed)
        if not store_obs(self.out.places.obs, row, obs):
            self.write_obs(row, obs)
        state.last_obs[env], state.states[env] = obs, RUNNING
        if state.digests:
            state.digests.start(env, self.out.obs, row)
            start["earlier"] = state.digests.earlier[env]
            self.out.starts.append([row, start])
            self.unstepped.append(row)
        return info

    def write_obs(self, row: int, obs: Any) -> None:
        for leaf, column in zip(self._state.observations.leaves, self.out.obs, strict=True):
            value = leaf.pick(obs)
            leaf.write(column, row, own_copy(value) if leaf.dtype is None else value)

    def write_reward(self, row: int, reward: Any) -> None:
        reward = self._state.rewards.check(reward)
        if reward.shape == self.out.rewards.shape[1:]:
            self.out.rewards[row] = reward
        else:
            self.out.odd_rewards[row] = reward

    def write_info(self, row: int, info: Any) -> None:
        if (type(info) is not dict or info) and not store_info(self.out.places, row, info):
            self.out.odd_infos[row] = own_info(info, self._state.rules.pickles)

    def write_at_rest(self, row: int, env: int, info: dict[str, Any] | None = None) -> None:
        """Write the info of a row whose env did not move. A game's has its masks even so."""
        state, info = self._state, info or {}
        if env in state.games:
            info = at_rest(state.games[env].latest_agent_masks, over=state.states[env] == DONE) | info
        self.write_info(row, info)

    def write_dropped_masks(self, envs: Sequence[int]) -> None:
        """Give the games their masks back, after a step that kept only the infos of episodes' ends."""
        games, out = self._state.games, self.out
        for row, env in enumerate(envs):
            if env in games and row not in out.odd_infos and not out.places.schema_numbers[row]:
                self.write_info(row, games[env].latest_agent_masks)

    def fail(self, env: int, error: Exception) -> None:
        if type(error) is ValueError and "(expected 5, got 4)" in str(error):
            error.args = (f"{error}. If the env has the old Gym API, wrap it with zmqvec.from_gym",)
        self._state.states[env] = NEW
        self.out.failures[env] = error


def one_flag(name: str, flag: Any) -> bool:
    """Return a step's flag as a bool. A container is refused, since even `(False, False)` counts as true."""
    if hasattr(flag, "shape") or not isinstance(flag, Iterable):
        with contextlib.suppress(Exception):  # An array or a tensor of several has no truth value.
            return bool(flag)
    raise TypeError(
        f"`{name}` must be one bool, but `step` returned {flag!r:.80}. Wrap the env so that it returns "
        f"any({name}) or all({name}), or for a flag for each agent make it a PettingZoo game"
    )
