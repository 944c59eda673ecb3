"""What each failure looks like to the caller, with real workers. test_schedules.py has the schedules."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import zmqvec
from tests.support.faulty_envs import WALK, Trap, Walk, ended
from tests.support.proxy import Proxy
from tests.support.workers import Worker, wait_until
from zmqvec import EnvError, WorkerLostError, WorkerTimeoutError
from zmqvec.client.results import ResultBuilder

FLAGS = ("--allow-kwarg", "all", "--allow-attr", "all")
ONES = np.ones(4, np.int64)

both_paths = pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])


@pytest.fixture(scope="module")
def worker():
    with Worker(WALK, *FLAGS) as worker:
        yield worker


@pytest.fixture
def trap(tmp_path):
    return Trap(tmp_path / "trap")


@pytest.fixture
def walks(stack, trap, errors_wait_for_all):
    """Return a function that opens and resets four Walks in two batches, and their reference.

    Env 3 has the trap. Episodes are long, unless `length` is None.
    """

    def walks(workers, length=1000, env=None, **options):
        kwargs = [{"length": length, **(env or {})} for _ in range(4)]
        kwargs[3]["trap"] = trap.path
        options = {"processes": 2, "reset_timeout": 60, "connect_timeout": 60} | options
        envs = stack.enter_context(zmqvec.connect(workers, env_kwargs=kwargs, **options))
        mode = envs.metadata["autoreset_mode"]
        reference = SyncVectorEnv([lambda: Walk((env or {}).get("size", 2), length)] * 4, autoreset_mode=mode)
        np.testing.assert_equal(envs.reset(seed=0), reference.reset(seed=0))
        return envs, reference

    return walks


def start_workers(stack, *arguments):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda each: stack.enter_context(Worker(*each, *FLAGS)), arguments))


def agree(envs, reference, steps=3):
    for _ in range(steps):
        np.testing.assert_equal(envs.step(ONES), reference.step(ONES))


def column(envs, key):
    return [row[key] for row in envs.stats()]


def kill_runner(envs, batch=1):
    os.kill(pid := column(envs, "pid")[batch], signal.SIGKILL)
    wait_until(lambda: ended(pid))


@contextlib.contextmanager
def meanwhile(condition, action):
    """Do `action` in another thread, once the condition holds."""
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(lambda: (wait_until(condition), action()))
        yield
        done.result()


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


# One step.


@pytest.fixture(params=[(True, 2), (True, 4096), (False, 2)], ids=["direct", "direct, in a block", "tcp"])
def stepping(request, worker, walks):
    """As `walks`, after three steps, so that all caches are filled."""

    def stepping(address=worker.address, **options):
        direct, size = request.param
        envs, reference = walks(address, direct=direct, env={"size": size}, **options)
        agree(envs, reference)
        return envs, reference

    return stepping


def test_a_step_may_be_slow(stepping, trap):
    envs, reference = stepping(timeout=1)
    trap.set("wait", step=4)
    with pytest.raises(WorkerTimeoutError) as caught:
        envs.step(ONES)
    assert caught.value.env_ids == (2, 3)
    trap.release()
    np.testing.assert_equal(envs.step_wait(60), reference.step(ONES))
    agree(envs, reference)
    assert column(envs, "steps") == [14, 14]


@pytest.mark.parametrize("fault", ["raise", "abort", 0, 1])
def test_a_step_is_replayed(stepping, trap, fault):
    envs, reference = stepping(on_failure="replay")
    agree(envs, reference)
    if isinstance(fault, int):
        kill_runner(envs, fault)
    else:
        trap.set(fault, step=7)
    agree(envs, reference)
    assert (sum(column(envs, "restarts")), sum(column(envs, "replayed"))) == (1, 2)


@both_paths
def test_a_step_returns_although_a_batch_that_answered_it_is_gone(walks, stack, trap, direct):
    worker = stack.enter_context(Worker(WALK, *FLAGS))
    envs, reference = walks(worker.address, direct=direct)
    agree(envs, reference)
    trap.set("wait", step=4)

    def drain():
        wait_until(lambda: column(envs, "steps")[0] == 8)
        worker.process.terminate()
        wait_until(lambda: envs._client.batches[0].error and envs._client.links.all_closed())
        trap.release()

    with meanwhile(trap.sprung, drain):
        agree(envs, reference, steps=1)


def test_a_restart_after_steps_repeats_the_last_observation(stepping):
    envs, _ = stepping(on_failure="restart")
    obs = envs.step(ONES)[0]
    last, obs[:] = obs.copy(), 0
    kill_runner(envs)
    obs, _, _, truncations, _ = envs.step(ONES)
    assert truncations.tolist() == [False, False, True, True]
    np.testing.assert_equal(obs[2:], last[2:])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_step_resumes_after_a_signal(stepping, trap, stack, number):
    def give_up(*_):
        raise TimeoutError

    envs, reference = stepping()
    stack.callback(signal.signal, number, signal.signal(number, give_up))
    trap.set("wait", step=4)
    interrupt = partial(signal.pthread_kill, threading.main_thread().ident, number)
    with meanwhile(trap.sprung, interrupt), pytest.raises(TimeoutError):
        envs.step(ONES)
    trap.release()
    np.testing.assert_equal(envs.step_wait(), reference.step(ONES))
    agree(envs, reference)


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGTERM])
@pytest.mark.parametrize("moment", ["send", "on_reply"])
def test_a_handler_that_raises_in_mid_step_loses_no_reply(stepping, stack, number, moment):
    def stop(*_):
        raise SystemExit

    def signal_there(frame, *_):
        if frame.f_code.co_name == moment and not sent:
            sent.append(signal.raise_signal(number))

    (envs, reference), sent = stepping(), []
    stack.callback(signal.signal, number, signal.signal(number, stop))
    stack.callback(sys.setprofile, None)
    with pytest.raises(SystemExit):
        sys.setprofile(signal_there)
        envs.step(ONES)
    sys.setprofile(None)
    np.testing.assert_equal(envs.step_wait(30), reference.step(ONES))
    agree(envs, reference)


def test_a_handler_may_call_the_env_and_set_another_handler(stepping, trap, ctrl_c):
    def first_press(*_):
        with pytest.raises(AlreadyPendingCallError):
            envs.get_attr("length")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        trap.release()

    envs, reference = stepping()
    signal.signal(signal.SIGINT, first_press)
    trap.set("wait", step=4)
    with meanwhile(trap.sprung, ctrl_c):
        np.testing.assert_equal(envs.step(ONES), reference.step(ONES))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_step_meets_its_deadline_under_a_stream_of_signals(stepping, trap, stack):
    envs, _ = stepping(timeout=1)
    stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, lambda *_: None))
    stop, main = threading.Event(), threading.main_thread().ident

    def pester():
        while not stop.wait(0.001):
            signal.pthread_kill(main, signal.SIGUSR1)

    stack.enter_context(ThreadPoolExecutor(1)).submit(pester)
    stack.callback(stop.set)
    trap.set("wait", step=4)
    with pytest.raises(WorkerTimeoutError):
        envs.step(ONES)
    trap.release()


def test_ctrl_c_at_the_very_end_of_a_step_loses_nothing(stepping, ctrl_c, monkeypatch):
    (envs, reference), results_of = stepping(), ResultBuilder.of
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "zmqvec.client.results.ResultBuilder.of", lambda *args: (ctrl_c(), results_of(*args))[1]
        )
        envs.step(ONES)
    np.testing.assert_equal(envs.step_wait(), reference.step(ONES))
    agree(envs, reference)


def test_steps_never_change_what_the_caller_keeps(stepping):
    envs, reference = stepping()
    kept = [envs.step(ONES) for _ in range(30)]
    np.testing.assert_equal(kept, [reference.step(ONES) for _ in range(30)])


def test_other_calls_keep_their_order_among_steps(stepping):
    envs, reference = stepping()
    envs.step_async(ONES)
    with pytest.raises(AlreadyPendingCallError):
        envs.step(ONES)
    np.testing.assert_equal(envs.step_wait(), reference.step(ONES))
    agree(envs, reference)
    envs.close()
    with pytest.raises(ClosedEnvironmentError):
        envs.step(ONES)


def test_a_forked_child_cannot_take_a_step(stepping):
    envs, reference = stepping()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        pid = os.fork()
    if pid == 0:
        try:
            envs.step(ONES)
        except zmqvec.ZmqVecError as error:
            os._exit("after the fork" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    agree(envs, reference)


# Connections.


@pytest.mark.parametrize("fault", ["request", "reply", "cut"])
def test_a_step_heals_and_runs_once(worker, walks, stack, trap, fault):
    proxy = stack.enter_context(Proxy(worker.address))
    envs, reference = walks(proxy.address, direct=False)
    if fault == "cut":
        trap.set("wait", step=1)
        with meanwhile(trap.sprung, lambda: (proxy.cut(), trap.release())):
            agree(envs, reference)
    else:
        proxy.silence(requests=fault == "request", replies=fault == "reply")
        agree(envs, reference)
        assert proxy.requests.dropped + proxy.replies.dropped
    assert column(envs, "restarts") == [0, 0]


@pytest.mark.parametrize("lost", ["requests", "replies"])
def test_open_and_close_heal_and_run_once(worker, walks, stack, tmp_path, lost):
    proxy = stack.enter_context(Proxy(worker.address))
    wire, closed = getattr(proxy, lost), tmp_path / "closed"
    envs, reference = walks(proxy.address, env={"closed": str(closed)}, direct=False)
    kill_runner(envs)
    with pytest.raises(WorkerLostError):
        envs.step(ONES)
    envs.recv(2)
    runners = {each.pid for each in psutil.Process(worker.pid).children(recursive=True)}
    proxy.silence(requests=lost == "requests", replies=lost == "replies")
    np.testing.assert_equal(envs.reset(seed=1, env_ids=[2, 3])[0], reference.reset(seed=1)[0][2:])
    pids = column(envs, "pid")
    assert {each.pid for each in psutil.Process(worker.pid).children(recursive=True)} - runners == {pids[1]}
    assert (dropped := wire.dropped)
    proxy.silence(requests=lost == "requests", replies=lost == "replies")
    envs.close()
    assert wire.dropped > dropped
    assert sorted(map(int, closed.read_text().split())) == sorted(2 * pids)


# Recovery.


@both_paths
@pytest.mark.parametrize("mode", [*AutoresetMode, "freeze"])
def test_restart_flags_the_lost_episodes_and_touches_no_other(worker, walks, direct, mode):
    envs, reference = walks(worker.address, on_failure="restart", direct=direct, autoreset_mode=mode)
    last = envs.step(ONES)[0]
    reference.step(ONES)
    kill_runner(envs)
    obs, rewards, terminations, truncations, infos = envs.step(ONES)
    np.testing.assert_equal(obs[:2], reference.step(ONES)[0][:2])
    assert truncations.tolist() == infos["worker_failure"].tolist() == [False, False, True, True]
    assert not terminations.any() and not rewards[2:].any()
    final = np.stack(infos["final_obs"][2:]) if mode == AutoresetMode.SAME_STEP else obs[2:]
    np.testing.assert_equal(final, last[2:])
    if mode == AutoresetMode.DISABLED:
        with pytest.raises(ResetNeeded):
            envs.step(ONES)
    elif mode == "freeze":
        assert envs.step(ONES)[4]["frozen"].tolist() == [False, False, True, True]
    elif mode == AutoresetMode.NEXT_STEP:
        obs = envs.step(ONES)[0]
    if mode in (AutoresetMode.DISABLED, "freeze"):
        obs = envs.reset(options={"reset_mask": truncations})[0]
    assert obs[2:, 0].tolist() == [0, 0]
    assert not np.isin(obs[2:, 1], reference.reset(seed=0)[0]).any(), "the old seeds were used again"
    assert (column(envs, "restarts"), column(envs, "truncated")) == ([0, 1], [0, 2])


@both_paths
@pytest.mark.parametrize("mode", [*AutoresetMode, "freeze"])
def test_replay_is_exact_with_subsets_and_first_ready_stepping(worker, walks, direct, mode):
    envs, _ = walks(worker.address, None, on_failure="replay", direct=direct, autoreset_mode=mode)
    twins = [SyncVectorEnv([Walk], autoreset_mode=envs.metadata["autoreset_mode"]) for _ in range(4)]
    for seed, twin in enumerate(twins):
        twin.reset(seed=seed)
    rng = np.random.default_rng(0)
    for turn in range(30):
        if turn % 10 == 9:
            kill_runner(envs, turn % 4 // 2)
        ids, actions = rng.permutation(4)[:3], rng.integers(3, size=4)
        if turn % 2:
            envs.send(actions[ids], ids)
            *results, _, ids = envs.recv(3)
        else:
            *results, _ = envs.step(actions[ids], env_ids=ids)
        for env, *result in zip(ids, *results, strict=True):
            np.testing.assert_equal(result, [each[0] for each in twins[env].step(actions[[env]])[:4]])
            if result[2] and envs.metadata["autoreset_mode"] == AutoresetMode.DISABLED:
                np.testing.assert_equal(envs.reset(env_ids=[env])[0], twins[env].reset()[0])
    assert (column(envs, "restarts"), column(envs, "truncated")) == ([2, 1], [0, 0])


@both_paths
@pytest.mark.parametrize("kind", ["raise", "abort"])
def test_a_recovery_is_logged_once_and_counted(worker, walks, trap, caplog, direct, kind):
    envs, reference = walks(worker.address, on_failure="replay", direct=direct)
    trap.set(kind, step=2)
    agree(envs, reference)
    (message,) = caplog.messages
    assert message.startswith("envs 2-3 recovered with 2 episodes replayed, 0 truncated")
    assert {"raise": "the solver diverged", "abort": "SIGABRT"}[kind] in message
    assert (column(envs, "restarts"), column(envs, "replayed")) == ([0, 1], [0, 2])


def test_an_env_that_cannot_be_replayed_is_truncated(worker, walks):
    envs, _ = walks(worker.address, env={"noisy": True}, on_failure="replay")
    last = envs.step(ONES)[0]
    kill_runner(envs)
    obs, _, _, truncations, infos = envs.step(ONES)
    assert truncations.tolist() == infos["worker_failure"].tolist() == [False, False, True, True]
    np.testing.assert_equal(obs[2:], last[2:])
    assert (column(envs, "replayed"), column(envs, "truncated")) == ([0, 0], [0, 2])


def test_attributes_are_set_again_and_later_episodes_replay(worker, walks):
    envs, reference = walks(worker.address, on_failure="replay")
    for each in (envs, reference):
        each.set_attr("gain", [1.0, 2.0, 3.0, 4.0])
        each.reset()
    for _ in range(2):
        np.testing.assert_equal(envs.step(2 * ONES), reference.step(2 * ONES))
        kill_runner(envs)
    assert envs.get_attr("gain") == (1.0, 2.0, 3.0, 4.0)
    agree(envs, reference)


def test_a_spent_budget_raises_with_the_history_and_a_reset_starts_over(worker, walks, trap):
    envs, reference = walks(worker.address, on_failure="replay", max_restarts=2)
    kill_runner(envs)
    trap.set("raise", step=2)
    agree(envs, reference, 2)
    trap.set("abort", step=3)
    with pytest.raises(WorkerLostError, match=r"(?s)max_restarts=2.*SIGKILL.*diverged.*SIGABRT") as caught:
        envs.step(ONES)
    assert caught.value.env_ids == (2, 3)
    np.testing.assert_equal(envs.reset(seed=1), reference.reset(seed=1))
    agree(envs, reference)


@both_paths
def test_a_recovery_does_not_block_recv_for_the_others(worker, walks, trap, direct):
    envs, reference = walks(worker.address, on_failure="replay", direct=direct)
    trap.set("wait", step=0)
    kill_runner(envs)
    envs.send(ONES[2:], [2, 3])
    steps, deadline = 0, time.monotonic() + 60
    while steps < 10 and time.monotonic() < deadline:
        envs.send(ONES[:2], [0, 1])
        assert envs.recv()[5].tolist() == [0, 1]
        steps += trap.sprung()
    assert steps == 10
    trap.release()
    np.testing.assert_equal(envs.recv()[0], reference.step(ONES)[0][2:])


@both_paths
def test_a_hung_runner_is_killed_with_its_children(worker, walks, trap, direct):
    envs, reference = walks(worker.address, env={"children": True}, direct=direct)
    pids = [column(envs, "pid")[1], *envs.get_attr("child_pids")[3]]
    trap.set("hang", step=1)
    envs.step_async(ONES)
    wait_until(trap.sprung)
    with pytest.raises(WorkerTimeoutError):
        envs.step_wait(0.05)
    np.testing.assert_equal(envs.reset(seed=1), reference.reset(seed=1))
    wait_until(lambda: all(map(ended, pids)))
    agree(envs, reference)


def test_a_late_write_reaches_nothing_that_the_caller_holds(worker, stack, walks, trap):
    """The hung runner's worker is stopped, so nothing kills it, and it finishes its step long after."""
    (home,) = start_workers(stack, [WALK])
    remotes = [worker.address, zmqvec.Remote(home.address, timeout=2)]
    envs, reference = walks(remotes, env={"size": 20_000}, on_failure="replay", processes=1, num_envs=4)
    assert column(envs, "path") == ["direct", "direct"]
    late = column(envs, "pid")[1]
    home.process.send_signal(signal.SIGSTOP)
    trap.set("wait", step=1)
    with meanwhile(trap.sprung, lambda: (os.kill(late, signal.SIGSTOP), trap.release())):
        agree(envs, reference, 1)
    held = [(envs.step(ONES)[0], reference.step(ONES)[0]) for _ in range(20)]
    descriptors = psutil.Process(late).num_fds()
    os.kill(late, signal.SIGCONT)
    wait_until(lambda: psutil.Process(late).num_fds() < descriptors, "it to answer and hang up")
    for ours, expected in held:
        np.testing.assert_equal(ours, expected)
    home.process.send_signal(signal.SIGCONT)
    wait_until(lambda: ended(late))
    agree(envs, reference)


# Moving.


@both_paths
def test_a_rolling_restart_costs_nothing(stack, walks, trap, direct):
    workers = start_workers(stack, [WALK], [WALK])
    proxies = [stack.enter_context(Proxy(each.address)) for each in workers]
    addresses = [proxy.address for proxy in proxies]
    envs, reference = walks(addresses, processes=1, direct=direct, on_failure="replay", max_restarts=0)
    agree(envs, reference)
    trap.set("wait", step=4)
    with meanwhile(trap.sprung, lambda: (begin_shutdown(workers[1], proxies[1]), trap.release())):
        agree(envs, reference, 1)
    assert workers[1].process.wait(30) == 0
    agree(envs, reference)
    assert column(envs, "worker") == [addresses[0]] * 2
    proxies[1].target = stack.enter_context(Worker(WALK, *FLAGS)).address
    proxies[1].accept()
    begin_shutdown(workers[0], proxies[0])
    assert workers[0].process.wait(30) == 0
    agree(envs, reference)
    assert column(envs, "worker") == [addresses[1]] * 2
    assert column(envs, "env_ids") == [[0, 1], [2, 3]]


def begin_shutdown(worker, proxy):
    proxy.refuse()  # Its port may soon go to anyone.
    worker.process.terminate()
    wait_until(lambda: "shutting down" in worker.log)


def test_a_name_is_resolved_again(worker, stack, walks, monkeypatch):
    proxy = stack.enter_context(Proxy(worker.address))
    stack.enter_context(Worker(WALK, *FLAGS, bind=f"tcp://127.0.0.2:{proxy.port}"))
    hosts, look_up = {"sims.test": "127.0.0.1"}, socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: look_up(hosts.get(host, host), *a, **k))
    envs, reference = walks(f"sims.test:{proxy.port}", direct=False, on_failure="replay")
    agree(envs, reference)
    hosts["sims.test"] = "127.0.0.2"
    proxy.refuse()
    proxy.cut()
    agree(envs, reference)
    assert column(envs, "worker") == [f"tcp://127.0.0.2:{proxy.port}"] * 2


def test_a_batch_passes_over_a_home_that_cannot_take_it(worker, stack, walks):
    (other,) = start_workers(stack, ["CartPole-v1"])
    home = stack.enter_context(Proxy(worker.address))
    far = stack.enter_context(Proxy(worker.address, round_trip=0.1))
    options = {"processes": 1, "direct": False, "on_failure": "replay", "max_restarts": 1}
    envs, reference = walks([home.address, far.address], connect_timeout=10, **options)
    home.target = other.address
    home.cut()
    agree(envs, reference, 1)
    assert column(envs, "worker") == [far.address] * 2


class LastHello(Proxy):
    """Once `armed`, it takes one more connection, like a worker that dies just after its hello."""

    armed = False

    def _forward_one(self):
        accepted = self.accepted
        super()._forward_one()
        if self.armed and self.accepted > accepted:
            self._refuse_until = float("inf")
            self._stop_listening()


def test_a_batch_does_not_wait_for_a_worker_that_went_away_after_its_hello(worker, stack):
    home, spare = stack.enter_context(Proxy(worker.address)), stack.enter_context(LastHello(worker.address))
    options = {"direct": False, "on_failure": "replay", "open_timeout": None, "connect_timeout": 2}
    envs = stack.enter_context(zmqvec.connect([home.address, spare.address], 1, **options))
    assert column(envs, "worker") == [home.address]
    envs.reset()
    spare.armed = True
    home.refuse()
    home.cut()
    envs.step_async(ONES[:1])
    with meanwhile(lambda: column(envs, "worker") == [spare.address], home.accept):
        assert envs.step_wait(20)[0][0, 0] == 1


# Under "raise".


@both_paths
def test_an_env_error_names_its_env_and_keeps_the_other_results(worker, walks, trap, direct):
    envs, reference = walks(worker.address, direct=direct)
    pids = column(envs, "pid")
    trap.set("raise", step=1)
    with pytest.raises(EnvError, match="the solver diverged") as caught:
        envs.step(ONES)
    error = caught.value
    assert (error.env_ids, error.worker, error.remote_type) == ((3,), worker.address, "ValueError")
    assert isinstance(error, ValueError) and "faulty_envs.py" in error.remote_traceback
    obs, *_, ids = envs.recv(3)
    assert ids.tolist() == [0, 1, 2]
    np.testing.assert_equal(obs, reference.step(ONES)[0][:3])
    with pytest.raises(ResetNeeded, match="env 3"):
        envs.step(ONES)
    np.testing.assert_equal(envs.reset(seed=1), reference.reset(seed=1))
    assert column(envs, "pid") == pids


@both_paths
def test_an_abort_gives_the_signal_and_the_last_lines(worker, walks, trap, direct):
    envs, reference = walks(worker.address, direct=direct, timeout=None)
    trap.set("abort", step=1)
    for _ in range(2):
        with pytest.raises(WorkerLostError, match=r"(?s)SIGABRT.*contact buffer overflow") as caught:
            envs.step(ONES)
        assert caught.value.env_ids == (2, 3)
    np.testing.assert_equal(envs.reset(seed=1), reference.reset(seed=1))
    agree(envs, reference)


@both_paths
@pytest.mark.parametrize("then", ["resume", "reset"])
def test_after_a_timeout_the_late_reply_answers_only_its_own_step(worker, walks, trap, direct, then):
    remotes = [worker.address, zmqvec.Remote(worker.address, timeout=0.2)]
    envs, reference = walks(remotes, direct=direct, processes=1)
    trap.set("wait", step=1)
    with pytest.raises(WorkerTimeoutError, match="option timeout") as caught:
        envs.step(ONES)
    assert {2, 3} <= set(caught.value.env_ids)
    with pytest.raises(AlreadyPendingCallError, match="step_wait"):
        envs.step(ONES)
    trap.release()
    if then == "resume":
        np.testing.assert_equal(envs.step_wait(60), reference.step(ONES))
    else:
        np.testing.assert_equal(envs.reset(seed=1), reference.reset(seed=1))
    envs.step_async(ONES)
    np.testing.assert_equal(envs.step_wait(60), reference.step(ONES))


@both_paths
@pytest.mark.parametrize("on_failure", ["raise", "replay"])
@pytest.mark.parametrize("then", ["resume", "reset", "close"])
def test_ctrl_c_in_a_step_leaves_a_usable_env(worker, walks, trap, ctrl_c, direct, on_failure, then):
    envs, reference = walks(worker.address, direct=direct, on_failure=on_failure)
    trap.set("wait", step=1)
    with meanwhile(trap.sprung, ctrl_c), pytest.raises(KeyboardInterrupt):
        envs.step(ONES)
    if then == "close":
        pids = column(envs, "pid")
        with pytest.warns(UserWarning, match="killed without `close`"):
            envs.close(timeout=0.1)
        wait_until(lambda: all(map(ended, pids)))
        return
    trap.release()
    if then == "resume":
        np.testing.assert_equal(envs.step_wait(), reference.step(ONES))
    else:
        np.testing.assert_equal(envs.reset(seed=1), reference.reset(seed=1))
    agree(envs, reference)


def test_a_worker_that_restarts_on_its_port_gives_an_error_and_then_a_reset_works(stack, walks):
    (worker,) = start_workers(stack, [WALK])
    clients = [walks(worker.address, direct=direct) for direct in (True, False)]
    worker.kill()
    worker.start()
    for envs, reference in clients:
        with pytest.raises(WorkerLostError, match=r"restarted|is gone") as caught:
            envs.step(ONES)
        assert caught.value.worker == worker.address
        np.testing.assert_equal(envs.reset(seed=1), reference.reset(seed=1))
        agree(envs, reference)
