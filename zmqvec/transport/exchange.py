"""Putting one request to each of several workers and waiting for the replies. Not for stepping.

The waiting is written as jobs, so that one thread can do several at once. A job is a generator that never
blocks. It yields what it waits for, may be resumed earlier, and frees its sockets when it is closed.
"""

from __future__ import annotations

import contextlib
import errno
import math
import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import zmq

from zmqvec.errors import ProtocolError, RefusedError, WorkerLostError, ZmqVecError, printable
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.protocol.messages import VERSION, pack
from zmqvec.transport.addresses import Address
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.shortage import SYSTEM_ERRORS, explain, own_trouble
from zmqvec.transport.sockets import HANDSHAKE_FAILED, KEY_REFUSED, Dealer, send_frames

T = TypeVar("T")

Answer = dict[str, Any] | ZmqVecError
# It wants its next turn when one of these sockets can be read, or else at this monotonic time.
Job = Generator[tuple[list[zmq.Socket], float], None, T]

_LIMITS = Limits(max_message_bytes=16 * MIB, max_frames=0)
_FIRST_PATIENCE = 1.0
_POLL_SECONDS = 0.02
_AWAY_SECONDS = 2.0  # A turn of the loop that takes longer means that this process was not running.
# So many are asked at once, to spare descriptors. One that is slow to answer makes way for the next.
_AT_ONCE, _SLOW_SECONDS = 64, 0.5


@dataclass
class _Question:
    job: Job[Answer]
    sockets: list[zmq.Socket]
    asked_at: float


def wait(sockets: list[zmq.Socket], until: float) -> None:
    """Block until a job that has yielded these wants its next turn."""
    seconds = max(until - time.monotonic(), 0)
    if sockets:
        zmq.zmq_poll([(each, zmq.POLLIN) for each in sockets], math.ceil(seconds * 1000))
    else:
        time.sleep(seconds)


def finish(job: Job[T]) -> T:
    """Do a job in this thread, and return its result."""
    with contextlib.closing(job):
        try:
            while True:
                wait(*next(job))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


def exchange(
    requests: Mapping[Address, dict[str, Any]],
    keys: ClientKeys | None,
    timeout: float,
    *hooks: Callable[..., Any],
) -> dict[Address, Answer]:
    """Do `ask_all` in this thread. The `hooks` are its `enough` and `more`."""
    return finish(ask_all(requests, keys, timeout, *hooks))


def ask_all(
    requests: Mapping[Address, dict[str, Any]],
    keys: ClientKeys | None,
    timeout: float,
    enough: Callable[[dict[Address, Answer]], bool] = lambda answers: False,
    more: Callable[[], Mapping[Address, dict[str, Any]]] | None = None,
) -> Job[dict[Address, Answer]]:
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
                    job = _ask(unasked[0], requests[unasked[0]], keys)
                    questions[unasked[0]] = _Question(job, next(job)[0], time.monotonic())
                    unasked.popleft()
                shortage = None
            except SYSTEM_ERRORS as error:
                shortage = f"in this process, {explain(error)}"
            watched = [each for question in questions.values() for each in question.sockets]
            yield watched, time.monotonic() + _POLL_SECONDS
            for address, question in [*questions.items()]:
                try:
                    question.sockets = next(question.job)[0]
                except StopIteration as end:
                    answers[address] = end.value
                    del questions[address]
            if not excused and (away := time.monotonic() - now) > _AWAY_SECONDS:
                deadline, excused = deadline + away, True
        if questions and not shortage and time.monotonic() >= deadline:
            shortage = own_trouble()
    finally:
        for question in questions.values():
            question.job.close()
    within = f" within {min(timeout, round(time.monotonic() - started, 1)):.3g} s"
    advice = ". Is `zmqvec serve` running there, and bound to an address that this machine can reach?"
    for address in (*questions, *unasked):
        what = f"was not reached{within}: {shortage}" if shortage else f"did not answer{within}{advice}"
        answers[address] = WorkerLostError(f"worker {address} {what}", worker=str(address))
    return {address: answers[address] for address in requests}


def _ask(address: Address, fields: dict[str, Any], keys: ClientKeys | None) -> Job[Answer]:
    """Put a request on a connection of its own. The first turn may raise one of SYSTEM_ERRORS."""
    frames, worker = pack({"v": VERSION, "id": 0, **fields}), str(address)

    def dial() -> Dealer:
        dealer = Dealer(address, keys, _LIMITS.max_message_bytes)
        send_frames(dealer.socket, frames)
        return dealer

    dealer, patience = dial(), _FIRST_PATIENCE
    retry_at = time.monotonic() + patience
    try:
        while True:
            yield [dealer.socket, dealer.monitor], retry_at
            if (reply := dealer.receive(0)) is not None:
                return Decoder(_LIMITS).decode(reply)
            if KEY_REFUSED in (events := dealer.events()):
                return key_refused(address)
            failed = any(event & HANDSHAKE_FAILED for event in events)
            if failed and (reason := (yield from _key_mismatch(address, keys))):
                return RefusedError(f"worker {address} {reason}", worker=worker)
            if time.monotonic() > retry_at:
                if address.path and _may_not_open(address.path):
                    return RefusedError(
                        f"worker {address} is closed to this user, who may not write to its socket. To admit "
                        "others, start it with --keys DIR or --insecure, and with a umask that lets them",
                        worker=worker,
                    )
                with contextlib.suppress(*SYSTEM_ERRORS):  # The old connection then gets more time.
                    old, dealer, patience = dealer, dial(), patience * 2
                    retry_at = time.monotonic() + patience
                    old.close()
    except ProtocolError as error:
        return ProtocolError(f"{address} is no zmqvec worker: {error}", worker=worker)
    finally:
        dealer.close()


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


def _key_mismatch(address: Address, keys: ClientKeys | None) -> Job[str | None]:
    """Explain a failed handshake, or return None if it may pass, as when a proxy is up before its worker."""
    mechanism = yield from _mechanism(address)
    if mechanism == "CURVE" and keys is None:
        return "needs a key, and this client has none. Pass keys=DIR or --keys DIR, or set ZMQVEC_KEYS"
    if mechanism == "NULL" and keys is not None:
        return "has no keys, but this client does. Start the worker with --keys, or connect without keys"
    if mechanism == "CURVE" and keys is not None and (yield from _fails_again(address, keys)):
        return "has another key than this client's server.key. Copy that file from the worker's key folder"
    if mechanism not in (None, "NULL", "CURVE"):
        return f"uses the security mechanism {printable(mechanism, 20)}, which zmqvec does not"
    return None


def _mechanism(address: Address) -> Job[str | None]:
    """Return the security mechanism in the peer's ZMTP greeting, which ZeroMQ's monitor does not tell."""
    family = socket.AF_INET6 if address.ipv6 else socket.AF_INET
    greeting, event, deadline = b"", zmq.POLLOUT, time.monotonic() + 1
    with (
        contextlib.suppress(*SYSTEM_ERRORS),
        socket.socket(socket.AF_UNIX if address.path else family) as probe,
    ):
        probe.setblocking(False)
        probe.connect_ex(address.path or (address.host, address.port))
        while len(greeting) < 32 and time.monotonic() < deadline:
            if not zmq.zmq_poll([(probe.fileno(), event)], 0):
                yield [], time.monotonic() + _POLL_SECONDS
            elif event == zmq.POLLOUT:
                probe.send(b"\xff" + bytes(7) + b"\x01\x7f\x03")
                event = zmq.POLLIN
            elif data := probe.recv(32 - len(greeting)):
                greeting += data
            else:
                break
    if len(greeting) < 32 or greeting[0] != 0xFF:
        return None
    return greeting[12:].rstrip(b"\0").decode("latin-1")


def _fails_again(address: Address, keys: ClientKeys) -> Job[bool]:
    try:
        dealer, deadline = Dealer(address, keys, _LIMITS.max_message_bytes), time.monotonic() + 1
    except SYSTEM_ERRORS:
        return False
    with contextlib.closing(dealer):
        while not (events := dealer.events()) and time.monotonic() < deadline:
            yield [dealer.monitor], deadline
        return any(event & HANDSHAKE_FAILED for event in events)
