"""A step in which no episode ends takes as many Python calls with many batches as with few.

Timing adds calls to some steps: ticks, more waits, and replies in several pieces. So each function is judged
by its fewest calls in any step, and may differ by a few. One that runs for each batch differs by far more.
"""

import json
import sys

import numpy as np
import pytest

import zmqvec
from tests.support.calls import CallCounter
from tests.support.links import altered_worker

NUM_ENVS, FEW, MANY = 10, 2, 10
SLACK = (MANY - FEW) // 2
FIRST_STEPS = 4  # They make tables, and fill caches.
STEPS_AT_ONCE, TRIES = 10, 20

LARGE = {"size": 1 << 15}
CASES = {
    "plain": {},
    "replay": {"on_failure": "replay"},
    "restore": {"on_failure": "restore"},
    "same_step": {"autoreset_mode": "same_step"},
    "step_async": {},
    "numeric_infos": {"env_kwargs": {"infos": "numbers"}},
    "listed_infos": {"env_kwargs": {"infos": "numbers"}, "infos": "list"},
    "large": {"env_kwargs": LARGE | {"noise": True}},
    "large_under_replay": {"env_kwargs": LARGE | {"noise": True}, "on_failure": "replay"},
    "large_and_compressed": {"env_kwargs": LARGE},
}


@pytest.fixture(scope="module")
def counting_worker(tmp_path_factory):
    (log := tmp_path_factory.mktemp("calls") / "calls.jsonl").touch()
    with altered_worker(WORKER_CALLS=str(log)) as worker:
        yield worker.address, log


def count_steps(envs, log, *, asynchronous, steps):
    """Return the client's calls in each step, and the worker's from each step to the next."""
    actions, counter, in_client = np.ones(NUM_ENVS, int), CallCounter(), []
    log.write_text("")
    for _ in range(steps):
        sys.setprofile(counter)
        try:
            if asynchronous:
                envs.step_async(actions)
                envs.step_wait()
            else:
                envs.step(actions)
        finally:
            sys.setprofile(None)
        in_client.append(counter.take())
    return in_client, [*map(json.loads, log.read_text().splitlines()[1:])]


def fewest(steps):
    return {name: min(step.get(name, 0) for step in steps) for name in (steps[0] if steps else ())}


def growth(few, many):
    """Return the functions that many batches call more often than few do, with both counts."""
    before, after = fewest(few), fewest(many)
    # Each runner compresses its own rows, so a client has a block to decompress for each batch.
    after = {name: count for name, count in after.items() if name.split()[1] != "decompress"}
    return {name: (before.get(name, 0), n) for name, n in after.items() if n > before.get(name, 0) + SLACK}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])
def test_calls_do_not_grow_with_the_batches(counting_worker, direct, case):
    address, log = counting_worker

    def rounds(batches):
        """Yield the counts of more and more steps."""
        options = {"env": "Steady", "processes": batches, "direct": direct, **CASES[case]}
        with zmqvec.connect(address, NUM_ENVS, **options) as envs:
            assert [row["path"] for row in envs.stats()] == ["direct" if direct else "tcp"] * batches
            envs.reset(seed=0)
            count_steps(envs, log, asynchronous=False, steps=FIRST_STEPS)
            in_client, in_worker = [], []
            for _ in range(TRIES):
                more = count_steps(envs, log, asynchronous=case == "step_async", steps=STEPS_AT_ONCE)
                yield (in_client := in_client + more[0]), (in_worker := in_worker + more[1])

    few = next(rounds(FEW))
    assert sum(fewest(few[0]).values()) > 20
    assert not few[1] if direct else sum(fewest(few[1]).values()) > 20
    for many in rounds(MANY):
        grown = {"client": growth(few[0], many[0]), "worker": growth(few[1], many[1])}
        if not any(grown.values()):
            break
    assert grown == {"client": {}, "worker": {}}
