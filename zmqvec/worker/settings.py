"""Everything that an operator can set, each declared once. docs/operating.md explains them.

A field made with `setting` is a keyword of `zmqvec.serve` and a key of worker.toml. Unless its value is a
table, it is also a flag of `zmqvec serve` and a ZMQVEC_* variable.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zmqvec.envs.attributes import PolicyLimits
from zmqvec.envs.factories import Target
from zmqvec.envs.opening import MAX_BATCH_ENVS
from zmqvec.envs.redaction import secret_texts
from zmqvec.envs.revisions import factory_module, source_hash
from zmqvec.protocol import pickles
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.runner.counters import MAX_RUNNERS
from zmqvec.worker import options
from zmqvec.worker.options import number, options_of, seconds, setting, whole


@dataclass(frozen=True)
class Served:
    """One entry of the catalog: an env that clients can ask for, with its own settings."""

    name: str
    target: Target
    num_envs: int | None = setting(
        None, whole(1), "Envs for a client that names no number. Default: one per core."
    )
    kwargs: Mapping[str, Any] = setting({}, options.KWARGS)
    allow_kwargs: Collection[str] = setting(
        (), options.NAMES, "An argument that clients may pass. Repeatable, or all.", flag="--allow-kwarg"
    )
    allow_attrs: Collection[str] = setting(
        (), options.NAMES, "What clients may read, set or call. Repeatable, or all.", flag="--allow-attr"
    )
    share: bool = setting(
        False, options.SWITCH, "Let the envs of a process share everything, with no isolation."
    )
    envs_per_process: int | None = setting(
        None, whole(1, MAX_BATCH_ENVS), "The most envs that one process may hold."
    )
    keep_warm: float = setting(  # True is held as infinity.
        0.0, options.SWITCH_OR_SECONDS, "Keep closed envs for their key or user: seconds, or true for ever."
    )
    keep_warm_for_all: bool = setting(
        False, options.SWITCH, "Give kept envs to any client, with whatever `reset` does not clear."
    )
    native: bool = setting(False, options.SWITCH, "Host the env's own vector implementation.")
    render_mode: str | None = setting(
        None, options.TEXT, "Build envs with this render mode. rgb_array gives pictures.", metavar="MODE"
    )
    environ: Mapping[str, Any] = setting({}, options.ENVIRON)  # For each runner, by `slot_environ`'s rules.
    revision: str | None = setting(
        None,
        options.LABEL,
        "Names this build of the simulator. Default: its version and a hash of its source.",
    )
    preflight: bool = setting(False, options.SWITCH, "Build, reset and step each env once before listening.")
    preflight_timeout: float = setting(300.0, seconds(0.1), "Time for each env's preflight. Default: {:g}.")

    @functools.cached_property
    def secrets(self) -> list[str]:
        """What the operator gave the env, as texts to keep from clients."""
        factory = self.target if callable(self.target) else None
        return secret_texts(self.environ, self.kwargs, factory)

    def order(
        self, *, private: bool, snapshot_keys: Sequence[bytes] = (), policy_limits: PolicyLimits | None = None
    ) -> dict[str, Any]:
        """Return the message that tells a runner to serve this env."""
        # What the main script defines travels inside the recipe, so a runner never sees that file.
        script = getattr(sys.modules["__main__"], "__file__", None)
        rendering = {"render_mode": self.render_mode} if self.render_mode else {}
        return {
            "op": "serve",
            "recipe": pickles.dumps((self.target, {**rendering, **self.kwargs})),
            "allow_attrs": list(self.allow_attrs),
            "secrets": self.secrets,
            "native": self.native,
            "share": self.share,
            "private": private,
            "snapshot_keys": list(snapshot_keys),
            "policy_limits": policy_limits and list(policy_limits),
            "revision": self.revision,
            "script": source_hash(script) if script and factory_module(self.target) == "__main__" else None,
        }

    def slot_environ(self, slot: int) -> dict[str, str]:
        """Return a runner's variables.

        A list gives slots its items in turn, `{start, step}` counts up, and `{slot}` is filled in.
        """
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
    """The settings of a whole worker."""

    envs: Sequence[Served]
    bind: str = setting("tcp://127.0.0.1:5555", options.ADDRESS, "Where to listen. Default: {}.")
    keys: str | None = setting(
        None, options.PATH, "Encrypt, and admit only this folder's clients.", metavar="DIR"
    )
    insecure: bool = setting(False, options.SWITCH, "Without keys, serve other users and other machines.")
    allow_snapshots: bool = setting(
        False, options.SWITCH, "Let clients save and load envs, private attributes included."
    )
    snapshot_keys: Sequence[str] = setting(
        (),
        options.PATHS,
        "A key for snapshots. Repeatable: the first seals. Default: from --keys, or this user's own.",
        flag="--snapshot-key",
    )
    allow_policies: bool = setting(
        False, options.SWITCH, "Run clients' ONNX models beside the envs, for rollouts."
    )
    max_policy_mb: float = setting(
        64.0, number("MiB", "MIB", 0.001, 2047), "The largest model. Default: {:g}."
    )
    max_policy_memory_mb: float = setting(
        1024.0, number("MiB", "MIB", 16, 1 << 24), "Memory to load a model, and to run it. Default: {:g}."
    )
    max_policy_seconds: float = setting(
        10.0, seconds(0.5), "Time to load a model, and for each of its steps. Default: {:g}."
    )
    allow_watch: bool = setting(False, options.SWITCH, "Give out pictures of the envs, for `zmqvec watch`.")
    watchers: Collection[str] = setting(
        (),
        options.NAMES,
        "A key's name that may see all clients' pictures and errors. Repeatable, or all.",
        flag="--watcher",
    )
    cores: int | None = setting(None, whole(1, MAX_RUNNERS), "Cores to offer. Default: all that it may use.")
    max_envs: int = setting(16384, whole(1), "Envs for all clients together. Default: {}.")
    max_runners: int = setting(256, whole(1, MAX_RUNNERS), "Processes for all clients. Default: {}.")
    max_envs_per_client: int | None = setting(None, whole(1), "Envs for one client.")
    max_runners_per_client: int | None = setting(None, whole(1), "Processes for one client.")
    max_message_mb: float = setting(
        Limits.max_message_bytes / MIB,
        number("MiB", "MIB", 0.01, 4095),
        "The largest message. Default: {:g}.",
    )
    lease: float = setting(
        60.0, seconds(0.1), "Silence after which others may take a client's room. Default: {:g}."
    )
    lease_cap: float | None = setting(
        None, seconds(0.1), "Silence after which its envs are closed anyway. Default: 60 leases."
    )
    # The grace applies on `close` and on SIGTERM.
    grace: float = setting(8.0, seconds(0), "Time for envs to finish and close. Default: {:g}.")
    handover: float | None = setting(
        None, seconds(0), "Time at shutdown for clients to move their envs away. Default: half the grace."
    )
    metrics_port: int | None = setting(
        None, whole(0, 65535), "Serve Prometheus metrics on this port.", metavar="PORT"
    )
    metrics_host: str | None = setting(
        None,
        options.TEXT,
        "Serve them to anyone at this host. Default: only to this user, unless --insecure.",
        metavar="HOST",
    )
    log_format: str = setting(
        "text", options.LOG_FORMAT, "The form of the log. Default: {}.", metavar="text|json"
    )
    private: bool = False  # This is `make_vec`'s own worker, which trusts its one client fully.

    @property
    def own_user_only(self) -> bool:
        return not (self.keys or self.insecure)

    @property
    def open_to_all(self) -> bool:
        """Anyone may connect, and clients cannot be told apart."""
        return self.insecure and not self.keys

    @property
    def limits(self) -> Limits:
        return Limits(max_message_bytes=int(self.max_message_mb * MIB))

    @property
    def policy_limits(self) -> PolicyLimits | None:
        if self.private or not self.allow_policies:
            return None
        return PolicyLimits(int(self.max_policy_mb * MIB), int(self.max_policy_memory_mb * MIB))

    @property
    def per_client(self) -> tuple[int, int]:
        """The most envs and runners that one client can have."""
        return (
            min(self.max_envs_per_client or self.max_envs, self.max_envs),
            min(self.max_runners_per_client or self.max_runners, self.max_runners),
        )

    @property
    def handover_seconds(self) -> float:
        if self.private:
            return 0.0  # Its client has no other worker to move to.
        return self.grace / 2 if self.handover is None else self.handover

    @property
    def shutdown_seconds(self) -> float:
        """When a shutdown kills the last envs. By default, the hand-over fits inside the grace."""
        return max(self.grace, self.handover_seconds + self.grace / 2)

    @property
    def longest_silence(self) -> float:
        if self.private:
            return math.inf
        return max(self.lease, 60 * self.lease if self.lease_cap is None else self.lease_cap)


WORKER_OPTIONS = options_of(Settings)
ENV_OPTIONS = options_of(Served)
