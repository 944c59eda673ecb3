"""Features of a worker that several clients share (7.8, 7.10, 7.12, 7.18)."""

from __future__ import annotations

import math
import os

from zmqvec.conformance.probe import Probe, check
from zmqvec.conformance.values import same
from zmqvec.conformance.verdicts import Skip, Words, expect, is_int

_NOTICE_SECONDS = 0.5  # A worker that is leaving says so several times a second.


@check("7.8", "lease")
def lease_is_a_time(probe: Probe) -> None:
    lease = probe.hello.get("lease")
    expect(isinstance(lease, int | float) and lease > 0, "`lease` in `hello`, as seconds above 0", lease)


@check("7.8", "lease")
def lease_renewal_names_unknown_batches(probe: Probe) -> None:
    batch, stranger = probe.start(), os.urandom(16)
    unknown = probe.ask("renew", 77, batches=[batch.id, stranger]).ok()["unknown"]
    expect(same(unknown, [stranger]), "`unknown` with only the id that was never opened", unknown)
    batch.step()


@check("7.8", "lease")
def lease_renewal_refuses_bad_fields(probe: Probe) -> None:
    for batches in (None, "x", [7]):
        probe.ask("renew", batches=batches).refused("bad_request", to=f"`batches` {batches!r}")


@check("7.8", "notify")
def notify_sends_nothing_while_all_is_well(probe: Probe) -> None:
    probe.start(notify=True).close()
    probe.ask("hello").ok()  # A stray notice would be read in place of this reply.


@check("7.10", "reserve")
def reserve_holds_room_for_its_ticket(probe: Probe) -> None:
    limits, ticket = probe.hello["limits"], probe.new_ticket()
    reply = probe.ask("reserve", ticket=ticket, envs=limits["max_envs"], batches=limits["max_batches"])
    if reply.code == "full":
        probe.ask("reserve", ticket=ticket, envs=1, batches=1).ok()
        raise Skip("other clients hold some of the room")
    probe.new_batch().open(num_envs=1).refused("full", to="an `open` while a ticket holds all the room")
    probe.open(num_envs=1, ticket=ticket).close()
    probe.ask("reserve", ticket=ticket, envs=0, batches=0).ok()
    probe.open(num_envs=1)


@check("7.10", "reserve")
def reserve_refuses_more_than_there_is(probe: Probe) -> None:
    envs = probe.hello["limits"]["max_envs"] + 1
    probe.ask("reserve", ticket=probe.new_ticket(), envs=envs, batches=1).refused("full", to=f"{envs} envs")
    probe.ask("reserve", ticket=b"short", envs=1, batches=1).refused("bad_request", to="a ticket of 5 bytes")


@check("7.12", "status")
def status_is_a_map_without_batch_ids(probe: Probe) -> None:
    batch = probe.open()
    status = probe.ask("status").ok()["status"]
    expect(isinstance(status, dict), "`status` as a map", status)
    shown = batch.id.hex() in repr(status) or repr(batch.id) in repr(status)
    expect(not shown, "no batch id, as whoever knows one can use the batch", status, "4.1")


@check("7.18", "handover")
def handover_hello_gives_the_load(probe: Probe) -> None:
    probe.start().step()
    hello = probe.ask("hello", client="another client").ok()
    runners, busy = hello["runners"], hello["busy_cores"]
    expect(is_int(runners, 1), "`runners` of at least 1 while a batch is open", runners)
    expect(type(busy) in (int, float) and 0 <= busy < math.inf, "`busy_cores` as a number from 0 up", busy)


@check("7.18", "handover")
def handover_renewal_gives_memory(probe: Probe) -> None:
    memory = probe.ask("renew", batches=[os.urandom(16), probe.open().id], memory=True).ok()["memory"]
    fits = type(memory) is list and len(memory) == 2 and memory[0] is None
    wanted = "`memory` with nil for an unknown batch, and then bytes or nil for an open one"
    expect(fits and (memory[1] is None or is_int(memory[1], 1)), wanted, memory)


@check("7.18", "handover")
def handover_sends_nothing_while_all_is_well(probe: Probe) -> None:
    batch = probe.follow("what it gives without `handover`", handover=True)
    expect(not probe.link.wait(_NOTICE_SECONDS), "no `leaving` from a worker that stays", Words("a message"))
    batch.close()
