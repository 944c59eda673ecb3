"""Putting one request to each of several workers and waiting for the replies. Not for stepping."""

from __future__ import annotations

import contextlib
import errno
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import zmq

from zmqvec.errors import ProtocolError, RefusedError, WorkerLostError, ZmqVecError, printable
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.protocol.messages import VERSION, pack
from zmqvec.transport.addresses import Address
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.shortage import SYSTEM_ERRORS, explain, own_trouble
from zmqvec.transport.sockets import HANDSHAKE_FAILED, KEY_REFUSED, Dealer, send_frames

Answer = dict[str, Any] | ZmqVecError

_LIMITS = Limits(max_message_bytes=16 * MIB, max_frames=0)
_FIRST_PATIENCE = 1.0
_POLL_MS = 20
_AWAY_SECONDS = 2.0  # A turn of the loop that takes longer means that this process was not running.
# So many are asked at once, to spare descriptors. One that is slow to answer makes way for the next.
_AT_ONCE, _SLOW_SECONDS = 64, 0.5


class _Question:
    """A request on a connection of its own. Raises one of SYSTEM_ERRORS if that cannot be made."""

    def __init__(self, address: Address, fields: dict[str, Any], keys: ClientKeys | None) -> None:
        self._address, self._keys = address, keys
        self._frames = pack({"v": VERSION, "id": 0, **fields})
        self._patience = _FIRST_PATIENCE
        self.asked_at = time.monotonic()
        self.dealer = self._ask()

    def _ask(self) -> Dealer:
        dealer = Dealer(self._address, self._keys, _LIMITS.max_message_bytes)
        send_frames(dealer.socket, self._frames)
        self._retry_at = time.monotonic() + self._patience
        self._patience *= 2
        return dealer

    def answer(self) -> Answer | None:
        if (frames := self.dealer.receive(0)) is not None:
            try:
                return Decoder(_LIMITS).decode(frames)
            except ProtocolError as error:
                return ProtocolError(
                    f"{self._address} is no zmqvec worker: {error}", worker=str(self._address)
                )
        for event in self.dealer.events():
            if event == KEY_REFUSED:
                return key_refused(self._address)
            if event & HANDSHAKE_FAILED and (reason := _key_mismatch(self._address, self._keys)):
                return RefusedError(f"worker {self._address} {reason}", worker=str(self._address))
        if time.monotonic() > self._retry_at:
            if self._address.path and _may_not_open(self._address.path):
                return RefusedError(
                    f"worker {self._address} is closed to this user, who may not write to its socket. To "
                    "admit others, start it with --keys DIR or --insecure, and with a umask that lets them",
                    worker=str(self._address),
                )
            with contextlib.suppress(*SYSTEM_ERRORS):  # The old connection then gets more time.
                old, self.dealer = self.dealer, self._ask()
                old.close()
        return None


def exchange(
    requests: Mapping[Address, dict[str, Any]],
    keys: ClientKeys | None,
    timeout: float,
    enough: Callable[[dict[Address, Answer]], bool] = lambda answers: False,
    more: Callable[[], Mapping[Address, dict[str, Any]]] | None = None,
) -> dict[Address, Answer]:
    """Return each worker's reply, or the error that stands for it. The requests must be safe to repeat.

    `enough` is asked often, with the answers so far, and can end the wait early. A shortage of descriptors or
    memory is waited out, and named in the errors if it lasts.

    `more` is asked as often for further requests, to new workers or to those that have answered. With it,
    only `enough` or the timeout ends the wait.
    """
    requests, started = dict(requests), time.monotonic()
    deadline = started + timeout
    answers: dict[Address, Answer] = {}
    questions: dict[Address, _Question] = {}
    unasked, shortage, excused = deque(requests), None, False
    try:
        while (more or unasked or questions) and (now := time.monotonic()) < deadline and not enough(answers):
            if more and (added := more()):
                unasked.extend(address for address in added if address not in requests or address in answers)
                requests.update(added)
                for address in added:
                    answers.pop(address, None)
            # All get their turn in time.
            slow = min(_SLOW_SECONDS, timeout / 2 * _AT_ONCE / max(len(requests), 1))
            recent = sum(now - question.asked_at < slow for question in questions.values())
            try:
                for _ in range(min(_AT_ONCE - recent, len(unasked))):
                    questions[unasked[0]] = _Question(unasked[0], requests[unasked[0]], keys)
                    unasked.popleft()
                shortage = None
            except SYSTEM_ERRORS as error:
                shortage = f"in this process, {explain(error)}"
            if watched := [s for q in questions.values() for s in (q.dealer.socket, q.dealer.monitor)]:
                zmq.zmq_poll([(each, zmq.POLLIN) for each in watched], _POLL_MS)
            else:
                time.sleep(_POLL_MS / 1000)
            for address, question in list(questions.items()):
                if (answer := question.answer()) is not None:
                    answers[address] = answer
                    questions.pop(address).dealer.close()
            if not excused and (away := time.monotonic() - now) > _AWAY_SECONDS:
                deadline, excused = deadline + away, True
        if questions and not shortage and time.monotonic() >= deadline:
            shortage = own_trouble()
    finally:
        for question in questions.values():
            question.dealer.close()
    within = f" within {min(timeout, round(time.monotonic() - started, 1)):.3g} s"
    advice = ". Is `zmqvec serve` running there, and bound to an address that this machine can reach?"
    for address in (*questions, *unasked):
        what = f"was not reached{within}: {shortage}" if shortage else f"did not answer{within}{advice}"
        answers[address] = WorkerLostError(f"worker {address} {what}", worker=str(address))
    return {address: answers[address] for address in requests}


def key_refused(address: Address) -> RefusedError:
    return RefusedError(
        f"worker {address} refused this client's key: it was never allowed, or it was revoked. Its operator "
        "can put your client.key in the authorized/ folder of the worker's keys",
        worker=str(address),
    )


def _may_not_open(path: str) -> bool:
    """Tell whether a Unix socket's permissions keep us out, in which case ZeroMQ silently tries again."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == errno.EACCES
    return False


def _key_mismatch(address: Address, keys: ClientKeys | None) -> str | None:
    """Explain a failed handshake, or return None if it may pass, as when a proxy is up before its worker."""
    mechanism = _mechanism(address)
    if mechanism == "CURVE" and keys is None:
        return "needs a key, and this client has none. Pass keys=DIR or --keys DIR, or set ZMQVEC_KEYS"
    if mechanism == "NULL" and keys is not None:
        return "has no keys, but this client does. Start the worker with --keys, or connect without keys"
    if mechanism == "CURVE" and keys is not None and _fails_again(address, keys):
        return "has another key than this client's server.key. Copy that file from the worker's key folder"
    if mechanism not in (None, "NULL", "CURVE"):
        return f"uses the security mechanism {printable(mechanism, 20)}, which zmqvec does not"
    return None


def _mechanism(address: Address) -> str | None:
    """Return the security mechanism in the peer's ZMTP greeting, which ZeroMQ's monitor does not tell."""
    family = socket.AF_INET6 if address.ipv6 else socket.AF_INET
    try:
        with socket.socket(socket.AF_UNIX if address.path else family) as probe:
            probe.settimeout(0.5)
            probe.connect(address.path or (address.host, address.port))
            probe.sendall(b"\xff" + bytes(7) + b"\x01\x7f\x03")
            with probe.makefile("rb") as stream:
                greeting = stream.read(32)
    except OSError:
        return None
    if len(greeting) < 32 or greeting[0] != 0xFF:
        return None
    return greeting[12:].rstrip(b"\0").decode("latin-1")


def _fails_again(address: Address, keys: ClientKeys) -> bool:
    try:
        dealer = Dealer(address, keys, _LIMITS.max_message_bytes)
    except SYSTEM_ERRORS:
        return False
    try:
        dealer.monitor.poll(1000)
        return any(event & HANDSHAKE_FAILED for event in dealer.events())
    finally:
        dealer.close()
