"""A process that is killed while it writes leaves nothing torn. `make fuzz` kills many more."""

import pytest

from tests.fuzz import kills
from tests.fuzz.deaths import ANSWER_LINES, POST_LINES
from zmqvec.protocol.features import HAS_DIRECT

needs_direct = pytest.mark.skipif(not HAS_DIRECT, reason="this system has no direct path")


@pytest.fixture(scope="module")
def worker():
    with kills.start_worker() as worker:
        yield worker


@pytest.mark.parametrize("on_failure", ["replay", "raise"])
@pytest.mark.parametrize("direct", [pytest.param(True, marks=needs_direct), False], ids=["direct", "tcp"])
def test_a_runner_that_dies_in_its_answer_gives_no_torn_result(worker, direct, on_failure):
    seed = 2 * direct + (on_failure == "raise")
    lines = range(on_failure == "raise", ANSWER_LINES, 2)  # So each path has a death at every line.
    plan = kills.plan(seed, 6) + [("outbox", (line + 0.5) / ANSWER_LINES) for line in lines]
    assert kills.kill_runners(worker.address, plan, seed, direct=direct, on_failure=on_failure) == len(plan)


@needs_direct
def test_a_direct_client_that_dies_in_its_request_leaves_the_worker_sound(worker):
    kills.kill_clients(worker, range(POST_LINES // 2, POST_LINES))
    assert worker.process.poll() is None
