"""Real engines give the same results while they are rendered for a watcher."""

import pytest

import zmqvec
from tests.support.reference import assert_same, sync
from tests.support.tools import need_module
from tests.support.watched_envs import watching
from tests.support.workers import Worker, wait_until

ENGINES = {
    "LunarLander-v3": "Box2D",
    "BipedalWalker-v3": "Box2D",
    "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0": "minigrid",
    "Hopper-v5": "mujoco",
}


@pytest.fixture(scope="module")
def worker():
    flags = ["--allow-watch", "--render-mode", "rgb_array"]
    with Worker(*ENGINES, *flags, env={"MUJOCO_GL": "osmesa"}) as worker:
        yield worker


@pytest.mark.parametrize("name", ENGINES)
def test_a_watched_engine_equals_one_that_is_never_rendered(worker, name):
    need_module(ENGINES[name])
    reference, steps = sync(name, 2), []
    reference.action_space.seed(0)
    with zmqvec.connect(worker.address, env=name, num_envs=2, processes=1) as envs, watching(worker) as seen:
        assert_same(envs.reset(seed=1), reference.reset(seed=1))

        def enough():
            for _ in range(50):
                steps.append(actions := reference.action_space.sample())
                assert_same(envs.step(actions), reference.step(actions), f"step {len(steps)}")
            return len(seen) >= 2 and len(steps) >= 500

        wait_until(enough, "two pictures", 90)
