"""What the page makes of a series of reports, on a clock of the test's own."""

import json
import socket
import threading
import time

import pytest

from tests.support.watching import StandIns, kinds, states
from tests.support.workers import wait_until
from zmqvec.transport.addresses import Address, parse
from zmqvec.watch import polling
from zmqvec.watch.history import SPANS
from zmqvec.watch.hosts import Hosts
from zmqvec.watch.pool import Pool
from zmqvec.watch.reports import read_report
from zmqvec.watch.view import pool_view

WORKER = Address("127.0.0.1", 1)


class Timeline:
    """A pool of one worker, which reports once a second."""

    def __init__(self):
        self.pool, self.now = Pool(), 0.0
        self.pool.expect({WORKER: ""}, self.now)

    def report(self, *batches, **status):
        self.now += 1
        rows = [{"slot": 0, "client": "ada", "env": "walk", "num_envs": 1} | batch for batch in batches]
        self.pool.hear(WORKER, read_report({"up": True, "worker": "a", "batches": rows} | status), self.now)
        self.pool.sample(self.now)

    def view(self, span=SPANS[0]):
        return pool_view(self.pool, self.now, span, None, None)


def test_returns_are_those_of_the_episodes_between_two_reports():
    timeline = Timeline()
    for age, episodes, total in [
        (50, 100, 1000),  # From before anyone watched.
        (51, 102, 1060),
        (52, 102, 1060),
        (1, 4, -8),  # A warm runner's next batch.
        (2, 5, "<float>"),  # An episode's return was NaN.
    ]:
        timeline.report({"age_seconds": age, "episodes": episodes, "return_sum": total})
    assert timeline.view()["history"]["returns"] == [{"env": "walk", "values": [None, 30, None, -2, None]}]


@pytest.mark.parametrize(
    ("batch", "busy", "state"),
    [
        ({"step_seconds": 0.01}, 4, "up"),
        ({"step_seconds": 0.01}, 6, "hung"),
        ({"step_seconds": 8}, 9, "up"),
        ({"step_seconds": 8}, 25, "hung"),
        ({"state": "opening"}, 60, "up"),
        ({"state": "opening"}, 200, "hung"),
    ],
)
def test_a_batch_hangs_when_it_takes_far_longer_than_usual(batch, busy, state):
    timeline = Timeline()
    timeline.report(batch)
    for _ in range(2):
        timeline.report(batch | {"busy_seconds": busy, "step_seconds": None})
    view = timeline.view()
    assert states(view) == [state]
    assert [(each["kind"], each["count"]) for each in view["events"]] == [("hung", 1)] * (state == "hung")


def test_an_event_shows_once_and_a_restarted_worker_counts_anew():
    timeline, crash = Timeline(), {"number": 1, "kind": "crash", "client": "ada"}
    for identity in "aab":
        timeline.report(worker=identity, events=[crash])
    assert {each["kind"]: each["count"] for each in timeline.view()["events"]} == {"crash": 2, "restarted": 1}


def test_what_is_kept_is_bounded_and_routine_pushes_no_failure_out():
    timeline, sizes = Timeline(), []
    timeline.report(events=[{"number": 1, "kind": "crash"}])
    for number in range(1000, 3000):
        timeline.now += 99
        client = {"client": f"client {number}", "steps_per_second": 5}
        timeline.report(client, events=[client | {"number": number, "kind": "open"}])
        if number % 1000 == 999:
            sizes.append(len(json.dumps(timeline.view(SPANS[-1]))))
    view = timeline.view(SPANS[-1])
    assert sizes[1] < 1.05 * sizes[0] and set(view["history"]["total"]) == {5}
    assert len(view["clients"]) == 5 and "crash" in kinds(view)


def test_a_name_is_looked_up_again_and_a_slow_look_up_holds_nothing_up(monkeypatch):
    found, may_answer, pool = [], threading.Event(), Pool()

    def resolve(_):
        may_answer.wait(30)
        return found[:] or socket.getaddrinfo("sim", 1, flags=socket.AI_NUMERICHOST)  # Fails, asking no one.

    def shows(expected, later=0):
        def poll():
            poller.ask(time.monotonic() + later)
            poller.collect()
            view = pool_view(pool, 0, SPANS[0], None, None)
            return {each["address"]: each["state"] for each in view["workers"]} == expected

        wait_until(poll, str(expected))

    monkeypatch.setattr(polling, "resolve", resolve)
    with StandIns(3, lambda *_: {"status": {}}) as workers:
        plain, first, second = workers.addresses
        poller = polling.Poller(pool, [parse("sim"), parse(plain)], None)
        shows({plain: "up", "sim:5555": "asking"})
        may_answer.set()
        shows({plain: "up", "sim:5555": "down"})
        found.append(parse(first))
        shows({plain: "up", first: "up"}, later=10)
        found[:] = [parse(second)]  # The first still runs, and so it stays.
        shows({plain: "up", first: "up", second: "up"}, later=10)


def test_a_worker_that_has_left_its_name_is_forgotten_a_minute_after_its_end():
    timeline = Timeline()
    timeline.report(up=False, refused=False, error="silent")
    timeline.pool.expect({}, 30)
    assert states(timeline.view()) == ["down"]
    timeline.pool.expect({}, 90)
    assert states(timeline.view()) == []


@pytest.mark.parametrize(
    ("named", "bound", "allowed", "refused"),
    [
        ("127.0.0.1", "127.0.0.1", ["LocalHost:9000", "127.0.0.1", "[::1]:80"], ["192.0.2.1:8555"]),
        ("simhost", "192.0.2.1", ["simhost:8555", "192.0.2.1:8555", "localhost"], ["192.0.2.2"]),
        ("0.0.0.0", "0.0.0.0", ["127.0.0.1:49153", "192.0.2.1", socket.gethostname()], ["simhost.test"]),
    ],
)
def test_only_the_pages_own_names_are_answered(named, bound, allowed, refused):
    strangers = ["", "rebound.test", "localhost.rebound.test", "127.0.0.1.rebound.test", "a@localhost", "[a]"]
    hosts = Hosts(named, bound)
    assert [header for header in allowed + refused + strangers if hosts.allow(header)] == allowed
