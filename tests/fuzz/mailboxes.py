"""Targets for nonsense in the mailboxes, from an owner and from a runner, and for parts over a socket."""

import contextlib
import itertools
import os
import socket
import struct

import msgpack
import numpy as np

from tests.fuzz.inputs import JOURNAL, LIMITS, Mixed, check_reply, encode, join, split
from tests.fuzz.replies import CALLERS_ERRORS, REQUESTS, Reader, offer, options, step
from tests.fuzz.running import RUN_SETTINGS, STEP, opened
from tests.support import in_process
from tests.support.in_process import Worker
from zmqvec.errors import ProtocolError
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.messages import field, list_field, pack
from zmqvec.shm import mailboxes
from zmqvec.shm.files import map_shared, shared_file
from zmqvec.shm.group import Route, RunnerGroup
from zmqvec.shm.mailboxes import DEPTH, ENVELOPE, HEAD_BYTES, OUTBOX_BYTES, Cells, Mailbox
from zmqvec.transport.unix_connection import CONTROL, PART, UnixConnection

_REGION, _BLOCK = 16, 1 << 16 | 16  # The places of the arena's two regions.
_TICKETS = struct.Struct(f"<{2 * DEPTH}q")  # For each depth a place, and then for each a ticket.


def fuzz_orders(data):
    """The frames are a direct client's `mailboxes` message, cells and region. Returns what is answered."""
    situation, frames = split(data)
    header, words, region = (*frames, b"", b"")[:3]
    words = _TICKETS.unpack_from(words + bytes(_TICKETS.size))
    with contextlib.closing(Worker(RUN_SETTINGS)) as worker, contextlib.ExitStack() as stack:
        worker.ask(encode(op="open", id=0, env="Mixed", num_envs=2, vector_rewards=True, **JOURNAL))
        worker.ask(encode(op="reset", id=1))
        [process], (near, far) = worker.processes, socket.socketpair()
        with far:
            process.link.control({"op": "attach"}, [far.fileno()])
        worker.settle()
        owner = stack.enter_context(contextlib.closing(UnixConnection(near, 0)))
        fds = [shared_file(HEAD_BYTES + 2 * DEPTH * OUTBOX_BYTES), shared_file(1 << 17)]
        fds += [os.eventfd(0, os.EFD_NONBLOCK) for _ in range(2 * mailboxes.HAS_BELLS)]
        for fd in fds:
            stack.callback(os.close, fd)
        os.pwrite(fds[1], region, 0)
        cells = Cells.of(map_shared(fds[0], 0, HEAD_BYTES))
        cells.places[:, 1], cells.ordered[:, 1] = words[:DEPTH], words[DEPTH:]
        prefix = struct.pack("<QIiI", len(header), len(header), CONTROL, 0)
        socket.send_fds(near, [prefix + header], fds[: (4, 2, 3, 1, 0)[situation % 5]])
        worker.settle()
        owner.ring()
        worker.settle()
        assert "error" not in check_reply(*worker.ask(encode(op="hello", id=0)))
        return cells.answered[:, 1].tolist()


def order(situation=0, place=_REGION, tickets=(1, 0), awaits=1):
    """Return an input that orders a step."""
    header = msgpack.packb({"op": "mailboxes", "number": 1})
    region = ENVELOPE.pack(awaits, 2, len(STEP), _BLOCK, 1, 0.5) + STEP
    return join(situation, [header, _TICKETS.pack(place, place, *tickets), region])


def orders_seeds():
    for situation, tickets, awaits in itertools.product((0, 1), ((1, 0), (2, 1)), (1, 2)):
        yield order(situation, _REGION, tickets, awaits)


_OPTIONS = [
    options(**given)
    for given in (
        {"direct": False, "compression": "lz4"},
        {"direct": False, "on_failure": "replay", "autoreset_mode": "same_step"},
        {"direct": False, "on_failure": "restart", "infos": "list"},
        {"direct": True},
        {"direct": True, "on_failure": "replay", "autoreset_mode": "same_step"},
    )
]


def _writable(mailbox):
    """Return what a runner can write to at the first depth: each kind of cell, its outbox, and a request."""
    cells = Cells.of(_head_of(mailbox))
    rows = [kind[0, :2].view(np.uint8) for kind in cells]
    regions = [
        np.frombuffer(each, np.uint8) for each in (mailbox._outboxes[0], *mailbox._arena.mapped.values())
    ]
    return [*rows, regions[0][:512], *(region[:256] for region in regions[1:])]


def _head_of(mailbox):
    memory = mailbox._ordered.obj
    while isinstance(memory, np.ndarray):
        memory = memory.base
    return memoryview(memory).cast("B")


def fuzz_scribbles(data):
    """After a step, a runner writes `bytes` from each of `at` in one `place`. Returns results or an error."""
    situation, frames = split(data)
    try:
        fields = Decoder(LIMITS, opaque=True).decode(frames[:1])
        starts, written = list_field(fields, "at", None, [int]), field(fields, "bytes", bytes)
        place = field(fields, "place", int)
    except ProtocolError:
        return None
    own = _OPTIONS[situation % len(_OPTIONS)]

    def scribble():
        worker.after_runners, places = lambda: None, _writable(worker.processes[0].runner._mailbox)
        for start in starts:
            memory = (memory := places[place % len(places)])[start % len(memory) :][: len(written)]
            memory[:] = np.frombuffer(written, np.uint8, len(memory))

    with (
        contextlib.closing(Worker(RUN_SETTINGS, direct=own.direct)) as worker,
        in_process.client(worker, offer(), "Mixed", 3, own) as envs,
    ):
        envs.reset()
        step(envs)
        worker.after_runners = scribble
        try:
            step(envs)
            return step(envs)
        except CALLERS_ERRORS as error:
            return error


def scribbles_seeds():
    spots = [*((place, 0) for place in range(8)), (3, 4), (3, 8), (3, 12), (5, 8), (5, 128)]
    for number, (place, start) in enumerate(spots * 2):
        yield join(number, pack({"place": place, "at": [start], "bytes": b"\xff" * (1 + 3 * (number % 2))}))


@contextlib.contextmanager
def deferred(reader):
    """Give a group whose one runner has the request's first two rows, and must answer over its socket."""
    request, (near, far) = reader.request, socket.socketpair()
    with contextlib.ExitStack() as stack:
        near, far = (UnixConnection(each, LIMITS.max_message_bytes, takes_fds=True) for each in (near, far))
        group = RunnerGroup()
        for each in (near, far, group):
            stack.callback(each.close)
        group.join(near)
        far.receive()
        mailbox = Mailbox(0, [far.fds.popleft() for _ in range(len(far.fds))], far)
        stack.callback(mailbox.close)
        route = Route([(0, range(2))], request.env_ids.count)
        group.send(None, request.encode(reader.large), route, reader.widths, 0.0, 0.0)
        mailbox.defer(order := mailbox.take())
        assert not group.receive(1)
        yield group, mailbox, order, near


def fuzz_parts(data):
    """The part comes twice. Returns what was read."""
    situation, frames = split(data)
    reader = Reader(REQUESTS[situation % len(REQUESTS)])
    with deferred(reader) as (group, *_), contextlib.suppress(ProtocolError):
        for _ in range(2):
            for _, reply in group.take_part(0, [frames[0], *map(bytearray, frames[1:])]):
                reader.on_reply(reader, reply)
    return reader.results


def parts_seeds():
    for situation, compression in itertools.product((0, 2, 3, 4), (None, "lz4")):
        session = opened(Mixed, vector_rewards=True, frames=True, compression=compression, **JOURNAL)
        with deferred(Reader(REQUESTS[situation])) as (_, mailbox, order, owner):
            mailbox.send(order, session.parts.answer(order.message, order.block), last=bool(compression))
            while not (parts := [frames for tag, frames in owner.receive() if tag == PART]):
                pass
            yield join(situation, *parts)
