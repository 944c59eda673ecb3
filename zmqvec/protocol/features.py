"""The protocol's optional features (section 7): which of them we have, and which a client can do without."""

from __future__ import annotations

import sys

# A batch has these wherever it runs, also in the caller's process.
OF_BATCH = (
    *("frames", "lz4", "msgpack_numpy", "raw_actions", "big_seeds", "vector_rewards"),
    *("same_step", "disabled", "freeze", "info_steps", "subsets", "reset_mask", "step_many"),
    *("invoke", "restore", "run", "threads", "native", "snapshots", "rollout"),
)
HAS_DIRECT = sys.platform == "linux"  # The direct link needs abstract socket names.

# A client asks for these of each worker apart, so a lost batch may move to a worker that lacks them.
DISPENSABLE = frozenset(
    {"direct", "handover", "lease", "notify", "reserve", "snapshots", "status"}
    | {"pictures", "vector_rewards", "run", "rollout"}
)


def of_worker(*, private: bool, snapshots: bool, policies: bool, pictures: bool) -> list[str]:
    """Return what a worker lists in `hello`. A private one ends with its client, so it needs no leases."""
    own = ["resend", "notify", "reserve", "status", "handover"]
    allowed = {"snapshots": snapshots, "rollout": policies}
    of_batch = [feature for feature in OF_BATCH if private or allowed.get(feature, True)]
    return [*of_batch, *own, *["direct"] * HAS_DIRECT, *["lease"] * (not private), *["pictures"] * pictures]
