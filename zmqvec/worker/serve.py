"""Running a worker in the foreground."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from zmqvec.envs.factories import Target
from zmqvec.policy.policy import require_extra
from zmqvec.protocol.seals import fingerprint
from zmqvec.transport.addresses import need_unix
from zmqvec.worker.config import make_settings
from zmqvec.worker.logs import logging_to_stderr
from zmqvec.worker.metrics import serving_metrics
from zmqvec.worker.preflight import preflight
from zmqvec.worker.server import Worker

logger = logging.getLogger("zmqvec.worker")


def serve(
    *envs: Target | Mapping[str, Target],
    on_ready: Callable[[str], object] | None = None,
    **options: Any,
) -> None:
    """Run a worker until SIGTERM, SIGHUP or Ctrl-C; outside the main thread, until the program ends.

    Args:
        *envs: What to serve: `"ENV"`, `"NAME=ENV"`, a callable, or a dict from names to either.
        on_ready: Gets the address, with its real port, once the worker listens.
        **options: The keys of worker.toml, and `config` for such a file. They win over ZMQVEC_* variables.
            None means not given. docs/operating.md explains each.

    Raises:
        TypeError, ValueError: An env or an option is wrong.
        RefusedError: The keys cannot be read, or the address is open to others without keys or `insecure`.
        ZmqVecError: An env failed its `preflight`.
        OSError: The worker cannot listen there.
        ImportError: `metrics_port` or `allow_policies` is given without its extra.
    """
    need_unix("Serving envs")
    if on_ready is not None and not callable(on_ready):
        raise TypeError(f"on_ready must be a callable that takes the address, got {on_ready!r}")
    settings = make_settings(envs, options)
    if settings.allow_policies:
        require_extra("--allow-policies")
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_to_stderr(settings.log_format))
        reports = preflight(settings)
        worker = stack.enter_context(Worker(settings))
        for name, alone in reports.items():
            worker.batches.unshareable.learn(name, alone)
        stack.enter_context(worker.stopping_on_signals())
        if settings.metrics_port is not None:
            # Metrics have no keys, so they are open only if the operator says so, or the worker is too.
            host = settings.metrics_host or ("127.0.0.1" if settings.keys else worker.listener.host)
            own = not (settings.metrics_host or settings.open_to_all)
            metrics = serving_metrics(worker.report, host, settings.metrics_port, own_user_only=own)
            logger.info("metrics at %s", stack.enter_context(metrics))
        names = ", ".join(served.name for served in settings.envs)
        whom = "anyone" if settings.open_to_all else "this user only"
        access = "with keys" if settings.keys else f"without keys, to {whom}"
        logger.info("serving %s on %d cores, %s", names, worker.handlers.cores, access)
        if worker.batches.snapshot_keys:
            logger.info("sealing snapshots with the key %s", fingerprint(worker.batches.snapshot_keys[0]))
        elif settings.snapshot_keys:
            logger.warning("--snapshot-key has no effect without --allow-snapshots")
        if settings.watchers and not settings.keys:
            logger.warning("--watcher has no effect without --keys: every client sees as much")
        if settings.open_to_all and any(
            each.keep_warm and not each.keep_warm_for_all for each in settings.envs
        ):
            logger.warning(
                "--keep-warm has no effect with --insecure, which cannot tell clients apart. "
                "Use --keys, or --keep-warm-for-all"
            )
        logger.info("listening on %s", worker.listener.address, extra={"address": worker.listener.address})
        if on_ready:
            on_ready(worker.listener.address)
        worker.run()
        logger.info("stopped")
