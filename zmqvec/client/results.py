"""From the results that a request has collected to what the caller gets."""

from __future__ import annotations

import inspect
import itertools
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.client.env_states import EnvStates
from zmqvec.client.pending import Pending
from zmqvec.client.rollout import Rollout, find_episodes
from zmqvec.client.spec import Spec
from zmqvec.envs.agent_masks import blank_masks
from zmqvec.policy.signature import Fit
from zmqvec.protocol.infos import InfoParts, parts_to_list, to_batched
from zmqvec.protocol.leaves import Column
from zmqvec.protocol.records import large_leaves
from zmqvec.protocol.reply import block_layout
from zmqvec.protocol.request import OPS_WITH_ROWS, Selection
from zmqvec.protocol.result import Result, join, join_infos
from zmqvec.protocol.steps import LazyList, Steps, shaped_rewards
from zmqvec.shm.arena import Arena

Pieces = Sequence[tuple[int, Sequence[Result]]]  # For each request in turn, its steps and its results.


class ResultBuilder:
    def __init__(self, spec: Spec, envs: EnvStates) -> None:
        self._spec, self._envs, self._space = spec, envs, spec.observations
        self._as_list = spec.options.infos == "list"
        self._arena = Arena(shared=False)  # Copying into it is several times faster than into new pages.

    def of(self, pending: Pending) -> Any:
        """Return the results of a call that all its envs have answered."""
        env_ids = pending.request.env_ids
        if pending.rest:
            steps = self._joined(env_ids, [*pending.earlier, (pending.request.steps, pending.results)], 0)
            return (
                self._space.batched(steps.obs),
                steps.rewards,
                steps.terminations,
                steps.truncations,
                [*steps.infos],
            )
        if pending.request.op in OPS_WITH_ROWS:
            return self.steps(env_ids, pending.results)
        values: list[Any] = [None] * env_ids.count
        for result in pending.results:
            positions = np.arange(env_ids.count)[env_ids.locate(result.env_ids)].tolist()
            for position, value in zip(positions, result.values, strict=True):
                values[position] = value
        return tuple(values)

    def steps(self, env_ids: Selection, parts: Sequence[Result]) -> Any:
        """Return what `step` does, for parts that together hold each of these envs once."""
        spec, space = self._spec, self._space
        if spec.warnings:
            self._show_warnings()
        if (
            len(parts) == 1
            and parts[0].env_ids is env_ids
            and parts[0].rewards.shape[1:] == spec.reward_shape
        ):
            result = parts[0]
        else:
            result = join(env_ids, parts, self._empty_obs(env_ids.count), spec.reward_shape)
        infos = self._infos(result.infos, env_ids.count) if result.infos or self._as_list or not parts else {}
        if self._envs.unseen:
            self._envs.unseen &= ~env_ids.bits
        obs = result.obs[0] if space.is_one_array else space.batched(result.obs)
        return obs, result.rewards, result.terminations, result.truncations, infos

    def _show_warnings(self) -> None:
        """Call this only between requests, since a filter may turn a warning into an exception."""
        while self._spec.warnings:
            warnings.warn(self._spec.warnings.pop(), stacklevel=_depth_in_package())

    def _infos(self, parts: InfoParts, count: int) -> Any:
        if self._as_list:
            return parts_to_list(parts, count)
        # A game's masks come even with no envs, so that a loop over `recv` needs no special case.
        return to_batched(parts, count) if count else blank_masks(self._spec.first_metadata, 0)

    def _empty_obs(self, rows: int) -> list[Column]:
        leaves, places, memory = self._space.leaves, {}, np.empty(0)
        if (large := large_leaves(self._space, rows)) and not self._arena.overdrawn:
            columns, size = block_layout(tuple([leaves[number].row_bytes for number in large]), rows)
            places, (_, memory) = dict(zip(large, columns, strict=True)), self._arena.lend(size)
        return [
            leaf.view(memory, places[n].start, rows) if n in places else leaf.empty(rows)
            for n, leaf in enumerate(leaves)
        ]

    def _joined(self, env_ids: Selection, pieces: Pieces, first: int) -> Steps:
        """Return all steps of all envs in new arrays, with infos as the caller gets them.

        Args:
            first: 1 to have a rollout's first observations ahead of those of its steps, and otherwise 0.
        """
        self._show_warnings()
        self._envs.unseen &= ~env_ids.bits
        rows, shape = (sum(steps for steps, _ in pieces), env_ids.count), self._spec.reward_shape
        obs: list[Any] = [
            np.empty((first + rows[0], rows[1], *leaf.shape), object if leaf.dtype is None else leaf.dtype)
            for leaf in self._space.leaves
        ]
        rewards, terminations, truncations = (
            np.empty(rows + shape),
            np.empty(rows, bool),
            np.empty(rows, bool),
        )
        by_step: list[tuple[int, list[Any]]] = []  # Its number in its piece, and each part's infos and rows.
        for steps, parts in pieces:
            at, placed = len(by_step), []
            for part in parts:
                own, where = part.all_steps(), env_ids.locate(part.env_ids)
                for number, column in enumerate(obs):
                    column[first + at : first + at + steps, where] = _as_array(own.obs[number], 2)
                    if first and not at:
                        column[0, where] = _as_array(own.first_obs[number], 1)
                here = slice(at, at + steps), where
                rewards[here] = shaped_rewards(own.rewards, shape, 2)
                terminations[here], truncations[here] = own.terminations, own.truncations
                placed.append((own.infos, range(rows[1])[where] if type(where) is slice else where.tolist()))
            by_step += zip(range(steps), itertools.repeat(placed))

        def infos_of(step: int) -> Any:
            number, placed = by_step[step]
            return self._infos(join_infos([(infos[number], where) for infos, where in placed]), rows[1])

        obs = [[*map(tuple, column)] if column.dtype == object else column for column in obs]
        return Steps(obs, rewards, terminations, truncations, LazyList(rows[0], infos_of))

    def rollout(self, env_ids: Selection, pieces: Pieces, fit: Fit, version: int) -> Rollout:
        """Return a rollout. If agents share its policy, the model's outputs have a row for each of those."""
        steps, count, at = self._joined(env_ids, pieces, 1), env_ids.count, 0
        layout, total = fit.record(1), len(steps.rewards)
        by_step = [
            "valid",
            *(leaf.name for leaf in fit.actions),
            *(f"outputs.{name}" for name in fit.signature.extras),
        ]
        before = ["return", "length", *(f"state.{name}" for name in fit.signature.states)]
        after = [f"next_state.{name}" for name in fit.signature.states]
        found = {
            name: np.empty((total, count, *layout[name].shape[1:]), layout[name].base) for name in by_step
        }
        found |= {name: np.empty(count, layout[name]) for name in before + after}
        for length, parts in pieces:
            for part in parts:
                records, where = part.all_steps().records, env_ids.locate(part.env_ids)
                for name in by_step:
                    found[name][at : at + length, where] = records[name].swapaxes(0, 1)
                for name in after if at else before + after:
                    found[name][where] = records[name]
            at += length

        def rows(prefix: str, axis: int) -> dict[str, np.ndarray]:
            """Return the fields with this prefix, with one axis for envs and agents."""
            own = {name[len(prefix) :]: each for name, each in found.items() if name.startswith(prefix)}
            return {
                name: each.reshape(*each.shape[:axis], count * fit.rows, *each.shape[axis + 2 :])
                for name, each in own.items()
            }

        ended, valid = steps.terminations | steps.truncations, np.logical_or.reduce(found["valid"], 2)
        episodes = find_episodes(steps.rewards, ended, valid, found["return"], found["length"])
        episodes["env"] = env_ids.ids[episodes["env"]]
        return Rollout(
            obs=self._space.batched(steps.obs),
            actions=fit.action_space.nest(fit.sampled(found)),
            rewards=steps.rewards,
            terminations=steps.terminations,
            truncations=steps.truncations,
            outputs=rows("outputs.", 1),
            valid=found["valid"].reshape(total, count * fit.rows),
            infos=steps.infos,
            episodes=episodes,
            state=rows("state.", 0),
            next_state=rows("next_state.", 0),
            version=version,
        )


def _depth_in_package() -> int:
    """Return the `stacklevel` at which a warning from our caller points at the user's own line."""
    frames = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())
    ]
    return next((depth for depth, name in enumerate(frames) if not name.startswith("zmqvec.")), 1)


def _as_array(column: Any, axes: int) -> np.ndarray:
    """Return a leaf's column as an array. Values in lists, nested `axes` deep, stay whole as its objects."""
    if type(column) is not list:
        return column
    values = column if axes == 1 else [*itertools.chain(*column)]
    return np.fromiter(values, object, len(values)).reshape((len(column), -1)[:axes])
