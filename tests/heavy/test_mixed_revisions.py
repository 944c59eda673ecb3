"""Workers whose simulators differ: refused at the start, and the last resort in mid-run."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import zmqvec
from tests.support.links import kill_runner
from tests.support.noise import user_warnings
from tests.support.proxy import Proxy
from tests.support.workers import SNAPSHOT_KEY, Worker, wait_until
from zmqvec.cli.app import app

SOURCE = """
import gymnasium as gym

class Sim(gym.Env):  # {comment}
    observation_space, action_space = gym.spaces.Discrete(1 << 30), gym.spaces.Discrete(2)

    def __init__(self, level=0, name=""):
        self.position = level

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {{}}

    def step(self, action):
        self.position += {speed}
        return self.position, 0.0, False, False, {{}}
"""
VERSIONS = {"old": ("", 1), "twin": ("", 1), "reworded": ("new", 1), "faster": ("", 2)}
PATIENT = {"connect_timeout": 60, "max_restarts": 1}


def serve(folder, comment, speed):
    folder.mkdir(exist_ok=True)
    (folder / "sim.py").write_text(SOURCE.format(comment=comment, speed=speed))
    flags = ["--allow-kwarg", "all", "--cores", 2, "--allow-snapshots", "--snapshot-key", SNAPSHOT_KEY]
    return Worker(f"sim={folder}/sim.py:Sim", *flags)


@pytest.fixture(scope="module")
def at(tmp_path_factory):
    """The address of each of VERSIONS. None tells its revision before it has opened a batch."""
    folder = tmp_path_factory.mktemp("versions")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        started = pool.map(lambda name: stack.enter_context(serve(folder / name, *VERSIONS[name])), VERSIONS)
        yield {name: worker.address for name, worker in zip(VERSIONS, started, strict=True)}


def homes(envs):
    return {row["worker"] for row in envs.stats()}


def step(envs):
    """Return the observations, and the envs that are flagged."""
    obs, *_, infos = envs.step(np.ones(envs.num_envs, int))
    return obs.tolist(), np.flatnonzero(infos.get("worker_failure", [])).tolist()


def start_on(stack, first, others, **options):
    """Return two envs that have taken a step on the worker `first`, and may go to the `others`."""
    workers = [zmqvec.Remote(first, num_envs=2, processes=1), *others]
    envs = stack.enter_context(zmqvec.connect(workers, 2, **PATIENT | options))
    envs.reset(seed=0)
    assert step(envs) == ([1, 1], [])
    return envs


def test_a_mix_among_equal_arguments_is_refused_unless_it_is_allowed(at):
    pair = [at["old"], at["faster"]]
    for kwargs in ({}, [{"level": 1000, "name": "a"}, {"name": "a", "level": int("1000")}]):
        with pytest.raises(zmqvec.RefusedError, match=r"revision.*same_revision=False.*min_workers"):
            zmqvec.connect(pair, 2, env_kwargs=kwargs)
    with user_warnings() as seen, zmqvec.connect(pair, 2, same_revision=False) as envs:
        envs.reset()
        assert (step(envs), seen) == (([1, 2], []), [])


def test_a_mix_among_other_arguments_gets_a_warning_and_is_refused_only_on_request(at):
    pair, kwargs = [at["old"], at["faster"]], [{"level": 0}, {"level": 1}]
    with pytest.warns(UserWarning, match="mixes"):
        zmqvec.connect(pair, 2, env_kwargs=kwargs).close()
    with pytest.raises(zmqvec.RefusedError, match="same_revision=True"):
        zmqvec.connect(pair, 2, env_kwargs=kwargs, same_revision=True)


def test_zmqvec_run_refuses_a_mix_unless_it_is_allowed(at):
    command = ["run", "--workers", f"{at['old']},{at['faster']}", "--num-envs", "2", "--steps", "2"]
    refused = CliRunner().invoke(app, command)
    assert refused.exit_code and "--no-same-revision" in refused.output
    assert CliRunner().invoke(app, [*command, "--no-same-revision"]).exit_code == 0


def test_min_workers_leaves_the_odd_worker_out(at):
    with zmqvec.connect([at["faster"], at["old"], at["twin"]], 3, min_workers=2, **PATIENT) as envs:
        assert homes(envs) == {at["old"], at["twin"]}


def test_a_recovery_passes_over_another_revision(at, stack):
    home = stack.enter_context(Proxy(at["old"]))
    envs = start_on(stack, home.address, [at["faster"], at["twin"]], on_failure="replay", direct=False)
    home.target = at["faster"]
    home.cut()
    assert (step(envs), homes(envs)) == (([2, 2], []), {at["twin"]})


@pytest.mark.parametrize("on_failure", ["replay", "restore"])
@pytest.mark.parametrize(("version", "result"), [("reworded", ([2, 2], [])), ("faster", ([1, 1], [0, 1]))])
def test_another_revision_is_the_last_resort_and_flags_envs_that_differ(
    at, stack, on_failure, version, result
):
    home = stack.enter_context(Proxy(at["old"]))
    envs = start_on(stack, home.address, [], on_failure=on_failure, direct=False)
    home.target = at[version]
    home.cut()
    with pytest.warns(UserWarning, match="mixes"):
        assert step(envs) == result


def test_envs_move_to_another_revision_only_when_their_worker_leaves(at, stack, tmp_path):
    home = stack.enter_context(serve(tmp_path, *VERSIONS["old"]))
    remotes = [zmqvec.Remote(home.address, num_envs=8), at["reworded"]]
    # With two batches, a stall in one could have their envs divided anew on the same worker.
    envs = zmqvec.connect(remotes, 8, processes=1, on_failure="restore", rebalance=True, **PATIENT)
    stack.enter_context(envs)
    envs.reset(seed=0)
    for _ in range(3):  # The first finds out what the other worker has.
        step(envs)
        assert envs.rebalance() == []
        assert homes(envs) == {home.address}
    home.process.terminate()
    positions = iter(range(4, 1 << 30))

    def has_left():
        assert step(envs) == ([next(positions)] * 8, [])
        return homes(envs) == {at["reworded"]}

    with pytest.warns(UserWarning, match="mixes"):
        wait_until(has_left, "the move", 60)
    assert not any(row["restarts"] for row in envs.stats())


def test_a_simulator_that_is_edited_under_its_only_worker_ends_no_run(stack, tmp_path):
    worker = stack.enter_context(serve(tmp_path, *VERSIONS["old"]))
    envs = start_on(stack, worker.address, [], on_failure="restart")
    (tmp_path / "sim.py").write_text(SOURCE.format(comment="edited", speed=2))
    kill_runner(envs, 0)
    with pytest.warns(UserWarning, match="mixes"):
        assert step(envs) == ([1, 1], [0, 1])
