"""A worker's status, cut down to values of known types and sizes. A peer can send anything in any field."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from zmqvec.errors import printable
from zmqvec.transport.survey import Row, maps

_MOST_BATCHES, _MOST_EVENTS, _MOST_WAITING, _MOST_ENVS = 1024, 100, 32, 32
_NAME_LENGTH, _TEXT_LENGTH = 100, 400
_LARGEST = 1e18  # Sums of such numbers stay finite, as JSON needs.

# The counters of a status, by the kind of event that each one counts.
COUNTERS = {
    "crash": "runner_crashes",
    "kill": "runner_kills",
    "env_error": "env_errors",
    "failed_open": "failed_opens",
    "recovery": "restarts",
}


@dataclass
class Batch:
    slot: float | None
    pid: float | None
    client: str
    env: str
    state: str
    path: str
    num_envs: float
    age_seconds: float
    steps_per_second: float
    step_seconds: float | None
    busy_seconds: float
    memory_bytes: float | None
    episodes: float | None
    return_sum: float | None


@dataclass
class Claim:
    """A client that waits in line for room."""

    client: str
    num_envs: float
    age_seconds: float


@dataclass
class WorkerEvent:
    number: float
    age_seconds: float
    kind: str
    client: str
    env: str
    text: str


@dataclass
class Report:
    """Attributes:
    state: "up", "draining", "down", "refused", or "asking" until the first answer.
    error: Why it is down or refuses.
    identity: The id that the worker drew at its start, so another one means a restart.
    has_figures: False for a worker without the feature `status`, which tells only what it is.
    """

    state: str
    error: str = ""
    identity: str = ""
    software: str = ""
    has_figures: bool = False
    cores: float | None = None
    uptime_seconds: float | None = None
    memory_bytes: float | None = None
    serves: list[str] = field(default_factory=list)
    counters: dict[str, float] = field(default_factory=dict)
    batches: list[Batch] = field(default_factory=list)
    waiting: list[Claim] = field(default_factory=list)
    events: list[WorkerEvent] = field(default_factory=list)

    @property
    def answers(self) -> bool:
        return self.state in ("up", "draining")


def read_report(row: Row) -> Report:
    if not row["up"]:
        return Report("refused" if row["refused"] else "down", text(row["error"], _TEXT_LENGTH))
    return Report(
        state="draining" if row.get("draining") is True else "up",
        identity=text(row.get("worker")),
        software=text(row.get("software")),
        has_figures="batches" in row,
        cores=amount(row.get("cores")),
        uptime_seconds=amount(row.get("uptime_seconds")),
        memory_bytes=amount(row.get("memory_bytes")),
        serves=[text(env.get("name")) for env in maps(row.get("envs"), _MOST_ENVS)],
        counters={kind: amount(row.get(key)) or 0 for kind, key in COUNTERS.items()},
        batches=[_batch(each) for each in maps(row.get("batches"), _MOST_BATCHES)],
        waiting=[_claim(each) for each in maps(row.get("waiting"), _MOST_WAITING)],
        events=[_event(each) for each in maps(row.get("events"), _MOST_EVENTS)],
    )


def _batch(fields: Row) -> Batch:
    return Batch(
        slot=amount(fields.get("slot")),
        pid=amount(fields.get("pid")),
        client=text(fields.get("client")) or "unnamed",
        env=text(fields.get("env")),
        state=text(fields.get("state")),
        path=text(fields.get("path")),
        num_envs=amount(fields.get("num_envs")) or 0,
        age_seconds=amount(fields.get("age_seconds")) or 0,
        steps_per_second=amount(fields.get("steps_per_second")) or 0,
        step_seconds=amount(fields.get("step_seconds")),
        busy_seconds=amount(fields.get("busy_seconds")) or 0,
        memory_bytes=amount(fields.get("memory_bytes")),
        episodes=amount(fields.get("episodes")),
        return_sum=_number(fields.get("return_sum")),
    )


def _claim(fields: Row) -> Claim:
    return Claim(
        client=text(fields.get("client")) or "unnamed",
        num_envs=amount(fields.get("num_envs")) or 0,
        age_seconds=amount(fields.get("age_seconds")) or 0,
    )


def _event(fields: Row) -> WorkerEvent:
    return WorkerEvent(
        number=amount(fields.get("number")) or 0,
        age_seconds=amount(fields.get("age_seconds")) or 0,
        kind=text(fields.get("kind")),
        client=text(fields.get("client")),
        env=text(fields.get("env")),
        text=text(fields.get("text"), _TEXT_LENGTH),
    )


def text(value: Any, length: int = _NAME_LENGTH) -> str:
    return printable(value, length) if isinstance(value, str) else ""


def _number(value: Any) -> float | None:
    return value if type(value) in (int, float) and abs(value) < _LARGEST else None


def amount(value: Any) -> float | None:
    """Return a number that is finite and not negative, or else None."""
    number = _number(value)
    return None if number is None or number < 0 else number
