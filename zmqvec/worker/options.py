"""The options of `serve`, and what a valid value of each is, whether it comes from code, text or a file."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypedDict

from zmqvec.envs.opening import MAX_BATCH_ENVS
from zmqvec.errors import printable
from zmqvec.runner.counters import MAX_RUNNERS
from zmqvec.transport import addresses

_UNLIMITED = 1 << 62
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_FOREVER = {"true": True, "forever": True, "false": False}


class ServeOptions(TypedDict, total=False):
    """The keywords of `zmqvec.serve`, which docs/operating.md explains. None means not given."""

    config: str | os.PathLike[str] | None
    bind: str | None
    keys: str | os.PathLike[str] | None
    insecure: bool | None
    cores: int | None
    max_envs: int | None
    max_runners: int | None
    max_envs_per_client: int | None
    max_runners_per_client: int | None
    max_message_mb: float | None
    lease: float | None
    lease_cap: float | None
    grace: float | None
    metrics_port: int | None
    metrics_host: str | None
    log_format: str | None
    num_envs: int | None
    allow_kwargs: Collection[str] | None
    allow_attrs: Collection[str] | None
    envs_per_process: int | None
    keep_warm: bool | float | None
    native: bool | None
    kwargs: Mapping[str, Any] | None
    environ: Mapping[str, Any] | None


class Kind(NamedTuple):
    """A kind of value. `clean` returns it as the settings hold it, or None if it is out of range."""

    wanted: str
    types: tuple[type, ...]
    clean: Callable[[Any], Any] = lambda value: value
    from_text: Callable[[str], Any] | None = str

    def check(self, value: Any, label: str) -> Any:
        """Raise TypeError or ValueError, whose message starts with `label`."""
        problem = f"{label} must be {self.wanted}, got {printable(repr(value), 80)}"
        if not isinstance(value, self.types) or (isinstance(value, bool) and bool not in self.types):
            raise TypeError(problem)
        try:
            cleaned = self.clean(value)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{label}: {error}") from None
        if cleaned is None:
            raise ValueError(problem)
        return cleaned

    def read(self, text: str, label: str) -> Any:
        assert self.from_text
        try:
            value = self.from_text(text.strip())
        except (KeyError, ValueError):
            raise ValueError(f"{label} must be {self.wanted}, got {text!r}") from None
        return self.check(value, label)


def _whole(least: int, most: int = _UNLIMITED) -> Kind:
    wanted = f"a whole number from {least} " + ("up" if most == _UNLIMITED else f"to {most}")
    return Kind(wanted, (int,), lambda value: value if least <= value <= most else None, int)


def _number(unit: str, least: float, most: float = _UNLIMITED) -> Kind:
    wanted = f"a finite number of {unit} from {least:g} " + ("up" if most == _UNLIMITED else f"to {most:g}")
    return Kind(wanted, (int, float), lambda value: float(value) if least <= value <= most else None, float)


def _bind(text: str) -> str:
    return str(addresses.parse(text, bind=True))


def _warmth(value: float) -> float | None:
    return math.inf if value is True else float(value) if value >= 0 else None


def _names(value: Collection[str]) -> tuple[str, ...] | None:
    items = [value] if isinstance(value, str) else value
    if not all(isinstance(item, str) for item in items):
        return None
    return tuple(name for item in items for name in split_names(item))


def split_names(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text)


def _environ(rules: Mapping[str, Any]) -> dict[str, Any]:
    for name, rule in rules.items():
        if not (isinstance(name, str) and re.fullmatch(r"[^=\0]+", name)):
            raise ValueError(f"{name!r} cannot name an environment variable")
        if isinstance(rule, Mapping):
            valid = "start" in rule and rule.keys() <= {"start", "step"}
            valid = valid and all(type(each) is int for each in rule.values())
        else:
            items = rule if isinstance(rule, list | tuple) and rule else [rule]
            valid = all(type(item) in (str, int, float) and "\0" not in str(item) for item in items)
        if not valid:
            raise ValueError(
                f"{name} must be text or a number, a list of those, or whole numbers as in "
                f"{{start = 9000, step = 1}}, got {rule!r}"
            )
    return dict(rules)


def _kwargs(value: Mapping[str, Any]) -> dict[str, Any] | None:
    return dict(value) if all(isinstance(name, str) for name in value) else None


TEXT = Kind("text in quotes", (str,), lambda text: text.strip() or None)
PATH = Kind("a path", (str, os.PathLike), lambda path: os.path.expanduser(path) or None)
_SWITCH = Kind("true or false", (bool,), from_text=lambda text: _TRUTHS[text.lower()])
_NAMES = Kind("a list of names, or 'all'", (str, list, tuple, set, frozenset), _names)

OF_WORKER = {
    "bind": Kind("an address such as 'tcp://127.0.0.1:5555'", (str,), _bind),
    "keys": PATH,
    "insecure": _SWITCH,
    "cores": _whole(1, MAX_RUNNERS),
    "max_envs": _whole(1),
    "max_runners": _whole(1, MAX_RUNNERS),
    "max_envs_per_client": _whole(1),
    "max_runners_per_client": _whole(1),
    "max_message_mb": _number("MiB", 0.01, 4095),
    "lease": _number("seconds", 0.1),
    "lease_cap": _number("seconds", 0.1),
    "grace": _number("seconds", 0),
    "metrics_port": _whole(0, 65535),
    "metrics_host": TEXT,
    "log_format": Kind("'text' or 'json'", (str,), lambda text: text if text in ("text", "json") else None),
}
OF_ENV = {
    "num_envs": _whole(1),
    "allow_kwargs": _NAMES,
    "allow_attrs": _NAMES,
    "envs_per_process": _whole(1, MAX_BATCH_ENVS),
    "keep_warm": Kind(
        "true, false or a number of seconds",
        (bool, int, float),
        _warmth,
        lambda text: _FOREVER[text.lower()] if text.lower() in _FOREVER else float(text),
    ),
    "native": _SWITCH,
    "kwargs": Kind("a table of arguments", (Mapping,), _kwargs, None),
    "environ": Kind("a table of variables", (Mapping,), _environ, None),
}


def flag(name: str) -> str:
    """A flag that is repeated for each item is in the singular."""
    return "--" + (name.removesuffix("s") if name.startswith("allow_") else name).replace("_", "-")


def variable(name: str) -> str:
    return "ZMQVEC_" + flag(name)[2:].replace("-", "_").upper()


def check_all(values: Mapping[str, Any], kinds: Mapping[str, Kind], prefix: str = "") -> dict[str, Any]:
    """Return `values` cleaned. Raises TypeError for an unknown name, with the nearest valid one."""
    for name in values:
        if name not in kinds:
            close = difflib.get_close_matches(name.lower().replace("-", "_"), kinds, 1)
            hint = f"Did you mean `{close[0]}`?" if close else f"The valid ones are {', '.join(kinds)}"
            raise TypeError(f"`{printable(prefix + name, 80)}` is not a setting. {hint}")
    given = {name: value for name, value in values.items() if value is not None}
    return {name: kinds[name].check(value, f"`{prefix}{name}`") for name, value in given.items()}
