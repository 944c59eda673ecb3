"""The request `invoke` (section 7.6 of the protocol): attributes and methods, and who may use which."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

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


def invoke(batch: Batch, envs: Sequence[int], request: dict[str, Any], access: Access) -> dict[str, Any]:
    """Return the fields of the reply."""
    kind = field(request, "kind", str)
    nothing = [None] * len(envs)
    if kind == "wrappers":
        return {"results": batch.apply(lambda env, _: _wrapper_names(env), envs, nothing)}
    name = field(request, "name", str)
    access.check_name(name)
    if kind == "get":
        return {"results": batch.apply(lambda env, _: _get(env, name), envs, nothing)}
    if kind == "has":
        return {"results": batch.apply(lambda env, _: _has(env, name), envs, nothing)}
    if kind == "set":
        values = list_field(request, "values", len(envs))
        access.check_change("setting", name)
        return {"results": batch.apply(lambda env, value: _set(env, name, value), envs, values)}
    if kind == "call":
        return _call(batch, envs, request, name, access)
    raise ProtocolError(f"`kind` must be get, call, set, has or wrappers, got {printable(kind, 40)}")


def _call(
    batch: Batch, envs: Sequence[int], request: dict[str, Any], name: str, access: Access
) -> dict[str, Any]:
    if name in STEPPING_METHODS:
        raise ProtocolError(f"`{name}` cannot be called as a method; use the request of that name")
    args, kwargs = field(request, "args", list, []), field(request, "kwargs", dict, {})
    each = list_field(request, "each", len(envs), [list], None)
    found = batch.apply(lambda env, _: _get(env, name), envs, [None] * len(envs))
    if not any(map(callable, found)):
        return {"results": found}
    if name != "render" or args or kwargs or each:
        access.check_change("calling", name)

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
