"""The request `invoke` (section 7.6 of the protocol): attributes and methods, and who may use which."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.shortcuts import wrappers
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.messages import Refusal, field, list_field

STEPPING_METHODS = ("reset", "step", "close")  # Calling one would put the env's state out of our sight.


@dataclass(frozen=True)
class Access:
    """What the operator lets a client call or set. The private worker of `make_vec` has no rules at all."""

    allowed: Collection[str] = ()
    private: bool = False
    snapshot_keys: Sequence[bytes] = ()  # The first seals snapshots. A shared worker without any offers none.

    def shown_spec(self, spec: Any, own: dict[str, Any]) -> Any:
        """Return what a client may see of an env's spec. `own` are the arguments that it gave the env."""
        return spec

    def check_name(self, name: str) -> None:
        if not self.private and (name.startswith("_") or "." in name):
            raise Refusal(
                "not_allowed",
                f"names with a leading underscore or a dot are refused, got {printable(name, 80)}",
            )

    def check_change(self, verb: str, name: str) -> None:
        if not (self.private or "all" in self.allowed or name in self.allowed):
            shown = printable(name, 80)
            raise Refusal("not_allowed", f"{verb} `{shown}` needs `--allow-attr {shown}` on the worker")


class Invocation(NamedTuple):
    """The fields of an `invoke`. Those that its kind does not use are empty."""

    kind: str
    name: str = ""
    values: Sequence[Any] = ()
    arguments: tuple[list[Any], dict[str, Any]] = ([], {})
    each: list[list[Any]] | None = None


def read_invocation(request: dict[str, Any], rows: int, access: Access) -> Invocation:
    """Check all that can be checked without the envs. Raises ProtocolError or Refusal."""
    if (kind := field(request, "kind", str)) == "wrappers":
        return Invocation(kind)
    access.check_name(name := field(request, "name", str))
    if kind in ("get", "has"):
        return Invocation(kind, name)
    if kind == "set":
        values = list_field(request, "values", rows)
        access.check_change("setting", name)
        return Invocation(kind, name, values)
    if kind != "call":
        raise ProtocolError(f"`kind` must be get, call, set, has or wrappers, got {printable(kind, 40)}")
    if name in STEPPING_METHODS:
        raise ProtocolError(f"`{name}` cannot be called as a method; use the request of that name")
    arguments = field(request, "args", list, []), field(request, "kwargs", dict, {})
    return Invocation(kind, name, (), arguments, list_field(request, "each", rows, [list], None))


def check_call(call: Invocation, access: Access) -> None:
    """Refuse to call a method that the operator has not allowed. A plain `render` needs no leave."""
    if call.name != "render" or any(call.arguments) or call.each:
        access.check_change("calling", call.name)


def invoke(
    batch: Batch, envs: Sequence[int], request: dict[str, Any], access: Access, own: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Return the fields of the reply. `own` are the arguments that the client gave each env of the batch."""
    asked, nothing = read_invocation(request, len(envs), access), [None] * len(envs)
    if asked.kind == "wrappers":
        return {"results": batch.apply(lambda env, _: _wrapper_names(env), envs, nothing)}
    if asked.kind == "get":
        return {"results": batch.apply(lambda env, _: _get(env, asked.name), envs, nothing)}
    if asked.kind == "has":
        return {"results": batch.apply(lambda env, _: _has(env, asked.name), envs, nothing)}
    if asked.kind == "set":
        return {"results": batch.apply(lambda env, value: _set(env, asked.name, value), envs, asked.values)}
    return _call(batch, envs, asked, access)


def _call(batch: Batch, envs: Sequence[int], asked: Invocation, access: Access) -> dict[str, Any]:
    name, (args, kwargs), each = asked.name, asked.arguments, asked.each
    found = batch.apply(lambda env, _: _get(env, name), envs, [None] * len(envs))
    if not any(map(callable, found)):
        return {"results": found}
    check_call(asked, access)

    def call(env: Any, row: int) -> Any:
        if not callable(found[row]):
            return found[row]
        # Each env gets its own arguments to keep or change, as it would in a process of its own.
        own_args, own_kwargs = deepcopy((args, kwargs)) if row < len(envs) - 1 else (args, kwargs)
        return found[row](*(each[row] if each else own_args), **own_kwargs)

    try:
        return {"results": batch.apply(call, envs, range(len(envs))), "called": name != "render"}
    except EnvFailures as error:
        error.details["called"] = True
        raise


def _get(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def _has(env: Any, name: str) -> bool:
    try:
        _get(env, name)
    except AttributeError:
        return False
    return True


def _set(env: Any, name: str, value: Any) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env, name, value)


def _wrapper_names(env: Any) -> list[str]:
    classes = [cls for wrapper in wrappers(env) for cls in type(wrapper).__mro__]
    return list(dict.fromkeys(f"{cls.__module__}.{cls.__qualname__}" for cls in classes))
