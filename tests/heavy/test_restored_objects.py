"""A restored env has the objects that it had: in its module, in its metadata, and behind weak references."""

import dataclasses
import email.policy
import gc
import weakref

import numpy as np
import pytest

import zmqvec
from tests.support.habits.toy import Toy, go


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


BAG, COUNTER, WORLD = Thing(items=[]), Thing(count=0), Thing(rng=np.random.default_rng(0))
SHELF = [Thing(items=[])]
WALL, EMPTY, TRAIL = Thing(names=["wall"]), object(), []
GRID, DATA = np.zeros((3, 3)), np.random.default_rng(0).random((500, 500))


class Capitals(Toy):
    def value(self):
        BAG.items.append(self.action)
        SHELF[0].items.append(self.action)
        COUNTER.count += 1
        return len(BAG.items) + len(SHELF[0].items) + COUNTER.count + WORLD.rng.random()


class Sentinels(Toy):
    def value(self):
        TRAIL.extend(sentinels := [WALL, EMPTY, dataclasses.MISSING, email.policy.SMTP])
        return sum(map(TRAIL.count, sentinels))


class LateView(Toy):
    def begin(self):
        self.row = GRID[1]

    def value(self):
        if self.t == 5:
            GRID[1, 0] += 1
        return self.row[0]


class Curriculum(Toy):
    def __init__(self):
        self.metadata = {"levels": [0]}

    def value(self):
        self.metadata["levels"][0] += self.t > 1
        return self.metadata["levels"][0]


class Weak(Toy):
    def begin(self):
        gc.disable()
        self.things = [Thing() for _ in range(9)]
        self.alive = weakref.WeakSet(self.things)
        self.marks = weakref.WeakKeyDictionary(dict.fromkeys(self.things))

    def value(self):
        self.things.pop()
        return len(self.alive) + len(self.marks)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("make", [Capitals, Sentinels, LateView, Curriculum, Weak])
def test_a_restored_env_goes_on_as_if_nothing_had_happened(make, steps):
    with zmqvec.make_vec(make, 2, processes=1) as envs, zmqvec.make_vec(make, 2, processes=1) as other:
        for each in (envs, other):
            each.reset(seed=0)
            go(each, steps)
        snapshot, expected = envs.snapshot(), go(other, 9)
        for _ in range(2):  # At once, and after more steps.
            envs.restore(snapshot)
            assert go(envs, 9) == expected
    with zmqvec.make_vec(make, 2, processes=2) as envs:
        envs.restore(snapshot)
        assert go(envs, 9) == expected


class Window(Toy):
    def begin(self):
        self.row = DATA[1]


def test_a_view_does_not_bring_a_modules_whole_array_into_the_snapshot(tmp_path):
    with zmqvec.make_vec(Window, 2, processes=1) as envs:
        envs.reset(seed=0)
        envs.snapshot().save(tmp_path / "saved")
        envs.restore(zmqvec.Snapshot.load(tmp_path / "saved"))
        assert np.array_equal(envs.get_attr("row"), [DATA[1]] * 2)
    assert (tmp_path / "saved").stat().st_size < DATA.nbytes / 10
