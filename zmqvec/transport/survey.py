"""Asking workers for their status, for `zmqvec status` and `zmqvec watch`.

A row is a worker's status as JSON can hold it, with `address` and `up`. One that is not up has only `refused`
and `error` beside those. All else in a row comes from the peer, so it can be missing or of any type.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from zmqvec.errors import RefusedError, ZmqVecError, printable
from zmqvec.transport import addresses
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Answer, exchange
from zmqvec.transport.keys import ClientKeys

Row = dict[str, Any]


def survey(named: list[Address], keys: ClientKeys | None, timeout: float) -> list[Row]:
    """Return a row for each address of each name. Names are resolved anew, since a pool may have grown."""
    rows: dict[Address, Row] = {}
    for name in named:
        try:
            rows |= {address: {} for address in addresses.resolve(name)}
        except OSError as error:
            rows[name] = unresolved(name, error)
    ask_status([address for address, row in rows.items() if not row], keys, timeout, rows.__setitem__)
    return list(rows.values())


def ask_status(
    workers: Iterable[Address], keys: ClientKeys | None, timeout: float, heard: Callable[[Address, Row], None]
) -> None:
    """Give `heard` each worker's row as soon as it is known. One without the feature is asked `hello`."""
    ops = dict.fromkeys(workers, "status")  # What each worker without a row was last asked.
    unsent: list[Address] = []

    def take(answers: dict[Address, Answer]) -> bool:
        for address in ops.keys() & answers.keys():
            if ops[address] == "status" and is_unknown_op(answers[address]):
                ops[address] = "hello"
                unsent.append(address)
            else:
                heard(address, _row(address, ops.pop(address), answers[address]))
        return not ops

    def hellos() -> dict[Address, dict[str, Any]]:
        return {unsent.pop(): {"op": "hello"} for _ in range(len(unsent))}

    last = exchange({address: {"op": "status"} for address in ops}, keys, timeout, take, hellos)
    for address, op in ops.items():
        heard(address, _row(address, op, last[address]))


def unresolved(name: Address, error: Exception) -> Row:
    return _down(name, f"the name does not resolve: {error}")


def error_in(answer: Answer) -> dict[str, Any]:
    """Return the `error` of a worker's reply, which is empty if there is none."""
    error = answer.get("error") if isinstance(answer, dict) else None
    return error if isinstance(error, dict) else {}


def is_unknown_op(answer: Answer) -> bool:
    """Tell whether a worker has no such request."""
    return isinstance(code := error_in(answer).get("code"), str) and code == "unknown_op"


def maps(value: Any, most: int | None = None) -> list[Row]:
    """Return the maps among the first items of what should be a list of maps."""
    return [item for item in value[:most] if isinstance(item, dict)] if isinstance(value, list) else []


def _down(address: Address, why: str, *, refused: bool = False) -> Row:
    """Return the row of a worker that gave no report. One that `refused` this client is running."""
    return {"address": str(address), "up": False, "refused": refused, "error": why}


def _row(address: Address, op: str, answer: Answer) -> Row:
    if isinstance(answer, ZmqVecError):
        return _down(address, str(answer), refused=isinstance(answer, RefusedError))
    if answer.get("error") is not None:
        return _down(address, f"refused: {printable(error_in(answer).get('message'), 300)}", refused=True)
    if op == "hello":  # A worker without the feature `status`.
        report = {key: answer.get(key) for key in ("worker", "software", "cores", "envs")}
    elif not isinstance(report := answer.get("status"), dict):  # type: ignore[assignment]
        return _down(address, "its reply holds no status")
    ours = {"address": str(address), "up": True}
    return ours | _as_json(report) | ours


def _as_json(value: Any) -> Any:
    """Return a peer's value with all that JSON cannot hold as text."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if value is None or isinstance(value, str) or (type(value) in (bool, int, float) and abs(value) < 1e30):
        return value
    return f"<{type(value).__name__}>"
