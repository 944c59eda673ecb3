"""pygame's surfaces as data. A game may draw on one bit by bit and observe it, so its pixels are state."""

from __future__ import annotations

import ctypes
import dis
import sys
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from zmqvec.envs.snapshots.classes import own_dict
from zmqvec.envs.snapshots.generators import subspaces
from zmqvec.envs.snapshots.paths import ATTRIBUTE, UNKNOWN
from zmqvec.envs.snapshots.reader import Reader
from zmqvec.envs.snapshots.writer import PART_BYTES, Node, Writer
from zmqvec.isolation.objects import MISSING
from zmqvec.isolation.per_class import per_class


def is_surface(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("pygame"), "Surface", ()))


def is_window(value: Any) -> bool:
    return is_surface(type(value)) and value is sys.modules["pygame"].display.get_surface()


def pixels(surface: Any) -> np.ndarray:
    """Return the memory of a surface that is no part of another. pygame's own views would lock it."""
    size = surface.get_pitch() * surface.get_height()
    if not size:
        return np.empty(0, np.uint8)
    surface.lock()  # This undoes run-length encoding.
    memory = np.frombuffer((ctypes.c_char * size).from_address(surface._pixels_address), np.uint8)
    surface.unlock()
    return memory


def is_open(surface: Any) -> bool:
    """Tell whether this is not a window that has been closed."""
    try:
        surface.get_size()
    except RuntimeError:
        return False
    return True


def save(surface: Any) -> dict[str, Any]:
    pygame, key = sys.modules["pygame"], surface.get_colorkey()
    return {
        "size": surface.get_size(),
        "offset": surface.get_offset(),
        "bits": surface.get_bitsize(),
        "masks": [mask & 0xFFFFFFFF for mask in surface.get_masks()],
        "pitch": surface.get_pitch(),
        "palette": [(*each,) for each in surface.get_palette()] if surface.get_bitsize() <= 8 else None,
        "alpha": surface.get_alpha(),
        "blends": bool(surface.get_flags() & pygame.SRCALPHA),
        "key": key and (*key,),
        "clip": (*surface.get_clip(),),
        "window": is_window(surface),
        # The code that made the surface started these too, and will not run again.
        "started": [name for name in ("display", "font") if getattr(pygame, name).get_init()],
    }


def load(cls: type, saved: dict[str, Any], content: Any) -> Any:
    """Return a new surface. `content` is its pixels, or the surface that it is a part of."""
    import pygame

    for name in saved["started"]:
        getattr(pygame, name).init()
    if isinstance(content, pygame.Surface):
        surface = content.subsurface(saved["offset"], saved["size"])
    else:
        surface = pygame.Surface.__new__(cls)
        masks = () if saved["palette"] else (saved["masks"],)
        pygame.Surface.__init__(
            surface, saved["size"], pygame.SRCALPHA * bool(saved["masks"][3]), saved["bits"], *masks
        )
        if content:
            rows = np.frombuffer(content, np.uint8).reshape(-1, saved["pitch"])
            width = min(saved["pitch"], surface.get_pitch())
            pixels(surface).reshape(len(rows), -1)[:, :width] = rows[:, :width]
    if saved["palette"]:
        surface.set_palette(saved["palette"])
    if (surface.get_alpha(), bool(surface.get_flags() & pygame.SRCALPHA)) != (
        saved["alpha"],
        saved["blends"],
    ):
        surface.set_alpha(saved["alpha"] if saved["blends"] else None)
    surface.set_colorkey(saved["key"])
    surface.set_clip(saved["clip"])
    return surface


def is_shown(layers: list[Any]) -> bool:
    return any(getattr(layer, "render_mode", None) == "human" for layer in layers)


def may_be_observed(env: Any) -> bool:
    """Tell whether an env's observations have room for a picture."""
    return any(len(each.shape or ()) > 1 for each in subspaces(env.observation_space))


@per_class
def set_in_play(cls: type) -> set[str]:
    """Return the attributes that `reset` and `step` may set, by any method but those for rendering."""
    names, found = ["reset", "step"], set()
    for name in names:
        for method in (vars(base).get(name) for base in cls.__mro__):
            if type(method) is FunctionType:
                found |= {each.argval for each in dis.get_instructions(method) if each.opname == "STORE_ATTR"}
                names += [
                    each for each in method.__code__.co_names if each not in names and "render" not in each
                ]
    return found


def window(size: Any) -> Any:
    """Return this process's window, which is opened if there is none."""
    display = sys.modules["pygame"].display
    return display.get_surface() or display.set_mode(size)


def mask_from(width: int, height: int, content: bytes) -> Any:
    import pygame

    mask = pygame.Mask((width, height))
    if content:
        np.asarray(mask).view(np.uint8).reshape(-1)[:] = np.frombuffer(content, np.uint8)
    return mask


def event_from(kind: int, attributes: dict[str, Any]) -> Any:
    import pygame

    return pygame.event.Event(kind, attributes)


# Nodes.


def write_surface(writer: Writer, surface: Any) -> Node:
    writer.find_twin()
    if (parent := surface.get_parent()) is not None:
        content = writer.value(parent, UNKNOWN, ".get_parent()")
    else:
        writer.regions.append((writer.at, None, memory := pixels(surface)))
        content = memory.tobytes() if memory.size < PART_BYTES // 16 else writer.add_part(memory.data)
    saved = save(surface) | {"human": is_shown(writer.layers)}
    return ["surface", writer.class_name(type(surface)), saved, content, writer.attributes(own_dict(surface))]


def read_surface(
    reader: Reader, _: str, name: str, saved: dict[str, Any], content: Any, attributes: Any
) -> Any:
    twin = reader.twin(reader.at)
    if twin is MISSING and _is_left_to_render(reader, saved):
        return None
    content = reader.part(content) if type(content) is str else reader.value(content)
    if content is None:  # It is a part of one that was left to `render`.
        return None
    surface = load(reader.class_at(name), saved, content)
    if is_window(twin) or (saved["window"] and not saved["human"]):
        shown = window(saved["size"])
        reader.changes.append(partial(shown.blit, surface, (0, 0)))
        return shown
    return reader.with_attributes(surface, attributes)


def _is_left_to_render(reader: Reader, saved: dict[str, Any]) -> bool:
    """Tell whether an env that lacks this surface must make it itself, along with a window or a font."""
    holder, kind, _ = reader.places[reader.at][0]
    if kind != ATTRIBUTE or reader.twin(holder) is MISSING or reader.nodes[holder][0] != "object":
        return False
    lazy = reader.candidates(reader.at) == [None]
    if (saved["window"] and saved["human"]) or (lazy and is_shown(reader.layers)):
        return True
    beside = [each[0] for each in reader.nodes[holder][2].values() if type(each) is list]
    fonts = [
        each for each in beside if type(each) is int and reader.nodes[each][:2] == ["left out", "pygame"]
    ]
    return any(reader.twin(each) is MISSING for each in fonts) and not is_made_in_play(reader)


def is_made_in_play(reader: Reader) -> bool:
    holder, _, name = reader.places[reader.at][0]
    return name in set_in_play(type(reader.twin(holder)))


def write_mask(writer: Writer, mask: Any) -> Node:
    return ["mask", *mask.get_size(), memoryview(mask).tobytes() if all(mask.get_size()) else b""]


def write_event(writer: Writer, event: Any) -> Node:
    return ["event", event.type, writer.value(event.dict, UNKNOWN, "")]
