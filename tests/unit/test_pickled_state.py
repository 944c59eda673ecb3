"""State that needs more than a walk of attributes is exact, or is refused when it is taken."""

import functools
import itertools
import pickle
import random
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from tests.support import pickled_envs as envs
from tests.support.captured_envs import Plain, Tile
from tests.support.captures import ROOT, copy_into, differences_in_fresh_interpreter
from zmqvec.envs.snapshots.state import SnapshotError, capture, prepare, reseed
from zmqvec.isolation.objects import MISSING

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = [
    *([envs.Iterators] if sys.version_info < (3, 14) else []),
    *(
        envs.Hidden,
        envs.Facts,
        envs.Picklers,
        envs.PicklesItself,
        envs.GrowsItsSpaces,
        envs.Paints,
        envs.Logs,
    ),
]


def test_states_are_exact_in_a_fresh_interpreter():
    found = differences_in_fresh_interpreter({make.__name__: make for make in CASES}, steps=45)
    assert {name: difference for name, difference in found.items() if difference} == {}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (envs.Restarts, r"`env.world.numbers` is a generator"),
        (lambda: envs.CannotLoad(None), r"`env.world` could not be restored \('version'\)"),
        (lambda: envs.OddFact("a"), r"`env.world` keeps its hash in `cached`"),
        (lambda: functools.reduce(lambda rest, x: (x, rest), range(2000), ()), "nested too deeply"),
        (random.SystemRandom, r"`env.world` is a random.SystemRandom"),
    ],
)
def test_what_would_not_come_back_is_refused_when_it_is_taken(make, cause):
    with pytest.raises(SnapshotError, match=f"cannot take a snapshot.*{cause}.*__snapshot__"):
        capture(Plain(world=make()), {}, {})


def test_a_mapped_file_is_opened_again_unless_it_is_written(tmp_path):
    np.save(path := tmp_path / "prices.npy", np.arange(10_000))
    source = Plain(prices=np.load(path, "r"))
    assert len(capture(source, {}, {}).data) < 2000
    assert copy_into(Plain(), source).prices[-1] == 9999
    with pytest.raises(SnapshotError, match=r"`env.prices` is mapped to .*prices.npy"):
        capture(Plain(prices=np.load(path, "r+")), {}, {})


def test_a_surface_that_render_makes_with_a_font_is_left_to_it():
    import pygame

    pygame.font.init()
    source = Plain(screen=pygame.Surface((2, 2)), font=pygame.font.Font(None, 9))
    assert copy_into(Plain(screen=None, font=None), source).screen is None


def test_a_font_that_reset_makes_needs_an_env_that_was_reset():
    import pygame

    class Writes(Plain):
        def start(self):
            self.font = pygame.font.Font(None, 9)

    pygame.font.init()
    source, target = (Writes(observation_space=gym.spaces.Box(0, 255, (2, 2))) for _ in range(2))
    source.reset()
    with pytest.raises(SnapshotError, match=r"`env.font` is a font.*Reset the env first"):
        copy_into(target, source)
    target.reset()
    assert copy_into(target, source).font.size("a")


def test_a_getstate_that_changes_its_object_does_no_harm():
    class Careless(Tile):
        def __getstate__(self):
            del self.height
            return vars(self)

    source = Plain(tile=Careless(3))
    assert copy_into(Plain(), source).tile.height == source.tile.height == 3


SCRIPT = """
import enum, sys
import gymnasium as gym, numpy as np, zmqvec

Side = enum.Enum("Side", "LEFT RIGHT")

class Cell:
    def __init__(self, *place): self.place, self.visits = place, 0
    def __eq__(self, other): return self.place == other.place
    def __hash__(self): return hash(self.place)

class Maze(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9e9, 9e9, (), float), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        import graphlib
        self.plan, self.side, self.rule = graphlib.TopologicalSorter(), Side.RIGHT, options["rule"]
        cells = {(x, y): Cell(x, y) for x in range(20) for y in range(20)}
        for (x, y), cell in cells.items():
            cell.near = [cells[at] for at in ((x + 1, y), (x, y + 1), (x - 1, y), (x, y - 1)) if at in cells]
            cell.doors = set(cell.near)
        self.at = cells[0, 0]
        return np.array(0.0), {}

    def step(self, action):
        before, self.at = self.at, self.at.near[action]
        self.at.visits += before in self.at.doors
        value = self.rule(sum(self.at.place) + self.at.visits) + self.weather.blow(self.side)
        return np.array(float(value)), 0.0, False, False, {}

def go(envs):
    print([envs.step(np.array([step % 2]))[0].item() for step in range(3)])

with zmqvec.make_vec(Maze, 1) as envs:
    if sys.argv[1] == "load":
        envs.restore(zmqvec.Snapshot.load("saved"))
    else:
        GAIN = 10
        class Weather:
            wind = 0
            def blow(self, side):
                self.wind += 100 * (side.name == "RIGHT")
                return self.wind

        envs.reset(options={"rule": lambda x: x * GAIN})
        envs.set_attr("weather", Weather())
        envs.step(np.array([0]))
        envs.snapshot().save("saved")
    go(envs)
"""


def test_a_scripts_own_classes_come_back_in_a_run_that_lacks_them(tmp_path):
    for mode in ("save", "load"):
        command = [sys.executable, "-c", f"import sys; sys.path[0] = {str(ROOT)!r}\n{SCRIPT}", mode]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
        assert done.stdout.strip() == "[230.0, 340.0, 450.0]", done.stderr


def test_an_object_of_a_variable_is_found_or_else_built():
    ours, theirs = Tile(1), Tile(2)
    extra = {"variables": {"maze:TILES": [ours]}}
    captured = capture(Plain(tile=ours), extra, {}, {id(ours): ("maze:TILES", 0)})
    prepare(env := Plain(), captured, {}, {("maze:TILES", 0): theirs}.get).apply()
    assert (env.tile, theirs.height) == (theirs, 2)
    (prepared := prepare(env, captured, {}, lambda _: MISSING)).apply()
    assert env.tile is prepared.extra["variables"]["maze:TILES"][0] is not ours
    with pytest.raises(SnapshotError, match=r"`maze:TILES\[1\]` is a generator"):
        capture(Plain(), {"variables": {"maze:TILES": [1, (x for x in "a")]}}, {})


def test_a_seed_reaches_every_generator_and_no_global_one():
    def draws(seed):
        hidden, shared, other = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
        inner = Plain(
            deep={"a": [Tile(shared)]}, same=shared, closure=lambda: hidden.random(), mine=np.random
        )
        inner.stream = (rng.random() for rng in itertools.repeat(np.random.default_rng(0)))
        inner.tiles, inner.draw = {Tile(np.random.default_rng(n)) for n in (1, 2)}, np.random.rand
        env = gym.Wrapper(inner)
        env.noise = np.random.Generator(np.random.Philox(0))
        reseed(env, seed, [other])
        assert inner.np_random.random() == np.random.default_rng(seed).random()
        found = [rng.random() for rng in (hidden, shared, other, env.noise, inner.action_space.np_random)]
        return [*found, next(inner.stream), *sorted(tile.height.random() for tile in inner.tiles)]

    before = pickle.dumps((random.getstate(), np.random.get_state()))
    assert draws(5) == draws(5)
    assert len({*draws(5), *draws(6)}) == 16
    assert pickle.dumps((random.getstate(), np.random.get_state())) == before
