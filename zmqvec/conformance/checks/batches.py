"""Opening and closing batches, and their request ids."""

from __future__ import annotations

import os

from zmqvec.conformance import spaces
from zmqvec.conformance.probe import Probe, check
from zmqvec.conformance.verdicts import Skip, Words, expect, is_list


@check("5.2")
def open_describes_the_spaces(probe: Probe) -> None:
    batch = probe.open()
    metadata, mode, each = (batch.opened[name] for name in ("metadata", "render_mode", "observation_spaces"))
    expect(metadata is None or isinstance(metadata, dict), "`metadata` as a map", metadata)
    expect(mode is None or type(mode) is str, "`render_mode` as a string", mode)
    expect(each is None or is_list(each, dict, batch.n), "`observation_spaces` with one space per env", each)
    for space in each or ():
        spaces.validate(space)


@check("5.2")
def open_takes_one_env(probe: Probe) -> None:
    probe.start(num_envs=1, client="zmqvec check").step()


@check("5.2")
def open_needs_a_name_only_if_there_are_several(probe: Probe) -> None:
    if len(probe.hello["envs"]) > 1:
        probe.refuses_open("bad_request", "env", None)
    else:
        probe.open(env=None)


@check("5.2")
def open_matches_names_exactly(probe: Probe) -> None:
    name, known = probe.entry["name"], [entry["name"] for entry in probe.hello["envs"]]
    near = ("no-such-env", name + " ", name.swapcase(), name[:-1])
    probe.refuses_open("unknown_env", "env", *(other for other in near if other and other not in known))


@check("5.2")
def open_refuses_num_envs_out_of_range(probe: Probe) -> None:
    probe.refuses_open("bad_request", "num_envs", 0, -1, probe.entry["max_batch_envs"] + 1, 2**32 + 1)


@check("5.2")
def open_refuses_fields_of_the_wrong_type(probe: Probe) -> None:
    probe.refuses_open("bad_request", "num_envs", None, "1", 1.5, True)
    probe.refuses_open("bad_request", "env", 7)
    probe.refuses_open("bad_request", "kwargs", "x", [7] * probe.n)


@check("5.2")
def open_refuses_a_kwargs_list_of_the_wrong_length(probe: Probe) -> None:
    probe.refuses_open("bad_request", "kwargs", [{}] * (probe.n + 1), [{}] * (probe.n - 1))


@check("5.2")
def failed_open_leaves_no_batch(probe: Probe) -> None:
    batch = probe.new_batch()
    batch.open(num_envs=0).refused("bad_request", to="`num_envs` 0")
    batch.ask("reset").refused("unknown_batch", to="a batch whose `open` failed")


@check("5.2")
def second_open_gets_bad_id(probe: Probe) -> None:
    batch = probe.start()
    batch.ask_with_id("open", batch.next_id, env=probe.entry["name"], num_envs=1).refused("bad_id")
    batch.step()


@check("4.1")
def unknown_batch_is_refused(probe: Probe) -> None:
    for op in ("reset", "step", "render"):
        probe.ask(op, 1, batch=os.urandom(16)).refused("unknown_batch", to=f"`{op}`")


@check("4.2")
def open_may_have_any_id(probe: Probe) -> None:
    batch = probe.new_batch(first_id=2**62 + 1)
    batch.open().ok()
    batch.reset()
    batch.step()


@check("4.2")
def skipped_id_gets_bad_id(probe: Probe) -> None:
    batch = probe.start()
    for ahead in (1, 2**32):
        batch.ask_with_id("reset", batch.next_id + ahead).refused("bad_id", to=f"an id {ahead} too high")


@check("4.2")
def old_id_gets_bad_id(probe: Probe) -> None:
    batch = probe.start()
    batch.step()
    batch.ask_with_id("reset", batch.next_id - 2).refused("bad_id", to="the id before the latest")


@check("4.2")
def repeated_id_never_steps_twice(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    batch.step()
    again = batch.link.ask(batch.last_request)
    if not probe.has("resend"):
        again.refused("bad_id", to="a repeated id, without the feature `resend`")
    batch.follow(reference, "what it gives when no request is repeated")


@check("4.2")
def bad_id_leaves_the_id_unused(probe: Probe) -> None:
    batch = probe.start()
    batch.ask_with_id("reset", batch.next_id + 5).refused("bad_id")
    batch.step()


@check("6")
def unknown_op_leaves_the_id_unused(probe: Probe) -> None:
    batch = probe.start()
    batch.ask_with_id("no_such_request", batch.next_id).refused("unknown_op")
    batch.step()


@check("4.2")
def errors_use_up_the_id(probe: Probe) -> None:
    batch = probe.open()
    batch.ask("step", actions=batch.actions()).refused("needs_reset")
    batch.ask("reset", seeds="x").refused("bad_request")
    batch.reset()


@check("5.6")
def close_ends_the_batch(probe: Probe) -> None:
    batch = probe.start()
    batch.close()
    batch.ask("reset").refused("unknown_batch", to="a closed batch")


@check("5.6")
def close_is_safe_to_repeat(probe: Probe) -> None:
    batch = probe.open()
    batch.close()
    batch.link.ask(batch.last_request).ok()
    probe.ask("close", batch=os.urandom(16)).ok()


@check("5.6")
def close_takes_any_id_and_force(probe: Probe) -> None:
    batch = probe.start()
    batch.ask_with_id("close", 987654, force=True).ok()
    batch.ask("reset").refused("unknown_batch", to="a closed batch")


@check("5.6")
def close_frees_room_on_a_full_worker(probe: Probe) -> None:
    limits = probe.hello["limits"]
    size = 1 if limits["max_batches"] <= 8 else min(probe.entry["max_batch_envs"], limits["max_envs"])
    fitting = min(limits["max_batches"], limits["max_envs"] // size)
    if fitting > 8 or fitting * size > 64:
        raise Skip("filling the worker takes over 8 batches or 64 envs")
    batches = []
    while (batch := probe.new_batch()).open(num_envs=size).code is None:
        batches.append(batch)
        expect(len(batches) <= fitting, "the error full", Words(f"{len(batches)} batches of {size}"), "5.2")
    batch.opened.refused("full")
    if not batches:
        raise Skip("other clients hold the room")
    batches[0].close()
    probe.open(num_envs=size)
