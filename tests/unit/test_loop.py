"""The compiled loop does what its Python twin does, whatever the envs return.

tests/heavy/test_sanitizers.py runs these with more seeds, by LOOP_SEEDS.
"""

import collections
import contextlib
import gc
import importlib
import math
import os
import pickle
import random
import subprocess
import sys
import traceback

import numpy as np
import pytest

from tests.support.noise import assert_keeps_less
from tests.support.tools import need_module
from tests.support.workers import ROOT
from zmqvec.envs import python_loop
from zmqvec.envs.places import Place, Places

ROWS = 4
UNTOUCHED = 0xA5
MARGIN = 64  # Bytes on each side of a column, which nothing may write to.
OBS = np.float32([1, 2, 3])
FIVE = (OBS, 1.0, False, False, {})
DTYPES = ["f2", "f4", "f8", ">f4", ">f8", "i1", "i4", "i8", ">i8", "q", "u1", "u8", "?", "c8", "U3", "M8[s]"]
SHAPES = [(), (), (1,), (3,), (2, 3), (3, 2), (0,), (2, 1, 2)]


@pytest.fixture
def compiled():
    need_module("zmqvec.envs._compiled_loop")
    return importlib.import_module("zmqvec.envs._compiled_loop")


@pytest.fixture(params=["python", "compiled"])
def loop(request):
    return python_loop if request.param == "python" else request.getfixturevalue("compiled")


def described(value):
    """Return what can be compared between two runs, each of which has objects of its own."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [described(item) for item in dict.items(value)]
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    if isinstance(value, BaseException):
        return type(value), str(value), described(value.__context__)
    return type(value), repr(value) if type(value).__module__ == "builtins" and not callable(value) else None


class Env:
    """Returns its action, or what its action returns."""

    def step(self, action):
        return action() if callable(action) else action


class Batch:
    """The loop's arguments, with hooks that record their calls, and raise if they are in `broken`."""

    def __init__(self, leaves=(((), "f4", (3,)),), schemas=((("x", float, "f8", ()),),), rewards=True):
        self.blocks, self.calls, self.errors, self.broken = [], [], [], ()
        self.odd_infos, self.lists = {}, []
        self.envs, self.idle, self.last_obs = [Env() for _ in range(ROWS)], [0] * ROWS, [None] * ROWS
        self.places = Places(
            tuple(Place.of(self._column(dtype, shape), path) for path, dtype, shape in leaves),
            Place.of(self._column("f8", ())) if rewards else None,
            schemas and tuple(tuple(self._info_place(*entry) for entry in schema) for schema in schemas),
            self._column("u1", ()).data,
            self.odd_infos,
        )

    def _column(self, dtype, shape):
        if dtype is None:
            self.lists.append([None] * ROWS)
            return self.lists[-1]
        size = np.empty((ROWS, *shape), dtype).nbytes
        self.blocks.append(np.full(size + 2 * MARGIN, UNTOUCHED, np.uint8))
        return np.ndarray((ROWS, *shape), dtype, self.blocks[-1], MARGIN)

    def _info_place(self, key, kind, dtype, shape):
        return Place.of(self._column(dtype, shape), key, kind)

    def __getattr__(self, hook):
        def record(*arguments):
            self.calls.append((hook, described(arguments)))
            if hook == "fail":
                self.errors.append((arguments[1], sys.exc_info()[1]))
            if hook in self.broken:
                raise RuntimeError(hook)

        return record

    def step(self, loop, jobs):
        return loop.step_envs(self.envs, self.idle, self.last_obs, self.places, self, jobs)

    def hooks_called(self):
        return [hook for hook, _ in self.calls]

    def state(self):
        for block in self.blocks:
            assert (block[:MARGIN] == UNTOUCHED).all() and (block[-MARGIN:] == UNTOUCHED).all()
        for error, being_handled in self.errors:
            assert error is being_handled and error.__traceback__ is not None
        lists = [self.last_obs, self.odd_infos, *self.lists]
        return self.calls, described(lists), [block.tobytes() for block in self.blocks]


class Trap:
    """Calls `effect` when it is tested, compared or indexed, and answers with the result."""

    def __init__(self, effect):
        self.effect = effect

    def __bool__(self):
        return bool(self.effect())

    def __eq__(self, other):
        return not self.effect()

    def __getitem__(self, key):
        return self.effect()

    def __iter__(self):
        return iter([self.effect()])

    __hash__ = object.__hash__


class Array(np.ndarray):
    pass


class Float(float):
    pass


class Text(str):
    pass


def raising(error):
    def effect():
        raise error

    return effect


def outcome(function, *arguments):
    try:
        return described(function(*arguments))
    except (Exception, SystemExit) as error:
        return described(error)


def test_plain_values_are_stored_without_a_hook(loop):
    leaves = [(("a", 0), "u1", (2, 2)), (("b",), "i8", ()), (("c",), "f4", ())]
    entries = [("x", float, "f8", ()), ("n", int, "i8", ()), ("on", bool, "?", ())]
    batch = Batch(leaves, [entries[:1], entries])
    obs = {"a": (np.uint8([[1, 2], [3, 4]]),), "b": -7, "c": np.float32(0.5)}
    batch.step(loop, [(2, 1, (obs, np.float32(1.5), False, np.False_, {"x": 0.25, "n": 3, "on": True}))])
    places = batch.places
    assert batch.calls == [] and batch.last_obs[1] is obs
    assert [place.column[2].tolist() for place in places.obs] == [[[1, 2], [3, 4]], -7, 0.5]
    assert [place.column[2] for place in places.schemas[1]] == [0.25, 3, True]
    assert (places.rewards.column[2], places.schema_numbers[2]) == (1.5, 2)


def test_text_and_plain_infos_are_stored_without_a_hook(loop):
    batch, info = Batch([((), None, ())]), {"said": "go", 7: None, "x": 1}
    batch.step(loop, [(2, 1, ("seen", 0.0, False, False, info))])
    info.clear()
    assert batch.calls == [] and batch.places.obs[0].column == [None, None, "seen", None]
    assert batch.places.odd_infos == {2: {"said": "go", 7: None, "x": 1}}


def test_each_other_value_goes_to_its_hook_before_the_next_env_steps(loop):
    batch = Batch()
    batch.idle[1] = 1

    def last():
        assert batch.hooks_called() == ["write_obs", "write_reward", "write_info", "step_idle"]
        return OBS, 1, False, True, {"x": 1.0}

    batch.step(loop, [(0, 0, (np.zeros(3), [1.0], False, False, {"x": [1]})), (1, 1, None), (2, 2, last)])
    assert batch.calls[4:] == [("end_episode", described((2, 2, False, True, {"x": 1.0})))]


GRID = np.arange(24, dtype="f4").reshape(4, 6)


@pytest.mark.parametrize(
    "obs",
    [GRID[:2, ::2], GRID[:3, :2].T, GRID[1::-1, 2::-1], np.broadcast_to(OBS, (2, 3)), GRID[:2, :3].copy("F")],
)
def test_an_array_that_is_not_contiguous_is_stored(loop, obs):
    batch = Batch([((), "f4", (2, 3))], [[("x", np.ndarray, "f4", (2, 3))]])
    assert loop.store_obs(batch.places.obs, 1, obs) is True
    assert loop.store_info(places=batch.places, row=1, info={"x": obs}) is True
    for (place,) in (batch.places.obs, *batch.places.schemas):
        assert place.column[1].tolist() == obs.tolist()


def test_an_observation_may_overlap_its_row(loop):
    batch = Batch()
    column = batch.places.obs[0].column
    column[:] = np.arange(12).reshape(ROWS, 3)
    assert loop.store_obs(batch.places.obs, 1, column.reshape(-1)[2:5])
    assert column[1].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (FIVE[:4], "not enough values to unpack (expected 5, got 4)"),
        ((*FIVE, 0), "too many values to unpack (expected 5"),
        (None, "cannot unpack non-iterable NoneType object"),
    ],
)
def test_a_wrong_tuple_fails_its_env_alone(loop, returned, message):
    batch = Batch()
    batch.step(loop, [(0, 0, returned), (1, 1, list(FIVE))])
    ((error, _),) = batch.errors
    assert message in str(error) and batch.places.rewards.column[1] == 1


def test_an_envs_error_keeps_its_traceback_and_is_handled_only_during_the_hook(loop):
    batch, raised = Batch(), KeyError("gone")
    batch.step(loop, [(0, 0, raising(raised))])
    assert batch.errors == [(raised, raised)] and sys.exc_info() == (None, None, None)
    assert [frame.name for frame in traceback.extract_tb(raised.__traceback__)][1:] == ["step", "effect"]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_what_is_no_exception_ends_the_loop(loop, kind):
    batch = Batch()
    with pytest.raises(kind):
        batch.step(loop, [(0, 0, raising(kind())), (1, 1, FIVE)])
    assert batch.calls == [] and batch.last_obs[1] is None


@pytest.mark.parametrize("row", [ROWS, -ROWS - 1, 2**31, 2**61, 2**62, 2**63 - 1, 2**64, -(2**63)])
def test_a_row_outside_the_column_fails_and_writes_nothing(loop, row):
    batch = Batch()
    batch.step(loop, [(row, 0, FIVE)])
    assert batch.hooks_called()[-1] == "fail"
    assert all((block == UNTOUCHED).all() for block in batch.blocks)


def test_an_env_may_release_a_places_memory(loop):
    batch = Batch()
    batch.step(loop, [(0, 0, lambda: batch.places.obs[0].memory.release() or FIVE)])
    assert batch.calls == [] and batch.places.obs[0].column[0].tolist() == OBS.tolist()


@pytest.mark.parametrize("wrong", [None, 3, (), (None,), ((),), (((),),), ((None,) * 6,), [1, 2, 3, 4]])
def test_wrong_places_do_not_crash(compiled, wrong):
    batch = Batch()
    good = batch.places
    leaves = [good.obs[0]._replace(**{field: wrong}) for field in Place._fields]
    for batch.places in (
        wrong,
        *(good._replace(**{field: wrong}) for field in Places._fields),
        *(good._replace(obs=(leaf,), rewards=leaf, schemas=((leaf,),)) for leaf in leaves),
    ):
        with contextlib.suppress(TypeError):
            batch.step(compiled, [(0, 0, (OBS, 1.0, False, False, {"x": 1.0}))])
        batch.state()


class Draw:
    """Draws a batch, and values for it that are mostly right and otherwise wrong in some way."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.oddness = self.pick([0, 0.03, 0.1, 0.3])
        paths = self.pick([[()], [()], [(0,), (1,)], [("a",), ("b", "c"), ("b", 0)]])
        self.leaves = [(path, self.pick([None, *[self.dtype()] * 5]), self.pick(SHAPES)) for path in paths]
        self.schemas = [
            [self.entry(key) for key in self.random.sample(["x", "speed", "é", 1000], self.pick([1, 2, 4]))]
            for _ in range(self.pick([0, 1, 2, 3]))
        ]
        self.batch = batch = Batch(self.leaves, None if self.odd() else tuple(self.schemas), not self.odd())
        hooks = [name for name in vars(python_loop.Hooks) if not name.startswith("_")]
        batch.broken = [hook for hook in hooks if self.odd()]
        batch.idle[:] = [self.flag() for _ in range(ROWS)]
        batch.envs[:] = [None if self.odd() else env for env in batch.envs]

    def odd(self):
        return self.random.random() < self.oddness

    def dtype(self):
        dtype = np.dtype(self.pick([*DTYPES, "f8", "f8", "i8", "?"]))
        return pickle.loads(pickle.dumps(dtype)) if self.odd() else dtype  # Equal, but not the same object.

    def entry(self, key):
        dtype = self.dtype()
        kind, own_dtype = self.pick([(float, "f8"), (int, "i8"), (bool, "?"), (dtype.type, dtype)])
        if self.pick([True, False, False]):
            return key, np.ndarray, dtype, self.pick(SHAPES)
        return key, kind, dtype if self.odd() else own_dtype, (2,) if self.odd() else ()

    def trap(self, *victims):
        batch = self.batch
        victim = self.pick([*victims * 3, batch.envs, batch.idle, batch.last_obs])
        return Trap(
            self.pick([victim.clear, victim.clear, raising(ValueError("trap")), raising(SystemExit(3))])
        )

    def junk(self):
        numbers = [0, -1, 2**63 - 1, 2**63, -(2**63) - 1, 10**400, -1.0, float("nan"), True, Float(2), 1j]
        others = [None, "text", b"bytes", [1.0], (), {}, np.array([None]), bytearray(8), self.trap()]
        return self.pick([*numbers, *others, np.str_("a"), np.str_("longer"), np.datetime64(5, "ms")])

    def value(self, dtype, shape, kind=None):
        if self.odd():
            return self.junk()
        if dtype is None:
            return self.pick(["text", "", "é", Text("text")])
        dtype, shape = self.dtype() if self.odd() else dtype, self.pick(SHAPES) if self.odd() else shape
        numbers = [self.random.randrange(120) for _ in range(math.prod(shape))]
        array = np.array(numbers, np.int64).astype(dtype).reshape(shape)
        if self.odd():
            strided = np.stack([array, array], -1)[..., 0]
            return self.pick([array.copy("F"), strided, array.view(Array), array.tolist()])
        if shape or kind is np.ndarray:
            return array
        if kind is None:
            return self.pick([array, array[()], array.item()])
        return array.item() if kind in (float, int, bool) else array[()]

    def obs(self):
        if self.odd():
            return self.junk()
        values = [self.value(dtype, shape) for _, dtype, shape in self.leaves]
        if len(values) == 3:
            return {"a": values[0], "b": {"c": values[1], 0: values[2]}}
        return values[0] if len(values) == 1 else self.pick([tuple, list])(values)

    def info(self):
        if self.odd():
            return self.junk()
        entries = self.pick([[], *self.schemas * 2])
        info = collections.OrderedDict() if self.odd() else {}
        for key, kind, dtype, shape in entries[:: -1 if self.odd() else 1]:
            if self.odd():
                key = self.pick(["other", Text(key), pickle.loads(pickle.dumps(key)), self.trap(info)])
            info[key] = self.value(dtype, shape, kind)
        return info

    def flag(self):
        if self.odd():
            return self.pick([True, np.True_, np.zeros(2), self.trap(), self.junk()])
        return self.pick([False, np.False_, 0])

    def number(self):
        if self.odd():
            return self.pick([-1, -ROWS, ROWS, -ROWS - 1, 2**62, 2**70, np.int64(1), True, 1.0, None, "1"])
        return self.random.randrange(ROWS)

    def sequence(self, *items):
        if self.odd():
            return self.pick([list(items), list(items), items[:-1], (*items, 0), [*items, 0], self.junk()])
        return items

    def job(self):
        reward = self.value(self.pick(["f8", "f8", "f4", "i8", "i4"]), ())
        step = self.sequence(self.obs(), reward, self.flag(), self.flag(), self.info())
        return self.sequence(self.number(), self.number(), self.trap().effect if self.odd() else step)

    def run(self, loop):
        batch, outcomes = self.batch, []
        for _ in range(3):
            outcomes += [
                outcome(batch.step, loop, (self.job() for _ in range(ROWS))),
                outcome(loop.store_obs, batch.places.obs, self.number(), self.obs()),
                outcome(loop.store_info, batch.places, self.number(), self.info()),
                [block.tobytes() for block in batch.blocks],
            ]
        return outcomes, batch.state()


@pytest.mark.parametrize("first_seed", range(0, int(os.environ.get("LOOP_SEEDS", 500)), 500))
def test_both_loops_do_the_same_with_random_values(compiled, first_seed):
    hooks = set()
    for seed in range(first_seed, first_seed + 500):
        draw = Draw(seed)
        assert draw.run(compiled) == Draw(seed).run(python_loop), f"seed {seed}"
        hooks.update(draw.batch.hooks_called())
    assert hooks == {"step_idle", "write_obs", "write_reward", "write_info", "end_episode", "fail"}


def reference_drift(module, rounds):
    """Return how far the reference count of each object moves in so many rounds of steps."""
    compiled = importlib.import_module(module)
    batch = Batch([(("a",), "f4", (3,))], [[("x", np.ndarray, "f4", (3,)), ("y", np.float32, "f4", ())]])
    strided, scalar, reward, wide = GRID[0, ::2], np.float32(2), 10**400, np.zeros(3)
    infos = [{"x": value, "y": scalar} for value in (OBS, strided, wide, None)]
    steps = [({"a": info["x"]}, scalar, False, False, info) for info in infos]
    steps += [
        list(steps[0]),
        steps[0][:4],
        FIVE,
        ({"a": OBS}, reward, 0, 0, {}),
        ({"a": OBS}, wide, 1, 0, {}),
    ]
    jobs = [(row, 0, step) for step in steps for row in (0, 1000)] + [[0, 1, None], (0, 1000, None)]
    batch.idle[1] = 1
    places = [*batch.places.obs, batch.places.rewards, *batch.places.schemas[0]]
    watched = [
        batch,
        batch.places,
        OBS,
        strided,
        scalar,
        reward,
        wide,
        jobs,
        *jobs,
        *steps,
        *infos,
        *batch.envs,
    ]
    watched += [*places, *(part for place in places for part in (place.dtype, place.column, place.memory))]
    watched += [batch.places.obs[0].key, None, True, False]

    def counts_after(rounds):
        for _ in range(rounds):
            batch.step(compiled, jobs)
            batch.calls.clear()
            batch.errors.clear()
        gc.collect()
        return np.array([sys.getrefcount(each) for each in watched])

    return counts_after(1) - counts_after(rounds)


def test_no_reference_is_kept_or_lost(compiled):
    # A fault moves a count in every round. What other tests leave behind moves None's, so this takes a fresh
    # interpreter. There Python's cache of attributes can still move it, by up to 4,096 in all.
    rounds = 10_000
    code = f"import {__name__} as own; print(*own.reference_drift({compiled.__name__!r}, {rounds}))"
    drift = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, timeout=100).split()
    assert max(abs(int(each)) for each in drift) < rounds / 2


def test_random_values_leak_no_memory(compiled):
    def a_round():
        for seed in range(150):
            Draw(seed).run(compiled)
        # Python's cache of attribute lookups keeps the names that NumPy makes for them.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()

    assert_keeps_less(4000, a_round)  # NumPy's caches vary by a little.


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_rewards_add_up_until_a_flag_takes_their_sum(loop):
    returns, no = [1.0, 2.0, 3.0, np.inf], np.zeros(4, bool)
    assert loop.add_rewards(returns, range(4), np.full(4, 0.5), no, no) == {}
    terminations, truncations = np.array([[0, 1, 0, 0], [0, 1, 1, 0]], bool)
    ended = loop.add_rewards(
        returns, [0, 2, 1, 3], np.array([1.0, -4.0, 1.0, -np.inf]), terminations, truncations
    )
    assert [*ended.items()] == [(2, -0.5), (1, 3.5)]
    np.testing.assert_array_equal(returns, [2.5, 0, 0, np.nan])


@pytest.mark.parametrize("short", range(4))
def test_columns_of_other_lengths_are_not_added(compiled, short):
    columns = [np.ones(4 - (n == short), dtype) for n, dtype in enumerate([float, bool, bool], 1)]
    with pytest.raises(ValueError):
        compiled.add_rewards([0.0] * 4, range(4 - (short == 0)), *columns)
