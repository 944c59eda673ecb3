"""`zmqvec doctor`: tell an env's author what can be promised for it."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zmqvec.envs.factories import check_name
from zmqvec.errors import printable

if TYPE_CHECKING:
    from zmqvec.doctor.findings import Finding

_LABELS = {
    "ok": ("ok", "green"),
    "fault": ("FAULT", "red"),
    "limit": ("limit", "yellow"),
    "unknown": ("?", None),
}
_INDENT = " " * 17


def doctor(
    env: Annotated[
        str, typer.Argument(metavar="ENV", help="An id, package:id, module:callable or file.py:callable.")
    ],
    kwargs: Annotated[
        str, typer.Option(metavar="JSON", help="""The env's arguments, such as '{"size": 8}'.""")
    ] = "{}",
    steps: Annotated[int, typer.Option(metavar="N", min=8, help="Random steps in each trial.")] = 400,
    seed: Annotated[int, typer.Option(metavar="S", min=0, help="Seeds the env and the policy.")] = 0,
    timeout: Annotated[float, typer.Option(metavar="S", help="Seconds that each trial may take.")] = 120.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Test whether an env repeats itself and can be recovered.

    It tries seeds, two envs in one process, replay and snapshots, and times the env. The exit status is 0 if
    there is no fault, 1 if there is one, and 2 if the env could not be run.
    """
    from zmqvec.doctor.children import TrialFailed  # The other commands start faster without these.
    from zmqvec.doctor.findings import examine
    from zmqvec.doctor.trials import Subject

    findings = []
    try:
        if not 0 < timeout < math.inf:
            raise ValueError(f"--timeout must be a number of seconds above 0; got {timeout:g}")
        check_name(env)
        for finding in examine(Subject(env, _arguments(kwargs), seed, steps), timeout):
            findings.append(finding)
            if not as_json:
                _print(finding)
    except (ValueError, OSError, TrialFailed) as error:
        text = f"{env} could not be run: it {error}" if isinstance(error, TrialFailed) else str(error)
        if as_json:
            typer.echo(json.dumps({"env": env, "ok": False, "error": text}))
        typer.echo(f"Error: {printable(text, lines=True)}", err=True)
        raise typer.Exit(2) from None

    ok = not any(finding.status == "fault" for finding in findings)
    if as_json:
        typer.echo(json.dumps({"env": env, "ok": ok, "findings": [*map(dataclasses.asdict, findings)]}))
    raise typer.Exit(0 if ok else 1)


def _arguments(text: str) -> dict[str, Any]:
    try:
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    except json.JSONDecodeError:
        pass
    raise ValueError(f"""--kwargs must be a JSON object, such as '{{"size": 8, "hard": true}}'; got {text}""")


def _print(finding: Finding) -> None:
    label, colour = _LABELS[finding.status]
    typer.echo(f"{typer.style(f'{label:<6}', fg=colour)}{finding.name:<11}{finding.summary}")
    if finding.difference:
        typer.echo(f"{_INDENT}Found: {printable(finding.difference)}")
    if finding.way_out:
        typer.echo(f"{_INDENT}{printable(finding.way_out)}")
