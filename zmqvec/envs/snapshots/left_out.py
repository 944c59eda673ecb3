"""What a state leaves out on purpose. The env that is restored keeps its own. The docs give the same list."""

from __future__ import annotations

import os
import sys
from typing import Any

from zmqvec.envs.snapshots.names import name_of

# By a class's name or that of a base; or by its package, which is followed by a colon alone.
_CLASSES = frozenset(
    {
        "pyglet:",
        "glfw:",
        "matplotlib.artist:Artist",
        "gymnasium.envs.mujoco.mujoco_rendering:MujocoRenderer",
        "gymnasium.envs.mujoco.mujoco_rendering:BaseRender",
        "logging:Logger",
        "logging:LoggerAdapter",
        "logging:Handler",
        "stable_baselines3.common.monitor:ResultsWriter",
        "_thread:lock",
        "_thread:RLock",
    }
)
_OF_PYGAME = (
    "Surface",
    "Font",
    "Clock",
    "Sound",
    "Channel",
    "Joystick",
    "JoystickBase",
    "Window",
    "Renderer",
    "Texture",
)
# Matplotlib's modules for drawing, by how their names start. The rest, such as paths and colours, is data.
_DRAWING = tuple(
    f"matplotlib.{name}"
    for name in (
        *(
            "animation",
            "axes",
            "axis",
            "backend",
            "colorbar",
            "container",
            "figure",
            "font_manager",
            "ft2font",
        ),
        *("gridspec", "layout_engine", "legend", "mathtext", "spines", "text", "ticker", "widgets"),
    )
)
_MUJOCO_RENDERERS = (
    "Renderer",
    "MjrContext",
    "MjvScene",
    "MjvCamera",
    "MjvOption",
    "MjvPerturb",
    "GLContext",
)

METADATA = ("metadata", "_metadata")  # Left out only while it is as it was built.
# Attributes of a wrapper or of the innermost env, which say how it was built and not where it is.
OF_LAYERS = frozenset(
    {
        "spec",
        "_cached_spec",
        "_saved_kwargs",
        "_ezpickle_args",
        "_ezpickle_kwargs",
        *METADATA,
        "render_mode",
    }
)

# Wall-clock times, and places on this machine.
_ATTRIBUTES = {
    "gymnasium.wrappers.common:RecordEpisodeStatistics": {"episode_start_time"},
    "gymnasium.wrappers.rendering:RecordVideo": {"video_folder"},
    "gymnasium.envs.mujoco.mujoco_env:MujocoEnv": {"fullpath"},
    "stable_baselines3.common.monitor:Monitor": {"t_start", "results_writer"},
}


def _names(cls: type) -> list[str]:
    return [name_of(base) for base in cls.__mro__]


def is_left_out(cls: type) -> bool:
    for name in _names(cls):
        module, _, own = name.partition(":")
        package = module.partition(".")[0]
        if module.startswith("pyglet.math"):
            return False  # An env may keep its state in these.
        if (
            name in _CLASSES
            or module.startswith(_DRAWING)
            or f"{package}:" in _CLASSES
            or (package == "pygame" and own in _OF_PYGAME)
            or (package == "mujoco" and own in _MUJOCO_RENDERERS)
        ):
            return True
    return False


def attributes_left_out(cls: type) -> frozenset[str]:
    return frozenset(each for name in _names(cls) for each in _ATTRIBUTES.get(name, ()))


def stream_name(value: Any) -> str | None:
    """Return "stdout" or "stderr" if this is one of them."""
    names = ("stdout", "stderr", "__stdout__", "__stderr__")
    return next((name.strip("_") for name in names if getattr(sys, name) is value), None)


def is_a_log(file: Any) -> bool:
    """Tell whether a file has a path, and was opened only to be written."""
    mode, name = getattr(file, "mode", None), getattr(file, "name", None)
    return (
        isinstance(mode, str) and mode.strip("bt") in ("w", "a", "x") and isinstance(name, str | os.PathLike)
    )


def is_lone_patch(value: Any) -> bool:
    """Tell whether this is a shape of Matplotlib that is in no figure, and so serves as geometry."""
    patch = getattr(sys.modules.get("matplotlib.patches"), "Patch", ())
    return issubclass(type(value), patch) and value.figure is None
