"""The image and the Compose files that users get, on a real Docker engine."""

import contextlib
import json
import os
import random
import re
import runpy
import socket
import stat
from functools import partial

import gymnasium as gym
import pytest

import zmqvec
from tests.heavy.container_trainer import HEALING, MODULE, NUM_ENVS, following
from tests.heavy.containers import (
    BUILD_SECONDS,
    ROOT,
    Project,
    base_image,
    docker,
    inspect,
    project_name,
    run,
    wait_until,
)
from tests.heavy.lockstep import Lockstep, restarts, workers_in_use
from tests.support.policies import assert_replays, model_for
from tests.support.tools import need_module
from tests.support.watching import Api, fetch, states
from zmqvec.worker.settings import Settings

pytestmark = pytest.mark.timeout(2 * BUILD_SECONDS)


@pytest.fixture(scope="module")
def name():
    with project_name() as name:
        yield name


def cartpoles(count):
    return gym.make_vec("CartPole-v1", count, vectorization_mode="sync")


def finish(compose, service="trainer"):
    """Wait for a trainer to succeed, and return what it printed."""
    (trainer,) = compose.containers(service)
    assert docker("wait", trainer) == "0"
    return docker("logs", trainer)


def published_ips(container, port=5555):
    return {each["HostIp"] for each in inspect(container)["NetworkSettings"]["Ports"][f"{port}/tcp"]}


def assert_the_page_shows_something_moving(compose):
    (container,) = compose.containers("watch")

    def printed():
        return re.search(r"http://127.0.0.1:(\d+)/\?token=(\S+)", docker("logs", container))

    wait_until(printed, "the page prints its address")
    page = Api(int(printed()[1]), printed()[2])
    assert fetch(page.port, "/api/pool").status == 403
    assert published_ips(container, page.port) == {"127.0.0.1"}
    assert fetch(page.port, "/", Host="rebound.test").status == 421

    def shows_the_demo(pool):
        chosen = [client["num_envs"] for client in pool["clients"] if client["name"] == pool["chosen"]]
        return states(pool) == ["up", "up"] and chosen == [8] and pool["history"]["returns"]

    demo, seen = page.wait(shows_the_demo, timeout=90)["chosen"], set()

    def has_moved(reply):
        seen.update(each["url"] for each in reply["pictures"] if each["index"] == 0 and "url" in each)
        return len(seen) > 1

    page.wait(has_moved, "pictures", timeout=90, client=demo)


def start_workers(compose, count=1):
    """Start workers without `--wait`, whose first health check comes after 10 s. `connect` waits instead."""
    compose("up", "--detach", "--no-recreate", "--scale", f"sim={count}", "sim")
    return compose.containers("sim")


@pytest.fixture
def connect(tmp_path):
    """Return a function that connects from the host to a service, or to `workers`, with the pool's keys."""

    def connect(compose, service="sim", workers=None, **options):
        keys = compose.trainer_keys(tmp_path / "keys")
        return zmqvec.connect(
            workers or compose.published(service), keys=keys, connect_timeout=120, **options
        )

    return connect


def secrets_in(container):
    """Return the secret keys that a container can read, by their files' names."""
    found = docker("exec", container, "grep", "-r", "--include=*.key_secret", "secret-key", "/keys")
    return dict(re.findall(r'^/keys/(\S+):.*"(.{40})"', found, re.MULTILINE))


def override(folder, **services):
    path = folder / "override.yaml"
    path.write_text(json.dumps({"services": services}))
    return path


def free_ports(count):
    """Return consecutive free ports, below those that the system hands out by itself."""
    for first in random.sample(range(20000, 32000), 100):
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return range(first, first + count)
    raise AssertionError("no ports are free")


def test_up_builds_a_pool_whose_trainer_succeeds_and_one_on_the_host_outlives_a_restart(
    name, tmp_path, connect
):
    *ports, page_port = free_ports(5)
    # All the workers stop at once, so a hand-over would only wait.
    brief = override(tmp_path, sim={"environment": {"ZMQVEC_HANDOVER": "0.5"}})
    with Project(
        name, brief, ZMQVEC_PORTS=f"{ports[0]}-{ports[-1]}", ZMQVEC_WATCH_PORT=str(page_port)
    ) as compose:
        compose("up", "--detach")
        assert "steps" in finish(compose)
        workers = compose.containers("sim")
        assert len(workers) == 2
        for worker in workers:
            assert inspect(worker)["State"]["Health"]["Status"] == "healthy"
            assert docker("exec", worker, "id", "-u") == "10001"
            assert published_ips(worker) == {"127.0.0.1"}
        assert_the_page_shows_something_moving(compose)

        held = [secrets_in(compose.containers(service)[0]) for service in ("sim", "demo", "watch")]
        assert [sorted(each) for each in held[1:]] == [["client.key_secret"]] * 2
        assert len({secret for each in held for secret in each.values()}) == 4  # The worker has two.
        keys = compose.trainer_keys(tmp_path / "keys")
        assert sorted(path.name for path in keys.iterdir()) == [
            "client.key",
            "client.key_secret",
            "server.key",
        ]
        for path in (keys, keys / "client.key_secret"):
            assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode) & 0o077) == (os.getuid(), 0)
        assert not any(secret in (keys / "client.key_secret").read_text() for secret in held[0].values())
        with pytest.raises(zmqvec.RefusedError, match="keys"):
            zmqvec.connect(compose.published())

        with connect(
            compose, workers=",".join(map(str, ports)), num_envs=6, min_workers=2, **HEALING
        ) as envs:
            assert len(workers_in_use(envs)) == 2
            rollout = Lockstep(envs, cartpoles(6))
            rollout.step(100)
            compose("restart", "sim")
            rollout.step(100)
            assert restarts(envs) > 0
            observations, snapshot = envs.reset()[0].copy(), envs.snapshot()
            compose("stop", "sim")
        # A worker that outstayed Compose's grace period would have been killed, with status 137.
        assert [inspect(worker)["State"]["ExitCode"] for worker in workers] == [0, 0]

        compose("down")  # The keys outlive the containers.
        start_workers(compose)
        with zmqvec.connect(compose.published(), num_envs=6, keys=keys, connect_timeout=120) as envs:
            assert (envs.restore(snapshot)[0] == observations).all()


def test_the_stop_period_covers_the_handover_and_the_grace(name):
    sim = json.loads(Project(name)("config", "--format", "json").stdout)["services"]["sim"]
    needed = float(sim["environment"]["ZMQVEC_HANDOVER"]) + Settings([]).grace
    assert float(sim["stop_grace_period"].removesuffix("s")) > needed


def test_a_rollout_spreads_over_added_workers_and_outlives_a_kill_a_move_and_a_cut(name, tmp_path):
    """The trainer is in a container, and knows nothing but the name `sim`."""
    network = f"{name}_default"
    tests = {"volumes": [f"{ROOT / 'tests'}:/app/tests:ro"]}
    one_core = {"environment": {"ZMQVEC_CORES": "1", "PYTHONPATH": "/app"}}
    files = override(tmp_path, sim=tests | one_core, trainer=tests)

    def address(container):
        return f"tcp://{inspect(container)['NetworkSettings']['Networks'][network]['IPAddress']}:5555"

    def await_even_shares(workers):
        even = dict.fromkeys(map(address, workers), NUM_ENVS // len(workers))
        wait_until(lambda: step()["shares"] == even, f"the shares are {even}", 180)

    with Project(name, files, ZMQVEC_ENVS="tests.heavy.waiting_env:WaitingCartPole") as compose:
        workers = start_workers(compose, 2)
        program = ["run", "--rm", "-T", "--no-deps", "--entrypoint", "python", "trainer", "-m", MODULE]
        with following([*compose.command, *program], env=compose.variables) as step:
            await_even_shares(workers)
            first, second, third = workers = start_workers(compose, 3)
            await_even_shares(workers)
            assert step()["restarts"] == 0

            old = address(first)
            docker("kill", first)
            after_kill = step()
            assert after_kill["restarts"] > 0 and old not in after_kill["shares"]

            # Another container takes the old address, so the worker comes back at a new one.
            compose("run", "--detach", "--no-deps", "--entrypoint", "sleep infinity", "trainer")
            docker("start", first)
            assert address(first) != old

            # With one worker silent and the other dead, the rollout can only go on at the new address.
            docker("network", "disconnect", network, second)
            step()
            docker("kill", third)
            assert step()["shares"] == {address(first): NUM_ENVS}


def test_a_worker_counts_its_cores_from_quota_and_affinity(name, tmp_path, connect):
    cores = sorted(os.sched_getaffinity(0))
    for limit in ({"cpus": 1}, {"cpuset": str(cores[0])}):
        with Project(name, override(tmp_path, sim=limit)) as compose:
            start_workers(compose)
            with connect(compose) as envs:
                assert envs.num_envs == 1


@pytest.mark.filterwarnings("error:the policy runs in this process")
def test_a_worker_runs_a_policy_under_the_restrictions_of_a_pod(name, tmp_path, connect):
    pod = {"read_only": True, "tmpfs": ["/tmp:mode=1777"], "mem_limit": "1g"}
    pod["environment"] = {"ZMQVEC_MAX_POLICY_MEMORY_MB": "256"}
    with Project(name, override(tmp_path, sim=pod)) as compose:
        start_workers(compose)
        with connect(compose, num_envs=6) as envs:
            Lockstep(envs, reference := cartpoles(6))
            assert_replays(envs.rollout(zmqvec.Policy(model_for(envs, recurrent=True)), 100), reference)


def test_the_image_alone_does_not_serve_strangers(name):
    Project(name)("build")
    refusal = run("docker", "run", "--rm", "--network=none", name, "serve", "CartPole-v1", check=False)
    assert refusal.returncode != 0 and "--keys" in refusal.stderr


def test_the_image_has_the_compiled_loop_and_no_compiler(name):
    Project(name)("build")
    container = ["run", "--rm", "--network=none"]
    assert json.loads(docker(*container, name, "run", "--steps", 10, "--json"))["loop"] == "compiled"

    def compiler(image):
        return docker(*container, "--entrypoint", "sh", image, "-c", "command -v cc || true")

    assert compiler(name) == compiler(base_image())


def test_ports_are_on_loopback_unless_asked_and_the_pages_always(name):
    def hosts(**variables):
        config = Project(name, **variables)("--profile", "cpp", "config", "--format", "json").stdout
        services = json.loads(config)["services"]
        return {key: port["host_ip"] for key, each in services.items() for port in each.get("ports", ())}

    assert hosts() == dict.fromkeys(("sim", "sim-cpp", "watch"), "127.0.0.1")
    assert hosts(ZMQVEC_PUBLISH_IP="0.0.0.0") == {
        "sim": "0.0.0.0",
        "sim-cpp": "0.0.0.0",
        "watch": "127.0.0.1",
    }


def test_the_example_simulator_serves_more_pixels_than_shared_memory_holds(name, connect):
    beacon = runpy.run_path(ROOT / "docker" / "example" / "beacon.py")["Beacon"]
    Project(name)("build")
    with Project(name, "example/compose.yaml") as compose:
        (worker,) = start_workers(compose)
        reference = gym.vector.SyncVectorEnv([beacon] * 96)
        assert reference.observation_space.low.nbytes > inspect(worker)["HostConfig"]["ShmSize"] == 64 * 2**20
        with connect(compose, num_envs=96) as envs:
            Lockstep(envs, reference).step(4)


def test_the_cpp_profile_runs_the_cpp_worker(name, connect):
    twin = runpy.run_path(ROOT / "server" / "cpp" / "example" / "cartpole.py")["make_env"]
    with Project(name) as compose:
        whole_run = ["up", "--exit-code-from", "trainer-cpp", "trainer-cpp"]
        assert "steps" in compose("--profile", "cpp", *whole_run).stdout
        compose("--profile", "cpp", "up", "--detach", "sim-cpp")
        (worker,) = compose.containers("sim-cpp")
        assert published_ips(worker) == {"127.0.0.1"}
        with connect(compose, "sim-cpp", num_envs=8) as envs:
            Lockstep(envs, gym.vector.SyncVectorEnv([twin] * 8)).step(100)
        with pytest.raises(zmqvec.RefusedError, match="keys"):
            zmqvec.connect(compose.published("sim-cpp"))
        compose("stop", "sim-cpp")
        assert inspect(worker)["State"]["ExitCode"] == 0


def test_mujoco_atari_and_pybullet_equal_a_process_for_each_env(name, tmp_path, connect):
    need_module("pybullet")
    from tests.heavy.bullet_ball import Ball

    drawn = ["HalfCheetah-v5", "ale_py:ALE/Pong-v5"]
    factories = {env: partial(gym.make, env) for env in drawn} | {"ball.py:Ball": Ball}
    ball = ROOT / "tests" / "heavy" / "bullet_ball.py"
    mounted = override(tmp_path, sim={"volumes": [f"{ball}:/app/ball.py:ro"], "cpus": 1})
    image = {"ZMQVEC_EXTRAS": "mujoco,atari", "ZMQVEC_REQUIREMENTS": "pybullet"}
    with Project(f"{name}-extras", mounted, ZMQVEC_ENVS=" ".join(factories), **image) as compose:
        start_workers(compose)
        for env, factory in factories.items():
            with (
                contextlib.closing(gym.vector.AsyncVectorEnv([factory] * 4, context="spawn")) as reference,
                connect(compose, env=env, num_envs=4) as envs,
            ):
                Lockstep(envs, reference).step(60)
                assert len(envs.stats()) == (4 if factory is Ball else 1)

        for env in drawn:  # There is no display.
            with connect(compose, env=env, num_envs=1, render_mode="rgb_array") as envs:
                envs.reset(seed=0)
                envs.step(envs.action_space.sample())
                (frame,) = envs.render()
            assert frame.ndim == 3 and frame.std() > 10
