"""`make_vec`: a private worker, and a client for it."""

from __future__ import annotations

import contextlib
import numbers
import select
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from zmqvec.client.options import Options, Remote
from zmqvec.client.vector_env import ZmqVectorEnv
from zmqvec.client.worker_info import Entry, WorkerInfo
from zmqvec.envs import factories
from zmqvec.envs.factories import Target, build_wrapped
from zmqvec.envs.opening import MAX_BATCH_ENVS
from zmqvec.errors import WorkerLostError, ZmqVecError
from zmqvec.isolation.callers import Answers
from zmqvec.isolation.walked import hold_arrays_once
from zmqvec.pool.discovery import Discovery
from zmqvec.pool.opening import open_vector
from zmqvec.pool.placement import Share
from zmqvec.protocol import features
from zmqvec.protocol.limits import MIB
from zmqvec.runner import processes, records, template
from zmqvec.runner.caller import Sent, WhenLoaded
from zmqvec.transport.addresses import Address, need_unix
from zmqvec.transport.shortage import explained
from zmqvec.transport.unix_connection import UnixConnection
from zmqvec.worker import private
from zmqvec.worker.cores import count_cores

_START_SECONDS = 120.0  # Importing NumPy from a cold network file system can be slow.
_EXIT_SECONDS = 10.0
_LEAST_GRACE_SECONDS = 8.0  # For each env to close, however short the timeout.
_ASYNC_POSITIONAL = (
    *("shared_memory", "copy", "context", "daemon", "worker"),
    *("observation_mode", "autoreset_mode", "max_concurrency"),
)


def make_vec(
    env: Target | EnvSpec | Sequence[Callable[..., Any]] | None = None,
    num_envs: int | None = None,
    *more: Any,
    wrappers: Sequence[Callable[[Any], Any]] = (),
    env_fns: Sequence[Callable[..., Any]] | None = None,
    **options: Any,
) -> ZmqVectorEnv:
    """Return a vector env whose envs run in processes on this machine, which end with it.

    Args:
        env: A Gymnasium id, `module:callable`, `file.py:callable`, a callable, or a list of callables with
            one for each env.
        num_envs: The default is one for each core.
        wrappers: Applied to each env, the first innermost.
        env_fns: AsyncVectorEnv's name for a list of callables. Its other arguments are accepted too, and
            after a list also by position.
        **options: As for `connect`. `processes=0` runs the envs in this process, for a debugger.
            `inherit=True` starts their processes as forks of this one, so no factory is pickled.
    """
    if (env is None) == (env_fns is None):
        raise TypeError("make_vec takes one env: an id, a callable, or a list of callables")
    named: Any = env_fns if env is None else env
    if isinstance(named, EnvSpec):
        named = partial(gym.make, named)
    single = isinstance(named, str) or callable(named) or not isinstance(named, Iterable)
    if not single and isinstance(num_envs, bool):
        options |= dict(zip(_ASYNC_POSITIONAL, (num_envs, *more), strict=False))
        num_envs = None
    elif more:
        raise TypeError("make_vec takes the env and num_envs by position, and all else by name")
    wrappers = wrappers or ()
    concurrency = options.pop("max_concurrency", None)
    settings = Options.read({"num_envs": num_envs, **options}, least_processes=0)
    if not settings.inherit and settings.processes != 0:
        _warn_of_fork(options.get("context"))
    if concurrency is not None:
        _limit_concurrency(settings, concurrency)
    listed = len(settings.env_kwargs) if isinstance(settings.env_kwargs, list | tuple) else None
    targets = [named] * (settings.num_envs or listed or count_cores()) if single else list(named)
    _check(targets, wrappers, settings)
    envs = (_in_this_process if settings.processes == 0 else _on_private_worker)(targets, wrappers, settings)
    # Programs written for AsyncVectorEnv may read these.
    vars(envs).update(
        env_fns=targets, observation_mode=settings.observation_mode, copy=True, shared_memory=True
    )
    return envs


def _warn_of_fork(context: Any) -> None:
    if "fork" in (context, getattr(context, "_name", None)):
        warnings.warn(
            "zmqvec ignores the start method 'fork', and starts envs in a fresh interpreter. "
            "Pass inherit=True to start them from a fork of this process",
            stacklevel=4 if sys._getframe(2).f_globals.get("__package__") == "zmqvec.adapters.sb3" else 3,
        )


def _limit_concurrency(options: Options, most: Any) -> None:
    """AsyncVectorEnv's promise that no more envs step at once, kept by having no more processes."""
    if not isinstance(most, numbers.Integral):
        raise ValueError(f"`max_concurrency` must be an integer or None, got {type(most)}.")
    if int(most) < 1:
        raise ValueError(f"`max_concurrency` must be a positive or None, got {most}.")
    options.threads = min(options.threads, int(most))
    if options.processes != 0:
        options.processes = min(options.processes or count_cores(), int(most) // options.threads)


@explained(ZmqVecError, "cannot start the envs' processes")
def _on_private_worker(targets: list[Target], wrappers: Sequence[Any], settings: Options) -> ZmqVectorEnv:
    need_unix("make_vec with processes")
    with contextlib.ExitStack() as stack:
        built = _wrapped(targets, wrappers)
        if settings.inherit:
            held = _Held(built)
            stack.callback(held.release)
        worker = _PrivateWorker(settings, built)
        failing = stack.enter_context(contextlib.ExitStack())
        failing.callback(worker.close)
        # Meanwhile the worker starts.
        fields = partial(_inherited_fields, held) if settings.inherit else Sent(built).fields
        discovery = Discovery(worker.addresses, None)
        (address,) = worker.addresses()
        (info,) = discovery.meet(address, settings.timeouts().connect)
        envs = open_vector(
            [[Share(Remote(address), info, info.entry(None), len(targets))]],
            settings,
            discovery,
            factories=fields,
            watch=[(worker.records.socket.fileno(), worker.records.read)] if worker.records else [],
            on_close=worker.close,
        )
        failing.pop_all()
        return envs


def _check(targets: list[Any], wrappers: Sequence[Any], options: Options) -> None:
    if not targets or options.num_envs not in (None, len(targets)):
        raise ValueError(f"make_vec got {len(targets)} env factories, but num_envs is {options.num_envs}")
    for target in {id(each): each for each in targets}.values():
        if isinstance(target, str):
            factories.check_name(target)
        elif not callable(target):
            raise TypeError(
                f"make_vec takes functions that build envs, such as `lambda: MyEnv()`, got {target!r}"
            )
    if wrappers and options.native:
        raise ValueError("wrappers are for single envs; with native=True, wrap what make_vec returns")
    if not isinstance(wrappers, Sequence) or not all(map(callable, wrappers)):
        raise TypeError(f"wrappers must be a list of callables that each take an env, got {wrappers!r}")


def _wrapped(targets: list[Target], wrappers: Sequence[Callable[[Any], Any]]) -> list[Target]:
    built = {id(each): partial(build_wrapped, each, wrappers) if wrappers else each for each in targets}
    return [built[id(target)] for target in targets]


def _inherited_fields(held: _Held, ids: range) -> dict[str, Any]:
    load = partial(held, slice(ids.start, ids.stop))
    return {"caller": WhenLoaded(template.enter_runner), "load_factories": load, "inherited": True}


class _Held:
    """Passes through pickle as a reference, for a process that has the caller's very own factories."""

    _held: dict[int, list[Target]] = {}  # noqa: RUF012

    def __init__(self, targets: list[Target]) -> None:
        self._key = id(self)
        self._held[self._key] = targets

    def __call__(self, envs: slice = slice(None)) -> list[Target]:
        return self._held[self._key][envs]

    def release(self) -> None:
        self._held.pop(self._key, None)


def _in_this_process(targets: list[Target], wrappers: Sequence[Any], options: Options) -> ZmqVectorEnv:
    options = replace(options, timeout=None, reset_timeout=None, open_timeout=None, connect_timeout=None)
    entry, room = Entry("private", len(targets), MAX_BATCH_ENVS), (len(targets), 1)
    worker = WorkerInfo(
        Address(path="inline"),
        worker_id="",
        features=frozenset(features.OF_BATCH),
        cores=1,
        catalog=[entry],
        limits=options.limits,
        capacity=room,
        free=room,
        lease=None,
        draining=False,
    )
    held = _Held(_wrapped(targets, wrappers))
    share = Share(Remote(str(worker.address)), worker, entry, len(targets))
    try:
        return open_vector(
            [[share]], options, None, factories=lambda _: {"load_factories": held}, on_close=held.release
        )
    except BaseException:
        held.release()
        raise


class _PrivateWorker:
    """It ends when its link to us closes, so it cannot outlive us. If it dies first, it is started again."""

    def __init__(self, options: Options, targets: list[Target]) -> None:
        grace = max(options.timeouts().request, _LEAST_GRACE_SECONDS)
        self._settings = {"max_message_mb": float(options.max_message_mb), "grace": grace}
        self._lock = threading.Lock()
        self._closed = False
        self._process: subprocess.Popen | template.Template | None = None
        self.records = None  # A fork has the caller's own handlers.
        if options.inherit:
            self._process = template.Template(
                private.main, partial(hold_arrays_once, [] if options.share else targets)
            )
        else:
            self.records = records.Receiver(Answers())
        try:
            self._start()
        except BaseException:
            self._release(0)
            raise

    def _start(self) -> None:
        if isinstance(self._process, template.Template):
            sock = self._process.fork()
        else:
            self._reap(_EXIT_SECONDS)
            self._process, sock = processes.start_python("zmqvec.worker.private", private=True)
        self._link, self._address = UnixConnection(sock, MIB), None
        with contextlib.suppress(EOFError):
            self._link.control(self._settings, [self.records.far.fileno()] if self.records else [])

    def _has_word(self, timeout: float) -> bool:
        poll = select.poll()
        poll.register(self._link.socket, select.POLLIN)
        return bool(poll.poll(max(timeout, 0) * 1000))

    def addresses(self) -> list[str]:
        with self._lock:
            if self._closed:
                return []
            if self._link.closed or (self._address and self._has_word(0)):  # That can only be its end.
                self._link.close()
                self._start()
            deadline = time.monotonic() + _START_SECONDS
            try:
                while self._address is None and self._has_word(deadline - time.monotonic()):
                    for _, report in self._link.receive():
                        self._address = report["address"]
            except EOFError:
                self._link.close()
            if self._address is None:
                raise WorkerLostError(
                    "the private worker did not start; its own error, if it had one, is printed above"
                )
            return [self._address]

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                with contextlib.suppress(EOFError):
                    self._link.control({"op": "stop"})
                self._link.close()
                self._release(_EXIT_SECONDS if self._address else 0)

    def _release(self, timeout: float) -> None:
        try:
            self._reap(timeout)
        finally:
            if self.records:
                self.records.close()

    def _reap(self, timeout: float) -> None:
        if self._process:
            try:
                self._process.wait(timeout)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait(_EXIT_SECONDS)
