"""`make_vec` in the place of AsyncVectorEnv, and what `import zmqvec` gives."""

import json
import multiprocessing
import os
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import zmqvec
from tests.support.envs import Counter, Puppet
from tests.support.reference import assert_same_rollout
from tests.support.workers import ROOT, Worker

ONES = np.ones(5, int)


def run_python(*arguments, **popen):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=100, **popen)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_loads_no_extra():
    loaded = run_python(
        "-c", "import sys; from zmqvec import *; print(*sys.modules)", cwd=ROOT
    ).stdout.split()
    unwanted = {"typer", "click", "rich", "torch", "stable_baselines3", "ray", "imageio", "prometheus_client"}
    unwanted |= {"ale_py", "mujoco", "envpool", "pygame", "gym"}
    assert not unwanted & {name.partition(".")[0] for name in loaded}


_MODULES_OF_A_START = """
import gc, json, sys, gymnasium

before = set(sys.modules)
import zmqvec

def make():
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.look = lambda: [[*sys.modules.keys() - before], gc.isenabled()]
    return env

imported = set(sys.modules)
with zmqvec.make_vec(make, 1, wrappers=[gymnasium.wrappers.RecordEpisodeStatistics]) as envs:
    envs.reset(seed=0)
    envs.step([0])
    envs.clone(0, [0])
    print(json.dumps([[*imported - before], [*sys.modules.keys() - imported], *envs.call("look")[0]]))
"""


def test_a_start_loads_only_what_each_process_needs():
    imported, later, in_runner, collects = json.loads(run_python("-c", _MODULES_OF_A_START, cwd=ROOT).stdout)
    assert "importlib.metadata" not in imported
    assert not [name for name in later if name.startswith("zmqvec")], "these could find no free descriptor"
    unwanted = {
        "zmqvec.client",
        "zmqvec.worker.serve",
        "zmqvec.cli",
        "importlib.metadata",
        "tomllib",
        "asyncio",
    }
    assert "zmqvec.worker.server" in in_runner and not unwanted & set(in_runner)
    assert collects


def test_an_env_can_import_every_export():
    def make():
        package = sys.modules["zmqvec"]
        found = {name: getattr(package, name).__module__ for name in package.__all__}
        return Counter(tag=[found, hasattr(package, "nothing")])

    with zmqvec.make_vec(make, 1) as envs:
        expected = {name: getattr(zmqvec, name).__module__ for name in zmqvec.__all__}
        assert envs.get_attr("tag") == ([expected, False],)


def test_it_takes_the_arguments_of_async_vector_env():
    env_fns = [partial(Counter, tag=env) for env in range(3)]
    mode = AutoresetMode.SAME_STEP
    theirs = {"shared_memory": False, "copy": False, "context": "spawn", "daemon": False, "worker": None}
    metadata = dict(Counter.metadata)
    with zmqvec.make_vec(env_fns=env_fns, observation_mode="same", autoreset_mode=mode, **theirs) as envs:
        assert Counter.metadata == metadata  # Checked first, since an older SyncVectorEnv writes to it.
        assert isinstance(envs, VectorEnv)
        assert_same_rollout(envs, SyncVectorEnv(env_fns, autoreset_mode=mode), 20)
        assert os.getpid() not in [row["pid"] for row in envs.stats()]


def test_max_concurrency_bounds_the_processes():
    with zmqvec.make_vec([Counter] * 4, max_concurrency=1) as envs:
        assert len(envs.stats()) == 1
    with pytest.raises(ValueError, match="max_concurrency"):
        zmqvec.make_vec([Counter] * 4, max_concurrency=0)


def test_a_factory_may_hold_a_multiprocessing_proxy():
    with multiprocessing.get_context("spawn").Manager() as manager:
        built = manager.list()
        zmqvec.make_vec([lambda: built.append(1) or Counter()] * 2).close()
        assert list(built) == [1, 1]


def test_async_pairs_keep_their_order(open_envs, path):
    envs = open_envs("Counter", path)
    for wait in (envs.reset_wait, envs.step_wait, envs.call_wait):
        with pytest.raises(NoAsyncCallError):
            wait()
    envs.reset_async(seed=3, options={"level": 1})
    for call in (partial(envs.step_async, ONES), envs.reset, partial(envs.set_attr, "tag", 1)):
        with pytest.raises(AlreadyPendingCallError, match="pending call to `reset`"):
            call()
    with pytest.raises(NoAsyncCallError):
        envs.step_wait()
    assert envs.reset_wait(timeout=60)[0].shape == (5, 4)
    envs.step_async(ONES)
    assert envs.step_wait(timeout=60)[1].tolist() == [1] * 5
    envs.call_async("describe", 1, name=2)
    assert envs.call_wait(timeout=60) == ((0, (1,), {"name": 2}),) * 5
    envs.step_async(ONES)
    with pytest.warns(UserWarning, match="pending call to `step`"):
        envs.close()
    envs.close()
    for call in (envs.reset, partial(envs.step, ONES), envs.render, envs.recv, partial(envs.call, "tag")):
        with pytest.raises(ClosedEnvironmentError):
            call()


def test_step_wait_can_poll(open_envs, tmp_path):
    envs = open_envs("Counter")
    envs.reset()
    envs.set_attr("gate", str(tmp_path / "open"), env_ids=[2])
    envs.step_async(ONES)
    for timeout in (0, 0.02):
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout)
    (tmp_path / "open").touch()
    assert envs.step_wait()[0][:, :3].tolist() == [[1, 1, 1]] * 5


def bounded(high, size=2):
    env = Puppet()
    env.observation_space = spaces.Box(0, high, (size,), np.float32)
    return env


def test_bounds_may_differ_only_on_request():
    env_fns = [partial(bounded, high) for high in (1, 2, 3)]
    with pytest.raises(RuntimeError, match="observation_mode='different'"):
        zmqvec.make_vec(env_fns, processes=0)
    with pytest.raises(RuntimeError, match="spaces differ"):
        zmqvec.make_vec([*env_fns, partial(bounded, 1, 3)], processes=0, observation_mode="different")
    custom = spaces.Box(0, 9, (3, 2)), spaces.Box(0, 9, (2,))
    for mode, processes in (("different", 2), (custom, 0)):
        with zmqvec.make_vec(env_fns, processes=processes, observation_mode=mode) as envs:
            assert_same_rollout(envs, SyncVectorEnv(env_fns, observation_mode=mode), 2)


def test_two_workers_with_different_spaces_under_one_name_are_refused(shared_workers):
    first, second = shared_workers
    remotes = [zmqvec.Remote(first), zmqvec.Remote(second, env_kwargs={"space": "multi_binary"})]
    with pytest.raises(zmqvec.RefusedError) as caught:
        zmqvec.connect(remotes, env="tests.support.envs:Sampler", env_kwargs={"space": "discrete"})
    assert all(part in str(caught.value) for part in (first, second, "Discrete(5, start=-2)", "MultiBinary"))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (["CartPole-v1"], {"num_env": 2}, TypeError, "num_envs"),
        (["CartPole-v1"], {"gravity": 2}, TypeError, "env_kwargs"),
        (["CartPol-v1"], {}, ValueError, "CartPole-v1"),
        (["CartPole-v1", 0], {}, ValueError, "num_envs"),
        (["CartPole-v1", 2], {"env_kwargs": [{}]}, ValueError, "env_kwargs"),
        (["CartPole-v1"], {"autoreset_mode": "never"}, ValueError, "autoreset_mode"),
        (["CartPole-v1"], {"wrappers": gym.wrappers.ClipAction}, TypeError, "wrappers"),
        ([[Counter] * 2, 3], {}, ValueError, "num_envs"),
        ([[]], {}, ValueError, "0 env factories"),
        ([[Puppet()]], {}, TypeError, "lambda"),
        ([Puppet()], {}, TypeError, "lambda"),
    ],
)
def test_a_mistaken_argument_is_explained(arguments, options, error, words):
    with pytest.raises(error, match=words):
        zmqvec.make_vec(*arguments, processes=0, **options)


def test_with_no_processes_a_debugger_reaches_the_envs():
    built = []
    with zmqvec.make_vec(lambda: built.append(Counter()) or built[-1], 2, processes=0) as envs:
        envs.reset()
        with pytest.raises(zmqvec.EnvError) as caught:
            envs.step([3, Counter.POISON])
    assert [env.total for env in built] == [3, 0]
    assert type(caught.value.__cause__) is ZeroDivisionError


SCRIPT = """
import dataclasses, json, os
import gymnasium as gym
import numpy as np
import zmqvec
from neighbour import SCALE

print("started", flush=True)

@dataclasses.dataclass
class Note:
    text: str

class Words(gym.Space):
    def contains(self, x): return True
    def __eq__(self, other): return isinstance(other, Words)

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1000), Words()

    def __init__(self, start=0):
        self.start, self.built_in = start, os.getpid()
        self.threads = os.environ.get("OMP_NUM_THREADS")

    def reset(self, seed=None, options=None):
        return self.start * SCALE, {}

    def step(self, action):
        return len(action), 1.0, False, False, {"note": Note(action)}

gym.register("ByClass-v0", Mine, kwargs={"start": 1})
gym.register("ByName-v0", "__main__:Mine", kwargs={"start": 2})
offset = 3
envs = zmqvec.make_vec(
    [Mine, lambda: gym.make("ByClass-v0"), "ByName-v0", lambda: Mine(offset)],
    wrappers=[lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + offset)],
    processes=2,
)
assert isinstance(envs.single_action_space, Words)
assert envs.reset()[0].tolist() == [0, 10, 20, 30]
obs, rewards, _, _, infos = envs.step(("a", "bb", "ccc", ""))
assert (obs.tolist(), rewards.tolist(), infos["note"][1]) == ([1, 2, 3, 0], [4] * 4, Note("bb"))
assert envs.get_attr("built_in") == tuple(row["pid"] for row in envs.stats() for _ in row["env_ids"])
print(json.dumps(envs.get_attr("threads")))
"""


def test_a_script_needs_no_guard_and_no_close(tmp_path):
    (tmp_path / "neighbour.py").write_text("SCALE = 10")
    (tmp_path / "train.py").write_text(SCRIPT)
    environ = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    done = run_python(str(tmp_path / "train.py"), env=environ)
    started, threads = done.stdout.splitlines()
    assert (started, json.loads(threads)) == ("started", ["1"] * 4)
    assert "Traceback" not in done.stderr


def test_the_user_s_number_of_math_threads_is_kept():
    worker = Worker(
        "tests.support.envs:Counter", "--allow-attr", "math_threads", env={"OMP_NUM_THREADS": "3"}
    )
    with worker, zmqvec.connect(worker.address, 1) as envs:
        (chosen,) = envs.call("math_threads")
    assert chosen[0] == "3"
    assert "1" not in chosen
