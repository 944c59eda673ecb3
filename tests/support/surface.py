"""All that a user's program can name: exports, arguments with their defaults, options and flags.

`python -m tests.support.surface > tests/formats/surface.txt` records it. A line that has been released stays.
"""

import ast
import dataclasses
import inspect
from pathlib import Path

import typer

import zmqvec
from zmqvec.cli.app import app
from zmqvec.client.options import Options

_PRIVATE_CONSTRUCTORS = (zmqvec.ZmqVectorEnv, zmqvec.Snapshot)


def _public(name):
    return not name.startswith("_")


def _arguments(name, function):
    """Yield a line for each argument, so that a new one changes no line. `#2` is a position."""
    yield name
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
            default = "" if each.default is each.empty else f"={each.default!r}"
            place = "" if stars or each.kind is each.KEYWORD_ONLY else f" #{position}"
            yield f"{name}({stars}{each.name}{default}){place}"


def _exports():
    for name in zmqvec.__all__:
        value = getattr(zmqvec, name)
        if value in _PRIVATE_CONSTRUCTORS:
            yield name
        else:
            yield from _arguments(name, value)
        for member in filter(_public, vars(value)) if isinstance(value, type) else ():
            own = getattr(value, member)
            yield from _arguments(f"{name}.{member}", own) if callable(own) else [f"{name}.{member}"]
    with zmqvec.make_vec("CartPole-v1", 1, processes=0) as envs:
        yield from (f"ZmqVectorEnv.{name}" for name in filter(_public, vars(envs)))
    yield from (f"option {each.name}={each.default!r}" for each in dataclasses.fields(Options))


def _defined(prefix, body):
    """Read the source, since importing an adapter needs its library."""
    for node in body:
        if isinstance(node, ast.ClassDef) and _public(node.name):
            yield from _defined(f"{prefix}.{node.name}", node.body)
        elif isinstance(node, ast.FunctionDef) and (_public(node.name) or node.name == "__init__"):
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            yield f"{prefix}.{node.name}({ast.unparse(node.args)})"


def _adapters():
    folder = Path(zmqvec.__file__).parent / "adapters"
    for file in folder.glob("*.py"):
        yield from _defined(f"adapters.{file.stem}", ast.parse(file.read_text()).body)
    for file in folder.glob("*/__init__.py"):  # A package has what it imports from its own files.
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ImportFrom):
                body = ast.parse(file.with_stem(node.module.rpartition(".")[2]).read_text()).body
                names = {each.name for each in node.names}
                exported = [each for each in body if getattr(each, "name", None) in names]
                yield from _defined(f"adapters.{file.parent.name}", exported)


def _flags():
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            default = "" if each.default is None else f" = {each.default}"
            yield f"zmqvec {name} {' '.join([*each.opts, *each.secondary_opts])}{default}"


def surface():
    return sorted({*_exports(), *_adapters(), *_flags()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
