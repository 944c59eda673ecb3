"""Finding new homes for lost batches. The search runs in a thread, so the other batches keep stepping."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Sequence

from zmqvec.client.batch_state import BatchState
from zmqvec.client.discovery import Discovery, Found
from zmqvec.client.spec import Spec
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import printable
from zmqvec.transport.addresses import Address
from zmqvec.transport.poller import Poller

_ROUND_SECONDS = 2.0  # Then names are resolved again.
_HOME_PATIENCE = 0.25  # For a batch's own worker to answer, when another could take it.
_PAUSE_SECONDS = 0.1


class Search:
    def __init__(self, discovery: Discovery, spec: Spec, lanes: Sequence[BatchState], poller: Poller) -> None:
        self._discovery, self._spec, self._lanes, self._poller = discovery, spec, lanes, poller
        self._waker, self._woken = socket.socketpair()
        poller.add(self._woken.fileno(), self._on_result)
        self._thread: threading.Thread | None = None
        self._seekers: list[BatchState] = []
        self._found: Found = {}
        self._problem = ""
        self._closed = threading.Event()

    def search(self, pause: float = 0.0) -> None:
        """Start a round for the lanes that are placing, unless one is under way."""
        if self._thread is None and (seekers := [lane for lane in self._lanes if lane.placing]):
            self._seekers = seekers
            self._thread = threading.Thread(
                target=self._survey, args=(pause,), name="zmqvec-finder", daemon=True
            )
            self._thread.start()

    def _survey(self, pause: float) -> None:
        self._found, self._problem = {}, "no worker's name resolves"
        homes = {lane.offer.address for lane in self._seekers}
        impatient_at = time.monotonic() + pause + _HOME_PATIENCE

        def enough(found: Found) -> bool:
            usable = {
                address
                for address, offer in found.items()
                if isinstance(offer, WorkerInfo)
                and any(not self._obstacle(lane, offer, offer.free) for lane in self._seekers)
            }
            return (
                self._closed.is_set() or homes <= usable or (bool(usable) and time.monotonic() > impatient_at)
            )

        try:
            if not self._closed.wait(pause):
                self._found = self._discovery.survey(homes, _ROUND_SECONDS, enough)
        except Exception as error:  # A pool's `addresses` is someone else's code.
            self._problem = f"listing the workers raised {error!r}"
        with contextlib.suppress(OSError):
            self._waker.send(b".")

    def _on_result(self) -> None:
        self._woken.recv(1)
        self._thread = None
        free = {
            address: offer.free for address, offer in self._found.items() if isinstance(offer, WorkerInfo)
        }
        for lane in self._seekers:
            if lane.placing:
                self._place(lane, free)
        self.search(_PAUSE_SECONDS if any(lane.placing for lane in self._seekers) else 0)

    def _place(self, lane: BatchState, free: dict[Address, tuple[int, int]]) -> None:
        usable, obstacles = [], []
        for address, offer in self._found.items():
            if not isinstance(offer, WorkerInfo):
                obstacles.append(str(offer))
            elif obstacle := self._obstacle(lane, offer, free[address]):
                obstacles.append(f"worker {address} {obstacle}")
            else:
                usable.append(offer)
        if not usable:
            lane.obstacle = printable("; ".join(obstacles)) or self._problem
            return

        def load(offer: WorkerInfo) -> tuple[bool, float]:
            ours = sum(
                len(each.env_ids)
                for each in self._lanes
                if each.batch and each.offer.address == offer.address
            )
            return offer.address != lane.offer.address, ours / offer.cores

        best = min(usable, key=load)
        free[best.address] = (free[best.address][0] - len(lane.env_ids), free[best.address][1] - 1)
        lane.open(best, time.monotonic())

    def _obstacle(self, lane: BatchState, offer: WorkerInfo, free: tuple[int, int]) -> str | None:
        size = len(lane.env_ids)
        if offer.draining:
            return "is shutting down"
        if not any(entry.name == lane.env and entry.max_batch_envs >= size for entry in offer.catalog):
            return f"does not serve {lane.env} in batches of {size}"
        if (
            missing := self._spec.features
            - offer.features
            - {"direct", "lease", "notify", "records", "reserve", "status"}
        ):
            return f"lacks the features {', '.join(sorted(missing))}"
        if free[0] < size or free[1] < 1:
            return "is full"
        return None

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(_ROUND_SECONDS)
        self._poller.remove(self._woken.fileno())
        self._waker.close()
        self._woken.close()
