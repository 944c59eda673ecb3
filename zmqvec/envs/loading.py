"""The requests `snapshot` and `load` (section 7.19 of the protocol)."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Sequence

from zmqvec.envs.attributes import Access
from zmqvec.envs.autoreset import STATE_NAMES
from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.fields import read_envs, read_seeds
from zmqvec.envs.replies import Fields, result_fields
from zmqvec.envs.sealing import Saved, seal, unseal
from zmqvec.envs.single import EnvBatch
from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import Refusal, field, list_field
from zmqvec.protocol.seals import Sealed, read_sealed, write_sealed
from zmqvec.table.leaves import take

logger = logging.getLogger("zmqvec")


class Loader:
    """Args:
    dispatch: Runs a request of a log, as if it had just come from the client.
    """

    def __init__(self, batch: Batch, access: Access, dispatch: Callable[[Fields], Fields]) -> None:
        if not (access.private or access.snapshot_keys):
            raise Refusal("not_allowed", "snapshots need `--allow-snapshots` on the worker")
        if not isinstance(batch, EnvBatch):
            raise Refusal("unsupported", "a native vector env has no snapshots; host its single envs instead")
        self._batch, self._keys, self._dispatch = batch, access.snapshot_keys, dispatch

    def snapshot(self, request: Fields) -> Fields:
        started = time.perf_counter()
        fields = write_sealed(self._sealed(envs := read_envs(self._batch, request)))
        fields |= {"drew": self._batch.drew_globals, "digests": self._batch.digests(envs)}
        return fields | {"seconds": time.perf_counter() - started}

    def _sealed(self, envs: Sequence[int]) -> list[Sealed]:
        return [seal(saved, self._keys) for saved in self._batch.save(envs)]

    def load(self, request: Fields) -> Fields:
        batch, started = self._batch, time.perf_counter()
        envs = read_envs(batch, request)
        seeds = read_seeds(request, len(envs), [int, type(None)], [None] * len(envs))
        saved = self._unsealed(read_sealed(request, len(envs)))
        if request.get("log") is not None:
            return self._resume(envs, saved, request)
        if field(request, "check", bool, False):
            batch.prepare(envs, saved)
            return {}
        out = batch.blank(len(envs))
        warnings = batch.load(envs, saved, out)
        batch.reseed(envs, seeds)
        fields = result_fields(batch, out, time.perf_counter() - started, (), reset=True)
        return fields | {"states": [STATE_NAMES[each] for each in batch.states(envs)], "warnings": warnings}

    def _unsealed(self, rows: list[Sealed | None]) -> list[Saved]:
        saved: dict[bytes, tuple[Sealed, Saved]] = {}  # Clones all have the same.
        for row in rows:
            if row is None:
                raise ProtocolError("each of `snapshots` must be a map")
            if row.seal not in saved or saved[row.seal][0] != row:
                saved[row.seal] = row, unseal(row, self._keys)
        return [saved[row.seal][1] for row in rows if row]

    def _resume(self, envs: Sequence[int], saved: list[Saved], request: Fields) -> Fields:
        """Load a checkpoint, play the log since, and tell which envs came out as they did the first time."""
        batch, log = self._batch, list_field(request, "log", None, [dict])
        digests = list_field(request, "digests", len(envs), [int, type(None)])
        starts = list_field(request, "starts", len(envs), [dict, type(None)])
        if not batch.rules.digest:
            raise ProtocolError("`log` needs a batch that was opened with `journal`")
        batch.load(envs, saved, None)
        astray = {env for event in log for env in self._play(event)}
        same = [
            env not in astray and batch.came_out_as(env, digest, start)
            for env, digest, start in zip(envs, digests, starts, strict=True)
        ]
        reply: Fields = {"replayed": same}
        if any(same) and not all(same) and not batch.drew_globals:
            with contextlib.suppress(Refusal, EnvFailures):
                rows = iter(self._sealed([env for env, whole in zip(envs, same, strict=True) if whole]))
                reply |= write_sealed([next(rows) if whole else None for whole in same])
        return reply

    def _play(self, event: Fields) -> Collection[int]:
        """Return the envs that raised in a call which first succeeded. Digests tell of other errors."""
        op = field(event, "op", str)
        if op == "steps":
            self._play_steps(event)
        elif op == "lose":
            envs = read_envs(self._batch, event)
            self._batch.reseed(envs, read_seeds(event, len(envs), [int]), lose=True)
        elif op == "invoke":
            try:
                self._dispatch(event)
            except EnvFailures as failed:
                return () if field(event, "raised", bool, False) else failed.failures
        elif op == "reset" or (op == "load" and event.get("log") is None):
            with contextlib.suppress(EnvFailures, Refusal):
                self._dispatch(event)
        else:
            raise ProtocolError("the `op` of each item of `log` must be steps, reset, invoke, load or lose")
        return ()

    def _play_steps(self, event: Fields) -> None:
        batch = self._batch
        envs, turns = read_envs(batch, event), field(event, "turns", int)
        columns = batch.actions.read(event.get("actions"), turns * len(envs), "actions", exact=False)
        out = batch.blank(len(envs))
        for first in range(0, turns * len(envs), len(envs)):
            # An env that has gone another way may be unable to step, and must not hold up the others.
            rows = batch.ready_rows(envs)
            if not rows:
                return
            if len(rows) != len(out.rewards):
                out = batch.blank(len(rows))
            out.clear()
            actions = [take(column, [first + row for row in rows]) for column in columns]
            stepping = [envs[row] for row in rows]
            batch.step(stepping, actions, out)
            batch.returns.add_step(stepping, out)  # The episodes that end here were counted the first time.
            for env, error in out.failures.items():
                number = batch.rules.first_env + env
                logger.warning("env %d raised while its steps were replayed", number, exc_info=error)
