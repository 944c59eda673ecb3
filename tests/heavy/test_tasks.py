"""One vector env of several of the envs that workers serve."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support import tasks
from tests.support.links import kill_runner
from tests.support.workers import SNAPSHOT_KEY, Worker
from zmqvec import Remote


def serving(*names):
    served = (f"{name}=tests.support.tasks:{name}" for name in names)
    return Worker(*served, "--cores", 2, "--allow-snapshots", "--snapshot-key", SNAPSHOT_KEY)


@pytest.fixture(scope="module")
def workers():
    """The addresses of a worker with three tasks, and of one with only "moon"."""
    with ExitStack() as stack, ThreadPoolExecutor() as starter:
        catalogs = [("earth", "moon", "pendulum"), ("moon",)]
        yield [*starter.map(lambda names: stack.enter_context(serving(*names)).address, catalogs)]


class Twin:
    """Steps `envs` beside a SyncVectorEnv of these tasks."""

    def __init__(self, envs, names):
        self.envs, self.names = envs, names
        self.reference = SyncVectorEnv([getattr(tasks, name) for name in names])
        self.reference.action_space.seed(0)
        np.testing.assert_equal(envs.reset(seed=0), self.reference.reset(seed=0))

    def agree(self):
        for _ in range(20):
            actions = self.reference.action_space.sample()
            np.testing.assert_equal(self.envs.step(actions), self.reference.step(actions))
        assert all(len({self.names[env] for env in row["env_ids"]}) == 1 for row in self.envs.stats())


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])
def test_each_env_keeps_its_task_through_kills(workers, direct):
    names = ["moon", "earth", "earth", "moon"]
    with zmqvec.connect(workers[0], env=names, processes=1, direct=direct, on_failure="replay") as envs:
        twin = Twin(envs, names)
        twin.agree()
        assert [kill_runner(envs, batch) for batch in range(3)] == [[0], [1, 2], [3]]
        twin.agree()


def test_a_list_uses_each_worker_for_what_it_serves(workers):
    names = ["moon"] * 2 + ["earth"] * 4 + ["moon"] * 2
    with zmqvec.connect(workers, env=np.array(names), processes=2) as envs:
        Twin(envs, names).agree()
        assert [row["worker"] for row in envs.stats()] == [workers[1], workers[0], workers[0], workers[1]]


def test_remotes_name_their_tasks_and_keep_their_seeds(workers):
    remotes = [Remote(workers[0], env="earth", num_envs=1, seed=7), Remote(workers[0], num_envs=1)]
    with zmqvec.connect(remotes, env="moon") as envs:
        envs.reset()
        assert envs.np_random_seed[0] == 7
        Twin(envs, ["earth", "moon"]).agree()
    with zmqvec.connect([Remote(workers[0], num_envs=2, seed=7)], env=["moon", "earth"]) as envs:
        envs.reset()
        assert envs.np_random_seed == (7, 8)


@pytest.mark.parametrize("by", ["remotes", "list"])
def test_the_tasks_of_a_worker_that_is_down_run_elsewhere_and_move_only_where_they_are_served(workers, by):
    names = ["earth"] * 2 + ["moon"] * 4
    with socket.socket() as reserved:  # Nobody listens there.
        reserved.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{reserved.getsockname()[1]}"
        if by == "remotes":
            given = [Remote(down, env="earth", num_envs=2), Remote(workers[0], env="moon", num_envs=4)]
            options = {"workers": [*given, Remote(workers[1], env="moon", num_envs=1)]}
            names.append("moon")
        else:
            options = {"workers": [down, *workers], "env": names}
        envs = zmqvec.connect(**options, min_workers=2, processes=1, on_failure="restore", rebalance=True)
    with envs:
        twin = Twin(envs, names)
        for _ in range(2):
            twin.agree()
            envs.rebalance()
        assert {row["worker"] for row in envs.stats() if row["env_ids"][0] < 2} == {workers[0]}


def test_the_tasks_of_a_worker_that_stops_go_on_where_they_are_served(workers):
    names = ["earth", "moon", "earth"]
    with serving("earth", "moon") as leaving:
        remotes = [Remote(leaving.address, num_envs=2), Remote(workers[0], num_envs=1), workers[1]]
        with zmqvec.connect(remotes, env=names, on_failure="restore", rebalance=True) as envs:
            twin = Twin(envs, names)
            twin.agree()
            leaving.process.terminate()
            while any(row["worker"] == leaving.address for row in envs.stats()):
                twin.agree()
            twin.agree()
            assert envs.stats()[0]["worker"] == workers[0]


def test_mistakes_are_explained(workers):
    for error, message, remotes, options in [
        (
            zmqvec.RefusedError,
            "does not serve 'mars'. It serves earth, moon",
            workers,
            {"env": ["moon", "mars"]},
        ),
        (zmqvec.RefusedError, "does not serve 'earth'", [Remote(workers[1], env="earth")], {}),
        (zmqvec.RefusedError, "spaces differ", workers[0], {"env": ["moon", "pendulum"]}),
        (ValueError, "2 names for 3 envs", workers, {"env": ["moon"] * 2, "num_envs": 3}),
        (ValueError, "not in both", [Remote(workers[0], env="moon")], {"env": ["moon"]}),
        (
            ValueError,
            "needs its own num_envs",
            [Remote(workers[0], env="moon")],
            {"num_envs": 2, "min_workers": 1},
        ),
        (TypeError, "one per env", workers, {"env": []}),
        (TypeError, "one per env", workers, {"env": ["moon", None]}),
    ]:
        with pytest.raises(error, match=message):
            zmqvec.connect(remotes, **options)
    with pytest.raises(TypeError, match="only `connect` takes a list"):
        Remote(workers[0], env=["moon"])
