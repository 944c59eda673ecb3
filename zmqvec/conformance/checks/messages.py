"""Frames, the header, versions, limits and keys."""

from __future__ import annotations

import os

import zmq

from zmqvec.conformance.probe import Probe, check, request
from zmqvec.conformance.values import pack
from zmqvec.conformance.verdicts import Skip, Words, expect, is_list
from zmqvec.transport.keys import ClientKeys

_MOST_TO_SEND = 16 << 20
_AFTERWARDS = request("hello", 424242)


def _expect_refused_or_dropped(probe: Probe, what: str, *frames: bytes, past_limit: bool = False) -> None:
    """Send a message that the worker may drop. A `hello` behind it shows when that has happened."""
    link = probe.connect()
    link.send(*frames)
    link.send(pack(_AFTERWARDS))
    if (reply := link.receive(f"a `hello` that followed {what}"))["id"] != _AFTERWARDS["id"]:
        reply.refused("bad_message", *["bad_request"] * past_limit, to=what)
        link.receive(f"a `hello` that followed {what}").ok()


def _hello_with(extra: bytes) -> bytes:
    """Return a `hello` with one more field, whose value is the msgpack data `extra`."""
    return pack(request("hello", x=None))[:-1] + extra


@check("1.1")
def req_sockets_work(probe: Probe) -> None:
    batch = probe.new_batch()
    batch.link = probe.connect(zmq.REQ)
    batch.open().ok()
    batch.reset()


@check("1.1")
def empty_first_frame_is_repeated(probe: Probe) -> None:
    batch = probe.open()
    probe.link.ask(request("hello"), delimited=True).ok()
    probe.link.ask(batch.request("reset"), delimited=True).ok()
    probe.link.ask(request("no_such_request"), delimited=True)
    probe.ask("hello").ok()


@check("1.1")
def each_request_gets_one_reply(probe: Probe) -> None:
    for request_id in range(5):
        probe.link.send(pack(request("hello", request_id)))
    ids = sorted(probe.link.receive("`hello`").ok()["id"] for _ in range(5))
    expect(ids == list(range(5)), "one reply for each of the ids 0 to 4", ids)
    probe.ask("hello", 5)


@check("1.1")
def replies_go_to_the_connection_that_asked(probe: Probe) -> None:
    links = [probe.connect() for _ in range(3)]
    for request_id, link in enumerate(links):
        link.send(pack(request("hello", request_id)))
    ids = [link.receive("`hello`")["id"] for link in links]
    expect(ids == [0, 1, 2], "the ids 0, 1 and 2 on the three connections that sent them", ids)


@check("1.1")
def batch_works_from_any_connection(probe: Probe) -> None:
    batch = probe.open()
    batch.link = probe.connect()
    batch.reset()
    batch.link = probe.connect()
    batch.step()


@check("1.2")
def any_id_is_repeated_exactly(probe: Probe) -> None:
    for request_id in (2**31, 2**53 + 1, 2**63 - 1, 0):
        probe.ask("hello", request_id).ok()


@check("1.2")
def unknown_keys_are_ignored(probe: Probe) -> None:
    extra = {"from_the_future": {"list": [1, 2.5, None, b"x"]}}
    probe.ask("hello", **extra).ok()
    batch = probe.open(3, **extra)
    batch.reset(**extra)
    batch.step(**extra)
    batch.close(**extra)


@check("1.2")
def nil_counts_as_absent(probe: Probe) -> None:
    batch = probe.open(kwargs=None, client=None, autoreset=None, encoding=None)
    batch.reset(seeds=None, options=None)
    batch.close(force=None)


@check("2")
def any_msgpack_form_is_accepted(probe: Probe) -> None:
    # map32, str8, uint64, str16, str32 and int16, with the keys in another order.
    probe.link.send(b"\xdf\0\0\0\3\xd9\2id\xcf\0\0\0\0\0\0\0\7\xda\0\2op\xdb\0\0\0\5hello\xa1v\xd1\0\1")
    reply = probe.link.receive("a `hello` in long msgpack forms").ok()
    expect(reply["id"] == 7, "the id 7", reply["id"])


@check("1.3")
def other_version_gets_bad_version(probe: Probe) -> None:
    error = probe.ask("hello", v=9999).refused("bad_version")["error"]
    expect(is_list(error.get("versions"), int) and 1 in error["versions"], "`versions`, a list with 1", error)


@check("6")
def unknown_request_gets_unknown_op(probe: Probe) -> None:
    for op in ("no_such_request", "HELLO", "__init__"):
        probe.ask(op).refused("unknown_op", to=f"`{op}`")


@check("6")
def garbage_is_refused(probe: Probe) -> None:
    hello = pack(request("hello"))
    cases = {
        "a byte that msgpack does not use": b"\xc1",
        "a header that is cut short": hello[:-1],
        "a header that is a list": pack([1, "hello", 0]),
        "a map that claims 4 billion entries": b"\xdf\xff\xff\xff\xff",
        "an empty message": b"",
    }
    for what, header in cases.items():
        _expect_refused_or_dropped(probe, what, header)


@check("1.1")
def bytes_after_the_header_are_refused(probe: Probe) -> None:
    _expect_refused_or_dropped(probe, "a header with a byte after it", pack(request("hello")) + b"\0")


@check("6")
def invalid_envelope_is_refused(probe: Probe) -> None:
    cases = {"v": (None, "1"), "op": (None, 1), "id": (None, "0", -1, 2**63, 0.5)}
    for name, values in cases.items():
        for value in values:
            _expect_refused_or_dropped(probe, f"`{name}` {value!r}", pack({**request("hello"), name: value}))


@check("6")
def invalid_batch_id_is_refused(probe: Probe) -> None:
    cases = {"no": None, "a 15-byte": os.urandom(15), "a 17-byte": os.urandom(17), "a string": "x" * 16}
    for what, value in cases.items():
        for op in ("reset", "close"):
            _expect_refused_or_dropped(probe, f"`{op}` with {what} `batch`", pack(request(op, batch=value)))


@check("1.4")
def max_depth_is_exact(probe: Probe) -> None:
    most = probe.hello["limits"]["max_depth"]
    if most > 1000:
        raise Skip("max_depth is over 1,000")
    probe.link.send(_hello_with(b"\x91" * (most - 1) + b"\0"))
    probe.link.receive(f"a header of {most} levels").ok()
    for levels in (most + 1, 10_000):
        header = _hello_with(b"\x91" * (levels - 1) + b"\0")
        if len(header) <= probe.hello["limits"]["max_message_bytes"]:
            _expect_refused_or_dropped(probe, f"a header of {levels} levels", header, past_limit=True)


@check("1.4")
def too_many_values_are_refused(probe: Probe) -> None:
    limits = probe.hello["limits"]
    count = limits["max_values"] + 1
    if count + 64 > min(limits["max_message_bytes"], _MOST_TO_SEND):
        raise Skip("max_values is more than a test message can hold")
    header = _hello_with(b"\xdd" + count.to_bytes(4, "big") + bytes(count))
    _expect_refused_or_dropped(probe, f"a list of {count} items", header, past_limit=True)


@check("1.4")
def too_many_frames_are_refused(probe: Probe) -> None:
    count = probe.hello["limits"]["max_frames"] + 1
    if count > 100_000:
        raise Skip("max_frames is over 100,000")
    frames = [b"x"] * count
    _expect_refused_or_dropped(probe, f"{count} raw frames", pack(request("hello")), *frames, past_limit=True)


@check("1.4")
def too_many_bytes_are_refused(probe: Probe) -> None:
    most = probe.hello["limits"]["max_message_bytes"]
    if most > _MOST_TO_SEND:
        raise Skip("max_message_bytes is over 16 MiB")
    probe.link.send(pack(request("hello", x=bytes(most))))
    if probe.link.wait(min(probe.target.timeout, 2.0)):
        probe.link.receive("`hello`").refused("bad_message", "bad_request", to=f"over {most} bytes")
    probe.connect().ask(request("hello")).ok()


@check("8")
def unknown_key_fails_the_handshake(probe: Probe) -> None:
    if probe.target.keys is None:
        raise Skip("no keys were given")
    link = probe.connect(keys=ClientKeys(probe.target.keys.server, *zmq.curve_keypair()))
    link.send(pack(request("hello")))
    answered = link.wait(link.timeout)
    received = Words("a reply" if answered else "nothing")
    expect(not answered and link.dropped, "a failed handshake for a key pair that was just made", received)
