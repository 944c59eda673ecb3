"""An env with state in a process, behind a socket or in a file has no snapshot. One that only writes has."""

import contextlib
import gc
import importlib
import json
import logging.handlers
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.captured_envs import Plain
from tests.support.captures import build
from zmqvec.envs.snapshots.state import SnapshotError, capture, forbid_outside, outside_state


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("table.json").write_text("[1]")
    Path("late_module.py").write_text("import os; os.system('true')")
    with contextlib.closing(sqlite3.connect("a.db")) as database:
        database.execute("create table t (x)")


def stepped(act, base=Plain):
    class Acts(base):
        def advance(self, action):
            act()
            return 0

    env = build(lambda: gym.wrappers.TimeLimit(Acts(), 9))
    env.reset(seed=0)
    env.step(0), env.step(0)
    return env


def shell():
    subprocess.run("echo x >> work", shell=True, check=True)


def shell_in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(shell).result()


def count_in_a_file():
    Path("table.json").write_text(json.dumps([*json.loads(Path("table.json").read_text()), 1]))


def replace_a_file():
    Path("new").write_text("1")
    Path("new").replace("saved")
    Path("saved").read_text()


def count_in_a_database():
    with contextlib.closing(sqlite3.connect("a.db")) as database, database:
        database.execute("insert into t select count(*) from t")


def log_to_a_database():
    with contextlib.closing(sqlite3.connect("a.db")) as database, database:
        database.execute("insert into t values (1)")


def read_a_database():
    with contextlib.closing(sqlite3.connect("a.db")) as database:
        database.execute("select * from t").fetchall()


def write_logs():
    for mode in ("a", "a+", "w"):
        with Path("log").open(mode) as file:
            file.write("step")
    np.savez("episode", a=[1])


def use_a_scratch_file():
    Path("scratch").write_text("1")
    Path("scratch").read_text()
    Path("scratch").unlink()


def count_in_a_folder():
    Path(f"entry{len(os.listdir())}").mkdir()


def rename_in_a_folder():
    (table,) = Path().glob("*.json")
    table.rename(f"a{table.name}")


def toggle_a_marker():
    if "door" in [each.name for each in os.scandir()]:
        os.remove("door")
    else:
        Path("door").touch()


def use_a_scratch_folder():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        Path(folder, "a").touch()
        os.listdir(folder)


def list_levels_and_log_elsewhere():
    os.makedirs("logs/run", exist_ok=True)
    Path("logs/run/log").write_text("step")
    os.listdir(Path(__file__).parent)


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (shell, r"started a process \(.*echo x"),
        (shell_in_a_thread, "started a process"),
        (lambda: os.system("true"), r"started a process \(.*true"),
        (count_in_a_file, "read back .*table.json, which it wrote"),
        (replace_a_file, "read back .*saved"),
        (count_in_a_database, "read back .*a.db"),
        (count_in_a_folder, "listed the folder .*, which it changed"),
        (rename_in_a_folder, "listed the folder"),
        (toggle_a_marker, "listed the folder"),
    ],
)
def test_state_outside_is_refused_unless_the_env_saves_it(act, cause):
    class Saves(Plain):
        __snapshot__ = __restore__ = lambda *_: None

    neighbour, env = stepped(int), stepped(act)
    with pytest.raises(SnapshotError, match=f"{cause}.*__snapshot__"):
        capture(env, {}, {})
    assert outside_state(neighbour) is outside_state(stepped(act, Saves)) is None


def test_a_socket_that_was_connected_earlier_counts_but_not_a_loggers():
    with socket.socket(type=socket.SOCK_DGRAM) as server, socket.socket(type=socket.SOCK_DGRAM) as client:
        server.bind(("127.0.0.1", 0))
        client.connect(server.getsockname())
        assert "used a socket" in outside_state(stepped(lambda: client.send(b"a")))
        with contextlib.closing(logging.handlers.DatagramHandler(*server.getsockname())) as handler:
            assert outside_state(stepped(lambda: handler.handle(logging.makeLogRecord({})))) is None


def test_a_process_that_the_constructor_started_counts():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as engine:
        assert outside_state(build(lambda: Plain(engine=engine))) == "holds a process"


@pytest.mark.parametrize(
    "act",
    [
        write_logs,
        log_to_a_database,
        read_a_database,
        use_a_scratch_file,
        use_a_scratch_folder,
        list_levels_and_log_elsewhere,
        lambda: (os.listdir(), use_a_scratch_file()),
        lambda: Path("table.json").read_text(),
        lambda: importlib.import_module("late_module") and sys.modules.pop("late_module"),
    ],
)
def test_writing_alone_and_reading_alone_are_no_state(act):
    with forbid_outside() as was_stopped:
        env = stepped(act)
    assert not was_stopped(env)
    assert outside_state(env) is None


def test_a_command_does_not_run_while_it_is_forbidden():
    def act():
        with contextlib.suppress(Exception):
            shell()

    with forbid_outside() as was_stopped:
        neighbour, env = stepped(int), stepped(act)
    assert (was_stopped(env), was_stopped(neighbour), Path("work").exists()) == (True, False, False)


class Sandbox(Plain):
    def advance(self, action):
        return subprocess.call(["true"]) if action else 0


@pytest.mark.parametrize("layout", [{"processes": 0}, {"processes": 1, "threads": 2}])
def test_only_the_env_that_did_it_is_refused(layout):
    with zmqvec.make_vec(Sandbox, 2, **layout) as envs:
        envs.reset(seed=0)
        envs.step(np.array([0, 1]))
        assert len(envs.snapshot([0])) == 1
        with pytest.raises(zmqvec.RefusedError, match=r"env 1: .*started a process \(true\).*__snapshot__"):
            envs.snapshot()


class Litter:
    """Garbage that is always there, and whose clean-up needs the interpreter's list of threads."""

    def __init__(self):
        self.cycle, self.local = self, threading.local()

    def __del__(self):
        Litter()


class Messenger(Plain):
    def advance(self, action):
        Litter()
        gc.set_threshold(1)
        if not action:
            gc.disable()
        first, second = socket.socketpair()
        with first, second, ThreadPoolExecutor(4) as pool:
            list(pool.map(first.send, [b"."] * 50))
        assert gc.isenabled() == bool(action)
        return 0


def test_a_helper_threads_socket_is_noticed_with_no_deadlock_in_the_garbage_collector():
    with zmqvec.make_vec(Messenger, 1, processes=1, share=True) as envs:
        envs.reset(seed=0)
        envs.step([1]), envs.step([1]), envs.step([0])
        with pytest.raises(zmqvec.RefusedError, match="used a socket"):
            envs.snapshot()
