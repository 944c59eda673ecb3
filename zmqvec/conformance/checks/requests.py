"""Features that add ways to drive a batch (7.4 to 7.6)."""

from __future__ import annotations

from zmqvec.conformance.probe import Probe, check, expect_rows
from zmqvec.conformance.values import same
from zmqvec.conformance.verdicts import expect, is_list

_MISSING = "no_such_attribute"


@check("7.4", "subsets")
def subsets_follow_the_order_given(probe: Probe) -> None:
    probe.need_rows()
    reference, batch = probe.reference(), probe.open()
    envs = [batch.n - 1, 0]
    for t, expected in enumerate(reference):
        rows = batch.step(envs=envs) if t else batch.reset(envs=envs)
        expect_rows(rows, [expected[env] for env in envs], f"with `envs` {envs}, what that env gives")
    frames = batch.ask("render", envs=[0]).ok()["frames"]
    expect(type(frames) is list and len(frames) == 1, "one picture for one env", frames)


@check("7.4", "subsets")
def subsets_leave_other_envs_alone(probe: Probe) -> None:
    probe.need_rows()
    reference, batch = probe.reference(), probe.open()
    batch.reset(envs=[1])
    batch.ask("step", actions=batch.actions()).refused("needs_reset", to="a step that includes a new env")
    batch.reset(envs=[0])
    batch.step(envs=[0])
    rows = batch.step(envs=[1], actions=batch.actions([1], t=0))
    expect_rows(rows, [reference[1][1]], "the first step of env 1")


@check("7.4", "subsets")
def subsets_that_are_invalid_are_refused(probe: Probe) -> None:
    probe.start().refuses("reset", "envs", [], [0, 0], [probe.n], [-1], ["0"], 0)


@check("7.4", "reset_mask")
def reset_mask_resets_only_marked_rows(probe: Probe) -> None:
    probe.need_rows()
    reference, batch = probe.reference(), probe.start()
    batch.step()
    rows = batch.reset(mask=[True] + [False] * (batch.n - 1))
    kept = [row._replace(reward=0.0, terminated=False, truncated=False) for row in reference[1][1:]]
    expect_rows(rows, [reference[0][0], *kept], "a new start if marked, and else the last observation")
    expect(not any(row.info for row in rows[1:]), "no info in unmarked rows", [row.info for row in rows])
    batch.t = 1
    stepped = batch.step()
    expect_rows(stepped, [stepped[0], *reference[2][1:]], "the second step of an env that was not reset")


@check("7.4", "reset_mask")
def reset_mask_that_cannot_work_is_refused(probe: Probe) -> None:
    batch = probe.open()
    batch.ask("reset", mask=[True] * (batch.n + 1)).refused("bad_request", to="a mask that is too long")
    batch.ask("reset", mask=[True] * (batch.n - 1) + [False]).refused("needs_reset", to="an unmarked new env")


@check("7.5", "step_many")
def step_many_equals_single_steps(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    steps = batch.ask("step_many", actions=[batch.actions(t=t) for t in range(6)]).ok()["steps"]
    expect(is_list(steps, dict, 6), "`steps` as a list of 6 maps", steps)
    for t, step in enumerate(steps, 1):
        expect_rows(batch.rows(step, batch.n), reference[t], f"at step {t}, what `step` gives")
    batch.t = 6
    batch.follow(reference, "what follows six single steps")


@check("7.5", "step_many")
def step_many_checks_every_step_first(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    batch.refuses("step_many", "actions", [], [batch.actions(), batch.actions(range(batch.n + 1))])
    batch.follow(reference, "what it gives with no bad request before it")


@check("7.5", "step_many", "disabled")
def step_many_is_unsupported_when_disabled(probe: Probe) -> None:
    batch = probe.start(autoreset="disabled")
    batch.ask("step_many", actions=[batch.actions()]).refused("unsupported")


@check("7.6", "invoke")
def invoke_gives_one_result_per_row(probe: Probe) -> None:
    batch = probe.start()
    results = batch.ask("invoke", kind="has", name=_MISSING).ok()["results"]
    expect(same(results, [False] * batch.n), f"{batch.n} times false for a missing attribute", results)
    results = batch.ask("invoke", kind="wrappers").ok()["results"]
    fits = is_list(results, list, batch.n) and all(is_list(names, str) for names in results)
    expect(fits, f"{batch.n} lists of class names", results)


@check("7.6", "invoke")
def invoke_error_leaves_the_envs_running(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    reply = batch.ask("invoke", kind="get", name=_MISSING).refused("env_error", to="a missing attribute")
    envs = reply["error"].get("envs")
    expect(is_list(envs, int) and envs and {*envs} <= {*range(batch.n)}, "`envs` in the error", envs, "6")
    batch.follow(reference, "what it gives with no error before it")


@check("7.6", "invoke")
def invoke_refuses_private_names(probe: Probe) -> None:
    batch = probe.start()
    for name in ("_private", "__class__", "spec.id"):
        batch.ask("invoke", kind="get", name=name).refused("not_allowed", to=f"the name {name}")


@check("7.6", "invoke")
def invoke_refuses_bad_requests(probe: Probe) -> None:
    batch = probe.start()
    batch.refuses("invoke", "kind", "no_such_kind", name="x")
    batch.refuses("invoke", "kind", "get")  # With no `name`.
    batch.refuses("invoke", "name", "reset", "step", "close", kind="call")
