"""The connection to one worker: one DEALER for all of a worker's batches, which heals itself by resending."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import zmq

from zmqvec.errors import WorkerLostError, ZmqVecError
from zmqvec.protocol.limits import Limits
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import key_refused
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.poller import Poller
from zmqvec.transport.shortage import SYSTEM_ERRORS
from zmqvec.transport.sockets import CONNECTED, DISCONNECTED, KEY_REFUSED, Dealer, send_frames

_LEAST_PATIENCE = 1.0
_MOST_PATIENCE = 20.0
_MAX_DEALERS = 3
_AWAY_SECONDS = 0.5  # Between two ticks. The whole process may have been stopped, and ZeroMQ with it.
_READ_AT_ONCE = 1024  # A peer that never stops sending must not keep us from our deadlines.

Frames = list[Any] | Callable[[], list[Any]]  # A message, or what makes it anew each time that it is sent.


class ZmqConnection:
    """A client's connection to one worker over ZeroMQ, which outlasts a short break.

    Args:
        resends: The worker stores its replies, so a request may be sent again.
        grace: How long a broken connection has to come back.
        on_message: Gets the frames of each message.
        on_lost: Gets the error when requests in flight will never be answered.
    """

    def __init__(
        self,
        address: Address,
        keys: ClientKeys | None,
        limits: Limits,
        poller: Poller,
        *,
        resends: bool,
        grace: float,
        on_message: Callable[[list[Any]], None],
        on_lost: Callable[[ZmqVecError], None],
    ) -> None:
        self.address = address
        self.down_since: float | None = None
        self.dialing_since: float | None = None  # Since when new sockets have failed to get through.
        self.unchecked = False  # `drain` must run before the next wait; see `sockets.readable`.
        self._keys, self._limits, self._poller = keys, limits, poller
        self._resends, self._grace = resends, grace
        self._on_message, self._on_lost = on_message, on_lost
        self._unanswered: dict[Hashable, tuple[Frames, float, float]] = {}  # Frames, sent at, timeout.
        self._slowest = 0.0
        self.heard_at = 0.0  # When the worker last said that a request is under way, which breaks a silence.
        self._tries = 0
        self._suspects: set[Hashable] = set()  # Requests whose reply may yet come on an older socket.
        self._dealers: list[Dealer] = []  # Empty until there are descriptors for the first.
        self._ticked, self._excused = time.monotonic(), False
        self._dial()

    def _dial(self) -> None:
        """Make a new socket the one to send on, unless this process is short of something just now."""
        try:
            dealer = Dealer(self.address, self._keys, self._limits.max_message_bytes)
        except SYSTEM_ERRORS:
            if not self._dealers:
                self.dialing_since = self.dialing_since or time.monotonic()
            return
        self._poller.add(dealer.socket.getsockopt(zmq.FD), self.drain)  # type: ignore[arg-type]
        self._poller.add(dealer.monitor.getsockopt(zmq.FD), partial(self._read_events, dealer))  # type: ignore[arg-type]
        self._dealers.append(dealer)
        self.dialing_since = self.dialing_since or time.monotonic()
        if len(self._dealers) > _MAX_DEALERS:
            self._hang_up(self._dealers[1])  # The first may be well into a large reply.
        self._read_events(dealer)

    def _hang_up(self, dealer: Dealer) -> None:
        self._dealers.remove(dealer)
        for socket in (dealer.socket, dealer.monitor):
            self._poller.remove(socket.getsockopt(zmq.FD))  # type: ignore[arg-type]
        dealer.close()

    def send(self, key: Hashable, frames: Frames, now: float, timeout: float) -> None:
        """Send a request, and again as needed until `settle(key)`."""
        self._unanswered[key] = (frames, now, timeout)
        self.unchecked = True
        if self._dealers:
            send_frames(self._dealers[-1].socket, frames() if callable(frames) else frames)

    def settle(self, key: Hashable, now: float | None = None) -> None:
        """Forget a request. `now` says that it was answered."""
        entry = self._unanswered.pop(key, None)
        if entry and now is not None:
            self._slowest = max(now - entry[1], 0.9 * self._slowest)
        if self._suspects:
            self._suspects.discard(key)

    def expect_back(self, now: float) -> None:
        """Give a broken connection its grace period anew."""
        if self.down_since is not None:
            self.down_since = now
        if self.dialing_since is not None:
            self.dialing_since = now

    def unreachable(self, now: float, seconds: float) -> bool:
        """Tell whether no new connection has got through for that long."""
        return self.dialing_since is not None and now - self.dialing_since > seconds

    def drain(self) -> bool:
        """Handle the messages that have come, and tell whether there were any."""
        self.unchecked, found = False, False
        for dealer in self._dealers[:]:
            for _ in range(_READ_AT_ONCE):
                if dealer.socket.closed or (frames := dealer.receive(self._limits.max_frames)) is None:
                    break
                found = True
                self._on_message(frames)
            else:
                self.unchecked = True
        return found

    def _read_events(self, dealer: Dealer) -> None:
        events = [] if dealer.socket.closed else dealer.events()
        for event in events:
            if not self._dealers or dealer is not self._dealers[-1]:
                return
            if event == CONNECTED:
                self.dialing_since = None
            if event == KEY_REFUSED:
                self._on_lost(key_refused(self.address))
            elif event == DISCONNECTED:
                self.down_since = self.down_since or time.monotonic()
            elif event == CONNECTED and self.down_since is not None:
                self.down_since, self._excused = None, False
                self.drain()
                if self._resends:
                    self._resend(time.monotonic())
                elif self._unanswered:
                    self._lose("lost its connection, and the worker cannot take a request twice")

    def _resend(self, now: float) -> None:
        for key, (frames, _, timeout) in list(self._unanswered.items()):
            self.send(key, frames, now, timeout)

    def _lose(self, what: str) -> None:
        self._on_lost(WorkerLostError(what, worker=str(self.address)))

    def tick(self, now: float) -> None:
        """Act on silence. Call it often while waiting, after reading what has arrived."""
        was_away, self._ticked = now - self._ticked > _AWAY_SECONDS, now
        if not self._dealers:
            self._dial()
            if self._dealers:
                self._resend(now)
            return
        if self.down_since is not None:
            if was_away and not self._excused:
                self.down_since, self._excused = max(self.down_since, now - self._grace + _AWAY_SECONDS), True
            if now - self.down_since > self._grace:
                self._lose(f"the connection broke, and the worker was not back within {self._grace:g} s")
            return
        if not self._suspects:
            self._tries = 0
            while len(self._dealers) > 1:
                self._hang_up(self._dealers[0])
        if not self._resends:
            return
        # Silence can also be a slow env or a slow link, so patience follows what replies have taken.
        patience = min(max(_LEAST_PATIENCE, 3 * self._slowest) * 2 ** min(self._tries, 8), _MOST_PATIENCE)
        waits = [(now - max(sent, self.heard_at), timeout) for _, sent, timeout in self._unanswered.values()]
        if any(silence > min(patience, timeout / 3) for silence, timeout in waits):
            self._tries += 1
            self._suspects = set(self._unanswered)
            self._dial()
            self._resend(now)

    def close(self) -> None:
        self._unanswered.clear()
        while self._dealers:
            self._hang_up(self._dealers[0])
