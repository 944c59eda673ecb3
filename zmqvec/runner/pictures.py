"""Taking pictures of a runner's envs between two requests, within a small share of its time.

Only an order from the worker runs any of this, so a runner that no one watches pays nothing. No env code runs
in the runner: a picture is an observation, or is rendered by a `RenderCopy`.
"""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Callable
from typing import Any

from zmqvec.envs.batch import Batch
from zmqvec.envs.images import ImageLeaf, find_image, shrink
from zmqvec.envs.single import EnvBatch
from zmqvec.errors import printable
from zmqvec.runner.processes import MAY_FORK
from zmqvec.runner.render_copy import Picture, RenderCopy

_SHARE = 0.02  # Of the 3% that we promise. The rest is for waking up, and for loading pygame.
_MOST_SAVED_SECONDS = 0.01  # No new picture is begun after this long, so a step is never held up by many.
_FORK_WEIGHT = 2  # After a fork, each page that the runner writes costs it a fault.
_COPY_SHARE = 0.1  # Of one core. A copy takes only idle time, but that still counts against a quota.

_NO_IMAGE = "its observations are no images"


class Photographer:
    """Takes the pictures of one batch. `report` sends a control message to the worker."""

    def __init__(self, batch: Batch, report: Callable[[dict[str, Any]], None]) -> None:
        self._batch, self._report = batch, report
        self._image = find_image(batch.observations)
        self._credit, self._credited_at = _MOST_SAVED_SECONDS, time.monotonic()  # Seconds that we may spend.
        self._next_env = 0
        self._copy: RenderCopy | None = None
        self._next_copy_at = 0.0
        self._has_rendered = False

    def take(self, count: int, size: int) -> None:
        """Report pictures of as many of the first `count` envs as there is time for, taking them in turn.

        Pictures that are rendered come in the report of a later call.
        """
        pictures = self._collect()
        started = time.monotonic()
        self._credit = min(self._credit + (started - self._credited_at) * _SHARE, _MOST_SAVED_SECONDS)
        self._credited_at = started
        to_render = []
        for env in [(self._next_env + turn) % count for turn in range(count)]:
            if time.monotonic() - started >= self._credit:
                break
            if reason := self._why_no_picture(env):
                pictures.append({"env": env, "time": started, "reason": reason})
            elif self._image:
                pictures.append({"env": env, "time": started, **self._observed(self._image, env, size)})
                self._next_env = env + 1
            else:
                to_render.append(env)
        if to_render and not self._copy and started >= self._next_copy_at:
            pictures += self._start_copy(to_render, size)
        self._report({"op": "pictures", "pictures": pictures})
        self._credit -= time.monotonic() - started

    def _why_no_picture(self, env: int) -> str | None:
        if not self._batch.was_reset(env):
            return "it waits for a reset"
        if self._image:
            return None
        if not isinstance(self._batch, EnvBatch):
            return f"{_NO_IMAGE}, and a native batch is not rendered. Open it without `native`"
        if self._batch.render_mode != "rgb_array":
            return (
                f"{_NO_IMAGE}, and its render_mode is not 'rgb_array'. Serve it with --render-mode "
                "rgb_array, or connect with render_mode='rgb_array'"
            )
        return None if MAY_FORK else f"{_NO_IMAGE}, and only a worker on Linux can render a copy of an env"

    def _observed(self, leaf: ImageLeaf, env: int, size: int) -> Picture:
        try:
            image = shrink(leaf.pixels(self._batch.last_observation(env)), size, leaf.white)
        except Exception as error:  # An observation can be any object of the env's.
            return {"reason": f"its observation could not be read: {printable(error, 200)}"}
        return {"shape": image.shape, "data": image.tobytes()}

    def _start_copy(self, envs: list[int], size: int) -> list[Picture]:
        """Begin to render, or return the reasons why not. The first copy does not wait for idle time."""
        assert isinstance(self._batch, EnvBatch)
        self._next_copy_at = started = time.monotonic()
        try:
            self._copy = RenderCopy(self._batch, envs, size, idle=self._has_rendered)
        except OSError as error:
            reason = f"its process could not be copied for `render`: {printable(error, 200)}"
            return [{"env": env, "time": started, "reason": reason} for env in envs]
        self._credit -= (time.monotonic() - started) * (_FORK_WEIGHT - 1)
        return []

    def _collect(self) -> list[Picture]:
        if not self._copy or (pictures := self._copy.pictures()) is None:
            return []
        copy, self._copy = self._copy, None
        self._next_env = pictures[-1]["env"] + 1
        if self._has_rendered:
            self._next_copy_at += copy.cpu_seconds / _COPY_SHARE
        elif copy.used_pygame:
            with contextlib.suppress(ImportError):
                importlib.import_module("pygame")  # Or each copy would spend most of its time on this.
        self._has_rendered = True
        return pictures
