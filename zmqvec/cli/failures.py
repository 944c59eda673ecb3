"""How a command ends when it cannot do its job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import typer

from zmqvec.errors import ZmqVecError, printable


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Print an expected error without a traceback. The exit status is 2 for wrong input, and otherwise 1."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects.
    except (ZmqVecError, OSError, ImportError, TypeError, ValueError) as error:
        typer.echo(f"Error: {printable(str(error), 10_000, lines=True)}", err=True)
        raise typer.Exit(1 if isinstance(error, ZmqVecError | OSError) else 2) from None
