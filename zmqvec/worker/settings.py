"""Everything that an operator can set, with its default. docs/operating.md explains each."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zmqvec.envs.factories import Target
from zmqvec.protocol.limits import MIB, Limits


@dataclass(frozen=True)
class Served:
    """One entry of the catalog.

    Attributes:
        num_envs: What a client gets if it names no number; None for one per core.
        keep_warm: Seconds for which a closed batch's envs are kept for the next client; may be infinite.
        environ: Variables for each runner, by `slot_environ`'s rules.
    """

    name: str
    target: Target
    num_envs: int | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    allow_kwargs: Collection[str] = ()
    allow_attrs: Collection[str] = ()
    envs_per_process: int | None = None
    keep_warm: float = 0.0
    native: bool = False
    environ: Mapping[str, Any] = field(default_factory=dict)

    def slot_environ(self, slot: int) -> dict[str, str]:
        """A list gives slots its items in turn, `{start, step}` counts up, and `{slot}` is filled in."""
        variables = {}
        for name, rule in self.environ.items():
            if isinstance(rule, Mapping):
                rule = rule["start"] + slot * rule.get("step", 1)
            elif isinstance(rule, list | tuple):
                rule = rule[slot % len(rule)]
            variables[name] = str(rule).replace("{slot}", str(slot))
        return {**variables, "ZMQVEC_SLOT": str(slot)}


@dataclass(frozen=True)
class Settings:
    """The settings of a whole worker.

    Attributes:
        cores: What to offer clients; None for as many as this process may use.
        lease_cap: Seconds after which an expired batch is closed even if its room is not needed.
        grace: Seconds that envs get to finish and close, on `close` and on SIGTERM.
        private: This is `make_vec`'s own worker, which trusts its one client fully.
    """

    envs: Sequence[Served]
    bind: str = "tcp://127.0.0.1:5555"
    keys: str | None = None
    insecure: bool = False
    cores: int | None = None
    max_envs: int = 16384
    max_runners: int = 256
    max_envs_per_client: int | None = None
    max_runners_per_client: int | None = None
    max_message_mb: float = Limits.max_message_bytes / MIB
    lease: float = 60.0
    lease_cap: float | None = None
    grace: float = 8.0
    metrics_port: int | None = None
    metrics_host: str | None = None
    log_format: str = "text"
    private: bool = False

    @property
    def limits(self) -> Limits:
        return Limits(max_message_bytes=int(self.max_message_mb * MIB))

    @property
    def per_client(self) -> tuple[int, int]:
        """The most envs and runners that one client can have."""
        return (
            min(self.max_envs_per_client or self.max_envs, self.max_envs),
            min(self.max_runners_per_client or self.max_runners, self.max_runners),
        )

    @property
    def longest_silence(self) -> float:
        if self.private:
            return math.inf
        return max(self.lease, 60 * self.lease if self.lease_cap is None else self.lease_cap)
