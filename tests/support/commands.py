"""`zmqvec run` in the test's own process, which saves starting an interpreter."""

import typer
from typer.testing import CliRunner

from zmqvec.cli.run import run as run_command


def run(*arguments):
    """Return what it printed."""
    app = typer.Typer()
    app.command()(run_command)
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
