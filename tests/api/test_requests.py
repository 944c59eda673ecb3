"""One path for all requests: their deadlines, their order, their size, and what carries them."""

import os
import selectors
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.link_envs import Parrot, Steady
from tests.support.links import kill_runner
from tests.support.proxy import Proxy
from tests.support.reference import assert_same
from tests.support.workers import Worker, wait_until
from zmqvec.protocol.request import Request

both_links = pytest.mark.parametrize("link", ["direct", "remote"])
ONES = np.ones(4, int)


@pytest.fixture
def gate(tmp_path, open_by):
    """While this file exists, the envs that were given it wait in `step`. It goes before they are closed."""
    yield (path := tmp_path / "gate")
    path.unlink(missing_ok=True)


def first_gated(gate):
    return [{"gate": str(gate)}, {}, {}, {}]


def time_out_once(envs, gate):
    gate.touch()
    envs.step_async(ONES)
    with pytest.raises(zmqvec.WorkerTimeoutError):
        envs.step_wait(0.01)


@both_links
def test_a_short_wait_leaves_the_next_one_its_full_timeout(open_by, gate, link):
    timeout = 1.25  # A wait with a timeout of its own allows its request a second more than that.
    envs = open_by(link, Steady, 4, 1, env_kwargs=first_gated(gate), timeout=timeout, reset_timeout=30)
    envs.reset()
    started = time.monotonic()
    time_out_once(envs, gate)
    with pytest.raises(zmqvec.WorkerTimeoutError, match="see the option timeout"):
        envs.step_wait()
    assert time.monotonic() - started >= timeout
    gate.unlink()
    assert envs.step_wait(30)[0][:, 0].tolist() == [1] * 4


@both_links
@pytest.mark.parametrize("call", ["step", "reset"])
def test_a_crash_after_an_old_timeout_is_reported_as_a_crash(open_by, gate, link, call):
    envs = open_by(link, Steady, 4, 2, env_kwargs=first_gated(gate))
    envs.reset()
    time_out_once(envs, gate)
    gate.unlink()
    envs.step_wait()
    kill_runner(envs, 1)
    with pytest.raises(zmqvec.WorkerLostError) as caught:
        envs.step(ONES) if call == "step" else envs.reset(env_ids=[2])
    assert caught.value.env_ids == (2, 3)


@both_links
def test_idle_envs_do_not_wait_for_a_send_to_another_thread(open_by, gate, link):
    envs = open_by(link, Steady, 4, 1, env_kwargs=first_gated(gate), threads=4, share=True)
    envs.reset()
    gate.touch()
    envs.send([1], [0])
    assert envs.step([1, 2], env_ids=[2, 1])[0][:, 0].tolist() == [1, 2]
    assert envs.clone(1, [2, 3])[0][:, 0].tolist() == [2, 2]
    envs.send([3], [3])
    obs, *_, ids = envs.recv()
    assert (ids.tolist(), obs[:, 0].tolist()) == ([3], [5])
    gate.unlink()
    assert envs.recv()[5].tolist() == [0]
    assert envs.step(ONES)[0][:, 0].tolist() == [2, 3, 3, 6]


@pytest.fixture(scope="module")
def small_worker():
    names = [f"{env.__name__}={env.__module__}:{env.__name__}" for env in (Steady, Parrot)]
    with Worker(*names, "--allow-kwarg", "all", "--max-message-mb", 1) as worker:
        yield worker


@pytest.fixture(params=["direct", "tcp"])
def open_small(request, small_worker, stack):
    """Return a function that opens one batch of two envs, whose messages may have 1 MiB."""

    def open_small(env, **kwargs):
        options = {"env_kwargs": kwargs, "processes": 1, "direct": request.param == "direct"}
        envs = stack.enter_context(zmqvec.connect(small_worker.address, 2, env=env.__name__, **options))
        assert envs.stats()[0]["path"] == request.param
        return envs

    return open_small


def digits(steps, length):
    return [[f"{step}{env}".ljust(length, "0") for env in range(2)] for step in range(steps)]


@pytest.mark.parametrize(
    ("env", "kwargs", "actions"),
    [
        (Steady, {"size": 20_000, "noise": True}, np.arange(100).reshape(-1, 2)),
        (Parrot, {"keys": 300}, digits(200, 1)),
        (Parrot, {}, digits(60, 20_000)),
        (Parrot, {}, digits(100, 1) + digits(4, 200_000) + digits(100, 1)),
    ],
    ids=["observations", "infos", "actions", "uneven_actions"],
)
def test_a_long_step_many_is_split_to_fit_the_message_limit(open_small, open_by, env, kwargs, actions):
    """What the case is named for would not fit into a message."""
    envs, twin = open_small(env, **kwargs), open_by("inline", env, 2, env_kwargs=kwargs)
    assert_same(envs.reset(seed=0), twin.reset(seed=0))
    assert_same([*zip(*envs.step_many(actions), strict=True)], [twin.step(turn) for turn in actions])
    assert_same(envs.step(actions[0]), twin.step(actions[0]))


@both_links
def test_a_step_many_whose_results_no_memory_holds_steps_no_env(open_by, link):
    envs = open_by(link, Steady, 2, 1, env_kwargs={"size": 1 << 22})
    envs.reset()
    with pytest.raises(ValueError, match="take fewer steps"):
        envs.step_many(np.broadcast_to(np.int8(1), (1 << 22, 2)))  # 32 TiB of observations.
    assert envs.step(ONES[:2])[0][:, 0].tolist() == [1, 1]


@pytest.mark.parametrize("turn", [0, 59], ids=["first", "last"])
def test_a_step_many_with_an_action_that_no_message_holds_steps_no_env(open_small, turn):
    envs = open_small(Parrot)
    envs.reset()
    actions = digits(60, 1)
    actions[turn][1] = "1" * (1 << 20)
    with pytest.raises(ValueError, match="cannot be sent"):
        envs.step_many(actions)
    assert envs.step(["1", "1"])[1].tolist() == [1, 1]


class Watched(Request):
    """Notes the files whose code reads its op."""

    def __init__(self, *arguments):
        self.readers = set()
        super().__init__(*arguments)

    def __getattribute__(self, name):
        if name == "op":
            self.readers.add(Path(sys._getframe(1).f_code.co_filename))
        return super().__getattribute__(name)


@pytest.mark.parametrize("link", ["direct", "remote", "inline"])
def test_a_link_carries_an_op_that_it_cannot_know(open_by, link):
    envs = open_by(link, Steady, 4, 2)
    envs.reset()
    client = envs._client
    pending = client.submit(request := Watched("juggle", client.selections.everyone))
    with pytest.raises(
        zmqvec.ProtocolError, match=r"\(unknown_op\): a batch has no request juggle"
    ) as caught:
        client.wait(pending)
    assert caught.value.env_ids == (0, 1, 2, 3)
    folders = {path.parent.name for path in request.readers}
    assert "protocol" in folders and folders.isdisjoint({"links", "shm", "transport"})


@both_links
def test_an_event_loop_gets_its_steps_through_the_descriptor(open_by, gate, link):
    """It polls only after a submit and when the descriptor can be read, so that no tick finds a reply."""
    envs = open_by(link, Steady, 4, 2, env_kwargs={"gate": str(gate)})
    envs.reset()
    client = envs._client

    def readable(timeout):
        with selectors.DefaultSelector() as selector:
            selector.register(client.fileno(), selectors.EVENT_READ)
            return bool(selector.select(timeout))

    def quiet():
        client.poll(0)
        return not readable(0)

    for step in range(1, 11):
        gate.touch()
        pending = client.submit(Request("step", client.selections.everyone, [ONES]))
        wait_until(quiet, "the descriptor to have nothing to read")
        assert pending.waiting
        gate.unlink()
        while pending.waiting:
            assert readable(30)
            client.poll(0)
        assert_same(envs._results.of(pending)[0], np.full((4, 4), step, np.uint8))


def test_a_batch_that_is_lost_between_two_pieces_fails_the_step_many(small_worker, gate):
    def lose_the_second():
        wait_until(lambda: envs._pending and envs._pending.waiting == 0b01, "its first piece")
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: client.batches[1].error, "the loss to be known")
        gate.unlink()

    options = {"env_kwargs": [{"size": 1 << 17, "gate": str(gate)}, {"size": 1 << 17}], "processes": 2}
    with zmqvec.connect(small_worker.address, 2, env="Steady", direct=False, **options) as envs:
        envs.reset()
        gate.touch()
        client, pid = envs._client, envs.stats()[1]["pid"]
        with ThreadPoolExecutor() as helper, pytest.raises(zmqvec.WorkerLostError):
            helper.submit(lose_the_second)
            envs.step_many(np.ones((4, 2), int))


@pytest.mark.parametrize("kwargs", [{"size": 1 << 14}, {"size": 1 << 16, "infos": "array"}])
def test_observations_and_infos_of_16_kib_are_compressed(small_worker, kwargs):
    options = {"env": "Steady", "env_kwargs": kwargs, "direct": False}
    with Proxy(small_worker.address) as proxy, zmqvec.connect(proxy.address, 1, **options) as envs:
        twin = SyncVectorEnv([lambda: Steady(**kwargs)])
        assert_same(envs.reset(), twin.reset())
        before = proxy.replies.carried
        assert_same(envs.step(ONES[:1]), twin.step(ONES[:1]))
        assert proxy.replies.carried - before < kwargs["size"] / 4
