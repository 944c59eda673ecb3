"""How a setting is declared, and the kinds of value that it can take from code, text or a file."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from zmqvec.errors import printable
from zmqvec.transport import addresses

_UNLIMITED = 1 << 62
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_FOREVER = {"true": True, "forever": True, "false": False}


class Kind(NamedTuple):
    """A kind of value. `clean` returns it as the settings hold it, or None if it is out of range."""

    wanted: str
    types: tuple[type, ...]
    clean: Callable[[Any], Any] = lambda value: value
    from_text: Callable[[str], Any] | None = str  # None if no flag or variable can hold it.
    metavar: str | None = None

    def check(self, value: Any, label: str) -> Any:
        """Return `value` cleaned. Raises TypeError or ValueError, whose message starts with `label`."""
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
        """Parse the text of a flag or a variable, and check the value."""
        assert self.from_text
        try:
            value = self.from_text(text.strip())
        except (KeyError, ValueError):
            raise ValueError(f"{label} must be {self.wanted}, got {text!r}") from None
        return self.check(value, label)


class Option(NamedTuple):
    """How an operator gives one setting: its kind of value, its flag and that flag's line in `--help`."""

    kind: Kind
    help: str = ""
    flag: str = ""
    metavar: str | None = None

    @property
    def variable(self) -> str:
        return "ZMQVEC_" + self.flag[2:].replace("-", "_").upper()


def setting(default: Any, kind: Kind, help: str = "", *, flag: str = "", metavar: str | None = None) -> Any:
    """Declare a dataclass field that an operator can set.

    In `help`, `{}` stands for the default. `flag` follows from the field's name, and `metavar` from `kind`.
    """
    metadata = {"option": Option(kind, help.format(default), flag, metavar or kind.metavar)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def options_of(cls: type) -> dict[str, Option]:
    """Return the options that a dataclass declares with `setting`, by name. Those without a flag are last."""
    options = {
        field.name: option._replace(flag=option.flag or "--" + field.name.replace("_", "-"))
        for field in dataclasses.fields(cls)
        if (option := field.metadata.get("option"))
    }
    return dict(sorted(options.items(), key=lambda item: item[1].kind.from_text is None))


def whole(least: int, most: int = _UNLIMITED) -> Kind:
    wanted = f"a whole number from {least} " + ("up" if most == _UNLIMITED else f"to {most}")
    return Kind(wanted, (int,), lambda value: value if least <= value <= most else None, int, "N")


def number(unit: str, metavar: str, least: float, most: float = _UNLIMITED) -> Kind:
    wanted = f"a finite number of {unit} from {least:g} " + ("up" if most == _UNLIMITED else f"to {most:g}")
    return Kind(wanted, (int, float), lambda n: float(n) if least <= n <= most else None, float, metavar)


def seconds(least: float) -> Kind:
    return number("seconds", "S", least)


def _bind(text: str) -> str:
    return str(addresses.parse(text, bind=True))


def _true_as_infinity(value: float) -> float | None:
    return math.inf if value is True else float(value) if value >= 0 else None


def _names(value: Collection[str]) -> tuple[str, ...] | None:
    items = [value] if isinstance(value, str) else value
    if not all(isinstance(item, str) for item in items):
        return None
    return tuple(name for item in items for name in split_names(item))


def _label(text: str) -> str | None:
    text = text.strip()
    return text if 0 < len(text) <= 200 and text.isprintable() else None


def _paths(value: Any) -> tuple[str, ...] | None:
    items = [value] if isinstance(value, str | os.PathLike) else value
    if not all(isinstance(item, str | os.PathLike) and os.fspath(item) for item in items):
        return None
    return tuple(os.path.expanduser(item) for item in items)


def _split_paths(text: str) -> list[str]:
    return [path.strip() for path in text.split(",") if path.strip()]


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
LABEL = Kind("a line of up to 200 characters, in quotes", (str,), _label, metavar="TEXT")
PATH = Kind("a path", (str, os.PathLike), lambda path: os.path.expanduser(path) or None)
PATHS = Kind("a path or a list of paths", (str, os.PathLike, list, tuple), _paths, _split_paths, "FILE")
ADDRESS = Kind("an address such as 'tcp://127.0.0.1:5555'", (str,), _bind, metavar="ADDR")
LOG_FORMAT = Kind("'text' or 'json'", (str,), lambda text: text if text in ("text", "json") else None)
SWITCH = Kind("true or false", (bool,), from_text=lambda text: _TRUTHS[text.lower()])
SWITCH_OR_SECONDS = Kind(
    "true, false or a number of seconds",
    (bool, int, float),
    _true_as_infinity,
    lambda text: _FOREVER[text.lower()] if text.lower() in _FOREVER else float(text),
    metavar="S",
)
NAMES = Kind("a list of names, or 'all'", (str, list, tuple, set, frozenset), _names, metavar="NAME")
KWARGS = Kind("a table of arguments", (Mapping,), _kwargs, None)
ENVIRON = Kind("a table of variables", (Mapping,), _environ, None)


def check_all(values: Mapping[str, Any], options: Mapping[str, Option], prefix: str = "") -> dict[str, Any]:
    """Return `values` cleaned. Raises TypeError for an unknown name, with the nearest valid one."""
    for name in values:
        if name not in options:
            close = difflib.get_close_matches(name.lower().replace("-", "_"), options, 1)
            hint = f"Did you mean `{close[0]}`?" if close else f"The valid ones are {', '.join(options)}"
            raise TypeError(f"`{printable(prefix + name, 80)}` is not a setting. {hint}")
    given = {name: value for name, value in values.items() if value is not None}
    return {name: options[name].kind.check(value, f"`{prefix}{name}`") for name, value in given.items()}
