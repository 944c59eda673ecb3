"""Ways for a process to be killed at a chosen point of its writing, and an env that sets them off."""

import itertools
import os
import signal
import sys

import gymnasium as gym
import numpy as np

from zmqvec.shm.group import RunnerGroup
from zmqvec.shm.mailboxes import OUTBOX_BYTES, Mailbox
from zmqvec.transport.unix_connection import UnixConnection

_ANSWERING = {each.__code__ for each in (Mailbox.answer, Mailbox.defer, Mailbox.send, Mailbox._publish)}
POSTING = {each.__code__ for each in (RunnerGroup.send, RunnerGroup._post)}
_WRITING = {each.__code__ for each in (UnixConnection._write, UnixConnection._queue)}
ANSWER_LINES, POST_LINES = 20, 40  # Somewhat more than one answer, and one post, take.


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_line(codes, survived):
    """Have this process killed once it has run that many lines of these functions."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) >= survived:
            _die()
        return trace if frame.f_code in codes else None

    sys.settrace(trace)


def die_in_message(fraction):
    """Have this process killed once it has written that much of its next part to its socket."""

    def trace(frame, *_):
        if frame.f_code in _WRITING and frame.f_back.f_back.f_code is Mailbox.send.__code__:
            own = frame.f_locals
            data = own["data"] if "parts" not in own else b"".join(own["parts"])
            own["self"].socket.setblocking(True)
            own["self"].socket.sendall(data[: int(len(data) * fraction)])
            _die()

    sys.settrace(trace)


def die_after(seconds):
    """SIGALRM ends a process as SIGKILL does, wherever it is: also in the middle of a copy."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)


DEATHS = {
    "outbox": lambda when: die_at_line(_ANSWERING, int(when * ANSWER_LINES)),
    "deferral": lambda when: die_at_line(_ANSWERING, int(when * ANSWER_LINES)),
    "socket": die_in_message,
    "rows": lambda _: _die(),  # The envs before this one have written theirs.
    "timer": lambda when: die_after(1e-6 + when * 3e-4),
}
BY_SOCKET = ("deferral", "socket")


class Fused(gym.Env):
    """Every byte of its results depends on all its steps so far, so whatever is torn or stale shows.

    An action is one number many times over. With 2, the info is too large for an outbox.

    Args:
        fuse: A path. A step that finds a link there removes it, and has its process killed as the link says.
    """

    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (1 << 17,), np.uint8), mark=gym.spaces.Box(0, 1, (3,), np.float64)
    )
    action_space = gym.spaces.Box(0, 2, (64,), np.int64)

    def __init__(self, fuse=None):
        self._fuse = fuse

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        if action.min() != action.max():
            raise ValueError("a torn action")
        obs, draw = self._observe(), self.np_random.random()
        info = {"draw": draw, **({"text": f"{draw:.6f}" * (OUTBOX_BYTES // 8)} if action[0] == 2 else {})}
        if self._fuse and os.path.islink(self._fuse):
            kind, when = os.readlink(self._fuse).split()
            os.unlink(self._fuse)
            DEATHS[kind](float(when))
        return obs, draw + action[0], draw < 0.2, False, info

    def _observe(self):
        shade = self.np_random.integers(1, 256)
        return {"image": np.full(1 << 17, shade, np.uint8), "mark": self.np_random.random(3)}
