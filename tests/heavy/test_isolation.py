"""Real simulators give the data of a process for each env, and only PyBullet needs one."""

import contextlib
import importlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.habits.toy import SeedsGlobals, Toy, go
from tests.support.reference import assert_same, assert_same_rollout
from tests.support.tools import need_module
from tests.support.workers import Worker

BALL = "tests.heavy.bullet_ball:Ball"


class WithoutRandomAction(gym.Wrapper):
    """highway-env's reset reports an action that it draws with no seed."""

    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        return obs, {key: value for key, value in info.items() if key != "action"}


def build(name):
    module, _, attribute = name.partition(":")
    if name == BALL:
        return getattr(importlib.import_module(module), attribute)()
    if module == "mpe2":
        return zmqvec.from_pettingzoo(importlib.import_module(f"mpe2.{attribute}").parallel_env(max_cycles=8))
    return WithoutRandomAction(gym.make(name, max_episode_steps=8))


def reference(name):
    """AsyncVectorEnv, in fresh interpreters."""
    return contextlib.closing(
        gym.vector.AsyncVectorEnv(
            [lambda: SeedsGlobals(build(name))] * 3, context="forkserver", shared_memory=False
        )
    )


@pytest.mark.parametrize(
    "name",
    [
        "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0",
        "highway_env:highway-fast-v0",
        "mujoco:Hopper-v5",
        "ale_py:ALE/Breakout-v5",
        "gym_anytrading:forex-v0",
        "Box2D:LunarLander-v3",
    ],
)
def test_ordinary_simulators_go_on_sharing_a_process(name, caplog):
    need_module(name.partition(":")[0])
    with zmqvec.make_vec(partial(build, name), 3, processes=1) as envs, reference(name) as alone:
        assert assert_same_rollout(envs, alone, 20) >= 3
    assert caplog.messages == []


def test_a_game_goes_on_sharing_a_process():
    make = partial(build, "mpe2:simple_spread_v4")
    with zmqvec.make_vec(make, 3, processes=1) as envs, zmqvec.make_vec(make, 3, processes=3) as alone:
        assert_same(envs.reset(seed=0), alone.reset(seed=0))
        for _ in range(20):
            actions = envs.action_space.sample()
            assert_same(envs.step(actions), alone.step(actions))


def test_pybullet_without_a_client_id_gets_a_process_each_and_no_snapshots(caplog):
    need_module("pybullet")
    with Worker(BALL) as worker, reference(BALL) as alone:
        for make in (
            partial(zmqvec.make_vec, BALL, 3),
            partial(zmqvec.make_vec, partial(build, BALL), 3, inherit=True),
            partial(zmqvec.connect, worker.address, 3, direct=False),
        ):
            caplog.clear()
            with make() as envs:
                assert len(envs.stats()) == 3
                assert_same_rollout(envs, alone, 60)
                with pytest.raises(
                    zmqvec.RefusedError, match=r"pybullet.*__snapshot__|--allow-snapshots|`snapshots`"
                ):
                    envs.snapshot()
            (line,) = caplog.messages
            assert "pybullet" in line and "share=True" in line


class ImportsBulletLate(Toy):
    def begin(self):
        import pybullet

        self.world = pybullet.connect(pybullet.DIRECT)


def test_an_engine_that_reset_will_import_is_noticed_before_that():
    need_module("pybullet")
    with zmqvec.make_vec(ImportsBulletLate, 3) as envs:
        assert len(envs.stats()) == 3


class DrawsFromTorch(Toy):
    def value(self):
        import torch

        return torch.rand(()).item()


def test_each_env_has_its_own_generator_of_pytorch_and_snapshots_hold_it():
    need_module("torch")
    import torch

    wanted = [torch.rand(4, generator=torch.Generator().manual_seed(seed)).tolist() for seed in (0, 1)]
    with zmqvec.make_vec(DrawsFromTorch, 2, processes=1) as envs:
        assert envs.reset(seed=0)[0][:, 0].tolist() == [row[0] for row in wanted]
        saved = envs.snapshot()
        assert go(envs, 3) == [row[1:] for row in wanted]
        envs.restore(saved[[1, 0]])
        assert np.array_equal(go(envs, 3), [row[1:] for row in wanted[::-1]])
    with zmqvec.make_vec(DrawsFromTorch, 2, processes=1) as envs:
        envs.restore(saved)
        assert go(envs, 3) == [row[1:] for row in wanted]


def gpu_draw():
    """Draw on a GPU. Without one, a generator on the CPU takes its place where PyTorch keeps it."""
    import torch

    if torch.cuda.device_count():
        return torch.rand((), device="cuda").item()
    if not torch.cuda.is_initialized():
        torch.cuda.default_generators = (torch.Generator().manual_seed(torch.initial_seed()),)
        torch.cuda.random.device_count, torch.cuda._initialized = lambda: 1, True
    return torch.rand((), generator=torch.cuda.default_generators[0]).item()


class DrawsOnAGpu(Toy):
    def __init__(self, early=False):
        if early:
            gpu_draw()

    def value(self):
        return gpu_draw()


def test_envs_that_draw_on_a_gpu_do_not_share_a_process():
    need_module("torch")
    with pytest.raises(zmqvec.RefusedError, match=r"uses a GPU.*processes is 1"):
        zmqvec.make_vec(partial(DrawsOnAGpu, early=True), 2, processes=1)
    raises = pytest.raises(zmqvec.EnvError, match=r"uses a GPU.*processes=num_envs")
    with zmqvec.make_vec(DrawsOnAGpu, 2, processes=1) as envs, raises:
        envs.reset(seed=0)


@pytest.mark.parametrize("early", [False, True])
def test_a_seed_and_a_snapshot_reach_the_generator_of_a_gpu(early):
    need_module("torch")
    import torch

    with zmqvec.make_vec(partial(DrawsOnAGpu, early), 2, processes=2) as envs:
        first, again = (envs.reset(seed=0)[0].tolist() for _ in range(2))
        assert first == again and first[0] != first[1]
        saved, wanted = envs.snapshot(), go(envs, 3)
    with zmqvec.make_vec(partial(DrawsOnAGpu, early), 2, processes=2) as envs:
        if not torch.cuda.device_count():
            envs.reset()  # A restore starts a GPU, but not its stand-in.
        envs.restore(saved[[1, 0]])
        assert go(envs, 3) == wanted[::-1]
