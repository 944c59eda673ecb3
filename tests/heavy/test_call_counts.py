"""A call in which no episode ends takes as many Python calls with many batches as with few.

Timing adds calls to some steps: ticks, more waits, and replies in several pieces. So each function is judged
by its fewest calls in any step, and may differ by a few. One that runs for each batch differs by far more.
"""

import json
import re
import sys

import numpy as np
import pytest

import zmqvec
from tests.support.calls import CallCounter
from tests.support.links import altered_worker

NUM_ENVS, FEW, MANY = 10, 2, 10
SLACK = (MANY - FEW) // 2
CODECS = ("decode.py", "messages.py", "records.py", "request.py", "result.py")
FIRST_STEPS = 4  # They fill caches.
STEPS_AT_ONCE, TRIES = 10, 20

LARGE = {"size": 1 << 15}
CASES = {
    "plain": {},
    "replay": {"on_failure": "replay"},
    "restore": {"on_failure": "restore"},
    "same_step": {"autoreset_mode": "same_step"},
    "numeric_infos": {"env_kwargs": {"infos": "numbers"}},
    "listed_infos": {"env_kwargs": {"infos": "numbers"}, "infos": "list"},
    "large": {"env_kwargs": LARGE | {"noise": True}},
    "large_under_replay": {"env_kwargs": LARGE | {"noise": True}, "on_failure": "replay"},
    "large_and_compressed": {"env_kwargs": LARGE},
    "text": {"env": "Parrot"},
}

ONES = np.ones(NUM_ENVS, int)
SUBSET = [7, 0, 9, 2, 5, 1, 8, 3, 6]  # It leaves out only one of the many batches.
# What a case calls, unless that is a plain `step`.
CALLS = {
    "step_async": lambda envs: (envs.step_async(ONES), envs.step_wait()),
    "text": lambda envs: envs.step([str(env) for env in range(NUM_ENVS)]),
    "subset": lambda envs: envs.step(ONES[1:], env_ids=SUBSET),
    "reset": lambda envs: envs.reset(seed=0),
    "step_many": lambda envs: envs.step_many(np.stack([ONES] * 4)),
}


@pytest.fixture(scope="module")
def counting_worker(tmp_path_factory):
    (log := tmp_path_factory.mktemp("calls") / "calls.jsonl").touch()
    with altered_worker(WORKER_CALLS=str(log)) as worker:
        yield worker.address, log


def count_steps(envs, log, call, steps):
    """Return the client's calls in each step, and the worker's from each step to the next."""
    counter, in_client = CallCounter(), []
    log.write_text("")
    for _ in range(steps):
        sys.setprofile(counter)
        try:
            call(envs)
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
    # Once a message is long enough, measuring it calls built-ins for each level of it, whatever its parts.
    after = {name: n for name, n in after.items() if not re.search(r" (measure|surely_within) \w", name)}
    return {name: (before.get(name, 0), n) for name, n in after.items() if n > before.get(name, 0) + SLACK}


@pytest.mark.parametrize("case", CASES | CALLS)
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])
def test_calls_do_not_grow_with_the_batches(counting_worker, direct, case):
    address, log = counting_worker
    call = CALLS.get(case, lambda envs: envs.step(ONES))

    def rounds(batches):
        """Yield the counts of more and more steps."""
        options = {"env": "Steady", "processes": batches, "direct": direct, **CASES.get(case, {})}
        with zmqvec.connect(address, NUM_ENVS, **options) as envs:
            assert [row["path"] for row in envs.stats()] == ["direct" if direct else "tcp"] * batches
            envs.reset(seed=0)
            count_steps(envs, log, call, FIRST_STEPS)
            in_client, in_worker = [], []
            for _ in range(TRIES):
                more = count_steps(envs, log, call, STEPS_AT_ONCE)
                yield (in_client := in_client + more[0]), (in_worker := in_worker + more[1])

    few = next(rounds(FEW))
    assert sum(fewest(few[0]).values()) > 20
    assert not few[1] if direct else sum(fewest(few[1]).values()) > 20
    for many in rounds(MANY):
        grown = {"client": growth(few[0], many[0]), "worker": growth(few[1], many[1])}
        if not any(grown.values()):
            break
    assert grown == {"client": {}, "worker": {}}


def test_a_worker_decodes_a_request_s_envelope_and_nothing_else(counting_worker):
    address, log = counting_worker
    with zmqvec.connect(address, NUM_ENVS, env="Steady", processes=FEW, direct=False) as envs:
        envs.reset()
        # Each call has another header, so that no cache can hide the reading of one.
        lengths = iter(range(2, 2 + STEPS_AT_ONCE))
        _, calls = count_steps(envs, log, lambda envs: envs.step_many([ONES] * next(lengths)), STEPS_AT_ONCE)
    decoding = {name.split()[1]: n for name, n in fewest(calls).items() if name.startswith(CODECS)}
    assert decoding["peek"] == 1
    assert decoding.keys() <= {"peek", "envelope", "is_id", "check_frames"}
