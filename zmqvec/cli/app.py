"""The `zmqvec` command."""

from __future__ import annotations

import typer

from zmqvec.cli.check import check
from zmqvec.worker.serve import serve as serve_envs

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(check)


@app.command()
def serve(
    envs: list[str],
    bind: str = "tcp://127.0.0.1:5555",
    num_envs: int | None = None,
    keys: str | None = None,
    insecure: bool = False,
) -> None:
    """Run a worker."""
    serve_envs(*envs, bind=bind, num_envs=num_envs, keys=keys, insecure=insecure)


def main() -> None:
    app()
