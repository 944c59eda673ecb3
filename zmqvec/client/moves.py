"""Carrying out moves: building new batches beside the old ones, checking them, and switching over.

The old batches go on stepping while the new ones open and play the log since the older checkpoint, which
shows that these envs can be rebuilt there. Only the switch pauses the caller: at the start of one of its
calls, for one snapshot and one load. Whatever goes wrong before that, the old batches simply stay.
"""

from __future__ import annotations

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from zmqvec.client.batch_state import BatchState, State
from zmqvec.client.checkpoints import Checkpoint, Checkpoints
from zmqvec.client.rebuild import in_turns
from zmqvec.client.requests import Call, Request
from zmqvec.client.scheduler import Scheduler
from zmqvec.client.worker_info import WorkerInfo, name_envs
from zmqvec.errors import ZmqVecError
from zmqvec.protocol.messages import list_field

_COMPANY_SECONDS = 0.5  # A move that is ready waits this long for the others, so that one pause does for all.
_FIRST_PATIENCE = 1.0  # For steps in flight to end before a switch. It doubles each time that they do not.
_MOST_MISFITS = 3  # Workers on which some envs could not be rebuilt, before no other is tried.

logger = logging.getLogger("zmqvec")


@dataclass(eq=False)
class Transfer:
    """One move under way.

    Attributes:
        exact: It goes by snapshots. Otherwise the new batch recovers as if the old one had been lost.
        recycles: Its purpose is a fresh runner.
    """

    old: list[BatchState]
    new: list[BatchState]
    reason: str
    exact: bool
    recycles: bool
    begun_at: float
    old_ids: list[bytes | None]
    work: Iterator[None] | None = None
    ready_at: float | None = None
    done: bool = False
    calls: list[Call] = field(default_factory=list)

    def pieces(self) -> Iterator[tuple[BatchState, BatchState, range]]:
        """Yield each old and new batch that have envs in common, with those envs."""
        for old, new in itertools.product(self.old, self.new):
            first, stop = max(old.env_ids.start, new.env_ids.start), min(old.env_ids.stop, new.env_ids.stop)
            if first < stop:
                yield old, new, range(first, stop)


class _MisfitError(Exception):
    """Envs cannot be rebuilt from their snapshots in a new batch."""

    def __init__(self, batch: BatchState, why: object) -> None:
        super().__init__(str(why).partition("\n")[0])
        self.batch = batch


class Mover:
    """Carries out the moves of one vector env's batches.

    Attributes:
        due: `switch` has something to do.
        ended: How many moves have been done or dropped.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._rebuilder = scheduler, scheduler.rebuilder
        self.transfers: list[Transfer] = []
        self.due, self.ended = False, 0
        # By origin, the `worker_id`s where it did not come out right.
        self._misfits: dict[int, set[str]] = {}
        self._entangled: set[int] = set()  # Origins whose envs did not come out right in other batches.
        self._patience, self._not_before = _FIRST_PATIENCE, 0.0
        self._warned = False

    def is_exact(self, batch: BatchState) -> bool:
        """Tell whether a batch can move without a bit changing, as far as is known."""
        kept = self._rebuilder.checkpoints[batch.number].kept
        return bool(kept) and len(self._misfits.get(batch.origin, ())) < _MOST_MISFITS

    def why_inexact(self, batch: BatchState) -> str | None:
        """Return what keeps a batch from getting a new runner on its own worker without a bit changing."""
        if not self.is_exact(batch) or not self.fits(batch.origin, batch.worker):
            refusal = self._rebuilder.checkpoints[batch.number].refusal
            return refusal or "they came out differently from a snapshot; see `zmqvec doctor`"
        difference = self._scheduler.spec.revisions.differs(batch.worker, batch.simulator)
        return difference and f"their worker now {difference}"

    def is_divisible(self, batch: BatchState) -> bool:
        """Tell whether a batch can be split or joined without a bit changing, as far as is known."""
        return self.is_exact(batch) and batch.origin not in self._entangled

    def fits(self, origin: int, worker: WorkerInfo) -> bool:
        return worker.worker_id not in self._misfits.get(origin, ())

    def misfits_on(self, worker: WorkerInfo) -> set[int]:
        return {origin for origin in self._misfits if not self.fits(origin, worker)}

    def warn_of_staying(self, batch: BatchState, why: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s cannot be moved from a snapshot, and stay on %s: %s. rebalance(force=True) moves envs as "
                "in a recovery",
                *(name_envs(batch.env_ids), batch.address, why),
            )

    def begin(
        self,
        old: list[BatchState],
        new: Sequence[tuple[range, WorkerInfo]],
        reason: str,
        *,
        exact: bool,
        recycles: bool = False,
    ) -> Transfer:
        now, scheduler = time.monotonic(), self._scheduler
        # A batch that stands by has a number that no batch of the vector can have.
        taken = {batch.number for each in self.transfers for batch in each.new}
        numbers = (n for n in itertools.count(scheduler.envs.partition.num_envs) if n not in taken)
        standing = [old[0].successor(next(numbers), envs, worker) for envs, worker in new]
        transfer = Transfer(old, standing, reason, exact, recycles, now, [batch.id for batch in old])
        transfer.work = self._prepare(transfer)
        self.transfers.append(transfer)
        for batch in standing:
            batch.open(batch.worker, now)
        return transfer

    def _prepare(self, transfer: Transfer) -> Iterator[None]:
        """Yield until the new batches are ready. Raises _MisfitError."""
        while any(batch.state is not State.STANDBY for batch in transfer.new):
            yield
        if not transfer.exact:
            return
        for new in transfer.new:
            for request in self._rebuilder.attribute_requests(new.span):
                self._submit(transfer, new, request)
        yield from self._load(transfer, checkpoint=0)

    def _submit(self, transfer: Transfer, new: BatchState, request: Request) -> None:
        request.call = Call(request.op, request.op, request.span)
        request.read = lambda reply: all(list_field(reply, "replayed", None, [bool], [request.op != "load"]))
        transfer.calls.append(request.call)
        new.submit(request, time.monotonic())

    def _load(self, transfer: Transfer, checkpoint: int) -> Iterator[None]:
        """Bring the new batches up to date from a checkpoint, yielding meanwhile. Raises _MisfitError."""
        for old, new, envs in transfer.pieces():
            work = self._rebuilder.load_request(old.number, envs, new.env_ids.start, checkpoint)
            try:
                self._submit(transfer, new, (yield from in_turns(work)))
            except ValueError as error:
                raise _MisfitError(new, error) from error
        while not all(batch.is_idle for batch in transfer.new):
            yield
        calls, transfer.calls = transfer.calls, []
        for call in calls:
            new = next(batch for batch in transfer.new if batch.span.envs & call.span.envs)
            if call.errors:
                raise _MisfitError(new, call.errors[0][0])
            if not all(call.results.values()):
                raise _MisfitError(new, f"they came out differently on {new.address}; see `zmqvec doctor`")

    def tick(self, now: float, *, was_away: bool) -> None:
        for transfer in self.transfers[:]:
            for batch in transfer.new:
                batch.tick(now, was_away=was_away)
            if not self._scheduler.switching:
                self._work_on(transfer, now)
        ready = [each.ready_at for each in self.transfers if each.ready_at is not None]
        gathered = len(ready) == len(self.transfers) or (bool(ready) and now > min(ready) + _COMPANY_SECONDS)
        self.due = bool(ready) and gathered and now >= self._not_before

    def _is_sound(self, transfer: Transfer) -> bool:
        """Tell whether a move still makes sense, and drop it if not."""
        failed = next((batch for batch in transfer.new if batch.error or batch.leaving), None)
        checkpoints = [self._rebuilder.checkpoints[batch.number] for batch in transfer.old]
        if failed:
            self.drop(transfer, str(failed.error or "its worker is shutting down"))
        elif transfer.old_ids != [batch.id for batch in transfer.old]:
            self.drop(transfer, "a batch failed meanwhile")
        elif transfer.exact and not all(each.kept for each in checkpoints):
            self.drop(transfer, "the envs' snapshots no longer allow it")
        return transfer in self.transfers

    def _work_on(self, transfer: Transfer, now: float) -> None:
        if self._is_sound(transfer) and transfer.work:
            try:
                next(transfer.work)
            except StopIteration:
                transfer.work, transfer.ready_at = None, transfer.ready_at or now
            except _MisfitError as error:
                if len(transfer.old) + len(transfer.new) > 2:
                    # Under `share=True` they may depend on their neighbours.
                    self._entangled.add(error.batch.origin)
                else:
                    self._misfits.setdefault(error.batch.origin, set()).add(error.batch.worker.worker_id)
                    if not transfer.recycles:
                        self.warn_of_staying(transfer.old[0], str(error))
                self.drop(transfer, str(error))

    def drop(self, transfer: Transfer, why: str) -> None:
        """Give a move up. Its old batches go on."""
        logger.debug("a move of %s was dropped: %s", name_envs(_envs_of(transfer.old)), why)
        self.transfers.remove(transfer)
        self.ended += 1
        for batch in transfer.new:
            batch.close(force=False)

    def switch(self) -> None:
        """Put the new batches that are ready in the old ones' places. No call may be pending."""
        scheduler, now = self._scheduler, time.monotonic()
        ready = [each for each in self.transfers if each.ready_at is not None]
        if not ready or any(batch.state is not State.READY for batch in scheduler.batches):
            return
        scheduler.switching, self.due = True, False
        try:
            if not self._settle(now + self._patience):
                self._patience, self._not_before = 2 * self._patience, time.monotonic() + self._patience
                return
            self._catch_up([each for each in ready if each.exact])
            if self._settle(now) and (ready := [each for each in ready if self._is_ready(each)]):
                self._commit(ready)
        finally:
            scheduler.switching = False
            for transfer in ready:
                transfer.work = None  # After Ctrl-C, the next switch starts over.

    def _is_ready(self, transfer: Transfer) -> bool:
        return transfer in self.transfers and self._is_sound(transfer) and transfer.work is None

    def _settle(self, deadline: float) -> bool:
        """Wait until nothing is in flight, and tell whether that came about. A recovery ends the wait."""
        batches = self._scheduler.batches

        def idle() -> bool:
            return all(batch.is_idle for batch in batches)

        self._scheduler.run(
            lambda: idle() or any(each.state is not State.READY for each in batches), deadline
        )
        return idle()

    def _catch_up(self, transfers: list[Transfer]) -> None:
        """Load the old batches' very latest state into the new ones. Each request has its own deadline."""
        for batch in (batch for each in transfers for batch in each.old):
            batch.take_snapshot(time.monotonic())
        for transfer in transfers:
            transfer.work = self._load(transfer, checkpoint=-1)
        if not self._settle(float("inf")):
            return

        def loaded() -> bool:
            for transfer in transfers:
                if transfer in self.transfers:
                    self._work_on(transfer, 0.0)
            return not any(each.work for each in transfers if each in self.transfers)

        self._scheduler.run(loaded)

    def _commit(self, transfers: list[Transfer]) -> None:
        scheduler, now = self._scheduler, time.monotonic()
        checkpoints = dict(zip(scheduler.batches, self._rebuilder.checkpoints, strict=True))
        for transfer in transfers:
            for new in transfer.new:
                checkpoints[new] = _inherited(transfer, new, checkpoints) if transfer.exact else Checkpoints()
            for old in transfer.old:
                del checkpoints[old]
                old.retires = transfer.recycles
                old.close(force=False)
        batches = sorted(checkpoints, key=lambda batch: batch.env_ids.start)
        scheduler.replace_batches(batches, [checkpoints[batch] for batch in batches])
        self._patience = _FIRST_PATIENCE
        for transfer in transfers:
            self.transfers.remove(transfer)
            self.ended, transfer.done = self.ended + 1, True
            scheduler.envs.tally.moves[transfer.new[0].number] += 1
            if transfer.exact:
                logger.info("%s", _in_words(transfer))
            for new in transfer.new:
                new.take_over(now, rebuild_after=None if transfer.exact else _in_words(transfer))

    def recycle_in_place(self, batch: BatchState, reason: str) -> None:
        """Replace a runner for which there is no room for two, by a recovery that costs no restart."""
        batch.retires = True
        batch.fail(ZmqVecError(reason), time.monotonic(), planned=True)

    def close(self) -> None:
        for transfer in self.transfers[:]:
            self.drop(transfer, "the env is closed")


def _inherited(transfer: Transfer, new: BatchState, known: dict[BatchState, Checkpoints]) -> Checkpoints:
    """Return a new batch's checkpoints: the snapshots that it was loaded from."""
    rows, sources = [], []
    for old, batch, envs in transfer.pieces():
        if batch is new:
            sources.append(own := known[old])
            rows += own.kept[-1].rows[envs.start - old.env_ids.start : envs.stop - old.env_ids.start]
    checkpoint = Checkpoint(max(each.kept[-1].position for each in sources), rows)
    return Checkpoints([checkpoint], interval=max(each.interval for each in sources))


def _envs_of(batches: Sequence[BatchState]) -> range:
    return range(batches[0].env_ids.start, batches[-1].env_ids.stop)


def _in_words(transfer: Transfer) -> str:
    envs = name_envs(_envs_of(transfer.old))
    if transfer.recycles:
        return f"{envs} got a new runner on {transfer.new[0].address}: {transfer.reason}"
    shares = Counter[str]()
    for batch in transfer.new:
        shares[batch.address] += len(batch.env_ids)
    sources = ", ".join(dict.fromkeys(batch.address for batch in transfer.old))
    targets = ", ".join(f"{address} ({count})" for address, count in shares.items())
    return f"{envs} moved from {sources} to {targets}: {transfer.reason}"


def describe(transfer: Transfer) -> list[dict[str, Any]]:
    """Return a move as `rebalance` does."""
    return [
        {"env_ids": [*envs], "from": old.address, "to": new.address} for old, new, envs in transfer.pieces()
    ]
