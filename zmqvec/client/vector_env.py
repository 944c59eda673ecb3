"""ZmqVectorEnv: the public face of the client, and the order in which its calls may come."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv

from zmqvec.client.arguments import EnvIds, ResetOptions
from zmqvec.client.options import Seed
from zmqvec.client.rebalancer import Rebalancer
from zmqvec.client.rebuild import snapshot_obstacle
from zmqvec.client.requests import Call, Request
from zmqvec.client.results import ResultBuilder
from zmqvec.client.scheduler import Scheduler
from zmqvec.client.snapshot import Snapshot, rows_of, snapshot_of
from zmqvec.client.tiles import tile
from zmqvec.client.worker_info import name_envs
from zmqvec.errors import RefusedError, ZmqVecError
from zmqvec.protocol.seals import Sealed
from zmqvec.table.spans import Span, members

StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]

_MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP}


class ZmqVectorEnv(VectorEnv):
    """Many batches of envs, on one or more workers, as one Gymnasium vector env.

    `make_vec` and `connect` build it; its constructor is private. What it returns is writable and never
    changes afterwards. Wherever `env_ids` is given, the call acts on those envs alone, and its arguments and
    results follow their order. One thread at a time may use it.
    """

    def __init__(self, scheduler: Scheduler, rebalancer: Rebalancer | None = None, /, **_: Any) -> None:
        if not isinstance(scheduler, Scheduler):
            self.closed = True
            raise TypeError("a ZmqVectorEnv comes from zmqvec.make_vec(env_fns) or zmqvec.connect(workers)")
        self._scheduler, spec = scheduler, scheduler.spec
        self.num_envs = scheduler.envs.partition.num_envs
        self._arguments, self._results = scheduler.arguments, ResultBuilder(spec, scheduler.envs)
        self._rebalancer, self._mover = rebalancer, rebalancer and rebalancer.mover
        self._pending: Call | None = None  # Submitted, and not yet returned.
        self._interrupted = False  # The wait for the pending call ended early, so a reset may take its place.
        self._troubled = False  # The caller has seen a failure or an interrupt since its last full reset.
        spaces = spec.vector_spaces()
        self.single_observation_space, self.observation_space, self.single_action_space, self.action_space = (
            spaces
        )
        self.autoreset_mode = _MODES.get(spec.options.autoreset_mode, AutoresetMode.DISABLED)
        self.metadata = {**spec.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = spec.render_mode
        self.spec = spec.env_spec
        if spec.reward_space is not None:  # That of one env, as in MO-Gymnasium's vector envs.
            self.reward_space = spec.reward_space
        weakref.finalize(self, scheduler.close)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a ZmqVectorEnv cannot be pickled or copied, as its envs live in other processes. Pass a "
            "function that calls make_vec or connect instead, or leave the env out of what you save"
        )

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
        obs, *_, infos = self._submit_and_wait(
            "reset", None, self._submit_reset, "reset", seed, options, env_ids
        )
        return obs, infos

    def reset_async(self, seed: Seed = None, options: ResetOptions = None, *, env_ids: EnvIds = None) -> None:
        with self._scheduler.interrupts:
            self._pending = self._submit_reset("reset_async", seed, options, env_ids)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Any]:
        obs, *_, infos = self._submit_and_wait("reset", timeout)
        return obs, infos

    def step(self, actions: Any, *, env_ids: EnvIds = None) -> StepResult:
        """Step the envs. After WorkerTimeoutError or Ctrl-C, `step_wait` resumes this same step."""
        return self._submit_and_wait("step", None, self._submit_step, "step", actions, env_ids)

    def step_async(self, actions: Any, *, env_ids: EnvIds = None) -> None:
        with self._scheduler.interrupts:
            self._pending = self._submit_step("step_async", actions, env_ids)

    def step_wait(self, timeout: float | None = None) -> StepResult:
        return self._submit_and_wait("step", timeout)

    def step_many(self, actions: Any, *, env_ids: EnvIds = None) -> StepResult:
        """Take T steps in one round trip, with actions of shape `[T, num_envs, ...]`.

        Observations, rewards and flags have a leading axis of T, and infos are a list of T.
        """
        return self._submit_and_wait("step", None, self._submit_many, actions, env_ids)

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step of these envs, whose results come from `recv`."""
        with self._scheduler.interrupts:
            self._scheduler.inbox.expect(self._submit_step("send", actions, env_ids, first_ready=True))

    def send_reset(self, env_ids: EnvIds = None, seed: Seed = None, options: ResetOptions = None) -> None:
        """Start a reset of these envs. `recv` returns it with reward 0 and no flags."""
        with self._scheduler.interrupts:
            self._scheduler.inbox.expect(self._submit_reset("send_reset", seed, options, env_ids))

    def recv(
        self, min_envs: int = 1, timeout: float | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any, np.ndarray]:
        """Return `(obs, rewards, terminations, truncations, infos, env_ids)` for the batches that are ready.

        It waits for `min_envs` envs, or all that were sent if those are fewer. At `timeout` it returns what
        is ready, perhaps nothing. If it raises for one batch, the others' results wait for the next call.
        """
        scheduler, inbox = self._scheduler, self._scheduler.inbox
        self._check_usable()
        if min_envs < 0 or (timeout is not None and not timeout >= 0):
            raise ValueError(f"min_envs and timeout must not be negative, got {min_envs} and {timeout}")
        if self._interrupted:
            self._set_pending_aside()
        if timeout is None and not inbox.owed:
            message = "Calling `recv` with nothing to wait for; call `send` or `send_reset` first."
            raise NoAsyncCallError(message, "recv")
        try:
            with scheduler.interrupts:
                scheduler.wait_ready(min_envs, timeout)
                parts = inbox.ready()
                span = scheduler.envs.partition.union([part.span for part in parts])
                results = self._results.steps(span, parts)
        except BaseException:
            self._troubled = True
            raise
        inbox.drop(span.envs)
        return (*results, span.ids.copy())  # type: ignore[return-value]

    def snapshot(self, env_ids: EnvIds = None) -> Snapshot:
        """Return the state of the envs, each with its wrappers and its last observation. Nothing changes."""
        self._check_free("snapshot")
        span = self._arguments.span(env_ids)
        self._need_snapshots(span)
        if unready := self._scheduler.envs.new & span.envs:
            raise ResetNeeded(f"Cannot call `snapshot` before a reset of {name_envs([*members(unready)])}.")
        return snapshot_of(self._ask("snapshot", "snapshot", env_ids, {}))

    def restore(self, snapshot: Snapshot, env_ids: EnvIds = None, *, trust: bool = False) -> tuple[Any, Any]:
        """Give env `env_ids[k]` the snapshot's row `k`, and return observations and infos as `reset` does.

        If any row is refused, no env has changed.

        Args:
            trust: Let `make_vec`'s envs take a snapshot that came through `connect`. It is as dangerous as a
                pickle from the same source.
        """
        rows = rows_of(snapshot)
        if self._scheduler.spec.private and not trust and any(row.key for row in rows):
            raise RefusedError(
                "this snapshot came from a shared worker, and like a pickle it could run code here. If you "
                "trust that worker, use restore(..., trust=True)"
            )
        return self._load("restore", rows, None, env_ids)

    def clone(self, source: int, env_ids: EnvIds, seed: Seed = None) -> tuple[Any, Any]:
        """Make these envs copies of env `source`, and return their observations and infos.

        Args:
            seed: Env `i` of the whole vector then gets `seed + i`, so that the copies' futures differ.
        """
        count = len(self._arguments.span(env_ids))
        return self._load("clone", rows_of(self.snapshot([source])) * count, seed, env_ids)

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
        return self._ask(
            "invoke", "call_each", env_ids, self._arguments.invocation("call", name), {"each": each}
        )

    def call_async(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> None:
        with self._scheduler.interrupts:
            self._check_free("call_async")
            shared = self._arguments.invocation("call", name) | {"args": list(args), "kwargs": kwargs}
            self._pending = self._submit_question("invoke", "call", env_ids, shared, {})

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._submit_and_wait("call", timeout)

    def get_attr(self, name: str, *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Return an attribute of each env. As in Gymnasium, a method is called."""
        return self.call(name, env_ids=env_ids)

    def set_attr(self, name: str, values: Any, *, env_ids: EnvIds = None) -> None:
        """Set an attribute, looking through wrappers. A list or tuple gives each env its own value."""
        count = len(self._arguments.span(env_ids))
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

    def rebalance(self, force: bool = False) -> list[dict[str, Any]]:
        """Look at the pool now, move envs if that makes steps faster, and return the moves.

        Each is a dict with `env_ids`, and the workers' addresses as `from` and `to`.

        Args:
            force: Also move envs that have no snapshots, which then fare as in a recovery.
        """
        options = self._scheduler.spec.options
        if not (options.takes_snapshots or (force and options.recovers)):
            raise ValueError(
                'rebalance needs on_failure="restore"; with force=True, "replay" or "restart" will do'
            )
        with self._scheduler.interrupts:
            self._check_free("rebalance")
            if self._rebalancer is None or self._scheduler.spec.private:
                return []
            return self._rebalancer.rebalance(force=force)

    def stats(self) -> list[dict[str, Any]]:
        """Return one dict per batch; docs/api.md lists the keys."""
        tally, rows = self._scheduler.envs.tally, []
        sums, slowest = tally.sums().T.tolist(), tally.slowest()
        for number, batch in enumerate(self._scheduler.batches):
            (steps, env_seconds, seconds, transport, waiting), (env, share) = sums[number], slowest[number]
            named = env < len(batch.env_ids) and 0 < share <= 1
            rows.append(
                {
                    "worker": batch.address,
                    "env_ids": list(batch.env_ids),
                    "path": self._scheduler.router.path(batch),
                    "pid": batch.pid,
                    "restarts": int(tally.restarts[number]),
                    "replayed": int(tally.replayed[number]),
                    "truncated": int(tally.truncated[number]),
                    "moves": int(tally.moves[number]),
                    "steps": int(steps),
                    "env_seconds": env_seconds,
                    "other_seconds": max(seconds - env_seconds, 0.0),
                    "waiting_seconds": waiting,
                    # A worker need not time its envs, and then transport cannot be told from them.
                    "transport_seconds": transport if env_seconds or not steps else None,
                    "slowest_env": batch.env_ids[env] if named else None,
                    "slowest_env_share": share if named else None,
                }
            )
        return rows

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        """Close the envs, or with `terminate` kill them. In a forked child this does nothing."""
        pending, self._pending = self._pending, None
        self._scheduler.close(timeout, terminate=terminate)
        if pending and not self._interrupted and os.getpid() == self._scheduler.pid:
            message = f"Calling `close` while waiting for a pending call to `{pending.name}` to complete."
            warnings.warn(message, stacklevel=3)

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
        shared = self._arguments.invocation(kind, name)
        if kind == "set":
            return self._ask("invoke", "set_attr", env_ids, shared, {"values": list(values)})
        return self._ask(
            "invoke", "call", env_ids, shared | {"args": list(args), "kwargs": dict(kwargs or {})}
        )

    def _submit_step(self, name: str, actions: Any, env_ids: EnvIds, *, first_ready: bool = False) -> Call:
        self._check_free(name)
        if self._mover and self._mover.due:
            self._mover.switch()
        call = Call(name="step", op="step", span=self._arguments.span(env_ids), first_ready=first_ready)
        try:
            self._scheduler.submit_step(call, name, actions)
        except BaseException:
            # A signal's handler, such as an alarm's, can raise just after the runners were told to step.
            if self._scheduler.table_steps.batches_of(call) == call.span.batches:
                self._pending, self._troubled, self._interrupted = call, True, True
            raise
        return call

    def _submit_many(self, actions: Any, env_ids: EnvIds) -> Call:
        self._check_free("step_many")
        if self._mover and self._mover.due:
            self._mover.switch()
        call = Call(name="step", op="step_many", span=self._arguments.span(env_ids))
        self._scheduler.submit(call, "step", self._arguments.step_many(call, actions))
        return call

    def _submit_reset(self, name: str, seed: Seed, options: Any, env_ids: EnvIds) -> Call:
        self._check_free(name, may_overtake=True)
        if self._mover and self._mover.due and not self._pending:
            self._mover.switch()
        call = Call(name="reset", op="reset", span=self._arguments.span(env_ids))
        self._submit_start(call, "reset", self._arguments.reset(call, seed, options))
        self._arguments.spend_first_seeds(call.span, seed, options)
        return call

    def _need_snapshots(self, span: Span) -> None:
        for number in members(span.batches):
            batch = self._scheduler.batches[number]
            if obstacle := snapshot_obstacle(batch.worker):
                raise RefusedError(obstacle, worker=batch.address, env_ids=batch.env_ids)

    def _load(self, name: str, rows: Sequence[Sealed], seed: Seed, env_ids: EnvIds) -> tuple[Any, Any]:
        scheduler, span = self._scheduler, self._arguments.span(env_ids)
        self._need_snapshots(span)

        def submit(*, check: bool) -> Call:
            self._check_free(name, may_overtake=True)
            call = Call(name="reset", op="load", span=span)  # After Ctrl-C, `reset_wait` finishes it.
            self._submit_start(call, name, self._arguments.load(call, rows, seed, check=check))
            return call

        if span.batches.bit_count() > 1:  # Each batch refuses all or none of its own.
            with scheduler.interrupts:
                scheduler.wait(submit(check=True))
        obs, *_, infos = self._submit_and_wait("reset", None, lambda: submit(check=False))
        self._arguments.spend_first_seeds(span, None, None)
        return obs, infos

    def _submit_start(self, call: Call, name: str, messages: Sequence[Request]) -> None:
        """Submit a reset or a load, which may take the place of whatever has failed."""
        self._set_pending_aside()
        # A call that raised for a broken batch before anything was sent has shown a failure too.
        troubled = self._troubled or any(batch.error for batch in self._scheduler.batches)
        self._scheduler.submit(call, name, messages, overtakes=troubled)

    def _submit_question(
        self, op: str, name: str, env_ids: EnvIds, shared: dict[str, Any], columns: dict[str, list[Any]]
    ) -> Call:
        call = Call(name, op, self._arguments.span(env_ids))
        self._scheduler.submit(call, name, self._arguments.question(call, shared, columns))
        return call

    def _submit_and_wait(
        self, name: str, timeout: float | None, submit: Callable[..., Call] | None = None, *args: Any
    ) -> Any:
        """Submit a call if told how, then wait for it. It stays pending until it returns or fails."""
        scheduler, call = self._scheduler, None
        try:
            with scheduler.interrupts:
                if submit:
                    self._pending = submit(*args)
                else:
                    self._check_usable()
                    if self._pending is None or self._pending.name != name:
                        raise NoAsyncCallError(
                            f"Calling `{name}_wait` without any prior call to `{name}_async`.", name
                        )
                call = self._pending
                scheduler.wait(call, timeout)
                results = self._results.of(call)
        except BaseException:
            if call:
                self._troubled = self._interrupted = True
                if call.errors:
                    self._set_pending_aside()
            raise
        self._pending, self._interrupted = None, False
        if (
            self._troubled
            and name == "reset"
            and not scheduler.inbox.owed
            and len(call.span) == self.num_envs
        ):
            self._troubled = False
        return results

    def _ask(
        self,
        op: str,
        name: str,
        env_ids: EnvIds,
        shared: dict[str, Any],
        columns: dict[str, list[Any]] | None = None,
    ) -> tuple[Any, ...]:
        """Make a call that steps nothing, and return its value for each env."""
        with self._scheduler.interrupts:
            self._check_free(name, may_overtake=True)
            call = self._submit_question(op, name, env_ids, shared, columns or {})
            try:
                self._scheduler.wait(call)
            except BaseException:
                self._troubled |= bool(call.waiting)
                raise
            return self._results.of(call)

    def _set_pending_aside(self) -> None:
        """Leave the results of the pending call, if there is one, to `recv`."""
        if self._pending:
            self._scheduler.inbox.keep(self._pending)
        self._pending, self._interrupted = None, False

    def _check_usable(self) -> None:
        if self._scheduler.closed:
            raise ClosedEnvironmentError("Trying to operate on `ZmqVectorEnv`, after a call to `close()`.")
        if os.getpid() != self._scheduler.pid:
            raise ZmqVecError("this env belongs to the process that made it; make another one after the fork")

    def _check_free(self, name: str, *, may_overtake: bool = False) -> None:
        self._check_usable()
        if (pending := self._pending) is None or (self._interrupted and may_overtake):
            return
        if self._interrupted and pending.name == "call":
            self._set_pending_aside()
            return
        way_out = (
            f" Finish it with `{pending.name}_wait`, or start over with `reset`." if self._interrupted else ""
        )
        raise AlreadyPendingCallError(
            f"Calling `{name}` while waiting for a pending call to `{pending.name}` to complete.{way_out}",
            pending.name,
        )
