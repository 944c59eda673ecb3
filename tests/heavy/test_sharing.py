"""Several clients on one worker, costly simulators, and addresses."""

import contextlib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import psutil
import pytest
import zmq

import zmqvec
from tests.support.operating import Raw, assert_works, quick_command, report
from tests.support.tool_env import CRASH, HANG, RAISE, TOOL
from tests.support.workers import ROOT, Worker, wait_until
from zmqvec import EnvError, RefusedError, WorkerLostError
from zmqvec.transport import addresses


@pytest.fixture(scope="module")
def shared():
    with Worker(TOOL, "--allow-kwarg", "all", "--cores", 3, "--grace", 0.2) as worker:
        yield worker


@pytest.fixture(scope="module")
def small():
    with Worker(TOOL, "--max-envs", 4, "--max-runners", 2) as worker:
        yield worker


def assert_serves_others(worker):
    for direct in (True, False):
        with zmqvec.connect(worker.address, num_envs=2, direct=direct, timeout=20) as envs:
            assert_works(envs, steps=20)
            assert 20 in [row["steps"] for row in report(worker)["batches"]]


def free_envs(worker):
    with Raw(worker) as raw:
        return raw.ask("hello")["free"]["envs"]


def test_cores_set_the_default_layout(shared):
    with zmqvec.connect(shared.address) as envs:
        assert len(envs.stats()) == envs.num_envs == 3


def test_a_full_worker_refuses_with_its_figures(small):
    with zmqvec.connect(small.address, num_envs=3, processes=1):
        with pytest.raises(RefusedError, match="3 of 4 envs"):
            zmqvec.connect(small.address, num_envs=2)
        with zmqvec.connect(small.address, num_envs=1) as last:
            assert_works(last)
    with (
        zmqvec.connect(small.address, num_envs=2, processes=2),
        pytest.raises(RefusedError, match="2 of 2 runners"),
    ):
        zmqvec.connect(small.address, num_envs=1)


def test_waiting_ends_at_its_deadline_or_at_once_if_it_cannot_help(small):
    with pytest.raises(RefusedError, match="4"):
        zmqvec.connect(small.address, num_envs=5, wait=1000)
    with zmqvec.connect(small.address, num_envs=4), pytest.raises(RefusedError, match="4 of 4 envs"):
        zmqvec.connect(small.address, num_envs=1, wait=0.3)


def test_a_waiting_client_gets_its_turn_before_a_later_one(small):
    wait_until(lambda: free_envs(small) == 4)
    with ThreadPoolExecutor() as pool, Raw(small) as holder, Raw(small) as late:
        holder.ask("open", num_envs=3)
        waiting = pool.submit(zmqvec.connect, small.address, num_envs=4, wait=30)
        wait_until(lambda: free_envs(small) == 0, "the client to stand in line")
        assert "1 waiting clients come first" in late.ask("open", num_envs=1)["error"]["message"]
        assert not waiting.done()
        holder.ask("close")
        with waiting.result(30) as envs:
            assert_works(envs)


def test_one_client_cannot_take_every_runner():
    with Worker(TOOL, "--max-runners-per-client", 1) as worker, contextlib.ExitStack() as stack:
        replies = [stack.enter_context(Raw(worker)).ask("open", num_envs=1, client=name) for name in "aab"]
        assert ["error" in reply for reply in replies] == [False, True, False]
        assert "1 of 1 runners in use (--max-envs-per-client" in replies[1]["error"]["message"]
        with zmqvec.connect(worker.address, num_envs=4) as envs:
            assert len(envs.stats()) == 1


def test_a_crash_touches_no_other_client(shared):
    with (
        zmqvec.connect(shared.address, num_envs=2) as other,
        zmqvec.connect(shared.address, num_envs=1) as envs,
    ):
        assert_works(other)
        envs.reset()
        with pytest.raises(WorkerLostError, match="status 3"):
            envs.step([CRASH])
        assert other.step([0, 0])[0].tolist() == [[4], [4]]


def test_a_hang_and_a_slow_start_stall_no_other_client(shared, tmp_path):
    with Raw(shared) as hung, Raw(shared) as slow:
        hung.ask("open", num_envs=1)
        hung.ask("reset")
        hung.send("step", actions=[HANG])
        slow.send("open", num_envs=1, kwargs={"gate": str(tmp_path / "go")})
        wait_until(lambda: sorted(row["state"] for row in report(shared)["batches"]) == ["open", "opening"])
        assert_serves_others(shared)
        assert not hung.dealer.socket.poll(0) and not slow.dealer.socket.poll(0)
        (tmp_path / "go").touch()
        assert "error" not in slow.receive()
        for raw in (hung, slow):
            raw.ask("close", force=True)


def test_a_flood_stalls_no_other_client(shared):
    flooding, done = threading.Event(), threading.Event()

    def flood():
        with Raw(shared) as raw:
            while not done.is_set():
                if raw.dealer.socket.poll(20 if flooding.is_set() else 0, zmq.POLLOUT):
                    raw.send("status")
                else:
                    flooding.set()  # It now sends faster than its requests leave.

    with ThreadPoolExecutor() as pool:
        sender = pool.submit(flood)
        try:
            assert flooding.wait(30)
            assert_serves_others(shared)
        finally:
            done.set()
        sender.result()


def test_a_client_that_does_not_read_stalls_no_one_and_costs_little_memory(shared):
    process = psutil.Process(shared.pid)
    with Raw(shared) as deaf, Raw(shared, batch=deaf.batch) as closer:
        deaf.dealer.socket.rcvhwm = 1
        deaf.ask("open", num_envs=1, kwargs={"size": 1 << 20})  # 4 MiB for each reply.
        deaf.ask("reset")
        before = process.memory_info().rss

        def steps():
            return sum(row["steps"] for row in report(shared)["batches"] if row["client"] == "unnamed")

        for count in range(1, 51):
            # The first copy may come too soon, before the last reply has been stored.
            wait_until(lambda n=count: deaf.send("step", id=n + 1, actions=[0]) or steps() == n)
        assert_serves_others(shared)
        assert process.memory_info().rss - before < 100 << 20
        closer.ask("close")


def test_clients_at_once_each_get_their_own_results():
    def roll_out(envs, seed):
        with contextlib.closing(envs):
            envs.reset(seed=seed)
            envs.action_space.seed(seed)
            return np.array([envs.step(envs.action_space.sample())[0] for _ in range(50)])

    def remote(seed):
        return roll_out(zmqvec.connect(worker.address, num_envs=2, direct=seed % 2 == 0), seed)

    with Worker("CartPole-v1") as worker, ThreadPoolExecutor(8) as pool:
        for seed, seen in enumerate(pool.map(remote, range(8))):
            assert np.array_equal(seen, roll_out(gym.make_vec("CartPole-v1", 2, "sync"), seed))


@pytest.fixture(scope="module")
def costly(tmp_path_factory):
    config = tmp_path_factory.mktemp("costly") / "worker.toml"
    config.write_text(
        f"""
        max_runners = 4
        allow_kwargs = "all"
        allow_attrs = "all"
        envs.warm = {{ target = "{TOOL}", keep_warm = true }}
        envs.brief = {{ target = "{TOOL}", keep_warm = 0.3 }}
        [envs.single]
        target = "{TOOL}"
        envs_per_process = 1
        kwargs.gain = 7
        environ = {{ SIM_GPU = [0, 1], SIM_PORT = {{ start = 90, step = 2 }}, SIM_DIR = "d{{slot}}" }}
        """
    )
    with Worker("--config", config) as worker:
        yield worker


def test_each_runner_has_its_own_slot_and_variables_before_the_import(costly):
    with zmqvec.connect(costly.address, env="single", num_envs=3) as first:
        with zmqvec.connect(costly.address, env="single", num_envs=1, env_kwargs={"gain": 2}) as second:
            assert first.get_attr("gain") + second.get_attr("gain") == (7, 7, 7, 2)
            assert len({*first.get_attr("pid"), *second.get_attr("pid")}) == 4
            seen = sorted(
                first.get_attr("seen") + second.get_attr("seen"), key=lambda each: each["ZMQVEC_SLOT"]
            )
            freed = second.get_attr("seen")
        with zmqvec.connect(costly.address, env="single", num_envs=1) as third:
            assert third.get_attr("seen") == freed
    assert seen == [
        {"ZMQVEC_SLOT": f"{n}", "SIM_GPU": f"{n % 2}", "SIM_PORT": f"{90 + 2 * n}", "SIM_DIR": f"d{n}"}
        for n in range(4)
    ]


def test_envs_per_process_holds_for_any_client(costly):
    with Raw(costly) as raw:
        assert "num_envs" in raw.ask("open", env="single", num_envs=2)["error"]["message"]


def visit(worker, env="warm", act=lambda envs: None, **options):
    """Use one env, and return its runner's pid."""
    with zmqvec.connect(worker.address, env=env, num_envs=1, **options) as envs:
        (pid,) = envs.get_attr("pid")
        assert_works(envs)
        act(envs)
    return pid


def test_keep_warm_gives_the_next_client_the_same_simulator(costly):
    pid = visit(costly)
    assert visit(costly, direct=False) == visit(costly, autoreset_mode="SameStep") == pid
    assert visit(costly, env_kwargs={"gain": 2}) != pid
    with zmqvec.connect(costly.address, env="single", num_envs=4):  # Warm runners give way.
        assert not psutil.pid_exists(pid)


def break_it(envs):
    with pytest.raises(EnvError):
        envs.step([RAISE])


@pytest.mark.parametrize(
    "spoil", [lambda envs: envs.set_attr("gain", 5), lambda envs: envs.call("double"), break_it]
)
def test_a_changed_or_broken_simulator_is_not_kept(costly, spoil):
    assert visit(costly, act=spoil) != visit(costly)


@pytest.mark.parametrize("env", ["brief", "single"])
def test_a_runner_ends_when_it_is_no_longer_kept(costly, env):
    pid = visit(costly, env)
    wait_until(lambda: not psutil.pid_exists(pid))


def test_the_example_starts_its_engines_once():
    with Worker("--config", ROOT / "server/worker.toml", cwd=ROOT / "docs") as worker:
        for _ in range(2):
            with zmqvec.connect(worker.address, env="sled") as envs:
                assert sorted(envs.reset(seed=0)[1]["port"]) == [9000, 9010]
                assert (envs.step(envs.action_space.sample())[1] < 0).all()
    assert worker.log.count("starting the engine") == 2


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("sim", "tcp://sim:5555"),
        (" sim:6000 ", "tcp://sim:6000"),
        ("TCP://sim/", "tcp://sim:5555"),
        ("6000", "tcp://127.0.0.1:6000"),
        ("::1", "tcp://[::1]:5555"),
        ("[::1]:6000", "tcp://[::1]:6000"),
        ("ipc:///run/sim", "ipc:///run/sim"),
        ("*:0", "tcp://0.0.0.0:0"),
        ("0.0.0.0", "tcp://0.0.0.0:5555"),
        ("tcp://*:*", "tcp://0.0.0.0:0"),
    ],
)
def test_addresses_are_read_as_people_type_them(text, meant):
    assert str(addresses.parse(text, bind=True)) == meant


def test_a_list_of_addresses_reaches_tcp_and_ipc_workers(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("ipc") / "w"
    port = shared.address.rpartition(":")[2]
    with Worker(TOOL, bind=f"ipc://{path}"):
        for text in (f"localhost:{port} , ipc://{path},", f"0.0.0.0:{port},ipc://{path}"):
            with zmqvec.connect(text, num_envs=4, processes=1) as envs:
                assert len({row["worker"] for row in envs.stats()}) == 2
                assert_works(envs)
    assert not path.exists()


def test_a_worker_serves_on_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with Worker(TOOL, bind="[::1]:0") as worker, zmqvec.connect(worker.address, direct=False) as envs:
        assert_works(envs)


def test_a_taken_port_or_path_is_left_alone(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("ipc") / "notes"
    path.write_text("mine")
    for bind in (shared.address, f"ipc://{path}"):
        result = quick_command("serve", TOOL, "--bind", bind)
        assert result.returncode == 1 and "is taken" in result.stderr and result.stderr.count("\n") == 1
    assert path.read_text() == "mine"


def test_serve_takes_a_callable_from_a_script():
    script = (
        "import zmqvec; from tests.support.tool_env import Tool\n"
        "zmqvec.serve({'mine': lambda: Tool(gain=9)}, bind='127.0.0.1:0', num_envs=1, on_ready=print)"
    )
    with subprocess.Popen(
        [sys.executable, "-uc", script], cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            with zmqvec.connect(process.stdout.readline(), env="mine") as envs:
                envs.reset()
                assert envs.step([0])[1].tolist() == [9]
        finally:
            process.terminate()
    assert process.returncode == 0
