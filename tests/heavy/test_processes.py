"""However a trainer, a worker or an env ends, nothing is left behind; and nothing is taken away too soon."""

import contextlib
import gc
import os
import select
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import zmqvec
from tests.support.faulty_envs import WALK, Trap, ended
from tests.support.workers import ROOT, Worker, wait_until
from zmqvec import EnvError, RefusedError, WorkerLostError, WorkerTimeoutError

FLAGS = ("--allow-kwarg", "all", "--allow-attr", "all")
LEASE = 1.0
ONES = np.ones(2, np.int64)


@pytest.fixture(scope="module")
def worker():
    with Worker(WALK, *FLAGS, "--lease", LEASE, "--max-envs", 2) as worker:
        yield worker


@pytest.fixture
def trap(tmp_path):
    return Trap(tmp_path / "trap")


def descendants(pid=None):
    return {each.pid for each in psutil.Process(pid).children(recursive=True)}


def wait_for_end(pids):
    assert pids
    wait_until(lambda: all(map(ended, pids)), f"the processes {pids} to end")


@contextlib.contextmanager
def trainer(code, **environ):
    """Run a script in a process group of its own, as a shell does, and yield it once it prints a line."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-u", "-c", code]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environ, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            assert select.select([process.stdout], [], [], 60)[0]
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("kind", "error", "text"),
    [
        ("raise", EnvError, "env 1: .*ValueError: the solver diverged"),
        ("abort", WorkerLostError, "(?s)SIGABRT.*contact buffer overflow"),
        ("hang", WorkerTimeoutError, "open_timeout"),
    ],
)
def test_a_constructor_that_fails_gives_its_error_and_leaves_nothing_running(worker, trap, kind, error, text):
    trap.set(kind, step=0)
    options = {"processes": 2, "on_failure": "replay", "open_timeout": 1 if kind == "hang" else 60}
    with pytest.raises(error, match=text):
        zmqvec.connect(
            worker.address, env_kwargs=[{"children": True}, {"children": True, "trap": trap.path}], **options
        )
    wait_until(lambda: len(descendants(worker.pid)) == 1, "all but the forkserver to end")


def test_a_private_worker_ends_with_a_constructor_that_raises(trap):
    before = descendants()
    trap.set("raise", step=0)
    with pytest.raises(ValueError, match="the solver diverged"):
        zmqvec.make_vec(WALK, 2, env_kwargs={"children": True, "trap": trap.path})
    assert descendants() <= before


def test_an_env_may_start_processes_and_they_end_at_close():
    before = descendants()
    with zmqvec.make_vec(WALK, 2, env_kwargs={"children": True}) as envs:
        started = descendants() - before
        assert {pid for pids in envs.get_attr("child_pids") for pid in pids} < started
    assert all(map(ended, started))


@pytest.mark.parametrize("chosen", [None, "2"])
def test_a_runner_has_one_math_thread_unless_the_user_chose(monkeypatch, chosen):
    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        monkeypatch.delenv(name)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    # A runner of this process would import the packages whose ids other tests have registered, and each
    # copy of BLAS among those has threads of its own.
    code = f"import zmqvec; print(*zmqvec.make_vec({WALK!r}, 1).call('math_threads')[0])"
    threads, variable = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, timeout=60).split()
    assert variable.decode() == (chosen or "1")
    assert int(threads) == min(int(variable), len(os.sched_getaffinity(0)))


@pytest.mark.parametrize("how", ["interrupted", "raises", "killed"])
def test_a_trainer_that_ends_badly_leaves_no_process_and_no_file(tmp_path_factory, trap, how):
    folder = tmp_path_factory.mktemp("tmp")
    trap.set("hang", step=1)
    code = f"""
import signal, zmqvec
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
kwargs = dict(size=20_000, children=True, trap={trap.path!r})
# At its exit it waits for the step until this timeout.
envs = zmqvec.make_vec({WALK!r}, 2, env_kwargs=kwargs, timeout=4, reset_timeout=60)
envs.reset()
envs.step_async([1, 1])
print("stepping")
if input() == "raises":
    raise RuntimeError("the loss is NaN")
envs.step_wait()
"""
    with trainer(code, TMPDIR=str(folder)) as process:
        wait_until(trap.sprung)
        started = descendants(process.pid)
        assert any(folder.iterdir())
        assert not any("/dev/shm" in each.path for each in psutil.Process(process.pid).memory_maps())
        print(how, file=process.stdin, flush=True)
        if how != "raises":
            os.killpg(process.pid, signal.SIGINT if how == "interrupted" else signal.SIGKILL)
        errors = process.communicate(timeout=30)[1]
    assert process.returncode == {"interrupted": -signal.SIGINT, "raises": 1, "killed": -signal.SIGKILL}[how]
    assert errors.count("Traceback") == (how != "killed"), errors
    wait_for_end(started)
    assert not any(folder.iterdir())


def test_a_private_worker_that_is_killed_is_started_again():
    before = {each.pid for each in psutil.Process().children()}
    with zmqvec.make_vec(WALK, 2, on_failure="replay", env_kwargs={"length": 9}) as envs:
        envs.reset()
        envs.step(ONES)
        (private,) = [each for each in psutil.Process().children() if each.pid not in before]
        started = descendants(private.pid)
        private.kill()
        wait_for_end(started)
        assert envs.step(ONES)[0][:, 0].tolist() == [2, 2]


def test_a_killed_worker_leaves_no_process_and_its_port_serves_again_at_once(trap):
    with Worker(WALK, *FLAGS) as worker:
        with zmqvec.connect(worker.address, 2, env_kwargs={"children": True, "trap": trap.path}) as envs:
            envs.reset()
            trap.set("hang", step=1)
            envs.send(ONES)
            wait_until(trap.sprung)
            started = descendants(worker.pid)
            worker.kill()
            worker.start()
            wait_for_end(started)
        with pytest.raises(AssertionError, match="the port is taken"):
            Worker(WALK, bind=worker.address)
        with zmqvec.connect(worker.address, 2) as envs:
            envs.reset()


def test_on_sigterm_a_worker_finishes_its_steps_takes_no_batch_and_closes_its_envs(tmp_path):
    closed, traps = tmp_path / "closed", [Trap(tmp_path / name) for name in ("direct", "tcp")]
    with Worker(WALK, *FLAGS, "--grace", 60) as worker, contextlib.ExitStack() as stack:
        clients = []
        for trap, direct in zip(traps, (True, False), strict=True):
            kwargs = {"trap": trap.path, "closed": str(closed)}
            envs = stack.enter_context(
                zmqvec.connect(worker.address, 2, processes=1, direct=direct, env_kwargs=kwargs)
            )
            envs.reset()
            trap.set("wait", step=1)
            envs.step_async(ONES)
            wait_until(trap.sprung)
            clients.append(envs)
        worker.process.terminate()
        wait_until(lambda: "shutting down" in worker.log)
        with pytest.raises(WorkerLostError, match="shutting down"):
            zmqvec.connect(worker.address, 1)
        for trap in traps:
            trap.release()
        assert worker.process.wait(30) == 0
        assert len(closed.read_text().split()) == 4
        for envs in clients:
            assert envs.step_wait()[0][:, 0].tolist() == [1, 1]
            with pytest.raises(WorkerLostError, match="shutting down"):
                envs.step(ONES)


def test_on_sigterm_a_hung_env_gets_only_the_grace_period(trap):
    with (
        Worker(WALK, *FLAGS, "--grace", 0.2) as worker,
        zmqvec.connect(worker.address, 2, env_kwargs={"children": True, "trap": trap.path}) as envs,
    ):
        envs.reset()
        trap.set("hang", step=1)
        envs.send(ONES)
        wait_until(trap.sprung)
        started = descendants(worker.pid)
        assert worker.stop() == 0
        assert all(map(ended, started))


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])
def test_a_killed_clients_envs_are_reclaimed(worker, direct):
    code = f"import zmqvec; envs = zmqvec.connect({worker.address!r}, 2, direct={direct}); print(1); input()"
    before = descendants(worker.pid)
    with trainer(code):
        runners = descendants(worker.pid) - before
    with zmqvec.connect(worker.address, 2, wait=30) as envs:
        envs.reset()
    wait_for_end(runners)


def test_a_learner_that_pauses_beyond_its_lease_keeps_its_envs():
    with (
        Worker(WALK, "--lease", 2 * LEASE, "--max-envs", 2) as worker,
        zmqvec.connect(worker.address, 2) as envs,
    ):
        envs.reset()
        with pytest.raises(RefusedError, match="in use"):
            zmqvec.connect(worker.address, 2, wait=3 * LEASE)
        assert envs.step(ONES)[0][:, 0].tolist() == [1, 1]


def test_a_learner_stopped_in_a_debugger_keeps_envs_that_no_one_needs(worker):
    code = f"""
import zmqvec
with zmqvec.connect({worker.address!r}, 2, direct=False) as envs:
    envs.reset()
    input("paused\\n")
    print(envs.step([1, 1])[0][:, 0].tolist())
"""
    with trainer(code) as process:
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.5 * LEASE)
        process.send_signal(signal.SIGCONT)
        assert process.communicate("\n", timeout=30) == ("[1.0, 1.0]\n", "")


def test_200_cycles_of_open_and_close_leave_both_sides_flat(worker):
    def cycle(count):
        for number in range(count):
            options = {"direct": number % 2 == 0, "on_failure": "replay", "env_kwargs": {"size": 20_000}}
            with zmqvec.connect(worker.address, 2, processes=1, **options) as envs:
                envs.reset()
                envs.step(ONES)
            if number % 10 == 9:
                gc.collect()  # Or the allocator keeps what the garbage once took.

    def counts():
        return [(each.num_fds(), each.num_threads(), len(each.children())) for each in watched]

    cycle(10)
    server = psutil.Process(worker.pid)
    watched = [psutil.Process(), server, *server.children()]
    before, memory = counts(), [each.memory_info().rss for each in watched]
    cycle(200)
    wait_until(lambda: (np.array(counts()) <= before).all(), f"the counts to be back at {before}")
    for process, rss in zip(watched, memory, strict=True):
        assert process.memory_info().rss - rss < 16 << 20  # One observation kept per cycle would be 64 MB.
