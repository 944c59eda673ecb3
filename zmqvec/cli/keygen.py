"""`zmqvec keygen`: make keys."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from zmqvec.cli.failures import plain_errors
from zmqvec.protocol.seals import fingerprint
from zmqvec.transport import keys
from zmqvec.worker.snapshot_keys import make_key_file, read_key


def keygen(
    folder: Annotated[Path | None, typer.Argument(metavar="DIR", help="The folder of keys.")] = None,
    client: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add a client to a folder that has keys.")
    ] = None,
    snapshot_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Make a pool's snapshot key, unless the file exists.")
    ] = None,
) -> None:
    """Make keys for workers, clients or snapshots.

    With DIR alone, it makes the keys of a worker and one client. It never replaces a key.
    """
    with plain_errors():
        if folder is None and (snapshot_key is None or client is not None):
            raise ValueError(
                "name the folder of keys, as in `zmqvec keygen keys`, or pass only --snapshot-key FILE"
            )
        if snapshot_key is not None:
            _make_snapshot_key(snapshot_key.expanduser())
        if folder is None:
            return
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


def _make_snapshot_key(path: Path) -> None:
    verb = "Made" if make_key_file(path) else "Kept"
    typer.echo(
        f"{verb} the snapshot key {fingerprint(read_key(path))} in {path}. Give it to every worker of the "
        "pool and to no client, and keep it as long as the snapshots:\n"
        f"  zmqvec serve ENV --allow-snapshots --snapshot-key {shlex.quote(str(path))}"
    )
