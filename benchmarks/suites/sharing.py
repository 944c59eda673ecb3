"""A worker that many use: fairness, `status` under hung runners, and the cost of encryption."""

import contextlib
import itertools
import os
import signal
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym

import zmqvec
from benchmarks import ours
from benchmarks.hosts import hosted, together
from benchmarks.report import Report
from benchmarks.workloads import CARTPOLE, OWN, draw_actions
from zmqvec.transport import addresses, keys
from zmqvec.transport.exchange import exchange

CLIENTS = 32
ENVS_PER_CLIENT = 4
CONTEST_SECONDS = 4
HUNG_RUNNERS = 8
STATUS_REQUESTS = 20


def _checksums(envs: Any, seed: int) -> Iterator[int]:
    """Yield, after each step of a seeded rollout, a checksum of all that it has returned."""
    actions = draw_actions(envs.single_action_space, envs.num_envs, seed)
    checksum = zlib.crc32(envs.reset(seed=seed)[0].tobytes())
    for row in itertools.cycle(actions):
        for array in envs.step(row)[:4]:
            checksum = zlib.crc32(array.tobytes(), checksum)
        yield checksum


@contextlib.contextmanager
def _client(address: str, seed: int) -> Iterator[Callable[[float, float], tuple[int, bool]]]:
    def compete(start: float, end: float) -> tuple[int, bool]:
        """Return the steps made between two times, and whether the whole rollout equals SyncVectorEnv's."""
        total = counted = 0
        for total, checksum in enumerate(_checksums(envs, seed), 1):  # noqa: B007
            if (now := time.monotonic()) > end:
                break
            counted += now > start
        time.sleep(0.2)  # Checking must not take CPU from a client that is still counting.
        local = gym.vector.SyncVectorEnv([CARTPOLE.make] * ENVS_PER_CLIENT)
        return counted, checksum == next(itertools.islice(_checksums(local, seed), total - 1, None))

    with zmqvec.connect(address, num_envs=ENVS_PER_CLIENT, processes=1, direct=False) as envs:
        yield compete


def _fairness(report: Report) -> None:
    with (
        ours.workers(CARTPOLE.env) as (address,),
        hosted(partial(_client, address, 1000 * number) for number in range(CLIENTS)) as hosts,
    ):
        start = time.monotonic() + 1  # By then all are stepping.
        end = start + CONTEST_SECONDS
        steps, correct = zip(*together(hosts, start, end), strict=True)
    report.add("Clients whose rollout equals SyncVectorEnv's", [sum(correct)], target=(">=", CLIENTS))
    report.add("Steps of the slowest client / the fastest", [min(steps) / max(steps)], target=(">=", 0.5))
    report.add("All clients together", [sum(steps) * ENVS_PER_CLIENT / (end - start)], "steps/s")
    report.notes.append(
        f"Each of {CLIENTS} client processes steps a batch of {ENVS_PER_CLIENT} CartPoles over TCP."
    )


def _status_milliseconds(address: str) -> float:
    start = time.perf_counter()
    (reply,) = exchange({addresses.parse(address): {"op": "status"}}, None, 10).values()
    if not isinstance(reply, dict) or "status" not in reply:
        raise RuntimeError(f"expected the worker's status, got {reply}")
    return 1e3 * (time.perf_counter() - start)


def _status(report: Report, env: str) -> None:
    with (
        ours.workers(OWN + env) as (address,),
        zmqvec.connect(address, num_envs=HUNG_RUNNERS, processes=HUNG_RUNNERS, direct=False) as envs,
    ):
        envs.reset(seed=0)
        pids = [batch["pid"] for batch in envs.stats()]
        envs.send(envs.action_space.sample(), range(HUNG_RUNNERS))
        if len(envs.recv(timeout=0.5)[-1]):
            raise RuntimeError("an env that should hang has answered")
        times = []
        for _ in range(STATUS_REQUESTS):
            times.append(_status_milliseconds(address))
            time.sleep(0.02)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)  # Spares the wait for a hung runner to close.
    name = f"Connecting and `status`, all {HUNG_RUNNERS} runners hung ({env.lower()}), worst"
    report.add(name, times, "ms", ("<=", 100), max)


def run(report: Report) -> None:
    if report.contenders(["tcp"]):
        _fairness(report)
        for env in ("Asleep", "Spinning"):
            _status(report, env)
    with tempfile.TemporaryDirectory() as folder:
        keys.generate(folder)
        for workload in report.workloads():
            tcp = partial(ours.contender, "tcp", workload)
            rates = report.race(workload, {"tcp": tcp, "curve": partial(tcp, keys=folder)})
            report.ratio(f"{workload}: with CURVE / without", rates, "curve", "tcp")
