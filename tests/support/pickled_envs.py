"""Envs whose state needs more than a walk of attributes: pickling methods, hashes, spaces and pixels."""

import copyreg
import ctypes
import io
import itertools
import os
import random
import uuid
import zoneinfo
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np

from tests.support.captured_envs import Plain


class Iterators(Plain):
    def start(self):
        self.items = self.np_random.random(50).tolist()
        self.ids, self.turns = itertools.count(self.np_random.integers(9).item()), itertools.cycle([1, 2, 3])
        self.pairs = enumerate(zip(reversed(self.items), map(abs, self.items), strict=False))
        self.chained = itertools.islice(itertools.chain([1], itertools.repeat(2)), 99)
        self.keys, self.rows = iter(dict.fromkeys(range(50))), iter(np.arange(50))

    def advance(self, action):
        self.items[self.steps] += action
        index, (last, first) = next(self.pairs)
        return (
            sum(map(next, (self.ids, self.turns, self.chained, self.keys, self.rows))) + index + last + first
        )


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", 0)


class Dice(random.Random):
    rolls = 0


class Pair(ctypes.Structure):
    _fields_ = (("left", ctypes.c_int), ("right", ctypes.c_double))


class Hidden(Plain):
    def start(self):
        self.tagged = Tagged(4)
        self.tagged[:], self.tagged.tag = 0, self.np_random.random()
        self.half = np.asarray(self.tagged)[2:]
        self.masked = np.ma.masked_greater(self.np_random.random(6), 0.5)
        self.records = np.rec.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")])
        self.mixed = np.array([(1, [2])], dtype=[("a", "i4"), ("b", "O")])
        self.memory = bytearray(8)
        self.window = np.frombuffer(self.memory, np.uint8)
        self.dice, self.pair, self.text = Dice(self.np_random.random()), Pair(1, 2), io.StringIO()
        self.others = [uuid.UUID(int=5), zoneinfo.ZoneInfo, KeyError("a"), np.add.reduce, str.upper]

    def advance(self, action):
        self.tagged += action
        self.masked[action] = np.ma.masked if self.steps % 2 else 1
        self.records.b += action
        self.mixed["b"][0].append(action)
        self.memory[0] += action
        self.dice.rolls += 1
        self.pair.left += action
        self.text.write("a" * action)
        return (
            self.half.sum() + self.tagged.tag + self.masked.filled(0).sum() + self.records.b[0]
            + len(self.mixed["b"][0]) + self.window[0] + self.dice.random() + self.dice.rolls
            + self.pair.left + self.text.tell() + self.others[0].int + self.others[3]([1, 2])
        )  # fmt: skip


class Fact:
    """Works out its hash when it is first asked."""

    cached = None

    def __init__(self, text, place=0):
        self.text, self.place = text, place

    def __eq__(self, other):
        return (self.text, self.place) == (other.text, other.place)

    def __hash__(self):
        if self.cached is None:
            self.cached = hash(self.text + "!")
        return self.cached


class EagerFact(Fact):
    def __init__(self, text, place=0):
        self.text, self.place, self.cached = text, place, hash((place, text))

    def __hash__(self):
        return self.cached


class OddFact(EagerFact):
    def __init__(self, text, place=0):
        self.text, self.place, self.cached = text, place, hash(text + "?")


class RebuiltFact(OddFact):
    def __reduce__(self):
        return RebuiltFact, (self.text, self.place)


class Facts(Plain):
    def start(self):
        self.known = {kind: {kind("open"): 1} for kind in (Fact, EagerFact, RebuiltFact)}
        self.frozen = frozenset({(EagerFact("shut"), 1)})

    def advance(self, action):
        found = [known.get(kind("open"), 0) for kind, known in self.known.items()]
        return found[0] + 2 * found[1] + 4 * found[2] + 8 * ((EagerFact("shut"), 1) in self.frozen)


def _count(start):
    yield from itertools.count(start)


class Forgetful:
    """Its pickle loses its generator and its count, and a pool that holds nothing."""

    def __init__(self, seed, pool):
        self.rng, self.count, self.pool = (
            np.random.default_rng(seed),
            0,
            ThreadPoolExecutor(1) if pool else None,
        )

    def __getstate__(self):
        return {"pool": bool(self.pool)}

    def __setstate__(self, state):
        self.__init__(None, state["pool"])

    def draw(self):
        self.count += 1
        return self.count + (self.pool.submit(self.rng.random).result() if self.pool else self.rng.random())


class Reel:
    """Turns its generator into a number, and holds its holder."""

    def __init__(self, holder):
        self.holder, self.numbers = holder, _count(0)

    def __getstate__(self):
        self.numbers = _count(at := next(self.numbers))
        return {"holder": self.holder, "at": [at]}

    def __setstate__(self, state):
        self.holder, self.numbers = state["holder"], _count(state["at"][0])


class ById:
    def __init__(self, things):
        self.things, self.index = things, {id(thing): at for at, thing in enumerate(things)}


copyreg.pickle(ById, lambda value: (ById, (value.things,)))


class Only:
    def __reduce__(self):
        return "only"


only = Only()


class Picklers(Plain):
    def start(self):
        self.sources = [Forgetful(self.np_random.integers(99), pool) for pool in (False, True)]
        self.reels = []
        self.reels += [Reel(self.reels), Reel(self.reels)]
        self.things, self.mark = [[1], [2], [3]], only
        self.by_id = ById(self.things)

    def advance(self, action):
        aliases = (self.reels[1].holder is self.reels) + (self.mark is only)
        drawn = sum(each.draw() for each in self.sources) + next(self.reels[action % 2].numbers)
        return drawn + aliases + self.by_id.index[id(self.things[action])]


class PicklesItself(Plain):
    def start(self):
        self.numbers, self.lost = _count(0), self.np_random.random()

    def advance(self, action):
        return next(self.numbers) + self.lost

    def __getstate__(self):
        state = {name: item for name, item in vars(self).items() if name not in ("numbers", "lost")}
        return state | {"at": str(self.steps)}

    def __setstate__(self, state):
        self.numbers, self.lost = _count(int(state.pop("at"))), 0
        vars(self).update(state)


class Restarts:
    """Its pickle starts its generator again."""

    def __init__(self):
        self.name, self.numbers = "a", _count(0)

    def __getstate__(self):
        return {"name": self.name}

    def __setstate__(self, state):
        self.__init__()


class CannotLoad(Reel):
    def __setstate__(self, state):
        raise KeyError("version")


class GrowsItsSpaces(Plain):
    def start(self):
        self.goals = getattr(self, "goals", gym.spaces.Dict(at=gym.spaces.Discrete(2)))
        self.goals["at"].n += 1
        self.observation_space = gym.spaces.Box(-self.np_random.random(), np.inf, (), np.float64)
        self.area = gym.spaces.Box(0, 1, (2,))
        self.limit = self.area.high

    def advance(self, action):
        self.limit += action
        return self.goals["at"].n + self.observation_space.low + self.area.high[0]


class Paints(Plain):
    """Draws on surfaces bit by bit, and observes them."""

    def start(self):
        import pygame

        self.canvas, self.brush = pygame.Surface((200, 101)), pygame.Surface((5, 5), pygame.SRCALPHA)
        self.brush.fill((200, 100, 50, 90))
        self.stamp, self.corner = pygame.Surface((3, 3), depth=8), self.canvas.subsurface((1, 1, 20, 20))
        self.stamp.set_palette_at(0, (9, 99, 9))
        self.stamp.set_alpha(100)
        self.box, self.speed = pygame.Rect(0, 0, 4, 4), pygame.Vector2(self.np_random.random(), 0.1)
        self.sprite, self.mask = pygame.sprite.Sprite(), pygame.Mask((70, 3))
        self.group, self.clock = pygame.sprite.Group(self.sprite), pygame.time.Clock()
        self.event = pygame.event.Event(pygame.USEREVENT, count=0)

    def advance(self, action):
        import pygame

        self.box.move_ip(action, 1)
        self.speed.rotate_ip(action)
        self.corner.blit(self.brush, self.box)
        self.canvas.blit(self.stamp, (action, self.steps))
        self.mask.set_at((self.steps, action))
        self.event.count += action
        self.clock.tick()
        counts = self.mask.count() + self.event.count + (self.sprite.groups() == [self.group])
        return pygame.surfarray.array3d(self.canvas).sum() + self.speed.x + counts


class Logs(Plain):
    def start(self):
        self.close()
        self.log = open(os.devnull, "w")  # noqa: SIM115

    def advance(self, action):
        return self.log.write("step")

    def close(self):
        if hasattr(self, "log"):
            self.log.close()


class Learns(Plain):
    def start(self):
        import torch

        torch.manual_seed(self.np_random.integers(99))
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.rng = torch.Generator().manual_seed(int(self.np_random.integers(99)))
        self.board, self.array = torch.zeros(2, 4), np.zeros(4, np.float32)
        self.row, self.seen, self.wrapped = self.board[1], self.board.numpy()[0], torch.from_numpy(self.array)
        self.others = [
            torch.float16,
            torch.device("cpu"),
            torch.empty(0),
            torch.eye(2).to_sparse(),
            torch.tanh,
        ]
        self.half = torch.ones(2, dtype=torch.bfloat16)

    def advance(self, action):
        import torch

        self.board += torch.rand(2, 4, generator=self.rng)
        self.array += action
        (loss := self.net(self.row + self.wrapped).square().sum()).backward()
        if self.steps % 5 == 0:  # The gradients add up in between.
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.item() + self.seen.sum() + self.others[3].sum().item() + self.half.sum().item()


class Pile(Plain):
    """One space for all its episodes, with a joint, a handler, and balls that come and go."""

    def __init__(self):
        import pymunk

        super().__init__(space=pymunk.Space(), balls=[], hits=0)
        self.space.gravity = 0, -9
        self.space.add(floor := pymunk.Poly.create_box(self.space.static_body, (40, 1)))
        floor.friction, floor.filter, floor.worth = 1, pymunk.ShapeFilter(group=1), 3
        self.space.on_collision(begin=self.hit, separate=self.hit)

    def hit(self, arbiter, space, data):
        self.hits += sum(getattr(shape, "worth", 1) for shape in arbiter.shapes)

    def advance(self, action):
        import pymunk

        body = pymunk.Body(1, 1)
        body.position = self.np_random.random(2).tolist()
        self.space.add(body, shape := pymunk.Circle(body, np.float64(0.5)))
        self.balls.append(shape)
        if action == 2 and len(self.balls) > 5:
            self.space.add(pymunk.DampedSpring(body, self.balls[-2].body, (0, 0), (0, 0), 1, 1, 1))
        if len(self.balls) > 9:
            old = self.balls.pop(0)
            self.space.remove(
                *sorted(old.body.constraints & self.space.constraints, key=lambda each: each.b.position),
                old,
                old.body,
            )
        self.space.step(0.05)
        return sum(each.position.x + each.angle for each in self.space.bodies) + self.hits
