"""What a state leaves out on purpose. The env that is restored keeps its own. The docs give the same list."""

from __future__ import annotations

import sys
from typing import Any

# By a class's name or that of a base; or by its package, which is followed by a colon alone.
_CLASSES = frozenset(
    {
        "pygame:",
        "pyglet:",
        "glfw:",
        "matplotlib:",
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
_NO_RENDERERS = ("pygame.math", "pygame.rect", "pygame.color", "pygame.sprite", "pygame.mask")
_NO_RENDERER_NAMES = ("Rect", "FRect", "Color")
_MUJOCO_RENDERERS = (
    "Renderer",
    "MjrContext",
    "MjvScene",
    "MjvCamera",
    "MjvOption",
    "MjvPerturb",
    "GLContext",
)

# Attributes of a wrapper or of the innermost env, which say how it was built and not where it is.
OF_LAYERS = frozenset(
    {
        "spec",
        "_cached_spec",
        "_saved_kwargs",
        "_ezpickle_args",
        "_ezpickle_kwargs",
        "metadata",
        "_metadata",
        "render_mode",
    }
)
# Of these spaces, only the generators are captured.
SPACES = frozenset({"observation_space", "action_space", "_observation_space", "_action_space"})

# Wall-clock times, and places on this machine.
_ATTRIBUTES = {
    "gymnasium.wrappers.common:RecordEpisodeStatistics": {"episode_start_time"},
    "gymnasium.wrappers.rendering:RecordVideo": {"video_folder"},
    "gymnasium.envs.mujoco.mujoco_env:MujocoEnv": {"fullpath"},
    "stable_baselines3.common.monitor:Monitor": {"t_start", "results_writer"},
}


def _names(cls: type) -> list[str]:
    return [f"{base.__module__}:{base.__qualname__}" for base in cls.__mro__]


def is_left_out(cls: type) -> bool:
    for name in _names(cls):
        module, _, own = name.partition(":")
        package = module.partition(".")[0]
        if package == "pygame" and (module.startswith(_NO_RENDERERS) or own in _NO_RENDERER_NAMES):
            return False  # A game may keep its state in these.
        if (
            name in _CLASSES
            or f"{package}:" in _CLASSES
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
