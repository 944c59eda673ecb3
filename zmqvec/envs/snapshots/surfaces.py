"""pygame's surfaces as data. A game may draw on one bit by bit and observe it, so its pixels are state."""

from __future__ import annotations

import ctypes
import dis
import sys
from types import FunctionType
from typing import Any

import numpy as np

from zmqvec.envs.snapshots.generators import subspaces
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
