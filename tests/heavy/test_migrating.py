"""Runs the examples of docs/migrating.md, trainers.md and hosting.md, and checks what they give."""

import re

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.captured_envs import OldGym
from tests.support.tools import need_module
from tests.support.worker_programs import ROOT, ZMQVEC, listening

need_module("stable_baselines3")

pytestmark = pytest.mark.timeout(300)


def examples(page):
    """Return the page's Python code by heading."""
    parts = re.split(r"^#+ (.*)\n(?=\n[^\n])", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    blocks = [re.findall(r"```python\n(.*?)```", text, re.DOTALL) for text in parts[2::2]]
    return {heading: "".join(code) for heading, code in zip(parts[1::2], blocks, strict=True) if code}


def run(code, **given):
    names = {"__name__": "__main__", **given}
    exec(code, names)
    return names


def first_step(seed, action=1, name="CartPole-v1"):
    env = gym.make(name)
    env.reset(seed=seed)
    return env.step(action)


def push_right(env, seed):
    """Play an episode, and return its length."""
    env.reset(seed=seed)
    return next(step for step in range(1, 500) if env.step(1)[2])


def check_eight_steps(obs, **_):
    assert np.array_equal(obs, [first_step(seed)[0] for seed in range(8)])


def check_frozen_images(images, **_):
    env = gym.make("CartPole-v1", render_mode="rgb_array")
    for worker, i in np.ndindex(2, 3):
        push_right(env, 100 + worker * 3 + i)
        assert np.array_equal(images[worker * 3 + i], env.render().transpose(2, 0, 1) / np.float32(255))


def check_returns(finished, so_far, **_):
    ended, running = [], []
    for seed in range(4):
        env, total = gym.wrappers.Autoreset(gym.make("CartPole-v1")), 0
        env.reset(seed=seed)
        terminated = False
        for _ in range(30):
            total *= not terminated
            _, reward, terminated, _, _ = env.step(1)
            total += reward
            ended += [total] * terminated
        running.append(total)
    assert (sorted(finished), so_far.tolist()) == (sorted(ended), running)


def check_single_reset(obs, **_):
    env = gym.make("CartPole-v1")
    assert np.array_equal(obs[2], env.reset(seed=77, options={"low": -0.01, "high": 0.01})[0])
    assert np.array_equal(obs[3], env.reset(seed=3)[0])


def check_listed_ids(obs, **_):
    assert np.array_equal(obs, [first_step(3, 1)[0], first_step(1, 0)[0]])


def check_calls(lengths, **_):
    assert lengths == (2.0, 0.6, 0.6, 1.0)


def check_metrics(metrics, **_):
    env = gym.make("CartPole-v1")
    assert list(metrics) == [
        {"steps": push_right(env, s), "position": env.unwrapped.state[0]} for s in range(4)
    ]


def check_stacked_infos(chances, **_):
    assert chances.tolist() == [first_step(seed, name="FrozenLake-v1")[4]["prob"] for seed in range(8)]


CHECKS = {
    "Moving over": check_eight_steps,
    "From SubprocVecEnv": check_eight_steps,
    "W workers of K envs that freeze when done and return image tensors": check_frozen_images,
    "A running return per env": check_returns,
    "Resetting a single env": check_single_reset,
    "Stepping only listed ids": check_listed_ids,
    "Calling any method, with arguments for each env": check_calls,
    "Fetching each env's episode metrics": check_metrics,
    "A thread pool with stacked infos": check_stacked_infos,
}
MIGRATING = examples("migrating.md")
PREAMBLE = MIGRATING["Moving over"].partition("envs = ")[0]  # Its imports and `make_env`.


@pytest.mark.parametrize("heading", {**MIGRATING, **CHECKS})
def test_a_migration_example_does_what_its_text_says(heading):
    CHECKS[heading](**run(PREAMBLE + MIGRATING[heading]))


@pytest.mark.parametrize("heading", ["PyTorch", "Stable-Baselines3", "RolloutPPO"])
def test_a_trainer_example_runs(heading, monkeypatch):
    with listening(*ZMQVEC, "serve", "CartPole-v1") as address:
        monkeypatch.setenv("ZMQVEC_WORKERS", address)
        assert run(examples("trainers.md")[heading])["envs"].num_envs == 8


def test_the_hosting_examples_give_envs_that_step():
    need_module("envpool")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/hosting.md").read_text(), re.DOTALL)
    for code, shape in zip(blocks, [(8, 1), (16, 4, 84, 84), (64, 17)], strict=True):
        with run(code, zmqvec=zmqvec, OldEnv=OldGym)["envs"] as envs:
            envs.reset(seed=0)
            assert envs.step(envs.action_space.sample())[0].shape == shape
