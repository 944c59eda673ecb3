"""Running a worker in the foreground."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from zmqvec.batch.factories import Target
from zmqvec.worker.logs import logging_to_stderr
from zmqvec.worker.server import Worker
from zmqvec.worker.settings import Served, Settings

logger = logging.getLogger("zmqvec.worker")


def serve(*envs: Target, on_ready: Callable[[str], None] | None = None, **options: Any) -> None:
    """Run a worker until SIGTERM or Ctrl-C."""
    own = {name: options.pop(name) for name in list(options) if name in Served.__dataclass_fields__}
    catalog = []
    for env in envs:
        name, _, target = env.rpartition("=") if isinstance(env, str) else (env.__name__, "", env)
        catalog.append(Served(name or str(target), target, **own))
    run(Settings(catalog, **options), on_ready)


def run(settings: Settings, on_ready: Callable[[str], None] | None = None) -> None:
    with logging_to_stderr(settings.log_format), Worker(settings) as worker, worker.stopping_on_signals():
        names = ", ".join(served.name for served in settings.envs)
        access = "with keys" if settings.keys else "without keys"
        logger.info("serving %s with %d cores, %s", names, worker.desk.cores, access)
        logger.info("listening on %s", worker.gate.address, extra={"address": worker.gate.address})
        if on_ready:
            on_ready(worker.gate.address)
        worker.run()
        logger.info("stopped")
