"""Keeping what an operator gave an env, such as a licence key, out of the texts that reach clients."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any
from urllib.parse import unquote, unquote_plus

HIDDEN = "<hidden>"

_LEAST_CHARS = 6  # A shorter value is hidden only in quotes, since its letters turn up in any text.
_MOST_VALUES, _MOST_PARTS, _MOST_CHARS = 2000, 200, 4096
_START_CHARS = 24  # Messages often show only the start of a long value.
# `gymnasium.make` adds all arguments to a constructor's error, those of the env's registration too.
_ARGUMENTS_OF_MAKE = re.compile(r" with kwargs \(\{.*?(\}\)$|\Z)", re.DOTALL | re.MULTILINE)
_SOURCE_LINE = re.compile(r"^(?![ |]*File \")[ |]{4,}.*", re.MULTILINE)
_LITERAL = re.compile(r"""(["'])((?:\\.|(?!\1).)*)\1""")
# Parts of a value that are secrets by themselves, and that a library may quote without the rest.
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s:/@]*:(\S+)@",  # A URL's password, which may have an unescaped "@" or "/",
        r"://[^\s:/@]*:([^\s/]+)@",  # and the same where a later part of the URL has an "@".
        r"://([^\s:/@]+):?@",  # A token in place of a URL's user.
        r"[?&#][^\s=&#]+=([^\s&#]+)",  # A value in a query.
        r"""\w *= *(?:"([^"]*)"|'([^']*)'|\{([^}]*)\}|([^\s;]+))""",  # One in a connection string,
        r"(?:^|;)[\w ]+= *([^;]+)",  # where it may have spaces if semicolons divide the pieces.
        r"(?i)\b(?:bearer|basic|token) +(\S+)",  # An `Authorization` header's.
    )
]


def secret_texts(*given: Any) -> list[str]:
    """Return the texts by which the plain values in `given` would show in a message, the longest first."""
    texts = set()
    for value in itertools.chain.from_iterable(map(_with_credentials, _leaves(given))):
        if len(value) >= _LEAST_CHARS:
            texts |= {value, repr(value)[1:-1], value[:_START_CHARS]}
            texts |= {line for line in value.splitlines() if len(line) >= _START_CHARS}
        elif value and not value.isdigit():
            texts.add(repr(value))
    return sorted(texts, key=len, reverse=True)


def _with_credentials(value: str) -> set[str]:
    """Return a value and the secrets inside it, both as they are written and without a URL's escapes."""
    matches = (match for pattern in _CREDENTIALS for match in pattern.finditer(value))
    parts = {part for match in matches for part in match.groups() if part}
    return {value, *parts, *map(unquote, parts), *map(unquote_plus, parts)}


def _leaves(given: Iterable[Any]) -> Iterator[str]:
    """Yield strings and long numbers, level by level, so that a large table does not crowd out a key."""
    queue = list(given)
    for value in queue:
        if isinstance(value, str | bytes | os.PathLike):
            yield os.fsdecode(value)[:_MOST_CHARS]
        elif type(value) is int and 10**_LEAST_CHARS <= value < 1 << 1024:
            yield str(value)
        elif len(queue) < _MOST_VALUES:
            queue += itertools.islice(_parts(value), _MOST_PARTS)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if not isinstance(value, Mapping):
        value = {} if callable(value) or isinstance(value, ModuleType) else getattr(value, "__dict__", {})
    return (item for name, item in value.items() if name != "render_mode")


def redact(text: str, secrets: Collection[str]) -> str:
    """Return `text` without the `secret_texts`. Call it before cutting a text, which could split one."""
    text = _ARGUMENTS_OF_MAKE.sub("", text)
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def without_literals(trace: str) -> str:
    """Return a traceback without the longer strings in its lines of source, where a key may stand."""

    def mask(found: re.Match[str]) -> str:
        return found[0] if len(found[2]) < _LEAST_CHARS else f"{found[1]}...{found[1]}"

    return _SOURCE_LINE.sub(lambda line: _LITERAL.sub(mask, line[0]), trace)
