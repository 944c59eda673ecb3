"""A runner's part of `--preflight`: one env is opened, reset and stepped, by the requests of a client."""

from __future__ import annotations

import traceback
from typing import Any

from zmqvec.envs.session import Session
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import VERSION


def try_env(session: Session, limits: Limits) -> str | None:
    """Return what went wrong, as the end of a sentence that starts with the env's name; or None."""

    def ask(op: str, **fields: Any) -> str | None:
        request = Encoder(limits).encode({"v": VERSION, "op": op, "id": 0, **fields})
        error = Decoder(limits, opaque=True).decode(session.handle(request)).get("error")
        return error and f"failed in `{op}`: {error.get('traceback', error['message']).rstrip()}"

    if failure := ask("open", num_envs=1, vector_rewards=True) or ask("reset", seeds=[0]):
        return failure
    assert session.batch is not None
    actions = session.batch.actions
    try:
        actions.space.seed(0)
        sample, columns = actions.space.sample(), actions.empty(1)
        for leaf, column in zip(actions.leaves, columns, strict=True):
            column[0] = leaf.pick(sample)
        return ask("step", actions=actions.as_field(columns))
    except Exception:
        return f"gives no action to try:\n{traceback.format_exc().rstrip()}"
