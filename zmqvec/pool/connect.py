"""`connect`: a vector env over workers that are running already."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from zmqvec.client.options import Options, Remote, Tasks, own_num_envs, read_tasks, seconds, wait_advice
from zmqvec.client.vector_env import ZmqVectorEnv
from zmqvec.client.worker_info import DiffersError, OtherRevisionError, WorkerInfo, checked, first_line
from zmqvec.errors import RefusedError, WorkerLostError, ZmqVecError
from zmqvec.pool.directory import Directory
from zmqvec.pool.discovery import Discovery, Pool
from zmqvec.pool.opening import SomeDidNotOpenError, open_vector
from zmqvec.pool.placement import Share, divide, divide_among, fixed_counts
from zmqvec.pool.starting import Present, Starters, list_absent, read_remotes
from zmqvec.protocol.messages import ID_BYTES
from zmqvec.transport.exchange import exchange
from zmqvec.transport.keys import client_keys
from zmqvec.transport.shortage import explained

_RETRY_SECONDS = 0.1

logger = logging.getLogger("zmqvec")


def connect(
    workers: str | Remote | Sequence[str | Remote] | Pool | None = None,
    num_envs: int | None = None,
    *,
    env: str | Sequence[str] | None = None,
    **options: Any,
) -> ZmqVectorEnv:
    """Return one vector env over running workers.

    Args:
        workers: Addresses, in a list or separated by commas; Remotes; or a pool from
            `zmqvec.adapters.ray.launch`. The default is $ZMQVEC_WORKERS. A name with several addresses
            means a worker at each.
        num_envs: The total, split by the workers' cores. The default is what each worker suggests.
        env: Which env, if the workers serve several; or a list with a name for each env.
        **options: env_kwargs, render_mode, processes, threads, share, native, seed, autoreset_mode,
            observation_mode, infos, info_steps, timeout, reset_timeout, connect_timeout, open_timeout,
            wait, on_failure, max_restarts, min_workers, same_revision, rebalance, recycle_mb,
            max_journal_mb, max_message_mb, direct, compression and keys. See docs/api.md.
    """
    settings = Options.read({"num_envs": num_envs, **options}, least_processes=1)
    if isinstance(workers, Pool):
        remotes, discovery = None, Discovery(workers.addresses, client_keys(settings.keys or workers.keys))
    else:
        remotes = read_remotes(os.environ.get("ZMQVEC_WORKERS", "") if workers is None else workers)
        discovery = Discovery([remote.address for remote in remotes], client_keys(settings.keys))
    tasks = read_tasks(env, remotes or [], settings)
    if (settings.min_workers or isinstance(tasks, tuple)) and remotes != []:
        fixed_counts(remotes or [], own_num_envs(settings))  # A mistake raises before any wait.
    start = _Start(Starters(discovery, remotes, settings, tasks), discovery, settings, tasks)
    with explained(ZmqVecError, "cannot connect"):
        envs = start.with_at_least(settings.min_workers) if settings.min_workers else start.with_everyone()
    try:
        while start.warnings:
            warnings.warn(start.warnings.pop(), stacklevel=2)
    except BaseException:  # A filter made it an error.
        envs.close()
        raise
    return envs


class _Start:
    """Opens the batches on the workers that are present.

    Attributes:
        warnings: Those of the vector env that was opened, and not yet shown.
    """

    def __init__(self, starters: Starters, discovery: Discovery, options: Options, env: Tasks) -> None:
        self._starters, self._discovery, self._options, self._env = starters, discovery, options, env
        self._failed: list[tuple[WorkerInfo, ZmqVecError]] = []  # They answered, but opened no batch.
        self.warnings: set[str] = set()

    def with_everyone(self) -> ZmqVectorEnv:
        present = self._starters.everyone()
        env, total = self._env, own_num_envs(self._options)
        if isinstance(env, tuple):
            groups = divide_among(present.workers, total, env, stand_ins=False)
        else:
            groups = [
                [Share(remote, w, w.entry(remote.env or env)) for w in own] for remote, own in present.workers
            ]
            divide(groups, total)
        try:
            return self._open(groups, present)
        except OtherRevisionError as error:
            if len(present.distinct) > 1:
                error.args = (f"{error}. To start on the workers that agree, pass min_workers=",)
            raise

    def with_at_least(self, count: int) -> ZmqVectorEnv:
        """Start over without the workers that fail to open a batch, for as long as enough remain."""
        while True:
            present, groups = self._find_room(count)
            try:
                envs = self._open(groups, present)
            except SomeDidNotOpenError as failure:
                errors = failure.errors
            except WorkerLostError as error:  # It was gone when asked for room.
                errors = [error]
            else:
                if present.absent:
                    used, absent = len(present.distinct), list_absent(present.absent)
                    logger.warning("starting with %d workers, and for now without these:%s", used, absent)
                return envs
            tried = {str(share.worker.address): share.worker for group in groups for share in group}
            self._failed += _to_leave_out(tried, errors)

    def _find_room(self, count: int) -> tuple[Present, list[list[Share]]]:
        """Wait for that many workers, and for more while those could never hold the envs."""
        left_out = {str(worker.address): error for worker, error in self._failed}
        present = self._starters.at_least(count, left_out)
        while True:
            try:
                return present, divide_among(present.workers, own_num_envs(self._options), self._env)
            except RefusedError as no_room:
                no_room.args = (f"{no_room}{list_absent(present.absent)}",)
                try:
                    present = self._starters.at_least(len(present.distinct) + 1, left_out)
                except ZmqVecError:
                    raise no_room from None

    def _open(self, groups: list[list[Share]], present: Present) -> ZmqVectorEnv:
        def prepare(directory: Directory) -> None:
            self.warnings = directory.spec.warnings
            for worker in present.distinct:
                directory.snapshot_keys.see(worker)
            for worker, error in self._failed:
                directory.health.failed(worker, first_line(error), time.monotonic(), at_open=True)

        shares = [share for group in groups for share in group if share.num_envs]
        reserve = partial(_reserve, os.urandom(ID_BYTES), shares, self._options, self._discovery)
        return open_vector(groups, self._options, self._discovery, reserve=reserve, prepare=prepare)


def _to_leave_out(
    tried: dict[str, WorkerInfo], errors: list[Exception]
) -> list[tuple[WorkerInfo, ZmqVecError]]:
    """Return the workers to do without, at least one, after some batches failed to open.

    Spaces and revisions are compared with those of the batch that happened to open first. The side with more
    workers stays, or else the side that was listed first.
    """
    failed: dict[str, ZmqVecError] = {}
    for error in errors:
        if not isinstance(error, ZmqVecError) or error.worker not in tried:
            raise error
        failed.setdefault(error.worker, error)
    differing = [address for address in tried if isinstance(failed.get(address), DiffersError)]
    agreeing = [address for address in tried if address not in failed]
    if differing and agreeing:
        first = next(address for address in tried if address in (differing[0], agreeing[0]))
        if (len(differing), first in differing) > (len(agreeing), first in agreeing):
            cause = failed[differing[0]]
            for address in differing:
                del failed[address]
            for address in agreeing:
                failed[address] = RefusedError(f"worker {address} is the odd one: {cause}", worker=address)
    return [(tried[address], error) for address, error in failed.items()]


def _reserve(ticket: bytes, shares: list[Share], options: Options, discovery: Discovery) -> bytes:
    """Hold room on every worker, waiting in line if asked to.

    All clients take their workers in one order, so no two can each hold what the other waits for.
    """
    deadline = time.monotonic() + seconds(options.wait)
    wanted: dict[str, tuple[Share, int, int]] = {}
    for share in sorted(shares, key=lambda share: share.worker.worker_id):
        if "reserve" in share.worker.features:
            _, envs, batches = wanted.get(share.worker.worker_id, (share, 0, 0))
            wanted[share.worker.worker_id] = (
                share,
                envs + share.num_envs,
                batches + len(share.batch_sizes(options)),
            )
    request = {"op": "reserve", "ticket": ticket, "client": discovery.client}
    asked = set()
    try:
        while True:
            for share, envs, batches in wanted.values():
                address = share.worker.address
                asked.add(address)
                fields = request | {"envs": envs, "batches": batches, "wait": options.wait != 0}
                timeout = options.timeouts(share.remote).connect
                answer = exchange({address: fields}, discovery.keys, timeout)[address]
                error = answer.get("error") if isinstance(answer, dict) else None
                details = error if isinstance(error, dict) and type(error.get("code")) is str else {}
                full = details.get("code") == "full" and details.get("never") is not True
                if full and time.monotonic() < deadline:
                    time.sleep(_RETRY_SECONDS)
                    break
                try:
                    checked(address, answer)
                except RefusedError as refusal:
                    if full:
                        refusal.args = (f"{refusal}. {wait_advice(options.wait)}",)
                    elif details.get("code") == "full":
                        refusal.args = (f"{refusal}. Waiting with wait= cannot help: ask for fewer",)
                    raise
            else:
                return ticket
    except BaseException:
        exchange(dict.fromkeys(asked, request | {"envs": 0}), discovery.keys, 0.5)
        raise
