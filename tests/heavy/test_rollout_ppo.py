"""RolloutPPO against Stable-Baselines3's own PPO."""

import csv
import os
import signal
import subprocess
import sys
from contextlib import closing, nullcontext
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.support.games import alike
from tests.support.tools import need_module

need_module("stable_baselines3")

import torch  # noqa: E402
from stable_baselines3 import PPO  # noqa: E402
from stable_baselines3.common import vec_env  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.logger import configure as configure_logger  # noqa: E402
from stable_baselines3.common.utils import obs_as_tensor  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize  # noqa: E402

from zmqvec.adapters.sb3 import RolloutPPO, SB3VecEnv  # noqa: E402

pytestmark = pytest.mark.timeout(300)

SMALL = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 0, "device": "cpu"}
VECTOR, IMAGE = spaces.Box(-5, 20, (3,)), spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict(image=IMAGE, place=VECTOR, room=spaces.Discrete(4))
CHOICE, FORCE = spaces.Discrete(3), spaces.Box(-0.5, 0.5, (2,))


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def toy(observations=VECTOR, actions=CHOICE):
    """An env that pays for its action, and whose episodes end in either way or in both at once."""

    class Toy(gym.Env):
        bonus = 0.0

        def __init__(self):
            self.observation_space, self.action_space = deepcopy(observations), actions

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.observation_space.seed(int(self.np_random.integers(1 << 30)))
            return self.observation_space.sample(), {"luck": self.np_random.random()}

        def step(self, action):
            reward, found = float(np.sum(action)) + self.bonus, bool(self.np_random.random() < 0.2)
            return self.observation_space.sample(), reward, found, False, {"is_success": found}

    return lambda: gym.wrappers.TimeLimit(Toy(), 5)


def here(factory, count=3):
    return closing(SB3VecEnv([factory] * count, processes=0))


class Each(BaseCallback):
    """Calls a function with itself in each step, and stops if that returns False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


class Recorder(BaseCallback):
    """Keeps what a callback can see of each step, and the buffer after each rollout."""

    def __init__(self):
        super().__init__()
        self.steps, self.buffers = [], []

    def _on_step(self):
        names = "n_steps obs_tensor actions clipped_actions values log_probs new_obs rewards dones infos"
        step = deepcopy({name: self.locals[name] for name in names.split()})
        for info in step["infos"]:
            info.get("episode", {}).pop("t", None)
        filled, resets = self.locals["rollout_buffer"].pos, deepcopy(self.training_env.unwrapped.reset_infos)
        self.steps.append(step | {"timesteps": self.num_timesteps, "filled": filled, "resets": resets})
        return True

    def _on_rollout_end(self):
        names = "observations actions rewards episode_starts values log_probs advantages returns"
        self.buffers.append(
            deepcopy({name: getattr(self.model.rollout_buffer, name) for name in names.split()})
        )


def assert_close(got, expected):
    if isinstance(expected, dict | list):
        assert len(got) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_close(got[key], expected[key])
    else:
        assert (np.shape(got), torch.is_tensor(got)) == (np.shape(expected), torch.is_tensor(expected))
        np.testing.assert_allclose(np.asarray(got, float), np.asarray(expected, float), rtol=1e-3, atol=1e-3)


def choosing(model, steps):
    """Make plain PPO take the actions of these steps."""
    actions = (torch.as_tensor(step["actions"]) for step in steps)

    def forward(obs):
        chosen = next(actions)
        return chosen, *model.policy.evaluate_actions(obs, chosen.float())[:2]

    model.policy.forward = forward
    return model


def frozen(envs, **options):
    """Return a VecNormalize with statistics that are not trivial, and stay as they are."""
    envs = VecNormalize(envs, clip_obs=1.5, **options)
    envs.seed(9)
    envs.reset()
    for _ in range(5):
        envs.step(np.zeros(envs.num_envs, int))
    envs.training = False
    return envs


CASES = {
    "discrete": ("MlpPolicy", toy(), VecMonitor),
    "box": ("MlpPolicy", toy(actions=FORCE), vec_env.VecCheckNan),
    "multi-discrete": ("MlpPolicy", toy(spaces.Discrete(5), spaces.MultiDiscrete([2, 4])), VecMonitor),
    "multi-binary": ("MlpPolicy", toy(spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)), VecMonitor),
    "normalised rewards": ("MlpPolicy", toy(), partial(VecNormalize, norm_obs=False)),
    "normalised": ("MlpPolicy", toy(spaces.Box(-5, 20, (3,), np.float64)), frozen),
    "image": ("CnnPolicy", toy(IMAGE), VecMonitor),
    "dict": ("MultiInputPolicy", toy(MIXED), partial(frozen, norm_obs_keys=["place"])),
    "part of a dict": (
        "MlpPolicy",
        toy(MIXED),
        lambda envs: frozen(vec_env.VecExtractDictObs(envs, "place")),
    ),
    "normalised image": ("MultiInputPolicy", toy(MIXED), partial(frozen, norm_obs_keys=["image"])),
    "game": ("MlpPolicy", alike, VecMonitor),
}


@pytest.mark.parametrize("case", CASES)
def test_for_the_same_actions_callbacks_buffers_and_weights_are_those_of_ppo(case):
    policy, factory, wrap = CASES[case]
    ours, theirs = Recorder(), Recorder()
    with here(factory) as envs, here(factory) as others:
        steps = 32 * envs.num_envs
        model = RolloutPPO(policy, wrap(envs), **SMALL)
        model.policy.optimizer = torch.optim.SGD(model.policy.parameters())  # Adam would magnify rounding.
        model.learn(steps, ours)
        plain = choosing(PPO(policy, wrap(others), **SMALL), ours.steps)
        plain.policy.optimizer = torch.optim.SGD(plain.policy.parameters())
        plain.learn(steps, theirs)
    assert sum(info["TimeLimit.truncated"] for step in theirs.steps for info in step["infos"]) > 2
    assert len({step["actions"].tobytes() for step in ours.steps}) > 8
    assert_close(ours.steps, theirs.steps)
    assert_close(ours.buffers, theirs.buffers)
    assert_close(model.policy.state_dict(), plain.policy.state_dict())
    assert list(model.ep_success_buffer) == list(plain.ep_success_buffer)


class FreshBuffer(BaseCallback):
    """Asserts that the buffer has what the policy, as it is now, makes of the buffer's observations."""

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer, flat = self.model.rollout_buffer, lambda each: each.reshape(-1, *each.shape[2:])
        obs, actions = (obs_as_tensor(flat(each), "cpu") for each in (buffer.observations, buffer.actions))
        with torch.no_grad():
            values, log_probs, _ = self.model.policy.evaluate_actions(obs, actions.flatten())
        assert_close(
            [buffer.values.ravel(), buffer.log_probs.ravel()], [values.numpy().ravel(), log_probs.numpy()]
        )


def test_vecnormalize_learns_as_under_ppo_and_the_policy_sees_it_as_it_was_when_the_rollout_began():
    ours, raw, statistics = Recorder(), [], []

    def note(callback):
        raw.append(normalised.get_original_obs())
        statistics.append(deepcopy(normalised.obs_rms))

    with here(toy()) as envs, here(toy()) as others:
        normalised, expected = VecNormalize(envs), VecNormalize(others)
        model = RolloutPPO("MlpPolicy", normalised, learning_rate=0.01, **SMALL)
        model.learn(96, [ours, Each(note), FreshBuffer()])
        choosing(PPO("MlpPolicy", expected, **SMALL), ours.steps).learn(96)
        for name in ("obs_rms", "ret_rms"):
            np.testing.assert_equal(vars(getattr(normalised, name)), vars(getattr(expected, name)))
        assert_close(ours.buffers[1]["observations"], normalised._normalize_obs(raw[15:31], statistics[15]))
        normalised.norm_obs = False
        model.learn(48, [ours, Each(note), FreshBuffer()], reset_num_timesteps=False)
        assert_close(ours.buffers[2]["observations"], np.array(raw[31:47]))


@pytest.mark.parametrize("how", ["False", "an exception"])
def test_after_an_early_stop_the_wrappers_are_where_the_envs_are_and_learning_goes_on(how):
    def stop(callback):
        if callback.n_calls == 19 and how == "an exception":
            raise KeyboardInterrupt
        return callback.n_calls != 19

    whole, rest = Recorder(), Recorder()
    with here(toy()) as envs, here(toy()) as others:
        RolloutPPO("MlpPolicy", VecMonitor(others), learning_rate=0.0, **SMALL).learn(144, whole)
        model = RolloutPPO("MlpPolicy", VecMonitor(envs), learning_rate=0.0, **SMALL)
        with pytest.raises(KeyboardInterrupt) if how == "an exception" else nullcontext():
            model.learn(144, Each(stop))
        assert model.num_timesteps == 57
        model.learn(48, rest, reset_num_timesteps=False)
    assert_close(rest.buffers, whole.buffers[2:])
    assert_close(*([step["infos"] for step in steps] for steps in (rest.steps, whole.steps[32:])))


def test_what_a_callback_sets_in_the_envs_holds_from_the_next_rollout():
    seen = Recorder()
    with closing(SB3VecEnv([toy()] * 3, processes=1)) as envs:
        raise_pay = Each(lambda callback: callback.training_env.set_attr("bonus", 100.0))
        RolloutPPO("MlpPolicy", VecMonitor(envs), **SMALL).learn(96, [raise_pay, seen])
    assert [step["rewards"].min() >= 100 for step in seen.steps] == [False] * 16 + [True] * 16


def test_a_lost_step_is_bootstrapped_and_has_a_choice_of_the_policy():
    def kill(callback):
        if callback.n_calls == 3:
            os.kill(envs.vector_env.stats()[0]["pid"], signal.SIGKILL)

    seen = Recorder()
    with closing(SB3VecEnv([toy()] * 4, processes=2, on_failure="restart")) as envs:
        model = RolloutPPO("MlpPolicy", envs, **SMALL).learn(128, [Each(kill), seen, FreshBuffer()])
    assert [bool(info.get("worker_failure")) for info in seen.steps[16]["infos"]] == [
        True,
        True,
        False,
        False,
    ]
    assert_close(seen.buffers[1]["rewards"][0, :2], model.gamma * seen.buffers[1]["values"][0, :2])


def test_it_learns_cartpole_with_logs_evaluations_and_checkpoints_and_is_loaded_again(tmp_path):
    def cartpoles(count, **options):
        return make_vec_env("CartPole-v1", count, seed=0, **options)  # Each has a Monitor.

    settings = {"n_steps": 32, "batch_size": 512, "learning_rate": 2e-3, "seed": 0, "device": "cpu"}
    with closing(cartpoles(16, vec_env_cls=SB3VecEnv, vec_env_kwargs={"processes": 2})) as envs:
        model = RolloutPPO("MlpPolicy", VecNormalize(envs), **settings)
        model.set_logger(configure_logger(str(tmp_path), ["csv"]))
        evaluation = EvalCallback(
            VecNormalize(cartpoles(2), training=False), n_eval_episodes=2, eval_freq=750
        )
        model.learn(24_000, [evaluation, CheckpointCallback(500, tmp_path, save_vecnormalize=True)])
        rows = csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())
        logged = [float(row["rollout/ep_rew_mean"]) for row in rows if row["rollout/ep_rew_mean"]]
        assert logged[0] < 40 and logged[-1] > 120 and evaluation.best_mean_reward > 300

        saved = tmp_path / "rl_model_24000_steps.zip"
        normalised = VecNormalize.load(tmp_path / "rl_model_vecnormalize_24000_steps.pkl", envs)
        loaded = RolloutPPO.load(saved, normalised, "cpu").learn(
            512, FreshBuffer(), reset_num_timesteps=False
        )
        assert loaded.num_timesteps == 24_512
        assert loaded.learn(512, FreshBuffer()).num_timesteps == 512
        obs = normalised.reset()
    np.testing.assert_equal(
        *(each.load(saved, device="cpu").predict(obs, deterministic=True) for each in (PPO, RolloutPPO))
    )


class Doubled(VecNormalize):
    def normalize_obs(self, obs):
        return 2 * super().normalize_obs(obs)


@pytest.mark.parametrize(
    "wrap, message",
    [
        (lambda envs: VecMonitor(vec_env.VecFrameStack(envs, 1)), "VecFrameStack.*FrameStackObservation"),
        (Doubled, "cannot honour Doubled.*or use PPO"),
        (lambda _: VecMonitor(DummyVecEnv([toy()] * 3)), "got a DummyVecEnv.*vec_env_cls=SB3VecEnv"),
    ],
)
def test_an_env_that_cannot_be_honoured_is_refused_at_once(wrap, message, tmp_path):
    with here(toy()) as envs:
        model = RolloutPPO("MlpPolicy", envs, **SMALL)
        model.save(tmp_path / "model")
        for give in (
            partial(RolloutPPO, "MlpPolicy"),
            model.set_env,
            partial(RolloutPPO.load, tmp_path / "model"),
        ):
            with pytest.raises(ValueError, match=message):
                give(wrap(envs))


def test_state_dependent_exploration_is_refused_at_once():
    with here(toy(actions=FORCE)) as envs, pytest.raises(ValueError, match=r"use_sde.*or use PPO"):
        RolloutPPO("MlpPolicy", envs, use_sde=True)


def test_without_onnx_the_adapter_is_imported_and_only_rolloutppo_asks_for_the_extra():
    script = """if True:
        import sys
        sys.modules["onnx"] = sys.modules["onnxruntime"] = None
        from zmqvec.adapters.sb3 import RolloutPPO, SB3VecEnv
        envs = SB3VecEnv("CartPole-v1", num_envs=2, processes=0)
        print(envs.reset().shape)
        RolloutPPO("MlpPolicy", envs)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.stdout == "(2, 4)\n" and "RolloutPPO needs onnx" in done.stderr, done.stderr
