"""`zmqvec status`: who uses which worker, and how fast."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from zmqvec.cli.failures import plain_errors
from zmqvec.errors import RefusedError, ZmqVecError, printable
from zmqvec.transport import addresses
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Answer, exchange
from zmqvec.transport.keys import ClientKeys, client_keys

_WATCH_SECONDS = 1.0

Row = dict[str, Any]


def status(
    workers: Annotated[
        list[str] | None,
        typer.Argument(metavar="ADDRS", help="Workers, such as sim1,sim2:6000; by default $ZMQVEC_WORKERS."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, on one line.")] = False,
    keys: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder of keys; by default $ZMQVEC_KEYS.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="S", help="Seconds to wait for the workers.")] = 3.0,
) -> None:
    """Show who uses which worker, and how fast. The exit status is 1 if one is down or refuses."""
    with plain_errors():
        if not timeout > 0:
            raise ValueError(f"--timeout must be more than 0 seconds, got {timeout:g}")
        named = addresses.parse_list(workers or os.environ.get("ZMQVEC_WORKERS", ""))
        if not named:
            raise ValueError("name a worker, as in `zmqvec status 127.0.0.1:5555`, or set ZMQVEC_WORKERS")
        own_keys = client_keys(keys)
        with _display(as_json, watch) as show:
            show(rows := _survey(named, own_keys, timeout))
            with contextlib.suppress(KeyboardInterrupt):
                while watch:
                    time.sleep(_WATCH_SECONDS)
                    show(rows := _survey(named, own_keys, timeout))
    raise typer.Exit(0 if all(row["up"] for row in rows) else 1)


def _display(as_json: bool, watch: bool) -> contextlib.AbstractContextManager[Callable[[list[Row]], None]]:
    if as_json:
        return contextlib.nullcontext(lambda rows: typer.echo(json.dumps(rows)))
    from zmqvec.cli.status_tables import showing_tables

    return showing_tables(watch)


def _survey(named: list[Address], keys: ClientKeys | None, timeout: float) -> list[Row]:
    """Return a row for each address of each name. Names are resolved anew, since a pool may have grown."""
    rows: dict[Address, Row] = {}
    for name in named:
        try:
            rows |= {address: {} for address in addresses.resolve(name)}
        except OSError as error:
            rows[name] = _down(name, f"the name does not resolve: {error}")
    found = [address for address, row in rows.items() if not row]
    answers = exchange({address: {"op": "status"} for address in found}, keys, timeout)
    plain = [address for address in found if _error(answers[address]).get("code") == "unknown_op"]
    answers |= exchange({address: {"op": "hello"} for address in plain}, keys, timeout)
    rows |= {address: _row(address, answer) for address, answer in answers.items()}
    return list(rows.values())


def _error(answer: Answer) -> dict[str, Any]:
    error = answer.get("error") if isinstance(answer, dict) else None
    return error if isinstance(error, dict) else {}


def _down(address: Address, why: str, *, refused: bool = False) -> Row:
    """Return the row of a worker that gave no report. One that `refused` this client is running."""
    return {"address": str(address), "up": False, "refused": refused, "error": why}


def _row(address: Address, answer: Answer) -> Row:
    if isinstance(answer, ZmqVecError):
        return _down(address, str(answer), refused=isinstance(answer, RefusedError))
    if answer.get("error") is not None:
        return _down(address, f"refused: {printable(_error(answer).get('message'), 300)}", refused=True)
    if answer.get("op") == "hello":  # A worker without the feature `status`.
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
