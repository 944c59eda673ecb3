"""ZmqVectorEnv: it checks a call, submits it, and collects the results."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv

from zmqvec.batch.invoke import STEPPING_METHODS
from zmqvec.client import seeds
from zmqvec.client.dispatcher import Dispatcher
from zmqvec.client.options import Seed
from zmqvec.client.requests import Call
from zmqvec.client.selection import Selection, Selector, action_columns, pick_leaf
from zmqvec.client.tiles import tile
from zmqvec.columns.layout import take
from zmqvec.errors import ZmqVecError

EnvIds = Sequence[int] | np.ndarray | None
ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]

_MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP}


class ZmqVectorEnv(VectorEnv):
    """Many batches of envs, on one or more workers, as one Gymnasium vector env.

    `make_vec` and `connect` build it. What it returns is writable and never changes afterwards. Wherever
    `env_ids` is given, the call acts on those envs alone, and its arguments and results follow their order.
    One thread at a time may use it.
    """

    def __init__(self, dispatcher: Dispatcher, first_seeds: Sequence[int | None] = (), **_: Any) -> None:
        if not isinstance(dispatcher, Dispatcher):
            self.closed = True
            raise TypeError("a ZmqVectorEnv comes from zmqvec.make_vec(env_fns) or zmqvec.connect(workers)")
        self._dispatcher, self._terms = dispatcher, dispatcher.terms
        self._selector = Selector(dispatcher.lanes)
        self._first_seeds = list(first_seeds)
        self._pending: Call | None = None
        self._interrupted = False  # The wait for the pending call ended early, so a reset may take its place.
        self.num_envs = len(self._selector.all.env_ids)
        spaces = self._terms.vector_spaces()
        self.single_observation_space, self.observation_space, self.single_action_space, self.action_space = (
            spaces
        )
        self.autoreset_mode = _MODES.get(self._terms.options.autoreset_mode, AutoresetMode.DISABLED)
        self.metadata = {**self._terms.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = self._terms.render_mode
        weakref.finalize(self, dispatcher.close)

    def __enter__(self) -> ZmqVectorEnv:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(
        self, *, seed: Seed = None, options: ResetOptions = None, env_ids: EnvIds = None
    ) -> tuple[Any, Any]:
        """Reset the envs, and replace any batch among them that has failed.

        Args:
            seed: An integer gives env `i` of the whole vector `seed + i`. A list gives one each. A
                `numpy.random.SeedSequence` gives streams that overlap with no other run's.
            options: A dict for every env, which may hold Gymnasium's `reset_mask`; or a list, one each.
        """
        obs, *_, infos = self._finish("reset", None, self._submit_reset, "reset", seed, options, env_ids)
        return obs, infos

    def reset_async(self, seed: Seed = None, options: ResetOptions = None, *, env_ids: EnvIds = None) -> None:
        with self._dispatcher.interrupts:
            self._pending = self._submit_reset("reset_async", seed, options, env_ids)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Any]:
        obs, *_, infos = self._finish("reset", timeout)
        return obs, infos

    def step(self, actions: Any, *, env_ids: EnvIds = None) -> Step:
        """Step the envs. After WorkerTimeoutError or Ctrl-C, `step_wait` resumes this same step."""
        return self._finish("step", None, self._submit_step, "step", actions, env_ids)

    def step_async(self, actions: Any, *, env_ids: EnvIds = None) -> None:
        with self._dispatcher.interrupts:
            self._pending = self._submit_step("step_async", actions, env_ids)

    def step_wait(self, timeout: float | None = None) -> Step:
        return self._finish("step", timeout)

    def step_many(self, actions: Any, *, env_ids: EnvIds = None) -> Step:
        """Take T steps in one round trip, with actions of shape `[T, num_envs, ...]`.

        Observations, rewards and flags have a leading axis of T, and infos are a list of T.
        """
        return self._finish("step", None, self._submit_many, actions, env_ids)

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step of these envs, whose results come from `recv`."""
        with self._dispatcher.interrupts:
            self._submit_step("send", actions, env_ids, for_recv=True)

    def send_reset(self, env_ids: EnvIds = None, seed: Seed = None, options: ResetOptions = None) -> None:
        """Start a reset of these envs. `recv` returns it with reward 0 and no flags."""
        with self._dispatcher.interrupts:
            self._submit_reset("send_reset", seed, options, env_ids, for_recv=True)

    def recv(
        self, min_envs: int = 1, timeout: float | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any, np.ndarray]:
        """Return `(obs, rewards, terminations, truncations, infos, env_ids)` for the batches that are ready.

        It waits for `min_envs` envs, or all that were sent if those are fewer. At `timeout` it returns what
        is ready, perhaps nothing. If it raises for one batch, the others' results wait for the next call.
        """
        dispatcher = self._dispatcher
        self._check_usable()
        if min_envs < 0 or (timeout is not None and not timeout >= 0):
            raise ValueError(f"min_envs and timeout must not be negative, got {min_envs} and {timeout}")
        if self._pending and self._interrupted:
            dispatcher.keep(self._pending)
            self._pending, self._interrupted = None, False
        if timeout is None and not any(lane.outstanding for lane in dispatcher.lanes):
            raise NoAsyncCallError(
                "Calling `recv` with nothing to wait for; call `send` or `send_reset` first.", "recv"
            )
        try:
            with dispatcher.interrupts:
                dispatcher.wait_ready(min_envs, timeout)
                results = dispatcher.ready_results()
        except BaseException:
            dispatcher.troubled = True
            raise
        dispatcher.clear_ready()
        return results

    def render(self, *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Return each env's frame."""
        return self._ask("render", "render", env_ids, {})

    def render_tiled(self, *, env_ids: EnvIds = None) -> np.ndarray:
        """Return the envs' frames as one picture, in a grid that is nearly square."""
        if self.render_mode != "rgb_array":
            raise ValueError(f"a tiled picture needs render_mode='rgb_array', got {self.render_mode!r}")
        return tile(self.render(env_ids=env_ids))

    def call(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, looking through wrappers. An attribute that is no method is returned."""
        return self._invoke("call", name, env_ids=env_ids, args=args, kwargs=kwargs)

    def call_each(self, name: str, args: Sequence[Any], *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Call a method with each env's own item of `args`: a tuple of arguments, or a single one."""
        each = [list(own) if isinstance(own, tuple) else [own] for own in args]
        return self._ask("invoke", "call_each", env_ids, self._invocation("call", name), {"each": each})

    def call_async(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> None:
        with self._dispatcher.interrupts:
            self._check_free("call_async")
            shared = self._invocation("call", name) | {"args": list(args), "kwargs": kwargs}
            self._pending = self._submit_question("invoke", "call", env_ids, shared, {})

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._finish("call", timeout)

    def get_attr(self, name: str, *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Return an attribute of each env. As in Gymnasium, a method is called."""
        return self.call(name, env_ids=env_ids)

    def set_attr(self, name: str, values: Any, *, env_ids: EnvIds = None) -> None:
        """Set an attribute, looking through wrappers. A list or tuple gives each env its own value."""
        count = len(self._selector.select(env_ids).env_ids)
        if not isinstance(values, list | tuple):
            values = [values] * count
        elif len(values) != count:
            raise ValueError(
                "Values must be a list or tuple with length equal to the number of environments. "
                f"Got `{len(values)}` values for {count} environments."
            )
        self._invoke("set", name, env_ids=env_ids, values=values)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Copies of the envs' generators."""
        return self.get_attr("np_random")

    def stats(self) -> list[dict[str, Any]]:
        """Return one dict per batch; docs/api.md lists the keys."""
        return [
            {
                "worker": lane.worker,
                "env_ids": list(lane.env_ids),
                "path": self._dispatcher.port.path(lane),
                "pid": lane.pid,
                "restarts": lane.tally.restarts,
                "replayed": lane.tally.replayed,
                "truncated": lane.tally.truncated,
                "steps": lane.tally.steps,
                "env_seconds": lane.tally.env_seconds,
                "other_seconds": max(lane.tally.total_seconds - lane.tally.env_seconds, 0.0),
            }
            for lane in self._dispatcher.lanes
        ]

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        """Close the envs, or with `terminate` kill them. In a forked child this does nothing."""
        pending, self._pending = self._pending, None
        self._dispatcher.close(timeout, terminate=terminate)
        if pending and not self._interrupted and os.getpid() == self._dispatcher.pid:
            warnings.warn(
                f"Calling `close` while waiting for a pending call to `{pending.name}` to complete.",
                stacklevel=3,
            )

    def _check_usable(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError(
                f"Trying to operate on `{type(self).__name__}`, after a call to `close()`."
            )
        if os.getpid() != self._dispatcher.pid:
            raise ZmqVecError("this env belongs to the process that made it; make another one after the fork")

    def _check_free(self, name: str, *, may_overtake: bool = False) -> None:
        self._check_usable()
        if (pending := self._pending) is None or (self._interrupted and may_overtake):
            return
        if self._interrupted and pending.name == "call":
            self._pending, self._interrupted = None, False
            return
        way_out = (
            f" Finish it with `{pending.name}_wait`, or start over with `reset`." if self._interrupted else ""
        )
        raise AlreadyPendingCallError(
            f"Calling `{name}` while waiting for a pending call to `{pending.name}` to complete.{way_out}",
            pending.name,
        )

    def _finish(
        self, name: str, timeout: float | None, submit: Callable[..., Call] | None = None, *args: Any
    ) -> Any:
        """Submit a call if told how, then wait for it. It stays pending until it returns or fails."""
        dispatcher, call = self._dispatcher, None
        try:
            with dispatcher.interrupts:
                if submit:
                    self._pending = submit(*args)
                else:
                    self._check_usable()
                    if self._pending is None or self._pending.name != name:
                        raise NoAsyncCallError(
                            f"Calling `{name}_wait` without any prior call to `{name}_async`.", name
                        )
                call = self._pending
                dispatcher.wait(call, timeout)
                results = self._collect(call)
        except BaseException:
            if call:
                dispatcher.troubled = True
                self._pending, self._interrupted = (None, False) if call.ready is not None else (call, True)
            raise
        self._pending, self._interrupted = None, False
        if name == "reset" and not dispatcher.outstanding() and len(results[1]) == self.num_envs:
            dispatcher.troubled = False
        call.requests = []  # Parts them at once, so that the slot does not wait for the collector.
        return results

    def _collect(self, call: Call) -> Any:
        if call.name == "call":
            return _per_env(call)
        if call.turns is None:
            return self._dispatcher.results(call)
        requests, layout = call.requests, self._terms.observations
        where = [each.part.where for each in requests]
        turns = [
            self._dispatcher.merged([each.result[turn] for each in requests], where, call.in_order)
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

    def _submit_step(self, name: str, actions: Any, env_ids: EnvIds, *, for_recv: bool = False) -> Call:
        self._check_free(name)
        selection = self._selector.select(env_ids)
        fields = [{"op": "step", "actions": own} for own in self._split_actions(actions, selection)]
        return self._dispatcher.submit("step", "step", selection, fields, for_recv=for_recv)

    def _split_actions(self, actions: Any, selection: Selection) -> list[Any]:
        layout = self._terms.actions
        columns = action_columns(
            layout, actions, len(selection.env_ids), raw="raw_actions" in self._terms.features
        )
        if layout.flat:
            return [take(columns[0], part.pick) for part in selection.parts]
        return [
            layout.nest([take(column, part.pick) for column in columns], list) for part in selection.parts
        ]

    def _submit_many(self, actions: Any, env_ids: EnvIds) -> Call:
        self._check_free("step_many")
        self._terms.require("step_many", "step_many")
        if self._terms.options.autoreset_mode == "disabled":
            raise ValueError(
                "step_many cannot go on past the end of an episode without autoreset; use 'freeze'"
            )
        selection, layout = self._selector.select(env_ids), self._terms.actions
        leaves = [pick_leaf(layout, leaf, actions) for leaf in layout.leaves]
        lengths = {
            len(leaf) if hasattr(leaf, "__len__") and getattr(leaf, "ndim", 1) else 0 for leaf in leaves
        }
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError("step_many takes actions of shape [T, num_envs, ...], with one T of at least 1")
        turns = [self._split_actions(layout.nest(turn), selection) for turn in zip(*leaves, strict=True)]
        fields = [{"op": "step_many", "actions": list(own)} for own in zip(*turns, strict=True)]
        call = self._dispatcher.submit("step_many", "step", selection, fields)
        call.turns = len(turns)
        return call

    def _submit_reset(
        self, name: str, seed: Seed, options: Any, env_ids: EnvIds, *, for_recv: bool = False
    ) -> Call:
        self._check_free(name, may_overtake=True)
        selection = self._selector.select(env_ids)
        ids = selection.env_ids
        columns: dict[str, list[Any]] = {}
        if isinstance(options, Mapping) and "reset_mask" in options:
            self._terms.require("reset_mask", "options['reset_mask']")
            columns["mask"] = _checked_mask(options["reset_mask"], len(ids))
            options = {key: value for key, value in options.items() if key != "reset_mask"}
        if options is not None:
            columns["options"] = _options_per_env(options, len(ids))
        given = seeds.expand(seed, ids, big="big_seeds" in self._terms.features)
        columns["seeds"] = [
            self._first_seeds[env] if own is None else own for env, own in zip(ids, given, strict=True)
        ]
        if self._pending:
            self._dispatcher.keep(self._pending)
            self._pending, self._interrupted = None, False
        fields = _split_fields({"op": "reset"}, columns, selection)
        call = self._dispatcher.submit("reset", "reset", selection, fields, for_recv=for_recv)
        for env, own, chosen in zip(ids, given, columns.get("mask") or [True] * len(ids), strict=True):
            if own is None and chosen:
                self._first_seeds[env] = None
        return call

    def _invocation(self, kind: str, name: str | None) -> dict[str, Any]:
        self._terms.require("invoke", "using an env's attributes and methods")
        if kind != "wrappers" and not isinstance(name, str):
            raise TypeError(f"the name of an attribute must be a string, got {name!r}")
        if kind == "call" and name in STEPPING_METHODS:
            raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        return {"kind": kind, "name": name}

    def _invoke(
        self,
        kind: str,
        name: str | None = None,
        *,
        env_ids: EnvIds = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        values: Sequence[Any] = (),
    ) -> tuple[Any, ...]:
        """The protocol's plain `invoke`, on which Gymnasium's and Stable-Baselines3's habits are built."""
        shared = self._invocation(kind, name)
        if kind == "set":
            return self._ask("set", "set_attr", env_ids, shared, {"values": list(values)})
        return self._ask(
            "invoke", "call", env_ids, shared | {"args": list(args), "kwargs": dict(kwargs or {})}
        )

    def _ask(
        self,
        op: str,
        name: str,
        env_ids: EnvIds,
        shared: dict[str, Any],
        columns: dict[str, list[Any]] | None = None,
    ) -> tuple[Any, ...]:
        """Make a call that steps nothing, and return its value for each env."""
        with self._dispatcher.interrupts:
            self._check_free(name, may_overtake=True)
            call = self._submit_question(op, name, env_ids, shared, columns or {})
            try:
                self._dispatcher.wait(call)
            except BaseException:
                self._dispatcher.troubled |= call.pending > 0 or any(
                    lane.broken for lane in self._dispatcher.lanes
                )
                raise
            results, call.requests = _per_env(call), []
            return results

    def _submit_question(
        self, op: str, name: str, env_ids: EnvIds, shared: dict[str, Any], columns: dict[str, list[Any]]
    ) -> Call:
        selection = self._selector.select(env_ids)
        for column in columns.values():
            if len(column) != len(selection.env_ids):
                raise ValueError(
                    f"{name} got {len(column)} items for {len(selection.env_ids)} envs; give one each"
                )
        fields = _split_fields({"op": "render" if op == "render" else "invoke", **shared}, columns, selection)
        return self._dispatcher.submit(op, name, selection, fields)


def _split_fields(
    shared: dict[str, Any], columns: dict[str, list[Any]], selection: Selection
) -> list[dict[str, Any]]:
    return [
        shared | {name: take(column, part.pick) for name, column in columns.items()}
        for part in selection.parts
    ]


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
