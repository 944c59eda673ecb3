"""A batch of single Gymnasium envs: stepping them into given rows, autoreset, and restoring them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from zmqvec.envs.autoreset import DONE, LOST, NEW, RUNNING, require_reset
from zmqvec.envs.batch import Batch, EnvFailures, Rules
from zmqvec.envs.copies import own_copy, own_info
from zmqvec.envs.episodes import Digests, Episode, capture_start, rewind, seed_globals
from zmqvec.envs.factories import spec_of, takes_options
from zmqvec.envs.loop import step_envs, store_info, store_obs
from zmqvec.envs.results import Results
from zmqvec.envs.rewards import RewardShape
from zmqvec.envs.shortcuts import add_shortcuts, remove_shortcuts
from zmqvec.envs.snapshots.state import reseed
from zmqvec.envs.threads import EnvThreads, Job
from zmqvec.table.leaves import Column, FlatSpace
from zmqvec.table.places import Places

_SHORTCUT_AFTER = 3  # Steps; Gymnasium checks the first two.
_SHORTCUT_EVERY = 1024  # For envs that a subset left out.

logger = logging.getLogger("zmqvec")


class EnvBatch(Batch):
    """Takes over `envs`, each of which `threads` built in that env's thread."""

    def __init__(self, envs: list[Any], threads: EnvThreads) -> None:
        self._envs, self._threads = envs, threads
        self.size = len(envs)
        self.observation_spaces = [env.observation_space for env in envs]
        self.action_space = envs[0].action_space
        self.observations, self.actions = FlatSpace(envs[0].observation_space), FlatSpace(self.action_space)
        self.metadata = dict(getattr(envs[0], "metadata", {}))
        self.render_mode = getattr(envs[0], "render_mode", None)
        self.rewards = RewardShape(envs[0])
        self._until_shortcuts = _SHORTCUT_AFTER
        self._state = _State(self, envs, Rules())

    def begin(self, rules: Rules) -> None:
        for env, obs in zip(self._envs, self._state.last_obs, strict=True):
            if obs is not None:
                env.unwrapped._np_random = None  # Or it would go on with the last client's seed.
        self.rules, self._state = rules, _State(self, self._envs, rules)

    def reset(
        self, envs: Sequence[int], seeds: list[Any], options: list[Any], mask: list[bool] | None, out: Results
    ) -> None:
        state, chosen = self._state, mask or [True] * len(envs)
        require_reset(
            state.states, [env for env, reset in zip(envs, chosen, strict=True) if not reset], (NEW,)
        )
        writer = _Writer(state, out)

        def work(jobs: Iterable[Job]) -> None:
            for row, env, reset in jobs:
                try:
                    if reset:
                        writer.write_info(row, writer.reset(row, env, seeds[row], options[row]))
                    else:
                        writer.write_obs(row, state.last_obs[env])
                except Exception as error:
                    writer.fail(env, error)

        self._threads.run(work, envs, chosen)
        if state.digests and out.digests is not None:
            out.digests[:] = [state.digests.values[env] for env in envs]

    def step(self, envs: Sequence[int], actions: list[Column], out: Results) -> None:
        state, rules, places = self._state, self.rules, out.places
        if NEW in state.states or rules.autoreset.refuses_done:
            require_reset(state.states, envs, rules.autoreset.unready)
        if self.rewards.shape != ():
            places = places._replace(rewards=None)
        if rules.done_infos_only:
            places = Places(places.obs, places.rewards, None, places.schema_numbers)
        writer, values = _Writer(state, out), self.actions.values(actions, len(envs))
        self._threads.run(step_envs, envs, values, self._envs, state.states, state.last_obs, places, writer)
        if state.digests:
            state.digests.add_steps(envs, out, out.shaped_rewards(self.rewards.shape), writer.unstepped)
        self._until_shortcuts -= 1
        if not self._until_shortcuts:
            self._until_shortcuts = _SHORTCUT_EVERY
            for env in self._envs:
                add_shortcuts(env)

    def render(self, envs: Sequence[int]) -> list[Any]:
        if not self.rules.always_renders:
            unseen = [env for env in envs if self._state.last_obs[env] is None]
            require_reset(self._state.states, unseen, (NEW,))
        # Copied, as envs may draw into one buffer.
        return self._each(lambda env, _: own_copy(self._envs[env].render()), envs, itertools.repeat(None))

    def apply(self, function: Any, envs: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
        for env in envs:
            remove_shortcuts(self._envs[env])
        self._until_shortcuts = _SHORTCUT_AFTER
        return self._each(lambda env, argument: function(self._envs[env], argument), envs, arguments)

    def _each(
        self, function: Callable[[int, Any], Any], envs: Sequence[int], arguments: Iterable[Any]
    ) -> list[Any]:
        results: list[Any] = [None] * len(envs)
        failures: dict[int, BaseException] = {}

        def work(jobs: Iterable[Job]) -> None:
            for row, env, argument in jobs:
                try:
                    results[row] = function(env, argument)
                except Exception as error:
                    failures[env] = error

        self._threads.run(work, envs, arguments)
        if failures:
            raise EnvFailures(failures)
        return results

    def restore(
        self, states: list[str], seeds: list[int], given: list[Any], obs: list[Column], episodes: list[Any]
    ) -> list[bool]:
        state = self._state

        def restore_one(env: int, last_obs: Any) -> bool:
            if states[env] == "new":
                return False
            writer, done = _Writer(state, self.blank(1)), states[env] == "done"
            if episodes[env] and self._replay(writer, env, episodes[env]):
                state.states[env] = DONE if done else RUNNING
                return True
            try:
                writer.reset(0, env, seeds[env], None)
            except Exception:  # It may take only some seeds, such as the numbers of its scenes.
                writer.reset(0, env, given[env], None)
                reseed(self._envs[env], seeds[env])  # Or it would repeat the episodes that it has had.
                if state.rules.seed_globals:
                    seed_globals(seeds[env])
            state.last_obs[env], state.states[env] = last_obs, DONE if done else LOST
            return False

        return self._each(restore_one, range(self.size), self.observations.values(obs, self.size))

    def _replay(self, writer: _Writer, env: int, episode: Episode) -> bool:
        """Play an episode again, and tell whether it came out the same."""
        state = self._state
        if not state.digests:
            return False
        try:
            rewind(self._envs[env], episode.start)
            writer.reset(0, env, episode.start["seed"], episode.options)
            over = False
            for columns, count in episode.actions:
                for action in self.actions.values(columns, count):
                    if over:
                        return False
                    state.last_obs[env], reward, terminated, truncated, _ = self._envs[env].step(action)
                    writer.write_obs(0, state.last_obs[env])
                    state.digests.add(
                        env, writer.out.obs, 0, self.rewards.check(reward), terminated, truncated
                    )
                    over = terminated or truncated
        except Exception:
            number = self.rules.first_env + env
            logger.warning("env %d raised while its episode was replayed", number, exc_info=True)
            return False
        return state.digests.values[env] == episode.digest

    def spec(self) -> Any:
        return spec_of(self._envs[0])

    def close(self, on_closed: Callable[[int], None] = lambda _: None) -> None:
        close_envs(self._envs, self._threads, self.rules.first_env, on_closed)


class _State:
    """What a batch knows of its envs, for one client."""

    def __init__(self, batch: EnvBatch, envs: list[Any], rules: Rules) -> None:
        self.envs, self.rules, self.observations, self.rewards = (
            envs,
            rules,
            batch.observations,
            batch.rewards,
        )
        self.states = [NEW] * len(envs)
        self.takes_options = [*map(takes_options, envs)]
        self.last_obs: list[Any] = [None] * len(envs)
        self.digests = Digests(len(envs), rules.digest) if rules.digest else None


class _Writer:
    """Writes what the loop leaves of one request's rows. These are its hooks, and they do the autoreset."""

    __slots__ = ("_state", "out", "unstepped")

    def __init__(self, state: _State, out: Results) -> None:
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
            self.write_info(row, {"frozen": True})
        else:
            self.end_episode(row, env, False, True, {"worker_failure": True})
            if state.rules.autoreset.resets_at_once:
                self.out.odd_infos[row]["worker_failure"] = True

    def end_episode(self, row: int, env: int, terminated: Any, truncated: Any, info: Any) -> None:
        state, out, mode = self._state, self.out, self._state.rules.autoreset
        out.terminations[row], out.truncations[row] = terminated, truncated
        if not mode.resets_next_step:  # It is still needed after other envs have stepped.
            state.last_obs[env] = own_copy(state.last_obs[env])
        if mode.resets_at_once:
            final = {"final_obs": state.last_obs[env], "final_info": own_info(info, state.rules.pickles)}
            out.odd_infos[row] = final | own_info(self.reset(row, env, None, None), state.rules.pickles)
        else:
            state.states[env] = DONE
            self.write_info(row, info)

    def reset(self, row: int, env: int, seed: int | None, options: Any) -> Any:
        """Reset an env, write its observation, and return its info."""
        state = self._state
        if seed is not None and state.rules.seed_globals:
            seed_globals(seed)
        start = capture_start(state.envs[env], seed) if state.digests else None
        if options is not None or state.takes_options[env]:
            obs, info = state.envs[env].reset(seed=seed, options=options)
        else:
            obs, info = state.envs[env].reset(seed=seed)
        if not store_obs(self.out.places.obs, row, obs):
            self.write_obs(row, obs)
        state.last_obs[env], state.states[env] = obs, RUNNING
        if state.digests:
            self.out.starts.append([row, start])
            self.unstepped.append(row)
            state.digests.start(env, self.out.obs, row)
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

    def fail(self, env: int, error: Exception) -> None:
        if type(error) is ValueError and "(expected 5, got 4)" in str(error):
            error.args = (f"{error}. If the env has the old Gym API, wrap it with zmqvec.from_gym",)
        self._state.states[env] = NEW
        self.out.failures[env] = error


def close_envs(
    envs: list[Any],
    threads: EnvThreads,
    first_env: int = 0,
    on_closed: Callable[[int], None] = lambda _: None,
) -> None:
    """Close those of `envs` that are not None, whatever any of them raises, and then their threads."""

    def work(jobs: Iterable[Job]) -> None:
        for _, number, env in jobs:
            try:
                if env is not None:
                    env.close()
            except Exception:
                logger.warning("env %d raised in close", first_env + number, exc_info=True)
            on_closed(number)

    threads.run(work, range(len(envs)), envs)
    threads.close()
