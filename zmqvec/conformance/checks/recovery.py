"""Features that let a client outlive a lost message or a lost batch (7.2, 7.9)."""

from __future__ import annotations

from zmqvec.conformance import spaces
from zmqvec.conformance.connection import Reply
from zmqvec.conformance.probe import SEEDS, Batch, Probe, Row, check, expect_rows
from zmqvec.conformance.values import pack, same
from zmqvec.conformance.verdicts import expect


def _expect_stored(again: Reply, first: Reply) -> None:
    expect(same(again.header, first.header), f"the stored reply, {first.fields}", again.fields)


@check("7.2", "resend")
def resend_gets_the_stored_reply(probe: Probe) -> None:
    batch = probe.start()
    batch.step()
    for link in (batch.link, probe.connect()):
        _expect_stored(link.ask(batch.last_request), batch.last_reply)


@check("7.2", "resend")
def resend_ignores_the_other_fields(probe: Probe) -> None:
    batch = probe.start()
    batch.step()
    _expect_stored(batch.link.ask({**batch.last_request, "actions": None}), batch.last_reply)


@check("7.2", "resend")
def resend_repeats_an_error(probe: Probe) -> None:
    batch = probe.open()
    first = batch.ask("reset", seeds="x").refused("bad_request")
    _expect_stored(batch.link.ask({**batch.last_request, "seeds": None}), first)


@check("7.2", "resend")
def resend_of_open_opens_one_batch(probe: Probe) -> None:
    batch = probe.open()
    _expect_stored(probe.connect().ask(batch.last_request), batch.opened)
    batch.reset()


@check("7.2", "resend")
def resend_while_running_steps_once(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    message = pack(batch.request("step", actions=batch.actions()))
    for _ in range(3):
        batch.link.send(message)
    batch.link.receive("`step`").ok()
    batch.link, batch.t = probe.connect(), 1  # Up to two more replies come on the old connection.
    batch.follow(reference, "what it gives when no request is repeated")


@check("7.2", "resend")
def resend_of_open_after_close_is_refused(probe: Probe) -> None:
    batch = probe.open()
    opening = batch.last_request
    batch.close()
    batch.link.ask(opening).refused("unknown_batch", to="a late copy of `open`")


def _restore(batch: Batch, state: str, old: list[Row]) -> None:
    obs = spaces.stack(batch.observation_space, [row.obs for row in old])
    batch.ask("restore", states=[state] * batch.n, seeds=SEEDS[: batch.n], obs=obs).ok()


def _expect_lost(batch: Batch, old: list[Row]) -> None:
    rows = batch.step()
    expect_rows(rows, [Row(row.obs, 0.0, False, True, {}) for row in old], "the end of a lost episode")
    for row in rows:
        expect(same(row.info.get("worker_failure"), True), "the info {'worker_failure': True}", row.info)


def _expect_autoreset(batch: Batch) -> None:
    rows = batch.step()
    batch.reset()
    expect_rows(rows, batch.reset(seeds=None), "the second reset after that seed")


@check("7.9", "restore")
def restore_truncates_running_envs(probe: Probe) -> None:
    old, batch = probe.reference()[1], probe.open()
    _restore(batch, "running", old)
    _expect_lost(batch, old)
    _expect_autoreset(batch)


@check("7.9", "restore")
def restore_keeps_done_envs_done(probe: Probe) -> None:
    old, batch = probe.reference()[1], probe.open()
    _restore(batch, "done", old)
    _expect_autoreset(batch)


@check("7.9", "restore")
def restore_keeps_new_envs_new(probe: Probe) -> None:
    old, batch = probe.reference()[1], probe.open()
    _restore(batch, "new", old)
    batch.ask("step", actions=batch.actions()).refused("needs_reset")


@check("7.9", "restore")
def restore_is_undone_by_a_reset(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.open()
    _restore(batch, "running", reference[1])
    batch.reset()
    batch.follow(reference, "what a batch gives that was never restored")


@check("7.9", "restore")
def restore_refuses_bad_fields(probe: Probe) -> None:
    old, batch = probe.reference()[1], probe.open()
    obs = spaces.stack(batch.observation_space, [row.obs for row in old])
    good = {"states": ["running"] * batch.n, "seeds": SEEDS[: batch.n], "obs": obs}
    batch.refuses("restore", "states", ["asleep"] * batch.n, [], **good)
    batch.refuses("restore", "seeds", [-1] * batch.n, **good)
    batch.refuses("restore", "obs", None, **good)
