"""The `zmqvec` command."""

from __future__ import annotations

import importlib.metadata
import os
import sys
from typing import Annotated

import typer

from zmqvec.cli.check import check
from zmqvec.cli.doctor import doctor
from zmqvec.cli.keygen import keygen
from zmqvec.cli.reseal import reseal
from zmqvec.cli.run import run
from zmqvec.cli.serve import serve
from zmqvec.cli.status import status
from zmqvec.cli.watch import watch

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (run, serve, status, watch, keygen, reseal, check, doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"zmqvec {importlib.metadata.version('zmqvec')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One fast Gymnasium vector env over many ZeroMQ workers."""


def main() -> None:
    sys.path.append(os.getcwd())  # So that module:callable finds a module here, as it does with `python -m`.
    app(prog_name="zmqvec")
