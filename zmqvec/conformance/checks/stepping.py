"""`reset`, `step` and `render`: seeding, autoreset and bad input."""

from __future__ import annotations

from functools import partial

import msgpack
import numpy as np

from zmqvec.conformance import spaces
from zmqvec.conformance.probe import EPISODE_STEPS, SEEDS, Probe, check, expect_rows
from zmqvec.conformance.values import ARRAY, array_head, same
from zmqvec.conformance.verdicts import Skip, expect


@check("5.3")
def reset_gives_observations_in_the_space(probe: Probe) -> None:
    probe.open().reset(seeds=None)


@check("5.4")
def step_gives_observations_rewards_and_flags(probe: Probe) -> None:
    batch = probe.start()
    batch.step()
    seconds = batch.last_reply["seconds"]
    expect(seconds is None or (type(seconds) in (int, float) and seconds >= 0), "valid `seconds`", seconds)


@check("5.3")
def same_seeds_give_the_same_rollout(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.open()
    expect_rows(batch.reset(), reference[0], "what another batch gave for that seed")
    batch.follow(reference, "what another batch gave for that seed and those actions", len(reference))


@check("5.3")
def seeding_again_starts_over(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    batch.step()
    expect_rows(batch.reset(), reference[0], "what the first reset with that seed gave")
    batch.follow(reference, "what followed the first reset with that seed")


@check("5.3")
def results_do_not_depend_on_the_row(probe: Probe) -> None:
    probe.need_rows()
    reference, batch = probe.reference(), probe.open()
    order = list(reversed(range(batch.n)))
    why = "what that seed gave in another row"
    expect_rows(batch.reset(seeds=[SEEDS[env] for env in order]), reference[0][::-1], why)
    for expected in reference[1:]:
        expect_rows(batch.step(actions=batch.actions(order)), expected[::-1], why)


@check("5.3")
def results_do_not_depend_on_the_batch_size(probe: Probe) -> None:
    probe.need_rows()
    reference, batch = probe.reference(), probe.start(num_envs=1)
    batch.follow([rows[:1] for rows in reference], "what that seed gave in a larger batch")


@check("5.3")
def batches_do_not_disturb_each_other(probe: Probe) -> None:
    if min(probe.hello["limits"]["max_batches"], probe.hello["limits"]["max_envs"]) < 2:
        raise Skip("the worker has room for only one batch")
    reference = [rows[:1] for rows in probe.reference()]
    batch, other = probe.start(num_envs=1), probe.open(num_envs=1)
    other.reset(seeds=[99])
    for _ in range(EPISODE_STEPS + 1):
        other.step()
        batch.follow(reference, "what it gives with no other batch open", 1)
    other.close()
    batch.follow(reference, "what it gives when no other batch is closed", 1)


@check("5.3")
def nil_seed_goes_on_with_the_stream(probe: Probe) -> None:
    batch = probe.start()
    expected = batch.reset(seeds=None)
    batch.reset()
    expect_rows(batch.reset(seeds=[None] * batch.n), expected, "what last followed that seed")


@check("5.3")
def nil_seed_does_not_seed_again(probe: Probe) -> None:
    probe.need_rows()
    first, *others = probe.reference()[0]
    if all(same(first.obs, other.obs) for other in others):
        raise Skip("the env starts the same for every seed")
    batch = probe.start()
    # An env with few start states may repeat one, but not in every row eight times over.
    starts = [[row.obs for row in batch.reset(seeds=None)] for _ in range(8)]
    expect(not all(same(starts[0], later) for later in starts[1:]), "unseeded resets that differ", starts)


@check("5.3")
def seeds_may_have_64_bits(probe: Probe) -> None:
    batch = probe.open()
    seeds = [2**64 - 1, 2**63, 0][: batch.n]
    first = batch.reset(seeds=seeds)
    expect_rows(batch.reset(seeds=seeds), first, "what that seed gave before")


@check("5.3")
def reset_takes_options_for_each_row(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.open()
    expect_rows(batch.reset(options=[None] * batch.n), reference[0], "what that seed gave with no options")
    batch.reset(options=[{}] * batch.n)


@check("5.3")
def reset_refuses_bad_seeds(probe: Probe) -> None:
    n = probe.n
    probe.start().refuses("reset", "seeds", 7, [1] * (n + 1), [1] * (n - 1), [-1] * n, ["1"] * n, [0.5] * n)


@check("5.3")
def reset_refuses_bad_options(probe: Probe) -> None:
    probe.start().refuses("reset", "options", {}, [None] * (probe.n + 1), [7] * probe.n)


@check("4.3")
def step_before_reset_gets_needs_reset(probe: Probe) -> None:
    batch = probe.open()
    batch.ask("step", actions=batch.actions()).refused("needs_reset")


@check("5.2")
def max_episode_steps_truncates_and_does_not_terminate(probe: Probe) -> None:
    expected = [row._replace(truncated=True) for row in probe.reference()[1]]
    # Where the env terminates at that very step, either value of `truncated` will do.
    rows = [row._replace(truncated=row.done) for row in probe.start(limit=1).step()]
    expect_rows(rows, expected, "the first step of a longer episode, but truncated")


@check("5.2")
def max_episode_steps_counts_in_each_episode(probe: Probe) -> None:
    for env, rows in enumerate(zip(*probe.reference()[1:], strict=True)):
        steps = 0
        for row in rows:
            steps += 1
            expect(row.done or steps < EPISODE_STEPS, f"env {env} to end at step {EPISODE_STEPS}", row.result)
            if row.done:
                steps = -1  # The next step only resets.


@check("5.2")
def kwargs_list_gives_each_env_its_own(probe: Probe) -> None:
    probe.need_rows()
    reference = probe.reference()
    limits = [1] + [EPISODE_STEPS] * (probe.n - 1)
    first, *others = rows = probe.start(kwargs=[{"max_episode_steps": limit} for limit in limits]).step()
    expect(first.done, "the end of the episode in row 0, whose `max_episode_steps` is 1", rows[0].result)
    expect_rows([first, *others], [first, *reference[1][1:]], "the first step of a longer episode")


@check("4.3")
def autoreset_gives_reward_0_and_no_flags(probe: Probe) -> None:
    batch = probe.start(limit=1)
    for _ in range(2):
        batch.finish_episodes()
        for row in batch.step():
            expect(row.reward == 0 and not row.done, "reward 0 and no flags after an episode", row.result)


@check("4.3")
def autoreset_is_a_reset_with_no_seed(probe: Probe) -> None:
    batch = probe.start(limit=1)
    batch.finish_episodes()
    expected = batch.reset(seeds=None)
    batch.reset()
    batch.finish_episodes()
    expect_rows(batch.step(), expected, "what a `reset` with no seed gave at that point")


@check("4.3")
def autoreset_ignores_the_action(probe: Probe) -> None:
    batch, outcomes = probe.open(limit=1), []
    for t in range(100, 104):
        batch.reset()
        batch.finish_episodes()
        outcomes.append(batch.step(actions=batch.actions(t=t)) + batch.step())
        expect_rows(outcomes[-1], outcomes[0], "what it gave when the ignored action was another")


@check("4.3")
def reset_cancels_a_pending_autoreset(probe: Probe) -> None:
    batch = probe.start(limit=1)
    expected = batch.finish_episodes()
    batch.reset()
    expect_rows(batch.step(), expected, "the first step of the episode that `reset` began")


@check("5.4")
def step_refuses_missing_actions(probe: Probe) -> None:
    probe.start().refuses("step", "actions", None, "left", 1)


@check("5.4")
def step_refuses_the_wrong_number_of_rows(probe: Probe) -> None:
    batch = probe.start()
    batch.refuses("step", "actions", batch.actions(range(batch.n + 1)), batch.actions(range(batch.n - 1)))


@check("5.4")
def step_refuses_the_wrong_dtype_or_shape(probe: Probe) -> None:
    if probe.has("raw_actions"):
        raise Skip("the worker lists raw_actions")
    batch = probe.start()
    changed = partial(spaces.map_arrays, batch.actions())
    batch.refuses("step", "actions", changed(lambda each: each.astype("i8" if each.dtype == "f8" else "f8")))
    batch.refuses("step", "actions", changed(lambda array: array[..., None]), changed(np.ndarray.tolist))


@check("2.1")
def step_refuses_malformed_arrays(probe: Probe) -> None:
    batch = probe.start()
    payloads = {
        "a byte too few": lambda array: array_head(array) + array.tobytes()[:-1],
        "a byte too many": lambda array: array_head(array) + array.tobytes() + b"\0",
        "the kind O": lambda array: b"O" + array_head(array)[1:] + array.tobytes(),
        "half a head": lambda array: array_head(array)[:4],
        "sizes whose product is 2^64": lambda array: b"u\1\4" + b"\0\0\1\0" * 4,
    }
    for what, payload in payloads.items():
        actions = spaces.map_arrays(batch.actions(), lambda a: msgpack.ExtType(ARRAY, payload(a)))  # noqa: B023
        batch.ask("step", actions=actions).refused("bad_request", to=f"an array with {what}")


@check("2")
def unknown_extensions_are_refused(probe: Probe) -> None:
    batch = probe.start()
    for code in (42, 100):
        actions = msgpack.ExtType(code, b"\x80\4N.")  # Python's None, pickled.
        batch.ask("step", actions=actions).refused("bad_request", to=f"`actions` of extension {code}")
        batch.ask("reset", seeds=[actions] * batch.n).refused("bad_request", to=f"seeds of extension {code}")


@check("5")
def bad_request_changes_nothing(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    batch.step()
    batch.ask("reset", seeds=[5] * (batch.n - 1) + [-1]).refused("bad_request", to="a last seed of -1")
    batch.ask("step", actions=batch.actions(range(batch.n + 1))).refused("bad_request", to="a row too many")
    batch.follow(reference, "what it gives with no bad request before it")


@check("5.5")
def render_with_no_mode_gives_a_value_for_each_env(probe: Probe) -> None:
    batch = probe.start()
    if batch.opened["render_mode"] is not None:
        raise Skip("the env has a render_mode of its own")
    frames = batch.ask("render").ok()["frames"]
    expect(type(frames) is list and len(frames) == batch.n, f"`frames` as a list of {batch.n}", frames)


@check("5.5")
def render_before_reset_leaves_envs_new(probe: Probe) -> None:
    batch = probe.open()
    reply = batch.ask("render")
    if reply.code is not None:
        reply.refused("needs_reset", "env_error")
    batch.ask("step", actions=batch.actions()).refused("needs_reset")


@check("5.5")
def render_gives_pictures_and_changes_nothing(probe: Probe) -> None:
    reference, plain = probe.reference(), probe.open()
    if "rgb_array" not in ((plain.opened["metadata"] or {}).get("render_modes") or ()):
        raise Skip("the env's metadata does not list the render mode rgb_array")
    plain.close()
    batch = probe.start(kwargs={"render_mode": "rgb_array", "max_episode_steps": EPISODE_STEPS})
    for _ in range(EPISODE_STEPS + 1):
        reply = batch.ask("render")
        if reply.code == "env_error":
            raise Skip(f"the env cannot render here: {reply['error']['message']}")
        frames = reply.ok()["frames"]
        expect(type(frames) is list and len(frames) == batch.n, f"`frames` as a list of {batch.n}", frames)
        for frame in frames:
            fits = isinstance(frame, np.ndarray) and frame.dtype == "uint8" and frame.shape[2:] == (3,)
            expect(fits, "a picture as uint8[height, width, 3]", frame)
        batch.follow(reference, "what it gives with no rendering", 1)
