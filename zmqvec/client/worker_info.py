"""What a worker says of itself in `hello`, and its error replies as our exceptions."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from gymnasium.error import ResetNeeded

from zmqvec.errors import (
    EnvError,
    ProtocolError,
    RefusedError,
    WorkerLostError,
    ZmqVecError,
    env_error,
    printable,
)
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import count_field, field, list_field
from zmqvec.protocol.reply import RUN_VERSION
from zmqvec.protocol.request import EnvSet
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Answer

_MOST = 1 << 63
_MOST_DEFAULT_ENVS = 1 << 20
LOST_CODES = ("unknown_batch", "runner_died", "draining")
# Section 6 of the protocol: after these, client and worker no longer agree on the batch's next id.
DISORDER_CODES = ("bad_message", "bad_version", "unknown_op", "bad_id", "busy")


class Alone(NamedTuple):
    """Why each env needs a process of its own, and how many of those the worker's memory holds."""

    cause: str
    max_batches: int

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Alone | None:
        if (own := field(fields, "alone", dict, None)) is None:
            return None
        return cls(printable(field(own, "cause", str), 500), count_field(own, "max_batches", 0, _MOST))


class AloneError(RefusedError):
    """A batch was refused, since its envs cannot share a process."""

    alone: Alone


class DiffersError(RefusedError):
    """A batch is not like the first that opened. Which of the two is the odd one, the error cannot say."""


class OtherRevisionError(DiffersError):
    """A worker's simulator is not the one that a batch should have."""


class Simulator(NamedTuple):
    """What a batch runs. An env may import other code for other arguments, and then has another revision."""

    env: str
    arguments: frozenset[bytes]  # A digest for each distinct set of arguments among its envs.
    revision: str | None = None  # The latest that a worker told for it.


class Entry(NamedTuple):
    name: str
    num_envs: int
    max_batch_envs: int  # If they may share a process.
    revision: str | None = None  # Only if the operator set it. Otherwise the reply to `open` tells.
    alone: Alone | None = None


@dataclass(frozen=True)
class WorkerInfo:
    address: Address
    worker_id: str
    features: frozenset[str]
    cores: int
    catalog: list[Entry]
    limits: Limits
    capacity: tuple[int, int]  # Envs and batches.
    free: tuple[int, int]
    lease: float | None
    draining: bool
    snapshot_keys: tuple[str, ...] = ()  # Fingerprints. The first is of the key that seals.
    runners: int = 0  # The open batches of all clients.
    busy_cores: float = 0.0  # Recent seconds a second in the envs of other clients.

    @classmethod
    def read(cls, address: Address, answer: Answer) -> WorkerInfo:
        """Raises the error that the answer is, or holds."""
        reply = checked(address, answer)
        try:
            limits = field(reply, "limits", dict)
            capacity = (
                count_field(limits, "max_envs", 1, _MOST),
                count_field(limits, "max_batches", 1, _MOST),
            )
            free = field(reply, "free", dict, {})
            features = frozenset(list_field(reply, "features", None, [str]))
            if field(reply, "run", int, None) != RUN_VERSION:
                features -= {"run"}
            catalog = [
                Entry(
                    field(entry, "name", str),
                    count_field(entry, "num_envs", 1, _MOST_DEFAULT_ENVS),
                    count_field(
                        field(entry, "alone", dict, {}),
                        "max_shared_envs",
                        1,
                        _MOST,
                        count_field(entry, "max_batch_envs", 1, _MOST),
                    ),
                    field(entry, "revision", str, None),
                    Alone.read(entry),
                )
                for entry in list_field(reply, "envs", None, [dict])
            ]
            lease = field(reply, "lease", float) if "lease" in features else None
            if not catalog or (lease is not None and not lease > 0):
                raise ProtocolError("`envs` must not be empty, and `lease` must be above 0")
            busy_cores = field(reply, "busy_cores", float, 0.0)
            if not 0 <= busy_cores < _MOST:
                raise ProtocolError(f"`busy_cores` must be a finite number from 0 up, got {busy_cores}")
            fingerprints = list_field(reply, "snapshot_keys", None, [str], [])
            return cls(
                address=address,
                worker_id=field(reply, "worker", str),
                features=features,
                cores=count_field(reply, "cores", 1, _MOST_DEFAULT_ENVS),
                catalog=catalog,
                limits=Limits(*(count_field(limits, each.name, 0, _MOST) for each in fields(Limits))),
                capacity=capacity,
                free=(
                    count_field(free, "envs", 0, _MOST, capacity[0]),
                    count_field(free, "batches", 0, _MOST, capacity[1]),
                ),
                lease=lease,
                draining=field(reply, "draining", bool, False),
                snapshot_keys=tuple(printable(each, 80) for each in fingerprints),
                runners=count_field(reply, "runners", 0, _MOST, 0),
                busy_cores=busy_cores,
            )
        except ProtocolError as error:
            raise ProtocolError(f"worker {address} sent a bad hello: {error}", worker=str(address)) from error

    def require(self, features: Mapping[str, str]) -> None:
        """Raise RefusedError unless it has these features. Each comes with the option that needs it."""
        for feature, option in features.items():
            if feature not in self.features:
                hint = ", which takes the same version of zmqvec at both ends" * (feature == "run")
                raise RefusedError(
                    f"worker {self.address} cannot serve {option}: it lacks the feature `{feature}`{hint}",
                    worker=str(self.address),
                )

    def entry(self, name: str | None) -> Entry:
        for entry in self.catalog:
            if entry.name == name or (name is None and len(self.catalog) == 1):
                return entry
        names = printable(", ".join(entry.name for entry in self.catalog), 500)
        problem = (
            "serves several envs; name one, with env= or as ENV"
            if name is None
            else f"does not serve {name!r}"
        )
        raise RefusedError(f"worker {self.address} {problem}. It serves {names}", worker=str(self.address))


def snapshot_obstacle(worker: WorkerInfo) -> str | None:
    if "snapshots" in worker.features:
        return None
    return (
        f"worker {worker.address} offers no snapshots. `zmqvec serve` does with --allow-snapshots; "
        "the other kinds of worker have none"
    )


def policy_obstacle(worker: WorkerInfo) -> str:
    return f"worker {worker.address} runs no policies. `zmqvec serve` does with --allow-policies"


def checked(address: Address, answer: Answer) -> dict[str, Any]:
    """Return a worker's reply to a request that names no batch, unless it is an error."""
    if isinstance(answer, ZmqVecError):
        raise answer
    if answer.get("error") is not None:
        error = exception(answer["error"])
        if not isinstance(error, ZmqVecError):
            error = ProtocolError(f"an error that fits only a batch: {error}")
        raise locate(error, str(address), ())
    return answer


def exception(error: Any) -> Exception:
    """Return the exception for the `error` of a reply. Its message does not yet say where it happened."""
    if type(error) is not dict:
        return ProtocolError("`error` must be a map")
    code, message = error.get("code"), printable(error.get("message", ""), 8000, lines=True)
    if type(code) is not str:
        return ProtocolError(f"an error came without a code: {message}")
    if code == "env_error":
        texts = {name: text for name, text in error.items() if type(text) is str}
        kind = printable(texts.get("type") or "error", 200)
        trace = printable(texts.get("traceback", ""), 20000, lines=True)
        bases = error["bases"][:20] if type(error.get("bases")) is list else []
        who = "zmqvec could not use the env:" if error.get("outside_env") is True else "the env raised"
        text = f"{who} {kind}: {message}" + (f"\n\nIn the worker:\n{trace.rstrip()}" if trace else "")
        raised = env_error(text, [error.get("class"), ResetNeeded if kind == "ResetNeeded" else None, *bases])
        raised.remote_type, raised.remote_traceback = kind, trace
        return raised
    if code == "needs_reset":
        return ResetNeeded(message)
    if code in LOST_CODES:
        return WorkerLostError(message if code != "unknown_batch" else f"the batch is gone: {message}")
    if code in DISORDER_CODES or code == "bad_request":
        return ProtocolError(f"the worker rejected a request ({code}): {message}")
    with contextlib.suppress(ProtocolError):
        if alone := Alone.read(error):
            (refusal := AloneError(message)).alone = alone
            return refusal
    return RefusedError(message)


def failure(error: Any, batch: range, own_op: str | None) -> tuple[Exception, str, EnvSet]:
    """Return the exception for the `error` of a batch's reply, its code, and the envs that raised.

    Args:
        own_op: That of the request, unless it is the caller's. Only then can the error be a caller's mistake.
    """
    found, details = exception(error), error if type(error) is dict else {}
    if own_op and not isinstance(found, ZmqVecError):
        found = ProtocolError(f"`{own_op}` got an error that does not fit it: {found}")
    rows = details["envs"] if isinstance(found, EnvError) and type(details.get("envs")) is list else ()
    envs = sum({1 << batch[row] for row in rows if type(row) is int and 0 <= row < len(batch)})
    return found, details["code"] if type(details.get("code")) is str else "bad_message", envs


def is_fatal(code: str) -> bool:
    """Tell whether a batch is lost after an error with this code."""
    return code in LOST_CODES or code in DISORDER_CODES or code == "unauthorized"


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def combined(errors: list[Exception]) -> Exception:
    """Return the first error, made to name the envs of the others too."""
    ours = sorted(
        {error: None for error in errors if isinstance(error, ZmqVecError)}, key=lambda each: each.env_ids
    )
    if not ours:
        return errors[0]
    first, others = ours[0], ours[1:]
    if others:
        lines = "".join(f"\n  {first_line(error)}" for error in others[:8])
        first.args = (f"{first}\n\n{len(others)} more batches failed:{lines}",)
        first.env_ids = tuple(sorted({env for error in ours for env in error.env_ids}))
    return first


def locate(error: Exception, worker: str, env_ids: Sequence[int]) -> Exception:
    """Put the worker and the envs into an error, and at the start of its message."""
    where = f"worker {worker}, {name_envs(env_ids)}" if env_ids else f"worker {worker}"
    error.args = (f"{where}: {error}",)
    if isinstance(error, ZmqVecError):
        error.worker, error.env_ids = worker, tuple(env_ids)
    return error


def name_envs(env_ids: Sequence[int]) -> str:
    ids = sorted(env_ids)
    if len(ids) == 1:
        return f"env {ids[0]}"
    if ids[-1] - ids[0] == len(ids) - 1:
        return f"envs {ids[0]}-{ids[-1]}"
    return f"envs {', '.join(map(str, ids[:12]))}" + (f" and {len(ids) - 12} more" if len(ids) > 12 else "")
