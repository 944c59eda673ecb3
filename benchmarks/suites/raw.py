"""A third party's client, which knows only the required part of protocol 1, against the release's worker."""

import contextlib
import itertools
import os
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgpack
import numpy as np
import zmq

from benchmarks import ours, released
from benchmarks.loops import Run, stepping
from benchmarks.report import Report
from benchmarks.suites.core import ROUNDS, TURN_SECONDS
from benchmarks.workloads import CAMERA, CARTPOLE, Workload, draw_actions

LEAST_OF_RELEASE = 0.95
REPLY_MILLISECONDS = 120_000


def _array(array: np.ndarray) -> msgpack.ExtType:
    kind, shape = array.dtype.kind.encode(), array.shape
    head = struct.pack(f"<cBB{len(shape)}I", kind, array.itemsize, len(shape), *shape)
    return msgpack.ExtType(1, head + array.tobytes())


@contextlib.contextmanager
def _contender(workload: Workload) -> Iterator[Run]:
    def receive() -> dict[str, Any]:
        reply = msgpack.unpackb(socket.recv())
        if reply.get("error"):
            raise RuntimeError(f"the worker answered {reply['error']}")
        return reply

    def ask(op: str, field: str, values: list[Any]) -> list[dict[str, Any]]:
        """Send each batch its value, and then wait for all the replies."""
        number = next(ids)
        for batch, value in zip(batches, values, strict=True):
            socket.send(msgpack.packb({"v": 1, "op": op, "id": number, "batch": batch, field: value}))
        return [receive() for _ in batches]

    with (
        ours.workers(workload.env) as (address,),
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        socket.linger, socket.rcvtimeo = 0, REPLY_MILLISECONDS
        socket.connect(address)
        socket.send(msgpack.packb({"v": 1, "op": "hello", "id": 0}))
        shares = np.array_split(np.arange(workload.num_envs), min(receive()["cores"], workload.num_envs))
        batches, ids = [os.urandom(16) for _ in shares], itertools.count()
        ask("open", "num_envs", [len(share) for share in shares])
        ask("reset", "seeds", [share.tolist() for share in shares])
        actions = draw_actions(workload.make().action_space, workload.num_envs)
        rows = [[_array(row[share]) for share in shares] for row in actions]
        yield stepping(partial(ask, "step", "actions"), rows, workload.num_envs)
        ask("close", "batch", batches)


def run(report: Report) -> None:
    for workload in report.workloads([CARTPOLE, CAMERA]):
        openers = released.with_twins({"tcp": partial(_contender, workload)})
        rates = report.race(workload, openers, ROUNDS, TURN_SECONDS)
        report.ratio(
            f"{workload}: tcp / release", rates, "tcp", released.name_of("tcp"), (">=", LEAST_OF_RELEASE)
        )
    report.notes.append(
        "The client is plain pyzmq and msgpack. It opens a batch for each of the worker's cores, sends one "
        "message to each in a step, and leaves the replies' arrays as bytes."
    )
