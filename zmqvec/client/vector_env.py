"""ZmqVectorEnv: the public face of the client, and the order in which its calls may come."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv

from zmqvec.client.arguments import Arguments, EnvIds, ResetOptions
from zmqvec.client.client import Client
from zmqvec.client.inbox import Inbox
from zmqvec.client.options import Seed
from zmqvec.client.pending import Pending, Turn
from zmqvec.client.results import ResultBuilder
from zmqvec.client.rollout import Rollout
from zmqvec.client.rollouts import Rollouts
from zmqvec.client.snapshot import Snapshot, rows_of, snapshot_of
from zmqvec.client.tiles import tile
from zmqvec.client.worker_info import name_envs, snapshot_obstacle
from zmqvec.errors import RefusedError, ZmqVecError
from zmqvec.policy.policy import Policy
from zmqvec.protocol.request import OPS_WITH_ROWS, EnvSet, Request, Selection, members
from zmqvec.protocol.seals import Sealed

StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]

_MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP}


class ZmqVectorEnv(VectorEnv):
    """Many batches of envs, on one or more workers, as one Gymnasium vector env.

    `make_vec` and `connect` build it; its constructor is private. What it returns is writable and never
    changes afterwards. Wherever `env_ids` is given, the call acts on those envs alone, and its arguments and
    results follow their order. One thread at a time may use it.
    """

    def __init__(self, client: Client, first_seeds: Sequence[int | None] = (), /, **_: Any) -> None:
        if not isinstance(client, Client):
            self.closed = True
            raise TypeError("a ZmqVectorEnv comes from zmqvec.make_vec(env_fns) or zmqvec.connect(workers)")
        self._client, spec, self.num_envs = client, client.spec, client.selections.num_envs
        self._arguments, self._inbox = (
            Arguments(spec, client.selections, first_seeds),
            Inbox(client.selections),
        )
        self._results = ResultBuilder(spec, client.envs)
        self._rollouts = Rollouts(client, self._arguments, self._results)
        self._pending: Pending | None = None  # Submitted, and not yet returned.
        self._interrupted = False  # The wait for the pending call ended early, so a reset may take its place.
        self._failed = False  # The caller has seen a failure since its last full reset.
        self._late: EnvSet = 0  # It has stopped waiting for these envs, and has had nothing from them since.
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
        weakref.finalize(self, client.close)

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
        with self._client.interrupts:
            self._pending = self._submit_reset("reset_async", seed, options, env_ids)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Any]:
        obs, *_, infos = self._submit_and_wait("reset", timeout)
        return obs, infos

    def step(self, actions: Any, *, env_ids: EnvIds = None) -> StepResult:
        """Step the envs. After WorkerTimeoutError or Ctrl-C, `step_wait` resumes this same step."""
        return self._submit_and_wait("step", None, self._submit_step, "step", actions, env_ids)

    def step_async(self, actions: Any, *, env_ids: EnvIds = None) -> None:
        with self._client.interrupts:
            self._pending = self._submit_step("step_async", actions, env_ids)

    def step_wait(self, timeout: float | None = None) -> StepResult:
        return self._submit_and_wait("step", timeout)

    def step_many(self, actions: Any, *, env_ids: EnvIds = None) -> StepResult:
        """Take T steps in one round trip, with actions of shape `[T, num_envs, ...]`.

        Observations, rewards and flags have a leading axis of T, and infos are a list of T.
        """
        return self._submit_and_wait("step", None, self._submit_many, actions, env_ids)

    def rollout(self, policy: Policy, steps: int, *, env_ids: EnvIds = None) -> Rollout:
        """Take `steps` steps with the policy's actions, which the runners choose beside the envs."""
        return next(self._rollouts.loop(self, policy, steps, 1, env_ids))

    def rollouts(
        self, policy: Policy, steps: int, count: int | None = None, *, env_ids: EnvIds = None
    ) -> Iterator[Rollout]:
        """Yield `count` rollouts, or without end. The next is collected while the caller has this one.

        So each after the first is one `policy.update` behind. Inside the loop, other calls to these envs are
        refused. Leaving it early waits for the queued rollout, and drops that.
        """
        return self._rollouts.loop(self, policy, steps, count, env_ids)

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step of these envs, whose results come from `recv`."""
        with self._client.interrupts:
            self._inbox.expect(self._submit_step("send", actions, env_ids))

    def send_reset(self, env_ids: EnvIds = None, seed: Seed = None, options: ResetOptions = None) -> None:
        """Start a reset of these envs. `recv` returns it with reward 0 and no flags."""
        with self._client.interrupts:
            self._inbox.expect(self._submit_reset("send_reset", seed, options, env_ids))

    def recv(
        self, min_envs: int = 1, timeout: float | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any, np.ndarray]:
        """Return `(obs, rewards, terminations, truncations, infos, env_ids)` for the envs that are ready.

        It waits for `min_envs` envs, or all that were sent if those are fewer. At `timeout` it returns what
        is ready, perhaps nothing. If it raises for one batch, the others' results wait for the next call.
        """
        client, inbox = self._client, self._inbox
        self._check_usable()
        if min_envs < 0 or (timeout is not None and not timeout >= 0):
            raise ValueError(f"min_envs and timeout must not be negative, got {min_envs} and {timeout}")
        if self._interrupted:
            self._set_pending_aside()
        if timeout is None and not inbox.owed:
            message = "Calling `recv` with nothing to wait for; call `send` or `send_reset` first."
            raise NoAsyncCallError(message, "recv")
        try:
            with client.interrupts:
                client.wait_for_any(inbox.owed, partial(inbox.has, min_envs), timeout)
                env_ids, parts = inbox.ready()
                results = self._results.steps(env_ids, parts)
        except BaseException as error:
            self._note_trouble(inbox.owed, error)
            raise
        inbox.drop(env_ids.bits)
        self._late &= ~env_ids.bits
        return (*results, env_ids.ids.copy())  # type: ignore[return-value]

    def snapshot(self, env_ids: EnvIds = None) -> Snapshot:
        """Return the state of the envs, each with its wrappers and its last observation. Nothing changes."""
        self._check_free("snapshot")
        selection = self._with_snapshots(env_ids)
        if unready := self._client.envs.new & selection.bits:
            raise ResetNeeded(f"Cannot call `snapshot` before a reset of {name_envs([*members(unready)])}.")
        return snapshot_of(self._ask("snapshot", Request("snapshot", selection)))

    def restore(self, snapshot: Snapshot, env_ids: EnvIds = None, *, trust: bool = False) -> tuple[Any, Any]:
        """Give env `env_ids[k]` the snapshot's row `k`, and return observations and infos as `reset` does.

        If any row is refused, no env has changed.

        Args:
            trust: Let `make_vec`'s envs take a snapshot that came through `connect`. It is as dangerous as a
                pickle from the same source.
        """
        rows = rows_of(snapshot)
        if self._client.spec.private and not trust and any(row.key for row in rows):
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
        count = self._arguments.select(env_ids).count
        return self._load("clone", rows_of(self.snapshot([source])) * count, seed, env_ids)

    def render(self, *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Return each env's frame."""
        return self._ask("render", Request("render", self._arguments.select(env_ids)))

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
        return self._ask("call_each", self._arguments.invoke("call", name, env_ids, {}, {"each": each}))

    def call_async(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> None:
        with self._client.interrupts:
            self._check_free("call_async")
            request = self._arguments.invoke(
                "call", name, env_ids, {"args": list(args), "kwargs": kwargs}, {}
            )
            self._pending = self._submit("call", "call", request)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._submit_and_wait("call", timeout)

    def get_attr(self, name: str, *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Return an attribute of each env. As in Gymnasium, a method is called."""
        return self.call(name, env_ids=env_ids)

    def set_attr(self, name: str, values: Any, *, env_ids: EnvIds = None) -> None:
        """Set an attribute, looking through wrappers. A list or tuple gives each env its own value."""
        count = self._arguments.select(env_ids).count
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
        options = self._client.spec.options
        if not (options.takes_snapshots or (force and options.recovers)):
            raise ValueError(
                'rebalance needs on_failure="restore"; with force=True, "replay" or "restart" will do'
            )
        with self._client.interrupts:
            self._check_free("rebalance")
            return self._client.workers.rebalance(force=force)

    def stats(self) -> list[dict[str, Any]]:
        """Return one dict per batch; docs/api.md lists the keys."""
        return self._client.stats.report(self._client.batches)

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        """Close the envs, or with `terminate` kill them. In a forked child this does nothing."""
        pending, self._pending = self._pending, None
        self._client.close(timeout, terminate=terminate)
        if pending and not self._interrupted and os.getpid() == self._client.pid:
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
        if kind == "set":
            return self._ask(
                "set_attr", self._arguments.invoke(kind, name, env_ids, {}, {"values": list(values)})
            )
        shared = {"args": list(args), "kwargs": dict(kwargs or {})}
        return self._ask("call", self._arguments.invoke(kind, name, env_ids, shared, {}))

    def _submit(self, method: str, name: str, request: Request) -> Pending:
        """Check a request, and send it. `name` is that of the `*_wait` that can resume it."""
        client, envs = self._client, request.env_ids.bits
        # After trouble, a reset or a load may take the place of whatever has failed or is late.
        overtakes = name == "reset" and bool(self._failed or self._late or client.lifecycle.broken)
        if self._rollouts.busy:
            self._rollouts.check_idle(envs, method)
        if self._interrupted and name == "reset":
            self._set_pending_aside()
        if (owed := self._inbox.owed & envs) and not overtakes:
            self._inbox.check_idle(owed, method)
        client.check(request, method)
        if owed and request.op in OPS_WITH_ROWS:
            self._inbox.drop(owed)
        return client.submit(request, name, eager=method[:4] == "send", overtakes=overtakes)

    def _claim(self, method: str, request: Request) -> None:
        """Raise unless a request may be sent now by another way than `_submit`."""
        self._check_free(method)
        self._rollouts.check_idle(envs := request.env_ids.bits, method)
        self._inbox.check_idle(envs, method)
        self._client.check(request, method)
        self._inbox.drop(envs)

    def _note_trouble(self, late: EnvSet, error: BaseException) -> None:
        self._late |= late
        self._failed |= isinstance(error, Exception) and not isinstance(error, TimeoutError)

    def _submit_step(self, method: str, actions: Any, env_ids: EnvIds) -> Pending:
        if self._pending or self._client.closed or os.getpid() != self._client.pid:
            self._check_free(method)
        return self._submit(method, "step", self._arguments.step(actions, env_ids))

    def _submit_many(self, actions: Any, env_ids: EnvIds) -> Pending:
        self._check_free("step_many")
        pieces = self._arguments.step_many(actions, env_ids, partial(self._client.check, name="step"))
        pending = self._submit("step", "step", next(pieces))
        pending.rest, pending.turn = pieces, Turn(object())
        return pending

    def _submit_reset(self, method: str, seed: Seed, options: Any, env_ids: EnvIds) -> Pending:
        self._check_free(method, may_overtake=True)
        pending = self._submit(method, "reset", request := self._arguments.reset(env_ids, seed, options))
        self._arguments.spend_first_seeds(request.env_ids, seed, options)
        return pending

    def _with_snapshots(self, env_ids: EnvIds) -> Selection:
        selection = self._arguments.select(env_ids)
        for batch, _ in self._client.dispatcher.shares(selection):
            if obstacle := snapshot_obstacle(batch.worker):
                raise RefusedError(obstacle, worker=batch.address, env_ids=batch.env_ids)
        return selection

    def _load(self, method: str, rows: Sequence[Sealed], seed: Seed, env_ids: EnvIds) -> tuple[Any, Any]:
        client, selection = self._client, self._with_snapshots(env_ids)

        def submit(*, check: bool) -> Pending:
            self._check_free(method, may_overtake=True)
            # After Ctrl-C, `reset_wait` finishes it.
            return self._submit(method, "reset", self._arguments.load(selection, rows, seed, check=check))

        # The envs of one thread refuse all or none of their snapshots.
        if len([*client.dispatcher.shares(selection)]) > 1 or client.spec.options.threads > 1:
            with client.interrupts:
                client.wait(submit(check=True))
        obs, *_, infos = self._submit_and_wait("reset", None, lambda: submit(check=False))
        self._arguments.spend_first_seeds(selection, None, None)
        return obs, infos

    def _submit_and_wait(
        self, name: str, timeout: float | None, submit: Callable[..., Pending] | None = None, *args: Any
    ) -> Any:
        """Submit a call if told how, then wait for it. It stays pending until it returns or fails."""
        client, pending = self._client, None
        try:
            with client.interrupts:
                if submit:
                    self._pending = submit(*args)
                else:
                    self._check_usable()
                    if self._pending is None or self._pending.name != name:
                        message = f"Calling `{name}_wait` without any prior call to `{name}_async`."
                        raise NoAsyncCallError(message, name)
                pending = self._pending
                client.wait(pending, timeout)
                results = self._results.of(pending)
        except BaseException:
            if pending:
                self._interrupted, self._late = True, self._late | pending.request.env_ids.bits
                if pending.errors:
                    self._failed = True
                    self._set_pending_aside()
            raise
        self._pending, self._interrupted = None, False
        if self._late or self._failed:
            self._late &= ~pending.request.env_ids.bits
            self._failed &= (
                name != "reset" or bool(self._inbox.owed) or pending.request.env_ids.count < self.num_envs
            )
        return results

    def _ask(self, method: str, request: Request) -> tuple[Any, ...]:
        """Make a call that steps nothing, and return its value for each env."""
        with self._client.interrupts:
            self._check_free(method, may_overtake=True)
            pending = self._submit(method, method, request)
            try:
                self._client.wait(pending)
            finally:
                self._late |= pending.waiting
            return self._results.of(pending)

    def _set_pending_aside(self) -> None:
        """Leave the results of the pending call, if there is one, to `recv`."""
        if self._pending:
            self._inbox.keep(self._pending)
        self._pending, self._interrupted = None, False

    def _check_usable(self) -> None:
        if self._client.closed:
            raise ClosedEnvironmentError("Trying to operate on `ZmqVectorEnv`, after a call to `close()`.")
        if os.getpid() != self._client.pid:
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
