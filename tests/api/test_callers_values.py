"""What the caller of `make_vec` has changed in its modules reaches the envs, or is refused by name."""

import functools
import os
import signal
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.habits import drawn, options, settings
from tests.support.habits.settings import Reports
from tests.support.workers import ROOT


def report(**arguments):
    with zmqvec.make_vec(Reports, 2, processes=1, **arguments) as envs:
        return envs.call("report")


def test_data_functions_and_classes_that_the_caller_changed_are_carried_over(monkeypatch):
    original = settings.patched

    @functools.wraps(original)
    def wrapper():
        return original() + " and wrapped"

    monkeypatch.setattr(settings, "GRAVITY", 1.62)
    monkeypatch.setitem(settings.NESTED["wind"], "speed", 3)
    monkeypatch.setattr(settings, "DATA", np.arange(300_000))
    monkeypatch.setattr(settings, "TILES", [settings.WALL] * 2)
    monkeypatch.setattr(settings, "RNG", np.random.default_rng(4))
    monkeypatch.setitem(settings.RUN, "name", "mine")
    monkeypatch.setattr(settings, "replaced", lambda: "replaced")
    monkeypatch.setattr(settings, "patched", wrapper)
    monkeypatch.setattr(settings.with_default, "__defaults__", (5,))
    monkeypatch.setattr(Reports, "mass", 7)
    monkeypatch.setattr(Reports, "added", "here", raising=False)
    monkeypatch.setattr(Reports, "method", lambda self: "another method")
    wanted = {
        "gravity": 1.62,
        "wind": 3,
        "data": 299_999,
        "walls": 2,
        "drawn": np.random.default_rng(4).random(),
    }
    wanted |= {"run": "mine", "replaced": "replaced", "patched": "patched and wrapped", "default": 5}
    wanted |= {"mass": 7, "added": "here", "method": "another method", "own process": True, "set up": True}
    assert report() == (wanted, wanted)


@pytest.mark.parametrize("name", ["AsksByName", "AsksAfterAnImport", "AsksTheDict", "AsksItsGlobals"])
def test_a_variable_that_the_caller_added_is_carried_over(name, monkeypatch):
    monkeypatch.setattr(settings if name == "AsksItsGlobals" else options, "LEVEL", 3, raising=False)
    with zmqvec.make_vec(getattr(settings, name), 2) as envs:
        assert envs.call("report") == (3, 3)


def test_what_an_env_does_not_use_is_never_refused(monkeypatch):
    monkeypatch.setattr(options, "TRACKERS", [threading.Lock()], raising=False)
    monkeypatch.setitem(settings.NESTED, "lock", threading.Lock())
    with zmqvec.make_vec([settings.AsksByName, settings.LogsAndCounts], processes=1) as envs:
        assert envs.call("report") == (0, 11)


def test_a_view_still_shows_the_dict_that_was_carried_over(monkeypatch):
    monkeypatch.setitem(settings.STOCK, "gold", 2)
    with zmqvec.make_vec(settings.LogsAndCounts, 2, processes=1) as envs:
        assert envs.call("report") == (12, 12)


def test_what_differs_between_any_two_imports_is_left():
    first, second = report()
    assert first["own process"] and first["drawn"] != second["drawn"]


def test_a_flag_and_a_choice_in_place_of_a_time_are_carried_over(monkeypatch):
    monkeypatch.setattr(settings, "HARD", True)
    monkeypatch.setattr(settings, "SEED", 42)
    with zmqvec.make_vec(settings.CopiesSettings, 1) as envs:
        assert envs.call("report") == ((True, 42, b""),)


def test_what_an_import_draws_is_the_callers_on_any_layout_and_is_saved(monkeypatch):
    wanted = [[drawn.InADrawnMaze().value()]] * 2
    with zmqvec.make_vec(drawn.InADrawnMaze, 2, processes=2) as envs:
        assert envs.reset()[0].tolist() == wanted
        saved = envs.snapshot()
    monkeypatch.setattr(drawn, "MAZE", np.random.default_rng().random(4))
    with zmqvec.make_vec(drawn.InADrawnMaze, 2, processes=1) as envs:
        envs.restore(saved)
        assert envs.step([0, 0])[0].tolist() == wanted


def test_a_package_of_the_users_with_a_librarys_name_is_kept_apart(tmp_path, monkeypatch):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "__init__.py").write_text(
        "from tests.support.habits.toy import Toy\n"
        "class Counts(Toy):\n"
        "    seen = []\n"
        "    def value(self):\n"
        "        self.seen.append(0)\n"
        "        return len(self.seen)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with zmqvec.make_vec("tables:Counts", 2, processes=1) as envs:
        assert envs.reset()[0].tolist() == [[1], [1]]


def test_what_an_env_set_up_in_the_caller_is_set_up_again(monkeypatch):
    for name in ("HANDLE", "READY"):
        monkeypatch.setattr(settings, name, getattr(settings, name))
    Reports()
    assert report()[0]["set up"]


def test_a_value_that_cannot_be_sent_is_refused_by_its_name(monkeypatch):
    monkeypatch.setattr(settings, "GRAVITY", threading.Lock())
    with pytest.raises(zmqvec.RefusedError, match=r"habits.settings:GRAVITY`.*inherit=True"):
        report()


def test_share_carries_nothing(monkeypatch):
    monkeypatch.setattr(settings, "GRAVITY", 1.62)
    assert report(share=True)[0]["gravity"] == 9.8


def test_a_replacement_gets_the_values_of_the_start(monkeypatch):
    monkeypatch.setattr(settings, "GRAVITY", 1.62)
    with zmqvec.make_vec(Reports, 1, on_failure="restart") as envs:
        envs.reset()
        monkeypatch.setattr(settings, "GRAVITY", 3.7)
        os.kill(envs.stats()[0]["pid"], signal.SIGKILL)
        assert envs.step([0])[4]["worker_failure"].all()
        assert envs.call("report")[0]["gravity"] == 1.62


def test_a_patch_of_gymnasiums_own_env_is_carried_over(monkeypatch):
    from gymnasium.envs.classic_control import pendulum

    monkeypatch.setattr(pendulum, "DEFAULT_X", 0.01)
    wanted = gym.make("Pendulum-v1").reset(seed=0)[0]
    with zmqvec.make_vec(lambda: gym.make("Pend" + str("ulum-v1")), 1) as envs:  # noqa: UP018
        assert np.array_equal(envs.reset(seed=0)[0][0], wanted)


SCRIPT = """
import functools, random
import gymnasium as gym, numpy as np, zmqvec

LEVEL, LOG = 0, []

class Mine(gym.Env):
    observation_space, action_space, built = gym.spaces.Box(0, 1000, (4,)), gym.spaces.Discrete(9), 0
    def __init__(self):
        Mine.built += 1
    def reset(self, seed=None, options=None):
        return self.step(0)[0], {}
    def step(self, action):
        LOG.append(same(action))
        return np.float32([LEVEL, sum(LOG), self.built, random.random()]), 0.0, False, False, {"who": Note()}

@functools.lru_cache
def same(number):
    return number and same(number - 1) + 1

class Note:
    pass

def make(level):
    global LEVEL
    LEVEL = level
    return gym.make("Mine-v0", disable_env_checker=True)

gym.register("Mine-v0", Mine)
factories = [functools.partial(make, level) for level in (1, 2, 3)]
for inherit in (False, True):
    with zmqvec.make_vec(factories, processes=1, inherit=inherit) as envs:
        envs.reset(seed=[5, 5, 5])
        envs.set_attr("friend", Mine.__new__(Mine))
        obs = envs.step([4, 5, 6])[0]
        assert obs[:, :3].tolist() == [[1, 4, 1], [2, 5, 1], [3, 6, 1]] and len({*obs[:, 3]}) == 1, obs
        saved, wanted = envs.snapshot(), envs.step([1, 1, 1])[0]
    with zmqvec.make_vec(factories, processes=2, inherit=inherit) as envs:
        envs.restore(saved)
        assert np.array_equal(envs.step([1, 1, 1])[0], wanted)
assert (LEVEL, LOG, Mine.built) == (0, [], 0)
"""


def test_the_globals_and_classes_of_a_script_are_each_envs_own(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environ = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, tmp_path / "train.py"], capture_output=True, text=True, env=environ
    )
    assert done.returncode == 0, done.stderr
