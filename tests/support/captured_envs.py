"""Envs that hold their state in the many ways that Python allows."""

import array
import collections
import dataclasses
import enum
import fractions
import functools
import importlib
import logging
import pathlib
import random
import sys
import threading
import types
import weakref

import gymnasium as gym
import numpy as np


class Plain(gym.Env):
    """Subclasses give `start` and `advance`, which returns a number that depends on their state."""

    def __init__(self, **arguments):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (), np.float64)
        self.action_space = gym.spaces.Discrete(3)
        vars(self).update(arguments)

    def start(self):
        pass

    def advance(self, action):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.start()
        return np.array(0.0), {}

    def step(self, action):
        self.steps += 1
        return np.array(float(self.advance(int(action)))), 0.0, self.steps == 35, False, {}


class Tile:
    def __init__(self, height):
        self.height = height


WALL, FLOOR = Tile(1), Tile(1)
TILES = [Tile(2), Tile(3)]
NOTHING = object()
ORIGIN = np.zeros(3)
Point = collections.namedtuple("Point", "x y")
Phase = enum.Enum("Phase", "EARLY LATE")
Keys = enum.Flag("Keys", "RED BLUE")


@dataclasses.dataclass(frozen=True, slots=True)
class Cell:
    row: int
    near: tuple = ()


class Bag(dict):
    def __init__(self, size):
        self.size = size


class Link:
    def __init__(self, before):
        self.before, self.value = before, 1


class Tangle(Plain):
    def start(self):
        draw = self.np_random.random
        self.board = self.np_random.random((4, 5))
        self.row, self.flipped, self.same = self.board[1], self.board.T[::-1], self.board
        hidden = np.arange(6.0)
        self.left, self.right = hidden[:4], hidden[2:]
        self.columns = np.asfortranarray(self.board)
        self.records = np.zeros(2, [("a", "i2"), ("b", "f8", (2,))])
        self.things = np.array([[1], "a", None], object)
        self.place = ORIGIN
        self.circle = [1]
        self.circle.append({"back": self.circle, "env": self})
        self.visits = collections.defaultdict(list, {Cell(0, (Cell(1),)): [draw()]})
        self.counts, self.recent = collections.Counter("aab"), collections.deque([1, 2], maxlen=3)
        self.ordered = collections.OrderedDict(a=1, b=2)
        self.seen, self.frozen = {Point(0, 1)}, frozenset({Cell(2)})
        self.bag, self.options = Bag(3), types.SimpleNamespace(gain=draw())
        self.phase, self.keys, self.kind = Phase.EARLY, Keys.RED | Keys.BLUE, Point
        self.tiles, self.held = [WALL, FLOOR, TILES[1]], NOTHING
        self.numbers = [2**70, -(2**70), 1j, np.float16(2), np.str_("é\ud800"), fractions.Fraction(1, 3)]
        self.small = [range(3), slice(1, None), bytearray(b"a"), array.array("i", [1]), pathlib.Path("a")]
        self.plan = iter([draw() for _ in range(40)])
        self.legacy = np.random.RandomState(self.np_random.integers(99))
        self.python = random.Random(draw())
        self.draw, self.bump = draw, functools.partial(self._bump, by=2)
        self.squash, self.root, self.module, self.dtype = np.tanh, np.sqrt, np, np.dtype("f4")
        self.note = self.recent.append
        self.lock, self.log, self.out = threading.Lock(), logging.getLogger("tangle"), sys.stdout
        self.goals = gym.spaces.Discrete(9, seed=int(self.np_random.integers(99)))
        self.action_space.seed(int(self.np_random.integers(99)))
        self.chain = functools.reduce(lambda link, _: Link(link), range(1500), None)
        self.weak, self.proxy = weakref.ref(self.chain), weakref.proxy(self.chain)
        total = draw()

        def add(amount):
            nonlocal total
            total += amount

        self.add, self.total = add, lambda: total
        self.rule = [lambda x: x + 1, lambda x: x - 1, lambda x, by=total: x * by][self.np_random.integers(3)]

    def _bump(self, by):
        self.chain.value += by

    def advance(self, action):
        with self.lock:
            self.board += action
        self.left += 1
        self.records["b"] += action
        self.things[0].append(action)
        self.place = self.place + 1
        self.circle[1]["back"][0] += self.circle[1]["env"].steps
        self.visits[Cell(action, (Cell(1),))].append(1.0)
        self.counts["abc"[action]] += 1
        self.ordered.move_to_end("ab"[action % 2])
        self.seen.add(Point(action, 1))
        self.bag[action] = self.bag.size
        self.phase = Phase.LATE if action else Phase.EARLY
        self.note(action), self.bump(), self.add(action), self.log.debug("step"), self.out.write("")
        return self.rule(
            self.row.sum() + self.flipped[0, 0] + self.same[0, 0] + self.right.sum() + self.columns.flags.fnc
            + self.records["b"].sum() + len(self.things[0]) + self.place[0] + self.circle[0]
            + sum(self.visits[Cell(0, (Cell(1),))]) + self.counts["a"] + sum(self.recent)
            + next(iter(self.ordered.values())) + len(self.seen) + (Cell(2) in self.frozen) + len(self.bag)
            + self.options.gain + self.phase.value + self.keys.value + self.kind(1, 2).y
            + (self.tiles == [WALL, FLOOR, TILES[1]]) + (self.held is NOTHING)
            + len(ascii(self.numbers + self.small)) + next(self.plan) + self.legacy.normal()
            + self.python.gauss(0, 1) + self.draw() + self.np_random.spawn(1)[0].random()
            + self.squash(self.root(self.module.ones((), self.dtype))) + self.goals.sample()
            + self.action_space.sample() + self.weak().value + self.proxy.value + self.total()
        )  # fmt: skip


class Tasks(Plain):
    """Switches between envs that it holds."""

    def __init__(self):
        super().__init__()
        self.current = None
        self.tasks = [gym.make("CartPole-v1", max_episode_steps=limit) for limit in (40, 50, 60)]

    def start(self):
        self.current = self.tasks[self.np_random.integers(3)]
        self.current.reset(seed=int(self.np_random.integers(99)))

    def advance(self, action):
        return self.current.step(self.steps % 2)[0].sum() + self.tasks.index(self.current)


def _count(start):
    while True:
        yield (start := start + 1)


class Stream:
    """Holds a generator, which only it can save."""

    def __init__(self, start):
        self.__restore__(start)

    def next(self):
        self.at = next(self.numbers)
        return self.at

    def __snapshot__(self):
        return self.at

    def __restore__(self, state):
        self.at, self.numbers = state, _count(state)


class WithStream(Plain):
    def start(self):
        self.stream = Stream(self.np_random.random())

    def advance(self, action):
        return self.stream.next()


class OwnHooks(Plain):
    def start(self):
        self.numbers = _count(0)

    def advance(self, action):
        return next(self.numbers) + self.np_random.random()

    def __snapshot__(self):
        return {"steps": self.steps}

    def __restore__(self, state):
        self.steps, self.numbers = state["steps"], _count(state["steps"])


class OldGym:
    observation_space, action_space = (
        gym.spaces.Box(-np.inf, np.inf, (1,), np.float64),
        gym.spaces.Discrete(2),
    )

    def seed(self, seed):
        self.np_random = np.random.RandomState(seed)

    def reset(self):
        self.place = self.np_random.normal(size=1)
        return self.place.copy()

    def step(self, action):
        self.place += action * self.np_random.normal()
        return self.place.copy(), 1.0, abs(self.place[0]) > 3, {}


class Randomised(gym.Wrapper):
    """Changes its MuJoCo model, holds views of it, and reads contacts before it steps."""

    def __init__(self, env):
        super().__init__(env)
        model, data = env.unwrapped.model, env.unwrapped.data
        self.speeds, self.masses, self.torso, self.opt = (
            data.qvel[1:],
            model.body_mass,
            data.body(1),
            model.opt,
        )

    def reset(self, **arguments):
        result = self.env.reset(**arguments)
        self.masses[1:] = self.np_random.uniform(1, 5, len(self.masses) - 1)
        self.opt.gravity[2], self.opt.timestep = (
            -self.np_random.uniform(8, 20),
            self.np_random.uniform(2e-3, 9e-3),
        )
        return result

    def step(self, action):
        import mujoco

        model, data, force = self.unwrapped.model, self.unwrapped.data, np.zeros(6)
        if data.ncon:
            mujoco.mj_contactForce(model, data, data.ncon - 1, force)
        before = data.contact.dist.sum() + data.ncon + self.torso.xpos[2] + force[0]
        obs, reward, *rest = self.env.step(action)
        return obs, reward + before + self.speeds.sum(), *rest


class Recompiled(Plain):
    """Compiles a MuJoCo model of another size for each episode, and has none before the first."""

    def __init__(self):
        super().__init__(engine=importlib.import_module("mujoco"))

    def start(self):
        mujoco = self.engine
        balls = range(self.np_random.integers(1, 9))
        bodies = "".join(f'<body pos="{x} 0 0.15"><freejoint/><geom size="0.1"/></body>' for x in balls)
        xml = f'<mujoco><worldbody><geom type="plane" size="9 9 1"/>{bodies}</worldbody></mujoco>'
        self.model = mujoco.MjModel.from_xml_string(xml)
        self.data, self.kind = mujoco.MjData(self.model), mujoco.mjtObj.mjOBJ_BODY

    def advance(self, action):
        self.data.qfrc_applied[0] = action
        self.engine.mj_step(self.model, self.data, 5)
        return self.data.qpos.sum() + int(self.kind)


class LifeLoss(gym.Wrapper):
    """Ends an episode when a life is lost, and resets the game only when it is over."""

    lives, over = 0, True

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        lost, self.lives, self.over = info["lives"] < self.lives, info["lives"], terminated or truncated
        return obs, reward, terminated or lost, truncated, info

    def reset(self, **arguments):
        obs, *_, info = self.env.reset(**arguments) if self.over else self.env.step(1)
        self.lives = info["lives"]
        return obs, info
