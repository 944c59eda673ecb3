"""States that hold the objects of large packages: pandas, PyTorch, SciPy, Matplotlib, pygame and pymunk."""

import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.captured_envs import Plain
from tests.support.captures import differences_in_fresh_interpreter, started
from tests.support.pickled_envs import Learns, Pile
from zmqvec.envs.snapshots.state import SnapshotError, capture, outside_state, reseed

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(600)]
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


class Frames(Plain):
    def start(self):
        import pandas as pd
        from matplotlib import cm, colors, mlab, patches, path
        from scipy import sparse, spatial, stats

        days = pd.date_range("2020", periods=40, tz="UTC")
        self.frame = pd.DataFrame({"a": self.np_random.random(40), "b": pd.Categorical([*"xy"] * 20)}, days)
        self.before, self.day = self.frame.copy(deep=pd.__version__ < "3"), days[0]
        self.noise = stats.norm(1, 2)
        self.noise.random_state = self.np_random
        self.links, self.tree = sparse.lil_array((3, 3)), spatial.KDTree(self.np_random.random((9, 2)))
        self.fence = path.Path.circle(radius=self.np_random.random())
        self.pond = patches.Circle((0, 0), self.np_random.random())
        self.density = mlab.GaussianKDE(self.np_random.random(4))
        self.shades = cm.ScalarMappable(colors.Normalize(0, 1 + self.np_random.random()))
        self.rows = iter([*self.frame.index])

    def advance(self, action):
        self.frame.loc[self.day, "a"] += action
        self.day = next(self.rows)
        self.links[action, 0] += 1
        shapes = self.fence.vertices.max() + self.pond.radius + self.tree.query([0, action])[0]
        self.shades.norm.vmax += action
        shapes += self.density(0.5)[0] + self.shades.to_rgba(0.5)[0]
        return self.frame.a.sum() + 2 * self.before.a.sum() + self.noise.rvs() + self.links.sum() + shapes


def butterfly(name, **arguments):
    from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies
    from pettingzoo.butterfly.pistonball import pistonball

    module = {"pistonball": pistonball, "zombies": knights_archers_zombies}[name]
    return zmqvec.from_pettingzoo(module.parallel_env(**arguments))


class ShowsTheBall(gym.Wrapper):
    """Pistonball's pictures and rewards are rounded to pixels, which would hide a drift."""

    def step(self, action):
        *results, info = self.env.step(action)
        ball = self.unwrapped.pettingzoo_env.unwrapped.ball
        return *results, {**info, "ball": [*ball.position, ball.angle]}


class NoResetInfo(gym.Wrapper):
    """highway-env's has an action from a new space, which nothing seeds."""

    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], {}


CASES = {
    **{make.__name__: make for make in (Frames, Learns, Pile)},
    "stocks": partial(gym.make, "gym_anytrading:stocks-v0"),
    "forex": partial(gym.make, "gym_anytrading:forex-v0"),
    "highway": lambda: NoResetInfo(gym.make("highway_env:highway-fast-v0", config={"vehicles_count": 5})),
    "pistonball": lambda: ShowsTheBall(butterfly("pistonball", n_pistons=8, render_mode="rgb_array")),
    "zombies": partial(butterfly, "zombies", spawn_delay=4),
    "zombies in pictures": partial(
        butterfly, "zombies", spawn_delay=4, obs_method="image", num_archers=1, num_knights=1
    ),
}


@pytest.fixture(scope="module")
def differences():
    return differences_in_fresh_interpreter(CASES, steps=50)


@pytest.mark.parametrize("name", CASES)
def test_a_state_is_exact_in_a_fresh_interpreter(differences, name):
    assert differences[name] is None


def test_pistonball_resumes_in_another_vector():
    make = partial(butterfly, "pistonball", n_pistons=5, render_mode="rgb_array")
    with zmqvec.make_vec(make, 2, processes=1) as envs:
        envs.reset(seed=0)
        actions = [envs.action_space.sample() for _ in range(20)]
        for action in actions:
            envs.step(action)
        saved, wanted = envs.snapshot(), [envs.step(action)[:2] for action in actions]
    with zmqvec.make_vec(make, 2, processes=2) as envs:
        envs.restore(saved)
        np.testing.assert_equal([envs.step(action)[:2] for action in actions], wanted)


def test_a_pymunk_world_that_a_callback_changes_is_refused():
    class Bounces(Pile):
        def __init__(self):
            super().__init__()
            self.space.on_collision(pre_solve=self.bounce)

        def bounce(self, arbiter, space, data):
            arbiter.bodies[0].velocity = 0, 1

    with pytest.raises(SnapshotError, match=r"`env.space` is part of a pymunk world that a callback has"):
        capture(started(Bounces), {}, {})


def test_a_seed_reaches_a_generator_of_pytorch():
    import torch

    env, before = Plain(rng=torch.Generator(), shared=torch.default_generator), torch.get_rng_state()
    seeds = [reseed(env, seed) or env.rng.initial_seed() for seed in (5, 5, 6)]
    assert seeds[0] == seeds[1] != seeds[2]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_monitor_and_a_video_are_no_state(tmp_path):
    import imageio
    from stable_baselines3.common.monitor import Monitor

    class Films(gym.Wrapper):
        def reset(self, **arguments):
            imageio.mimsave(tmp_path / "episode.mp4", np.zeros((2, 16, 16, 3), np.uint8))
            return super().reset(**arguments)

    env = started(
        lambda: Monitor(Films(gym.make("CartPole-v1", max_episode_steps=3)), str(tmp_path)), steps=8
    )
    assert outside_state(env) is None
    capture(env, {}, {})
