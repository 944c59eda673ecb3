"""Taking pictures of a runner's envs between two requests, within a small share of its time.

Only an order from the worker runs any of this, so a runner that no one watches pays nothing.
"""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.images import find_image, shrink
from zmqvec.envs.single import EnvBatch
from zmqvec.envs.snapshots.state import inner_envs
from zmqvec.errors import printable

_SHARE = 0.02  # Of the 3% that we promise. The rest is for waking up, and for loading the renderer.
_MOST_SAVED_SECONDS = 0.01  # No new picture is begun after this long, so a step is never held up by many.

_NO_IMAGE = "its observations are no images"


class NoPicture(Exception):
    """Its text says why, and what would give a picture."""


class Camera:
    """Args:
    report: Sends a control message to the worker.
    """

    def __init__(self, batch: Batch, report: Callable[[dict[str, Any]], None]) -> None:
        self._batch, self._report = batch, report
        self._image = find_image(batch.observations)
        self._credit, self._credited_at = _MOST_SAVED_SECONDS, time.monotonic()  # Seconds that we may spend.
        self._next_env = 0
        self._has_rendered = False
        self._render_error: str | None = None

    def take(self, count: int, size: int, no_render: str | None) -> None:
        """Report pictures of as many of the first `count` envs as there is time for, taking them in turn.

        Args:
            no_render: Why no env may be rendered, if so.
        """
        started = time.monotonic()
        self._credit = min(self._credit + (started - self._credited_at) * _SHARE, _MOST_SAVED_SECONDS)
        self._credited_at = started
        pictures: list[dict[str, Any]] = []
        while len(pictures) < count and time.monotonic() - started < self._credit:
            env = self._next_env % count
            self._next_env = env + 1
            had_rendered = self._has_rendered
            try:
                image = self._picture(env, size, no_render)
                pictures.append({"env": env, "shape": image.shape, "data": image.tobytes()})
            except NoPicture as reason:
                pictures.append({"env": env, "reason": str(reason)})
            if self._has_rendered and not had_rendered:
                # The first render loads its libraries. To save up for that could take a minute.
                started = time.monotonic()
                break
        self._report({"op": "pictures", "pictures": pictures, "time": time.monotonic()})
        self._credit -= time.monotonic() - started

    def _picture(self, env: int, size: int, no_render: str | None) -> np.ndarray:
        batch = self._batch
        if not batch.was_reset(env):
            raise NoPicture("it waits for a reset")
        if self._image:
            try:
                return shrink(self._image.pixels(batch.last_observation(env)), size, self._image.white)
            except Exception as error:  # An observation can be any object of the env's.
                raise NoPicture(f"its observation could not be read: {printable(error, 200)}") from error
        if not isinstance(batch, EnvBatch):
            raise NoPicture(f"{_NO_IMAGE}, and a native batch is not rendered. Open it without `native`")
        if reason := no_render or self._render_error:
            raise NoPicture(reason)
        try:
            image = batch.inspect(env, lambda own: self._render(own, size))
        except EnvFailures as failed:
            # A renderer that failed half way may crash at a second try.
            cause = printable(failed.failures[env], 200)
            self._render_error = f"`render` failed, and is not tried again: {cause}"
            raise NoPicture(self._render_error) from failed
        if image is None:
            raise NoPicture(
                f"{_NO_IMAGE}, and its render_mode is not 'rgb_array'. Serve it with --render-mode "
                "rgb_array, or connect with render_mode='rgb_array'"
            )
        return image

    def _render(self, env: Any, size: int) -> np.ndarray | None:
        # In the mode "rgb_array_list", `render` would take away frames that are the client's.
        if getattr(env, "render_mode", None) != "rgb_array":
            return None
        self._has_rendered = True
        self._report({"op": "rendering"})  # So the worker knows the cause if this process never returns.
        try:
            with _generators_kept(env):
                frame = np.asarray(env.render())
        finally:
            self._report({"op": "rendered"})  # The pictures may arrive only after later steps.
        if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or not frame.size:
            raise ValueError(f"it gave an array of shape {frame.shape}, and not height x width x 3")
        return shrink(frame[..., :3], size)


@contextlib.contextmanager
def _generators_kept(env: Any) -> Iterator[None]:
    """Undo all draws from the process's generators, and from those of an env, its wrappers and spaces."""
    values = [value for layer in inner_envs(env) for value in getattr(layer, "__dict__", {}).values()]
    values += [getattr(value, "_np_random", None) for value in values if isinstance(value, Space)]
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        for value in values:
            if isinstance(value, np.random.Generator):
                undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif isinstance(value, np.random.RandomState):
                undo.callback(value.set_state, value.get_state(legacy=False))
            elif type(value) is random.Random:
                undo.callback(value.setstate, value.getstate())
        yield
