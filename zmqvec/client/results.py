"""From the results that a call has collected to what the caller gets."""

from __future__ import annotations

import inspect
import mmap
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.client.env_states import EnvStates
from zmqvec.client.requests import Call
from zmqvec.client.spec import Spec
from zmqvec.envs.agent_masks import blank_masks
from zmqvec.table.buffers import BUFFERS, Buffers
from zmqvec.protocol.infos import parts_to_list, to_batched
from zmqvec.table.layout import LARGE_BYTES
from zmqvec.protocol.leaves import Column
from zmqvec.table.spans import Span
from zmqvec.table.steps import Steps, join, shaped_rewards
from zmqvec.table.table import buffer_offsets


class ResultBuilder:
    def __init__(self, spec: Spec, envs: EnvStates) -> None:
        self._envs, num_envs = envs, envs.partition.num_envs
        self._spec, self._space = spec, spec.observations
        self._as_list = spec.options.infos == "list"
        # Copying into a buffer is several times faster than into new memory, whose pages must be faulted in.
        leaves = {
            n: leaf for n, leaf in enumerate(self._space.leaves) if leaf.row_bytes * num_envs >= LARGE_BYTES
        }
        starts, self._buffer_bytes = buffer_offsets([*leaves.values()], num_envs)
        self._large_starts = dict(zip(leaves, starts, strict=True))
        self._buffers: Buffers | None = None

    def of(self, call: Call) -> Any:
        """Return the results of a call that all its batches have answered."""
        if call.op in ("step", "reset", "load"):
            return self.steps(call.span, [*call.results.values()])
        if call.op == "step_many":
            return self._stacked(call)
        values: list[Any] = [None] * len(call.span)
        for span, own in call.results.items():
            for position, value in zip(np.arange(len(values))[call.span.locate(span)], own, strict=True):
                values[position] = value
        return tuple(values)

    def steps(self, span: Span, parts: Sequence[Steps]) -> Any:
        """Return what `step` does, for parts that together hold each env of `span` once."""
        spec = self._spec
        while spec.warnings:  # Shown only now, since a filter may turn one into an exception.
            warnings.warn(spec.warnings.pop(), stacklevel=_depth_in_package())
        if len(parts) == 1 and parts[0].span is span and parts[0].rewards.shape[1:] == spec.reward_shape:
            steps = parts[0]
        else:
            steps = join(span, parts, self._empty_obs, spec.reward_shape)
        infos: Any
        if self._as_list:
            infos = parts_to_list(steps.infos, len(span))
        elif steps.infos:
            infos = to_batched(steps.infos, len(span))
        else:  # A game's masks come even with no envs, so that a loop over `recv` needs no special case.
            infos = {} if len(steps.rewards) else blank_masks(spec.first_metadata, 0)
        if self._envs.unseen:
            self._envs.unseen &= ~span.envs
        return self._space.batched(steps.obs), steps.rewards, steps.terminations, steps.truncations, infos

    def _empty_obs(self, rows: int) -> list[Column]:
        if self._buffers is None and (size := self._buffer_bytes):
            memory = mmap.mmap(-1, size * BUFFERS, access=mmap.ACCESS_COPY)
            self._buffers = Buffers(
                memory, [slice(n * size, (n + 1) * size) for n in range(BUFFERS)], shared=False
            )
        loan = self._buffers.lend(1) if self._buffers and rows else None
        starts = self._large_starts
        return [
            leaf.view(loan.root, starts[number], rows) if loan and number in starts else leaf.empty(rows)
            for number, leaf in enumerate(self._space.leaves)
        ]

    def _stacked(self, call: Call) -> tuple[Any, ...]:
        turns = [
            self.steps(call.span, [each[turn] for each in call.results.values()])
            for turn in range(call.turns)
        ]
        obs, rewards, terminations, truncations, infos = zip(*turns, strict=True)
        stacked = [
            (tuple if leaf.dtype is None else _stack)([leaf.pick(each) for each in obs])
            for leaf in self._space.leaves
        ]
        shaped = [shaped_rewards(each, self._spec.reward_shape) for each in rewards]
        return (
            self._space.nest(stacked),
            np.stack(shaped),
            np.stack(terminations),
            np.stack(truncations),
            list(infos),
        )


def _depth_in_package() -> int:
    """Return the `stacklevel` at which a warning from our caller points at the user's own line."""
    frames = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())
    ]
    return next((depth for depth, name in enumerate(frames) if not name.startswith("zmqvec.")), 1)


def _stack(arrays: list[np.ndarray]) -> np.ndarray:
    return np.array(arrays, arrays[0].dtype)  # `np.stack` would change the byte order.
