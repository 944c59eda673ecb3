"""Carrying out moves: building new batches beside the old ones, checking them, and switching over.

The old batches go on stepping while the new ones open and play the journal from the older checkpoints, which
shows that these envs can be rebuilt there. Only the switch makes those envs wait, for one snapshot and one
load. Whatever goes wrong before it has ended, the old batches simply stay.
"""

from __future__ import annotations

import copy
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from zmqvec.client.batches import Batch, BatchFailure, State
from zmqvec.client.client import Client
from zmqvec.client.rebuilding import ReplayError
from zmqvec.client.stats import MOVES
from zmqvec.client.tasks import Task
from zmqvec.client.worker_info import WorkerInfo, first_line, name_envs
from zmqvec.errors import ZmqVecError
from zmqvec.pool.directory import Directory
from zmqvec.protocol.limits import LimitError

_COMPANY_SECONDS = 0.5  # A move that is ready waits this long for the others, so that one pause does for all.
_MOST_MISFITS = 3  # Workers on which some envs could not be rebuilt, before no other is tried.

logger = logging.getLogger("zmqvec")


@dataclass(eq=False)
class Transfer:
    """One move under way.

    Attributes:
        exact: It goes by snapshots. Otherwise the new batch recovers as if the old one had been lost.
        recycles: Its purpose is a fresh runner.
    """

    old: list[Batch]
    new: list[Batch]
    reason: str
    exact: bool
    recycles: bool
    begun_at: float
    old_ids: list[bytes | None]
    ready_at: float | None = None
    done: bool = False

    def pieces(self) -> Iterator[tuple[Batch, Batch, range]]:
        """Yield each old and new batch that have envs in common, with those envs."""
        for old, new in itertools.product(self.old, self.new):
            first, stop = max(old.env_ids.start, new.env_ids.start), min(old.env_ids.stop, new.env_ids.stop)
            if first < stop:
                yield old, new, range(first, stop)


class _MisfitError(Exception):
    """Envs cannot be rebuilt from their snapshots in a new batch."""

    def __init__(self, batch: Batch, why: str) -> None:
        super().__init__(why)
        self.batch = batch


class Mover:
    """Carries out the moves of one vector env's batches.

    Attributes:
        ended: How many moves have been done or dropped.
    """

    def __init__(self, client: Client, directory: Directory) -> None:
        self._client, self._lifecycle, self._directory = client, client.lifecycle, directory
        self.transfers: list[Transfer] = []
        self.ended = 0
        # By origin, the `worker_id`s where it did not come out right.
        self._misfits: dict[int, set[str]] = {}
        self._entangled: set[int] = set()  # Origins whose envs did not come out right in other batches.
        self._warned = False

    def is_exact(self, batch: Batch) -> bool:
        """Tell whether a batch can move without a bit changing, as far as is known."""
        misfits = self._misfits.get(batch.origin.number, ())
        return self._lifecycle.checkpointer.covers(batch) and len(misfits) < _MOST_MISFITS

    def why_inexact(self, batch: Batch) -> str | None:
        """Return what keeps a batch from getting a new runner on its own worker without a bit changing."""
        if not self.is_exact(batch) or not self.fits(batch.origin.number, batch.worker):
            return batch.schedule.refusal or "they came out differently from a snapshot; see `zmqvec doctor`"
        difference = self._directory.revisions.differs(batch.worker, batch.simulator)
        return difference and f"their worker now {difference}"

    def is_divisible(self, batch: Batch) -> bool:
        """Tell whether a batch can be split or joined without a bit changing, as far as is known."""
        return self.is_exact(batch) and batch.origin.number not in self._entangled

    def fits(self, origin: int, worker: WorkerInfo) -> bool:
        return worker.worker_id not in self._misfits.get(origin, ())

    def misfits_on(self, worker: WorkerInfo) -> set[int]:
        return {origin for origin in self._misfits if not self.fits(origin, worker)}

    def warn_of_staying(self, batch: Batch, why: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s cannot be moved from a snapshot, and stay on %s: %s. rebalance(force=True) moves envs as "
                "in a recovery",
                *(name_envs(batch.env_ids), batch.address, why),
            )

    def begin(
        self,
        old: list[Batch],
        new: Sequence[tuple[range, WorkerInfo]],
        reason: str,
        *,
        exact: bool,
        recycles: bool = False,
    ) -> Transfer:
        first = old[0]
        standing = [
            Batch(first.origin, envs, worker, first.simulator, copy.deepcopy(first.budget), stands_by=True)
            for envs, worker in new
        ]
        transfer = Transfer(
            old, standing, reason, exact, recycles, time.monotonic(), [batch.id for batch in old]
        )
        self.transfers.append(transfer)
        self._lifecycle.tasks[transfer] = self._guarded(transfer)
        for batch in standing:
            self._lifecycle.open(batch, batch.worker)
        return transfer

    def _guarded(self, transfer: Transfer) -> Task[None]:
        """Carry out a move for as long as it makes sense."""
        work, why = self._carry_out(transfer), None
        try:
            while not (why := self._obstacle(transfer)):
                yield next(work)
        except StopIteration:
            pass
        except _MisfitError as error:
            if len(transfer.old) + len(transfer.new) > 2:
                self._entangled.add(
                    error.batch.origin.number
                )  # Under `share=True` they may need their neighbours.
            else:
                self._misfits.setdefault(error.batch.origin.number, set()).add(error.batch.worker.worker_id)
                if not transfer.recycles:
                    self.warn_of_staying(transfer.old[0], str(error))
            why = str(error)
        finally:
            if transfer in self.transfers:
                self.drop(transfer, why or "it was interrupted")

    def _obstacle(self, transfer: Transfer) -> str | None:
        if failed := next((batch for batch in transfer.new if batch.error or batch.leaving), None):
            return str(failed.error or "its worker is shutting down")
        if transfer.old_ids != [batch.id for batch in transfer.old] or any(b.error for b in transfer.old):
            return "a batch failed meanwhile"
        if transfer.exact and not all(map(self._lifecycle.checkpointer.covers, transfer.old)):
            return "the envs' snapshots no longer allow it"
        return None

    def _carry_out(self, transfer: Transfer) -> Task[None]:
        dispatcher = self._client.dispatcher
        while any(batch.state is not State.STANDBY for batch in transfer.new):
            yield None
        if transfer.exact:
            yield from self._load(transfer, newest=False)
        transfer.ready_at = time.monotonic()
        while not all(each.ready_at for each in self.transfers) and (
            time.monotonic()
            < min(each.ready_at for each in self.transfers if each.ready_at) + _COMPANY_SECONDS
        ):
            yield None
        while any(batch.state is not State.READY or batch.takes_checkpoint for batch in transfer.old):
            yield None
        for batch in transfer.old:
            batch.paused = True
            if transfer.exact:
                self._lifecycle.checkpointer.take(batch)
        dispatcher.reroute()
        while any(map(dispatcher.flights_of, transfer.old)):
            yield None
        if transfer.exact:
            yield True  # To see whether it still has its snapshots.
            yield from self._load(transfer, newest=True)
        self._switch(transfer)

    def _load(self, transfer: Transfer, *, newest: bool) -> Task[None]:
        """Bring the new batches up to date, all at once. Raises _MisfitError."""
        tasks = [self._load_one(batch, newest=newest) for batch in transfer.new]
        while turns := [turn for task in tasks for turn in itertools.islice(task, 1)]:
            yield any(turns)

    def _load_one(self, batch: Batch, *, newest: bool) -> Task[None]:
        rebuilder = self._lifecycle.rebuilder
        try:
            # Each time, as the caller may set more meanwhile, which an env's own snapshot may leave out.
            yield from rebuilder.set_attributes(batch)
            exact = yield from rebuilder.replay(batch, newest=newest)
        except BatchFailure as failed:
            raise _MisfitError(batch, first_line(failed.error)) from failed
        except (ReplayError, LimitError) as error:
            raise _MisfitError(batch, first_line(error)) from error
        if exact != batch.envs:
            raise _MisfitError(batch, f"they came out differently on {batch.address}; see `zmqvec doctor`")

    def _switch(self, transfer: Transfer) -> None:
        """Put the new batches in the old ones' places. Nothing of these envs is in flight."""
        client, lifecycle = self._client, self._lifecycle
        self.transfers.remove(transfer)
        self.ended, transfer.done = self.ended + 1, True
        client.place([*(batch for batch in client.batches if batch not in transfer.old), *transfer.new])
        for old in transfer.old:
            client.dispatcher.release(old)  # Into the queues of the new ones.
            old.retires, old.stands_by = transfer.recycles, True
            lifecycle.close(old, force=False)
        client.stats.count(transfer.new[0], MOVES)
        if transfer.exact:
            logger.info("%s", _in_words(transfer))
        for new in transfer.new:
            new.stands_by = False
            client.stats.forget_slowest(new)
            lifecycle.checkpointer.start_interval(new)
            if transfer.exact:
                new.schedule.interval = max(old.schedule.interval for old in transfer.old)
                lifecycle.make_ready(new)
            else:
                if client.spec.options.takes_snapshots:
                    lifecycle.checkpointer.drop(new)
                new.has_past, new.recovery.moved = True, _in_words(transfer)
                lifecycle.start(new)

    def drop(self, transfer: Transfer, why: str) -> None:
        """Give a move up. Its old batches go on."""
        logger.debug("a move of %s was dropped: %s", name_envs(_envs_of(transfer.old)), why)
        self.transfers.remove(transfer)
        self.ended += 1
        self._lifecycle.tasks.pop(transfer, None)
        for batch in transfer.new:
            self._lifecycle.close(batch, force=False)
        for batch, batch_id in zip(transfer.old, transfer.old_ids, strict=True):
            if batch.paused and batch.id == batch_id:
                batch.paused = False
                self._client.dispatcher.release(batch)

    def recycle_in_place(self, batch: Batch, reason: str) -> None:
        """Replace a runner for which there is no room for two, by a recovery that costs no restart."""
        batch.retires = True
        self._lifecycle.fail(batch, ZmqVecError(reason), planned=True)

    def close(self) -> None:
        for transfer in self.transfers[:]:
            self.drop(transfer, "the env is closed")


def _envs_of(batches: Sequence[Batch]) -> range:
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
