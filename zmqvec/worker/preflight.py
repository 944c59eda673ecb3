"""`--preflight`: trying each env in a runner before the worker listens, so that a broken one never serves."""

from __future__ import annotations

import contextlib
import logging
import time
from typing import Any

from zmqvec.errors import ZmqVecError
from zmqvec.runner.supervisor import Process, Supervisor
from zmqvec.transport.poller import Poller
from zmqvec.transport.unix_connection import CONTROL
from zmqvec.worker.settings import Served, Settings

_POLL_SECONDS = 0.1

logger = logging.getLogger("zmqvec.worker")


def preflight(settings: Settings) -> dict[str, dict[str, Any] | None]:
    """Build, reset, step and close each env that asks for it. Raises ZmqVecError for the first that fails.

    Returns:
        For each of those envs, its runner's report that it needs a process of its own, or None.
    """
    reports = {}
    for served in settings.envs:
        if served.preflight:
            logger.info("preflight: trying %s", served.name)
            outcome = _try(served, settings)
            if outcome["failure"]:
                raise ZmqVecError(f"preflight: {served.name} {outcome['failure']}")
            reports[served.name] = outcome.get("alone")
    return reports


def _try(served: Served, settings: Settings) -> dict[str, Any]:
    outcomes: list[dict[str, Any]] = []  # The first counts.

    def on_message(process: Process, tag: int, message: Any) -> None:
        if tag == CONTROL and message["op"] == "tried":
            outcomes.append(message)
            supervisor.stop(process, settings.grace)

    def on_exit(_: Process, how: str, last_lines: str) -> None:
        said = f". Its last output:\n{last_lines}" if last_lines else ""
        outcomes.append({"failure": f"failed: its runner {how}{said}"})

    with (
        contextlib.closing(Poller()) as poller,
        contextlib.closing(Supervisor(poller, settings.limits, on_message, on_exit)) as supervisor,
    ):
        process = supervisor.start(served.slot_environ, 1)
        supervisor.tell(process, served.order(private=False))
        supervisor.tell(process, {"op": "preflight"})
        deadline = time.monotonic() + served.preflight_timeout
        while supervisor.processes:
            for callback in poller.wait(_POLL_SECONDS):
                callback()
            if not outcomes and time.monotonic() > deadline:
                late = f"took over {served.preflight_timeout:g} s; --preflight-timeout allows longer"
                outcomes.append({"failure": late})
                supervisor.stop(process, 0)
            supervisor.tick(time.monotonic())
    return outcomes[0]
