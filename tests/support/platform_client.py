"""Programs that the tests run under other Pythons: `python -m tests.support.platform_client NAME ARGS`."""

import os
import signal
import sys

import numpy as np
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.envs import Camera
from tests.support.reference import assert_same, assert_same_rollout, sync


class Projector(Camera):
    """Its infos are far larger than a socket's buffer, and than its outbox."""

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"reel": np.tile(self.picture, 4)}

    def pid(self):
        return os.getpid()


def replayed_rollout(envs, reference, kill):
    """Compare images and infos step by step, and half way through call `kill`, which ends one runner."""
    assert_same_rollout(envs, reference, 10)
    kill()
    for step in range(10):
        actions = reference.action_space.sample()
        assert_same(envs.step(actions), reference.step(actions), f"step {step} after the kill")
    assert sum(batch["restarts"] for batch in envs.stats()) == 1


def private(path):
    """Step images on a private worker, through a killed runner. Print the runners' pids, and await a line."""
    factories = [lambda: Projector(noise=True)] * 4
    with zmqvec.make_vec(factories, processes=2, on_failure="replay") as envs:
        assert {batch["path"] for batch in envs.stats()} == {path}
        victim = envs.stats()[0]["pid"]
        replayed_rollout(envs, SyncVectorEnv(factories), lambda: os.kill(victim, signal.SIGKILL))
        envs.set_attr("note", note := "x" * 1_000_000)
        assert envs.get_attr("note") == (note,) * 4
        print(*set(envs.call("pid")), flush=True)
        sys.stdin.readline()


def remote(address, keys, path):
    """Step images on a worker. Half way, print a line and await one, for the test to kill a runner."""
    options = {"keys": keys, "on_failure": "replay", "env_kwargs": {"noise": True}}
    with zmqvec.connect(address, 4, env="Camera", processes=2, **options) as envs:
        assert {batch["path"] for batch in envs.stats()} == {path}
        reference = sync("Camera", 4, {"noise": True})
        replayed_rollout(envs, reference, lambda: (print("half way", flush=True), sys.stdin.readline()))


def inline():
    for name, env in [("CartPole-v1", "CartPole-v1"), ("Camera", Camera)]:
        with zmqvec.make_vec(env, 3, processes=0) as envs:
            assert assert_same_rollout(envs, sync(name, 3), 40)


def refusals():
    """Print what each call that needs Unix raises."""
    for call in [
        lambda: zmqvec.make_vec("CartPole-v1", 2),
        lambda: zmqvec.serve("CartPole-v1"),
        lambda: zmqvec.connect("ipc://worker"),
    ]:
        try:
            call()
        except zmqvec.RefusedError as error:
            print(error)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
