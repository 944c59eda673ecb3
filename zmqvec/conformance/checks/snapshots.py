"""Saving envs and loading them again (7.19)."""

from __future__ import annotations

import hashlib
import re
from typing import Any

from zmqvec.conformance import spaces
from zmqvec.conformance.connection import Reply
from zmqvec.conformance.probe import EPISODE_STEPS, Batch, Probe, check, expect_rows
from zmqvec.conformance.values import same
from zmqvec.conformance.verdicts import Skip, expect, is_list

_UNDISTURBED = "what it gives when nothing is saved or loaded"


def _snapshot(batch: Batch, **fields: Any) -> dict[str, Any]:
    """Return the fields with which `load` takes these envs back."""
    reply = batch.ask("snapshot", **fields)
    if reply.code == "unsupported":
        raise Skip(f"this env has no snapshots: {reply['error']['message']}")
    rows, count = reply.ok()["snapshots"], len(fields.get("envs") or range(batch.n))
    expect(is_list(rows, dict, count), f"`snapshots` as {count} maps", rows)
    return {"snapshots": rows, "parts": reply["parts"] or []}


def _saved_after(probe: Probe, steps: int) -> dict[str, Any]:
    """Return a snapshot of the reference rollout, from a batch that is closed again."""
    reference, batch = probe.reference(), probe.start()
    batch.follow(reference, _UNDISTURBED, steps)
    saved = _snapshot(batch)
    batch.close()
    return saved


def _expect_obs(batch: Batch, reply: Reply, expected: list[Any]) -> None:
    obs = spaces.split(batch.observation_space, reply.ok()["obs"], len(expected))
    expect(same([*obs], expected), "`obs` with each env's last observation before its snapshot", obs)


@check("7.19", "snapshots")
def snapshot_is_sealed_with_the_first_key_in_hello(probe: Probe) -> None:
    keys, saved = probe.hello.get("snapshot_keys"), _snapshot(probe.start())
    fits = is_list(keys, str) and keys and all(re.fullmatch("[0-9a-f]{16}", key) for key in keys)
    expect(keys and fits, "`snapshot_keys` in `hello`, each of 16 hexadecimal digits", keys)
    expect(is_list(saved["parts"], bytes), "`parts` as a list of binary", saved["parts"])
    names = {hashlib.sha256(part).hexdigest() for part in saved["parts"]}
    for row in saved["snapshots"]:
        expect(is_list([row.get("state"), row.get("seal")], bytes), "`state` and `seal` as binary", row)
        expect([row.get("key")] == (keys or [])[:1], "`key` as the first of `snapshot_keys`", row)
        own = row.get("parts")
        expect(is_list(own, str) and names >= {*own}, "`parts` with the SHA-256 of parts in the reply", own)


@check("7.19", "snapshots")
def snapshot_changes_nothing(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    for _ in reference[1:]:
        _snapshot(batch)
        batch.follow(reference, _UNDISTURBED, 1)


@check("7.19", "snapshots")
def load_goes_on_in_a_new_batch(probe: Probe) -> None:
    for steps in (1, EPISODE_STEPS):  # In an episode, and at its end.
        saved, rows = _saved_after(probe, steps), probe.reference()[steps]
        batch = probe.open()
        _expect_obs(batch, reply := batch.ask("load", **saved), [row.obs for row in rows])
        states = ["done" if row.done else "running" for row in rows]
        expect(same(reply["states"], states), f"`states` as {states}", reply["states"])
        batch.t = steps
        batch.follow(probe.reference(), "what the old batch would have given")
        batch.close()


@check("7.19", "snapshots", "subsets")
def load_changes_only_its_envs(probe: Probe) -> None:
    probe.need_rows()
    reference, batch = probe.reference(), probe.start()
    batch.step()
    _expect_obs(batch, batch.ask("load", envs=[1], **_snapshot(batch, envs=[0])), [reference[1][0].obs])
    sources = [0, 0, *range(2, batch.n)]
    for expected in reference[2:]:
        rows = batch.step(actions=batch.actions(sources))
        expect_rows(rows, [expected[env] for env in sources], "what it gives if env 1 is a copy of env 0")


@check("7.19", "snapshots")
def load_with_seeds_gives_a_future_that_the_seeds_decide(probe: Probe) -> None:
    saved, batch, futures = _saved_after(probe, 1), probe.open(), []
    for seed in (5, 5, 6):
        batch.ask("load", seeds=[seed] * batch.n, **saved).ok()
        batch.t = 1
        futures.append([[row.result for row in batch.step()] for _ in range(EPISODE_STEPS + 1)])
    expect(same(futures[0], futures[1]), "the same steps after the same seeds", futures[1])
    starts = [[row.obs for row in batch.reset(seeds=[seed] * batch.n)] for seed in (5, 6)]
    if same(futures[0], futures[2]) and not same(*starts):
        # The env is random, but a few steps may agree by chance. Only many resets show ignored seeds.
        starts = []
        for seed in (5, 6):
            batch.ask("load", seeds=[seed] * batch.n, **saved).ok()
            starts.append([[row.obs for row in batch.reset(seeds=None)] for _ in range(30)])
        expect(not same(*starts), "other episodes after other seeds", starts[1])


@check("7.19", "snapshots")
def load_with_check_changes_nothing(probe: Probe) -> None:
    saved, batch = _saved_after(probe, 2), probe.start()
    batch.ask("load", check=True, **saved).ok()
    batch.follow(probe.reference(), _UNDISTURBED)


@check("7.19", "snapshots")
def load_refuses_what_it_did_not_seal_and_changes_nothing(probe: Probe) -> None:
    saved, batch = _saved_after(probe, 2), probe.start()
    *good, last = saved["snapshots"]
    forgeries = {
        "another `seal`": {"seal": last["seal"][:-1] + bytes([last["seal"][-1] ^ 1])},
        "a longer `state`": {"state": last["state"] + b"\0"},
        "an unknown `key`": {"key": "0" * 16},
        "no `key`": {"key": None},
    }
    for what, changes in forgeries.items():
        for only_check in (False, True):
            reply = batch.ask("load", check=only_check, **saved | {"snapshots": [*good, last | changes]})
            reply.refused("bad_snapshot", to=f"a last snapshot with {what}")
    batch.follow(probe.reference(), "what it gives when no `load` was refused")


@check("7.19", "snapshots")
def load_refuses_bad_fields(probe: Probe) -> None:
    saved, batch = _saved_after(probe, 2), probe.start()
    rows = saved["snapshots"]
    incomplete = [row | {"parts": ["0" * 64]} for row in rows]
    batch.refuses("load", "snapshots", None, rows[1:], [None] * batch.n, [{}] * batch.n, incomplete, **saved)
    batch.refuses("load", "seeds", [-1] * batch.n, [], **saved)
    batch.follow(probe.reference(), "what it gives when no `load` was refused")
