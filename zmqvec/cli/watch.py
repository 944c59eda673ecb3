"""`zmqvec watch`: a live page for a pool."""

from __future__ import annotations

import os
import re
import secrets
from pathlib import Path
from typing import Annotated

import typer

from zmqvec.cli.failures import plain_errors
from zmqvec.cli.status import WorkersArgument, named_workers
from zmqvec.transport.keys import client_keys


def watch(
    workers: WorkersArgument = None,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The page's port; 0 picks a free one.")
    ] = 8555,
    host: Annotated[str, typer.Option(metavar="H", help="Where to listen.")] = "127.0.0.1",
    keys: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder of keys; by default $ZMQVEC_KEYS.")
    ] = None,
) -> None:
    """Serve a live page of workers, clients and their envs.

    The page only reads, and only for those who have the token in its address. That is new at each start,
    unless ZMQVEC_WATCH_TOKEN gives one. It needs the extra `watch`.
    """
    with plain_errors():
        named = named_workers(workers, "watch")
        if not host.strip():
            raise ValueError("--host is empty. Give an address, such as 127.0.0.1, or 0.0.0.0 for all")
        try:
            from zmqvec.watch.server import serve_page
        except ModuleNotFoundError as error:
            raise ImportError("zmqvec watch needs an extra: pip install 'zmqvec[watch]'") from error
        serve_page(named, client_keys(keys), host.strip("[]"), port, _token(), typer.echo)


def _token() -> str:
    """No flag can set it, since every user of the machine can read a command line."""
    token = os.environ.get("ZMQVEC_WATCH_TOKEN", "").strip() or secrets.token_hex(24)
    if not re.fullmatch(r"[\w-]{16,200}", token, re.ASCII):
        raise ValueError(
            "ZMQVEC_WATCH_TOKEN must be 16 to 200 letters, digits, - or _, as from `openssl rand -hex 24`"
        )
    return token
