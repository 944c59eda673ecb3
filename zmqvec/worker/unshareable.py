"""Which of a worker's envs need a process each, as its runners have found. No I/O.

A runner reports that as a map `alone`: the `cause`, `max_batches` (how many such processes the machine's
memory holds), and `lasting`, which is false if the cause came only from one client's `threads`.
"""

from __future__ import annotations

import logging
from typing import Any

from zmqvec.errors import printable
from zmqvec.protocol.messages import Refusal

logger = logging.getLogger("zmqvec.worker")


class Unshareable:
    """Remembers the reports, so that later clients plan a process for each env without a failed try."""

    def __init__(self) -> None:
        self.reports: dict[str, dict[str, Any]] = {}  # By the env's name.

    def learn(self, name: str, alone: dict[str, Any] | None) -> None:
        if not (alone and alone["lasting"]):
            return
        if name not in self.reports:
            logger.warning(
                "each env of %s gets a process of its own: %s. If they may share everything, pass --share",
                name,
                printable(alone["cause"], 500),
                extra={"env": name},
            )
            self.reports[name] = alone

    def check(self, name: str, size: int) -> None:
        """Refuse a batch that a runner would refuse, with the same error."""
        if size > 1 and (alone := self.reports.get(name)):
            raise Refusal(
                "unsupported",
                f"the envs of {name} cannot share a process: {alone['cause']}. Open batches of one env, or "
                "pass share=True if they may share everything",
                alone=alone,
            )
