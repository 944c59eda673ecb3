"""Putting one request to each of several workers and waiting for the replies. Not for stepping."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import zmq

from zmqvec.errors import ProtocolError, RefusedError, WorkerLostError, ZmqVecError, printable
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.protocol.messages import VERSION, pack
from zmqvec.transport.addresses import Address
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.sockets import HANDSHAKE_FAILED, KEY_REFUSED, Dealer, send_frames

Answer = dict[str, Any] | ZmqVecError

_LIMITS = Limits(max_message_bytes=16 * MIB, max_frames=0)
_FIRST_PATIENCE = 1.0
_POLL_MS = 20


class _Question:
    def __init__(self, address: Address, fields: dict[str, Any], keys: ClientKeys | None) -> None:
        self._address, self._keys = address, keys
        self._frames = pack({"v": VERSION, "id": 0, **fields})
        self._patience = _FIRST_PATIENCE
        self._ask()

    def _ask(self) -> None:
        self.dealer = Dealer(self._address, self._keys, _LIMITS.max_message_bytes)
        send_frames(self.dealer.socket, self._frames)
        self._retry_at = time.monotonic() + self._patience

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
            self.dealer.close()
            self._patience *= 2
            self._ask()
        return None


def exchange(
    requests: Mapping[Address, dict[str, Any]],
    keys: ClientKeys | None,
    timeout: float,
    enough: Callable[[dict[Address, Answer]], bool] = lambda answers: False,
) -> dict[Address, Answer]:
    """Return each worker's reply, or the error that stands for it. The requests must be safe to repeat.

    `enough` is asked often, with the answers so far, and can end the wait early.
    """
    deadline = time.monotonic() + timeout
    answers: dict[Address, Answer] = {}
    questions: dict[Address, _Question] = {}
    try:
        for address, fields in requests.items():
            questions[address] = _Question(address, fields, keys)
        while questions and time.monotonic() < deadline and not enough(answers):
            watched = [s for q in questions.values() for s in (q.dealer.socket, q.dealer.monitor)]
            zmq.zmq_poll([(each, zmq.POLLIN) for each in watched], _POLL_MS)
            for address, question in list(questions.items()):
                if (answer := question.answer()) is not None:
                    answers[address] = answer
                    questions.pop(address).dealer.close()
    finally:
        for question in questions.values():
            question.dealer.close()
    within = "" if math.isinf(timeout) else f" within {timeout:.3g} s"
    for address in questions:
        answers[address] = WorkerLostError(
            f"worker {address} did not answer{within}. Is `zmqvec serve` running there, and bound to an "
            "address that this machine can reach?",
            worker=str(address),
        )
    return {address: answers[address] for address in requests}


def key_refused(address: Address) -> RefusedError:
    return RefusedError(
        f"worker {address} refused this client's key: it was never allowed, or it was revoked. Its operator "
        "can put your client.key in the authorized/ folder of the worker's keys",
        worker=str(address),
    )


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
    dealer = Dealer(address, keys, _LIMITS.max_message_bytes)
    try:
        dealer.monitor.poll(1000)
        return any(event & HANDSHAKE_FAILED for event in dealer.events())
    finally:
        dealer.close()
