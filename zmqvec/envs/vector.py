"""A batch that is one native vector env.

While the env's own autoreset is the one that the client wants, an env whose episode ended stays RUNNING: its
reset is the vector env's business. Envs in any other state are answered here. A vector env that cannot step
a subset steps those too, and their results are dropped; each is reset before it runs again.
"""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cloudpickle
import numpy as np

from zmqvec.envs.autoreset import DONE, LOST, MODES, NEW, NEXT_STEP, RUNNING, require_reset
from zmqvec.envs.batch import Batch, EnvFailures, Rules
from zmqvec.envs.copies import own_copy
from zmqvec.envs.output import Output
from zmqvec.envs.progress import Progress
from zmqvec.envs.rewards import RewardShape
from zmqvec.envs.snapshots.seeding import seed_variables
from zmqvec.envs.vector_factory import new_seed
from zmqvec.envs.vector_hosts import Host, Seeds
from zmqvec.envs.vector_infos import batched_to_columns
from zmqvec.isolation.generators import seed_globals
from zmqvec.protocol.infos import Columns, to_columns, to_list
from zmqvec.protocol.leaves import Column, FlatSpace, take
from zmqvec.protocol.messages import Refusal

logger = logging.getLogger("zmqvec")


class NativeBatch(Batch):
    def __init__(self, host: Host) -> None:
        self._host, env = host, host.env
        self.size = env.num_envs
        self.seeds_each: bool = host.splits
        self.observation_spaces = [env.single_observation_space] * self.size
        self.action_space = env.single_action_space
        self.observations, self.actions = FlatSpace(env.single_observation_space), host.actions
        self.metadata = {key: value for key, value in env.metadata.items() if key != "autoreset_mode"}
        self.render_mode = getattr(env, "render_mode", None)
        self._modes = {host.mode}
        if host.mode == "next_step":
            self._modes |= {"disabled", "freeze"}
        if host.masks:
            self._modes.add("same_step")
        able = {"subsets": host.subsets, "reset_mask": host.masks}
        able |= {mode: mode in self._modes for mode in ("same_step", "disabled", "freeze")}
        self.without = [feature for feature, has in able.items() if not has] + ["invoke", "threads"]
        self._all, self._has_served = np.arange(self.size), False
        self._last = self.observations.empty(self.size)
        self._states: Any = np.full(self.size, NEW)
        self.rewards = RewardShape(env)

    def begin(self, rules: Rules) -> None:
        if rules.digests:
            raise self._lacks('replay episodes; use on_failure="restart"')
        if rules.autoreset.name not in self._modes:
            modes = ", ".join(mode for mode in MODES if mode in self._modes)
            raise self._lacks(f"autoreset in mode {rules.autoreset.name}; its modes are: {modes}")
        self.rules, self.progress = rules, Progress(self.size, rules.autoreset)
        self._states[:] = NEW
        with self._blame(self._all):
            if rules.first_env or self._has_served:
                seed_variables(self.isolation.generators_in_variables(0), new_seed())
            self._has_served = True
            self._host.begin(rules.first_env)
        if rules.first_env and rules.seed_globals:
            seed_globals(new_seed())  # The factory may have seeded them, as it did in every other batch.

    def reset(
        self,
        envs: Sequence[int],
        seeds: list[Any],
        options: list[Any],
        mask: list[bool] | None,
        out: Output,
    ) -> None:
        ids = self._ids(envs)
        chosen = np.array(mask or [True] * len(ids))
        rows = sorted(np.flatnonzero(chosen).tolist(), key=envs.__getitem__)
        if 0 < len(rows) < self.size and not self._host.masks:
            raise self._lacks("reset only some of its envs")
        if not all_alike([options[row] or {} for row in rows]):
            raise self._lacks("give its envs different reset options")
        require_reset(self._states, ids[~chosen], (NEW,))
        if rows:
            with self._blame(ids):
                found = self._reset(ids[rows], [seeds[row] for row in rows], options[rows[0]])
            out.odd_infos.update(zip(rows, found, strict=True))
        self._copy_last(ids, out.obs)

    def _reset(self, ids: np.ndarray, seeds: Seeds, options: Any = None) -> list[dict[str, Any]]:
        """Reset envs, given in ascending order, and return their infos."""
        if self.rules.seed_globals and (given := [seed for seed in seeds if seed is not None]):
            seed_globals(given[0])
            if self.rules.first_env:  # Every batch has imported the same modules, with the same seeds.
                seed_variables(self.isolation.generators_in_variables(0), given[0])
        obs, infos = self._host.reset(ids, seeds, dict(options or {}))
        self._states[ids] = RUNNING
        return to_list(self._keep(ids, obs, infos), len(ids))

    def step(self, envs: Sequence[int], actions: list[Column], out: Output) -> None:
        ids, mode = self._ids(envs), self.rules.autoreset
        if ids is not self._all and not self._host.subsets:
            raise self._lacks("step only some of its envs, or step them in another order")
        idle = bool(self._states[ids].any())
        if idle:
            require_reset(self._states, ids, mode.unready)
        actions = self._host.check_actions(actions)
        with self._blame(ids):
            if idle:
                infos = self._step_with_idle(ids, actions, out)
            else:
                infos = self._step(ids, actions, out, slice(None))
            if idle or mode is not NEXT_STEP or self.rules.done_infos_only:
                infos = self._end_episodes(ids, out.terminations | out.truncations, infos)
        out.write_columns(infos)
        self._copy_last(ids, out.obs)

    def _step(self, ids: np.ndarray, actions: list[Column], out: Output, rows: Any) -> Columns:
        """Step the vector env, write the rewards and flags of `ids` into `rows`, and return their infos."""
        obs, rewards, terminations, truncations, infos = self._host.step(ids, actions)
        own = slice(None) if ids is self._all or self._host.subsets else ids
        rewards = np.asarray(rewards, np.float64)[own]
        rewards = rewards.reshape(len(ids), *self.rewards.check(rewards[0]).shape)
        if rewards.shape[1:] == out.rewards.shape[1:]:
            out.rewards[rows] = rewards
        else:
            out.odd_rewards = dict(zip(np.arange(len(out.rewards))[rows].tolist(), rewards, strict=True))
        out.terminations[rows] = np.asarray(terminations)[own]
        out.truncations[rows] = np.asarray(truncations)[own]
        return self._keep(ids, obs, infos)

    def _step_with_idle(self, ids: np.ndarray, actions: list[Column], out: Output) -> Columns:
        states = self._states[ids]
        infos: list[dict[str, Any]] = [{}] * len(ids)
        if rows := np.flatnonzero(states == RUNNING).tolist():
            if self._host.subsets:
                actions = [take(column, rows) for column in actions]
            real = self._step(ids[rows], actions, out, rows)
            for row, info in zip(rows, to_list(own_copy(real), len(rows)), strict=True):
                infos[row] = info
        for row in np.flatnonzero(states == LOST).tolist():
            out.truncations[row], infos[row] = True, {"worker_failure": True}
        done = np.flatnonzero(states == DONE)
        if self.rules.autoreset.resets_next_step:
            found = self._autoreset(ids, done)
        else:
            found = {row: {"frozen": True} for row in done.tolist()}
        return to_columns([found.get(row, info) for row, info in enumerate(infos)])

    def _autoreset(self, ids: np.ndarray, rows: np.ndarray) -> dict[int, dict[str, Any]]:
        """Reset the envs of some rows, and return their infos by row."""
        if not len(rows):
            return {}
        rows = rows[np.argsort(ids[rows])]
        return dict(zip(rows.tolist(), self._reset(ids[rows], [None] * len(rows)), strict=True))

    def _end_episodes(self, ids: np.ndarray, ended: np.ndarray, columns: Columns) -> Columns:
        """Do for the client's rules what the vector env has not done, and return the infos to send."""
        mode, states = self.rules.autoreset, self._states[ids]
        ours = ended if mode.name != self._host.mode or mode.refuses_done else states == LOST
        self._states[ids[ours]] = DONE
        if mode.resets_at_once and ended.any():
            columns = self._final_infos(ids, columns, ended, np.flatnonzero(ours), states == LOST)
        if self.rules.done_infos_only:
            shown = ended | (states == DONE)
            infos = to_list(columns, len(ids)) if shown.any() else []
            columns = to_columns([info if shown[row] else {} for row, info in enumerate(infos)] or [{}])
        return columns

    def _final_infos(
        self, ids: np.ndarray, columns: Columns, ended: np.ndarray, ours: np.ndarray, lost: np.ndarray
    ) -> Columns:
        """Reset the rows `ours` in the same step, and give every ended row its final observation and info."""
        infos = to_list(own_copy(columns), len(ids))
        last = self.observations.values(
            [own_copy(take(column, ids[ours])) for column in self._last], len(ours)
        )
        final_obs = dict(zip(ours.tolist(), last, strict=True))
        for row, info in self._autoreset(ids, ours).items():
            failure = {"worker_failure": True} if lost[row] else {}
            infos[row] = {"final_obs": final_obs[row], "final_info": infos[row], **info, **failure}
        for row, info in enumerate(infos):
            if ended[row]:
                info.setdefault("final_info", {})
            else:
                info.pop("final_obs", None)  # ale-py's own same-step mode fills in every row.
        return to_columns(infos)

    def _keep(self, ids: np.ndarray, obs: Any, infos: Any) -> Columns:
        """Store the observations of `ids` from a result of the vector env, and return their infos."""
        whole = ids is self._all
        count, rows = (len(ids), None) if whole or self._host.subsets else (self.size, ids)
        for leaf, last in zip(self.observations.leaves, self._last, strict=True):
            column = leaf.pick(obs)
            if leaf.dtype is None:
                for row, env in enumerate(ids):
                    last[env] = own_copy(column[row if rows is None else env])
                continue
            column = np.asarray(column)
            if column.shape != (count, *leaf.shape):
                raise ValueError(
                    f"observations{leaf.name} have shape {column.shape}; {count} of their space have "
                    f"{(count, *leaf.shape)}"
                )
            column = column.astype(leaf.dtype, casting="same_kind", copy=False)
            last[slice(None) if whole else ids] = column if rows is None else column[rows]
        return batched_to_columns(self._host.infos(infos), count, rows)

    def _copy_last(self, ids: np.ndarray, out: list[Column]) -> None:
        for column, last in zip(out, self._last, strict=True):
            column[:] = last if ids is self._all else take(last, ids)

    def render(self, envs: Sequence[int]) -> list[Any]:
        ids = self._ids(envs)
        try:
            return self._host.render(ids)
        except Exception as error:
            raise EnvFailures(dict.fromkeys(envs, error)) from error

    def was_reset(self, env: int) -> bool:
        return bool(self._states[env] != NEW)

    def last_observation(self, env: int) -> Any:
        return self.observations.nest([column[env] for column in self._last])

    def apply(self, function: Any, envs: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
        raise self._lacks("reach the attributes or methods of single envs")

    def restore(self, states: list[str], seeds: list[int], given: list[Any], obs: list[Column]) -> None:
        with self._blame(self._all):
            try:
                self._reset(self._all, list(seeds))
            except Exception:  # It may take only some seeds, such as the numbers of its scenes.
                self._reset(self._all, given)
        for last, column in zip(self._last, obs, strict=True):
            last[:] = own_copy(column)
        # Envs that can only be reset together must end together, even one that has only just ended.
        together = self.rules.autoreset is NEXT_STEP and not self._host.masks and "running" in states
        codes = {"new": NEW, "running": LOST, "done": LOST if together else DONE}
        self._states[:] = [codes[state] for state in states]
        for env, state in enumerate(self._states.tolist()):
            self.progress.begin([env], state)

    def spec(self) -> Any:
        return getattr(self._host.env, "spec", None)

    def close(self, on_closed: Callable[[int], None] = lambda _: None) -> None:
        try:
            self._host.env.close()
        except Exception:
            logger.warning("the batch's vector env raised in close", exc_info=True)
        for env in range(self.size):
            on_closed(env)

    def _ids(self, envs: Sequence[int]) -> np.ndarray:
        whole = range(self.size)
        return self._all if envs == whole or list(envs) == list(whole) else np.array(envs)

    def _lacks(self, ability: str) -> Refusal:
        return Refusal("unsupported", f"a native batch of {self._host.name} cannot {ability}")

    @contextmanager
    def _blame(self, ids: np.ndarray) -> Iterator[None]:
        """A vector env does not say which env raised, so all of the request's have failed."""
        try:
            yield
        except Refusal:
            raise
        except Exception as error:
            self._states[ids] = NEW
            raise EnvFailures(dict.fromkeys(ids.tolist(), error)) from error


def all_alike(values: Sequence[Any]) -> bool:
    """Tell whether all values are equal, or copies of one value."""
    return all(value is values[0] or _alike(value, values[0]) for value in values)


def _alike(one: Any, other: Any) -> bool:
    try:
        if one == other:
            return True
    except ValueError:  # They hold arrays.
        pass
    return _Fingerprint.of(one) == _Fingerprint.of(other)


class _Fingerprint(cloudpickle.Pickler):
    """A pickle that does not depend on which equal strings are one object, as that varies between copies."""

    @classmethod
    def of(cls, value: Any) -> bytes:
        cls(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def persistent_id(self, value: Any) -> bytes | None:
        return ascii(value).encode() if type(value) is str else None
