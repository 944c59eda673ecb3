"""Open and close vector envs many times, and check that descriptors, threads and memory stay flat.

    python -m tests.soak [--cycles 5000]

The cycles go round the direct and TCP paths and each `on_failure`, on one worker with keys. Some lose a
runner, and some use `make_vec`. The first fifth warms up, and the exit status is 1 if the rest adds anything.
"""

import argparse
import gc
import itertools
import logging
import os
import signal
import sys
import tempfile
import time

import numpy as np
import psutil

import zmqvec
from tests.support.faulty_envs import WALK
from tests.support.workers import Worker
from zmqvec.transport import keys

# A worker remembers its last 4,096 batches, which is what the room for memory is for.
SLACK = {"descriptors": 0, "threads": 0, "children": 0, "MiB": 12}
SETTLE_SECONDS = 1.0


def cycle(number, address, folder):
    options = {
        "direct": number % 2 == 0,
        "on_failure": ("raise", "restart", "replay")[number % 3],
        "env_kwargs": {"size": 10_000 if number % 5 == 0 else 2},
        "processes": 2,
    }
    private = number % 101 == 0
    with (
        zmqvec.make_vec(WALK, 2, **options) if private else zmqvec.connect(address, 2, keys=folder, **options)
    ) as envs:
        envs.reset(seed=number)
        if number % 7 == 0 and options["on_failure"] != "raise":
            os.kill(envs.stats()[0]["pid"], signal.SIGKILL)
        for _ in range(3):
            envs.step(np.zeros(2, int))


def measure(processes):
    """Return each figure's least over a moment, since ZeroMQ closes sockets in the background."""
    gc.collect()
    least, until = {}, time.monotonic() + SETTLE_SECONDS
    while time.monotonic() < until:
        for name, process in processes.items():
            figures = (process.num_fds(), process.num_threads(), len(process.children()))
            for kind, value in zip(SLACK, (*figures, process.memory_info().rss >> 20), strict=True):
                least[name, kind] = min(value, least.get((name, kind), value))
        time.sleep(0.05)
    return least


def run(cycles):
    """Return what grew, with its figures after the first fifth and at the end."""
    with tempfile.TemporaryDirectory() as folder:
        keys.generate(folder)
        with Worker(WALK, "--keys", folder, "--allow-kwarg", "size") as worker:
            processes = {"client": psutil.Process(), "worker": psutil.Process(worker.pid)}
            (processes["forkserver"],) = processes["worker"].children()
            samples = []
            for start, stop in itertools.pairwise(cycles * fifth // 5 for fifth in range(6)):
                for number in range(start, stop):
                    cycle(number, worker.address, folder)
                    worker.forget_log()
                samples.append(measure(processes))
                figures = ", ".join(f"{name} {kind} {value}" for (name, kind), value in samples[-1].items())
                print(f"after {stop}: {figures}", flush=True)
    first, last = samples[0], samples[-1]
    return {key: (first[key], last[key]) for key in first if last[key] > first[key] + SLACK[key[1]]}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__.partition("\n")[0])
    parser.add_argument("--cycles", type=int, default=5000)
    logging.getLogger("zmqvec").setLevel(logging.ERROR)
    grown = run(parser.parse_args().cycles)
    print(f"These grew: {grown}" if grown else "Descriptors, threads and memory stayed flat.")
    return 1 if grown else 0


if __name__ == "__main__":
    sys.exit(main())
