"""`zmqvec check`: test a worker against the protocol."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zmqvec.errors import ZmqVecError

if TYPE_CHECKING:
    from zmqvec.conformance import Result

_LABELS = {"passed": ("pass", "green"), "failed": ("FAIL", "red"), "skipped": ("skip", "yellow")}


def check(
    address: Annotated[str, typer.Argument(metavar="ADDR", help="The worker, such as host:5555.")],
    env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The env to test with; by default the worker's first.")
    ] = None,
    keys: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder of keys; by default $ZMQVEC_KEYS.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    timeout: Annotated[float, typer.Option(metavar="S", help="Seconds to wait for each reply.")] = 30.0,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Run only checks with a name like 'resend_*'. Repeatable."),
    ] = None,
) -> None:
    """Test any worker, in any language, against the protocol.

    The exit status is 0 if no check failed, 1 if one did, and 2 if the checks could not run.
    """
    from zmqvec.conformance import run_checks  # The other commands start faster without it.

    results = []
    try:
        for result in run_checks(address, env=env, keys=keys, timeout=timeout, only=only or ()):
            results.append(result)
            if not as_json:
                _print(result)
    except (ValueError, ZmqVecError) as error:
        if as_json:
            typer.echo(json.dumps({"address": address, "ok": False, "error": str(error)}))
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None

    counted = Counter[str](result.status for result in results)
    counts = {status: counted[status] for status in _LABELS}
    if as_json:
        checks = [dataclasses.asdict(result) for result in results]
        typer.echo(json.dumps({"address": address, "ok": not counts["failed"], **counts, "checks": checks}))
    else:
        typer.echo("\n" + ", ".join(f"{count} {status}" for status, count in counts.items()))
        if counts["failed"]:
            typer.echo("Failed: " + ", ".join(result.name for result in results if result.status == "failed"))
    raise typer.Exit(1 if counts["failed"] else 0)


def _print(result: Result) -> None:
    label, colour = _LABELS[result.status]
    reason = f" ({result.reason})" if result.reason else ""
    typer.echo(f"{typer.style(label, fg=colour)}  {result.section:<5}{result.name}{reason}")
    if result.status == "failed":
        typer.echo(f"      see:      docs/protocol.md, section {result.section}")
        typer.echo(f"      expected: {result.expected}\n      received: {result.received}")
