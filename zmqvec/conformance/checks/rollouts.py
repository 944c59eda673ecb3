"""Steps whose actions a client's model chooses (7.21)."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from zmqvec.conformance import spaces
from zmqvec.conformance.connection import Reply
from zmqvec.conformance.models import Model, name_of
from zmqvec.conformance.probe import EPISODE_STEPS, ROLLOUT_STEPS, SEEDS, Batch, Probe, check, expect_rows
from zmqvec.conformance.spaces import Space
from zmqvec.conformance.values import pack, same
from zmqvec.conformance.verdicts import Failure, Skip, Words, expect, is_array, is_list, show

_MOST_STEPS = 1 << 20
_PROGRESS_SECONDS, _LONG_SECONDS = 0.01, 0.25
_UNDISTURBED = "what it gives when no `rollout` was refused"
_FLAGS = ("terminations", "truncations")


def _model(batch: Batch, **options: Any) -> Model:
    return Model(batch.observation_space, batch.action_space, **options)


def _by_step(space: Space, columns: Any, count: int, name: str) -> list[Any]:
    """Take the further first axis off some columns."""
    leaves = spaces.by_path(space, columns)
    for leaf in leaves.values():
        has_axis = type(leaf) is list or np.ndim(leaf) > 0
        expect(has_axis and len(leaf) == count, f"`{name}` with a first axis of {count}", leaf)
    return [spaces.nest(space, {path: leaf[t] for path, leaf in leaves.items()}) for t in range(count)]


def _expect_same(received: Any, expected: Any, what: str) -> None:
    expect(same(received, expected), f"{what}: {show(expected)}", received)


class _Rollout:
    """One good rollout, with the form of its reply checked. Indexing gives a field.

    Attributes:
        first_obs: Each env's observation before the first step.
        rows, played: For each step, its rows, and the actions that the envs should have got.
        done: For each step and env, whether an episode ended.
    """

    def __init__(self, batch: Batch, model: Model, steps: int, /, **fields: Any) -> None:
        self.reply = reply = batch.ask("rollout", **{"steps": steps, "model": bytes(model), **fields}).ok()
        n = len(fields.get("envs") or range(batch.n))
        each = (n, len(batch.opened["metadata"]["agents"])) if fields.get("agents") else (n,)
        forms = {"valid": ("bool", steps, *each), "returns": ("float64", n), "lengths": ("int64", n)}
        for name, (dtype, *shape) in (forms | dict.fromkeys(_FLAGS, ("bool", steps, n))).items():
            expect(is_array(reply[name], dtype, *shape), f"`{name}` as {dtype}{shape}", reply[name])
        _expect_arrays(reply, "outputs", model.outputs, (steps, *each))
        _expect_arrays(reply, "state", model.states, each)
        _expect_arrays(reply, "next_state", model.states, each)
        rewards, infos, seconds = reply["rewards"], reply["infos"], reply["seconds"]
        expect(np.shape(rewards)[:2] == (steps, n), f"`rewards` as float64{[steps, n]}", rewards)
        expect(infos is None or (type(infos) is list and len(infos) == steps), f"{steps} `infos`", infos)
        expect(
            seconds is None or (type(seconds) in (int, float) and seconds >= 0), "valid `seconds`", seconds
        )
        first, *later = _by_step(batch.observation_space, reply["obs"], steps + 1, "obs")
        self.first_obs = spaces.split(batch.observation_space, first, n)
        columns = {name: reply[name] for name in ("rewards", *_FLAGS)} | {"obs": later}
        columns["infos"] = infos or [None] * steps
        self.rows = [batch.rows({name: own[t] for name, own in columns.items()}, n) for t in range(steps)]
        self.played = _by_step(
            batch.action_space, _clipped(batch, reply["actions"], steps, n), steps, "actions"
        )
        self.done = reply["terminations"] | reply["truncations"]

    def __getitem__(self, name: str) -> Any:
        return self.reply[name]

    @property
    def draws(self) -> np.ndarray:
        return self["outputs"]["draw"]

    def expect_steps_of(self, other: _Rollout, first: int, why: str) -> None:
        """Expect the valid steps' outputs, and all steps' results, that `other` has from step `first` on."""
        steps = slice(first, first + len(self.rows))
        _expect_same(self["valid"], other["valid"][steps], f"`valid` {why}")
        for name, values in self["outputs"].items():
            expected = other["outputs"][name][steps][self["valid"]]
            _expect_same(values[self["valid"]], expected, f"the output `{name}` {why}")
        for rows, expected in zip(self.rows, other.rows[steps], strict=True):
            expect_rows(rows, expected, f"the result {why}")


def _expect_arrays(
    reply: Reply, field: str, shapes: dict[str, tuple[int, ...]], axes: tuple[int, ...]
) -> None:
    arrays = reply[field]
    expect(isinstance(arrays, dict) and arrays.keys() == shapes.keys(), f"`{field}` with {[*shapes]}", arrays)
    for name, shape in shapes.items():
        fits = is_array(arrays[name], "float32", *axes, *shape)
        expect(fits, f"`{name}` in `{field}` as float32{[*axes, *shape]}", arrays[name])


def _clipped(batch: Batch, actions: Any, steps: int, n: int) -> Any:
    """Check a reply's `actions`, and return them as the envs should have got them."""
    space, clipped = batch.action_space, {}
    sampled, layouts = spaces.by_path(space, actions), spaces.leaves(space)
    for path, leaf in spaces.leaf_spaces(space).items():
        dtype, shape = layouts[path] or (np.dtype(object), ())
        is_box, own = leaf["type"] == "Box", sampled[path]
        given = "int64" if is_box and dtype.kind != "f" else dtype
        expect(is_array(own, given, steps, n, *shape), f"`actions` as {given}{[steps, n, *shape]}", own)
        clipped[path] = np.clip(own, leaf["low"], leaf["high"]).astype(dtype) if is_box else own
    return spaces.nest(space, clipped)


def _expect_as_step(probe: Probe, mode: str) -> None:
    """Expect of a rollout what `step` gives for its actions, and the `valid` and state of that mode."""
    batch = probe.start(autoreset=mode)
    rollout = _Rollout(batch, _model(batch, state="h"), ROLLOUT_STEPS)
    batch.close()
    batch = probe.open(autoreset=mode)
    _expect_same(rollout.first_obs, [row.obs for row in batch.reset()], "`obs` to start with the reset's")
    idle, age = np.zeros(batch.n, bool), np.zeros(batch.n)
    for t, (rows, actions, done) in enumerate(zip(rollout.rows, rollout.played, rollout.done, strict=True)):
        expected = batch.step(actions=actions)
        expect_rows(rows, expected, f"at step {t}, what `step` gives for these actions, clipped")
        if rollout["infos"] is not None:
            keys = [[{*row.info} for row in each] for each in (rows, expected)]
            _expect_same(keys[0], keys[1], f"at step {t}, infos with the keys that `step` gives")
        _expect_same(rollout["valid"][t], ~idle, f"at step {t}, `valid` to be false only for done envs")
        ages = rollout["outputs"]["age"][t][~idle]
        _expect_same(ages, age[~idle], f"at step {t}, a state that began as zeros with its episode")
        age = np.where(done | idle, 0, age + 1)
        idle = {"next_step": done, "same_step": idle, "freeze": idle | done}[mode]


@check("7.21")
def rollout_is_refused_unless_listed(probe: Probe) -> None:
    if probe.has("rollout"):
        raise Skip("the worker lists rollout")
    reference, batch = probe.reference(), probe.start()
    reply = batch.ask("rollout", steps=1, model=bytes(_model(batch))).refused("not_allowed", "unknown_op")
    batch.next_id -= reply.code == "unknown_op"
    batch.follow(reference, _UNDISTURBED, 1)


@check("7.21", "rollout")
def rollout_gives_the_model_each_observation(probe: Probe) -> None:
    batch = probe.start()
    rollout = _Rollout(batch, model := _model(batch), ROLLOUT_STEPS)
    obs, valid = spaces.by_path(batch.observation_space, rollout["obs"]), rollout["valid"]
    for path, places in model.seen.items():
        expected = obs[path][:-1].reshape(*valid.shape, -1)[valid][:, places].astype(np.float32)
        seen = rollout["outputs"][name_of("seen", path)][valid]
        _expect_same(seen, expected, f"the model's `{name_of('obs', path)}` in step t to be `obs[t]`")


@check("7.21", "rollout")
def rollout_equals_step(probe: Probe) -> None:
    _expect_as_step(probe, "next_step")


@check("7.21", "same_step", "rollout")
def rollout_equals_step_in_mode_same_step(probe: Probe) -> None:
    _expect_as_step(probe, "same_step")


@check("7.21", "freeze", "rollout")
def rollout_equals_step_for_frozen_envs(probe: Probe) -> None:
    _expect_as_step(probe, "freeze")


@check("7.21", "rollout")
def rollout_takes_up_the_episodes_of_step(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.open()
    for steps in (EPISODE_STEPS - 1, EPISODE_STEPS):  # In an episode, and at its end.
        batch.reset()
        returns, lengths, idle = np.zeros(batch.n), np.zeros(batch.n), np.zeros(batch.n, bool)
        for _ in range(steps):
            for env, row in enumerate(batch.step()):
                returns[env] = 0 if row.done else returns[env] + np.sum(row.reward)
                lengths[env] = 0 if row.done or idle[env] else lengths[env] + 1
                idle[env] = row.done
        rollout = _Rollout(batch, _model(batch), 1)
        _expect_same(rollout.first_obs, [row.obs for row in reference[steps]], "`obs` to start with the last")
        _expect_same(rollout["valid"][0], ~idle, "`valid` to be false only for done envs")
        _expect_same(rollout["lengths"], lengths, "`lengths` of the episodes so far")
        close = np.allclose(rollout["returns"], returns, equal_nan=True)
        expect(close, f"`returns` of the episodes so far: {show(returns)}", rollout["returns"])


@check("7.21", "rollout")
def rollout_samples_by_the_seed_and_the_count(probe: Probe) -> None:
    batch, steps = probe.start(), ROLLOUT_STEPS
    model = _model(batch)
    first = _Rollout(batch, model, steps)
    draws = first.draws[first["valid"]]
    fresh = (
        len({*draws.tolist()}) >= len(draws) - 1 and draws.min() >= 0 and draws.max() < 1
    )  # One by chance.
    expect(fresh, "a new number from 0 to 1 for each env and step", draws)
    batch.reset()
    _Rollout(batch, model, steps).expect_steps_of(first, 0, "as after that seed before")
    batch.reset(seeds=SEEDS[: batch.n][::-1])
    _expect_same(_Rollout(batch, model, 1).draws[0], first.draws[0, ::-1], "that seed's draws in any row")
    batch.reset()
    _Rollout(batch, model, 1)
    batch.step()
    batch.reset(seeds=None)
    valid, why = first["valid"][1], "the second draws, as neither `step` nor a reset with no seed counts"
    _expect_same(_Rollout(batch, model, 1).draws[0, valid], first.draws[1, valid], why)


@check("7.21", "rollout")
def rollout_in_two_parts_equals_one(probe: Probe) -> None:
    batch = probe.start()
    whole = _Rollout(batch, model := _model(batch, state="h"), ROLLOUT_STEPS)
    for cut in (EPISODE_STEPS - 1, EPISODE_STEPS):  # In an episode, and at its end.
        batch.reset()
        _Rollout(batch, model, cut)
        _Rollout(batch, model, ROLLOUT_STEPS - cut).expect_steps_of(whole, cut, "as in one longer rollout")


@check("7.21", "rollout")
def rollout_keeps_the_state_with_its_episode(probe: Probe) -> None:
    batch = probe.start(limit=ROLLOUT_STEPS)
    model, other, running = _model(batch, state="h"), _model(batch, state="g"), np.ones(batch.n, bool)

    def expect_age(own: Model, age: int, why: str) -> None:
        rollout, [name] = _Rollout(batch, own, 1), own.states
        running[rollout.done[0]] = False
        for field, value in (("state", age), ("next_state", age + 1)):
            expected = np.full(running.sum(), value)
            _expect_same(rollout[field][name][running], expected, f"`{field}` of a count that {why}")

    expect_age(model, 0, "starts at zero")
    expect_age(model, 1, "the rollout before left")
    running[[row.done for row in batch.step()]] = False
    expect_age(model, 2, "`step` leaves alone")
    expect_age(other, 0, "a model with other states starts anew")
    batch.reset(seeds=None)
    running[:] = True
    expect_age(other, 0, "`reset` starts anew")


@check("7.21", "rollout")
def rollout_keeps_the_last_two_models(probe: Probe) -> None:
    batch = probe.start()

    def expect_model(model_id: int | None, tag: int, *, send: bool = False) -> None:
        model = _model(batch).constant_output("tag", tag)
        batch.reset()
        rollout = _Rollout(batch, model, 1, model_id=model_id, model=bytes(model) if send else None)
        what = f"the output of the model last sent with `model_id` {show(model_id)}"
        _expect_same(rollout["outputs"]["tag"][0], np.full(batch.n, tag), what)

    batch.ask("rollout", steps=1).refused("bad_request", to="no `model` in the first request")
    expect_model(None, 1, send=True)
    expect_model(2**64 - 1, 2, send=True)
    expect_model(None, 1)
    expect_model(0, 3, send=True)
    expect_model(None, 1)  # It was sent before the second, but named after it.
    expect_model(0, 4, send=True)
    expect_model(0, 4)
    batch.ask("rollout", steps=1, model_id=7).refused("bad_request", to="a `model_id` that was never sent")


@check("7.21", "subsets", "rollout")
def rollout_steps_only_its_envs(probe: Probe) -> None:
    probe.need_rows()
    batch = probe.start()
    whole = _Rollout(batch, model := _model(batch, state="h"), ROLLOUT_STEPS)
    batch.reset()
    for envs in ([*range(batch.n - 1, 0, -1)], [0]):
        part = _Rollout(batch, model, ROLLOUT_STEPS, envs=envs)
        for rows, expected in zip(part.rows, whole.rows, strict=True):
            expect_rows(rows, [expected[env] for env in envs], f"with `envs` {envs}, what it gives among all")
        _expect_same(
            part.draws[0], whole.draws[0, envs], f"with `envs` {envs}, the draws that they have among all"
        )
    batch.refuses("rollout", "envs", [], [0, 0], [batch.n], steps=1)


@check("7.21", "snapshots", "rollout")
def rollout_goes_on_after_a_load(probe: Probe) -> None:
    batch = probe.start()
    _Rollout(batch, model := _model(batch, state="h"), 1)
    saved = batch.ask("snapshot")
    if saved.code == "unsupported":
        raise Skip(f"this env has no snapshots: {saved['error']['message']}")
    expected = _Rollout(batch, model, ROLLOUT_STEPS)
    batch.reset(seeds=[5] * batch.n)
    batch.ask("load", snapshots=saved.ok()["snapshots"], parts=saved["parts"] or []).ok()
    _Rollout(batch, model, ROLLOUT_STEPS).expect_steps_of(expected, 0, "as it was after the snapshot")


@check("7.21", "restore", "rollout")
def rollout_marks_a_lost_step_as_not_valid(probe: Probe) -> None:
    old, batch = probe.reference()[1], probe.open()
    obs = spaces.stack(batch.observation_space, [row.obs for row in old])
    batch.ask("restore", states=["running"] * batch.n, seeds=SEEDS[: batch.n], obs=obs).ok()
    valid, expected = _Rollout(batch, _model(batch), 3)["valid"], [[False], [False], [True]]
    _expect_same(valid, np.tile(expected, batch.n), "`valid` to be false in the lost step and the reset")


@check("7.21", "rollout")
def rollout_gives_each_agent_a_row(probe: Probe) -> None:
    batch = probe.start()
    if "turn_based" not in (metadata := batch.opened["metadata"] or {}):
        batch.refuses("rollout", "agents", True, steps=1, model=bytes(_model(batch)))
        return
    seen, chosen = (dict(each["spaces"]) for each in (batch.observation_space, batch.action_space))
    first, *others = metadata["agents"]
    if not all(same([seen[first], chosen[first]], [seen[agent], chosen[agent]]) for agent in others):
        raise Skip("the game's agents have different spaces")
    infos = [batch.last_reply["infos"]]
    rollout = _Rollout(batch, Model(seen[first], chosen[first], state="h"), ROLLOUT_STEPS, agents=True)
    infos += (rollout["infos"] or [])[:-1]
    for t, own in enumerate(infos):
        active = np.array([info["agent_active"] for info in spaces.split_infos(own, batch.n)])
        expected = active & ~rollout.done[t - 1][:, None] if t else active
        _expect_same(rollout["valid"][t], expected, f"at step {t}, `valid` only for the agents that act")


def _timed(batch: Batch, steps: int, progress: float) -> tuple[int, float]:
    """Return how many messages of progress a rollout caused, and how long it took."""
    started, count = time.monotonic(), 0
    batch.link.send(pack(batch.request("rollout", steps=steps, progress=progress)))
    while (message := batch.link.receive("`rollout`"))["op"] == "progress":
        count += 1
        fits = message["batch"] == batch.id and message["id"] is None
        expect(fits, "`progress` with the request's `batch`, and no `id`", message.header)
        expect(count <= steps, "at most one `progress` for each step", Words(f"{count} in {steps} steps"))
    if steps > 1 and message.code in ("bad_request", "too_large"):
        raise Skip("a rollout that is long enough does not fit in a message")
    message.ok()
    return count, time.monotonic() - started


@check("7.21", "rollout")
def rollout_reports_progress(probe: Probe) -> None:
    batch = probe.start()
    _Rollout(batch, _model(batch), 1)
    steps, long_ones, round_trip = 8, 0, _timed(batch, 1, _PROGRESS_SECONDS)[1]
    while long_ones < 2:  # One may have been long only because a machine stalled.
        if (steps := steps * 2) > _MOST_STEPS:
            raise Skip("the longest rollout is too quick for any progress")
        count, seconds = _timed(batch, steps, _PROGRESS_SECONDS)
        if count >= 4:
            count, _ = _timed(batch, 2 * steps, 3600)
            expect(not count, "no `progress` before its time has passed", Words(f"{count} such messages"))
            return
        long_ones += seconds > round_trip + _LONG_SECONDS
    received = Words(f"{count} such messages in {steps} steps and {seconds:.2f} s")
    raise Failure(f"`progress` every {_PROGRESS_SECONDS} s", received)


@check("7.21", "rollout")
def rollout_refuses_bad_fields_and_takes_no_step(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.open()
    good: dict[str, Any] = {"steps": 1, "model": bytes(_model(batch))}
    batch.ask("rollout", **good).refused("needs_reset", to="new envs")
    batch.reset()
    batch.refuses("rollout", "steps", None, 0, _MOST_STEPS + 1, 1.0, **good)
    batch.refuses("rollout", "model", "text", b"", b"not ONNX", good["model"][:50], **good)
    batch.refuses("rollout", "model_id", "1", **good)
    batch.refuses("rollout", "progress", "1", **good)
    batch.follow(reference, _UNDISTURBED)


@check("7.21", "rollout")
def rollout_refuses_bad_models_and_takes_no_step(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    observations, actions = batch.observation_space, batch.action_space
    other: Space = {"type": "Dict", "spaces": [["no_such_part", {"type": "Discrete", "n": 2}]]}
    path = next(iter(_model(batch).seen))
    wider: Space = {"type": "MultiBinary", "n": [2, *(spaces.leaves(observations)[path] or ((), ()))[1]]}
    for key in reversed(path):
        wider = {"type": "Dict", "spaces": [[key, wider]]}
    misfits = {
        "an input that the space lacks": Model(other, actions),
        "an input of another shape": Model(wider, actions),
        "other actions": Model(observations, other),
    }
    for what, model in misfits.items():
        batch.ask("rollout", steps=1, model=bytes(model)).refused("bad_request", to=f"a model with {what}")
    model = _model(batch)
    model.output("odd", model.node("NoSuchOp", "draw"))
    batch.ask("rollout", steps=1, model=bytes(model)).refused(
        "not_allowed", "unsupported", to="an unknown op"
    )
    batch.follow(reference, _UNDISTURBED)


@check("7.21", "rollout")
def rollout_refuses_a_reply_past_the_limit_and_takes_no_step(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start()
    shape = (probe.hello["limits"]["max_message_bytes"] // (4 * _MOST_STEPS) + 1,)
    if shape[0] > 1 << 16:
        raise Skip("the worker's `max_message_bytes` is too large to pass")
    model = _model(batch)
    model.output("wide", model.uniform(shape), shape)
    batch.ask("rollout", steps=_MOST_STEPS, model=bytes(model)).refused("bad_request", to="too many steps")
    batch.follow(reference, _UNDISTURBED)


@check("7.21", "disabled", "rollout")
def rollout_in_mode_disabled_gets_unsupported(probe: Probe) -> None:
    reference, batch = probe.reference(), probe.start(autoreset="disabled")
    batch.ask("rollout", steps=1, model=bytes(_model(batch))).refused("unsupported")
    batch.follow(reference, _UNDISTURBED, 1)


@check("7.21", "rollout")
def rollout_fails_on_nan_or_a_wrong_action_in_a_valid_step(probe: Probe) -> None:
    batch = probe.start(limit=1)
    models = {"NaN": _model(batch).constant_output("value", math.nan)}
    if any(leaf["type"] != "Box" for leaf in spaces.leaf_spaces(batch.action_space).values()):
        models["an action outside its space"] = _model(batch, action_offset=-(1 << 20))
    for what, model in models.items():
        batch.finish_episodes()
        _Rollout(batch, model, 1)  # This step only resets.
        envs = batch.ask("rollout", steps=1).refused("env_error", to=what)["error"].get("envs")
        named = is_list(envs, int) and envs and {*envs} <= {*range(batch.n)}
        expect(named, "`envs` with the numbers of the envs that it failed for", envs, "6")
        batch.reset()
