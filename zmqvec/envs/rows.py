"""A batch's own rows of a table, as its runner sees them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from zmqvec.envs.batch import Batch
from zmqvec.envs.results import Results
from zmqvec.errors import ProtocolError
from zmqvec.protocol.compression import Compressor
from zmqvec.protocol.extensions import FRAME_MIN_BYTES
from zmqvec.table.buffers import BUFFERS
from zmqvec.table.layout import Layout, find_leaves, schema_of, table_leaves
from zmqvec.table.leaves import Column
from zmqvec.table.table import NO_BUFFER, Table


class BatchRows:
    """The rows of batch `number`, which start at `first`. Raises ProtocolError unless the table suits it.

    Args:
        compression: What the client asked for, if these rows are going to it over ZeroMQ.
        room: The most bytes that the rows and their extras may take there; None if they go nowhere.
    """

    def __init__(
        self, batch: Batch, table: Table, number: int, first: int, compression: str | None, room: int | None
    ) -> None:
        layout, space = table.layout, batch.observations
        if not (0 <= number < table.num_batches and 0 <= first <= table.num_envs - batch.size):
            raise ProtocolError("the table has no such rows")
        if layout.digests != batch.rules.digests:
            raise ProtocolError("the table and the batch disagree about digests")
        self.order, self.envs = table.order_of(number), range(batch.size)
        self._batch, self._table, self._number = batch, table, number
        self._rows = slice(first, first + batch.size)
        self._slowest = table.slowest[number : number + 1].data.cast("B")
        self._small, self._large = find_leaves(space, layout.small), find_leaves(space, layout.large)
        self.tabled = {*self._small, *self._large}  # The numbers of the leaves that have a column.
        self._room = None if room is None else room - batch.size * layout.row_bytes - len(layout.packed)
        self._compressor = Compressor(compression) if compression and layout.large else None
        self._results: dict[int, Results] = {}
        self._actions: dict[int, list[np.ndarray]] = {}
        self._wished = layout

    def actions(self, form: int) -> list[Column]:
        """Return a copy of the actions, which an env may keep or change."""
        if (columns := self._actions.get(form)) is None:
            forms, space = self._table.layout.actions, self._batch.actions
            paths = [leaf.path for leaf in table_leaves(space).values()]
            given = [leaf.path for leaf in forms[form]] if form < len(forms) else []
            if len(paths) < len(space.leaves) or not set(paths) <= set(given):
                raise ProtocolError(f"the actions do not have the parts of their space: {space.space}")
            columns = [self._table.actions[form][given.index(path)][self._rows] for path in paths]
            self._actions[form] = columns
        return [*map(np.ndarray.copy, columns)]

    def results(self, buffer: int) -> Results:
        """Return the rows to write, whose large leaves lie in that buffer."""
        if (results := self._results.get(buffer)) is None:
            table, layout, space = self._table, self._table.layout, self._batch.observations
            columns = [column[self._rows] for column in table.columns]
            small = dict(zip(self._small, columns[len(columns) - len(self._small) :], strict=True))
            given = small | self.large(buffer)
            obs = [
                given[n] if n in given else leaf.empty(len(self.envs)) for n, leaf in enumerate(space.leaves)
            ]
            infos = [[column[self._rows] for column in schema] for schema in table.infos]
            results = self._results[buffer] = Results(layout, space, columns, obs, infos)
        return results

    def large(self, buffer: int) -> dict[int, np.ndarray]:
        """Return the columns of the large leaves in a buffer, by the number of their leaf."""
        if not self._large:
            return {}
        if buffer >= BUFFERS:
            raise ProtocolError(f"the table has no buffer {buffer}")
        memory = np.frombuffer(self._table.memory, np.uint8)[self._table.buffer_places[buffer]]
        return dict(zip(self._large, self._table.large(memory, self._rows), strict=True))

    def finish(self, out: Results, spare: int, seconds: float, extras: list[Any] | None = None) -> bool:
        """Complete a step's rows, unless they do not fit. A compressed leaf overwrites its own rows."""
        if self._room is not None and sum(map(len, extras or ())) >= self._room:
            return False
        if extras and not self._table.write_extras(range(self._rows.start, self._rows.stop), extras):
            return False
        self._table.seconds[self._number] = seconds
        if slowest := self._batch.slowest:
            self._slowest[:] = slowest
        if spare != NO_BUFFER:
            copies = self.results(spare).obs
            for number in self._large:
                copies[number][...] = out.obs[number]
        if self._compressor:
            for sizes, number in zip(self._table.compressed_bytes, self._large, strict=True):
                data = out.obs[number].reshape(-1).view(np.uint8)
                if block := len(data) >= FRAME_MIN_BYTES and self._compressor.compress(data):
                    data.data[: len(block)] = block
                sizes[self._number] = len(block or b"")
        return True

    def wish(self, out: Results) -> dict[str, Any] | None:
        """Return a message that asks the owner for columns that this step lacked, the first time only."""
        schema = schema_of(out.first_odd_info()) if out.odd_infos or out.odd_columns else None
        if schema is None and not out.odd_rewards:
            return None
        wish = Layout(reward_shape=self._batch.rewards.shape or (), schemas=(schema,) if schema else ())
        before, self._wished = self._wished, self._wished.extended(wish)
        if self._wished == before:
            return None
        return {"op": "wish", "layout": replace(self._wished, small=(), large=(), actions=()).packed}
