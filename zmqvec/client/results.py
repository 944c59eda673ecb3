"""From the results that a request has collected to what the caller gets."""

from __future__ import annotations

import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from zmqvec.client.env_states import EnvStates
from zmqvec.client.pending import Pending
from zmqvec.client.spec import Spec
from zmqvec.envs.agent_masks import blank_masks
from zmqvec.protocol.infos import parts_to_list, to_batched
from zmqvec.protocol.leaves import Column
from zmqvec.protocol.records import large_leaves
from zmqvec.protocol.reply import block_layout
from zmqvec.protocol.request import OPS_WITH_ROWS, Selection
from zmqvec.protocol.result import Result, join, shaped_rewards
from zmqvec.shm.arena import Arena


class ResultBuilder:
    def __init__(self, spec: Spec, envs: EnvStates) -> None:
        self._spec, self._envs, self._space = spec, envs, spec.observations
        self._as_list = spec.options.infos == "list"
        self._arena = Arena(shared=False)  # Copying into it is several times faster than into new pages.

    def of(self, pending: Pending) -> Any:
        """Return the results of a call that all its envs have answered."""
        env_ids = pending.request.env_ids
        if pending.rest:
            pieces = [
                zip(*[(*each.earlier, each) for each in own], strict=True)
                for own in (*pending.earlier, pending.results)
            ]
            return self._stacked(
                env_ids,
                itertools.chain(*pieces)
                if env_ids.count
                else [()] * (pending.earlier_steps + pending.request.steps),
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
        while spec.warnings:  # Shown only now, since a filter may turn one into an exception.
            warnings.warn(spec.warnings.pop(), stacklevel=_depth_in_package())
        if (
            len(parts) == 1
            and parts[0].env_ids is env_ids
            and parts[0].rewards.shape[1:] == spec.reward_shape
        ):
            result = parts[0]
        else:
            result = join(env_ids, parts, self._empty_obs(env_ids.count), spec.reward_shape)
        infos: Any
        if self._as_list:
            infos = parts_to_list(result.infos, env_ids.count)
        elif result.infos:
            infos = to_batched(result.infos, env_ids.count)
        else:  # A game's masks come even with no envs, so that a loop over `recv` needs no special case.
            infos = {} if env_ids.count else blank_masks(spec.first_metadata, 0)
        if self._envs.unseen:
            self._envs.unseen &= ~env_ids.bits
        obs = result.obs[0] if space.is_one_array else space.batched(result.obs)
        return obs, result.rewards, result.terminations, result.truncations, infos

    def _empty_obs(self, rows: int) -> list[Column]:
        leaves, places, memory = self._space.leaves, {}, np.empty(0)
        if (large := large_leaves(self._space, rows)) and not self._arena.overdrawn:
            columns, size = block_layout(tuple([leaves[number].row_bytes for number in large]), rows)
            places, (_, memory) = dict(zip(large, columns, strict=True)), self._arena.lend(size)
        return [
            leaf.view(memory, places[n].start, rows) if n in places else leaf.empty(rows)
            for n, leaf in enumerate(leaves)
        ]

    def _stacked(self, env_ids: Selection, parts_by_step: Iterable[Sequence[Result]]) -> tuple[Any, ...]:
        each_step = [self.steps(env_ids, parts) for parts in parts_by_step]
        obs, rewards, terminations, truncations, infos = zip(*each_step, strict=True)
        stacked = [
            (tuple if leaf.dtype is None else _stack)([*map(leaf.pick, obs)] if leaf.path else obs)
            for leaf in self._space.leaves
        ]
        shaped = [shaped_rewards(each, self._spec.reward_shape) for each in rewards]
        return (
            self._space.nest(stacked),
            _stack(shaped),
            _stack(terminations),
            _stack(truncations),
            list(infos),
        )


def _depth_in_package() -> int:
    """Return the `stacklevel` at which a warning from our caller points at the user's own line."""
    frames = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())
    ]
    return next((depth for depth, name in enumerate(frames) if not name.startswith("zmqvec.")), 1)


def _stack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(arrays, arrays[0].dtype)  # `np.stack` would change the byte order.
