"""States that hold the objects of large packages: pandas, PyTorch, SciPy, Matplotlib, pygame and pymunk."""

import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.captured_envs import Plain
from tests.support.captures import differences_in_fresh_interpreter, started
from zmqvec.envs.snapshots.state import SnapshotError, capture, outside_state, reseed

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(600)]
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


class Frames(Plain):
    def start(self):
        import pandas as pd
        from matplotlib import patches, path
        from scipy import sparse, spatial, stats

        days = pd.date_range("2020", periods=40, tz="UTC")
        self.frame = pd.DataFrame({"a": self.np_random.random(40), "b": pd.Categorical([*"xy"] * 20)}, days)
        self.before, self.day = self.frame.copy(deep=pd.__version__ < "3"), days[0]
        self.noise = stats.norm(1, 2)
        self.noise.random_state = self.np_random
        self.links, self.tree = sparse.lil_array((3, 3)), spatial.KDTree(self.np_random.random((9, 2)))
        self.fence = path.Path.circle(radius=self.np_random.random())
        self.pond = patches.Circle((0, 0), self.np_random.random())
        self.rows = iter([*self.frame.index])

    def advance(self, action):
        self.frame.loc[self.day, "a"] += action
        self.day = next(self.rows)
        self.links[action, 0] += 1
        shapes = self.fence.vertices.max() + self.pond.radius + self.tree.query([0, action])[0]
        return self.frame.a.sum() + 2 * self.before.a.sum() + self.noise.rvs() + self.links.sum() + shapes


class Learns(Plain):
    def start(self):
        import torch

        torch.manual_seed(self.np_random.integers(99))
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.rng = torch.Generator().manual_seed(int(self.np_random.integers(99)))
        self.board, self.array = torch.zeros(2, 4), np.zeros(4, np.float32)
        self.row, self.seen, self.wrapped = self.board[1], self.board.numpy()[0], torch.from_numpy(self.array)
        self.others = [
            torch.float16,
            torch.device("cpu"),
            torch.empty(0),
            torch.eye(2).to_sparse(),
            torch.tanh,
        ]
        self.half = torch.ones(2, dtype=torch.bfloat16)

    def advance(self, action):
        import torch

        self.board += torch.rand(2, 4, generator=self.rng)
        self.array += action
        (loss := self.net(self.row + self.wrapped).square().sum()).backward()
        if self.steps % 5 == 0:  # The gradients add up in between.
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.item() + self.seen.sum() + self.others[3].sum().item() + self.half.sum().item()


class Pile(Plain):
    """One space for all its episodes, with a joint, a handler, and balls that come and go."""

    def __init__(self):
        import pymunk

        super().__init__(space=pymunk.Space(), balls=[], hits=0)
        self.space.gravity = 0, -9
        self.space.add(floor := pymunk.Poly.create_box(self.space.static_body, (40, 1)))
        floor.friction, floor.filter, floor.worth = 1, pymunk.ShapeFilter(group=1), 3
        self.space.on_collision(begin=self.hit, separate=self.hit)

    def hit(self, arbiter, space, data):
        self.hits += sum(getattr(shape, "worth", 1) for shape in arbiter.shapes)

    def advance(self, action):
        import pymunk

        body = pymunk.Body(1, 1)
        body.position = self.np_random.random(2).tolist()
        self.space.add(body, shape := pymunk.Circle(body, np.float64(0.5)))
        self.balls.append(shape)
        if action == 2 and len(self.balls) > 5:
            self.space.add(pymunk.DampedSpring(body, self.balls[-2].body, (0, 0), (0, 0), 1, 1, 1))
        if len(self.balls) > 9:
            old = self.balls.pop(0)
            self.space.remove(
                *sorted(old.body.constraints & self.space.constraints, key=lambda each: each.b.position),
                old,
                old.body,
            )
        self.space.step(0.05)
        return sum(each.position.x + each.angle for each in self.space.bodies) + self.hits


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


CASES = {
    **{make.__name__: make for make in (Frames, Learns, Pile)},
    "stocks": partial(gym.make, "gym_anytrading:stocks-v0"),
    "forex": partial(gym.make, "gym_anytrading:forex-v0"),
    "highway": partial(gym.make, "highway_env:highway-fast-v0", config={"vehicles_count": 5}),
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
        def hit(self, arbiter, space, data):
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
    from stable_baselines3.common.monitor import Monitor

    def make():
        env = gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3)
        return Monitor(gym.wrappers.RecordVideo(env, str(tmp_path), lambda _: True), str(tmp_path))

    env = started(make, steps=8)
    assert [*tmp_path.glob("*.mp4")]
    assert outside_state(env) is None
    capture(env, {}, {})
    env.close()
