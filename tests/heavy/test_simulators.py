"""MiniGrid, MuJoCo and Atari equal Gymnasium's own vector envs bit for bit."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import VectorEnv

import zmqvec
from tests.api.test_equality import PATHS
from tests.api.test_native import assert_same, refused
from tests.support.reference import MODES, assert_same_rollout, sync
from tests.support.tools import need_module
from tests.support.workers import Worker


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("minigrid", "minigrid:MiniGrid-Empty-Random-5x5-v0"),
        ("mujoco", "Hopper-v5"),
        ("ale_py", "ale_py:ALE/Pong-v5"),
    ],
)
def test_real_simulators(module, name):
    need_module(module)
    batches = {"direct": 2, "tcp": 1}
    with Worker(name) as worker:
        for path, mode in zip(
            PATHS, [MODES["next_step"], MODES["same_step"], MODES["disabled"]], strict=True
        ):
            options = {"env_kwargs": {"max_episode_steps": 12}, "autoreset_mode": mode}
            if path == "inline":
                envs = zmqvec.make_vec(name, 2, processes=0, **options)
            else:
                envs = zmqvec.connect(
                    worker.address, 2, processes=batches[path], direct=path == "direct", **options
                )
            with envs, contextlib.closing(sync(name, 2, **options)) as reference:
                custom_space = module == "minigrid" and path != "inline"
                assert assert_same_rollout(envs, reference, 30, custom_space=custom_space) >= 4


@pytest.mark.parametrize(("module", "name"), [("mujoco", "HalfCheetah-v5"), ("ale_py", "ale_py:ALE/Pong-v5")])
def test_real_simulators_through_make_vec_and_through_two_workers(module, name):
    need_module(module)
    options = {"env_kwargs": {"max_episode_steps": 12}}
    with Worker(name) as first, Worker(name) as second:
        for make in (
            lambda: zmqvec.make_vec(name, 4, processes=2, **options),
            lambda: zmqvec.connect([first.address, second.address], 4, processes=2, direct=False, **options),
        ):
            with make() as envs, contextlib.closing(sync(name, 4, **options)) as reference:
                assert assert_same_rollout(envs, reference, 30) >= 8


PONG = {"max_num_frames_per_episode": 60, "num_threads": 1}


@pytest.mark.parametrize(("own", "wanted"), [("NextStep",) * 2, ("NextStep", "SameStep"), ("SameStep",) * 2])
def test_atari_in_two_batches_matches_one_atari_vector_env(own, wanted, monkeypatch):
    need_module("ale_py")
    monkeypatch.setattr(VectorEnv, "metadata", {})  # ale-py writes into it.
    alone = gym.make_vec("ale_py:ALE/Pong-v5", 3, autoreset_mode=wanted, **PONG)
    with zmqvec.make_vec(
        "ale_py:ALE/Pong-v5",
        num_envs=3,
        processes=2,
        native=True,
        autoreset_mode=wanted,
        env_kwargs={"autoreset_mode": own, **PONG},
    ) as envs:
        assert_same(envs.reset(seed=3)[0], alone.reset(seed=3)[0])
        with pytest.raises((zmqvec.ZmqVecError, ValueError), match="Discrete"):
            envs.step(np.full(3, 99))  # ale-py itself never returns from this.
        with refused("no reset options"):
            envs.reset(options={"difficulty": 1})
        endings = 0
        for actions in np.random.default_rng(0).integers(6, size=(50, 3)):
            obs, rewards, terminations, truncations, infos = alone.step(actions)
            *ours, our_infos = envs.step(actions)
            assert_same(ours, [obs, rewards.astype(np.float64), terminations, truncations])
            assert_same(our_infos["episode_frame_number"], infos["episode_frame_number"])
            assert "env_id" not in our_infos
            if not truncations.any():
                continue
            endings += 1
            if wanted == "SameStep":
                assert_same(our_infos["_final_obs"], truncations)
                assert_same(np.stack(our_infos["final_obs"][truncations]), infos["final_obs"][truncations])
            elif endings % 2:
                options = {"reset_mask": truncations}
                assert_same(envs.reset(options=options)[0], alone.reset(options=options)[0])
        assert endings > 2
