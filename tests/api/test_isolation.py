"""Envs that share a process give what they would with a process each."""

import contextlib
import ctypes
import functools
import importlib
import logging
import multiprocessing
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.habits import envs as habits
from tests.support.habits.envs import DOUBTFUL, HABITS, NEIGHBOURS
from tests.support.habits.toy import Toy, go, play, process_each
from tests.support.workers import SNAPSHOT_KEY, Worker

MODULE = habits.__name__
ALL = [factory for three in NEIGHBOURS.values() for factory in three]


@functools.cache
def alone(name):
    return play(process_each(NEIGHBOURS[name] if name in NEIGHBOURS else [DOUBTFUL[name][0]] * 3))


def by_name(rows):
    return {name: rows[3 * at : 3 * at + 3] for at, name in enumerate(NEIGHBOURS)}


def processes(envs):
    return len({row["pid"] for row in envs.stats()})


@pytest.fixture(scope="module")
def worker():
    names = [f"{name}={MODULE}:{name}" for name in (*HABITS, *DOUBTFUL)]
    with Worker(*names, "--cores", 1, "--allow-snapshots", "--snapshot-key", SNAPSHOT_KEY) as running:
        yield running.address


@pytest.mark.parametrize("name", HABITS)
def test_each_habit_by_itself_on_a_shared_worker(worker, name):
    with zmqvec.connect(worker, 3, env=name) as envs:
        assert processes(envs) == 1
        assert play(envs) == alone(name)


@pytest.mark.parametrize("how", ["pickled", "inherit", "python loop"])
def test_all_habits_in_one_process(how, monkeypatch):
    if how == "python loop":
        monkeypatch.setenv("ZMQVEC_LOOP", "python")
    got = play(zmqvec.make_vec(ALL, processes=1, inherit=how == "inherit"))
    assert by_name(got) == {name: alone(name) for name in NEIGHBOURS}


def test_the_habits_do_show_under_share():
    got = by_name(play(zmqvec.make_vec(ALL, processes=1, share=True)))
    same = {name for name in NEIGHBOURS if got[name] == alone(name)}
    assert same == {
        "ComparesByIdentity",
        "ReadsLargeTables",
        "UsesWhatStaysShared",
        "class_in_the_factory",
        "SetsItsSpacesOnItsClass",
    }


def test_snapshots_hold_every_habit_and_restore_on_another_layout():
    names = [name for name in NEIGHBOURS if name != "ChangesSettings"]  # Those are no part of a snapshot.
    factories = [factory for name in names for factory in NEIGHBOURS[name][:2]]

    def rows(envs, start):
        return dict(zip(((name, n) for name in names for n in range(2)), go(envs, 8, start), strict=True))

    with zmqvec.make_vec(factories, processes=1) as envs:
        envs.reset(seed=0)
        at_first, first_rows = envs.snapshot(), rows(envs, 0)
        later, later_rows = envs.snapshot(), rows(envs, 8)
        envs.restore(at_first)  # This must undo all that has changed since.
        assert rows(envs, 0) == first_rows
    with zmqvec.make_vec(factories, processes=2) as envs:
        envs.restore(later)
        again = envs.snapshot()
        assert rows(envs, 8) == later_rows
        envs.restore(again)
        assert rows(envs, 8) == later_rows


def test_a_constant_table_is_no_part_of_a_snapshot(worker, tmp_path):
    with zmqvec.connect(worker, 2, env="ReadsLargeTables") as envs:
        envs.reset(seed=0)
        envs.snapshot().save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 4000


@pytest.mark.parametrize("name", ["DrawsFromGlobals", "DrawsFromModuleGenerators"])
def test_clones_have_one_future_unless_they_are_seeded(worker, name):
    with zmqvec.connect(worker, 3, env=name) as envs:
        envs.reset(seed=0)
        envs.clone(0, [1, 2])
        assert len(np.unique(envs.step([0, 0, 0])[0])) == 1
        envs.clone(0, [1, 2], seed=100)
        assert len(np.unique(envs.step([0, 0, 0])[0])) == 3


# Generators that no one seeded.

UNSEEDED = np.random.default_rng(), np.random.RandomState(), random.Random()


class Unseeded(Toy):
    observation_space = gym.spaces.Box(0, 1, (6,), np.float64)

    def __init__(self, rng):
        self.rng = rng

    def reset(self, *, seed=None, options=None):
        return np.array([each.random() for each in (*UNSEEDED, self.rng, random, np.random)]), {}


@pytest.mark.parametrize("inherit", [False, True])
def test_a_generator_that_no_one_seeded_is_fresh_for_each_env(inherit):
    np.random.seed()
    with zmqvec.make_vec(partial(Unseeded, np.random.default_rng()), 3, processes=2, inherit=inherit) as envs:
        assert len(np.unique(envs.reset()[0])) == 18


def test_a_seed_that_an_import_gives_holds_for_every_env():
    drawn = np.random.RandomState(3).rand() + random.Random(4).random()
    name = f"{habits.__package__}.seeded"

    def by_import():
        return importlib.import_module(name).SeededOnImport()

    for target in (f"{name}:SeededOnImport", by_import):
        with zmqvec.make_vec(target, 3, processes=1) as envs:
            assert envs.reset()[0].tolist() == [[drawn]] * 3


def test_shared_memory_stays_shared():
    level, value = np.frombuffer(multiprocessing.RawArray("d", 1)), multiprocessing.RawValue("d")

    def make():
        return gym.wrappers.TransformReward(Toy(), lambda _: level[0] + value.value)

    with zmqvec.make_vec(make, 2, inherit=True, processes=1) as envs:
        envs.reset()
        level[0], value.value = 9, 1
        assert envs.step([0, 0])[1].tolist() == [10, 10]


def test_code_that_arrives_in_a_request_is_kept_apart_too():
    def draw(reward):
        return habits.remember(1) + np.random.rand()

    wrap = partial(gym.wrappers.TransformReward, func=abs)
    with zmqvec.make_vec("CartPole-v1", 2, wrappers=[wrap], processes=1) as envs:
        envs.reset(seed=[0, 0])
        envs.set_attr("func", [draw, draw])
        assert envs.step([0, 0])[1].tolist() == [1 + np.random.RandomState(0).rand()] * 2


def test_an_attribute_that_lies_on_the_class_is_read_as_the_env_has_it():
    with zmqvec.make_vec(habits.AppendsToAClassList, 2, processes=1) as envs:
        envs.reset()
        envs.step([1, 2])
        assert envs.get_attr("history") == ([0, 1], [0, 2])


# Doubt.


@pytest.mark.parametrize("name", DOUBTFUL)
def test_in_doubt_each_env_gets_a_process_and_one_line_says_why(worker, name, caplog):
    for _ in range(2):  # The second time, the worker has remembered.
        caplog.clear()
        with zmqvec.connect(worker, 3, env=name) as envs:
            assert processes(envs) == 3
            assert play(envs) == alone(name)
        (line,) = caplog.messages
        assert DOUBTFUL[name][1] in line and "share=True" in line
    with zmqvec.connect(worker, 3, env=name, share=True) as envs:
        assert processes(envs) == 1
    with pytest.raises(zmqvec.RefusedError, match=r"processes is 2.*share=True"):
        zmqvec.connect(worker, 3, env=name, processes=2)


def test_make_vec_gives_a_process_each_or_refuses():
    with zmqvec.make_vec(habits.UsesTheCLibrary, 3, on_failure="restart") as envs:
        assert processes(envs) == 3
        envs.reset(seed=0)
        with pytest.raises(zmqvec.RefusedError, match=r"ctypes.*__snapshot__"):
            envs.snapshot()
    with pytest.raises(zmqvec.RefusedError, match=r"ctypes.*processes is 1.*share=True"):
        zmqvec.make_vec(habits.UsesTheCLibrary, 3, processes=1)


def test_an_unknown_engine_has_no_snapshots_in_the_callers_process_either():
    with zmqvec.make_vec(habits.UsesTheCLibrary, 1, processes=0) as envs:
        envs.reset(seed=0)
        with pytest.raises(zmqvec.RefusedError, match=r"ctypes.*__snapshot__"):
            envs.snapshot()


def test_more_envs_than_the_worker_has_processes_are_refused():
    with Worker(f"{MODULE}:UsesTheCLibrary", "--max-runners", 2) as small:
        with pytest.raises(zmqvec.RefusedError, match=r"ctypes.*--max-runners"):
            zmqvec.connect(small.address, 3)
        assert play(zmqvec.connect(small.address, 2)) == alone("UsesTheCLibrary")[:2]


def test_an_argument_that_cannot_be_copied_is_doubt():
    numbers = (number for number in range(100))
    with zmqvec.make_vec(lambda: habits.Deck([next(numbers)]), 3, inherit=True) as envs:
        assert envs.reset()[0].tolist() == [[0]] * 3


def test_doubt_in_mid_run_is_an_error():
    with zmqvec.make_vec(Toy, 2, processes=1) as envs:
        envs.reset()
        with pytest.raises(zmqvec.EnvError, match=r"ctypes.*processes=num_envs"):
            envs.set_attr("value", lambda: ctypes.CDLL(None).rand())
            envs.step([0, 0])


class ImportsWhatDraws(Toy):
    def value(self):
        from tests.support.habits.maze import WALLS

        return WALLS


def test_an_import_that_draws_in_mid_run_never_serves_a_neighbour():
    with zmqvec.make_vec(ImportsWhatDraws, 2, processes=2) as envs:
        assert envs.reset(seed=0)[0].tolist() == [[np.random.RandomState(seed).rand()] for seed in (0, 1)]
    raises = pytest.raises(zmqvec.EnvError, match=r"imports .*maze, which uses a global.*processes=num_envs")
    with zmqvec.make_vec(ImportsWhatDraws, 2, processes=1) as envs, raises:
        envs.reset(seed=0)


class ImportsAViewer(Toy):
    def value(self):
        from tests.support.habits.viewer import BOLD

        return BOLD.bold and random.random()


def test_what_a_library_draws_as_it_is_imported_is_undone():
    with zmqvec.make_vec(ImportsAViewer, 2, processes=1) as envs:
        assert envs.reset(seed=0)[0].tolist() == [[random.Random(seed).random()] for seed in (0, 1)]


# Threads.

WRITERS = ["DrawsFromGlobals", "DrawsFromModuleGenerators", "CountsOnItsClass", "AppendsToAClassList"]
WRITERS += ["CountsInAGlobal", "WritesAnArrayThroughAView", "ChangesAnotherModule", "KeepsStateInFunctions"]
WRITERS += ["WritesWhatACacheGave", "WritesTheEnvironment", "ChangesSettings", "class_by_its_name"]


@pytest.mark.parametrize("name", [*WRITERS, "ReadsLargeTables", "ComparesByIdentity", "class_in_the_factory"])
def test_threads_share_a_process_only_if_nothing_shared_changes(worker, name, caplog):
    with zmqvec.connect(worker, 3, env=name, threads=3) as envs:
        assert processes(envs) == (3 if name in WRITERS else 1), caplog.messages
        assert play(envs) == alone(name)
    with zmqvec.connect(worker, 3, env=name) as envs:
        assert processes(envs) == 1


class Sampled(Toy):
    action_space = gym.spaces.Discrete(3, seed=0)


def test_threads_share_a_space_that_only_the_caller_samples():
    Sampled.action_space.sample()
    with zmqvec.make_vec(Sampled, 2, processes=1, threads=2) as envs:
        assert envs.reset()[0].tolist() == [[0], [0]]


def test_a_write_in_threads_that_only_the_run_shows_is_an_error(worker):
    raises = pytest.raises(zmqvec.EnvError, match=r"changes `.*:NESTED`, and runs in threads")
    with zmqvec.connect(worker, 3, env="WritesDeepInside", threads=3) as envs, raises:
        envs.reset()


# Ordinary envs.


@pytest.mark.parametrize("name", ["CartPole-v1", "Taxi-v4", "minigrid:MiniGrid-DoorKey-5x5-v0"])
def test_ordinary_envs_raise_no_alarm(name, caplog):
    caplog.set_level(logging.WARNING)
    with contextlib.closing(zmqvec.make_vec(name, 3, processes=1, render_mode="rgb_array")) as envs:
        envs.reset(seed=0)
        envs.render()
        envs.step(np.zeros(3, int))
    assert caplog.messages == []


def test_a_native_env_without_a_seed_for_each_is_one_batch_by_default():
    with zmqvec.make_vec("CartPole-v1", 4, native=True) as envs:
        assert processes(envs) == 1
        wanted = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point").reset(seed=0)[0]
        assert np.array_equal(envs.reset(seed=0)[0], wanted)
    with zmqvec.make_vec("CartPole-v1", 4, native=True, processes=2) as envs:
        assert processes(envs) == 2
