"""Which env a state is of: its class, its wrappers, their arguments, and the form of its results."""

from __future__ import annotations

import contextlib
import enum
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash
from gymnasium import Space
from gymnasium.wrappers import RecordVideo

from zmqvec.envs.agent_masks import agents_of
from zmqvec.envs.snapshots.classes import ATOMS, own_dict, shape_of
from zmqvec.envs.snapshots.errors import SnapshotError
from zmqvec.envs.snapshots.left_out import METADATA
from zmqvec.envs.snapshots.names import Code, code_near, is_code
from zmqvec.protocol.leaves import FlatSpace

_WAY_OUT = "Restore it into an env that is built as the saved one was"
_OF_MAKE = ("max_episode_steps", "disable_env_checker")  # These show in the wrappers.
_MAX_TEXT, _MAX_DEPTH = 200, 6
_MAX_ITEMS, _MAX_BYTES = 1000, 1 << 20  # Of a larger argument, only the size is compared.


class Built:
    """An env as it was built. It may since have changed its spaces, or a list that it was given."""

    def __init__(self, layers: list[Any], kwargs: Mapping[str, Any], held: Sequence[Any] = ()) -> None:
        self.arguments, self.form = _arguments(layers[-1], kwargs), _form(layers)
        self._metadata = [
            {name: (own[name], _text(own[name]), _copy(own[name])) for name in METADATA if name in own}
            for own in map(own_dict, layers)
        ]
        code = {
            id(each): each for each in (*layers, *held) for each in [each if is_code(each) else type(each)]
        }
        self._code = [*map(weakref.ref, code.values())]  # A closure would keep the env alive.

    @cached_property
    def code(self) -> Code:
        """The classes and functions that came with the env, which any other such env has too."""
        return code_near([each() for each in self._code])

    def changed_metadata(self, layer: int, own: dict[str, Any]) -> list[str]:
        """Return the names, among a layer's attributes `own`, of metadata that is no longer as built."""
        texts = {name: text for name, (_, text, _) in self._metadata[layer].items()}
        return [name for name in METADATA if name in own and _text(own[name]) != texts.get(name)]

    def reset_metadata(self, layer: int, own: dict[str, Any]) -> None:
        """Put into a layer's attributes `own` the metadata that it was built with."""
        for name in self.changed_metadata(layer, own):
            del own[name]
        for name, (first, text, copy) in self._metadata[layer].items():
            if name not in own:
                own[name] = first if _text(first) == text else _copy(copy)


def _copy(value: Any, depth: int = 0) -> Any:
    """Copy the containers and arrays that `_text` looks into, and share all else."""
    if depth < _MAX_DEPTH and type(value) in (list, tuple):
        return type(value)(_copy(item, depth + 1) for item in value)
    if depth < _MAX_DEPTH and isinstance(value, dict):
        items = {key: _copy(item, depth + 1) for key, item in value.items()}
        return value | items if type(value) in (OrderedDict, defaultdict) else items
    is_small_array = isinstance(value, np.ndarray) and value.nbytes <= _MAX_BYTES
    return value.copy() if is_small_array or type(value) is set else value


_remembered: dict[int, Built] = {}  # By the `id` of the outermost wrapper.


def remember(layers: list[Any], kwargs: Mapping[str, Any], held: Sequence[Any]) -> None:
    """Note an env that has just been built, and some of what it holds."""
    with contextlib.suppress(TypeError):  # It takes no weak references.
        weakref.finalize(layers[0], _remembered.pop, id(layers[0]), None).atexit = False
        _remembered[id(layers[0])] = Built(layers, kwargs, held)


def as_built(layers: list[Any], kwargs: Mapping[str, Any]) -> Built:
    return _remembered.get(id(layers[0])) or Built(layers, kwargs)


def identify(layers: list[Any], built: Built) -> dict[str, Any]:
    *outer, inner = layers
    recorded: list[Any] = [
        {} if isinstance(layer, RecordVideo) else own_dict(layer).get("_saved_kwargs", {}) for layer in outer
    ]
    return {
        # An adapter's class does not tell what it adapts, so it names that itself.
        "id": str(getattr(own_dict(inner).get("spec"), "id", "") or getattr(inner, "_snapshot_id", "")),
        "classes": [shape_of(type(layer)).name for layer in layers],
        "arguments": [*map(_texts, recorded), built.arguments],
        "form": built.form,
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
