"""A batch of single Gymnasium envs: stepping them into given arrays, autoreset, and restoring them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from zmqvec.envs.batch import Batch, EnvFailures, Outcome, Rules
from zmqvec.envs.copies import all_atoms, own_copy, own_info
from zmqvec.envs.episodes import Digests, Episode, capture_start, seed_globals
from zmqvec.envs.shortcuts import add_shortcuts, remove_shortcuts
from zmqvec.envs.threads import EnvThreads, Job
from zmqvec.protocol.decode import generator
from zmqvec.protocol.messages import Refusal
from zmqvec.table.leaves import Column, FlatSpace
from zmqvec.table.steps import Steps

# Section 4.3 of the protocol. RUNNING is 0, so that the stepping loop tests one truth value.
RUNNING, DONE, LOST, NEW = range(4)

_SHORTCUT_AFTER = 3  # Steps; Gymnasium checks the first two.
_SHORTCUT_EVERY = 1024  # For envs that a subset left out.
_NO_INFO: dict[str, Any] = {}

logger = logging.getLogger("zmqvec")


class EnvBatch(Batch):
    """Takes over `envs`, each of which `env_threads` built in that env's thread."""

    def __init__(self, envs: list[Any], env_threads: EnvThreads) -> None:
        self._envs, self._threads = envs, env_threads
        self.size = len(envs)
        self.observation_spaces = [env.observation_space for env in envs]
        self.action_space = envs[0].action_space
        self.observations, self.actions = FlatSpace(envs[0].observation_space), FlatSpace(self.action_space)
        self.metadata = dict(getattr(envs[0], "metadata", {}))
        self.render_mode = getattr(envs[0], "render_mode", None)
        # An observation of exactly this dtype and shape needs no checks and no picking apart.
        leaf = self.observations.leaves[0] if self.observations.flat else None
        self._plain = (leaf.dtype, leaf.shape) if leaf else (None, None)
        self._until_shortcuts = _SHORTCUT_AFTER
        self._states = [NEW] * self.size
        self._last_obs: list[Any] = [None] * self.size
        self._rules = Rules()
        self._digests: Digests | None = None

    def begin(self, rules: Rules) -> None:
        for env, obs in zip(self._envs, self._last_obs, strict=True):
            if obs is not None:
                env.unwrapped._np_random = None  # Or it would go on with the last client's seed.
        self._rules = rules
        self._states = [NEW] * self.size
        self._last_obs = [None] * self.size
        self._digests = Digests(self.size) if rules.journal else None

    def reset(
        self,
        envs: Sequence[int],
        seeds: list[Any],
        options: list[Any],
        mask: list[bool] | None,
        out: Steps,
    ) -> Outcome:
        chosen = mask or [True] * len(envs)
        self._require([env for env, reset in zip(envs, chosen, strict=True) if not reset], (NEW,))
        result = Outcome(out, [_NO_INFO] * len(envs))

        def work(jobs: Iterable[Job]) -> None:
            for row, env, reset in jobs:
                try:
                    if reset:
                        result.infos[row] = self._reset_one(result, row, env, seeds[row], options[row])
                    else:
                        self._write(out.obs, row, self._last_obs[env])
                except Exception as error:
                    self._fail(result, env, error)

        self._threads.run(work, envs, chosen)
        if self._digests:
            out.digests = np.array([self._digests.values[env] for env in envs], np.uint32)
        return result

    def step(self, envs: Sequence[int], actions: list[Column], out: Steps) -> Outcome:
        if self._rules.autoreset == "disabled" and any(self._states):
            self._require(envs, (NEW, DONE))
        elif NEW in self._states:
            self._require(envs, (NEW,))
        result = Outcome(out, [_NO_INFO] * len(envs))
        before = self._states.copy()
        self._threads.run(partial(self._step_jobs, result), envs, self.actions.values(actions, len(envs)))
        if self._digests:
            # An idle env's episode has not moved on, and one that was reset has its first digest.
            passed = [row for row, env in enumerate(envs) if before[env]] if any(before) else []
            self._digests.add_steps(envs, out, passed + [row for row, _ in result.starts])
        self._until_shortcuts -= 1
        if not self._until_shortcuts:
            self._until_shortcuts = _SHORTCUT_EVERY
            for env in self._envs:
                add_shortcuts(env)
        return result

    def _step_jobs(self, result: Outcome, jobs: Iterable[Job]) -> None:
        """The loop that every env step goes through."""
        envs, states, last_obs = self._envs, self._states, self._last_obs
        out, rewards, infos = result.steps.obs, result.steps.rewards, result.infos
        (dtype, shape), ndarray = self._plain, np.ndarray
        column = out[0] if out else []
        all_infos = not self._rules.done_infos_only
        for row, env, action in jobs:
            try:
                if states[env]:
                    self._step_idle(result, row, env)
                    continue
                obs, rewards[row], terminated, truncated, info = envs[env].step(action)
                last_obs[env] = obs
                # Copied at once, as envs may share a buffer or a dict.
                if type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                    column[row] = obs
                else:
                    self._write(out, row, obs)
                if terminated or truncated:
                    self._end_episode(result, row, env, terminated, truncated, info)
                elif info and all_infos:
                    infos[row] = {**info} if all_atoms(map(type, info.values())) else own_info(info)
            except Exception as error:
                self._fail(result, env, error)

    def _step_idle(self, result: Outcome, row: int, env: int) -> None:
        """Answer a step for an env that is not running, whose action is therefore ignored."""
        if self._states[env] == LOST:
            self._write(result.steps.obs, row, self._last_obs[env])
            self._end_episode(result, row, env, False, True, {"worker_failure": True})
            result.infos[row] = {**result.infos[row], "worker_failure": True}
        elif self._rules.autoreset == "freeze":
            self._write(result.steps.obs, row, self._last_obs[env])
            result.infos[row] = {"frozen": True}
        else:
            info = self._reset_one(result, row, env, None, None)
            if not self._rules.done_infos_only:
                result.infos[row] = info

    def _end_episode(
        self, result: Outcome, row: int, env: int, terminated: Any, truncated: Any, info: Any
    ) -> None:
        result.steps.terminations[row], result.steps.truncations[row] = terminated, truncated
        if self._rules.autoreset != "next_step":  # It is still needed after other envs have stepped.
            self._last_obs[env] = own_copy(self._last_obs[env])
        if self._rules.autoreset == "same_step":
            final = {"final_obs": self._last_obs[env], "final_info": own_copy(info)}
            result.infos[row] = {**final, **self._reset_one(result, row, env, None, None)}
        else:
            self._states[env] = DONE
            result.infos[row] = own_info(info)

    def _reset_one(
        self, result: Outcome, row: int, env: int, seed: int | None, options: Any
    ) -> dict[str, Any]:
        if seed is not None and self._rules.seed_globals:
            seed_globals(seed)
        start = capture_start(self._envs[env], seed) if self._digests else None
        obs, info = self._envs[env].reset(seed=seed, options=options)
        self._write(result.steps.obs, row, obs)
        self._last_obs[env], self._states[env] = obs, RUNNING
        if self._digests:
            result.starts.append([row, start])
            self._digests.values[env] = 0
            self._digests.add(env, result.steps.obs, row, 0.0, False, False)
        return own_info(info)

    def _write(self, out: list[Column], row: int, obs: Any) -> None:
        if type(obs) is np.ndarray and obs.dtype is self._plain[0] and obs.shape == self._plain[1]:
            out[0][row] = obs
            return
        for leaf, column in zip(self.observations.leaves, out, strict=True):
            value = leaf.pick(obs)
            leaf.write(column, row, own_copy(value) if leaf.dtype is None else value)

    def _fail(self, result: Outcome, env: int, error: Exception) -> None:
        if type(error) is ValueError and "(expected 5, got 4)" in str(error):
            error.args = (f"{error}. If the env has the old Gym API, wrap it with zmqvec.from_gym",)
        self._states[env] = NEW
        result.failures[env] = error

    def _require(self, envs: Iterable[int], refused: tuple[int, ...]) -> None:
        if unready := [env for env in envs if self._states[env] in refused]:
            raise Refusal("needs_reset", f"envs {unready[:20]} of the batch need a reset", envs=unready)

    def _scratch(self) -> Outcome:
        return Outcome(Steps.blank(self.observations.empty(1), 1), [_NO_INFO])

    def render(self, envs: Sequence[int]) -> list[Any]:
        self._require([env for env in envs if self._last_obs[env] is None], (NEW,))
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
        self, states: list[str], seeds: list[int], obs: list[Column], episodes: list[Any]
    ) -> list[bool]:
        def restore_one(env: int, last_obs: Any) -> bool:
            if states[env] == "new":
                return False
            state = DONE if states[env] == "done" else RUNNING
            if episodes[env] and self._replay(env, episodes[env]):
                self._states[env] = state
                return True
            self._reset_one(self._scratch(), 0, env, seeds[env], None)
            self._last_obs[env], self._states[env] = last_obs, state or LOST
            return False

        return self._each(restore_one, range(self.size), self.observations.values(obs, self.size))

    def _replay(self, env: int, episode: Episode) -> bool:
        """Play an episode again, and tell whether it came out the same."""
        if not self._digests:
            return False
        result = self._scratch()
        try:
            self._envs[env].unwrapped.np_random = generator(episode.start["rng"])
            self._reset_one(result, 0, env, episode.start["seed"], episode.options)
            over = False
            for columns, count in episode.actions:
                for action in self.actions.values(columns, count):
                    if over:
                        return False
                    obs, result.steps.rewards[0], terminated, truncated, _ = self._envs[env].step(action)
                    self._last_obs[env] = obs
                    self._write(result.steps.obs, 0, obs)
                    self._digests.add(
                        env, result.steps.obs, 0, result.steps.rewards[0], terminated, truncated
                    )
                    over = terminated or truncated
        except Exception:
            logger.warning("env %d of the batch raised while its episode was replayed", env, exc_info=True)
            return False
        return self._digests.values[env] == episode.digest

    def close(self) -> None:
        close_envs(self._envs, self._threads)


def close_envs(envs: list[Any], env_threads: EnvThreads) -> None:
    """Close those of `envs` that are not None, whatever any of them raises, and then the env_threads."""

    def work(jobs: Iterable[Job]) -> None:
        for _, number, env in jobs:
            try:
                if env is not None:
                    env.close()
            except Exception:
                logger.warning("env %d of the batch raised in close", number, exc_info=True)

    env_threads.run(work, range(len(envs)), envs)
    env_threads.close()
