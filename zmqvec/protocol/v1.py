"""A client's edge of protocol 1: from a batch's share of a request to a message, and from its reply back."""

from __future__ import annotations

from typing import Any

import numpy as np

from zmqvec.protocol import infos as info_forms
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.leaves import FlatSpace
from zmqvec.protocol.messages import list_field
from zmqvec.protocol.reply import PART_TIMES
from zmqvec.protocol.request import OPS_WITH_ROWS, Request, Selection, unpack_each
from zmqvec.protocol.result import Result, read_rewards, read_vector

Fields = dict[str, Any]

_WITH_ROWS = ("error", "warnings", "states")  # What a reply with rows may have beside them.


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
    if request.steps > 1:
        firsts = range(0, request.steps * count, count)
        each_step = [
            actions.as_field([column[first : first + count] for column in leaves]) for first in firsts
        ]
        return {"op": "step_many", "actions": each_step}
    if request.op == "step":
        found["actions"] = actions.as_field(leaves)
        return found
    if request.op == "restore":
        found["obs"] = observations.as_field(leaves)
    elif request.op == "reset":
        found["seeds"] = [None] * count
    found |= {name: unpack_each(decoder, items) for name, items in request.columns.items()}
    return found | dict(zip(request.args, unpack_each(decoder, [*request.args.values()]), strict=True))


def result(request: Request, reply: Fields, space: FlatSpace) -> Result:
    """Check one batch's reply. Raises ProtocolError."""
    failed = reply.get("error") is not None
    if request.op not in OPS_WITH_ROWS or "check" in request.args or (failed and "obs" not in reply):
        values = list_field(reply, "results", None) if request.op == "invoke" and not failed else ()
        return Result.without_rows(request.env_ids, reply, values)
    each_step = list_field(reply, "steps", request.steps, [dict]) if request.steps > 1 else [reply]
    *earlier, last = [_rows(request, step, space) for step in each_step]
    seconds = sum([step["seconds"] for step in each_step if type(step.get("seconds")) is float])
    slowest = each_step[-1].get("slowest")  # It is only advice: one of another form is passed over.
    last.times = PART_TIMES.pack(seconds, slowest if type(slowest) is bytes and len(slowest) == 8 else b"")
    last.earlier, last.fields = earlier, {name: reply[name] for name in _WITH_ROWS if name in reply}
    return last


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
