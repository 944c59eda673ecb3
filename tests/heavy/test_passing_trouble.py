"""Trouble that passes ends no run: shortages, a key folder out of reach, a frozen worker, odd envs."""

import contextlib
import os
import random
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.faulty_envs import WALK, Walk
from tests.support.links import altered_worker
from tests.support.odd_envs import OwnGenerator, Scenes
from tests.support.operating import Raw, report
from tests.support.shortages import descriptors_taken, limited, little_memory, no_descriptors
from tests.support.workers import Worker, wait_until
from zmqvec import RefusedError, WorkerLostError, ZmqVecError
from zmqvec.recovery import replay
from zmqvec.transport import keys as key_folders
from zmqvec.worker import allowed_keys

LEASE = 1.0


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    key_folders.generate(folder := tmp_path_factory.mktemp("trouble") / "keys")
    return folder


@pytest.fixture(scope="module")
def worker(keys):
    flags = ["--keys", keys, "--lease", LEASE, "--max-envs", 2, "--allow-kwarg", "all"]
    with Worker(f"walk={WALK}", "bulky=tests.support.odd_envs:Bulky", *flags) as worker:
        yield worker
        assert "internal error" not in worker.log


@pytest.fixture
def connect(worker, keys):
    return partial(
        zmqvec.connect, worker.address, 1, env="walk", keys=key_folders.add_client(keys, own_name())
    )


def own_name():
    return os.urandom(4).hex()


def step(envs):
    return envs.step(np.zeros(envs.num_envs, int))


def step_for(envs, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        step(envs)


def kill_runner(envs):
    os.kill(envs.stats()[0]["pid"], signal.SIGKILL)


def states(worker, keys):
    return [row["state"] for row in report(worker, keys)["batches"]]


@contextlib.contextmanager
def frozen(worker):
    worker.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        worker.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("kind", [np.random.RandomState, random.Random])
def test_an_env_with_another_kind_of_generator_is_replayed(kind):
    twin = SyncVectorEnv([partial(OwnGenerator, kind)])
    with zmqvec.make_vec([partial(OwnGenerator, kind)], on_failure="replay") as envs:
        assert envs.reset(seed=1)[0] == twin.reset(seed=1)[0]
        for count in range(14):
            if count in (2, 7):
                kill_runner(envs)
            assert step(envs)[0] == step(twin)[0]


def test_an_env_that_takes_few_seeds_restarts_in_its_scene_with_new_episodes():
    with zmqvec.make_vec([Scenes] * 2, processes=1, on_failure="restart") as envs:
        envs.reset(seed=[3, None])
        before = [step(envs)[0][0, 1] for _ in range(3)]
        kill_runner(envs)
        assert step(envs)[4]["worker_failure"].all()
        obs = step(envs)[0]
        assert obs[:, 0].tolist() == [3, 0] and obs[0, 1] not in before
        assert envs.stats()[0]["restarts"] == 1


def test_leases_are_renewed_again_after_a_time_without_descriptors(worker, keys, connect, caplog):
    with connect() as envs, Raw(worker, keys) as observer:

        def state():
            return observer.ask("status")["status"]["batches"][0]["state"]

        envs.reset()
        assert envs.stats()[0]["path"] == "direct"
        with descriptors_taken() as take:  # A renewal that was under way frees some.
            wait_until(lambda: take() or state() == "expired", "the lease to run out")
            wait_until(lambda: step(envs) and state() == "open", "its steps to count as signs of life")
            wait_until(lambda: take() or state() == "expired", "the lease to run out again")
        wait_until(lambda: state() == "open")
        step(envs)
    assert "ulimit -n" in caplog.text


@pytest.mark.parametrize("direct", [True, False])
def test_a_client_recovers_once_it_has_descriptors_again(connect, direct):
    with connect(on_failure="replay", direct=direct) as envs:
        envs.reset()
        kill_runner(envs)
        with descriptors_taken():
            envs.send([0])
            envs.recv(timeout=0.3)
        wait_until(lambda: envs.recv(timeout=0.1) and envs.stats()[0]["replayed"])


def test_connect_names_the_limit_whichever_descriptor_is_missing(connect):
    connect().close()
    for leave in range(0, 12, 2):
        # A shortage is waited out to the deadline. With enough descriptors, that must not be what ends it.
        timeout = 0.3 if leave < 8 else 30
        with descriptors_taken(leave):
            try:
                with connect(connect_timeout=timeout) as envs:
                    envs.reset()
            except ZmqVecError as error:
                assert "ulimit -n" in str(error)


def test_make_vec_names_the_limit():
    with descriptors_taken(), pytest.raises(ZmqVecError, match="ulimit -n"):
        zmqvec.make_vec(Walk, 1)


def test_a_worker_without_descriptors_goes_on_and_later_starts_the_runner(worker, keys, connect):
    with connect(direct=False) as envs, Raw(worker, keys) as late:
        envs.reset()
        late.ask("hello")
        with no_descriptors(worker.pid):
            late.send("open", env="walk", num_envs=1)
            wait_until(lambda: step(envs) and "ulimit -n" in worker.log)
            step_for(envs, 0.5)
        assert "error" not in late.receive()
        late.ask("close")
        step(envs)


def test_a_runner_that_cannot_be_forked_at_first_is_tried_again(worker, keys, connect):
    (forkserver,) = psutil.Process(worker.pid).children()
    with connect() as envs, Raw(worker, keys) as late:
        envs.reset()
        with no_descriptors(forkserver.pid):
            late.send("open", env="walk", num_envs=1)
            step_for(envs, 0.4)
        assert "error" not in late.receive()
        late.ask("close")


def test_a_worker_opens_batches_with_over_1024_files_open():
    with limited(0, resource.RLIMIT_NOFILE, 2048), contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(os.devnull)).fileno() for _ in range(1100)]
        with Worker(WALK, pass_fds=files) as crowded, zmqvec.connect(crowded.address, 1) as envs:
            envs.reset()
            step(envs)


def test_while_the_key_folder_is_away_only_new_clients_are_refused(worker, keys, connect, tmp_path):
    with connect() as envs:
        envs.reset()
        keys.rename(tmp_path / "away")
        try:
            wait_until(lambda: "No such file" in worker.log)
            with pytest.raises(RefusedError, match="cannot read this client's key"):
                connect(keys=tmp_path / "away" / connect.keywords["keys"].relative_to(keys))
            step_for(envs, 1)
        finally:
            (tmp_path / "away").rename(keys)
        step(envs)
        connect().close()


@pytest.mark.parametrize(
    ("harm", "seconds"),
    [
        (lambda path: path.unlink(), 1),
        (lambda path: path.write_text(""), allowed_keys.UNREADABLE_SECONDS),
        (lambda path: path.parent.rename(path.parent.with_name("away")), allowed_keys.UNREADABLE_SECONDS),
    ],
)
def test_a_key_that_stays_out_of_reach_is_revoked_in_the_stated_time(tmp_path, harm, seconds):
    key_folders.generate(tmp_path)
    allowed = allowed_keys.AllowedKeys(tmp_path)
    allowed.reload()
    harm(tmp_path / "authorized" / "client.key")
    for now, names in ((0, ["client"]), (seconds / 4, ["client"]), (seconds, [])):
        with mock.patch.object(allowed_keys, "time", mock.Mock(monotonic=lambda now=now: now)):
            allowed.reload()
        assert [*allowed.names.values()] == names


def test_a_worker_does_not_count_its_own_absence(worker, keys):
    wait_until(lambda: not states(worker, keys))
    with Raw(worker, keys) as first, Raw(worker, keys) as second, contextlib.ExitStack() as stack:
        for raw in (first, second):
            stack.callback(raw.ask, "close")
        second.ask("hello")
        started = time.monotonic()
        assert "error" not in first.ask("open", env="walk", num_envs=2)
        with frozen(worker):
            second.send("open", env="walk", num_envs=1)
            time.sleep(absence := 1.5 * LEASE)
        outcome = second.receive().get("error", {}).get("code"), states(worker, keys)
        present = time.monotonic() - started - absence  # After a stall, this alone may use up the lease.
        assert outcome == ("full", ["open"]) or present > 0.9 * LEASE


def test_old_batches_are_closed_when_a_frozen_worker_wakes(monkeypatch):
    monkeypatch.setattr("zmqvec.client.links.v1.CLOSE_SECONDS", 0.2)
    options = {"on_failure": "replay", "direct": False, "timeout": 0.6, "reset_timeout": 20}
    with Worker(WALK, "--max-envs", 1) as full, zmqvec.connect(full.address, 1, **options) as envs:
        envs.reset()
        with frozen(full):
            envs.send([0])
            assert not len(envs.recv(timeout=1.5)[-1])
        assert len(envs.recv(timeout=30)[-1]) == envs.stats()[0]["replayed"] == 1


def test_a_reply_that_the_worker_has_no_memory_for_fails_only_its_batch(worker, connect):
    with connect(direct=False) as other, connect(env="bulky", direct=False, compression=None) as envs:
        other.reset()
        envs.reset()
        with little_memory(worker.pid, 40):
            with pytest.raises(WorkerLostError, match="memory ran out"):
                envs.step([1])
            step(other)
        envs.reset()
        step(envs)


def test_a_request_that_gets_no_shared_memory_fails_only_its_batch_and_costs_no_descriptor(worker, connect):
    large = {"env_kwargs": {"size": 1 << 22}, "compression": None}
    with connect(direct=False) as other, connect(direct=False, **large) as envs:
        other.reset()
        with little_memory(worker.pid, 24):
            before = psutil.Process(worker.pid).num_fds()
            for _ in range(8):
                with pytest.raises(ZmqVecError, match="memory ran out"):
                    envs.reset()
                step(other)
            wait_until(lambda: psutil.Process(worker.pid).num_fds() < before + 6, "descriptors to be freed")
        envs.reset()
        step(envs)


def test_a_direct_step_that_gets_no_shared_memory_fails_with_the_cause(connect):
    with connect(env_kwargs={"size": 1 << 16}) as envs:
        kept = [envs.reset()]  # Each holds its block, so a step soon needs a new one.
        with (
            mock.patch("zmqvec.shm.arena.map_shared", side_effect=MemoryError),
            pytest.raises(ZmqVecError, match="memory ran out"),
        ):
            kept.extend(step(envs) for _ in range(4))
        envs.reset()
        step(envs)


def test_opening_waits_for_shared_memory_and_then_fails_with_the_cause(tmp_path):
    (shortage := tmp_path / "shortage").touch()
    with altered_worker(WORKER_NO_MEMORY=str(shortage)) as short, ThreadPoolExecutor() as helper:
        open_one = partial(zmqvec.connect, short.address, 1, env="Steady")
        with pytest.raises(RefusedError, match="no shared memory: memory ran out") as caught:
            open_one()
        assert "wait=" not in str(caught.value)
        tries = short.log.count("withheld")
        opening = helper.submit(open_one)
        wait_until(lambda: short.log.count("withheld") > tries)
        shortage.unlink()
        with opening.result() as envs:
            envs.reset()


@pytest.fixture
def no_threads():
    return mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread"))


def test_a_client_that_can_start_no_thread_still_recovers_and_warns_once(
    worker, keys, connect, no_threads, caplog
):
    with contextlib.ExitStack() as stack:
        with no_threads:
            envs = stack.enter_context(connect(on_failure="replay", env_kwargs={"length": 10**6}))
            envs.reset()
            kill_runner(envs)
            step_for(envs, LEASE)
            assert envs.stats()[0]["replayed"] == 1
            wait_until(lambda: states(worker, keys) == ["expired"], "the lease to run out")
        wait_until(lambda: step(envs) and "zmqvec-pool" in [each.name for each in threading.enumerate()])
    assert caplog.text.count("ulimit -u") == 1


def test_make_vec_restarts_its_worker_though_it_can_start_no_thread(no_threads):
    with zmqvec.make_vec([partial(Walk, length=1000)], on_failure="replay") as envs, no_threads:
        envs.reset()
        psutil.Process(envs.stats()[0]["pid"]).parent().parent().kill()
        wait_until(lambda: step(envs) and envs.stats()[0]["replayed"], "the recovery")


def test_ctrl_c_is_prompt_while_a_long_replay_is_prepared(monkeypatch):
    played, slices = replay.Replay._played, []

    def play_slowly(*arguments):
        slices.append(time.sleep(0.06))
        if len(slices) == 2:
            signal.raise_signal(signal.SIGINT)
        return played(*arguments)

    monkeypatch.setattr(replay, "_MOST_STEPS", 10)
    monkeypatch.setattr(replay.Replay, "_played", play_slowly)
    twin = SyncVectorEnv([partial(Walk, length=1000)])
    with zmqvec.make_vec([partial(Walk, length=1000)], on_failure="replay") as envs:
        for each in (envs, twin):
            each.reset(seed=0)
            for _ in range(80):
                step(each)
        kill_runner(envs)
        with pytest.raises(KeyboardInterrupt):
            step(envs)
        assert len(slices) == 2
        assert (envs.step_wait()[0] == step(twin)[0]).all()
