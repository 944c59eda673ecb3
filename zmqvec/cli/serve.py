"""`zmqvec serve`: run a worker. Values stay text here, so that flags and variables are read by one rule."""

from __future__ import annotations

import inspect
from typing import Annotated, Any

import typer

import zmqvec
from zmqvec.cli.failures import plain_errors
from zmqvec.worker.config import OPTIONS, from_flags
from zmqvec.worker.options import NAMES, PATHS, SWITCH, Option

# `--help` lists these first and last, and the other flags between them as they are declared.
_FIRST = ("config", "bind", "keys", "insecure", "num_envs")
_LAST = ("metrics_port", "metrics_host", "log_format")


def serve(
    context: typer.Context,
    envs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ENV", help="A Gymnasium id, module:callable or file.py:callable; NAME=ENV renames it."
        ),
    ] = None,
    **_flags: Any,  # `context.params` has them in the order typed, so the first mistake is the one reported.
) -> None:
    """Run a worker until SIGTERM, SIGHUP or Ctrl-C.

    Each flag can also be a variable, such as ZMQVEC_MAX_ENVS, and ZMQVEC_ENVS can name the envs. Flags win
    over variables, and those over the file.
    """
    flags = {name: value for name, value in context.params.items() if name != "envs"}
    with plain_errors():
        zmqvec.serve(*envs or (), **from_flags(flags))


def _parameter(name: str, option: Option) -> inspect.Parameter:
    """Return the parameter from which Typer makes an option's flag."""
    value_type = {SWITCH: bool, NAMES: list[str], PATHS: list[str]}.get(option.kind, str)
    flag = f"{option.flag}/--no-{option.flag[2:]}" if option.kind is SWITCH else option.flag
    default = typer.Option(None, flag, metavar=option.metavar, help=option.help)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=value_type)


def _signature() -> inspect.Signature:
    """Return the signature of `serve` as Typer must see it, with a parameter for each flag."""
    context, envs, _ = inspect.signature(serve, eval_str=True).parameters.values()
    others = [name for name in OPTIONS if OPTIONS[name].kind.from_text and name not in _FIRST + _LAST]
    flags = [_parameter(name, OPTIONS[name]) for name in (*_FIRST, *others, *_LAST)]
    return inspect.Signature([context, envs, *flags])


serve.__signature__ = _signature()  # type: ignore[attr-defined]
