"""Taking an answer that is not a plain step: checking it, noting what it changed, and sorting its errors."""

from __future__ import annotations

from zmqvec.client.batches import Batch, BatchFailure, Flight
from zmqvec.client.checkpointing import Checkpointer
from zmqvec.client.env_states import EnvStates
from zmqvec.client.rebuilding import Rebuilder
from zmqvec.client.spec import Spec
from zmqvec.client.worker_info import failure, first_line, is_fatal, locate
from zmqvec.errors import EnvError, ProtocolError
from zmqvec.protocol import objects
from zmqvec.protocol.messages import list_field
from zmqvec.protocol.request import Selections, members
from zmqvec.protocol.result import Result
from zmqvec.protocol.seals import read_sealed


class Answers:
    def __init__(
        self,
        spec: Spec,
        envs: EnvStates,
        selections: Selections,
        rebuilder: Rebuilder,
        checkpointer: Checkpointer,
    ) -> None:
        self._spec, self._envs, self._selections = spec, envs, selections
        self._rebuilder, self._checkpointer = rebuilder, checkpointer

    def take(self, flight: Flight, result: Result) -> None:
        """Give a result or an error to its Pending, or else raise BatchFailure or ProtocolError."""
        request, fields = flight.request, result.fields
        if fields.get("error") is not None:
            self._take_error(flight, _one_batch(flight, result), result)
            return
        if request.op in ("step", "reset"):
            self._record_rows(flight, result)
        elif request.op == "load":
            if "check" not in request.args:
                states = list_field(fields, "states", result.env_ids.count, [str])
                sampling = list_field(fields, "sampling", len(states), [dict], [{}] * len(states))
                self._envs.record_load(request, _with_rows(result), states, sampling)
        elif request.op != "restore":
            self._read_values(flight, result)
        self._spec.note_warnings(fields)
        flight.pending.results.append(result)

    def _record_rows(self, flight: Flight, result: Result) -> None:
        request = flight.request
        if request.op == "reset":
            self._envs.record_reset(request, _with_rows(result))
        else:
            self._spec.note_rewards(_with_rows(result))
            self._envs.record_step(request, result, flight.pending.turn)

    def _read_values(self, flight: Flight, result: Result) -> None:
        """Leave in `result.values` what each env gave."""
        op, fields, count = flight.request.op, result.fields, result.env_ids.count
        if op == "render":
            result.values = list_field(fields, "frames", count)
        elif op == "snapshot":
            rows = result.values = [row for row in read_sealed(fields, count) if row]
            # `make_vec` would take a snapshot that has no key for one of its own.
            if len(rows) < count or not (self._spec.private or all(row.key for row in rows)):
                raise ProtocolError("each of `snapshots` must be sealed with a key")
            if flight.pending.own:
                self._checkpointer.keep(_one_batch(flight, result), result.env_ids, rows, fields)
        elif len(result.values) != count:
            raise ProtocolError(f"`results` must have {count} items, got {len(result.values)}")
        elif op == "invoke" and not flight.pending.own:
            if fields.get("objects") is True:
                result.values = objects.build(result.values)
            self._rebuilder.record_invoke(flight.request, result, raised=False)

    def _take_error(self, flight: Flight, batch: Batch, result: Result) -> None:
        request, pending, envs = flight.request, flight.pending, result.env_ids.bits
        error, code, named = failure(
            result.fields["error"], batch.env_ids, request.op if pending.own else None
        )
        raised, stepping = isinstance(error, EnvError), request.op in ("step", "reset")
        culprits = named & envs or envs
        if is_fatal(code) or (stepping and raised and self._spec.options.recovers):
            raise BatchFailure(error, culprits * raised, code)
        if request.policy:
            batch.models = ()  # It may have failed before it took the model.
            if code in ("not_allowed", "unsupported"):
                pending.decline(envs, f"worker {batch.address} declined it: {first_line(error)}")
                return
        if pending.own:
            if pending.is_checkpoint:
                self._checkpointer.refuse(batch, first_line(error))
            pending.errors.append((error, culprits))
            return
        if stepping and raised and result.rewards is not None:  # The other envs have taken their step.
            self._record_rows(flight, result)
            self._envs.new |= culprits
            if envs != culprits:
                pending.results.append(result.only(self._selections.of_bits(envs ^ culprits)))
            envs = culprits
        elif stepping or (request.op == "load" and "check" not in request.args):
            if raised or code == "too_large":  # Some of them may have their new state.
                self._envs.new |= envs
                self._checkpointer.drop(batch)
        elif request.op == "invoke" and (raised or result.fields.get("called") is True):
            self._rebuilder.record_invoke(request, result, raised=True)
        elif request.op == "snapshot" and code == "unsupported" and self._spec.options.takes_snapshots:
            self._checkpointer.refuse(batch, first_line(error))
        pending.errors.append((locate(error, batch.address, [*members(culprits)]), envs))


def _one_batch(flight: Flight, result: Result) -> Batch:
    for batch in flight.leg.rows_of:
        if not result.env_ids.bits & ~batch.envs:
            return batch
    raise ProtocolError("a part must answer for one batch")


def _with_rows(result: Result) -> Result:
    if result.rewards is None:
        raise ProtocolError("a reply lacks its observations")
    return result
