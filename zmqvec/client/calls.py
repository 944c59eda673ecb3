"""The calls of the vector env: checking their arguments and order, submitting them, and shaping results."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from zmqvec.client import seeds
from zmqvec.client.express import Express
from zmqvec.client.options import Seed
from zmqvec.client.requests import Call, Part
from zmqvec.client.scheduler import Scheduler
from zmqvec.client.selection import Selection, Selector, action_columns, pick_leaf
from zmqvec.envs.attributes import STEPPING_METHODS
from zmqvec.errors import ZmqVecError
from zmqvec.protocol.forms import step_draft
from zmqvec.protocol.messages import Draft
from zmqvec.table.leaves import take

EnvIds = Sequence[int] | np.ndarray | None
ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]


class Calls:
    def __init__(self, scheduler: Scheduler, first_seeds: Sequence[int | None]) -> None:
        self._scheduler, self._spec = scheduler, scheduler.spec
        self.selector = Selector(scheduler.lanes)
        self._first_seeds = list(first_seeds)
        self.pending: Call | None = None
        self.interrupted = False  # The wait for the pending call ended early, so a reset may take its place.
        self._express: Express | None = None
        self._last_plan: Express | None = None

    def step(self, actions: Any, env_ids: EnvIds) -> Any:
        if env_ids is not None:
            return self.finish("step", None, self.submit_step, "step", actions, env_ids)
        express, scheduler, results = self._express, self._scheduler, None
        if express and not scheduler.closed and os.getpid() == scheduler.pid:
            try:
                with scheduler.interrupts:
                    try:
                        results = express.step(actions)
                    finally:
                        if express.sent:
                            self._express, self.pending = None, express.hand_over()
            except BaseException:
                if results:
                    self._express, self.pending = None, Call("step")
                    self.pending.results = results
                if self.pending:
                    self.interrupted = scheduler.troubled = True
                raise
            if results:
                return results
            if self.pending:
                return self.finish("step", None, plan_from=actions)
        return self.finish("step", None, self.submit_step, "step", actions, None, plan_from=actions)

    def recv(self, min_envs: int, timeout: float | None) -> Any:
        scheduler = self._scheduler
        self._check_usable()
        if min_envs < 0 or (timeout is not None and not timeout >= 0):
            raise ValueError(f"min_envs and timeout must not be negative, got {min_envs} and {timeout}")
        if self.pending and self.interrupted:
            scheduler.inbox.keep(self.pending)
            self.pending, self.interrupted = None, False
        if timeout is None and not scheduler.inbox.size:
            raise NoAsyncCallError(
                "Calling `recv` with nothing to wait for; call `send` or `send_reset` first.", "recv"
            )
        try:
            with scheduler.interrupts:
                scheduler.wait_ready(min_envs, timeout)
                results = scheduler.ready_results()
        except BaseException:
            scheduler.troubled = True
            raise
        scheduler.inbox.clear_ready()
        return results

    def _check_usable(self) -> None:
        self._express = None  # Every call but an express step comes by here.
        if self._scheduler.closed:
            raise ClosedEnvironmentError("Trying to operate on `ZmqVectorEnv`, after a call to `close()`.")
        if os.getpid() != self._scheduler.pid:
            raise ZmqVecError("this env belongs to the process that made it; make another one after the fork")

    def check_free(self, name: str, *, may_overtake: bool = False) -> None:
        self._check_usable()
        if (pending := self.pending) is None or (self.interrupted and may_overtake):
            return
        if self.interrupted and pending.name == "call":
            self.pending, self.interrupted = None, False
            return
        way_out = (
            f" Finish it with `{pending.name}_wait`, or start over with `reset`." if self.interrupted else ""
        )
        raise AlreadyPendingCallError(
            f"Calling `{name}` while waiting for a pending call to `{pending.name}` to complete.{way_out}",
            pending.name,
        )

    def finish(
        self,
        name: str,
        timeout: float | None,
        submit: Callable[..., Call] | None = None,
        *args: Any,
        plan_from: Any = None,
    ) -> Any:
        """Submit a call if told how, then wait for it. It stays pending until it returns or fails.

        Args:
            plan_from: The actions of a step of all envs, if more like it are to go by `Express`.
        """
        scheduler, call = self._scheduler, None
        try:
            with scheduler.interrupts:
                if submit:
                    self.pending = submit(*args)
                else:
                    self._check_usable()
                    if self.pending is None or self.pending.name != name:
                        raise NoAsyncCallError(
                            f"Calling `{name}_wait` without any prior call to `{name}_async`.", name
                        )
                call = self.pending
                scheduler.wait(call, timeout)
                results = call.results or self._collect(call)
                if plan_from is not None:
                    self._express = Express.plan(
                        scheduler, self.selector.all, plan_from, call, self._last_plan
                    )
                    self._last_plan = self._express or self._last_plan
        except BaseException:
            self._express = None
            if call:
                scheduler.troubled = True
                self.pending, self.interrupted = (None, False) if call.inbox else (call, True)
            raise
        self.pending, self.interrupted = None, False
        if name == "reset" and not scheduler.inbox.size and len(results[1]) == len(self.selector.all.env_ids):
            scheduler.troubled = False
        call.requests = []  # Parts them at once, so that the slot does not wait for the collector.
        return results

    def _collect(self, call: Call) -> Any:
        if call.name == "call":
            return _per_env(call)
        if call.turns is None:
            return self._scheduler.results(call)
        requests, layout = call.requests, self._spec.observations
        where = [each.part.where for each in requests]
        turns = [
            self._scheduler.merged([each.result[turn] for each in requests], where, call.in_order)
            for turn in range(call.turns)
        ]
        obs, rewards, terminations, truncations, infos = zip(*turns, strict=True)
        stacked = [
            (tuple if leaf.dtype is None else np.stack)([leaf.pick(each) for each in obs])
            for leaf in layout.leaves
        ]
        return (
            layout.nest(stacked),
            np.stack(rewards),
            np.stack(terminations),
            np.stack(truncations),
            list(infos),
        )

    def submit_step(self, name: str, actions: Any, env_ids: EnvIds, *, for_recv: bool = False) -> Call:
        self.check_free(name)
        selection = self.selector.select(env_ids)
        if self._spec.sends_bytes_of(actions) and (cuts := selection.cuts(actions)):
            data = actions.tobytes()
            drafts = [step_draft(entries, data[cut]) for entries, cut in cuts]
        else:
            each = zip(selection.parts, self._split_actions(actions, selection), strict=True)
            drafts = [self._draft(part, {"op": "step", "actions": own}) for part, own in each]
        return self._scheduler.submit("step", "step", selection, drafts, for_recv=for_recv)

    def _draft(self, part: Part, fields: dict[str, Any]) -> Draft:
        if part.rows is not None:
            self._spec.require("subsets", "choosing some of a batch's envs")
            fields["envs"] = part.rows
        return self._spec.draft(fields)

    def _drafts(
        self, shared: dict[str, Any], columns: dict[str, list[Any]], selection: Selection
    ) -> list[Draft]:
        return [
            self._draft(part, shared | {name: take(column, part.pick) for name, column in columns.items()})
            for part in selection.parts
        ]

    def _split_actions(self, actions: Any, selection: Selection) -> list[Any]:
        layout = self._spec.actions
        columns = action_columns(
            layout, actions, len(selection.env_ids), raw="raw_actions" in self._spec.features
        )
        if layout.flat:
            return [take(columns[0], part.pick) for part in selection.parts]
        return [layout.as_field([take(column, part.pick) for column in columns]) for part in selection.parts]

    def submit_many(self, actions: Any, env_ids: EnvIds) -> Call:
        self.check_free("step_many")
        self._spec.require("step_many", "step_many")
        if self._spec.options.autoreset_mode == "disabled":
            raise ValueError(
                "step_many cannot go on past the end of an episode without autoreset; use 'freeze'"
            )
        selection, layout = self.selector.select(env_ids), self._spec.actions
        leaves = [pick_leaf(layout, leaf, actions) for leaf in layout.leaves]
        lengths = {
            len(leaf) if hasattr(leaf, "__len__") and getattr(leaf, "ndim", 1) != 0 else 0 for leaf in leaves
        }
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError("step_many takes actions of shape [T, num_envs, ...], with one T of at least 1")
        turns = [self._split_actions(layout.nest(turn), selection) for turn in zip(*leaves, strict=True)]
        drafts = [
            self._draft(part, {"op": "step_many", "actions": [turn[number] for turn in turns]})
            for number, part in enumerate(selection.parts)
        ]
        return self._scheduler.submit("step_many", "step", selection, drafts, turns=len(turns))

    def submit_reset(
        self, name: str, seed: Seed, options: Any, env_ids: EnvIds, *, for_recv: bool = False
    ) -> Call:
        self.check_free(name, may_overtake=True)
        selection = self.selector.select(env_ids)
        ids = selection.env_ids
        columns: dict[str, list[Any]] = {}
        if isinstance(options, Mapping) and "reset_mask" in options:
            self._spec.require("reset_mask", "options['reset_mask']")
            columns["mask"] = _checked_mask(options["reset_mask"], len(ids))
            options = {key: value for key, value in options.items() if key != "reset_mask"}
        if options is not None:
            columns["options"] = _options_per_env(options, len(ids))
        given = seeds.expand(seed, ids, big="big_seeds" in self._spec.features)
        columns["seeds"] = [
            self._first_seeds[env] if own is None else own for env, own in zip(ids, given, strict=True)
        ]
        if self.pending:
            self._scheduler.inbox.keep(self.pending)
            self.pending, self.interrupted = None, False
        drafts = self._drafts({"op": "reset"}, columns, selection)
        masks = [take(columns["mask"], part.pick) for part in selection.parts] if "mask" in columns else None
        call = self._scheduler.submit("reset", "reset", selection, drafts, masks=masks, for_recv=for_recv)
        for env, own, chosen in zip(ids, given, columns.get("mask") or [True] * len(ids), strict=True):
            if own is None and chosen:
                self._first_seeds[env] = None
        return call

    def invocation(self, kind: str, name: str | None) -> dict[str, Any]:
        self._spec.require("invoke", "using an env's attributes and methods")
        if kind != "wrappers" and not isinstance(name, str):
            raise TypeError(f"the name of an attribute must be a string, got {name!r}")
        if kind == "call" and name in STEPPING_METHODS:
            raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        return {"kind": kind, "name": name}

    def ask(
        self,
        op: str,
        name: str,
        env_ids: EnvIds,
        shared: dict[str, Any],
        columns: dict[str, list[Any]] | None = None,
    ) -> tuple[Any, ...]:
        """Make a call that steps nothing, and return its value for each env."""
        with self._scheduler.interrupts:
            self.check_free(name, may_overtake=True)
            call = self.submit_question(op, name, env_ids, shared, columns or {})
            try:
                self._scheduler.wait(call)
            except BaseException:
                self._scheduler.troubled |= call.pending > 0 or any(
                    lane.broken for lane in self._scheduler.lanes
                )
                raise
            results, call.requests = _per_env(call), []
            return results

    def submit_question(
        self, op: str, name: str, env_ids: EnvIds, shared: dict[str, Any], columns: dict[str, list[Any]]
    ) -> Call:
        selection = self.selector.select(env_ids)
        for column in columns.values():
            if len(column) != len(selection.env_ids):
                raise ValueError(
                    f"{name} got {len(column)} items for {len(selection.env_ids)} envs; give one each"
                )
        drafts = self._drafts({"op": "render" if op == "render" else "invoke", **shared}, columns, selection)
        return self._scheduler.submit(op, name, selection, drafts)


def _per_env(call: Call) -> tuple[Any, ...]:
    values = {
        at: value for each in call.requests for at, value in zip(each.part.where, each.result, strict=True)
    }
    return tuple(values[at] for at in range(len(values)))


def _options_per_env(options: Any, count: int) -> list[dict[str, Any] | None]:
    each = list(options) if isinstance(options, list | tuple) else [options] * count
    if len(each) != count:
        raise ValueError(
            f"options lists {len(each)} dicts for {count} envs; give one each, or one dict for all"
        )
    if not all(own is None or isinstance(own, Mapping) for own in each):
        raise TypeError(
            f"options must be a dict, or a list with a dict or None for each env, got {options!r}"
        )
    return [None if own is None else dict(own) for own in each]


def _checked_mask(mask: Any, count: int) -> list[bool]:
    """Gymnasium's checks, in its words, which programs and tests match."""
    name = "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (count,):
        raise ValueError(f"{name} must have shape `({count},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(
            f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}"
        )
    return mask.tolist()
