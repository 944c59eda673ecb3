"""`zmqvec status`: who uses which worker, and how fast."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from zmqvec.cli.failures import plain_errors
from zmqvec.transport import addresses
from zmqvec.transport.keys import client_keys
from zmqvec.transport.survey import Row, survey

_WATCH_SECONDS = 1.0

WorkersArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="ADDRS", help="Workers, such as sim1,sim2:6000; by default $ZMQVEC_WORKERS."),
]


def named_workers(workers: list[str] | None, command: str) -> list[addresses.Address]:
    named = addresses.parse_list(workers or os.environ.get("ZMQVEC_WORKERS", ""))
    if not named:
        raise ValueError(f"name a worker, as in `zmqvec {command} 127.0.0.1:5555`, or set ZMQVEC_WORKERS")
    return named


def status(
    workers: WorkersArgument = None,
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
        named = named_workers(workers, "status")
        own_keys = client_keys(keys)
        with _display(as_json, watch) as show:
            show(rows := survey(named, own_keys, timeout))
            with contextlib.suppress(KeyboardInterrupt):
                while watch:
                    time.sleep(_WATCH_SECONDS)
                    show(rows := survey(named, own_keys, timeout))
    raise typer.Exit(0 if all(row["up"] for row in rows) else 1)


def _display(as_json: bool, watch: bool) -> contextlib.AbstractContextManager[Callable[[list[Row]], None]]:
    if as_json:
        return contextlib.nullcontext(lambda rows: typer.echo(json.dumps(rows)))
    from zmqvec.cli.status_tables import showing_tables

    return showing_tables(watch)
