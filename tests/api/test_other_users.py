"""A worker without keys serves only the user who started it. The tests become another user, so need root."""

import contextlib
import os
import re
import signal
import socket
import tempfile
import urllib.error
import urllib.request

import msgpack
import psutil
import pytest
import zmq

import zmqvec
from tests.support.operating import Raw, assert_works, report
from tests.support.tool_env import TOOL
from tests.support.tools import missing
from tests.support.workers import Worker, wait_until
from zmqvec import RefusedError
from zmqvec.transport.sockets import new_context
from zmqvec.worker import peer_user

NOBODY = 65534

if os.geteuid() != 0:
    missing("root's right to become another user")


@contextlib.contextmanager
def another_user():
    """The sockets that any thread makes meanwhile are another user's."""
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.fixture(scope="module")
def worker():
    with Worker(TOOL, "--allow-watch", "--metrics-port", 0) as worker:
        yield worker


@pytest.fixture
def dial(worker):
    """Return a function that gives a DEALER to the worker, once it has shaken hands."""
    context, dealers = new_context(), []

    def dial(routing_id=None):
        dealers.append(dealer := context.socket(zmq.DEALER))
        dealer.rcvtimeo, dealer.linger, dealer.immediate = 30_000, 30_000, True
        if routing_id:
            dealer.routing_id = routing_id
        dealer.connect(worker.address)
        assert dealer.poll(30_000, zmq.POLLOUT)
        return dealer

    yield dial
    context.destroy(linger=0)


def send(dealer, op, **fields):
    dealer.send(msgpack.packb({"v": 1, "op": op, "id": 0, **fields}))


def code(dealer, op, **fields):
    send(dealer, op, **fields)
    return msgpack.unpackb(dealer.recv_multipart()[0]).get("error", {}).get("code")


def connections(worker):
    port = int(worker.address.rpartition(":")[2])
    return [
        each for each in psutil.Process(worker.pid).net_connections() if each.raddr and each.laddr[1] == port
    ]


def test_every_request_of_another_user_is_refused(worker, dial):
    with zmqvec.connect(worker.address, num_envs=1, direct=False) as envs:
        with another_user():
            stranger = dial()
            with pytest.raises(RefusedError, match=r"--keys.*--insecure"):
                zmqvec.connect(worker.address)
        for op in ("hello", "status", "pictures", "open", "close", "renew", "reserve", "run", "step"):
            assert code(stranger, op, batch=bytes(16), num_envs=1) == "unauthorized"
        assert code(dial(), "hello") is None  # While the stranger is still connected.
        assert_works(envs)
    wait_until(lambda: "only the user who started it" in worker.log)


def test_a_stranger_gains_nothing_from_a_routing_id_or_a_descriptor_that_was_the_users(worker, dial):
    for _ in range(5):
        wait_until(lambda: not connections(worker))
        with dial(b"trainer") as own:
            assert code(own, "hello") is None
        wait_until(lambda: not connections(worker))
        with another_user(), dial(b"trainer") as stranger:
            assert code(stranger, "status") == "unauthorized"


def test_a_stranger_who_hangs_up_before_its_requests_are_read_is_not_taken_for_the_next_client(worker, dial):
    before = report(worker)
    for _ in range(5):
        with another_user():
            stranger = dial()
        worker.process.send_signal(signal.SIGSTOP)
        try:
            for _ in range(50):
                send(stranger, "open", batch=os.urandom(16), num_envs=1)
            stranger.close()
        finally:
            worker.process.send_signal(signal.SIGCONT)
        assert code(dial(), "hello") is None
    after = report(worker)
    assert (after["batches"], after["batches_opened"]) == ([], before["batches_opened"])


def test_a_reply_does_not_go_to_a_stranger_who_has_taken_its_routing_id(worker, dial):
    wait_until(lambda: not connections(worker))
    with Raw(worker) as raw:
        runner = raw.ask("open", num_envs=1)["pid"]
        os.kill(runner, signal.SIGSTOP)
        try:
            with dial(b"trainer") as own:
                send(own, "reset", batch=raw.batch, id=1)
                assert code(own, "hello") is None
            wait_until(lambda: len(connections(worker)) == 1)
            with another_user():
                stranger = dial(b"trainer")
            assert code(stranger, "hello") == "unauthorized"
        finally:
            os.kill(runner, signal.SIGCONT)
        wait_until(lambda: raw.ask("reset", id=2).get("error", {}).get("code") != "busy")
        assert code(stranger, "hello") == "unauthorized"  # And not the reply to `reset`.
        raw.ask("close")


def test_the_direct_path_and_the_metrics_are_closed_too(worker):
    url = re.search(r"metrics at (\S+)", worker.log)[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(url, timeout=30).close()
    with Raw(worker) as raw:
        offer = raw.ask("open", num_envs=1, group=bytes(16), direct=True)["direct"]
        with another_user(), socket.socket(socket.AF_UNIX) as visitor:
            visitor.settimeout(4)  # The worker's own user would have 5 s to show a token.
            visitor.connect("\0" + offer["socket"])
            assert visitor.recv(1) == b""
            with pytest.raises(urllib.error.HTTPError, match="--metrics-host") as refused:
                opener.open(url, timeout=30)
            refused.value.close()
        raw.ask("close")


def test_an_ipc_socket_is_closed_whatever_its_mode():
    with tempfile.TemporaryDirectory() as folder, Worker(TOOL, bind=f"ipc://{folder}/w", umask=0) as worker:
        os.chmod(folder, 0o755)
        assert report(worker)["clients"] == []
        for why in ("may not write to its socket", "only the user who started it"):
            with another_user(), pytest.raises(RefusedError, match=f"{why}.*--keys.*--insecure"):
                zmqvec.connect(worker.address)
            os.chmod(f"{folder}/w", 0o777)


def test_a_worker_with_one_descriptor_left_still_knows_its_user(worker, dial):
    wait_until(lambda: not report(worker)["runners"])
    wait_until(lambda: not connections(worker))
    process, taken = psutil.Process(worker.pid), {*map(int, os.listdir(f"/proc/{worker.pid}/fd"))}
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (min({*range(len(taken) + 1)} - taken) + 1, limits[1]))
    try:
        assert code(dial(), "renew", batches=[]) is None
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limits)


def test_insecure_admits_other_users():
    with Worker(TOOL, "--insecure") as worker, another_user():
        assert report(worker)["clients"] == []


@pytest.mark.parametrize("find", [peer_user.ask_kernel, peer_user.read_proc, peer_user.search_processes])
@pytest.mark.parametrize(
    ("listen", "connect"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
    ],
)
def test_each_way_to_find_a_sockets_owner(find, listen, connect, monkeypatch):
    def new_socket(host):
        return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)

    def unavailable(*_):
        raise OSError

    for other in {"ask_kernel", "read_proc", "search_processes"} - {find.__name__}:
        monkeypatch.setattr(peer_user, other, unavailable)
    with new_socket(listen) as listener, new_socket(connect) as own:
        listener.bind((listen, 0))
        listener.listen()
        address = connect, listener.getsockname()[1]
        own.connect(address)
        with listener.accept()[0] as accepted:
            assert peer_user.is_own_user(accepted)
            own.close()  # Linux now shows it as root's, who runs this test.
            assert not peer_user.is_own_user(accepted)
        if find is not peer_user.search_processes:  # That goes by the process, which is this one.
            with another_user():
                strangers = new_socket(connect)
            strangers.connect(address)
            with strangers, listener.accept()[0] as accepted:
                assert not peer_user.is_own_user(accepted)
