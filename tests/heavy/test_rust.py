"""The Rust client in client/rust, against real workers. The workers import their envs from this module."""

import contextlib
import json
import os
import re
import subprocess
import threading
import time
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import zmqvec
from tests.support.broken_rollouts import Echo
from tests.support.tools import need_module, need_program
from tests.support.worker_programs import QUICK_MINIMAL_WORKER, ROOT, ZMQVEC, listening

pytestmark = pytest.mark.timeout(900)  # The first test also builds the crate.

CRATE = ROOT / "client" / "rust"
PROMPT = 10  # Seconds; far below the timeouts that a missed failure would run into.


class Zoo(gym.Env):
    """Observes all ten spaces, and a picture large enough for a compressed frame."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        point = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Dict(
            picture=spaces.Box(0, 255, (160, 160, 3), np.uint8),
            pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
            dice=spaces.MultiDiscrete([6, 20]),
            word=spaces.Text(5, charset="abc"),
            either=spaces.OneOf([spaces.Discrete(2), point]),
            trail=spaces.Sequence(point),
            graph=spaces.Graph(point, spaces.Discrete(3)),
        )
        self.action_space = spaces.Dict(
            push=spaces.Box(-np.inf, 1, (2,), np.float64),
            keys=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5])]),
        )

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.picture = np.full((160, 160, 3), self.np_random.integers(256), np.uint8)
        return {**self.observation_space.sample(), "picture": self.picture}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {"began": True}

    def step(self, action):
        turn, dice = action["keys"]
        info = {"push": action["push"], "nested": {"word": f"turn {turn}"}} if turn else {}
        return self.observe(), float(action["push"].sum() + dice.sum()), bool(turn > 0), False, info

    def render(self):
        return self.picture


class Trouble(gym.Env):
    """Does nothing, except that the env with seed 3 calls `trouble` when it steps."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, trouble):
        self.trouble = trouble

    def reset(self, *, seed=None, options=None):
        self.chosen = seed == 3
        return 0, {}

    def step(self, action):
        if self.chosen:
            self.trouble()
        return 0, 0.0, False, False, {}


def raises():
    return Trouble(lambda: {}["missing"])


def crashes():
    return Trouble(lambda: os._exit(1))


def hangs():
    return Trouble(lambda: threading.Event().wait(120))


class Dawdler(gym.Env):
    """Takes a twentieth of a second for each step. With any seed but 0, its second step hangs."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.left = 10**9 if seed == 0 else 2
        return 0, {}

    def step(self, action):
        self.left -= 1
        time.sleep(0.05 if self.left else 120)
        return 0, 0.0, False, False, {}


def cargo(*arguments):
    command = [need_program("cargo"), *arguments]
    done = subprocess.run(command, cwd=CRATE, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def example():
    built = cargo("build", "--example", "rollout", "--message-format", "json-render-diagnostics")
    return next(path for line in built.splitlines() if (path := json.loads(line).get("executable")))


@pytest.fixture(autouse=True)
def no_ambient_keys(monkeypatch):
    monkeypatch.delenv("ZMQVEC_KEYS", raising=False)


@dataclass
class Worker:
    address: str
    process: subprocess.Popen


@pytest.fixture
def serve(tmp_path_factory):
    def start(env, *flags):
        log = tmp_path_factory.mktemp("worker") / "log"
        command = [*ZMQVEC, "serve", env, "--bind", "tcp://127.0.0.1:0", *map(str, flags)]
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
        stack.callback(process.kill)
        stack.callback(process.wait, 30)
        stack.callback(process.terminate)
        deadline = time.monotonic() + 60
        while not (found := re.search(r"listening on (tcp://127\.0\.0\.1:\d+)\D", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        return Worker(found[1], process)

    with contextlib.ExitStack() as stack:
        yield start


def command(example, addresses, *flags):
    return [example, ",".join(addresses), "--json", *map(str, flags)]


def rollout(example, addresses, *flags):
    done = subprocess.run(command(example, addresses, *flags), capture_output=True, text=True, timeout=120)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert lines and done.returncode == ("error" in lines[-1]), done.stderr
    return lines


def from_json(value):
    """Turn the example's arrays into NumPy's."""
    if isinstance(value, list):
        return tuple(from_json(item) for item in value)
    if "dtype" in value:
        return np.array(value["items"], value["dtype"]).reshape(value["shape"])
    return {key: from_json(item) for key, item in value.items()}


def bits(value):
    """A form of JSON or Python values that is equal only if dtypes, shapes and bits are."""
    if isinstance(value, dict) and "dtype" in value:
        value = from_json(value)
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    return value


def plain(value):
    """Drop dtypes, which a number in an info gains or not, depending on the form that it travels in."""
    if isinstance(value, dict):
        return plain(from_json(value)) if "dtype" in value else {k: plain(v) for k, v in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def assert_python_repeats(lines, envs, seed):
    """Give the Python client the Rust client's seed and actions, and expect the same results."""
    assert "error" not in lines[-1], lines[-1]
    obs, infos = envs.reset(seed=seed)
    assert bits(lines[0]["obs"]) == bits(obs)
    assert list(map(plain, lines[0]["infos"])) == list(map(plain, infos))
    for line in lines[1:]:
        obs, rewards, terminations, truncations, infos = envs.step(from_json(line["actions"]))
        assert bits(line["obs"]) == bits(obs)
        assert bits(np.array(line["rewards"])) == bits(rewards)
        assert (line["terminations"], line["truncations"]) == (terminations.tolist(), truncations.tolist())
        assert list(map(plain, line["infos"])) == list(map(plain, infos))
    assert any(any(line["terminations"] + line["truncations"]) for line in lines[1:-1]), "no autoreset"


@pytest.mark.parametrize(
    "arguments", [("test",), ("fmt", "--check"), ("clippy", "--all-targets", "--", "-D", "warnings")], ids=str
)
def test_cargo_passes(arguments):
    cargo(*arguments)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_rollout_over_two_workers_equals_the_python_clients(example, serve, env):
    addresses = [serve(env).address, serve(env).address]
    lines = rollout(example, addresses, "--num-envs", 7, "--steps", 250, "--seed", 11)
    assert len(lines) == 251
    with zmqvec.connect(",".join(addresses), num_envs=7, infos="list") as envs:
        assert_python_repeats(lines, envs, seed=11)


def test_all_ten_spaces_infos_and_pictures_equal_the_python_clients(example, serve):
    addresses = [serve(f"{__name__}:Zoo").address for _ in range(2)]
    *lines, last = rollout(example, addresses, "--num-envs", 5, "--steps", 8, "--seed", 5, "--render")
    assert "frames" in last, last
    with zmqvec.connect(",".join(addresses), num_envs=5, infos="list", render_mode="rgb_array") as envs:
        assert_python_repeats(lines, envs, seed=5)
        assert bits(last["frames"]) == bits(envs.render())


def test_a_worker_without_features_gives_the_same_rollout(example, serve):
    flags = "--num-envs", 4, "--steps", 100
    expected = rollout(example, [serve("CartPole-v1").address], *flags)
    with listening(*QUICK_MINIMAL_WORKER, "CartPole-v1") as address:
        assert rollout(example, [address], *flags) == expected
    assert len(expected) == 101


def saved_model(folder, env, **options):
    import onnx  # Not at the top, where it would slow every runner that takes its env from here.

    from tests.support.policies import model_for

    model = onnx.load_from_string(model_for(env, **options))
    for node in model.graph.node:
        if node.output == ["action.level"]:  # Echo's Box of integers.
            node.CopyFrom(onnx.helper.make_node("Cast", node.input, node.output, to=onnx.TensorProto.INT32))
    onnx.save(model, path := folder / "model.onnx")
    return path


def test_a_model_over_two_workers_gives_the_python_clients_rollouts(example, serve, tmp_path):
    addresses = [serve(f"{Echo.__module__}:Echo", "--allow-policies", "--cores", n).address for n in (1, 2)]
    model = saved_model(tmp_path, Echo, recurrent=True)
    _, *lines = rollout(example, addresses, "--num-envs", 7, "--steps", 140, "--seed", 3, "--policy", model)
    with zmqvec.connect(addresses[0], num_envs=7, infos="list") as envs:
        envs.reset(seed=3)
        returns, lengths = np.zeros((2, 7))
        for line, steps in zip(lines, (128, 12), strict=True):
            expected = envs.rollout(zmqvec.Policy(model), steps)
            for name in ("obs", "actions", "outputs", "state", "next_state"):
                assert bits(line[name]) == bits(getattr(expected, name)), name
            for name in ("rewards", "terminations", "truncations", "valid"):
                assert line[name] == getattr(expected, name).ravel().tolist(), name
            assert [[*map(plain, own)] for own in line["infos"]] == [
                [*map(plain, own)] for own in expected.infos
            ]
            assert not expected.valid.all(), "no autoreset"
            assert (line["returns"], line["lengths"]) == (returns.tolist(), lengths.tolist())
            for rewards, valid, ended in zip(
                expected.rewards, expected.valid, expected.terminations, strict=True
            ):
                returns, lengths = (returns + rewards) * ~ended, (lengths + valid) * ~ended


def test_the_timeout_holds_for_each_step_of_a_rollout(example, serve, tmp_path):
    address = serve(f"{__name__}:Dawdler", "--allow-policies").address
    flags = "--num-envs", 1, "--timeout", 4, "--steps", 100, "--policy", saved_model(tmp_path, Dawdler)
    with running(command(example, [address], *flags, "--seed", 1)) as stuck:
        assert rollout(example, [address], *flags)[-1]["valid"] == [True] * 100
        output, _ = stuck.communicate(timeout=PROMPT)
    assert json.loads(output.splitlines()[-1])["error"] == "Timeout"


def test_a_worker_that_runs_no_models_is_named(example, tmp_path):
    model = saved_model(tmp_path, gym.make("CartPole-v1"))
    with listening(*QUICK_MINIMAL_WORKER, "CartPole-v1") as address:
        last = rollout(example, [address], "--policy", model)[-1]
    assert last == {"error": "Refused", "detail": "unsupported", "worker": address, "env_ids": []}


def test_envs_that_cannot_share_a_process_get_one_each(example, serve):
    need_module("pybullet")
    address = serve("tests.heavy.bullet_ball:Ball", "--cores", "1").address
    lines = rollout(example, [address], "--num-envs", 3, "--steps", 30, "--seed", 5)
    with zmqvec.connect(address, num_envs=3, processes=3, infos="list") as envs:
        assert_python_repeats(lines, envs, seed=5)


def keygen(folder):
    subprocess.run([*ZMQVEC, "keygen", folder], check=True, capture_output=True, timeout=60)
    return folder


def test_rollout_with_keys_equals_the_python_clients(example, serve, tmp_path):
    keys = keygen(tmp_path / "keys")
    address = serve("CartPole-v1", "--keys", keys).address
    lines = rollout(example, [address], "--num-envs", 3, "--steps", 60, "--keys", keys)
    with zmqvec.connect(address, num_envs=3, infos="list", keys=keys) as envs:
        assert_python_repeats(lines, envs, seed=0)


@pytest.mark.parametrize("wrong", ["client.key_secret", "server.key", "client has none", "worker has none"])
def test_a_wrong_key_is_refused_promptly(example, serve, tmp_path, wrong):
    right, other = keygen(tmp_path / "right"), keygen(tmp_path / "other")
    address = serve("CartPole-v1", *(() if wrong == "worker has none" else ("--keys", right))).address
    for name in {"client.key_secret", "server.key"} - {wrong}:
        (other / name).write_bytes((right / name).read_bytes())
    flags = () if wrong == "client has none" else ("--keys", other)
    start = time.monotonic()
    lines = rollout(example, [address], "--connect-timeout", 60, *flags)
    assert lines == [{"error": "Refused", "detail": "unauthorized", "worker": address, "env_ids": []}]
    assert time.monotonic() - start < PROMPT


@pytest.mark.parametrize(
    ("env", "timeout", "error", "detail"),
    [("raises", 60, "Env", "KeyError"), ("crashes", 60, "WorkerLost", None), ("hangs", 3, "Timeout", None)],
)
def test_a_failing_env_gives_its_typed_error_promptly(example, serve, env, timeout, error, detail):
    addresses = [serve(f"{__name__}:{env}").address for _ in range(2)]
    arguments = command(example, addresses, "--num-envs", 4, "--timeout", timeout)
    with running(arguments) as client:
        assert "obs" in json.loads(client.stdout.readline())
        start = time.monotonic()
        line = json.loads(client.stdout.readline())
        assert client.wait(PROMPT) == 1
    assert time.monotonic() - start < PROMPT
    assert (line["error"], line["detail"], line["worker"]) == (error, detail, addresses[1])
    assert line["env_ids"] in ([3], [2, 3])  # The whole batch fails unless the env raised.


def test_a_killed_worker_is_lost_promptly(example, serve):
    survivor, victim = serve("CartPole-v1"), serve("CartPole-v1")
    arguments = command(example, [survivor.address, victim.address], "--num-envs", 2, "--steps", 10**9)
    with running(arguments) as client:
        assert "obs" in json.loads(client.stdout.readline())
        victim.process.kill()
        output, _ = client.communicate(timeout=PROMPT)
    last = json.loads(output.splitlines()[-1])
    assert last == {"error": "WorkerLost", "detail": None, "worker": victim.address, "env_ids": [1]}


def test_a_paused_client_keeps_its_envs_past_the_lease(example, serve):
    address = serve("CartPole-v1", "--lease", 2, "--max-envs", 1).address
    # Nobody reads its output, so the example soon blocks on a full pipe and only its lease thread goes on.
    with running(command(example, [address], "--num-envs", 1, "--steps", 10**9)) as client:
        assert "obs" in json.loads(client.stdout.readline())
        with pytest.raises(zmqvec.RefusedError):
            zmqvec.connect(address, num_envs=1, wait=6).close()
        client.kill()
        zmqvec.connect(address, num_envs=1, wait=30).close()


@contextlib.contextmanager
def running(arguments):
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield process
        finally:
            process.kill()
