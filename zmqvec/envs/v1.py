"""A runner's edge of protocol 1: from a message's fields to `execute`, and from its rows to a reply."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from zmqvec.envs.batch import Batch
from zmqvec.envs.copies import own_copy
from zmqvec.envs.execute import Executor, Fields
from zmqvec.envs.output import Output
from zmqvec.envs.replies import Replies
from zmqvec.errors import ProtocolError
from zmqvec.protocol.leaves import Column
from zmqvec.protocol.messages import Refusal, count_field, field, list_field
from zmqvec.protocol.reply import OUTCOME_BYTES
from zmqvec.protocol.request import MOST_STEPS, OPS_WITH_ROWS, Selection
from zmqvec.protocol.result import Result
from zmqvec.protocol.steps import Steps


class V1Answerer:
    def __init__(self, executor: Executor, replies: Replies) -> None:
        self._executor, self._batch, self._replies = executor, executor.batch, replies
        self._last_rows: Output | None = None

    def answer(self, op: str, request: Fields) -> tuple[Fields, int]:
        """Return the fields of a reply, and how many rows it has. Raises as `execute` does."""
        batch = self._batch
        envs = range(batch.size) if op == "restore" else _read_envs(batch, request)
        if op == "step_many":
            return self._step_many(envs, request), len(envs)
        if op == "rollout":
            return self._rollout(envs, request), len(envs)
        leaves = []
        if op == "step":
            leaves = batch.actions.read(request.get("actions"), len(envs), "actions", exact=False)
        elif op == "restore":
            leaves = batch.observations.read(request.get("obs"), len(envs), "obs", exact=True)
        if op not in OPS_WITH_ROWS:
            return self._executor.execute(op, envs, request, leaves, None), len(envs)
        out = self._rows_for_step(len(envs)) if op == "step" else batch.blank(len(envs))
        return self._with_rows(op, envs, request, leaves, out), len(envs)

    def _rows_for_step(self, rows: int) -> Output:
        """Return those of the last step if they fit. Its reply has left, and new ones are slow to make."""
        batch, out = self._batch, self._last_rows
        if out is None or out.rewards.shape != (rows, *batch.rewards.expected):
            out = self._last_rows = batch.blank(rows)
        out.clear()
        return out

    def _with_rows(
        self, op: str, envs: Sequence[int], request: Fields, leaves: list[Column], out: Output
    ) -> Fields:
        batch, started = self._batch, time.perf_counter()
        fields = self._executor.execute(op, envs, request, leaves, out)
        if op == "load" and not fields:  # It was only checked.
            return fields
        fields["obs"], fields["seconds"] = batch.observations.as_field(out.obs), time.perf_counter() - started
        if op == "step":
            fields["rewards"] = out.shaped_rewards(batch.rewards.shape)
            fields["terminations"], fields["truncations"] = out.terminations, out.truncations
            if batch.slowest:
                fields["slowest"] = batch.slowest
        if infos := out.odd_info_columns():
            fields["infos"] = infos
        if out.failures:
            fields["error"] = self._replies.env_error(out.failures)
        return fields

    def _step_many(self, envs: Sequence[int], request: Fields) -> Fields:
        batch = self._batch
        each = field(request, "actions", list)
        chunk = [batch.actions.read(actions, len(envs), "actions", exact=False) for actions in each]
        if not chunk:
            raise ProtocolError("`actions` must hold at least one step")
        self._room_after("step_many", len(chunk) * len(envs))
        steps = []
        for actions in chunk:
            steps.append(fields := self._with_rows("step", envs, {}, actions, batch.blank(len(envs))))
            if "error" in fields:
                return {"error": fields["error"]}
            if "infos" in fields and not batch.has_single_envs:  # Its next step may write into them.
                fields["infos"] = own_copy(fields["infos"])
        return {"steps": steps}

    def _room_after(self, op: str, rows: int) -> int:
        """Return the bytes that a reply has left beside that many env steps, or refuse them."""
        batch = self._batch
        if batch.rules.autoreset.refuses_done:
            raise Refusal("unsupported", f"{op} needs an autoreset mode that goes on after an episode ends")
        size = rows * (OUTCOME_BYTES + sum(leaf.row_bytes for leaf in batch.observations.leaves))
        if size > (limit := self._replies.encoder.limits.max_message_bytes):
            raise ProtocolError(
                f"the reply would have over {size:,} bytes, past the limit of {limit:,}; send fewer steps"
            )
        return limit - size

    def _rollout(self, envs: Sequence[int], request: Fields) -> Fields:
        batch, started, count = self._batch, time.perf_counter(), count_field(request, "steps", 1, MOST_STEPS)
        room, results = self._room_after("rollout", (count + 1) * len(envs)), list[Result]()

        def step(_: int, actions: list[Column]) -> Output:
            self._executor.execute("step", envs, {}, actions, out := self._rows_for_step(len(envs)))
            rewards, flags = out.shaped_rewards(batch.rewards.shape), (out.terminations, out.truncations)
            obs, infos = [each.copy() for each in out.obs], out.odd_info_columns()
            infos = infos if batch.has_single_envs else own_copy(infos)  # Its next step may write into them.
            results.append(
                Result(Selection(b""), obs, rewards.copy(), flags[0].copy(), flags[1].copy(), [(infos, ())])
            )
            return out

        fit, records, first_obs = self._executor.policies.roll(envs, request, count, room, step)
        steps = Steps.stacked(results)
        obs = [
            [first, *rest] if type(rest) is list else np.concatenate([first[None], rest])
            for first, rest in zip(first_obs, steps.obs, strict=True)
        ]
        return fit.as_fields(records) | {
            "obs": batch.observations.as_field(obs),
            "rewards": steps.rewards,
            "terminations": steps.terminations,
            "truncations": steps.truncations,
            "infos": [parts[0][0] for parts in steps.infos],
            "seconds": time.perf_counter() - started,
        }


def _read_envs(batch: Batch, request: Fields) -> Sequence[int]:
    if request.get("envs") is None:
        return range(batch.size)
    envs = list_field(request, "envs", None, [int])
    if not envs or len(set(envs)) != len(envs) or min(envs) < 0 or max(envs) >= batch.size:
        raise ProtocolError(f"`envs` must list distinct numbers from 0 to {batch.size - 1}, and at least one")
    return envs
