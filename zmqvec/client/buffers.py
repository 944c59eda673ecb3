"""The client's slot pool: where large observations land, and when the caller may have them without a copy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from zmqvec.client.lane import Lane
from zmqvec.client.requests import Part, Request
from zmqvec.columns.layout import Layout
from zmqvec.transport.memory import Slot, SlotPool, pooled_leaves

_SLOTS = 12
_RESERVE = 2  # Slots that are never handed out, so that a caller who keeps everything gets copies.


class Buffers:
    def __init__(self, layout: Layout, lanes: Sequence[Lane], *, shared: bool) -> None:
        self._lanes = lanes
        sizes = pooled_leaves(
            [leaf.row_bytes for leaf in layout.leaves], max(len(lane.env_ids) for lane in lanes)
        )
        self._leaves = {number: layout.leaves[number] for number in sizes}
        self._row_bytes = sizes
        self.pool = SlotPool(sizes, lanes[-1].env_ids.stop, _SLOTS, shared=shared) if sizes else None

    def claim(self, parts: Sequence[Part]) -> Slot | None:
        return self.pool.claim([part.lane for part in parts]) if self.pool else None

    def views(self, slot: Slot, first: int, count: int) -> dict[int, np.ndarray]:
        assert self.pool is not None
        offsets = self.pool.offsets
        return {
            number: leaf.view(slot.root, offsets[number] + first * self._row_bytes[number], count)
            for number, leaf in self._leaves.items()
        }

    @staticmethod
    def land(request: Request) -> None:
        """Move a reply's observations to their rows of the slot, unless the runner wrote them there."""
        obs = request.result.obs
        for number, view in (request.views or {}).items():
            if obs[number] is not view:
                view[...] = obs[number]
                obs[number] = view

    def gather(self, requests: Sequence[Request]) -> dict[int, np.ndarray] | None:
        """Return the pooled leaves of these results, end to end, or None to have them copied."""
        if self.pool is None:
            return None
        first, slot = requests[0], requests[0].slot
        if len(requests) == 1 and slot is None:
            obs = first.result.obs
            return {number: obs[number] for number in self._leaves if obs[number].flags.writeable}
        if self.pool.spare < _RESERVE:
            return None
        start = end = first.part.lane.env_ids[0]
        for request in requests:
            if slot is None or request.slot is not slot or request.part.lane.env_ids[0] != end:
                break
            end += len(request.part.env_ids)
        else:
            assert slot is not None
            return self.views(slot, start, end - start)
        # Copying into a slot is several times faster than into new memory, whose pages must be faulted in.
        if (slot := self.pool.claim(self._lanes)) is None:
            return None
        views = self.views(slot, 0, sum(len(request.part.env_ids) for request in requests))
        for number, view in views.items():
            np.concatenate([request.result.obs[number] for request in requests], out=view)
        return views

    def close(self) -> None:
        if self.pool:
            self.pool.close()
