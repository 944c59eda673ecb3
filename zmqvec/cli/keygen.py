"""`zmqvec keygen`: make keys."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from zmqvec.cli.failures import plain_errors
from zmqvec.transport import keys


def keygen(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of keys.")],
    client: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add a client to a folder that has keys.")
    ] = None,
) -> None:
    """Make the keys for a worker and a client, or add a client. No key is ever replaced."""
    with plain_errors():
        folder = folder.expanduser()
        if client is None:
            keys.generate(folder)
            quoted = shlex.quote(str(folder))
            typer.echo(
                f"Made keys in {folder}. The folder works as it is on both sides:\n"
                f"  zmqvec serve ENV --bind 0.0.0.0:5555 --keys {quoted}\n"
                f"  zmqvec run --workers HOST:5555 --keys {quoted}\n"
                "A worker needs only server.key_secret and authorized/, and a client only client.key_secret "
                "and server.key."
            )
        else:
            home = keys.add_client(folder, client)
            allowed = folder / "authorized" / f"{client}.key"
            typer.echo(
                f"Added the client {client}. Give them the folder {home}.\n"
                f"Workers admit them while they have {allowed}; delete that file to revoke the key."
            )
