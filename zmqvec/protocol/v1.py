"""A client's edge of protocol 1: from a batch's share of a request to a message, and from its reply back."""

from __future__ import annotations

from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.protocol import infos as info_forms
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.leaves import FlatSpace
from zmqvec.protocol.messages import list_field
from zmqvec.protocol.reply import PART_TIMES
from zmqvec.protocol.request import OPS_WITH_ROWS, Request, Selection, unpack_each
from zmqvec.protocol.result import Result, read_rewards, read_vector
from zmqvec.protocol.steps import Steps

Fields = dict[str, Any]

_WITH_ROWS = ("error", "warnings", "states", "sampling")  # What a reply with rows may have beside them.


def share(env_ids: Selection, rows: range, batch: range) -> tuple[Selection, Fields]:
    """Return the envs in some rows, which are of one batch, and the field that names them unless all."""
    own = env_ids if len(rows) == env_ids.count else Selection(env_ids.ids[rows.start : rows.stop].tobytes())
    envs = (own.ids - batch.start).tolist()
    return own, {} if envs == [*range(len(batch))] else {"envs": envs}


def fields(request: Request, actions: FlatSpace, observations: FlatSpace, decoder: Decoder) -> Fields:
    """Return a request's fields, apart from its envelope and `envs`."""
    request, count = request.with_snapshots_packed() if request.snapshots else request, request.env_ids.count
    found: Fields = {"op": request.op}
    leaves = [unpack_each(decoder, each) if type(each) is list else each for each in request.leaves]
    if request.policy:
        found = {"op": "rollout", "steps": request.steps}
    elif request.steps > 1:
        firsts = range(0, request.steps * count, count)
        each_step = [
            actions.as_field([column[first : first + count] for column in leaves]) for first in firsts
        ]
        return {"op": "step_many", "actions": each_step}
    elif request.op == "step":
        found["actions"] = actions.as_field(leaves)
        return found
    if request.op == "restore":
        found["obs"] = observations.as_field(leaves)
    elif request.op == "reset":
        found["seeds"] = [None] * count
    found |= {name: unpack_each(decoder, items) for name, items in request.columns.items()}
    return found | dict(zip(request.args, unpack_each(decoder, [*request.args.values()]), strict=True))


def result(request: Request, reply: Fields, space: FlatSpace) -> Result:
    """Check one batch's reply. Raises ProtocolError, or RefusedError for rewards of several shapes."""
    failed = reply.get("error") is not None
    if request.op not in OPS_WITH_ROWS or "check" in request.args or (failed and "obs" not in reply):
        values = list_field(reply, "results", None) if request.op == "invoke" and not failed else ()
        return Result.without_rows(request.env_ids, reply, values)
    each_step = [reply]
    if request.policy:
        last = Result.of_steps(request.env_ids, _rollout(request, reply, space, request.policy.fit))
    elif request.steps > 1:
        each_step = list_field(reply, "steps", request.steps, [dict])
        last = Result.of_steps(
            request.env_ids, Steps.stacked([_rows(request, each, space) for each in each_step])
        )
    else:
        last = _rows(request, reply, space)
    seconds = sum([step["seconds"] for step in each_step if type(step.get("seconds")) is float])
    slowest = each_step[-1].get("slowest")  # It is only advice: one of another form is passed over.
    last.times = PART_TIMES.pack(seconds, slowest if type(slowest) is bytes and len(slowest) == 8 else b"")
    last.fields = {name: reply[name] for name in _WITH_ROWS if name in reply}
    return last


def _rollout(request: Request, reply: Fields, space: FlatSpace, fit: Any) -> Steps:
    rows = steps, count = request.steps, request.env_ids.count
    obs = space.read(reply.get("obs"), steps + 1, "obs", exact=False)
    for leaf, column in zip(space.leaves, obs, strict=True):
        if leaf.dtype is not None:
            read_vector(column, f"obs{leaf.name}", leaf.dtype, (steps + 1, count, *leaf.shape))
        elif not all(type(each) is list and len(each) == count for each in column):
            raise ProtocolError(f"`obs{leaf.name}` must have a list of {count} values for each step")
    rewards = reply.get("rewards")
    infos = list_field(reply, "infos", steps, (), [{}] * steps)
    return Steps(
        [column[1:] for column in obs],
        read_vector(rewards, "rewards", np.float64, rows + getattr(rewards, "shape", ())[2:]),
        read_vector(reply.get("terminations"), "terminations", np.bool_, rows),
        read_vector(reply.get("truncations"), "truncations", np.bool_, rows),
        [[(info_forms.read(each, count), range(count))] for each in infos],
        records=fit.from_fields(reply, steps, count),
        first_obs=[column[0] for column in obs],
    )


def _rows(request: Request, reply: Fields, space: FlatSpace) -> Result:
    count = request.env_ids.count
    obs = space.read(reply.get("obs"), count, "obs", exact=True)
    if request.op == "step":
        flags = [
            read_vector(reply.get(name), name, np.bool_, (count,)) for name in ("terminations", "truncations")
        ]
        rows = Result(request.env_ids, obs, read_rewards(reply.get("rewards"), count), flags[0], flags[1], [])
    else:
        rows = Result.blank(request.env_ids, obs)
    if (infos := reply.get("infos")) is not None:
        rows.infos = [(info_forms.read(infos, count), range(count))]
    return rows
