"""`zmqvec serve`: run a worker. Values stay text here, so that flags and variables are read by one rule."""

from __future__ import annotations

from typing import Annotated, Any

import typer

import zmqvec
from zmqvec.cli.failures import plain_errors
from zmqvec.worker.config import from_flags


def _flag(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def serve(
    context: typer.Context,
    envs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ENV", help="A Gymnasium id, module:callable or file.py:callable; NAME=ENV renames it."
        ),
    ] = None,
    config: Annotated[str | None, _flag("FILE", "Read settings and envs from a worker.toml.")] = None,
    bind: Annotated[str | None, _flag("ADDR", "Where to listen. Default: tcp://127.0.0.1:5555.")] = None,
    keys: Annotated[str | None, _flag("DIR", "Encrypt, and admit only this folder's clients.")] = None,
    insecure: Annotated[bool | None, typer.Option(help="Listen beyond loopback without keys.")] = None,
    num_envs: Annotated[
        str | None, _flag("N", "Envs for a client that names no number. Default: one per core.")
    ] = None,
    cores: Annotated[str | None, _flag("N", "Cores to offer. Default: all that it may use.")] = None,
    max_envs: Annotated[str | None, _flag("N", "Envs for all clients together. Default: 16384.")] = None,
    max_runners: Annotated[str | None, _flag("N", "Processes for all clients. Default: 256.")] = None,
    max_envs_per_client: Annotated[str | None, _flag("N", "Envs for one client.")] = None,
    max_runners_per_client: Annotated[str | None, _flag("N", "Processes for one client.")] = None,
    max_message_mb: Annotated[str | None, _flag("MIB", "The largest message. Default: 256.")] = None,
    lease: Annotated[
        str | None, _flag("S", "Silence after which others may take a client's room. Default: 60.")
    ] = None,
    lease_cap: Annotated[
        str | None, _flag("S", "Silence after which its envs are closed anyway. Default: 60 leases.")
    ] = None,
    grace: Annotated[str | None, _flag("S", "Time for envs to finish and close. Default: 8.")] = None,
    allow_kwargs: Annotated[
        list[str] | None,
        _flag("NAME", "An argument that clients may pass. Repeatable, or all.", "--allow-kwarg"),
    ] = None,
    allow_attrs: Annotated[
        list[str] | None, _flag("NAME", "What clients may call or set. Repeatable, or all.", "--allow-attr")
    ] = None,
    envs_per_process: Annotated[str | None, _flag("N", "The most envs that one process may hold.")] = None,
    keep_warm: Annotated[
        str | None, _flag("S", "Keep closed envs for the next client: seconds, or true for ever.")
    ] = None,
    native: Annotated[bool | None, typer.Option(help="Host the env's own vector implementation.")] = None,
    metrics_port: Annotated[str | None, _flag("PORT", "Serve Prometheus metrics on this port.")] = None,
    metrics_host: Annotated[
        str | None, _flag("HOST", "Where to serve them. Default: the worker's host, or loopback with --keys.")
    ] = None,
    log_format: Annotated[str | None, _flag("text|json", "The form of the log. Default: text.")] = None,
) -> None:
    """Run a worker until SIGTERM or Ctrl-C.

    Each flag can also be a variable, such as ZMQVEC_MAX_ENVS, and ZMQVEC_ENVS can name the envs. Flags win
    over variables, and those over the file.
    """
    flags = {name: value for name, value in context.params.items() if name != "envs"}
    with plain_errors():
        zmqvec.serve(*envs or (), **from_flags(flags))
