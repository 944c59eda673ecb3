"""`connect`: a vector env over workers that are running already."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from zmqvec.client.assembly import assemble
from zmqvec.client.discovery import Discovery, Pool
from zmqvec.client.options import Options, Remote, seconds
from zmqvec.client.placement import Share, divide
from zmqvec.client.vector_env import ZmqVectorEnv
from zmqvec.client.worker_info import checked
from zmqvec.errors import RefusedError, ZmqVecError
from zmqvec.protocol.messages import ID_BYTES
from zmqvec.transport import addresses
from zmqvec.transport.exchange import exchange
from zmqvec.transport.keys import client_keys
from zmqvec.transport.shortage import explained

_RETRY_SECONDS = 0.1


def connect(
    workers: str | Remote | Sequence[str | Remote] | Pool | None = None,
    num_envs: int | None = None,
    *,
    env: str | None = None,
    **options: Any,
) -> ZmqVectorEnv:
    """Return one vector env over running workers.

    Args:
        workers: Addresses, in a list or separated by commas; Remotes; or a pool from
            `zmqvec.adapters.ray.launch`. The default is $ZMQVEC_WORKERS. A name with several addresses
            means a worker at each.
        num_envs: The total, split by the workers' cores. The default is what each worker suggests.
        env: Which env, if the workers serve several.
        **options: env_kwargs, render_mode, processes, threads, native, seed, autoreset_mode,
            observation_mode, infos, info_steps, timeout, reset_timeout, connect_timeout, open_timeout,
            wait, on_failure, max_restarts, max_journal_mb, max_message_mb, direct, compression and keys. See
            docs/api.md.
    """
    settings = Options.read({"num_envs": num_envs, **options}, least_processes=1)
    if isinstance(workers, Pool):
        remotes = _remotes(workers.addresses())
        discovery = Discovery(workers.addresses, client_keys(settings.keys or workers.keys))
    else:
        remotes = _remotes(os.environ.get("ZMQVEC_WORKERS", "") if workers is None else workers)
        discovery = Discovery(lambda: [remote.address for remote in remotes], client_keys(settings.keys))
    groups = []
    for remote in remotes:
        answers = discovery.meet(remote.address, settings.timeouts(remote).connect)
        # A name may list one worker twice, or one that is on its way out.
        answers = list({worker.worker_id: worker for worker in reversed(answers)}.values())[::-1]
        answers = [worker for worker in answers if not worker.draining] or answers
        groups.append([Share(remote, worker, worker.entry(env)) for worker in answers])
    listed = len(settings.env_kwargs) if isinstance(settings.env_kwargs, list | tuple) else None
    divide(groups, settings.num_envs or listed)
    shares = [share for group in groups for share in group if share.num_envs]
    with explained(ZmqVecError, "cannot connect"):
        return assemble(groups, settings, discovery, reserve=partial(_reserve, shares, settings, discovery))


def _remotes(workers: Any) -> list[Remote]:
    remotes = []
    for item in [workers] if isinstance(workers, str | Remote) else workers:
        if not isinstance(item, str | Remote):
            raise TypeError(f"a worker is an address or a zmqvec.Remote, got {item!r}")
        remotes += (
            [item] if isinstance(item, Remote) else [Remote(str(each)) for each in addresses.parse_list(item)]
        )
    if not remotes:
        raise ValueError(
            "no workers were named: pass addresses such as 'sim1,sim2:6000', or set ZMQVEC_WORKERS"
        )
    return remotes


def _reserve(shares: list[Share], options: Options, discovery: Discovery) -> bytes:
    """Hold room on every worker, waiting in line if asked to.

    All clients take their workers in one order, so no two can each hold what the other waits for.
    """
    ticket, deadline = os.urandom(ID_BYTES), time.monotonic() + seconds(options.wait)
    wanted: dict[str, tuple[Share, int, int]] = {}
    for share in sorted(shares, key=lambda share: share.worker.worker_id):
        if "reserve" in share.worker.features:
            _, envs, batches = wanted.get(share.worker.worker_id, (share, 0, 0))
            wanted[share.worker.worker_id] = (
                share,
                envs + share.num_envs,
                batches + len(share.batch_sizes(options)),
            )
    request = {"op": "reserve", "ticket": ticket, "client": discovery.client}
    asked = set()
    try:
        while True:
            for share, envs, batches in wanted.values():
                address = share.worker.address
                asked.add(address)
                fields = request | {"envs": envs, "batches": batches, "wait": options.wait != 0}
                answer = exchange({address: fields}, discovery.keys, options.timeouts(share.remote).connect)[
                    address
                ]
                error = answer.get("error") if isinstance(answer, dict) else None
                details = error if isinstance(error, dict) and type(error.get("code")) is str else {}
                full = details.get("code") == "full" and details.get("never") is not True
                if full and time.monotonic() < deadline:
                    time.sleep(_RETRY_SECONDS)
                    break
                try:
                    checked(address, answer)
                except RefusedError as refusal:
                    if full:
                        refusal.args = (
                            f"{refusal}. Pass wait= with the seconds to wait in line, or ask for fewer",
                        )
                    raise
            else:
                return ticket
    except BaseException:
        exchange(dict.fromkeys(asked, request | {"envs": 0}), discovery.keys, 0.5)
        raise
