"""The rules for avoiding workers, for budgets, and for dividing envs among those present. No sockets."""

import itertools
import re
from dataclasses import replace

import pytest

from zmqvec import Remote
from zmqvec.client.budget import Budget
from zmqvec.client.options import Options
from zmqvec.client.worker_info import Entry, WorkerInfo
from zmqvec.pool.health import Health
from zmqvec.pool.placement import divide_among
from zmqvec.pool.revisions import SnapshotKeys
from zmqvec.protocol.limits import Limits
from zmqvec.transport.addresses import Address


def worker(name="a", cores=4, room=(100, 8), keys=()):
    features = frozenset(["snapshots"] if keys else [])
    catalog = [Entry("sim", 4, 100)]
    return WorkerInfo(Address(name), name, features, cores, catalog, Limits(), room, room, None, False, keys)


A = worker()


def seconds_avoided(health, now):
    return next(wait for wait in itertools.count() if not health.avoids(A, now + wait))


def test_a_worker_is_avoided_from_its_second_failure_and_each_time_for_longer():
    health, now, waits = Health(), 0, []
    for _ in range(8):
        health.succeeded(A, now)  # It opens each batch, and crashes in the first step.
        health.failed(A, "crash", now + 1, opened_at=now)
        waits.append(seconds_avoided(health, now + 1))
        now += 2 + waits[-1]
    assert waits == [0, 10, 30, 90, 270, 810, 1800, 1800]
    assert not health.avoids(worker("b"), 2)


def test_batches_that_fail_together_are_one_failure():
    health = Health()
    for _ in range(16):
        health.failed(A, "gone", 5, opened_at=0)
    assert health.strikes(A) == 1


def test_ten_minutes_of_work_clear_the_record_and_idle_time_does_not():
    health = Health()
    health.failed(A, "import", 0, at_open=True)
    health.succeeded(A, 5000)
    assert health.keeps_failing(A)
    health.succeeded(A, 5600)
    assert not health.strikes(A)


@pytest.mark.parametrize("worker_lost", [False, True])
def test_a_restart_ends_the_avoidance_unless_dying_was_the_failure(worker_lost):
    health = Health()
    for now in (0, 1):
        health.failed(A, "cause", now, worker_lost=worker_lost)
    assert health.avoids(replace(A, worker_id="new"), 2) == ("cause" if worker_lost else None)


def test_lack_of_room_is_no_fault():
    health = Health()
    for now in range(10):
        health.had_no_room(A, now)
    assert health.is_crowded(A, 10) and not health.avoids(A, 10) and not health.strikes(A)


@pytest.mark.parametrize("seconds", [1, 10_000])
def test_an_env_that_fails_everywhere_does_not_visit_a_whole_large_pool(seconds):
    budget, failures = Budget(5), 0
    while not budget.spend("crash", seconds * failures, str(failures // 2)):
        failures += 1
        if failures % 2 == 0:
            budget.refund(str(failures // 2 - 1))
    assert failures == 2 * 20 + 5


def test_the_budget_counts_ten_minutes():
    budget, spent = Budget(2), []
    for number, now in enumerate([0, 0, 600, 600, 600]):
        spent.append(budget.spend(f"crash {number}", now))
        budget.succeed()
    assert spent == [False, False, False, False, True]
    assert re.findall(r"crash (\d)", budget.history(600)) == ["2", "3", "4"]


def test_failures_in_a_row_spend_the_budget_however_slowly_they_come():
    budget = Budget(2)
    assert [budget.spend("found no worker", now) for now in (0, 1000, 2000)] == [False, False, True]


def test_a_refund_keeps_the_failures_on_other_workers():
    budget = Budget(3)
    assert not any(budget.spend("crash", 0, name) for name in "abb")
    budget.refund("b")
    assert [budget.spend("crash", 0, "c") for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("lists", "warns"),
    [(["k", "k", ""], 0), (["kn", "nk"], 0), (["k", "nk"], 1), (["k", "n", "m", "n"], 1)],
)
def test_one_warning_if_a_worker_cannot_read_what_another_seals(lists, warns):
    keys = SnapshotKeys(warnings := set())
    for number, letters in enumerate(lists):
        keys.see(worker(f"w{number}", keys=tuple(letters)))
    assert len(warnings) == warns


def test_a_remotes_env_ids_do_not_depend_on_who_answers():
    remotes = [
        Remote("a"),
        Remote("b", num_envs=5, seed=1),
        Remote("c"),
        Remote("d"),
        Remote("e", num_envs=3),
    ]
    for up in itertools.product([False, True], repeat=5):
        if not any(up):
            continue
        present = [(each, [worker(each.address)] * here) for each, here in zip(remotes, up, strict=True)]
        shares = [share for group in divide_among(present, 18, None) for share in group]
        owners = [share.remote.num_envs for share in shares for _ in range(share.num_envs)]
        assert owners == [None] * 4 + [5] * 5 + [None] * 6 + [3] * 3
        for _, own in present:
            batches = [size for s in shares if [s.worker] == own for size in s.batch_sizes(Options())]
            assert len(batches) <= 8
