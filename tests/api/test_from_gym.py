"""`from_gym`, on envs and spaces written as old Gym's were."""

import copy
import random
import subprocess
import sys
from collections import OrderedDict, deque

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import zmqvec
from tests.support.drawing_envs import OldDraws
from zmqvec import from_gym


def old_space(kind, **attributes):
    return type(kind, (), attributes)()


class Walk:
    """Ends by itself after a random number of steps."""

    metadata = {"render.modes": ["human", "rgb_array"], "video.frames_per_second": 12}  # noqa: RUF012
    observation_space = old_space("Box", low=np.zeros(2), high=np.full(2, 99), shape=(2,), dtype=np.float32)
    action_space = old_space("Discrete", n=3)

    def __init__(self):
        self.pace, self.closed = 1, False
        self.seed()

    def seed(self, seed=None):
        self.rng = np.random.RandomState(seed)

    def reset(self, start=0):
        self.position = start
        return np.array([start, self.rng.rand()], np.float32)

    def step(self, action):
        self.position += self.pace
        obs = np.array([self.position, self.rng.rand()], np.float32)
        return obs, float(action), obs[1] < 0.2, {"position": self.position}

    def render(self, mode="human"):
        return np.full((2, 2, 3), self.position, np.uint8) if mode == "rgb_array" else None

    def close(self):
        self.closed = True


class OldTimeLimit:
    def __init__(self, env, limit):
        self.env, self.limit = env, limit

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **kwargs):
        self.steps = 0
        return self.env.reset(**kwargs)

    def step(self, action):
        obs, reward, done, info = self.env.step(action)
        self.steps += 1
        if self.steps >= self.limit:
            info["TimeLimit.truncated"], done = not done, True
        return obs, reward, done, info


class Bare:
    def reset(self):
        return 0

    def step(self, action):
        return 1, 0, 1, None


def make_walk():
    return from_gym(OldTimeLimit(Walk(), 3))


def test_episodes_are_the_old_envs_with_done_split_in_two():
    old, new = OldTimeLimit(Walk(), 3), make_walk()
    endings = set()
    for seed in range(40):
        old.seed(seed)
        assert data_equivalence(new.reset(seed=seed), (old.reset(), {}), exact=True)
        done = False
        while not done:
            obs, reward, done, info = old.step(2)
            fell = bool(obs[1] < 0.2)
            expected = (obs, reward, fell, bool(done) and not fell, {"position": info["position"]})
            assert data_equivalence(new.step(2), expected, exact=True)
        endings.add((fell, old.steps == 3))
    assert endings == {(True, False), (True, True), (False, True)}


def test_old_spaces_become_gymnasiums():
    parts = [old_space("MultiDiscrete", nvec=np.array([2, 3])), old_space("MultiBinary", n=4)]
    unsorted = OrderedDict(
        z=old_space("Tuple", spaces=parts), a=old_space("Box", low=0, high=9, shape=(1,), dtype="u1")
    )
    env = from_gym(Walk(), observation_space=old_space("Dict", spaces=unsorted))
    assert list(env.observation_space.items()) == [
        ("z", spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(4)])),
        ("a", spaces.Box(0, 9, (1,), np.uint8)),
    ]
    assert env.action_space == spaces.Discrete(3)


def test_an_env_with_nothing_but_reset_and_step_works_once_it_is_given_spaces():
    with pytest.raises(ValueError, match="action_space="):
        from_gym(Bare(), spaces.Discrete(2))
    env = from_gym(Bare(), spaces.Discrete(2), spaces.Discrete(1))
    assert env.reset(seed=1) == (0, {})
    assert env.step(0) == (1, 0, True, False, {})
    assert env.render() is None
    env.close()


class Dice(Bare):
    def __init__(self):
        self.rng, self.bag = (
            np.random.RandomState(),
            {"die": random.Random(), "coin": np.random.default_rng()},
        )

    def reset(self):
        return self.rng.rand(), self.bag["die"].random(), self.bag["coin"].random()


class DiceWithAStub(Dice):
    def seed(self, seed=None):
        """As old Gym's base class has it."""


@pytest.mark.parametrize("make", [Dice, DiceWithAStub, lambda: OldTimeLimit(Dice(), 3)])
def test_an_env_with_no_seed_method_has_its_generators_seeded(make):
    given = spaces.Box(0, 1, (3,)), spaces.Discrete(1)
    first, again, other = (from_gym(make(), *given).reset(seed=seed)[0] for seed in (0, 0, 1))
    assert first == again and len({*first, *other}) == 6


@pytest.mark.parametrize("processes", [1, 2])
def test_generators_on_its_class_and_module_are_seeded_as_each_envs_own(processes):
    with zmqvec.make_vec(lambda: from_gym(OldDraws()), 2, processes=processes) as envs:
        first, again, shifted = (envs.reset(seed=seed)[0] for seed in (0, 0, 1))
    assert (first == again).all() and (first[1] == shifted[0]).all() and len(np.unique(first)) == 4


@pytest.mark.parametrize("kind", [set, deque, iter, np.array, lambda each: dict(enumerate(each)).values()])
def test_no_container_of_flags_ends_an_episode(kind):
    class Many(Bare):
        def step(self, action):
            return 0, 0, kind([False, False]), {}

    with zmqvec.make_vec(lambda: from_gym(Many(), *[spaces.Discrete(2)] * 2), 1, processes=0) as envs:
        envs.reset()
        with pytest.raises(zmqvec.EnvError, match="must be one bool"):
            envs.step([0])


def test_a_list_of_flags_is_not_taken_for_true():
    class Two(Bare):
        def step(self, action):
            return 0, 0, [False, False], {}

    with zmqvec.make_vec(
        lambda: from_gym(Two(), spaces.Discrete(2), spaces.Discrete(1)), 1, processes=0
    ) as envs:
        envs.reset()
        with pytest.raises(zmqvec.EnvError, match="terminated"):
            envs.step([0])


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="needs an env"):
        from_gym(Walk)
    with pytest.raises(TypeError, match="cannot convert the Odd"):
        from_gym(Walk(), old_space("Odd"))
    with pytest.raises(ValueError, match="cannot render 'ansi'"):
        from_gym(Walk(), render_mode="ansi")
    env = from_gym(gym.make("CartPole-v1"))
    env.reset()
    with pytest.raises(TypeError, match="returned 5 values"):
        env.step(0)


def test_options_reach_reset_or_raise():
    env = make_walk()
    assert env.reset(options={"start": 7})[0][0] == 7
    with pytest.raises(TypeError, match="colour"):
        env.reset(options={"colour": 1})


def test_seeds_too_big_for_old_envs_still_repeat_and_differ():
    first, again, other = (make_walk().reset(seed=2**100 + extra)[0][1] for extra in (0, 0, 2**32))
    assert first == again != other


def test_metadata_close_and_copying():
    walk = Walk()
    env = from_gym(walk)
    assert env.metadata == {"render_modes": ["human", "rgb_array"], "render_fps": 12}
    assert copy.deepcopy(env).pace == 1
    env.close()
    assert walk.closed


def test_the_gym_package_is_not_imported():
    code = "import sys; sys.modules['gym'] = None; import zmqvec; zmqvec.from_gym"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_a_vector_of_old_envs_matches_sync_and_reaches_their_attributes():
    reference = gym.vector.SyncVectorEnv([make_walk] * 3)
    with zmqvec.make_vec(make_walk, num_envs=3, processes=2) as envs:
        assert data_equivalence(envs.reset(seed=4), reference.reset(seed=4), exact=True)
        for _ in range(20):
            assert data_equivalence(envs.step(np.arange(3)), reference.step(np.arange(3)), exact=True)
        envs.set_attr("pace", [10, 20, 30])
        envs.reset()
        assert envs.step(np.arange(3))[0][:, 0].tolist() == [10, 20, 30]
        assert [frame[0, 0, 0] for frame in envs.render()] == [10, 20, 30]
