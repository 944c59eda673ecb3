"""Features that change how a batch steps (7.3, 7.11, 7.17)."""

from __future__ import annotations

from zmqvec.conformance import spaces
from zmqvec.conformance.probe import Probe, Row, check, expect_rows
from zmqvec.conformance.values import same
from zmqvec.conformance.verdicts import Skip, expect, is_list, show


def _one_step_episode(probe: Probe) -> tuple[list[Row], list[Row]]:
    """Return the ending step, and the autoreset after it, in the default mode."""
    batch = probe.start(limit=1)
    rows = batch.finish_episodes(), batch.step()
    batch.close()
    return rows


@check("7.3", "same_step")
def same_step_resets_in_the_ending_step(probe: Probe) -> None:
    ends, starts = _one_step_episode(probe)
    batch = probe.start(limit=1, autoreset="same_step")
    expected = [end._replace(obs=start.obs) for end, start in zip(ends, starts, strict=True)]
    expect_rows(batch.step(), expected, "the ending step's reward and flags with the reset's observation")
    batch.finish_episodes()


@check("7.3", "same_step")
def same_step_keeps_the_final_observation(probe: Probe) -> None:
    ends = _one_step_episode(probe)[0]
    batch = probe.start(limit=1, autoreset="same_step")
    for row, end in zip(batch.step(), ends, strict=True):
        final_obs, final_info = row.info.get("final_obs"), row.info.get("final_info")
        fits = final_obs is not None and isinstance(final_info, dict) and final_info.keys() >= end.info.keys()
        expect(fits, "an info with `final_obs`, and the ending step's info as `final_info`", row.info)
        final, expected = (spaces.stack(batch.observation_space, [obs]) for obs in (final_obs, end.obs))
        expect(same(final, expected), f"the last observation as `final_obs`: {show(end.obs)}", final_obs)


@check("7.3", "disabled")
def disabled_needs_a_reset_after_an_episode(probe: Probe) -> None:
    batch = probe.start(limit=1, autoreset="disabled")
    ends = batch.finish_episodes()
    batch.ask("step", actions=batch.actions()).refused("needs_reset")
    batch.reset()
    expect_rows(batch.step(), ends, "what the first episode gave")


@check("7.3", "freeze")
def freeze_repeats_the_last_observation(probe: Probe) -> None:
    batch = probe.start(limit=1, autoreset="freeze")
    ends = batch.finish_episodes()
    for _ in range(2):
        rows = batch.step()
        expect_rows(rows, [Row(end.obs, 0.0, False, False, {}) for end in ends], "a frozen env")
        for row in rows:
            expect(same(row.info, {"frozen": True}), "the info {'frozen': True}", row.info)
    batch.reset()
    expect_rows(batch.step(), ends, "what the first episode gave")


@check("7.3", "info_steps")
def info_steps_done_keeps_only_ending_infos(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start(info_steps="done")
    for expected in reference[1:]:
        for row, full in zip(batch.step(), expected, strict=True):
            keys = list(full.info) if full.done else []
            expect(row.info.keys() == set(keys), f"at step {batch.t}, an info with the keys {keys}", row.info)
    batch.close()
    probe.new_batch().open(info_steps="never").refused("bad_request", "unsupported", to="`info_steps` never")


@check("7.11", "threads")
def threads_give_the_same_rollout(probe: Probe) -> None:
    probe.follow("what one thread gives", threads=2).close()
    probe.refuses_open("bad_request", "threads", 0)


@check("7.11", "native")
def native_batch_steps_and_repeats(probe: Probe) -> None:
    batch = probe.new_batch()
    reply = batch.open(native=True)
    if reply.code in ("unsupported", "not_allowed"):
        raise Skip(f"the env has no native form here: {reply['error']['message']}")
    without = reply.ok()["without"]
    expect(without is None or is_list(without, str), "`without` as a list of strings", without)
    first = batch.reset() + batch.step()
    expect_rows(batch.reset() + batch.step(), first, "what that seed gave before")
    if "subsets" in (without or ()) and batch.n > 1:
        batch.ask("step", envs=[0], actions=batch.actions([0])).refused("unsupported", to="`envs`")


@check("7.17", "vector_rewards")
def vector_rewards_come_only_when_asked_for(probe: Probe) -> None:
    batch = probe.start(vector_rewards=True)
    rows = batch.step()
    shape, rewards = batch.opened["reward_shape"], batch.last_reply["rewards"]
    expect(shape is None or is_list(shape, int), "`reward_shape` as a list of sizes", shape)
    batch.close()
    plain = probe.start(vector_rewards=None)
    if rewards[0].size > 1:
        plain.ask("step", actions=plain.actions()).refused("env_error", to="a vector that was not asked for")
    elif rewards.ndim == 1:
        expect_rows(plain.step(), rows, "what it gives with `vector_rewards`")
