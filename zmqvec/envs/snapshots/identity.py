"""Which env a state is of: its class, its wrappers, and the arguments that they were built with."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash
from gymnasium.wrappers import RecordVideo

from zmqvec.envs.snapshots.classes import ATOMS, own_dict, shape_of
from zmqvec.envs.snapshots.errors import SnapshotError

_WAY_OUT = "Restore it into an env that is built as the saved one was"
_OF_MAKE = ("max_episode_steps", "disable_env_checker")  # These show in the wrappers.
_MAX_TEXT, _MAX_DEPTH = 200, 6


def identify(layers: list[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    spec = own_dict(layers[-1]).get("spec")
    if isinstance(getattr(spec, "kwargs", None), dict):
        given = {name: value for name, value in kwargs.items() if name not in _OF_MAKE}
        kwargs = {**spec.kwargs, **given}  # type: ignore[union-attr]
    arguments: list[Any] = [
        {} if isinstance(layer, RecordVideo) else own_dict(layer).get("_saved_kwargs", {})
        for layer in layers[:-1]
    ]
    return {
        "id": str(getattr(spec, "id", "")),
        "classes": [shape_of(type(layer)).name for layer in layers],
        "arguments": [
            {str(name): _text(value) for name, value in each.items() if name != "render_mode"}
            for each in (*arguments, kwargs)
        ],
    }


def check_identity(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Raise SnapshotError for the first difference."""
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
        for name in {**theirs, **ours}:
            if theirs.get(name) != ours.get(name):
                was, now = (
                    f"{name}={each[name]}" if name in each else f"no {name}" for each in (theirs, ours)
                )
                raise SnapshotError(
                    f"the snapshot has other arguments: its {cls.rpartition(':')[2]} was built with {was}, "
                    f"and this one with {now}. {_WAY_OUT}"
                )


def _text(value: Any, depth: int = 0) -> str:
    """Return the same text for equal arguments, in any process, and whether or not they crossed the wire."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.ndarray | np.generic) and value.size <= 1024:
        value = value.tolist()
    if isinstance(value, PurePath):
        value = str(value)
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
