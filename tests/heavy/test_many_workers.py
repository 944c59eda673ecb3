"""One client, and 1,000 workers' addresses. Behind them all is one minimal worker, which needs no runners."""

import resource
import subprocess
import sys

import numpy as np
import pytest

import zmqvec
from tests.support.shortages import descriptors_taken, limited
from tests.support.workers import ROOT

COUNT = 1000
PROGRAM = f"""
import minimal_worker as minimal
minimal.MAX_BATCHES = {2 * COUNT}
worker = minimal.Worker(minimal.Factory("CartPole-v1"), max_envs={2 * COUNT}, lease=4, share=True)
socket = minimal.bind("tcp://127.0.0.1:*")
for number in range({COUNT}):
    socket.bind(f"tcp://127.0.{{1 + number // 250}}.{{1 + number % 250}}:*")
    print(socket.last_endpoint.decode(), flush=True)
while True:
    minimal.serve_one(socket, worker)
"""


@pytest.fixture(scope="module")
def addresses():
    with (
        limited(0, resource.RLIMIT_NOFILE, 8 * COUNT),
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM], cwd=ROOT / "server", stdout=subprocess.PIPE, text=True
        ) as worker,
    ):
        try:
            yield [worker.stdout.readline().strip() for _ in range(COUNT)]
        finally:
            worker.kill()


def test_with_too_few_descriptors_the_error_names_the_limit(addresses):
    with descriptors_taken(leave=400), pytest.raises(zmqvec.ZmqVecError, match=r"limit of \d+.*ulimit -n"):
        zmqvec.connect(addresses[:200])


def test_a_client_drives_1000_workers_with_the_descriptors_that_the_docs_state(addresses, caplog):
    with limited(0, resource.RLIMIT_NOFILE, 8192), zmqvec.connect(addresses, connect_timeout=60) as envs:
        assert len({row["worker"] for row in envs.stats()}) == COUNT
        envs.reset(seed=0)
        for _ in range(8):
            assert envs.step(np.arange(COUNT) % 2)[1].sum() == COUNT
    assert not caplog.records
