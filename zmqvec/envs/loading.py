"""The requests `snapshot` and `load` (section 7.19 of the protocol)."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

from zmqvec.envs.attributes import Access, check_call, read_invocation
from zmqvec.envs.autoreset import STATE_NAMES
from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.fields import read_envs, read_reset, read_seeds
from zmqvec.envs.replies import Fields, result_fields
from zmqvec.envs.sealing import Saved, seal, unseal
from zmqvec.envs.single import EnvBatch
from zmqvec.envs.snapshots.state import forbid_outside
from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import Refusal, field, list_field
from zmqvec.protocol.seals import Sealed, read_sealed, write_sealed
from zmqvec.table.leaves import Column, take

logger = logging.getLogger("zmqvec")


class Loader:
    """Answers both requests for one batch. A `load` is checked whole before any env changes.

    Args:
        dispatch: Runs a request of a log, as if it had just come from the client.
    """

    def __init__(self, batch: Batch, access: Access, dispatch: Callable[[Fields], Fields]) -> None:
        if not (access.private or access.snapshot_keys):
            raise Refusal("not_allowed", "snapshots need `--allow-snapshots` on the worker")
        if not isinstance(batch, EnvBatch):
            raise Refusal("unsupported", "a native vector env has no snapshots; host its single envs instead")
        self._batch, self._access, self._dispatch = batch, access, dispatch

    def snapshot(self, request: Fields) -> Fields:
        started = time.perf_counter()
        envs, keys = read_envs(self._batch, request), self._access.snapshot_keys
        fields = write_sealed([seal(saved, keys) for saved in self._batch.save(envs)])
        return fields | {"digests": self._batch.digests(envs), "seconds": time.perf_counter() - started}

    def load(self, request: Fields) -> Fields:
        batch, started = self._batch, time.perf_counter()
        envs, seeds, rows, only_check = self._read_load(request)
        saved = self._unsealed(rows)
        if request.get("log") is not None:
            return self._resume(envs, saved, request)
        if only_check:
            batch.prepare(envs, saved)
            return {}
        out = batch.blank(len(envs))
        warnings = batch.load(envs, saved, out)
        batch.reseed(envs, seeds)
        fields = result_fields(batch, out, time.perf_counter() - started, (), reset=True)
        return fields | {"states": [STATE_NAMES[each] for each in batch.states(envs)], "warnings": warnings}

    def _read_load(self, request: Fields) -> tuple[Sequence[int], list[int | None], list[Sealed], bool]:
        """Return the fields `envs`, `seeds`, `snapshots` and `check`."""
        envs, only_check = read_envs(self._batch, request), field(request, "check", bool, False)
        seeds = read_seeds(request, len(envs), [int, type(None)], [None] * len(envs))
        rows = [row for row in read_sealed(request, len(envs)) if row]
        if len(rows) < len(envs):
            raise ProtocolError("each of `snapshots` must be a map")
        if only_check and request.get("log") is not None:
            raise ProtocolError("a `load` takes `check` or `log`, but not both")
        return envs, seeds, rows, only_check

    def _unsealed(self, rows: list[Sealed]) -> list[Saved]:
        saved: dict[bytes, tuple[Sealed, Saved]] = {}  # Clones all have the same.
        for row in rows:
            if row.seal not in saved or saved[row.seal][0] != row:
                saved[row.seal] = row, unseal(row, self._access.snapshot_keys)
        return [saved[row.seal][1] for row in rows]

    def _resume(self, envs: Sequence[int], saved: list[Saved], request: Fields) -> Fields:
        """Load a checkpoint, play the log since, and tell which envs came out as they did the first time."""
        batch = self._batch
        log = [self._read_event(event) for event in list_field(request, "log", None, [dict])]
        digests = list_field(request, "digests", len(envs), [int, type(None)])
        starts = list_field(request, "starts", len(envs), [dict, type(None)])
        if not batch.rules.digests:
            raise ProtocolError("`log` needs a batch that was opened with `journal`")
        batch.load(envs, saved, None)
        # An env may have first acted outside itself since the checkpoint, and must not do that twice.
        with forbid_outside() as was_stopped:
            astray = {env for play in log for env in play() or ()}
        astray |= {env for env in envs if batch.is_outside(env, was_stopped)}
        same = [
            env not in astray and batch.came_out_as(env, digest, start)
            for env, digest, start in zip(envs, digests, starts, strict=True)
        ]
        return {"replayed": same}

    def _read_event(self, event: Fields) -> Callable[[], Collection[int] | None]:
        """Check an item of a log, and return a function that plays it and may name envs that went astray."""
        batch, op = self._batch, field(event, "op", str)
        envs = read_envs(batch, event)
        if op == "steps":
            turns = field(event, "turns", int)
            columns = batch.actions.read(event.get("actions"), turns * len(envs), "actions", exact=False)
            return partial(self._play_steps, envs, turns, columns)
        if op == "lose":
            return partial(batch.reseed, envs, read_seeds(event, len(envs), [int]), lose=True)
        if op == "invoke":
            if (asked := read_invocation(event, len(envs), self._access)).kind == "call":
                check_call(asked, self._access)
            return partial(self._play_invoke, event, raised=field(event, "raised", bool, False))
        if op == "reset":
            read_reset(batch, event)
        elif op == "load" and event.get("log") is None:
            self._read_load(event)
        else:
            raise ProtocolError("the `op` of each item of `log` must be steps, reset, invoke, load or lose")
        return partial(self._play_start, event)

    def _play_start(self, request: Fields) -> None:
        with contextlib.suppress(EnvFailures, Refusal):  # The digests will tell if it went well at first.
            self._dispatch(request)

    def _play_invoke(self, request: Fields, *, raised: bool) -> Collection[int]:
        """Return the envs that raise in a call which succeeded the first time. No digest would tell."""
        try:
            self._dispatch(request)
        except EnvFailures as failed:
            return () if raised else failed.failures
        return ()

    def _play_steps(self, envs: Sequence[int], turns: int, columns: list[Column]) -> None:
        batch = self._batch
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
