"""Stepping several batches with one request (7.15), and rewards that are vectors (7.17)."""

from __future__ import annotations

import io
import math
import os
import struct
from typing import Any

import lz4.block
import numpy as np

from zmqvec.conformance import spaces
from zmqvec.conformance.connection import Reply
from zmqvec.conformance.probe import JOURNAL, SEEDS, Batch, Probe, Row, check, expect_rows, request
from zmqvec.conformance.values import DTYPES, MAX_BYTES, Reader, pack, read_array, same
from zmqvec.conformance.verdicts import Failure, Skip, expect, is_list, show

_ENTRY = struct.Struct("<16sI")
_DTYPES = {dtype.name: dtype for dtype in DTYPES.values()}


class _Table:
    """One or two batches of a `table`. Together they must step as one plain batch with these fields does."""

    def __init__(self, probe: Probe, places: tuple[int, int] = (0, 2), **fields: Any) -> None:
        self.fields = fields = fields | {"vector_rewards": probe.has("vector_rewards")}
        self.reference, self.link, self.t = probe.rollout(**fields), probe.link, 0
        self.batches: dict[bytes, Batch] = {}
        seeds, self.id = SEEDS[: probe.n], os.urandom(16)
        cut = 1 if probe.hello["limits"]["max_batches"] > 1 else probe.n
        for place, own in zip(places, filter(None, (seeds[:cut], seeds[cut:])), strict=False):
            batch = self.last = probe.open(num_envs=len(own), table=self.id, place=place, **fields)
            batch.reset(seeds=own)
            self.batches[batch.id] = batch

    def request(self, *strangers: bytes) -> dict[str, Any]:
        """Return the next step. It also names the `strangers`, as batches of one env."""
        sizes = {name: batch.n for name, batch in self.batches.items()} | dict.fromkeys(strangers, 1)
        if None in spaces.leaves(space := self.last.action_space).values():
            raise Skip("the actions are not all arrays")
        actions = spaces.by_path(space, self.last.actions(range(sum(sizes.values())), self.t))
        form = [[[*path], column.dtype.name, [*column.shape[1:]]] for path, column in actions.items()]
        names, layout = b"".join(map(_ENTRY.pack, sizes, sizes.values())), pack({"actions": [form]})
        data = b"".join(column.tobytes() for column in actions.values())
        return request("step_batches", 100 + 10 * self.t, batches=names, layout=layout, actions=data)

    def ask(self, message: dict[str, Any]) -> dict[bytes, Any]:
        """Send a step, and return for each batch that it names its rows, or the code of its error."""
        self.link.send(pack(message))
        answers = dict.fromkeys(name for name, _ in _ENTRY.iter_unpack(message["batches"]))
        while None in answers.values():
            reply = self.link.receive("`step_batches`, for each of its batches")
            expect(all(reply[key] == message[key] for key in ("op", "id")), "its `op` and `id`", reply.header)
            own = [(reply["batch"], reply.header)] if reply["batch"] else self._split(reply.ok())
            for name, step in own:
                expect(answers.get(name, 0) is None, "one answer for each batch of the request", reply.fields)
                answers[name] = reply.code or self.batches[name].rows(step, self.batches[name].n)
        return answers

    def step(self, *strangers: bytes, **fields: Any) -> list[Row]:
        """Take the next step, and expect the reference's rows."""
        self.sent = self.request(*strangers) | fields
        self.answers, self.t = self.ask(self.sent), self.t + 1
        codes = [each for each in self.answers.values() if type(each) is str]
        expect(codes == ["unknown_batch"] * len(strangers), "an error only for an unknown batch", codes)
        rows = [row for name in self.batches for row in self.answers[name]]
        expect_rows(rows, self.reference[self.t], f"at step {self.t}, what `step` gives")
        return rows

    def finish(self, **fields: Any) -> list[list[Row]]:
        return [self.step(**fields) for _ in self.reference[self.t + 1 :]]

    def _split(self, reply: Reply) -> list[tuple[bytes, dict[str, Any]]]:
        """Return each batch of a reply that has rows, with the fields that its `step` would have got."""
        names, sizes = zip(*_ENTRY.iter_unpack(reply["batches"]), strict=True)
        layout, data, n = Reader([reply["layout"]]).read(), io.BytesIO(reply["rows"]), sum(sizes)
        expect(len(reply["seconds"]) == 8 * len(names), "`seconds` for each batch", reply["seconds"])
        expect(self.fields.get("compression") or not reply["blocks"], "no `blocks` unasked", reply["blocks"])

        def column(dtype: str, shape: Any = ()) -> np.ndarray:
            size = n * math.prod(shape) * _DTYPES[dtype].itemsize
            return read_array(_DTYPES[dtype], (n, *shape), data.read(size), "7.15")

        numbers, columns = column("uint8"), {"rewards": column("float64", layout.get("reward_shape") or ())}
        columns |= {"terminations": column("bool"), "truncations": column("bool")}
        columns |= {"digests": column("uint64")} if layout.get("digests") else {}
        obs = {(*path,): column(*form) for path, *form in layout.get("small") or ()}
        infos: list[dict[str, Any]] = [{} for _ in range(n)]
        for number in sorted({*numbers.tolist()} - {0}):
            for key, dtype, shape, kind in layout["schemas"][number - 1]:
                values = column(dtype, shape)
                for row in np.flatnonzero(numbers == number):
                    infos[row][key] = values[row] if kind == "typed" else values.item(row)
        expect(not data.read(), "nothing in `rows` after its last column", reply["rows"])
        large = layout.get("large") or ()
        frames = zip(large, reply.raw_frames, reply["blocks"] or [None] * len(large), strict=True)
        for (path, dtype, shape), frame, blocks in frames:
            full = [size * math.prod(shape) * _DTYPES[dtype].itemsize for size in sizes]
            plain = _decompress(frame, np.frombuffer(blocks, "<u4").tolist(), full) if blocks else frame
            obs[(*path,)] = read_array(_DTYPES[dtype], (n, *shape), plain, "7.15")
        extras = {position: Reader(message).read() for position, *message in reply["extras"] or ()}
        steps, space = [], self.last.observation_space
        for position, size in enumerate(sizes):
            rows, extra = slice(sum(sizes[:position]), sum(sizes[: position + 1])), extras.get(position, {})
            step: dict[str, Any] = {name: each[rows] for name, each in columns.items()}
            step |= {name: extra[name] for name in ("rewards", "starts") if extra.get(name) is not None}
            own = spaces.by_path(space, extra["obs"]) if extra.get("obs") is not None else {}
            step["obs"] = spaces.nest(space, own | {path: each[rows] for path, each in obs.items()})
            step["infos"] = [*map(dict.__or__, infos[rows], spaces.split_infos(extra.get("infos"), size))]
            steps.append(step)
        return [*zip(names, steps, strict=True)]


def _decompress(frame: bytes, sizes: list[int], full_sizes: list[int]) -> bytes:
    expect(sum(sizes) == len(frame) and sum(full_sizes) <= MAX_BYTES, "`blocks` that fill their frame", sizes)
    blocks = zip(map(io.BytesIO(frame).read, sizes), full_sizes, strict=True)
    try:
        return b"".join(lz4.block.decompress(one, full) if len(one) < full else one for one, full in blocks)
    except lz4.block.LZ4BlockError as error:
        raise Failure("an LZ4 block or plain data for each batch", error) from error


@check("7.15", "step_batches")
def step_batches_equals_single_steps(probe: Probe) -> None:
    table = _Table(probe, **(JOURNAL if probe.has("replay") else {}))
    for rows, expected in zip(table.finish(), table.reference[1:], strict=True):
        journal = [row.journal for row in rows]
        expect(journal == [row.journal for row in expected], "the digests and starts of `step`", journal)
    table.last.reset()  # With the id that followed its first reset.


@check("7.15", "step_batches")
def step_batches_carries_infos(probe: Probe) -> None:
    table = _Table(probe, autoreset="same_step" if probe.has("same_step") else None)
    rollout = table.finish()
    for batch in table.batches.values():
        batch.close()
    for steps in zip(rollout, table.reference[1:], probe.rollout(**table.fields)[1:], strict=True):
        for row, before, after in zip(*steps, strict=True):
            expect(row.info.keys() == before.info.keys(), f"an info like {show(before.info)}", row.info)
            for key, value in before.info.items():
                if same(value, after.info.get(key)):  # Or else it is such a thing as the time of day.
                    expect(same(row.info[key], value), f"the info {show({key: value})}", row.info)


@check("7.15", "lz4", "step_batches")
def step_batches_in_lz4_blocks_loses_nothing(probe: Probe) -> None:
    _Table(probe, frames=True, compression="lz4").finish()


@check("7.15", "step_batches")
def step_batches_answers_all_whatever_it_awaits(probe: Probe) -> None:
    table = _Table(probe)
    table.step(patience=0)
    table.finish(awaits=1)


@check("7.15", "step_batches")
def step_batches_goes_on_beside_a_batch_in_the_same_place(probe: Probe) -> None:
    table = _Table(probe, places=(1 << 40, 1 << 62))
    table.step()
    newcomer = probe.new_batch()
    newcomer.link = probe.connect()
    reply = newcomer.open(num_envs=1, table=table.id, place=1 << 40, **table.fields)
    if reply.code == "full":
        raise Skip("there is no room for another batch")
    reply.ok()
    table.finish()


@check("7.15", "step_batches")
def step_batches_never_runs_a_repeat(probe: Probe) -> None:
    table = _Table(probe)
    table.step()
    table.link = probe.connect()
    again = table.ask(table.sent)
    expect(same(again, table.answers), "the stored replies", [*again.values()])
    table.finish()


@check("7.15", "step_batches")
def step_batches_refuses_a_stale_id(probe: Probe) -> None:
    table = _Table(probe)
    stale = table.request()
    table.step()
    table.step()
    table.link.ask(stale).refused("bad_id", to="the id before the latest")
    table.finish()


@check("7.15", "step_batches")
def step_batches_goes_on_beside_an_unknown_batch(probe: Probe) -> None:
    table = _Table(probe)
    table.step(os.urandom(16))
    table.finish()


@check("7.15", "step_batches")
def step_batches_that_is_malformed_changes_nothing(probe: Probe) -> None:
    table = _Table(probe)
    good = table.request()
    changes = [(key, bad) for key in ("batches", "layout", "actions") for bad in (None, good[key] + b"\0")]
    for name, value in [*changes, ("batches", b""), ("layout", pack({})), ("awaits", "1"), ("patience", -1)]:
        table.link.ask(good | {name: value}).refused("bad_request", to=f"`{name}` {show(value)}")
    table.finish()


@check("7.17", "vector_rewards")
def vector_rewards_come_only_when_asked_for(probe: Probe) -> None:
    batch = probe.start(vector_rewards=True)
    rows = batch.step()
    shape, rewards = batch.opened["reward_shape"], batch.last_reply["rewards"]
    expect(shape is None or is_list(shape, int), "`reward_shape` as a list of sizes", shape)
    batch.close()
    plain = probe.start(vector_rewards=None)
    if rewards[0].size > 1:
        plain.ask("step", actions=plain.actions()).refused("env_error", to="a vector that was not asked for")
    elif rewards.ndim == 1:
        expect_rows(plain.step(), rows, "what it gives with `vector_rewards`")
