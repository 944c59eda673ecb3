"""Which env a state is of: its class, its wrappers, their arguments, and the form of its results."""

from __future__ import annotations

import contextlib
import enum
import weakref
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash
from gymnasium import Space
from gymnasium.wrappers import RecordVideo

from zmqvec.envs.agent_masks import agents_of
from zmqvec.envs.snapshots.classes import ATOMS, own_dict, shape_of
from zmqvec.envs.snapshots.errors import SnapshotError
from zmqvec.table.leaves import FlatSpace

_WAY_OUT = "Restore it into an env that is built as the saved one was"
_OF_MAKE = ("max_episode_steps", "disable_env_checker")  # These show in the wrappers.
_MAX_TEXT, _MAX_DEPTH = 200, 6
_MAX_ITEMS, _MAX_BYTES = 1000, 1 << 20  # Of a larger argument, only the size is compared.
# The arguments of envs as they were built, by `id`. An env may change a list that it was given.
_remembered: dict[int, dict[str, str]] = {}


def remember(inner: Any, kwargs: Mapping[str, Any]) -> None:
    """Note the arguments of an innermost env that has just been built."""
    with contextlib.suppress(TypeError):  # It takes no weak references.
        weakref.finalize(inner, _remembered.pop, id(inner), None).atexit = False
        _remembered[id(inner)] = _arguments(inner, kwargs)


def identify(layers: list[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    *outer, inner = layers
    recorded: list[Any] = [
        {} if isinstance(layer, RecordVideo) else own_dict(layer).get("_saved_kwargs", {}) for layer in outer
    ]
    own = _remembered[id(inner)] if id(inner) in _remembered else _arguments(inner, kwargs)
    return {
        # An adapter's class does not tell what it adapts, so it names that itself.
        "id": str(getattr(own_dict(inner).get("spec"), "id", "") or getattr(inner, "_snapshot_id", "")),
        "classes": [shape_of(type(layer)).name for layer in layers],
        "arguments": [*map(_texts, recorded), own],
        "form": _form(layers),
    }


def _form(layers: list[Any]) -> dict[str, str]:
    """Return the shape of each part of the spaces, and a game's agents in their order.

    These tell apart envs whose arguments are hidden in a factory, such as `lambda: Maze(size=8)`.
    """
    spaces = {name: getattr(layers[0], f"{name}_space", None) for name in ("observation", "action")}
    inner, form = own_dict(layers[-1]), {}
    if isinstance(inner.get("metadata"), dict) and (agents := agents_of(inner["metadata"])):
        form["agents"], spaces["reward"] = _text(agents), inner.get("reward_space")
    for name, space in spaces.items():
        if isinstance(space, Space):
            form |= {f"{name}{_path(leaf.path)}": str(leaf.shape) for leaf in FlatSpace(space).leaves}
    return form


def _path(keys: tuple[Any, ...]) -> str:
    return "".join(f"[{_text(key)}]" for key in keys)


def _arguments(inner: Any, kwargs: Mapping[str, Any]) -> dict[str, str]:
    if isinstance(registered := getattr(own_dict(inner).get("spec"), "kwargs", None), dict):
        kwargs = registered | {name: value for name, value in kwargs.items() if name not in _OF_MAKE}
    return _texts(kwargs)


def _texts(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {str(name): _text(value) for name, value in arguments.items() if name != "render_mode"}


def check_identity(saved: dict[str, Any], own: dict[str, Any], *, same_gymnasium: bool) -> None:
    """Raise SnapshotError for the first difference. Another Gymnasium may record more or fewer arguments."""
    if saved == own:
        return
    # The same class may be built by its id or directly, which the wrappers and arguments then tell.
    ids = saved["id"], own["id"]
    if saved["classes"][-1] != own["classes"][-1] or (all(ids) and ids[0] != ids[1]):
        theirs, ours = ids if all(ids) and ids[0] != ids[1] else (saved["classes"][-1], own["classes"][-1])
        raise SnapshotError(f"the snapshot is of another env: {theirs}, and this is {ours}. {_WAY_OUT}")
    if saved["classes"] != own["classes"]:
        lists = [[name.rpartition(":")[2] for name in each["classes"][:-1]] for each in (saved, own)]
        if lists[0] == lists[1]:
            lists = [saved["classes"][:-1], own["classes"][:-1]]
        theirs, ours = (", ".join(names) or "none" for names in lists)
        raise SnapshotError(f"the snapshot has other wrappers: {theirs}; this env has {ours}. {_WAY_OUT}")
    layers = [*zip(own["classes"], saved["arguments"], own["arguments"], strict=True)]
    for cls, theirs, ours in reversed(layers):
        lenient = not same_gymnasium and cls.startswith("gymnasium.wrappers.")
        for name in {**theirs, **ours}:
            if theirs.get(name) != ours.get(name) and (not lenient or (name in theirs and name in ours)):
                was, now = (
                    f"{name}={each[name]}" if name in each else f"no {name}" for each in (theirs, ours)
                )
                raise SnapshotError(
                    f"the snapshot has other arguments: its {cls.rpartition(':')[2]} was built with {was}, "
                    f"and this one with {now}. {_WAY_OUT}"
                )
    theirs, ours = saved.get("form", own["form"]), own["form"]
    for name in {**theirs, **ours}:
        if theirs.get(name) != ours.get(name):
            raise SnapshotError(
                f"the snapshot is of an env with other spaces: it had {name} {theirs.get(name, 'missing')}, "
                f"and this one has {ours.get(name, 'none')}. {_WAY_OUT}"
            )


def _text(value: Any, depth: int = 0) -> str:
    """Return the same text for equal arguments, in any process, and whether or not they crossed the wire."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MAX_ITEMS:
        value = value.tolist()
    if isinstance(value, PurePath):
        value = str(value)
    if isinstance(value, np.ndarray) and value.nbytes > _MAX_BYTES:
        return f"<array {value.shape}>"
    if isinstance(value, list | tuple | dict | set | frozenset) and len(value) > _MAX_ITEMS:
        return f"<{len(value)} items>"
    if isinstance(value, str | bytes) and len(value) > _MAX_BYTES:
        return f"<{len(value)} characters>"
    if type(value) in ATOMS:
        text = repr(
            int(value) if type(value) is float and value.is_integer() and abs(value) < 1e15 else value
        )
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest = xxhash.xxh3_64_hexdigest(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        text = f"<array {value.shape} {digest}>"
    elif depth < _MAX_DEPTH and isinstance(value, list | tuple):
        text = f"[{', '.join(_text(item, depth + 1) for item in value)}]"
    elif depth < _MAX_DEPTH and isinstance(value, dict):
        pairs = (f"{_text(key, depth + 1)}: {_text(item, depth + 1)}" for key, item in value.items())
        text = f"{{{', '.join(sorted(pairs))}}}"
    elif depth < _MAX_DEPTH and isinstance(value, set | frozenset):
        text = f"{{{', '.join(sorted(_text(item, depth + 1) for item in value))}}}"
    else:
        text = "<object>"
    if len(text) > _MAX_TEXT:
        return f"{text[:60]}... <{xxhash.xxh3_64_hexdigest(text.encode('utf-8', 'surrogatepass'))}>"
    return text
