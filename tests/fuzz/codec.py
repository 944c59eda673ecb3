"""Targets for bytes alone: the decoder, a Unix socket's framing, and a snapshot's file."""

import contextlib
import hashlib
import socket
import struct
import tempfile

import msgpack
import numpy as np

from tests.fuzz.inputs import LIMITS, encode, join, split, values
from tests.support.envs import SPACES
from zmqvec.client.snapshot import Snapshot, rows_of
from zmqvec.errors import ProtocolError
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder, NumpyMapEncoder
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import peek
from zmqvec.protocol.seals import Sealed, write_sealed
from zmqvec.transport.unix_connection import CONTROL, PART, RING, UnixConnection

_TIGHT = Limits(max_message_bytes=LIMITS.max_message_bytes, max_frames=2, max_depth=8, max_values=24)
_DECODERS = [Decoder(LIMITS), Decoder(LIMITS, numpy_maps=True), Decoder(LIMITS, opaque=True), Decoder(_TIGHT)]


def fuzz_decoder(data):
    situation, frames = split(data)
    try:
        if situation % 5 == 4:
            peek(frames[0])
        else:
            assert type(_DECODERS[situation % 5].decode(frames)) is dict
    except ProtocolError:
        pass


def decoder_seeds():
    kinds = [*values(), *(make() for make in SPACES.values()), np.zeros(20000, np.uint8)]
    encoder = Encoder(LIMITS, frames=True, compression="lz4")
    yield from (join(situation, encoder.encode({"a": value})) for value in kinds for situation in (0, 3))
    yield from (join(1, NumpyMapEncoder(LIMITS).encode({"a": each})) for each in (np.arange(2), np.int8(1)))
    yield from (join(situation, encode(op="step", id=1, a=(1, 2))) for situation in (2, 4))
    yield join(0, [msgpack.packb({"a": msgpack.ExtType(2, b"u\1\1\2\0\0\0" + bytes(5))}), b"ab"])


def fuzz_framing(data):
    """The situation is how many bytes arrive at a time."""
    situation, stream = data[0] if data else 0, data[1:]
    outcomes = []
    for size in (len(stream) or 1, situation % 64 + 8):
        near, far = socket.socketpair()
        with (
            far,
            contextlib.closing(UnixConnection(near, 1000, takes_fds=bool(situation & 64))) as connection,
        ):
            near.setblocking(False)
            messages = []
            try:
                for start in range(0, len(stream), size):
                    far.send(stream[start : start + size])
                    messages += connection.receive() + connection.receive()
            except EOFError:
                return
        assert all(type(message) is dict for tag, message in messages if tag == CONTROL)
        frames = [[*map(bytes, each)] for tag, each in messages if tag not in (CONTROL, RING)]
        outcomes.append(([tag for tag, _ in messages], frames))
    assert outcomes[0] == outcomes[1], "how a stream is cut does not change its messages"


def framing_seeds():
    near, far = socket.socketpair()
    with far, contextlib.closing(UnixConnection(near, 0)) as connection:
        for _ in range(2):
            connection.control({"op": "mailboxes", "number": 1})
            connection.ring()
            connection.send([encode(op="reset", id=1)[0], b"one", b"another"], PART)
            yield b"\7" + far.recv(4096)


def _as_file(body):
    return struct.pack("<16sIQ32s", b"zmqvec snapshot\n", 1, len(body), hashlib.sha256(body).digest()) + body


def fuzz_snapshot_file(data):
    """In even situations the input is only the body, and gets a header with the right checksum."""
    situation, content = split(data)[0], data[1:]
    with tempfile.NamedTemporaryFile() as file:
        file.write(content if situation % 2 else _as_file(content))
        file.flush()
        try:
            snapshot = Snapshot.load(file.name)
        except ValueError as error:
            assert str(error).startswith(file.name) and not str(error).endswith(" "), (
                "a refusal names the file, and then the cause"
            )
            return None
    again = Snapshot.__new__(Snapshot)
    again.__setstate__(snapshot.__getstate__())
    assert rows_of(again) == rows_of(snapshot[:])
    return snapshot


def snapshot_file_seeds():
    parts = {hashlib.sha256(b"model").hexdigest(): b"model"}
    for rows in ([Sealed.of(b"state", parts, b"key")] * 2, [Sealed.of(b"", {}, None)]):
        body = msgpack.packb(write_sealed(rows))
        yield from (b"\0" + body, b"\1" + _as_file(body))
