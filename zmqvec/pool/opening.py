"""From the workers' shares to a vector env with open batches."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

from zmqvec.client import seeds
from zmqvec.client.batches import Batch, Origin, State
from zmqvec.client.budget import Budget
from zmqvec.client.client import Client
from zmqvec.client.options import Options, kwargs_per_env
from zmqvec.client.spec import Spec
from zmqvec.client.vector_env import ZmqVectorEnv
from zmqvec.client.worker_info import AloneError, WorkerInfo
from zmqvec.client.workers import Workers
from zmqvec.pool.directory import Directory
from zmqvec.pool.discovery import Discovery
from zmqvec.pool.placement import Share
from zmqvec.pool.workers import PoolWorkers
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import Draft
from zmqvec.transport.addresses import Address

logger = logging.getLogger("zmqvec")


class SomeDidNotOpenError(Exception):
    """Under `min_workers`, the errors of the batches that did not open, while all the others did."""

    def __init__(self, errors: list[Exception]) -> None:
        self.errors = errors


def open_vector(
    groups: Sequence[Sequence[Share]],
    options: Options,
    discovery: Discovery | None,
    *,
    reserve: Callable[[], bytes | None] = lambda: None,
    prepare: Callable[[Directory], None] = lambda directory: None,
    factories: Callable[[range], dict[str, Any]] | None = None,
    watch: Sequence[tuple[int, Callable[[], None]]] = (),
    on_close: Callable[[], None] = lambda: None,
) -> ZmqVectorEnv:
    """Open the batches of these shares, and return their vector env.

    Args:
        discovery: None runs the envs in this process.
        reserve: Makes sure of room on the workers, and returns the ticket for it.
        prepare: Tells the directory what is known of the workers, before any batch opens.
        factories: For a private worker: returns the fields of `open` that build the envs with these ids.
        watch: Descriptors to read while waiting for the envs, each with its callback.
        on_close: Called when the vector env is closed.
    """
    shares = [share for group in groups for share in group if share.num_envs]
    closing = contextlib.ExitStack()  # Empty while there may be another round.
    while True:
        # Only a runner can tell how its envs may be placed. Each round that it objects to changes the plan.
        try:
            client, first_seeds = _open(
                groups, options, discovery, reserve, prepare, factories, watch, closing.close
            )
        except (AloneError, SomeDidNotOpenError) as failure:
            if not _set_apart(shares, getattr(failure, "errors", [failure]), options):
                raise
            continue
        if client.spec.seeds_each or not _put_together(shares, options):
            break
        client.close()
    try:
        for share in shares:
            if share.entry.alone and len(share.batch_sizes(options)) > share.batches_wanted(options):
                logger.warning(
                    "each env gets a process of its own, since %s. "
                    "Pass share=True if they may share all their state",
                    share.entry.alone.cause,
                )
                break
        closing.callback(on_close)
        return ZmqVectorEnv(client, first_seeds)
    except BaseException:
        client.close()
        raise


def _set_apart(shares: Sequence[Share], errors: Sequence[Exception], options: Options) -> bool:
    """Plan a process for each env of the kinds that a runner has refused. Tell whether that is new."""
    changed = False
    for error in errors:
        if isinstance(error, AloneError) and not options.share:
            ends = itertools.accumulate(share.num_envs for share in shares)
            name = next(
                share.entry.name for share, end in zip(shares, ends, strict=True) if error.env_ids[0] < end
            )
            for share in shares:
                if share.entry.name == name and not share.entry.alone:
                    share.entry, changed = share.entry._replace(alone=error.alone), True
    return changed


def _put_together(shares: Sequence[Share], options: Options) -> bool:
    """Plan one batch on each worker, unless the user chose a number. Tell whether that changes the plan."""
    before = [share.batch_sizes(options) for share in shares]
    for share in shares:
        share.together = True
    return before != [share.batch_sizes(options) for share in shares]


def _open(
    groups: Sequence[Sequence[Share]],
    options: Options,
    discovery: Discovery | None,
    reserve: Callable[[], bytes | None],
    prepare: Callable[[Directory], None],
    factories: Callable[[range], dict[str, Any]] | None,
    watch: Sequence[tuple[int, Callable[[], None]]],
    on_close: Callable[[], None],
) -> tuple[Client, list[int | None]]:
    workers = [share.worker for group in groups for share in group if share.num_envs]
    for worker in workers:
        worker.require(options.features())
    features = frozenset.intersection(*(worker.features for worker in workers))
    limits = Limits(*map(min, zip(*(astuple(worker.limits) for worker in workers), strict=True)))
    spec = Spec(options, features, limits, private=factories is not None)
    total = sum(share.num_envs for group in groups for share in group)
    first_seeds = seeds.expand(options.seed, range(total), big="big_seeds" in features)
    rendering = {} if options.render_mode is None else {"render_mode": options.render_mode}
    kwargs = [{**own, **rendering} for own in kwargs_per_env(options.env_kwargs, total)]
    start = 0
    for group in groups:
        remote, count = group[0].remote, sum(share.num_envs for share in group)
        for index, own in enumerate(kwargs_per_env(remote.env_kwargs, count)):
            kwargs[start + index].update(own)
            if remote.seed is not None:
                first_seeds[start + index] = int(remote.seed) + index
        start += count
    spec.env_kwargs = kwargs
    planned = [(share, size) for group in groups for share in group for size in share.batch_sizes(options)]
    if not options.share and any(share.entry.alone for share, _ in planned):
        spec.max_batch_envs = 1
    shared: dict[str, Any] = {"client": discovery.client if discovery else None}
    batches, first, spec.num_batches = list[Batch](), 0, len(planned)
    for number, (share, size) in enumerate(planned):
        ids, name = range(first, first := first + size), share.entry.name
        # The factories come first, as they prepare for the others' pickles.
        fields = {**(factories(ids) if factories else {}), "env": name, "share": bool(options.share)}
        origin = Origin(
            number, name, options.timeouts(share.remote), partial(_opening, spec, shared, fields, kwargs)
        )
        origin.opening(ids, share.worker, None)  # What cannot be sent raises now, before any batch is open.
        batches.append(
            Batch(origin, ids, share.worker, spec.simulator(name, ids), Budget(options.max_restarts))
        )
    pool = discovery and PoolWorkers(Directory(discovery, spec), _processes(groups, options))
    client = Client(spec, batches, pool or Workers(), on_close)
    try:
        if pool:
            prepare(pool.directory)
            pool.serve(client)
        for fd, callback in watch:
            client.links.poller.add(fd, callback)
        shared["ticket"] = reserve()
        _open_batches(client, patient=options.min_workers is not None)
        shared["ticket"] = None
        if pool:
            pool.start_watching()
        return client, first_seeds
    except BaseException:
        client.close()
        raise


def _open_batches(client: Client, *, patient: bool) -> None:
    """If `patient`, wait for all even if one fails, since `connect` may go on without it."""
    batches = client.batches

    def ended() -> bool:
        failed = not patient and any(batch.error for batch in batches)
        return failed or all(batch.state is State.READY or batch.error for batch in batches)

    with client.interrupts:
        for batch in batches:
            client.lifecycle.open(batch, batch.worker)
        client.run(ended)
    if errors := [batch.error for batch in batches if batch.error]:
        raise SomeDidNotOpenError(errors) if patient else errors[0]


def _compact(kwargs: list[dict[str, Any]]) -> Any:
    first = kwargs[0]
    same = all(
        own.keys() == first.keys() and all(own[name] is first[name] for name in first) for own in kwargs
    )
    return first if same else kwargs


def _opening(
    spec: Spec,
    shared: dict[str, Any],
    own: dict[str, Any],
    kwargs: list[dict[str, Any]],
    ids: range,
    worker: WorkerInfo,
    purpose: str | None,
) -> Draft:
    """Return the `open` for some or all of the envs that began in one batch, which had the fields `own`.

    Args:
        purpose: "restart" or "move", which the worker tells its operator; None for a vector's first batches.
    """
    fields = {"num_envs": len(ids), "kwargs": _compact(kwargs[ids.start : ids.stop]), "first_env": ids.start}
    return spec.open_request(own | fields | shared | ({purpose: True} if purpose else {}), worker)


def _processes(groups: Sequence[Sequence[Share]], options: Options) -> Callable[[Address], int | None]:
    """Return a function that gives a worker's `processes`. One that joins later gets the lowest of any."""
    given = {
        share.worker.address: share.remote.processes or options.processes for each in groups for share in each
    }
    lowest = min(filter(None, given.values()), default=None)
    return lambda address: given.get(address, options.processes or lowest)
