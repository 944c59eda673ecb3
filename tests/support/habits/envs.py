"""`HABITS` has the factories of envs that can share a process, and `DOUBTFUL` those of envs that cannot."""

import argparse
import collections
import ctypes
import dataclasses
import decimal
import enum
import functools
import heapq
import importlib
import io
import itertools
import logging
import os
import random
import statistics
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import gauss
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.support.habits import config, rooms  # noqa: F401  `rooms` must be loaded already.
from tests.support.habits.config import TALLY
from tests.support.habits.toy import Toy

HABITS, DOUBTFUL = {}, {}


def habit(factory):
    HABITS[factory.__name__] = factory
    return factory


def doubtful(cause):
    return lambda factory: DOUBTFUL.setdefault(factory.__name__, (factory, cause))[0]


# Generators.


@habit
class DrawsFromGlobals(Toy):
    def value(self):
        return np.random.randn() + random.random() + gauss(0, 1)


@habit
class SeedsGlobalsWhenBuilt(Toy):
    def __init__(self):
        np.random.seed(5)
        self.drawn = np.random.rand(3).sum()

    def value(self):
        return self.drawn + np.random.rand(700)[-1]


@habit
class DrawsThroughAModuleThatItHolds(Toy):
    def __init__(self):
        self.xp = np

    def value(self):
        return self.xp.random.rand()


@habit
class DrawsThroughALibrary(Toy):
    def value(self):
        return statistics.NormalDist().samples(1)[0]


@habit
class DrawsAfterAnImport(Toy):
    def value(self):
        if self.t < 2:
            return 0
        from tests.support.habits.draws import draw

        return draw()


GENERATOR, OLD_STYLE, PYTHONS = np.random.default_rng(1), np.random.RandomState(2), random.Random(3)
LONG_SEED = np.random.default_rng(0x3034C61A9AE04FF8CB62AB8EC2C4B501)


@habit
class DrawsFromModuleGenerators(Toy):
    def value(self):
        return GENERATOR.random() + OLD_STYLE.randn() + PYTHONS.random() + LONG_SEED.random()


@habit
class SamplesItsClassesSpace(Toy):
    noise = spaces.Discrete(1000)

    def begin(self):
        self.noise.seed(int(self.np_random.integers(1000)))

    def value(self):
        return self.noise.sample()


# Classes.


@habit
class CountsOnItsClass(Toy):
    total = 0

    def value(self):
        type(self).total += self.action + 1
        return self.total


@habit
class AddsAClassVariableLate(Toy):
    def value(self):
        if self.t == 3 and self.action == 1:
            AddsAClassVariableLate.late = getattr(self, "late", 0) + 1
        return getattr(self, "late", -1)


@habit
class AppendsToAClassList(Toy):
    history: ClassVar = []

    def value(self):
        self.history.append(self.action)
        return sum(self.history)


class Singleton(type):
    instances: ClassVar = {}

    def __call__(cls):
        if cls not in cls.instances:
            cls.instances[cls] = super().__call__()
        return cls.instances[cls]


class Score(metaclass=Singleton):
    points = 0


@habit
class UsesASingleton(Toy):
    def value(self):
        Score().points += self.action
        return Score().points


class Unit:
    ids = itertools.count()

    def __init__(self):
        self.id = next(self.ids)


@habit
class NumbersItsUnits(Toy):
    def value(self):
        return Unit().id


@habit
class WritesInheritedMetadata(Toy):
    def value(self):
        self.metadata["steps"] = self.metadata.get("steps", 0) + self.action
        return self.metadata["steps"]


@habit
class SetsItsSpacesOnItsClass(Toy):
    observation_space = action_space = None

    def __init__(self):
        type(self).observation_space, type(self).action_space = Toy.observation_space, Toy.action_space


@habit
def class_in_the_factory():
    steps = []

    class Local(Toy):
        total = 0

        def value(self):
            steps.append(self.action)
            Local.total += 1
            return sum(steps) + Local.total

    return Local()


@habit
def class_by_its_name():
    return getattr(importlib.import_module(f"{__package__}.named"), "named".title())()


@habit
def class_by_a_spec():
    return gym.make(gym.envs.registration.EnvSpec("Named-v0", f"{__package__}.named:Named")).unwrapped


# Modules.

LEVEL = FLAG = 0
SET_LATER = None
WEIGHTS = np.zeros((2, 3))
ROW = WEIGHTS[1]
NESTED = {"agents": [{"gold": 0}, (collections.Counter(), set())]}
RECENT, ORDER = collections.deque(maxlen=3), collections.OrderedDict(a=1, b=2, c=3)
GROUPS, RENAMED = collections.defaultdict(list), {"a": 0}
FIRST, SECOND, HEAP = [1, 2], [], []
ARGS, TEXT, BYTES = argparse.Namespace(steps=0), io.StringIO(), bytearray(2)


@habit
class CountsInAGlobal(Toy):
    def value(self):
        global LEVEL
        LEVEL += self.action
        return LEVEL


@habit
class SetsAnEqualValue(Toy):
    def value(self):
        global FLAG
        before, FLAG = type(FLAG) is int, (0.0 if self.action == 1 else FLAG)
        return before


@habit
class MakesAndDeletesAGlobal(Toy):
    def value(self):
        global MADE
        try:
            found = MADE
            del MADE
        except NameError:
            found, MADE = -1, self.action  # noqa: F841
        return found


@habit
class MakesAGlobalOnFirstUse(Toy):
    def value(self):
        global SET_LATER
        if SET_LATER is None:
            SET_LATER = []
        SET_LATER.append(self.action)
        return sum(SET_LATER)


@habit
class WritesAnArrayThroughAView(Toy):
    def value(self):
        ROW[self.action] += 1
        return WEIGHTS[1] @ [1, 10, 100]


@habit
class WritesDeepInside(Toy):
    def value(self):
        first, (counter, seen) = NESTED["agents"]
        first["gold"] += self.action
        counter[self.action] += 1
        seen.add(self.action * self.t)
        return first["gold"] + counter[1] + len(seen)


@habit
class UsesCollections(Toy):
    def value(self):
        RECENT.append(self.action)
        ORDER.move_to_end("abc"[self.action])
        GROUPS[self.action].append(0)
        heapq.heappush(HEAP, -self.action)
        return sum(RECENT) + next(iter(ORDER.values())) + len(GROUPS[0]) + HEAP[0]


@habit
class RenamesAKey(Toy):
    def value(self):
        key, value = RENAMED.popitem()
        RENAMED[key + "x" * self.action] = value
        return len(key)


@habit
class MovesAnItem(Toy):
    def value(self):
        if self.action == 1 and FIRST:
            SECOND.insert(0, FIRST.pop())
        return len(FIRST)


@habit
class UsesBuffersAndNamespaces(Toy):
    def value(self):
        ARGS.steps += self.action
        BYTES[0] += self.action
        return ARGS.steps + TEXT.write("x" * self.action) + TEXT.tell() + BYTES[0]


@dataclasses.dataclass(slots=True)
class Slotted:
    gold: int = 0


@dataclasses.dataclass
class World:
    bank: Slotted
    day: int = 0


WORLD = World(Slotted())


@habit
class HoldsAGlobalObject(Toy):
    def __init__(self):
        self.bank = WORLD.bank

    def value(self):
        self.bank.gold += self.action
        WORLD.day += 1
        return WORLD.bank.gold * 100 + WORLD.day


LOG = []
note = LOG.append


@habit
class LogsThroughABoundMethod(Toy):
    def value(self):
        note(self.action)
        return sum(LOG)


class Tile:
    pass


WALL, FLOOR = Tile(), Tile()
tiles = (WALL, FLOOR, object())


@habit
class ComparesByIdentity(Toy):
    def begin(self):
        self.under = tiles[self.np_random.integers(3)]

    def value(self):
        return [each is self.under for each in (WALL, FLOOR, tiles[2])].index(True)


@habit
class ChangesAnotherModule(Toy):
    def value(self):
        config.SPEED += self.action
        TALLY["steps"] += 1
        return config.SPEED + config.TALLY["steps"]


@habit
class ChangesAModuleByName(Toy):
    def value(self):
        setattr(config, f"key{self.action}", getattr(config, f"key{self.action}", 0) + 1)
        return getattr(config, "key1", 0)


OWN = []


@habit
class LooksUpItsOwnModule(Toy):
    def value(self):
        sys.modules[config.__name__].TALLY["looked"] = config.TALLY.get("looked", 0) + self.action
        return config.TALLY["looked"]


@habit
class ImportsInMidRun(Toy):
    def value(self):
        if self.t < 3 or self.action == 0:
            return len(config.REGISTRY.keys() - {"late"})
        from tests.support.habits import late

        return late.count() + config.REGISTRY["late"]


@habit
class ImportsByAComputedName(Toy):
    name = "rooms"

    def value(self):
        visits = importlib.import_module(f".{self.name}", __package__).VISITS
        visits.append(self.action)
        return sum(visits)


# Functions.


def remember(value, seen=[]):  # noqa: B006
    seen.append(value)
    return sum(seen)


def counter():
    count = 0

    def add(value):
        nonlocal count
        count += value
        return count

    return add


add = counter()


def with_attribute(value):
    with_attribute.total = getattr(with_attribute, "total", 0) + value
    return with_attribute.total


@habit
class KeepsStateInFunctions(Toy):
    def value(self):
        return remember(self.action) + 100 * add(self.action) + 10_000 * with_attribute(self.action)


def counted(function):
    def call(self):
        function.total = getattr(function, "total", 0) + self.action
        return function(self) + function.total

    return call


@habit
class GivesAFunctionItsFirstAttribute(Toy):
    @counted
    def value(self):
        return self.t


@functools.cache
def board(size):
    return [0] * size


@habit
class WritesWhatACacheGave(Toy):
    @staticmethod
    @functools.lru_cache(2)
    def goal(kind):
        return random.random() + kind

    def value(self):
        board(3)[self.action] += 1
        return board(3)[1] + self.goal(self.action)


# Large values.

BIG_ARRAY, BIG_LIST = np.zeros(300_000), list(range(10_000))
BIG_ROW = BIG_ARRAY[10:20]
BIG_RECORDS = [{"visits": 0, "tags": []} for _ in range(600)]
SMALL_ARRAYS = {number: np.zeros(1000) for number in range(100)}


@habit
class WritesLargeValues(Toy):
    def begin(self):
        self.record = BIG_RECORDS[7]

    def value(self):
        BIG_ROW[5] += self.action
        BIG_LIST[5000] += self.action
        self.record["visits"] += self.action
        SMALL_ARRAYS[50][0] += self.action
        return BIG_ARRAY[15] + BIG_LIST[5000] + BIG_RECORDS[7]["visits"] + SMALL_ARRAYS[50][0]


TABLE, WORDS = np.arange(2_000_000), {f"word {number}": number for number in range(5000)}


@habit
class ReadsLargeTables(Toy):
    tasks: ClassVar = [{"id": number} for number in range(1500)]

    def begin(self):
        self.task = self.tasks[self.np_random.integers(1500)]

    def value(self):
        return (
            TABLE[self.t]
            + WORDS[f"word {self.action}"]
            + self.task["id"]
            + (self.task is self.tasks[self.task["id"]])
        )


# The process.


@habit
class WritesTheEnvironment(Toy):
    def value(self):
        os.environ["HABIT"] = os.environ.get("HABIT", "") + "x" * self.action
        return len(os.getenv("HABIT"))


@habit
class ChangesSettings(Toy):
    def value(self):
        found = (os.getcwd() == "/") + decimal.getcontext().prec + (np.geterr()["over"] == "raise")
        os.chdir("/" if self.action else "/usr")
        decimal.getcontext().prec = 10 + self.action
        np.seterr(over="raise" if self.action == 2 else "ignore")
        return found if self.t else 0


class Colour(enum.Flag):
    RED, BLUE = 1, 2


logger, LOCK = logging.getLogger(__name__), threading.Lock()


@habit
class UsesWhatStaysShared(Toy):
    def value(self):
        with LOCK:
            logger.debug("at %s", time.time())
        return (Colour.RED | Colour(self.action)).value


class Side(enum.Enum):
    LEFT = 1

    def __init__(self, _):
        self.score = 0


@habit
class CountsOnAnEnumsMember(Toy):
    def value(self):
        Side.LEFT.score += self.action
        return Side.LEFT.score


LOADERS = {"board": functools.cache(lambda size: [0] * size)}


@habit
class WritesWhatACacheInADictGave(Toy):
    def value(self):
        LOADERS["board"](3)[0] += self.action
        return LOADERS["board"](3)[0] + LOADERS["board"].cache_info().currsize


class Monster:
    pass


class Orc(Monster):
    made = 0

    def __init__(self):
        Orc.made += 1
        self.number = Orc.made


@habit
class FindsSubclasses(Toy):
    def value(self):
        return Monster.__subclasses__()[0]().number


LARGE = dict.fromkeys(range(3000), 0)
READ_ONLY = types.MappingProxyType(LARGE)


@habit
class ReadsThroughAProxy(Toy):
    def value(self):
        LARGE[1] += self.action
        return np.append(READ_ONLY[1], 0).sum()


STOCK, LARGE_STOCK = {"gold": 0}, collections.OrderedDict.fromkeys(range(3000), 0)
AMOUNTS, LARGE_AMOUNTS = STOCK.values(), LARGE_STOCK.items()


@habit
class ReadsThroughAView(Toy):
    def value(self):
        STOCK["gold"] += self.action
        LARGE_STOCK[0] += self.action
        return sum(AMOUNTS) + 100 * next(iter(LARGE_AMOUNTS))[1]


class Soldier:
    alive: ClassVar = weakref.WeakSet()


@habit
class CountsItsLivingUnits(Toy):
    def begin(self):
        self.units = []

    def value(self):
        self.units += [Soldier() for _ in range(self.action)]
        Soldier.alive.update(self.units)
        return len(Soldier.alive)


# Factories.


class Deck(Toy):
    def __init__(self, cards):
        self.cards = cards

    def value(self):
        self.cards[0] += self.action
        return self.cards[0]


class Level(Toy):
    def value(self):
        return LEVEL


def at_level(level):
    global LEVEL
    LEVEL = level
    return Level()


def sets_a_level(level):
    def make():
        config.TALLY["level"] = level
        global LEVEL
        LEVEL = level
        return Level()

    return make


def with_closure(cards):
    return lambda: Deck(cards)


def the_same(env):
    return lambda: env


THE_ENV = Deck([0])


@habit
def returns_a_global_env():
    return THE_ENV


# For each name, the factories of three neighbours.
NEIGHBOURS = {name: [factory] * 3 for name, factory in HABITS.items()} | {
    "a factory sets a global": [partial(at_level, level) for level in range(3)],
    "a local factory sets a global": [sets_a_level(level) for level in range(3)],
    "a small argument": [partial(Deck, [0])] * 3,
    "a large list": [partial(Deck, cards=list(range(300_000)))] * 3,
    "a large array": [partial(Deck, np.zeros(300_000))] * 3,
    "one list in several closures": [*map(with_closure, [[0]] * 3)],
    "one env in a closure": [the_same(Deck([0]))] * 3,
}


# Those that need a process each.


@doubtful("ctypes")
class UsesTheCLibrary(Toy):
    def begin(self):
        ctypes.CDLL(None).srand(int(self.np_random.integers(1000)))

    def value(self):
        return ctypes.CDLL(None).rand()


@doubtful("habits.maze, which uses a global generator as it loads")
class SeedsAndThenImportsWhatDraws(Toy):
    def __init__(self):
        np.random.seed(1)
        self.drawn = importlib.import_module(f"{__package__}.maze").WALLS + np.random.rand()

    def value(self):
        return self.drawn


SCENES = (number for number in range(1000))


@doubtful("generator in `tests.support.habits.envs:SCENES`")
class AdvancesAGlobalGenerator(Toy):
    def value(self):
        return next(SCENES)


@doubtful("globals()")
class UsesGlobalsByName(Toy):
    def value(self):
        globals()["OWN"].append(self.action)
        return sum(globals()["OWN"])


PER_THREAD = threading.local()


@doubtful("PER_THREAD")
class KeepsStateForItsThread(Toy):
    def value(self):
        PER_THREAD.total = getattr(PER_THREAD, "total", 0) + self.action
        return PER_THREAD.total


@doubtful("starts the thread")
class SharesAGlobalWithItsThread(Toy):
    def __init__(self):
        global SET_LATER
        SET_LATER = [1]
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        time.sleep(600)

    def value(self):
        return SET_LATER[0]


@doubtful("ThreadPoolExecutor")
class DrawsAheadInAPool(Toy):
    def begin(self):
        self.pool = ThreadPoolExecutor(1)
        self.next = self.pool.submit(np.random.rand)

    def value(self):
        value = self.next.result()
        if self.t < 5:
            self.next = self.pool.submit(np.random.rand)
        return value
