"""Workers as actors on a real local Ray cluster of two nodes."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import pytest

import zmqvec
from tests.heavy.containers import wait_until
from tests.heavy.lockstep import Lockstep, restarts, workers_in_use
from tests.support.tools import need_module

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
def cluster():
    with pytest.MonkeyPatch.context() as patch:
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


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_rollout_outlives_a_node(cluster):
    with (
        launch("CartPole-v1", 2) as pool,
        pool.connect(num_envs=6, on_failure="replay", connect_timeout=60) as envs,
    ):
        before = set(pool.addresses())
        assert len(before) == 2 and workers_in_use(envs) == before
        rollout = Lockstep(envs, cartpoles(6))
        rollout.step(50)
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
        try:
            rollout.step(100)
            wait_until(lambda: len(set(pool.addresses()) - before) == 1, "Ray has moved the worker")
            rollout.step(50)
            assert restarts(envs) == 1
            assert len(set(pool.addresses()) & before) == 1
        finally:
            cluster.add_node(num_cpus=2)


def test_a_rollout_follows_its_only_worker_to_a_new_address():
    with (
        launch("CartPole-v1", 1) as pool,
        zmqvec.connect(pool, num_envs=3, on_failure="replay", connect_timeout=60) as envs,
    ):
        rollout = Lockstep(envs, cartpoles(3))
        rollout.step(30)
        os.kill(ray.get(pool._actors[0].__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
        rollout.step(60)
        assert restarts(envs) == 1
        assert workers_in_use(envs) == set(pool.addresses())


def test_workers_use_what_they_reserved_and_leave_nothing_behind():
    with launch(reporting_env(), 2, num_cpus=0.5, num_gpus=1, num_envs=3) as pool, pool.connect() as envs:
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


def test_only_the_pools_own_keys_get_in():
    with launch("CartPole-v1", 1) as pool, launch("CartPole-v1", 1) as other:
        zmqvec.connect(pool.addresses(), keys=pool.keys).close()
        for keys in (None, other.keys):
            with pytest.raises(zmqvec.RefusedError):
                zmqvec.connect(pool.addresses(), keys=keys)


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
    with launch(make, 1, num_cpus=2, actor_options=options) as pool, pool.connect(num_envs=1) as envs:
        assert envs.get_attr("threads") == (chosen or "1",)
