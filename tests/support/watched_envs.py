"""Envs whose `render` misbehaves, and a watcher of their pictures."""

import contextlib
import os
import random
import socket
import threading
import time

import numpy as np

from tests.support.envs import Counter
from tests.support.operating import Raw, report
from tests.support.workers import wait_until
from zmqvec.transport import unix_connection

PAINTER = "tests.support.watched_envs:Painter"


class Painter(Counter):
    """Its `render` changes all that its steps use, and then does as `vice` says."""

    metadata = {"render_modes": ["rgb_array", "rgb_array_list"], "render_fps": 10}  # noqa: RUF012
    all_renders = 0

    def __init__(self, vice=None, **kwargs):
        super().__init__(**kwargs)
        self.vice, self.renders = vice, 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.action_space.seed(seed)
            self.old_style, self.plain = np.random.RandomState(seed), random.Random(seed)
        return super().reset(seed=seed, options=options)

    def _draws(self):
        own = self.np_random.random() + self.old_style.normal() + self.plain.random()
        own += self.renders + Painter.all_renders
        return own + self.action_space.sample() + (sum(self.global_draws()) if self.vice == "globals" else 0)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.vice == "tell":
            raise ValueError("the password is swordfish")
        return obs, reward + self._draws(), *rest

    def render(self):
        self.renders += 1
        Painter.all_renders += 1
        self._draws()
        if self.vice == "raise":
            raise RuntimeError("no display\x1b[2J")
        if self.vice == "crash":
            os.abort()
        if self.vice == "hang":
            time.sleep(60)
        return "a frame" if self.vice == "text" else super().render()


class Muralist(Counter):
    """Its picture is more than a socket holds."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        for link in unix_connection._links:  # As on a system with the usual `net.core.wmem_max`.
            if not link.closed:
                link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 212992)

    def render(self):
        return np.full((1000, 1000, 3), 7, np.uint8)


def own_name(worker, keys=None):
    """Return the name of the client that opened a batch last."""
    return min(report(worker, keys)["batches"], key=lambda batch: batch["age_seconds"])["client"]


def pictures_once(worker, condition, **fields):
    """Ask for the latest client's pictures until there are some and all meet a condition, and return them."""
    client = own_name(worker)

    def ready():
        pictures = raw.ask("pictures", client=client, **fields)["pictures"]
        return all(map(condition, pictures)) and pictures

    with Raw(worker) as raw:
        return wait_until(ready, "the pictures", 60)


def has_image(picture):
    return "image" in picture


def has_reason(words):
    return lambda picture: words in picture.get("reason", "")


@contextlib.contextmanager
def watching(worker):
    """Ask for the latest client's pictures all the time. Yields the set of different images so far."""
    client, seen, stop = own_name(worker), set(), threading.Event()

    def watch():
        with Raw(worker) as raw:
            while not stop.wait(0.02):
                pictures = raw.ask("pictures", client=client)["pictures"]
                seen.update(each["image"].tobytes() for each in pictures if "image" in each)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


class SlowPainter(Painter):
    def step(self, action):
        time.sleep(0.05)
        return super().step(action)
