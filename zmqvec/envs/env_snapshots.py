"""One env's whole state: what its own objects hold, and what isolation keeps for it in the process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from zmqvec.envs.sealing import Saved
from zmqvec.envs.snapshots.errors import ADVICE
from zmqvec.envs.snapshots.state import SnapshotError, capture, prepare
from zmqvec.isolation.sharing import Sharing


class PreparedEnv(NamedTuple):
    extra: dict[str, Any]
    apply: Callable[[], None]


def save_env(
    env: Any, number: int, isolation: Sharing, extra: dict[str, Any], kwargs: dict[str, Any]
) -> Saved:
    """Call this in the env's turn. Raises SnapshotError."""
    if cause := isolation.hidden_state(env):
        raise SnapshotError(f"cannot take a snapshot: the env {cause}, whose state cannot be seen. {ADVICE}")
    values, held, shared = isolation.save(number)
    try:
        return Saved(capture(env, extra | values, kwargs, held), shared)
    except SnapshotError:
        if not (values.get("variables") and hasattr(getattr(env, "unwrapped", env), "__snapshot__")):
            raise
    # A variable may be the handle of the very engine that the env's `__snapshot__` is there for.
    return Saved(capture(env, extra | values | {"variables": None}, kwargs, held), shared)


def prepare_env(
    env: Any, number: int, isolation: Sharing, saved: Saved, kwargs: dict[str, Any]
) -> PreparedEnv:
    """Check that an env can take a state, and change nothing. Call this, and `apply`, in the env's turn."""
    loading = isolation.loading(number)
    prepared = prepare(env, saved.captured, kwargs, loading.find, loading.twin)

    def restore() -> Any:
        prepared.apply()
        return env

    return PreparedEnv(prepared.extra, partial(loading.apply, prepared.extra, saved.generators, restore))
