"""The client's slot pool: where large observations land, and when the caller may have them without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from zmqvec.client.batch_state import BatchState
from zmqvec.client.requests import Part, Request
from zmqvec.table.buffers import Slot, SlotPool, pooled_leaves
from zmqvec.table.leaves import FlatSpace
from zmqvec.table.records import Rows

_SLOTS = 12
_RESERVE = 2  # The last slots are never lent, so that a caller who keeps everything gets copies.


class Buffers:
    lendable = range(_SLOTS - _RESERVE)  # The numbers of the slots that the caller may be given.

    def __init__(self, layout: FlatSpace, lanes: Sequence[BatchState], *, shared: bool) -> None:
        sizes = pooled_leaves(
            [leaf.row_bytes for leaf in layout.leaves], max(len(lane.env_ids) for lane in lanes)
        )
        self._numbers = list(sizes)
        self.pool = pool = SlotPool(sizes, lanes[-1].env_ids.stop, _SLOTS, shared=shared) if sizes else None
        self._places = [
            (layout.leaves[number], start, sizes[number])
            for number, start in (pool.offsets.items() if pool else ())
        ]

    def place(self, requests: Sequence[Request], slot: Slot | None) -> None:
        """Give these requests their rows of one slot: of this one, or of any that is free."""
        if slot is None and self.pool and requests:
            slot = self.pool.claim([request.part.lane for request in requests])
        if slot:
            for request in requests:
                request.slot, request.rows_in_slot = slot, self.rows(slot, request.part)

    def lend(self) -> Slot | None:
        """Return a whole slot that the caller may be given."""
        slot = self.pool.take() if self.pool else None
        return slot if slot and slot.number in self.lendable else None

    def columns(self, slot: Slot, first: int, count: int) -> list[np.ndarray]:
        """Return these rows of each pooled leaf."""
        return [
            leaf.view(slot.root, start + first * row_bytes, count) for leaf, start, row_bytes in self._places
        ]

    def views(self, slot: Slot, first: int, count: int) -> dict[int, np.ndarray]:
        """As `columns`, by the number of their leaf."""
        return dict(zip(self._numbers, self.columns(slot, first, count), strict=True))

    def rows(self, slot: Slot, part: Part) -> Rows:
        return partial(self.views, slot, part.lane.env_ids[0], len(part.env_ids))

    def gather(self, requests: Sequence[Request]) -> dict[int, np.ndarray] | None:
        """Return the pooled leaves of these results, end to end, or None to have them copied."""
        if self.pool is None:
            return None
        first, slot = requests[0], requests[0].slot
        if len(requests) == 1 and slot is None:
            obs = first.result.obs
            return {number: obs[number] for number in self._numbers if obs[number].flags.writeable}
        start = end = first.part.lane.env_ids[0]
        for request in requests:
            if slot is None or request.slot is not slot or request.part.lane.env_ids[0] != end:
                break
            end += len(request.part.env_ids)
        else:
            assert slot is not None
            return self.views(slot, start, end - start) if slot.number in self.lendable else None
        # Copying into a slot is several times faster than into new memory, whose pages must be faulted in.
        if (slot := self.lend()) is None:
            return None
        views = self.views(slot, 0, sum(len(request.part.env_ids) for request in requests))
        for number, view in views.items():
            np.concatenate([request.result.obs[number] for request in requests], out=view)
        return views

    def close(self) -> None:
        if self.pool:
            self.pool.close()
