"""An env that ends its own process at the points that a script names."""

import os
import signal
from pathlib import Path

import gymnasium as gym

from tests.support.faulty_envs import Walk


class Script:
    """A file with the faults that are to come, in their order. Give the envs `script=script.path`.

    A fault is a point at which the runner dies, or with " hangs" after it, hangs:

        build, reset     in an env's constructor, or its `reset`
        step, stepped    before or after an env's step
        replay           in a step of an earlier turn, which is being played again
        set, call        in setting `gain`, or in `push`
        snapshot, load   while an env's state is taken, or put back
    """

    def __init__(self, path):
        self.path = str(path)
        self._file, self._marks = Path(path), Path(f"{path}.fired")

    def write(self, faults, turn, start):
        """The first of `faults` is due once `start` have fired."""
        (draft := Path(f"{self.path}.draft")).write_text("\n".join([str(turn), str(start), *faults]))
        draft.replace(self._file)

    def fired(self):
        # An env that read back a file of its own would have no snapshots, so the count is a size.
        return self._marks.stat().st_size if self._marks.exists() else 0

    def reach(self, point, turn=None):
        now, start, *faults = self._file.read_text().split("\n")
        if turn is not None and turn < int(now):
            point = "replay"
        for fault in faults[self.fired() - int(start) :][:1]:
            if fault in (point, f"{point} hangs"):
                with self._marks.open("a") as marks:
                    marks.write(".")
                os.kill(os.getpid(), signal.SIGKILL if fault == point else signal.SIGSTOP)


class ScriptedWalk(Walk):
    """Its action is a Walk's plus 3 times the caller's turn, by which it knows a replayed step."""

    def __init__(self, script, **kwargs):
        self._script = None
        super().__init__(**kwargs)
        self.action_space = gym.spaces.Discrete(3 * 10**6)
        self._script, self._part = Script(script), _Part(script)
        self._script.reach("build")

    @property
    def gain(self):
        return self._gain

    @gain.setter
    def gain(self, gain):
        self._gain = gain
        if self._script:
            self._script.reach("set")

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed, options=options)
        self._script.reach("reset")
        return result

    def step(self, action):
        turn, move = divmod(int(action), 3)
        self._script.reach("step", turn)
        result = super().step(move)
        self._script.reach("stepped", turn)
        return result

    def push(self, distance):
        super().push(distance)
        self._script.reach("call")


class _Part:
    def __init__(self, script):
        self._script = Script(script)

    def __snapshot__(self):
        self._script.reach("snapshot")

    def __restore__(self, state):
        self._script.reach("load")
