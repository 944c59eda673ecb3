"""When batches take automatic snapshots, whatever seconds a worker reports. No sockets."""

import math

import pytest

from zmqvec.recovery.checkpoints import Schedule, due

MOST_BYTES = 1000
ABSURD = [math.nan, math.inf, -math.inf, -1.0, 1e300]
either_place = pytest.mark.parametrize("odd", [0, 1], ids=["first", "last"])


def every(interval, **fields):
    return Schedule(interval=interval, **fields)


def test_batches_that_are_half_way_go_with_one_that_is_due():
    schedules = [every(10), every(10), every(10, taken_at=100)]
    assert due(schedules, [9, 5, 104], 0, MOST_BYTES) == []
    assert due(schedules, [10, 5, 104], 0, MOST_BYTES) == [0, 1]


@either_place
@pytest.mark.parametrize("seconds", ABSURD)
@pytest.mark.parametrize("taken_before", [True, False], ids=["since", "always"])
def test_absurd_seconds_hide_no_snapshot_that_is_due(odd, seconds, taken_before):
    schedules, spent = [every(10), every(10)], [10.0, 10.0]
    schedules[odd].taken_at, spent[odd] = 0.0 if taken_before else seconds, seconds
    assert 1 - odd in due(schedules, spent, 0, MOST_BYTES)
    spent[1 - odd] = 1.0
    assert 1 - odd not in due(schedules, spent, 0, MOST_BYTES)
    assert due(schedules, spent, MOST_BYTES, MOST_BYTES) == [0, 1]


@pytest.mark.parametrize("seconds", ABSURD)
def test_seconds_that_stay_absurd_do_not_ask_for_one_snapshot_after_another(seconds):
    assert due([every(10, taken_at=seconds)], [seconds], 0, MOST_BYTES) == []


@pytest.mark.parametrize("seconds", ABSURD)
def test_a_batch_that_can_never_take_one_is_never_due(seconds):
    (never := Schedule()).refuse("it has no snapshots", for_good=True)
    assert due([never, every(10)], [seconds, 10], 2 * MOST_BYTES, MOST_BYTES) == [1]


@pytest.mark.parametrize("seconds", ABSURD)
def test_a_snapshot_that_took_absurdly_long_does_not_put_off_the_next(seconds):
    (schedule := Schedule()).took(seconds)
    assert due([schedule], [0.0], 0, MOST_BYTES) == []
    assert due([schedule], [1.0], 0, MOST_BYTES) == [0]
