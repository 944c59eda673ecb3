"""The image and the Compose files that users get, on a real Docker engine."""

import contextlib
import json
import os
import runpy

import gymnasium as gym
import pytest

import zmqvec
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
from tests.heavy.lockstep import Lockstep, workers_in_use
from zmqvec.transport.keys import generate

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


def published_ips(container):
    return {port["HostIp"] for port in inspect(container)["NetworkSettings"]["Ports"]["5555/tcp"]}


@contextlib.contextmanager
def replaying_trainer(compose):
    """Run container_trainer.py as the service `trainer`. Yields a function that has it take some steps."""
    mount = ["--volume", f"{ROOT / 'tests'}:/app/tests:ro"]
    program = ["--entrypoint", "python", "trainer", "-m", "tests.heavy.container_trainer"]
    with compose.start("run", "--rm", "-T", "--no-deps", *mount, *program) as process:

        def step(count):
            print(count, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, "the trainer failed"
            return json.loads(answer)

        try:
            yield step
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_up_builds_a_pool_whose_trainer_succeeds(name):
    with Project(name) as compose:
        compose("up", "--detach")
        assert "steps" in finish(compose)
        workers = compose.containers("sim")
        assert len(workers) == 2
        for worker in workers:
            assert inspect(worker)["State"]["Health"]["Status"] == "healthy"
            assert docker("exec", worker, "id", "-u") == "10001"
            assert published_ips(worker) == {"127.0.0.1"}

        with zmqvec.connect(compose.published(), num_envs=6) as envs:
            Lockstep(envs, cartpoles(6)).step(100)
            assert len(workers_in_use(envs)) == 2
            compose("stop", "sim")
        # A worker that outstayed Compose's grace period would have been killed, with status 137.
        assert [inspect(worker)["State"]["ExitCode"] for worker in workers] == [0, 0]


def test_a_rollout_on_three_workers_outlives_a_kill_a_move_and_a_cut(name):
    """The trainer is in a container, and knows nothing but the name `sim`."""
    network = f"{name}_default"

    def address(container):
        return f"tcp://{inspect(container)['NetworkSettings']['Networks'][network]['IPAddress']}:5555"

    with Project(name) as compose:
        compose("up", "--wait", "--scale", "sim=3", "sim")
        first, second, third = workers = compose.containers("sim")
        with replaying_trainer(compose) as step:
            assert step(50)["workers"] == sorted(map(address, workers))

            old = address(first)
            docker("kill", first)
            after_kill = step(50)
            assert after_kill["restarts"] > 0 and old not in after_kill["workers"]

            # Another container takes the old address, so the worker comes back at a new one.
            compose("run", "--detach", "--no-deps", "--entrypoint", "sleep infinity", "trainer")
            docker("start", first)
            wait_until(lambda: inspect(first)["State"]["Health"]["Status"] == "healthy", "it is back")
            assert address(first) != old
            step(20)

            # With one worker silent and the other dead, the rollout can only go on at the new address.
            docker("network", "disconnect", network, second)
            step(50)
            docker("kill", third)
            assert step(100)["workers"] == [address(first)]


def test_a_worker_counts_its_cores_from_quota_and_affinity(name, tmp_path):
    cores = sorted(os.sched_getaffinity(0))
    for limit in ({"cpus": 1}, {"cpuset": str(cores[0])}):
        override = tmp_path / "limit.yaml"
        override.write_text(json.dumps({"services": {"sim": limit}}))
        with Project(name, override) as compose:
            compose("up", "--wait", "--scale", "sim=1", "sim")
            with zmqvec.connect(compose.published()) as envs:
                assert envs.num_envs == 1


def test_the_image_alone_does_not_serve_strangers(name):
    Project(name)("build", "sim")
    refusal = run("docker", "run", "--rm", "--network=none", name, "serve", "CartPole-v1", check=False)
    assert refusal.returncode != 0 and "--keys" in refusal.stderr


def test_the_image_has_the_compiled_loop_and_no_compiler(name):
    Project(name)("build", "sim")
    container = ["run", "--rm", "--network=none"]
    assert json.loads(docker(*container, name, "run", "--steps", 10, "--json"))["loop"] == "compiled"

    def compiler(image):
        return docker(*container, "--entrypoint", "sh", image, "-c", "command -v cc || true")

    assert compiler(name) == compiler(base_image())


def test_the_keys_override_admits_only_key_holders(name, tmp_path):
    keys = tmp_path / "keys"
    generate(keys)
    owner = f"{os.getuid() or 1234}:{os.getgid() or 1234}"  # Never root, nor the image's own user.
    run("chown", "-R", owner, keys)
    variables = {"ZMQVEC_KEYS": str(keys), "ZMQVEC_USER": owner}
    configured = json.loads(
        Project(name, "compose.keys.yaml", **variables)("config", "--format", "json").stdout
    )
    assert [port["host_ip"] for port in configured["services"]["sim"]["ports"]] == ["0.0.0.0"]

    with Project(name, "compose.keys.yaml", ZMQVEC_PUBLISH_IP="127.0.0.1", **variables) as compose:
        compose("--profile", "cpp", "up", "--detach")
        for workers, trainer in (("sim", "trainer"), ("sim-cpp", "trainer-cpp")):
            finish(compose, trainer)
            zmqvec.connect(compose.published(workers), keys=keys).close()
            with pytest.raises(zmqvec.RefusedError):
                zmqvec.connect(compose.published(workers))


def test_the_example_simulator_serves_more_pixels_than_shared_memory_holds(name):
    beacon = runpy.run_path(ROOT / "docker" / "example" / "beacon.py")["Beacon"]
    Project(name)("build")
    with Project(name, "example/compose.yaml") as compose:
        compose("up", "--wait", "--scale", "sim=1", "sim")
        (worker,) = compose.containers("sim")
        reference = gym.vector.SyncVectorEnv([beacon] * 96)
        assert reference.observation_space.low.nbytes > inspect(worker)["HostConfig"]["ShmSize"] == 64 * 2**20
        with zmqvec.connect(compose.published(), num_envs=96) as envs:
            Lockstep(envs, reference).step(4)


def test_the_cpp_profile_runs_the_cpp_worker(name):
    twin = runpy.run_path(ROOT / "server" / "cpp" / "example" / "cartpole.py")["make_env"]
    with Project(name) as compose:
        compose("--profile", "cpp", "up", "--detach")
        assert "steps" in finish(compose, "trainer-cpp")
        (worker,) = compose.containers("sim-cpp")
        assert published_ips(worker) == {"127.0.0.1"}
        with zmqvec.connect(compose.published("sim-cpp"), num_envs=8) as envs:
            Lockstep(envs, gym.vector.SyncVectorEnv([twin] * 8)).step(100)
        compose("stop", "sim-cpp")
        assert inspect(worker)["State"]["ExitCode"] == 0


def test_extras_render_without_a_display(name):
    served = ["HalfCheetah-v5", "ale_py:ALE/Pong-v5"]
    with Project(f"{name}-extras", ZMQVEC_EXTRAS="mujoco,atari", ZMQVEC_ENVS=" ".join(served)) as compose:
        compose("up", "--wait", "--scale", "sim=1", "sim")
        for env in served:
            with zmqvec.connect(compose.published(), env=env, num_envs=1, render_mode="rgb_array") as envs:
                envs.reset(seed=0)
                envs.step(envs.action_space.sample())
                (frame,) = envs.render()
            assert frame.ndim == 3 and frame.std() > 10
