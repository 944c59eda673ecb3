"""Other libraries as contenders. Where one has settings, a short trial picks the fastest on this machine.

Each library is imported only by the process that measures it.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from benchmarks.hosts import CORES
from benchmarks.loops import Run, stepping
from benchmarks.workloads import CARTPOLE, CHEETAH, PONG, Workload, draw_actions

TRIAL_SECONDS = 0.1
TRIAL_ROUNDS = 3

ENVPOOL_TASKS: dict[str, dict[str, Any]] = {
    CARTPOLE.env: {"task_id": "CartPole-v1"},
    CHEETAH.env: {"task_id": "HalfCheetah-v5"},
    # As ALE/Pong-v5: single colour frames at full size, and sticky actions. EnvPool's default is 84x84 grey.
    PONG.env: {
        "task_id": "Pong-v5",
        "img_height": 210,
        "img_width": 160,
        "gray_scale": False,
        "stack_num": 1,
        "repeat_action_probability": 0.25,
        "noop_max": 1,
        "use_fire_reset": False,
    },
}
ENVPOOL_SETTINGS = {
    f"num_threads={threads}, thread_affinity_offset={offset}": {
        "num_threads": threads,
        "thread_affinity_offset": offset,
    }
    for threads, offset in ((1, -1), (len(CORES), -1), (len(CORES), CORES[0]), (2 * len(CORES), -1))
}


class Fastest(contextlib.ExitStack):
    """Runs the fastest of several variants, and closes the others.

    The trial is held in the first call, which is the warm-up: nothing else runs then.
    """

    def __init__(self, variants: Mapping[str, Callable[[], contextlib.AbstractContextManager[Run]]]) -> None:
        super().__init__()
        self._stacks = {name: self.enter_context(contextlib.ExitStack()) for name in variants}
        self._runs = {name: self._stacks[name].enter_context(opener()) for name, opener in variants.items()}
        self._best = self.note = ""

    def __call__(self, seconds: float) -> float:
        if not self._best:
            self._choose()
        return self._runs[self._best](seconds)

    def _choose(self) -> None:
        rates = dict.fromkeys(self._runs, 0.0)
        for _ in range(TRIAL_ROUNDS):
            for name, run in self._runs.items():
                rates[name] = max(rates[name], run(TRIAL_SECONDS))
        self._best = max(rates, key=rates.__getitem__)
        self.note = f"{self._best}, the fastest of {len(rates)} settings"
        for name in rates.keys() - {self._best}:
            del self._runs[name]
            self._stacks[name].close()


@contextlib.contextmanager
def subproc(workload: Workload) -> Iterator[Run]:
    """Stable-Baselines3's SubprocVecEnv. Its one setting is how to start, and forked processes share most."""
    from stable_baselines3.common.vec_env import SubprocVecEnv

    with contextlib.closing(SubprocVecEnv([workload.make] * workload.num_envs, start_method="fork")) as envs:
        envs.seed(0)
        envs.reset()
        yield stepping(envs.step, draw_actions(envs.action_space, envs.num_envs))


def envpool(workload: Workload) -> Fastest:
    return Fastest({name: partial(_envpool, workload, **own) for name, own in ENVPOOL_SETTINGS.items()})


def open_envpool(workload: Workload, **settings: int) -> contextlib.AbstractContextManager[Any]:
    import envpool

    task = ENVPOOL_TASKS[workload.env]
    return contextlib.closing(envpool.make_gymnasium(**task, num_envs=workload.num_envs, **settings))


@contextlib.contextmanager
def _envpool(workload: Workload, **settings: int) -> Iterator[Run]:
    with open_envpool(workload, **settings) as envs:
        envs.reset()
        yield stepping(envs.step, draw_actions(envs.action_space, workload.num_envs))


def make_hosted_cheetahs(num_envs: int, seed: int | list[int]) -> Any:
    """The factory by which a zmqvec runner hosts EnvPool."""
    import envpool

    return envpool.make_gymnasium("HalfCheetah-v5", num_envs=num_envs, seed=seed)


class _Actor:
    """Steps many envs for each call, since a call costs Ray more than most steps do."""

    def __init__(self, workload: Workload, ids: list[int]) -> None:
        self._envs = gym.vector.SyncVectorEnv([workload.make] * len(ids), copy=False)
        self._envs.reset(seed=ids[0])
        self._rows = slice(ids[0], ids[-1] + 1)

    def step(self, actions: np.ndarray) -> Any:
        return self._envs.step(actions[self._rows])


@contextlib.contextmanager
def ray_actors(workload: Workload) -> Iterator[Run]:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray on loopback.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    with tempfile.TemporaryDirectory() as folder:
        # Actors do not need Ray's API server, which queries cloud metadata addresses whatever the settings.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=folder)
        try:
            variants = {
                f"{count} actor{'s' * (count > 1)}, {how}": partial(
                    _ray, workload, count, how == "compiled graph"
                )
                for count in sorted({1, len(CORES)})
                for how in ("plain calls", "compiled graph")
            }
            with Fastest(variants) as run:
                yield run
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _ray(workload: Workload, count: int, compiled: bool) -> Iterator[Run]:
    import ray
    from ray.dag import InputNode, MultiOutputNode

    shares = np.array_split(np.arange(workload.num_envs), min(count, workload.num_envs))
    actors = [ray.remote(num_cpus=0)(_Actor).remote(workload, ids.tolist()) for ids in shares]
    if compiled:
        with InputNode() as given:
            graph = MultiOutputNode([actor.step.bind(given) for actor in actors]).experimental_compile(
                _buffer_size_bytes=16 << 20
            )

    def step(actions: np.ndarray) -> list[np.ndarray]:
        pending = graph.execute(actions) if compiled else [actor.step.remote(actions) for actor in actors]
        columns = list(zip(*ray.get(pending, timeout=120), strict=True))
        return [np.concatenate(column) for column in columns[:4]]  # Infos arrive, but are not merged.

    with contextlib.closing(workload.make()) as env:
        actions = draw_actions(env.action_space, workload.num_envs)
    try:
        step(actions[0])
        yield stepping(step, actions)
    finally:
        if compiled:
            graph.teardown()
        for actor in actors:
            ray.kill(actor)
