"""How a command ends when it cannot do its job."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import typer

from zmqvec.errors import EnvError, ZmqVecError, printable


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Print an expected error without a traceback. The exit status is 2 for wrong input, and otherwise 1."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects.
    except (ZmqVecError, OSError, ImportError, TypeError, ValueError) as error:
        typer.echo(f"Error: {printable(_brief(error), 10_000, lines=True)}", err=True)
        raise typer.Exit(1 if isinstance(error, ZmqVecError | OSError) else 2) from None


def _brief(error: Exception) -> str:
    """Of an env's traceback, keep only the place where it raised."""
    if not isinstance(error, EnvError):
        return str(error)
    places = re.findall(r'File "(.*)", line (\d+)', error.remote_traceback)
    first_line = str(error).partition("\n")[0]
    return f"{first_line} (at {':'.join(places[-1])})" if places else first_line
