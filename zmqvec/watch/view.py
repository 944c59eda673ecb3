"""The pool as the JSON that the page draws. It changes with the page, and is promised to no one else."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from zmqvec.transport.addresses import Address
from zmqvec.watch.pool import Pool, WatchedBatch, WatchedWorker
from zmqvec.watch.reports import Claim

_MOST_MARKS = 64  # For a worker's batches on its card. Its details list them all.
_MOST_WAITING, _MOST_ENV_NAMES = 50, 4


def pool_view(pool: Pool, now: float, span: int, client: str | None, worker: str | None) -> dict[str, Any]:
    """Return the whole pool, with the returns of `client` and the batches of `worker`.

    Without a known `client`, the one with the most envs is chosen.
    """
    clients = _clients(pool, now)
    if client not in pool.clients:
        client = max(clients, key=lambda each: each["num_envs"])["name"] if clients else None
    opened = (each for each in pool.workers.values() if each.label == worker)
    return {
        "workers": [_worker(each, now) for each in pool.workers.values()],
        "clients": clients,
        "chosen": client,
        "waiting": _waiting(pool),
        "batches": [asdict(batch.report) | {"hung": batch.hung} for each in opened for batch in each.batches],
        "events": pool.events.view(now),
        "history": pool.history.view(now, span, pool.clients, client),
    }


def _worker(worker: WatchedWorker, now: float) -> dict[str, Any]:
    report, batches = worker.report, worker.batches
    hung = [batch.report.busy_seconds for batch in batches if batch.hung]
    marked = sorted(batches, key=lambda batch: (not batch.hung, batch.report.client))[:_MOST_MARKS]
    return {
        "address": worker.label,
        "name": worker.name,
        "state": "hung" if hung else report.state,
        "state_seconds": max(hung, default=now - worker.since),
        "error": report.error,
        "software": report.software,
        "has_figures": report.has_figures,
        "cores": report.cores,
        "uptime_seconds": report.uptime_seconds,
        "memory_bytes": report.memory_bytes,
        "serves": report.serves,
        "counters": (worker.last_answer or report).counters,
        "marks": [{"client": batch.report.client, "hung": batch.hung} for batch in marked],
        **_totals(batches),
    }


def _totals(batches: list[WatchedBatch]) -> dict[str, Any]:
    return {
        "batches": len(batches),
        "hung": sum(batch.hung for batch in batches),
        "num_envs": sum(batch.report.num_envs for batch in batches),
        "steps_per_second": sum(batch.report.steps_per_second for batch in batches),
    }


def _clients(pool: Pool, now: float) -> list[dict[str, Any]]:
    batches: dict[str, list[WatchedBatch]] = defaultdict(list)
    workers: dict[str, set[Address]] = defaultdict(set)
    for address, batch in pool.batches():
        batches[batch.report.client].append(batch)
        workers[batch.report.client].add(address)
    return [
        {
            "name": name,
            "colour": client.colour,
            "left_seconds": None if batches[name] else now - client.seen,
            "envs": sorted({batch.report.env for batch in batches[name]})[:_MOST_ENV_NAMES],
            "workers": len(workers[name]),
            "episodes": sum(batch.report.episodes or 0 for batch in batches[name]),
            **_totals(batches[name]),
        }
        for name, client in sorted(pool.clients.items(), key=lambda item: (not batches[item[0]], item[0]))
    ]


def _waiting(pool: Pool) -> list[dict[str, Any]]:
    """Return the clients in line for room, the one that has waited longest first."""
    claims: dict[str, list[Claim]] = defaultdict(list)
    for worker in pool.workers.values():
        for claim in worker.report.waiting:
            claims[claim.client].append(claim)
    rows: list[dict[str, Any]] = [
        {
            "name": name,
            "num_envs": sum(claim.num_envs for claim in own),
            "workers": len(own),
            "age_seconds": max(claim.age_seconds for claim in own),
        }
        for name, own in claims.items()
    ]
    return sorted(rows, key=lambda row: -row["age_seconds"])[:_MOST_WAITING]
