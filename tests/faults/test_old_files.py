"""A rebuilt env loses nothing of what it wrote before, and does nothing outside itself twice."""

import contextlib
import fcntl
import os
import signal
import subprocess
from functools import partial

import pytest

import zmqvec
from tests.support.habits.toy import Toy, go


class Logs(Toy):
    def __init__(self, path, late):
        self.path, self.file = path, None if late else path.open("w", buffering=1)

    def value(self):
        self.file = self.file or self.path.open("w", buffering=1)
        print(self.t, file=self.file)
        return self.t


def kill_runner(envs):
    os.kill(envs.stats()[0]["pid"], signal.SIGKILL)


@pytest.mark.parametrize("late", [False, True])
def test_a_log_that_a_rebuilt_env_opens_again_is_kept_beside_the_new_one(tmp_path, late):
    with zmqvec.make_vec(partial(Logs, tmp_path / "0.monitor.csv", late), 1, on_failure="restart") as envs:
        for steps in (2, 1):
            envs.reset()
            go(envs, steps)
            kill_runner(envs)
        envs.reset()
    logs = {path.name: path.read_text().split() for path in tmp_path.glob("*.monitor.csv")}
    assert logs.keys() == {"0.monitor.csv", "earlier-1.0.monitor.csv", "earlier-2.0.monitor.csv"}
    assert (logs["earlier-1.0.monitor.csv"], logs["earlier-2.0.monitor.csv"][-2:]) == (
        ["0", "1", "2"],
        ["0", "1"],
    )


class Slot(Toy):
    """Takes the first slot whose file nobody has locked."""

    def __init__(self, folder, name, text):
        for self.slot in range(9):
            self.file = (folder / name.format(self.slot)).open("w")
            print(text, end="", file=self.file, flush=True)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break

    def value(self):
        return self.slot


@pytest.mark.parametrize(("name", "text"), [("{}.lock", ""), ("gpu{}", "taken"), ("{}.log", "")])
def test_a_rebuilt_env_does_not_get_its_neighbours_lock(tmp_path, name, text):
    with zmqvec.make_vec(partial(Slot, tmp_path, name, text), 2, processes=2, on_failure="restart") as envs:
        slots = envs.reset()[0].ravel().tolist()
        os.kill(envs.stats()[slots.index(1)]["pid"], signal.SIGKILL)
        assert envs.reset()[0].ravel().tolist() == slots


class Levels(Toy):
    """Unpacks its levels, and counts what the folder then has."""

    def __init__(self, folder, pattern, text):
        for level in range(3):
            (folder / f"level{level}.txt").write_text(str(text()))
        self.count = len([*folder.glob(pattern)])

    def value(self):
        return self.count


@pytest.mark.parametrize(("pattern", "text", "copies"), [("*", int, 0), ("*.txt", os.getpid, 3)])
def test_a_rebuilt_env_finds_only_its_own_levels(tmp_path, pattern, text, copies):
    with zmqvec.make_vec(partial(Levels, tmp_path, pattern, text), 1, on_failure="restart") as envs:
        envs.reset()
        first = (tmp_path / "level0.txt").read_text()
        kill_runner(envs)
        assert envs.reset()[0].item() == 3
    assert [path.read_text() for path in tmp_path.glob(".*.earlier-1")] == [first] * copies


class Sandbox(Toy):
    def __init__(self, path):
        self.path = path

    def value(self):
        if self.t:
            subprocess.run(f"echo {self.t} >> {self.path}", shell=True, check=True)
        return self.t


@pytest.mark.filterwarnings("ignore:on_failure")
def test_recovery_runs_no_command_twice(tmp_path):
    with zmqvec.make_vec(partial(Sandbox, tmp_path / "work"), 1, on_failure="restore") as envs:
        envs.reset(seed=0)
        go(envs, 2)
        kill_runner(envs)
        *_, truncations, infos = envs.step([0])
    assert truncations.all() and infos["worker_failure"].all()
    assert (tmp_path / "work").read_text().split() == ["1", "2"]
