"""SB3VecEnv against DummyVecEnv."""

import os
import signal
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import zmqvec
from tests.support.moving_envs import Filming
from tests.support.noise import user_warnings
from tests.support.tools import need_module
from tests.support.worker_programs import ZMQVEC, listening

need_module("stable_baselines3")

from stable_baselines3 import PPO  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.monitor import Monitor  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize  # noqa: E402

from zmqvec.adapters.sb3 import SB3VecEnv  # noqa: E402

pytestmark = pytest.mark.timeout(300)


def cartpole(limit=20):
    return lambda: gym.make("CartPole-v1", max_episode_steps=limit)


def maze():
    """An env with Dict spaces and infos, whose episodes end in either way or in both at once."""

    class Maze(gym.Env):
        observation_space = spaces.Dict(place=spaces.Box(-9, 9, (2,)), room=spaces.Discrete(5))
        action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), wait=spaces.Discrete(2))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.place = self.np_random.random(2, np.float32)
            return {"place": self.place, "room": 0}, {"start": float(self.place[0]), "options": options}

        def step(self, action):
            self.place = self.place + action["move"]
            found = self.np_random.random() < 0.3
            info = {"is_success": True, "path": [1, 2]} if found else {}
            return {"place": self.place, "room": 1 + int(action["wait"])}, 0.1, found, False, info

    return lambda: gym.wrappers.TimeLimit(Maze(), 3)


def play(envs, steps, seed=0):
    """Return all that the steps show, without Monitor's clock."""
    envs.action_space.seed(seed)
    seen = []
    for _ in range(steps):
        *arrays, infos = envs.step(np.array([envs.action_space.sample() for _ in range(envs.num_envs)]))
        for info in infos:
            info.get("episode", {}).pop("t", None)
        seen.append((*arrays, infos, list(envs.unwrapped.reset_infos)))
    return seen


def rollout(envs, steps=60):
    envs.seed(3)
    return envs.reset(), list(envs.unwrapped.reset_infos), play(envs, steps)


def with_plain_dicts(value):
    """DummyVecEnv gives an OrderedDict of observations, where SubprocVecEnv and SB3VecEnv give a dict."""
    if isinstance(value, list | tuple):
        return type(value)(map(with_plain_dicts, value))
    return dict(value) if isinstance(value, dict) else value


def assert_same(got, expected):
    assert data_equivalence(got, with_plain_dicts(expected), exact=True)


@pytest.fixture(scope="module")
def worker():
    with listening(*ZMQVEC, "serve", "CartPole-v1") as address:
        yield address


@pytest.fixture(scope="module")
def monitored(tmp_path_factory):
    """Three envs from make_vec_env, and the folder of their logs. Runners take long to import SB3."""
    logs = tmp_path_factory.mktemp("monitor")
    envs = make_vec_env(
        "CartPole-v1", 3, monitor_dir=logs, vec_env_cls=SB3VecEnv, vec_env_kwargs={"processes": 1}
    )
    with closing(envs):
        yield envs, logs


@pytest.mark.parametrize(
    "factory",
    [cartpole(), maze(), lambda: gym.make("FrozenLake-v1"), lambda: gym.make("Blackjack-v1")],
    ids=["box", "dict", "discrete", "tuple"],
)
def test_steps_equal_dummy_vec_envs(factory):
    with closing(SB3VecEnv([factory] * 3, start_method="spawn", processes=2)) as envs:
        assert_same(rollout(envs), rollout(DummyVecEnv([factory] * 3)))


@pytest.mark.parametrize("direct", [True, False])
def test_remote_steps_equal_dummy_vec_envs(worker, direct):
    with closing(SB3VecEnv.connect(worker, num_envs=3, direct=direct)) as envs:
        assert_same(rollout(envs), rollout(DummyVecEnv([cartpole(500)] * 3)))
        with pytest.raises(zmqvec.RefusedError, match="--allow-attr gravity"):
            envs.set_attr("gravity", 1.0)


def test_seeds_and_options_apply_to_the_next_reset_only():
    def resets(envs):
        envs.seed(9)
        envs.set_options([{"level": 1}, {}, {"level": 3}])
        return [(envs.reset(), list(envs.reset_infos)) for _ in range(2)]

    with closing(SB3VecEnv([maze()] * 3)) as envs:
        assert_same(resets(envs), resets(DummyVecEnv([maze()] * 3)))


def test_reset_cancels_a_pending_step():
    with closing(SB3VecEnv([cartpole()] * 2)) as envs:
        envs.reset()
        envs.step_async(np.array([0, 1]))
        assert_same(rollout(envs), rollout(DummyVecEnv([cartpole()] * 2)))


def test_steps_are_equal_under_monitor_normalize_and_frame_stack(monitored):
    envs, logs = monitored

    def logged():
        return sum(len(path.read_text().splitlines()) for path in logs.iterdir())

    before = logged()
    got = rollout(VecFrameStack(VecNormalize(envs), 3))
    assert_same(got, rollout(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 3)), 3)))
    assert logged() - before == sum(step[2].sum() for step in got[2]) > 0


def test_training_with_eval_callback_gives_the_same_model(monitored):
    def train(envs, eval_envs):
        eval_envs.seed(1)
        callback = EvalCallback(VecNormalize(eval_envs, training=False), eval_freq=32, verbose=0)
        model = PPO("MlpPolicy", VecNormalize(envs), n_steps=32, n_epochs=2, seed=0, device="cpu")
        model.learn(192, callback)
        return model.policy.parameters_to_vector(), callback.last_mean_reward

    with closing(SB3VecEnv([cartpole()] * 2)) as envs:
        got = train(envs, monitored[0])
    assert got[1] > 0
    assert_same(got, train(DummyVecEnv([cartpole()] * 2), make_vec_env("CartPole-v1", 3)))


def test_wrappers_and_pictures_are_reported(monitored):
    envs, reference = monitored[0], make_vec_env("CartPole-v1", 3)
    for wrapper in (Monitor, gym.wrappers.TimeLimit, gym.Wrapper, gym.wrappers.ClipAction):
        assert envs.env_is_wrapped(wrapper, [2, 0]) == reference.env_is_wrapped(wrapper, [2, 0])
    assert envs.metadata == reference.metadata
    assert_same(rollout(envs, 2), rollout(reference, 2))
    assert np.array_equal(envs.render(), reference.render())


def test_attributes_and_methods_follow_sb3s_habits():
    with closing(SB3VecEnv([cartpole()] * 3, processes=2)) as envs:
        envs.set_attr("goal", [1, 2], indices=[2, 0])
        assert envs.get_attr("goal", [0, -1]) == [[1, 2], [1, 2]]
        assert envs.get_attr("goal", np.int64(2)) == [[1, 2]]
        assert envs.get_attr("goal", []) == []
        assert not envs.has_attr("goal")
        assert envs.has_attr("step")
        with pytest.raises(AttributeError, match="goal"):
            envs.get_attr("goal")
        with pytest.raises(IndexError, match="there are 3 envs"):
            envs.get_attr("goal", 3)
        envs.set_attr("rule", lambda: 7)
        assert envs.get_attr("rule", 1)[0]() == 7
        envs.env_method("set_wrapper_attr", "gravity", value=2.0, indices=1)
        assert envs.get_attr("gravity") == [9.8, 2.0, 9.8]
        with pytest.warns(UserWarning, match="rgb_array"):
            assert envs.get_images() == [None] * 3


def test_set_attr_reaches_the_physics():
    reference = DummyVecEnv([cartpole()] * 2)
    reference.envs[1].unwrapped.gravity = 30.0
    with closing(SB3VecEnv([cartpole()] * 2)) as envs:
        envs.set_attr("gravity", 30.0, indices=1)
        assert_same(rollout(envs), rollout(reference))


def test_env_method_resets_single_envs():
    def run(envs):
        return rollout(envs, 4), envs.env_method("reset", seed=5, indices=[2, 0]), play(envs, 30)

    with closing(SB3VecEnv([cartpole()] * 3, processes=2)) as envs:
        assert_same(run(envs), run(DummyVecEnv([cartpole()] * 3)))


@pytest.mark.parametrize("option", [{"autoreset_mode": "freeze"}, {"infos": "dict"}])
def test_options_that_sb3_fixes_are_refused(option):
    with pytest.raises(TypeError, match=f"does not take `{next(iter(option))}`"):
        SB3VecEnv([cartpole()], **option)


@pytest.fixture(params=["private", "tcp"])
def fragile(request, worker):
    """Return a function that opens four CartPoles in two batches."""

    def open_envs(on_failure):
        options = {"num_envs": 4, "processes": 2, "on_failure": on_failure}
        if request.param == "private":
            return closing(SB3VecEnv("CartPole-v1", **options))
        return closing(SB3VecEnv.connect(worker, direct=False, **options))

    return open_envs


def kill_first_runner(envs):
    batch = envs.vector_env.stats()[0]
    assert list(batch["env_ids"]) == [0, 1]
    os.kill(batch["pid"], signal.SIGKILL)


def test_restart_truncates_the_lost_episodes_and_no_others(fragile):
    reference = VecMonitor(DummyVecEnv([cartpole(500)] * 4))
    with fragile("restart") as envs:
        envs = VecMonitor(envs)
        last_obs = rollout(envs, 3)[2][-1][0]
        kill_first_runner(envs)
        steps = play(envs, 60)
        assert [batch["restarts"] for batch in envs.vector_env.stats()] == [1, 0]
    obs, rewards, dones, infos, reset_infos = steps[0]
    assert (dones.tolist(), rewards.tolist()) == ([True, True, False, False], [0, 0, 1, 1])
    for env in (0, 1):
        assert infos[env]["TimeLimit.truncated"] is True
        assert infos[env]["worker_failure"]
        assert infos[env]["episode"]["r"] == 3
        assert np.array_equal(infos[env]["terminal_observation"], last_obs[env])
        assert np.abs(obs[env]).max() <= 0.05  # A fresh start.
    assert reset_infos == [{}] * 4
    assert sum("worker_failure" in info for step in steps for info in step[3]) == 2
    rollout(reference, 3)
    for got, expected in zip(steps, play(reference, 60), strict=True):
        assert_same([part[2:] for part in got], [part[2:] for part in expected])


def test_replay_hides_a_killed_runner(fragile):
    reference = DummyVecEnv([cartpole(500)] * 4)
    with fragile("replay") as envs:
        assert_same(rollout(envs, 5), rollout(reference, 5))
        for _ in range(2):  # In a seeded episode, and in one that an autoreset began.
            kill_first_runner(envs)
            assert_same(play(envs, 70), play(reference, 70))
        assert [batch["restarts"] for batch in envs.vector_env.stats()] == [2, 0]


def test_by_default_a_killed_runner_raises_and_reset_recovers(fragile):
    with fragile("raise") as envs:
        envs.reset()
        kill_first_runner(envs)
        with pytest.raises(zmqvec.WorkerLostError):
            play(envs, 1)
        assert_same(rollout(envs), rollout(DummyVecEnv([cartpole(500)] * 4)))


def test_a_killed_runner_leaves_no_trace_in_a_model_under_replay():
    class Killer(BaseCallback):
        def _on_step(self):
            if self.n_calls == 40:
                kill_first_runner(self.training_env)
            return True

    def train(envs, callback=None):
        model = PPO("MlpPolicy", envs, n_steps=32, n_epochs=2, seed=0, device="cpu").learn(384, callback)
        return model.policy.parameters_to_vector()

    with closing(SB3VecEnv([cartpole()] * 4, processes=2, on_failure="replay")) as envs:
        assert_same(train(envs, Killer()), train(DummyVecEnv([cartpole()] * 4)))
        assert envs.vector_env.stats()[0]["restarts"] == 1


def test_it_allows_what_dummy_vec_env_does_and_forks_on_request():
    with user_warnings() as caught:
        SB3VecEnv([Filming], start_method="fork").close()
    assert [("inherit=True" in str(each.message), each.filename) for each in caught] == [(True, __file__)]
    built = Filming()  # It holds a lock, and its `reset` takes no options.
    with closing(SB3VecEnv([lambda: Monitor(built)], inherit=True)) as envs:
        envs.reset()
        assert envs.step(np.zeros(1, int))[2].all()
        envs.set_attr("tag", 3, indices=[0, 0])
        assert envs.get_attr("tag", indices=[0, -1]) == [3, 3]
