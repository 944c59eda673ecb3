"""What the envs get of the caller's process: by default, and with `inherit=True`."""

import importlib
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

import zmqvec
from tests.support.faulty_envs import ended
from tests.support.noise import open_files, user_warnings
from tests.support.workers import ROOT, wait_until

FLAGS = {"level": 1}


class Doer(gym.Env):
    """Runs what it is given, in its own process."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, value=None, on_step=None):
        self.value, self._on_step = value, on_step

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self._on_step:
            self._on_step()
        return 0, 0.0, False, False, {}

    def do(self, function):
        return function(self)


def runner_of(envs):
    return psutil.Process(envs.stats()[0]["pid"])


def kill(process):
    process.kill()
    wait_until(lambda: ended(process.pid))


@pytest.fixture(params=["Big", "'registers:Big'", "lambda value: Doer(value + SUFFIX)"])
def registers(request, tmp_path, monkeypatch):
    """The caller has imported a package that registers an id, in one of three ways, and has changed it."""
    (tmp_path / "registers.py").write_text(
        f"from {__name__} import Doer, gym\n"
        "class Big(Doer): pass\nSUFFIX = ''\n"
        f"gym.register('Big-v0', {request.param}, kwargs=dict(value='its own'))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("registers")
    gym.spec("Big-v0").kwargs["value"] = "the caller's"
    yield
    del sys.modules["registers"], gym.registry["Big-v0"]


@pytest.mark.parametrize("share", [False, True])
def test_a_packages_import_does_not_undo_the_callers_change_to_its_id(registers, share):
    for target in ("Big-v0", "registers:Big-v0", partial(gym.make, "registers:Big-v0")):
        with zmqvec.make_vec(target, 2, processes=1, share=share) as envs:
            assert envs.get_attr("value") == ("the caller's",) * 2


def test_a_factory_may_still_register_an_id_anew(registers):
    def make():
        gym.register("Big-v0", "registers:Big", kwargs={"value": "the factory's"})
        return gym.make("Big-v0")

    with zmqvec.make_vec(make, 2, processes=1) as envs:
        assert envs.get_attr("value") == ("the factory's",) * 2


def test_argv_and_log_records_cross_over_also_after_a_recovery(monkeypatch, caplog):
    def talk():
        logger = logging.getLogger("sim")
        logger.debug("unheard")
        logger.info("got %s", sys.argv[1], extra={"depth": np.int64(3)})
        try:
            raise KeyError("door")
        except KeyError:
            logger.exception("x" * 200_000)

    monkeypatch.setattr(sys, "argv", ["train.py", "--hard"])
    caplog.set_level(logging.INFO)
    with zmqvec.make_vec(partial(Doer, on_step=talk), 1, on_failure="restart") as envs:
        for _ in range(2):
            envs.reset()
            caplog.clear()
            envs.step([0])
            info, error = [each for each in caplog.records if each.name == "sim"]
            assert (info.getMessage(), info.depth, info.funcName) == ("got --hard", 3, "talk")
            assert "KeyError: 'door'" in error.exc_text
            kill(runner_of(envs).parent())
        caplog.clear()
        envs.call(
            "do", lambda _: threading.Thread(target=lambda: [logging.info(n) for n in range(2000)]).start()
        )
        wait_until(lambda: sum(each.name == "root" for each in caplog.records) == 2000)


SCRIPT = """
import atexit, enum, linecache, logging, sys
import gymnasium as gym, zmqvec
import noisy

class Mode(enum.Enum):
    HARD = 1

class Jam(Exception):
    pass

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        noisy.logger.warning("said once")
        return 0, {"same": options["mode"] is Mode.HARD, "mode": Mode.HARD}
    def step(self, action):
        if action:
            breakpoint()
        raise Jam("in a script")

cell = "def from_cell(env):\\n    return 1 / 0\\n"
linecache.cache["<cell 1>"] = (len(cell), None, cell.splitlines(True), "<cell 1>")
exec(compile(cell, "<cell 1>", "exec"))
Mine.from_cell = from_cell

logging.basicConfig(format="root: %(message)s")
atexit.register(print, "at exit")
print("started")
with zmqvec.make_vec([Mine], inherit=sys.argv[1] == "True") as envs:
    for call, words in (
        (lambda: envs.step([0]), [__file__, 'raise Jam("in a script")']),
        (lambda: envs.step([1]), ["processes=0"]),
        (lambda: envs.call("from_cell"), ["<cell 1>", "return 1 / 0"]),
    ):
        infos = envs.reset(options={"mode": Mode.HARD})[1]
        assert infos["same"][0] and infos["mode"][0] is Mode.HARD
        try:
            call()
        except zmqvec.EnvError as error:
            assert all(word in str(error) for word in words), error
            assert isinstance(error, Jam) == (error.remote_type == "Jam")
        else:
            raise AssertionError(words)
"""


@pytest.mark.parametrize("inherit", [False, True])
def test_a_script_keeps_its_classes_its_source_and_its_output(tmp_path, inherit):
    (tmp_path / "noisy.py").write_text(
        "import logging; logger = logging.getLogger('noisy'); logger.addHandler(logging.StreamHandler())"
    )
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "train.py", str(inherit)]
    environ = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environ)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("started\n"), done.stdout.count("at exit\n")) == (1, 1)
    assert sorted(done.stderr.splitlines()) == ["root: said once"] * 3 + ["said once"] * 3


OWNER = """
import atexit, gc, multiprocessing.util, os, signal, sys
import gymnasium as gym, zmqvec

caller = os.getpid()

class Resource:
    def __init__(self, name):
        self.name = name
    def use(self, *_):
        if os.getpid() != caller:
            os.write(1, f"a fork ended the caller's {self.name}\\n".encode())
    __del__ = use

def make():
    atexit.register(print, "the env's own hook", end="")
    return gym.make("CartPole-v1")

def litter():
    circle = Resource("garbage")
    circle.itself = circle

atexit.register(Resource("exit hook").use, Resource("argument"))
multiprocessing.util.Finalize(None, Resource("finalizer").use, exitpriority=0)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
    signal.signal(number, Resource(number.name).use)
os.register_at_fork(before=lambda: os.getpid() == caller and (gc.collect(), litter()))
os.register_at_fork(after_in_child=lambda: [[] for _ in range(10_000)])  # Enough to start a collection.

with zmqvec.make_vec([make], inherit=True) as envs:
    envs.reset()
assert gc.isenabled()
"""


def test_the_copy_runs_no_destructor_or_exit_hook_of_the_callers():
    environ = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", OWNER]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environ)
    assert (done.returncode, done.stdout.strip()) == (0, "the env's own hook"), done.stderr


def test_inherit_starts_every_runner_from_one_copy_of_the_caller(monkeypatch):
    before = set(psutil.Process().children(recursive=True))
    lock, queue = threading.Lock(), multiprocessing.get_context("fork").Queue()
    queue.put("the feeder thread runs")
    queue.get(timeout=30)

    def make():
        with lock:
            queue.put((FLAGS["level"], np.random.rand()))
        return Doer()

    monkeypatch.setitem(FLAGS, "level", 7)
    np.random.seed(3)
    with zmqvec.make_vec([make], inherit=True, on_failure="restart") as envs:
        FLAGS["level"], expected = 8, (7, np.random.rand())
        assert queue.get(timeout=30) == expected
        for generations in range(3):  # The runner, the forkserver and the private worker.
            envs.reset()
            with queue._wlock:  # A runner that died holding this would block the queue for good.
                runner = runner_of(envs)
                kill([runner, *runner.parents()][generations])
                wait_until(lambda: ended(runner.pid))  # noqa: B023
            envs.step([0])
            assert queue.get(timeout=30) == expected
    assert set(psutil.Process().children(recursive=True)) <= before


def test_the_copy_holds_no_other_vector_env_open(open_envs):
    others = [open_envs("Counter", path) for path in ("direct", "tcp")]
    ports = {int(row["worker"].rpartition(":")[2]) for row in others[0].stats()}
    first = zmqvec.make_vec([Doer], inherit=True)
    family = [runner_of(first), *runner_of(first).parents()[:3]]
    for each in (first, *others):
        each.reset()
    with zmqvec.make_vec([Doer], inherit=True) as envs:
        copy = runner_of(envs).parents()[2]
        assert not [each for each in copy.net_connections("tcp") if each.raddr and each.raddr.port in ports]
        assert not [name for name in open_files(copy.pid).values() if "zmqvec" in name]
        first.close()
        assert all(ended(each.pid) for each in family)
        for each in others:
            each.step(np.ones(5, int))


@pytest.mark.parametrize("context", ["fork", multiprocessing.get_context("fork")])
def test_asking_for_fork_gives_one_warning(context):
    with user_warnings() as caught:
        zmqvec.make_vec([Doer], context=context, inherit=True).close()
        with pytest.raises(TypeError):
            zmqvec.make_vec([0], context=context)
    (warning,) = caught
    assert "inherit=True" in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("inherit", [False, True])
def test_each_env_gets_a_copy_of_its_arguments_whatever_their_size(inherit):
    table, rows = [0] * (1 << 18), [np.zeros(999) for _ in range(200)]
    factories = [lambda extra: Doer((table, rows, extra)) for _ in range(2)]
    with zmqvec.make_vec(factories, processes=1, env_kwargs={"extra": table}, inherit=inherit) as envs:
        first, second = envs.call("do", lambda env: [*map(id, env.value)])
    assert not {*first} & {*second}


@pytest.mark.parametrize(
    ("order", "rows", "inherit"), [("C", 512, False), ("F", 4096, False), ("C", 4096, True)]
)
def test_an_env_that_writes_into_a_large_array_changes_no_other_envs(order, rows, inherit):
    def write(env):
        held, again, given = env.value
        held[1, 2] += 1
        given[1, 2] += 10
        return [again[1, 2], given[1, 2], held[-1, 0], np.isfortran(held)]

    table = np.arange(rows * 512).reshape(rows, 512).copy(order)
    factories = [lambda extra: Doer((table, table, extra))] * 3
    with zmqvec.make_vec(factories, processes=1, env_kwargs={"extra": table}, inherit=inherit) as envs:
        assert envs.call("do", write) == ([515, 524, (rows - 1) * 512, order == "F"],) * 3
    assert table[1, 2] == 514


@pytest.mark.parametrize("inherit", [False, True])
def test_factories_that_return_one_large_env_get_a_copy_each(inherit):
    env = Doer([np.zeros(999) for _ in range(200)])
    with zmqvec.make_vec([lambda: gym.Wrapper(env)] * 3, processes=1, inherit=inherit) as envs:
        assert envs.call("do", lambda env: env.value.append(0) or len(env.value)) == (201,) * 3


def test_orphans_are_reaped_and_an_env_can_wait_for_its_own_children():
    def start(env):
        env.child = subprocess.Popen(["sh", "-c", "exit 7"])
        os.system("true &")
        return int(
            subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
        ), env.child.pid

    with zmqvec.make_vec([Doer] * 2, processes=2, inherit=True, on_failure="restart") as envs:
        (daemon, _), (other_daemon, child) = envs.call("do", start)
        forkserver = runner_of(envs).parent()
        kill(runner_of(envs))
        wait_until(lambda: ended(daemon))
        wait_until(
            lambda: (
                {each.pid for each in forkserver.children(True)}
                == {envs.stats()[1]["pid"], other_daemon, child}
            )
        )
        assert not ended(other_daemon)
        assert envs.call("do", lambda env: env.child.wait(), env_ids=[1]) == (7,)
    assert ended(other_daemon)


@pytest.mark.parametrize("name", ["t", "é" * 45])
def test_recovery_needs_no_particular_temporary_folder(tmp_path_factory, monkeypatch, name):
    folder = tmp_path_factory.mktemp("t") / name
    folder.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with zmqvec.make_vec([Doer], on_failure="restart", inherit=True) as envs:
        envs.reset()
        shutil.rmtree(own := Path(envs.stats()[0]["worker"].removeprefix("ipc://")).parent)
        os.kill(envs.stats()[0]["pid"], signal.SIGKILL)
        envs.step([0])
        assert envs.stats()[0]["restarts"] == 1
    assert not own.exists()
