"""What is known of the pool, and what changed between reports. It has no sockets and no clock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from zmqvec.transport.addresses import Address
from zmqvec.watch.events import Events
from zmqvec.watch.history import Ended, History, add_ended
from zmqvec.watch.reports import Batch, Report

# A batch counts as hung after this long in one request, and three times as long as its steps usually take.
_HUNG_SECONDS, _HUNG_WHILE_OPENING_SECONDS = 5.0, 120.0
_FORGET_SECONDS = 60.0  # For a worker that is down, and no longer among its name's addresses.
_MOST_CLIENTS, _MOST_PAST_CLIENTS = 100, 4
_COLOURS = 8  # As many as style.css has.


@dataclass
class WatchedBatch:
    report: Batch
    usual_seconds: float = 0.0  # Of a step. A report loses that figure soon after the batch hangs.

    @property
    def hung(self) -> bool:
        least = _HUNG_WHILE_OPENING_SECONDS if self.report.state == "opening" else _HUNG_SECONDS
        return self.report.busy_seconds > max(least, 3 * self.usual_seconds)


@dataclass
class WatchedWorker:
    """Attributes:
    label: Its address, for people.
    name: The host name that led to it, if one did.
    since: When it came into its present state.
    last_answer: Its latest report with figures, which outlasts its being down.
    """

    label: str
    name: str
    since: float
    report: Report = field(default_factory=lambda: Report("asking"))
    last_answer: Report | None = None
    last_batches: list[WatchedBatch] = field(default_factory=list)

    @property
    def batches(self) -> list[WatchedBatch]:
        return self.last_batches if self.report.answers else []


@dataclass
class Client:
    colour: int
    seen: float  # When it last had a batch.


class Pool:
    def __init__(self) -> None:
        self.workers: dict[Address, WatchedWorker] = {}
        self.clients: dict[str, Client] = {}  # With the last few that left, whose curves are still of use.
        self.events, self.history = Events(), History()
        self._ended: Ended = {}

    def batches(self) -> Iterator[tuple[Address, WatchedBatch]]:
        return ((address, batch) for address, worker in self.workers.items() for batch in worker.batches)

    def expect(self, addresses: Mapping[Address, str], now: float) -> None:
        """Know these workers and their names. Others stay until they have been down for a while."""
        for address, name in addresses.items():
            if address not in self.workers:
                self.workers[address] = WatchedWorker(str(address).removeprefix("tcp://"), name, now)
        for address, worker in list(self.workers.items()):
            long_gone = not worker.report.answers and now - worker.since > _FORGET_SECONDS
            if address not in addresses and (address.is_name or long_gone):
                del self.workers[address]

    def hear(self, address: Address, report: Report, now: float) -> None:
        if (worker := self.workers.get(address)) is None:
            return
        if report.state != worker.report.state:
            self._note_state(worker, report, now)
            worker.since = now
        worker.report = report
        if not report.answers:
            return
        if worker.last_answer and worker.last_answer.identity != report.identity:
            self.events.add(now, worker.label, "restarted", "The worker was started anew.")
            worker.last_answer, worker.last_batches = Report("up"), []
        self._note_events(worker, now)
        self._follow_batches(worker, now)
        worker.last_answer = report

    def _note_state(self, worker: WatchedWorker, report: Report, now: float) -> None:
        if report.state in ("down", "refused"):
            self.events.add(now, worker.label, report.state, report.error)
        elif report.state == "draining":
            self.events.add(now, worker.label, "draining", "The worker is shutting down.")
        elif worker.report.state in ("down", "refused"):
            self.events.add(now, worker.label, "back", "The worker answers.")

    def _note_events(self, worker: WatchedWorker, now: float) -> None:
        before = worker.last_answer.events if worker.last_answer else []
        known = max((event.number for event in before), default=0)
        for new in (event for event in worker.report.events if event.number > known):
            self.events.add(now - new.age_seconds, worker.label, new.kind, new.text, new.client, new.env)

    def _follow_batches(self, worker: WatchedWorker, now: float) -> None:
        """Match each batch with its last report, to find the episodes that ended and the hangs that began."""
        by_process = {(each.report.slot, each.report.pid): each for each in worker.last_batches}
        worker.last_batches = []
        for new in worker.report.batches:
            old = by_process.get((new.slot, new.pid))
            if old and (old.report.client != new.client or old.report.age_seconds > new.age_seconds):
                old = None  # A warm runner has gone on to another batch.
            batch = WatchedBatch(new, new.step_seconds or (old.usual_seconds if old else 0.0))
            worker.last_batches.append(batch)
            if batch.hung and not (old and old.hung):
                text = f"Its runner has been in one request for {new.busy_seconds:,.0f} s."
                self.events.add(now, worker.label, "hung", text, new.client, new.env)
            if worker.last_answer:  # A first report holds all the episodes from before anyone watched.
                add_ended(self._ended, _ended_between(old.report if old else None, new))

    def sample(self, now: float) -> None:
        """Add a point to the history. Call it once a second."""
        speeds: dict[str, float] = {}
        for _, batch in self.batches():
            speeds[batch.report.client] = speeds.get(batch.report.client, 0.0) + batch.report.steps_per_second
        self._follow_clients(speeds.keys(), now)
        if any(worker.report.state != "asking" for worker in self.workers.values()):
            self.history.add(now, speeds, self._ended)
            self._ended = {}

    def _follow_clients(self, present: Collection[str], now: float) -> None:
        past = sorted(self.clients.keys() - set(present), key=lambda name: -self.clients[name].seen)
        for name in past[_MOST_PAST_CLIENTS:]:
            del self.clients[name]
        for name in present:
            if name in self.clients:
                self.clients[name].seen = now
            elif len(self.clients) < _MOST_CLIENTS:
                uses = Counter(client.colour for client in self.clients.values())
                self.clients[name] = Client(min(range(_COLOURS), key=uses.__getitem__), now)


def _ended_between(old: Batch | None, new: Batch) -> Ended:
    count, total = (old.episodes, old.return_sum) if old else (0, 0.0)
    if count is None or total is None or new.episodes is None or new.return_sum is None:
        return {}
    ended = int(new.episodes - count)
    return {(new.client, new.env): (ended, new.return_sum - total)} if ended > 0 else {}
