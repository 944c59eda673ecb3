"""`hello`, and what a worker does about features that it does not list."""

from __future__ import annotations

from zmqvec.conformance.probe import Probe, check, request
from zmqvec.conformance.verdicts import Skip, expect, is_int, is_list

_LIMITS = ("max_message_bytes", "max_depth", "max_values", "max_envs", "max_batches")


def describes_the_worker(probe: Probe) -> None:
    """Runs first: every other check relies on the fields that this one vouches for."""
    hello = probe.ask("hello").ok()
    for name in ("worker", "software"):
        expect(type(hello[name]) is str, f"`{name}` as a string", hello[name])
    expect(is_list(hello["features"], str), "`features` as a list of strings", hello["features"])
    expect(is_int(hello["cores"], 1), "`cores` as an integer of at least 1", hello["cores"])
    expect(is_list(hello["envs"], dict) and hello["envs"], "`envs` as one or more maps", hello["envs"])
    for entry in hello["envs"]:
        counts = is_int(entry.get("num_envs"), 1) and is_int(entry.get("max_batch_envs"), 1)
        expect(type(entry.get("name")) is str and counts, "`name`, `num_envs` and `max_batch_envs`", entry)
    limits = hello["limits"]
    expect(isinstance(limits, dict), "`limits` as a map", limits)
    for name in _LIMITS:
        expect(is_int(limits.get(name), 1), f"the limit `{name}` as an integer of at least 1", limits)
    expect(is_int(limits.get("max_frames")), "the limit `max_frames` as an integer", limits)
    probe.hello.update(hello.header)


@check("5.1")
def hello_keeps_its_worker_id(probe: Probe) -> None:
    again = probe.connect().ask(request("hello")).ok()["worker"]
    expect(again == probe.hello["worker"], f"the same `worker` as before, {probe.hello['worker']!r}", again)


@check("5.1")
def hello_optional_fields_have_their_types(probe: Probe) -> None:
    free, draining = probe.hello.get("free"), probe.hello.get("draining")
    counts = isinstance(free, dict) and is_int(free.get("envs")) and is_int(free.get("batches"))
    expect(free is None or counts, "`free` as a map with the counts `envs` and `batches`", free)
    expect(draining is None or type(draining) is bool, "`draining` as a boolean", draining)


@check("1.4")
def hello_max_frames_agrees_with_features(probe: Probe) -> None:
    most = probe.hello["limits"]["max_frames"]
    expect((most > 0) == probe.has("frames"), "`max_frames` above 0 with `frames`, and else 0", most)


@check("7")
def unlisted_requests_get_unknown_op(probe: Probe) -> None:
    of_batch = [op for op in ("step_many", "invoke", "restore") if not probe.has(op)]
    features = {"renew": "lease", "reserve": "reserve", "status": "status"}
    of_worker = [op for op, feature in features.items() if not probe.has(feature)]
    if not of_batch and not of_worker:
        raise Skip("the worker lists every request")
    batch = probe.open()
    for op in of_batch:
        batch.ask_with_id(op, batch.next_id).refused("unknown_op", to=f"`{op}`")
    for op in of_worker:
        probe.ask(op).refused("unknown_op", to=f"`{op}`")


@check("7")
def unlisted_autoreset_gets_unsupported(probe: Probe) -> None:
    modes = ("same_step", "disabled", "freeze", "no_such_mode")
    probe.refuses_open("unsupported", "autoreset", *(mode for mode in modes if not probe.has(mode)))


@check("7")
def unlisted_encoding_gets_unsupported(probe: Probe) -> None:
    unlisted = ["msgpack-numpy"] * (not probe.has("msgpack_numpy"))
    probe.refuses_open("unsupported", "encoding", "no-such-encoding", *unlisted)
