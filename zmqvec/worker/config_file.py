"""Reading worker.toml."""

from __future__ import annotations

import codecs
import re
import sys
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from zmqvec.transport import addresses
from zmqvec.worker.options import TEXT, Kind, Option, check_all
from zmqvec.worker.settings import ENV_OPTIONS, WORKER_OPTIONS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_VERSION = 1
_MAX_BYTES = 1 << 20
_TOP = {
    **WORKER_OPTIONS,
    **ENV_OPTIONS,
    "version": Option(Kind("a whole number", (int,))),
    "envs": Option(Kind("one table for each env, as in [envs.CartPole-v1]", (dict,))),
}
_ENTRY = {**ENV_OPTIONS, "target": Option(TEXT)}


class ConfigFile(NamedTuple):
    options: dict[str, Any]
    envs: dict[str, dict[str, Any]]  # For each name, its own options and its `target`.


def read_config(path: Path) -> ConfigFile:
    """Raises ValueError, which names the file and what is wrong in it."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        return _check(_parse(data), path.absolute().parent)
    except OSError as error:
        raise ValueError(f"cannot read the config file {path}: {error.strerror}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > _MAX_BYTES:
        raise ValueError("it is over 1 MiB, too large for a config file")
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = ""
        if odd := re.search("[\u00a0\u2018\u2019\u201c\u201d]", text):
            line = text.count("\n", 0, odd.start()) + 1
            hint = f". Line {line} has a {unicodedata.name(odd[0]).lower()}; type a plain one"
        if "hex value" in str(error) or "\\" in str(error):
            hint = ". Write a path with forward slashes, or in 'single quotes'"
        raise ValueError(f"this is not valid TOML: {error}{hint}") from None


def _decode(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is in an unknown encoding. Save the file as UTF-8") from None


def _check(document: dict[str, Any], folder: Path) -> ConfigFile:
    # First, since a later version's keys would otherwise be reported as misspelt.
    if (version := _TOP["version"].kind.check(document.get("version", _VERSION), "`version`")) != _VERSION:
        raise ValueError(f"this zmqvec reads `version = {_VERSION}`, got {version!r}")
    options = check_all(document, _TOP)
    options.pop("version", None)
    envs = {name: _entry(name, table, folder) for name, table in options.pop("envs", {}).items()}
    if "keys" in options:
        options["keys"] = str(folder / options["keys"])
    if "snapshot_keys" in options:
        options["snapshot_keys"] = tuple(str(folder / path) for path in options["snapshot_keys"])
    socket_path = addresses.parse(options["bind"], bind=True).path if "bind" in options else None
    if socket_path and not socket_path.startswith("@"):
        options["bind"] = f"ipc://{folder / socket_path}"
    return ConfigFile(options, envs)


def _entry(name: str, table: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise TypeError(f"`envs.{name}` must be a table. Write [envs.{name}], with its settings below")
    if misplaced := sorted(table.keys() & _TOP.keys() - _ENTRY.keys()):
        raise TypeError(f"`{misplaced[0]}` is for the whole worker. Move it above the first [envs...] line")
    entry = check_all(table, _ENTRY, f"envs.{name}.")
    source, _, attribute = entry.setdefault("target", name).rpartition(":")
    if source.endswith(".py"):
        entry["target"] = f"{folder / Path(source).expanduser()}:{attribute}"
    return entry
