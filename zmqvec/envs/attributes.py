"""The request `invoke` (section 7.6 of the protocol): attributes and methods, and who may use which."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any, NamedTuple

from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.vector import AutoresetMode

from zmqvec.envs.agent_masks import agents_of
from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.copies import as_text
from zmqvec.envs.redaction import HIDDEN, redact
from zmqvec.envs.shortcuts import wrappers
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.messages import Refusal, field, list_field

STEPPING_METHODS = ("reset", "step", "close")  # Calling one would put the env's state out of our sight.

# Any client may read these. The second set holds only for a PettingZoo game.
_STANDARD = {"action_space", "observation_space", "metadata", "render_mode", "spec", "render"}
_STANDARD |= {"np_random", "np_random_seed", "reward_range", "reward_space", "reward_dim"}
_OF_GAMES = {"agents", "possible_agents", "num_agents", "max_num_agents", "agent_selection"}
_OF_GAMES |= {"observation_spaces", "action_spaces", "state_space"}
_RENDER_MODES = ("rgb_array", "rgb_array_list", "depth_array", "rgbd_tuple", "ansi_list", "state_pixels")
_LEAST_SECRET_CHARS = 8  # A shorter value in the metadata is more likely a choice that it lists.
_SPEC_FIGURES = ("id", "max_episode_steps", "reward_threshold", "nondeterministic")
_INNER = ("env", "aec_env", "pettingzoo_env", "gym_env")  # Where wrappers and adapters keep what they wrap.


class PolicyLimits(NamedTuple):
    model_bytes: int
    memory_bytes: int


@dataclass(frozen=True)
class Access:
    """What the operator lets a client read, set or call. The private worker of `make_vec` has no rules."""

    allowed: Collection[str] = ()
    private: bool = False
    snapshot_keys: Sequence[bytes] = ()  # The first seals snapshots. A shared worker without any offers none.
    secrets: Sequence[str] = ()  # The operator's arguments and variables, as texts.
    policy_limits: PolicyLimits | None = None  # A shared worker without them runs no policy.

    def allows(self, name: str) -> bool:
        return self.private or "all" in self.allowed or name in self.allowed

    def redact(self, text: str) -> str:
        return text if self.private else redact(text, self.secrets)

    def shown_spec(self, spec: Any, own: dict[str, Any]) -> Any:
        """Return what a client may see of an env's spec. `own` are the arguments that it gave the env."""
        if spec is None or self.allows("spec"):
            return spec
        if isinstance(spec, EnvSpec):
            return _own_spec(spec, own)
        # Old Gym's and EnvPool's have their arguments in other places.
        figures = {name: getattr(spec, name, None) for name in _SPEC_FIGURES}
        plain = {name: each for name, each in figures.items() if isinstance(each, str | int | float | None)}
        return SimpleNamespace(**plain)

    def shown_metadata(self, metadata: Any) -> Any:
        """Return an env's metadata without the entries into which it has copied the operator's values."""
        if self.allows("metadata") or not isinstance(metadata, dict):
            return metadata

        def is_secret(value: Any) -> bool:
            text = as_text(value, repr)
            return any(secret in text for secret in self.secrets if len(secret) >= _LEAST_SECRET_CHARS)

        def shown(key: Any, value: Any) -> Any:
            # A game's agents are named in its spaces and infos too, so a client cannot do without them.
            is_needed = isinstance(value, AutoresetMode) or (key == "agents" and agents_of(metadata))
            if is_needed or not is_secret(value):
                return value
            if key in ("render_modes", "render.modes") and isinstance(value, list | tuple):
                return [HIDDEN if is_secret(mode) and mode not in _RENDER_MODES else mode for mode in value]
            return f"{HIDDEN}: it holds a value of the operator's, and needs `--allow-attr metadata`"

        return {key: shown(key, value) for key, value in metadata.items()}

    def check_name(self, name: str) -> None:
        if not self.private and (name.startswith("_") or "." in name):
            raise Refusal(
                "not_allowed",
                f"names with a leading underscore or a dot are refused, got {printable(name, 80)}",
            )

    def require(self, verb: str, name: str) -> None:
        if not self.allows(name):
            shown = printable(name, 80)
            raise Refusal("not_allowed", f"{verb} `{shown}` needs `--allow-attr {shown}` on the worker")


def _own_spec(spec: EnvSpec, own: dict[str, Any]) -> EnvSpec:
    """Return a spec with only the client's arguments.

    If any is left out, so are the entry points: `gymnasium.make` would silently build another env from it.
    """
    given = {"render_mode": spec.kwargs.get("render_mode")} | own
    kwargs = {name: given[name] for name in spec.kwargs if name in given}
    shown = {each.name: getattr(spec, each.name) for each in fields(EnvSpec) if each.init}
    shown["kwargs"] = kwargs
    if repr(kwargs) != repr(spec.kwargs):
        shown |= {"entry_point": None, "vector_entry_point": None}
    # To Gymnasium, a wrapper whose arguments are None is one that cannot be made again.
    shown["additional_wrappers"] = tuple(
        WrapperSpec(each.name, each.entry_point, {} if each.kwargs == {} else None)
        for each in spec.additional_wrappers
    )
    return EnvSpec(**shown)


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
        access.require("setting", name)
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
        access.require("calling", call.name)


def invoke(
    batch: Batch, envs: Sequence[int], request: dict[str, Any], access: Access, own: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Return the fields of the reply. `own` are the arguments that the client gave each env of the batch."""
    asked, nothing = read_invocation(request, len(envs), access), [None] * len(envs)
    if asked.kind == "wrappers":
        return {"results": batch.apply(lambda env, _: _wrapper_names(env), envs, nothing)}
    if asked.kind == "set":
        return {"results": batch.apply(lambda env, value: _set(env, asked.name, value), envs, asked.values)}
    name = asked.name
    if not (access.allows(name) or name in _STANDARD or (name in _OF_GAMES and agents_of(batch.metadata))):
        there = batch.apply(lambda env, _: _is_defined(env, name), envs, nothing)
        if asked.kind == "has" and None not in there:
            return {"results": there}
        if any(each is not False for each in there):  # Otherwise the env's own AttributeError follows.
            access.require("using", name)
    if asked.kind == "has":
        return {"results": batch.apply(lambda env, _: _has(env, name), envs, nothing)}
    found = batch.apply(lambda env, number: _shown(env, name, access, own[number]), envs, envs)
    if asked.kind == "get" or not any(map(callable, found)):
        return {"results": found}
    check_call(asked, access)
    return _call(batch, envs, asked, found)


def _call(batch: Batch, envs: Sequence[int], asked: Invocation, found: list[Any]) -> dict[str, Any]:
    name, (args, kwargs), each = asked.name, asked.arguments, asked.each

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


def _shown(env: Any, name: str, access: Access, own: dict[str, Any]) -> Any:
    value = _get(env, name)
    if name == "spec":
        return access.shown_spec(value, own)
    return access.shown_metadata(value) if name == "metadata" else value


def _is_defined(env: Any, name: str) -> bool | None:
    """Tell whether an env has an attribute, without running a property. None if only its code could tell."""
    layers = [*_layers(env)]
    if any(inspect.getattr_static(layer, name, layers) is not layers for layer in layers):
        return True
    return None if any(map(_computes_attributes, layers)) else False


def _layers(env: Any) -> Iterator[Any]:
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        env = next(filter(lambda each: each is not None, map(getattr(env, "__dict__", {}).get, _INNER)), None)


def _computes_attributes(layer: Any) -> bool:
    """Tell whether a layer has a `__getattr__` that may do more than ask the next layer."""
    source = getattr(getattr(type(layer), "__getattr__", None), "__module__", "zmqvec")
    return source.partition(".")[0] not in ("zmqvec", "gym", "pettingzoo", "supersuit")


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
