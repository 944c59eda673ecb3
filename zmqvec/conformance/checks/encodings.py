"""Features that give values another form on the wire (7.1, 7.7)."""

from __future__ import annotations

from functools import partial
from typing import Any

import lz4.block
import numpy as np

from zmqvec.conformance import spaces
from zmqvec.conformance.probe import Batch, Probe, check, expect_rows
from zmqvec.conformance.values import in_frame, pack
from zmqvec.conformance.verdicts import Skip, Words, expect

_PLAIN = "what it gives in the plain form"


def _framed(batch: Batch, codec: int = 0) -> tuple[Any, list[bytes]]:
    """Return the next actions with their arrays in raw frames, and those frames."""
    frames: list[bytes] = []

    def move(array: np.ndarray) -> Any:
        frames.append(lz4.block.compress(array.tobytes(), store_size=False) if codec else array.tobytes())
        return in_frame(array, len(frames) - 1, codec)

    return spaces.map_arrays(batch.actions(), move), frames


def _expect_framed_steps(probe: Probe, codec: int) -> None:
    reference, batch = probe.reference(), probe.start()
    for expected in reference[1:4]:
        actions, frames = _framed(batch, codec)
        expect_rows(batch.step(frames, actions=actions), expected, _PLAIN)


def _expect_refused(batch: Batch, what: str, actions: Any, frames: list[bytes]) -> None:
    reply = batch.ask("step", frames, actions=actions).refused("bad_request", "bad_message", to=what)
    batch.next_id -= reply.code == "bad_message"


def _numpy_map(array: np.ndarray, **changes: Any) -> dict[bytes, Any]:
    fields = {"nd": True, "type": array.dtype.str, "kind": b"", "shape": [*array.shape]}
    return {key.encode(): value for key, value in (fields | {"data": array.tobytes()} | changes).items()}


@check("7.1", "frames")
def frames_carry_actions(probe: Probe) -> None:
    _expect_framed_steps(probe, codec=0)


@check("7.1", "frames")
def frames_in_replies_hold_the_same_values(probe: Probe) -> None:
    probe.follow(_PLAIN, frames=True)


@check("7.1", "frames")
def frames_that_do_not_fit_are_refused(probe: Probe) -> None:
    batch = probe.start()
    actions, frames = _framed(batch)
    _expect_refused(batch, "a missing frame", actions, frames[:-1])
    _expect_refused(batch, "a frame with a byte too many", actions, [frame + b"\0" for frame in frames])
    _expect_refused(batch, "the codec 9", *_framed(batch, codec=9))
    batch.step(frames, actions=actions)


@check("7.1", "frames")
def frames_reply_limit_gives_too_large(probe: Probe) -> None:
    plain = probe.start()
    plain.step()
    size, opened = len(pack(plain.last_reply.header)), len(pack(plain.opened.header))
    plain.close()
    limit = max(2 * opened, 4096)
    if probe.has("step_many"):
        batch = probe.start(max_message_bytes=limit + size)
        reply = batch.ask("step_many", actions=[batch.actions()] * (4 * limit // size + 8))
        if reply.code == "bad_request":
            batch.step()  # Refused before it ran, which 7.5 allows.
            return
    elif size > 2 * limit:
        batch = probe.open(max_message_bytes=limit)
        reply = batch.ask("reset")
    else:
        raise Skip("no reply of this env is much larger than that to `open`")
    reply.refused("too_large", to="a reply over the batch's `max_message_bytes`")


@check("7.1", "frames", "lz4")
def lz4_carries_actions(probe: Probe) -> None:
    _expect_framed_steps(probe, codec=1)


@check("7.1", "frames", "lz4")
def lz4_in_replies_loses_nothing(probe: Probe) -> None:
    for compression in ("lz4", "auto"):
        probe.follow(_PLAIN, frames=True, compression=compression).close()


@check("7.1", "frames", "lz4")
def lz4_that_does_not_fit_is_refused(probe: Probe) -> None:
    batch = probe.start()
    actions, frames = _framed(batch, codec=1)
    _expect_refused(batch, "a frame that is no LZ4 block", actions, [b"\xff\xff\xff"] * len(frames))
    short = [lz4.block.compress(plain[:-1], store_size=False) for plain in _framed(batch)[1]]
    _expect_refused(batch, "an LZ4 block that holds a byte too few", actions, short)
    batch.step(frames, actions=actions)


@check("7.7", "raw_actions")
def raw_actions_may_be_a_list_of_rows(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    expect_rows(batch.step(actions=spaces.map_arrays(batch.actions(), list)), reference[1], _PLAIN)


@check("7.7", "raw_actions")
def raw_actions_may_have_another_dtype(probe: Probe) -> None:
    batch = probe.start()

    def recast(array: np.ndarray) -> np.ndarray:
        kind = "f" if array.dtype.kind == "f" else "i"
        return array.astype(f"{kind}{4 if array.itemsize == 8 else 8}")

    reply = batch.ask("step", actions=spaces.map_arrays(batch.actions(), recast))
    if reply.code != "env_error":  # The env itself may object.
        batch.rows(reply.ok().header, batch.n)


@check("7.7", "big_seeds")
def big_seeds_repeat(probe: Probe) -> None:
    batch = probe.open()
    seeds = [2**127 + env for env in range(batch.n)]
    first = batch.reset(seeds=seeds)
    expect_rows(batch.reset(seeds=seeds), first, "what that seed gave before")
    batch.refuses("reset", "seeds", [-(2**70)] * batch.n)


@check("7.7", "msgpack_numpy")
def msgpack_numpy_carries_actions(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    expect_rows(batch.step(actions=spaces.map_arrays(batch.actions(), _numpy_map)), reference[1], _PLAIN)


@check("7.7", "msgpack_numpy")
def msgpack_numpy_replies_need_no_extensions(probe: Probe) -> None:
    probe.reference()
    probe.link.numpy_maps = True
    batch = probe.follow(_PLAIN, encoding="msgpack-numpy", frames=probe.has("frames"))
    for reply in (batch.opened, batch.last_reply):
        forms = reply.codes & {1, 2, 3, 4, 6, 7}
        received = Words(f"the extensions {sorted(forms)} and {len(reply.raw_frames)} raw frames")
        expect(not forms and not reply.raw_frames, "msgpack-numpy's maps and plain lists only", received)


@check("7.7", "msgpack_numpy")
def msgpack_numpy_that_is_malformed_is_refused(probe: Probe) -> None:
    batch = probe.start()
    for changes in ({"type": "|O", "kind": b"O", "data": b"\x80\4N."}, {"data": None}, {"data": b""}):
        batch.refuses("step", "actions", spaces.map_arrays(batch.actions(), partial(_numpy_map, **changes)))
