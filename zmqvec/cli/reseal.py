"""`zmqvec reseal`: let a pool load a snapshot that none of its keys sealed."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from zmqvec.cli.failures import plain_errors
from zmqvec.client.snapshot import Snapshot, rows_of, snapshot_of
from zmqvec.protocol.seals import Sealed, fingerprint
from zmqvec.worker.config import from_flags, worker_options
from zmqvec.worker.snapshot_keys import find_keys, own_key_file


def reseal(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file from Snapshot.save.")],
    out: Annotated[Path | None, typer.Argument(metavar="OUT", help="Where to write. Default: FILE.")] = None,
    snapshot_key: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="The workers' snapshot key. Of several, the first seals."),
    ] = None,
    keys: Annotated[str | None, typer.Option(metavar="DIR", help="The workers' folder of keys.")] = None,
    config: Annotated[str | None, typer.Option(metavar="FILE", help="The worker's worker.toml.")] = None,
) -> None:
    """Let your workers load a snapshot that came from elsewhere.

    It seals the file with their key, which it finds as `zmqvec serve` does. Do this only for a snapshot whose
    author you would let run code on the workers.
    """
    with plain_errors():
        rows = rows_of(Snapshot.load(file))
        options = worker_options(from_flags({"snapshot_keys": snapshot_key, "keys": keys, "config": config}))
        files, folder = options.get("snapshot_keys", ()), options.get("keys")
        own = find_keys(files, folder)
        known = {None: None} | {fingerprint(key): key for key in own}
        for number, row in enumerate(rows):
            if row.key in known and not row.sealed_by(known[row.key]):
                raise ValueError(f"{file} was altered after it was sealed, in row {number}")
        snapshot_of([Sealed.of(row.state, row.parts, own[0]) for row in rows]).save(out or file)
    source = files[0] if files else Path(folder, "server.key_secret") if folder else own_key_file()
    typer.echo(f"Sealed {len(rows)} envs in {out or file} with the key {fingerprint(own[0])}, from {source}.")
    if unchecked := {row.key for row in rows} - {*map(fingerprint, own)}:
        origins = " and ".join(sorted(f"the key {key}" if key else "make_vec" for key in unchecked))
        typer.echo(
            f"It came from {origins}, so nothing here could check who made it. You are trusting its author: "
            "any client can now load it on workers with this key, where it sets the envs' private attributes "
            "and could crash a runner or run code in it."
        )
