"""Workers as actors on a real local Ray cluster of two nodes."""

import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import zmqvec
from tests.heavy.container_trainer import HEALING
from tests.heavy.containers import wait_until
from tests.heavy.lockstep import Lockstep, restarts, workers_in_use
from tests.heavy.waiting_env import WaitingCartPole
from tests.support.policies import model_for
from tests.support.tools import need_module
from zmqvec.protocol.seals import fingerprint
from zmqvec.transport.addresses import parse_list
from zmqvec.transport.exchange import exchange
from zmqvec.transport.keys import client_keys
from zmqvec.worker.snapshot_keys import make_key_file, read_key

need_module("ray")

# Ray reads these when it is imported. The first keeps its nodes on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

from zmqvec.adapters.ray import launch  # noqa: E402

pytestmark = pytest.mark.timeout(300)

CPUS = 4  # Of the two nodes together. Ray only counts them, so they need not exist; nor need the GPUs.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))  # For the snapshot key.
        # Ray's API server asks the clouds' metadata addresses where it runs, even with usage statistics off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=2, num_gpus=2, include_dashboard=False, dashboard_agent_listen_port=0)
            cluster.add_node(num_cpus=2)
            ray.init(address=cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture(autouse=True)
def resources_come_back(cluster):
    yield
    wait_until(lambda: ray.available_resources().get("CPU") == CPUS, "every actor is gone")


def cartpoles(count):
    return gym.make_vec("CartPole-v1", count, vectorization_mode="sync")


def reporting_env():
    """Return a factory that Ray must send by value, whose envs tell where they run."""

    def make():
        env = gym.make("CartPole-v1").unwrapped
        env.pid = os.getpid()
        env.gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        return env

    return make


def waiting_env():
    ray.cloudpickle.register_pickle_by_value(sys.modules[WaitingCartPole.__module__])
    return WaitingCartPole


def snapshot_keys(pool):
    hellos = {address: {"op": "hello"} for address in parse_list(pool.addresses())}
    return [reply["snapshot_keys"] for reply in exchange(hellos, client_keys(pool.keys), 60).values()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_rollout_outlives_a_node_and_its_worker_gets_a_share_again(cluster):
    with (
        launch(waiting_env(), 2, preflight=True) as pool,
        pool.connect(num_envs=8, min_workers=1, connect_timeout=60, **HEALING) as envs,
    ):
        rollout = Lockstep(envs, cartpoles(8))

        def both_are_used():
            rollout.step(20)
            return len(workers_in_use(envs)) == 2 and workers_in_use(envs) == set(pool.addresses())

        def one_has_moved():  # A worker outlives its node by a moment.
            return both_are_used() and workers_in_use(envs) != before

        wait_until(both_are_used, "both workers have envs", 90)
        before = workers_in_use(envs)
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
        try:
            wait_until(one_has_moved, "Ray has moved the worker, and it has envs again", 120)
            assert restarts(envs) >= 1
            assert len(workers_in_use(envs) & before) == 1
        finally:
            cluster.add_node(num_cpus=2)


def test_a_rollout_follows_its_only_worker_to_a_new_address_with_no_home_for_a_key(monkeypatch, caplog):
    monkeypatch.setenv("XDG_CONFIG_HOME", os.devnull)
    with (
        launch("CartPole-v1", 1) as pool,
        zmqvec.connect(pool, num_envs=3, on_failure="replay", connect_timeout=60) as envs,
    ):
        rollout = Lockstep(envs, cartpoles(3))
        rollout.step(30)
        keys = snapshot_keys(pool)
        os.kill(ray.get(pool._actors[0].__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
        # On the direct path, the runner goes on for a moment after its worker has died.
        wait_until(lambda: rollout.step(1) or restarts(envs), "the batch is recovered")
        rollout.step(60)
        assert restarts(envs) == 1
        assert workers_in_use(envs) == set(pool.addresses())
        assert snapshot_keys(pool) == keys and "For a lasting key" in caplog.text


def test_workers_use_what_they_were_given_and_leave_nothing_behind(tmp_path):
    files = [tmp_path / "new.key", tmp_path / "old.key"]
    assert all(map(make_key_file, files))
    options = {"num_envs": 3, "snapshot_keys": files, "allow_attrs": ["gpus", "pid"]}
    with (
        launch(reporting_env(), 2, num_cpus=0.5, num_gpus=1, **options) as pool,
        pool.connect() as envs,
    ):
        assert snapshot_keys(pool) == [[fingerprint(read_key(file)) for file in files]] * 2
        assert envs.num_envs == 6
        assert sorted(envs.get_attr("gpus")) == ["0", "0", "0", "1", "1", "1"]
        runners = set(envs.get_attr("pid"))
        assert len(runners) == 2  # One each, however many cores the machine has.
        pool.close()
        wait_until(lambda: not any(map(is_running, runners)), "the runners are gone")
    assert not pool.keys.exists()
    assert pool.addresses() == []
    with pytest.raises(ValueError, match="closed"):
        pool.connect()


def test_pools_share_the_snapshot_key_and_no_other():
    with launch("CartPole-v1", 1) as pool, launch("CartPole-v1", 1) as other:
        with zmqvec.connect(pool.addresses(), keys=pool.keys) as envs, other.connect() as twins:
            observations, _ = envs.reset(seed=3)
            assert (twins.restore(envs.snapshot())[0] == observations).all()
        assert [path.name for path in pool.keys.rglob("*.key_secret")] == ["client.key_secret"]
        for keys in (None, other.keys):
            with pytest.raises(zmqvec.RefusedError):
                zmqvec.connect(pool.addresses(), keys=keys)


@pytest.mark.filterwarnings("error:the policy runs in this process")
def test_workers_run_policies_by_default():
    with launch("CartPole-v1", 1) as pool, pool.connect() as envs:
        envs.reset(seed=3)
        assert envs.rollout(zmqvec.Policy(model_for(envs)), 3).valid.all()


def test_a_worker_that_cannot_start_says_why():
    with pytest.raises(zmqvec.WorkerLostError, match="no env is registered as 'CartPol-v1'"):
        launch("CartPol-v1", 2)


def test_a_request_that_does_not_fit_ends_at_the_deadline():
    with pytest.raises(zmqvec.WorkerTimeoutError, match=r"0 of 1 workers .* asks for 64 CPUs"):
        launch("CartPole-v1", 1, num_cpus=64, start_timeout=1)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"num_workers": 0}, ValueError, "num_workers"),
        ({"num_workers": 2, "port": 65535}, ValueError, "port"),
        ({"num_workers": 1, "insecure": True}, TypeError, "takes no insecure"),
        ({"num_workers": 1, "snapshot_keys": "missing.key"}, zmqvec.RefusedError, "snapshot key missing.key"),
    ],
)
def test_bad_arguments_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        launch("CartPole-v1", **options)


@pytest.mark.parametrize("chosen", [None, "2"])
def test_a_runner_has_one_math_thread_unless_the_user_chose(chosen):
    def make():
        env = gym.make("CartPole-v1").unwrapped
        env.threads = os.environ.get("OMP_NUM_THREADS")
        return env

    options = {"runtime_env": {"env_vars": {"OMP_NUM_THREADS": chosen}}} if chosen else None
    with (
        launch(make, 1, num_cpus=2, actor_options=options, allow_attrs=["threads"]) as pool,
        pool.connect(num_envs=1) as envs,
    ):
        assert envs.get_attr("threads") == (chosen or "1",)
