"""One env's state as data: what is exact, what is refused, and what is left alone."""

import contextlib
import multiprocessing
import socket
import subprocess
import sys
import textwrap
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import msgpack
import numpy as np
import pytest
from gymnasium import wrappers

import zmqvec
from tests.support import captured_envs as envs
from tests.support.captures import (
    ROOT,
    actions_for,
    build,
    copy_into,
    differences_in_fresh_interpreter,
    first_difference,
    play,
    started,
)
from zmqvec.envs.snapshots.state import Captured, SnapshotError, capture, prepare, reseed, watch

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(400)]

TAXI = next(name for name in gym.registry if name.startswith("Taxi"))
cartpole = partial(gym.make, "CartPole-v1")
pong = partial(gym.make, "ale_py:ALE/Pong-v5", obs_type="ram", frameskip=1, repeat_action_probability=0.8)


def stack(env_id, *layers, **arguments):
    def make():
        env = gym.make(env_id, **arguments)
        for layer in layers:
            env = layer(env)
        return env

    return make


IDS = [
    *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    *("FrozenLake8x8-v1", "CliffWalking-v1", "Blackjack-v1", TAXI),
    *("minigrid:MiniGrid-DoorKey-8x8-v0", "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0"),
    *("minigrid:BabyAI-GoToLocal-v0", "Hopper-v5", "Ant-v5", "Humanoid-v5", "Reacher-v5"),
]
CASES = {
    **{name: stack(name) for name in IDS},
    "a random lake": stack("FrozenLake-v1", map_name=None),
    "normalisers": stack(
        "HalfCheetah-v5",
        wrappers.RecordEpisodeStatistics,
        wrappers.ClipAction,
        wrappers.NormalizeObservation,
        lambda env: wrappers.TransformObservation(env, lambda obs: np.clip(obs, -2, 2), None),
        wrappers.NormalizeReward,
        max_episode_steps=40,
    ),
    "a changed model": stack(
        "Walker2d-v5", envs.Randomised, max_episode_steps=50, terminate_when_unhealthy=False
    ),
    "a recompiled model": envs.Recompiled,
    "atari": stack(
        "ale_py:ALE/Breakout-v5",
        partial(wrappers.MaxAndSkipObservation, skip=4),
        envs.LifeLoss,
        partial(wrappers.FrameStackObservation, stack_size=2),
        frameskip=1,
        obs_type="grayscale",
    ),
    "wrappers of vectors": stack(
        "Pendulum-v1",
        partial(wrappers.RescaleAction, min_action=np.float32(-1), max_action=np.float32(1)),
        partial(wrappers.StickyAction, repeat_action_probability=0.5, repeat_action_duration=(1, 3)),
        partial(wrappers.RescaleObservation, min_obs=np.float32(0), max_obs=np.float32(1)),
        partial(wrappers.DelayObservation, delay=2),
        partial(wrappers.DtypeObservation, dtype=np.float64),
        partial(wrappers.TimeAwareObservation, flatten=False),
        partial(wrappers.FilterObservation, filter_keys=["obs", "time"]),
        wrappers.FlattenObservation,
        partial(wrappers.ReshapeObservation, shape=(2, 2)),
        partial(wrappers.FrameStackObservation, stack_size=3),
        partial(wrappers.ClipReward, min_reward=-5),
        partial(wrappers.TransformReward, func=np.tanh),
        wrappers.Autoreset,
        max_episode_steps=30,
    ),
    "wrappers that discretise": stack(
        "MountainCarContinuous-v0",
        partial(wrappers.DiscretizeAction, bins=5),
        partial(wrappers.DiscretizeObservation, bins=50),
        partial(wrappers.RepeatAction, num_repeats=2),
    ),
    "wrappers of pictures": stack(
        "FrozenLake-v1",
        partial(wrappers.AddWhiteNoise, probability_of_noise_per_pixel=0.1),
        partial(wrappers.ObstructView, obstructed_pixels_ratio=0.1, obstruction_width=8),
        wrappers.AddRenderObservation,
        wrappers.GrayscaleObservation,
        wrappers.RenderCollection,
        render_mode="rgb_array",
        desc=["SF", "HG"],
    ),
    "a tangle of objects": envs.Tangle,
    "envs in an env": envs.Tasks,
    "hooks on an object": envs.WithStream,
    "hooks on the env": lambda: wrappers.TimeLimit(envs.OwnHooks(), 30),
    "from_gym": lambda: zmqvec.from_gym(envs.OldGym()),
}


@pytest.fixture(scope="module")
def differences():
    return differences_in_fresh_interpreter(CASES, steps=45)


@pytest.mark.parametrize("name", CASES)
def test_a_state_is_exact_in_a_fresh_interpreter(differences, name):
    assert differences[name] is None


def test_classes_and_closures_of_a_script_are_found_after_cloudpickle(tmp_path):
    script = """
        import dataclasses, enum, gymnasium as gym
        from tests.support.captured_envs import Plain
        from tests.support.captures import differences_in_fresh_interpreter

        Side = enum.Enum("Side", "LEFT RIGHT")

        @dataclasses.dataclass
        class Ball:
            place: float

        class Mark: ...
        HOME = Mark()

        def double(x):
            return 2 * x

        class Game(Plain):
            def start(self):
                gain = self.np_random.random()
                self.ball, self.side, self.mark = Ball(gain), Side.RIGHT, HOME
                self.rules = [lambda x: x + gain, lambda x: x - gain, double]

            def advance(self, action):
                self.ball.place = self.rules[action](self.ball.place) % 9
                same = (self.side is Side.RIGHT, self.mark is HOME, isinstance(self.ball, Ball))
                return self.ball.place + sum(same) + (self.rules[2] is double)

        def make(scale=3):
            class Scaled(gym.RewardWrapper):
                def reward(self, reward):
                    return reward + scale
            return Scaled(Game())

        print(differences_in_fresh_interpreter({"game": make}))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.stdout.strip() == "{'game': None}", done.stderr


def test_the_action_that_atari_repeats_is_restored_at_every_frame():
    source, target = started(pong, steps=80), build(pong)
    for seed in range(130):  # Its generator makes new words every 312 frames.
        actions = actions_for(source, 3, seed)
        copy_into(target, source)
        assert first_difference(play(source, actions), play(target, actions)) is None
        play(target, actions_for(source, 5, seed + 1000))
    copy_into(target, copy_into(target, source))  # From an env that has not stepped since it was restored.
    assert first_difference(play(source, [0] * 9), play(target, [0] * 9)) is None


@pytest.mark.parametrize("make", [cartpole, envs.Tangle, CASES["a changed model"]])
def test_capturing_and_preparing_change_nothing(make):
    env, twin, other = started(make), started(make), started(make, seed=5)
    captured = capture(env, {}, {})
    prepare(env, capture(other, {}, {}), {})
    assert capture(env, {}, {}) == captured
    actions = actions_for(env, 20)
    assert first_difference(play(env, actions), play(twin, actions)) is None


@pytest.mark.parametrize("make", [cartpole, envs.Tangle, stack("Ant-v5")])
def test_the_state_of_an_env_that_was_never_reset_undoes_its_episodes(make):
    new, used = build(make), started(make)
    copy_into(used, new)
    assert vars(used.unwrapped).keys() == vars(new.unwrapped).keys()
    assert getattr(used, "has_reset", False) is False
    new.reset(seed=3), used.reset(seed=3)
    actions = actions_for(new, 10)
    assert first_difference(play(new, actions), play(used, actions)) is None


def test_a_restore_leaves_a_modules_constants_alone():
    target = envs.Tangle()
    target.reset(seed=0)
    assert target.place is envs.ORIGIN
    copy_into(target, started(envs.Tangle))
    assert target.place.any()
    assert not envs.ORIGIN.any()


def test_values_are_kept_with_the_state():
    extra = {
        "obs": {"a": np.arange(3, dtype="u1"), "b": (1, "x")},
        "rng": np.random.default_rng(1).bit_generator.state,
    }
    back = prepare(cartpole(), capture(cartpole(), extra, {}), {}).extra
    assert first_difference([extra], [back]) is None


def test_equal_models_are_one_part_and_a_changed_one_another():
    first, second = started(stack("Hopper-v5")), gym.make("Hopper-v5")
    captured = capture(first, {}, {})
    assert captured.parts.keys() == capture(second, {}, {}).parts.keys()
    assert len(captured.data) < 20_000
    second.unwrapped.model.body_mass[1] += 1
    assert captured.parts.keys().isdisjoint(capture(second, {}, {}).parts)
    with pytest.raises(SnapshotError, match=r"part \w+ is missing"):
        prepare(second, Captured(captured.data, {}), {})


def test_a_restored_env_renders_whichever_of_the_two_had_rendered():
    for make in (
        stack(name, render_mode="rgb_array") for name in ("CartPole-v1", "FrozenLake-v1", "Blackjack-v1")
    ):
        drawn, blank = started(make), started(make, seed=2)
        frame = drawn.render()
        assert np.array_equal(copy_into(blank, drawn).render(), frame)
        assert np.array_equal(copy_into(drawn, started(make)).render(), frame)


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda _: (x for x in "ab"), r"`env.world` is a generator"),
        (
            lambda held: {"links": [1, held.enter_context(socket.socket())]},
            r"`env.world\['links'\]\[1\]` is a socket",
        ),
        (
            lambda held: envs.Tile(held.enter_context(Path(__file__).open())),  # noqa: SIM115
            r"`env.world.height` is a _io.TextIOWrapper",
        ),
        (
            lambda _: (lambda packer: lambda: packer)(msgpack.Packer()),
            r"`env.world.<variable packer>` is a msgpack",
        ),
        (lambda _: threading.Thread(), r"`env.world` is a threading.Thread"),
        (lambda _: multiprocessing.Pipe(), r"`env.world\[0\]` is a multiprocessing.connection"),
        (lambda _: type("b2World", (), {"thisown": True})(), r"`env.world` is a .*b2World"),
    ],
)
def test_what_cannot_be_captured_is_refused_with_its_path(make, path):
    with (
        contextlib.ExitStack() as held,
        pytest.raises(SnapshotError, match=f"{path}.*__snapshot__.*__restore__"),
    ):
        capture(wrappers.TimeLimit(envs.Plain(world=make(held)), 5), {}, {})


def test_faulty_hooks_are_named():
    class Half:
        def __snapshot__(self):
            raise KeyError("lost")

    with pytest.raises(SnapshotError, match=r"`env.world` has no `__restore__`"):
        capture(envs.Plain(world=Half()), {}, {})
    Half.__restore__ = Half.__snapshot__
    with pytest.raises(SnapshotError, match=r"`env.world` raised KeyError in `__snapshot__`"):
        capture(envs.Plain(world=Half()), {}, {})
    Half.__snapshot__ = lambda self: 1
    with pytest.raises(SnapshotError, match=r"`env.world` raised TypeError in `__restore__`"):
        copy_into(envs.Plain(world=Half()), envs.Plain(world=Half()))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (stack("CartPole-v1"), "another env: Pendulum-v1, and this is CartPole-v1"),
        (
            stack("Pendulum-v1", wrappers.ClipAction),
            "other wrappers: TimeLimit, .*this env has ClipAction, TimeLimit",
        ),
        (
            stack("Pendulum-v1", g=3.5),
            "other arguments: its PendulumEnv was built with no g, and this one with g=3.5",
        ),
        (
            stack("Pendulum-v1", max_episode_steps=7),
            "TimeLimit was built with max_episode_steps=200.*steps=7",
        ),
    ],
)
def test_a_state_of_another_env_is_refused_with_the_difference(make, cause):
    with pytest.raises(SnapshotError, match=cause):
        prepare(make(), capture(gym.make("Pendulum-v1"), {}, {}), {})


def test_only_arguments_that_are_data_count():
    def arguments(**more):
        return {"rule": lambda: 1, "thing": object(), "sizes": (1, 2), "map": np.arange(2000), **more}

    captured = capture(envs.Plain(), {}, arguments(render_mode="human"))
    prepare(envs.Plain(), captured, arguments(sizes=[1, 2]))
    with pytest.raises(SnapshotError, match="map=<array"):
        prepare(envs.Plain(), captured, arguments(map=np.arange(2000)[::-1]))
    drawing = copy_into(cartpole(render_mode="rgb_array"), started(cartpole))
    assert drawing.render_mode == "rgb_array"


def test_an_env_may_change_what_it_was_built_with():
    def make():
        kwargs = {"levels": [1, 2, 3]}
        watch(env := envs.Plain(**kwargs), kwargs)
        return env, kwargs

    (source, changed), (target, kwargs) = make(), make()
    source.levels.pop()
    prepare(target, capture(source, {}, changed), kwargs).apply()
    assert target.levels == [1, 2]


def test_a_large_array_is_a_part_and_is_not_copied_while_it_is_unchanged():
    source, target = (envs.Plain(prices=np.frombuffer(bytearray(1 << 20))) for _ in range(2))
    own = target.prices
    assert len(capture(source, {}, {}).data) < 2000
    assert copy_into(target, source).prices is own
    source.prices[-1] = 1
    assert (copy_into(target, source).prices[-1], own[-1]) == (1, 0)


def test_a_newer_format_and_another_engine_version_are_refused():
    env = gym.make("Hopper-v5")
    data, parts = capture(env, {}, {})
    with pytest.raises(SnapshotError, match=r"format 3.*Upgrade zmqvec"):
        prepare(env, Captured(b"\3" + data[1:], parts), {})
    env.unwrapped.model.body_mass[1] += 1
    version = sys.modules["mujoco"].__version__
    older = data.replace(msgpack.packb(version), msgpack.packb("2.0.0"))
    with pytest.raises(SnapshotError, match=r"`env.model` is a model of MuJoCo 2.0.0.*mujoco==2.0.0"):
        prepare(env, Captured(older, parts), {})


def test_a_class_that_cannot_be_imported_is_named():
    data, parts = capture(envs.Plain(tile=envs.Tile(1)), {}, {})
    named = data.replace(msgpack.packb(f"{envs.__name__}:Tile"), msgpack.packb("no_such_maze:Tile"))
    with pytest.raises(SnapshotError, match="no_such_maze:Tile, which this process cannot find"):
        prepare(envs.Plain(), Captured(named, parts), {})


def test_damaged_data_raises_only_snapshot_errors_and_changes_nothing():
    env, rng = started(cartpole), np.random.default_rng(0)
    before = capture(env, {}, {})
    for _ in range(300):
        data = bytearray(before.data)
        data[rng.integers(len(data))] = rng.integers(256)
        with contextlib.suppress(SnapshotError):
            prepare(env, Captured(bytes(data), {}), {})
        with pytest.raises(SnapshotError, match="damaged"):
            prepare(env, Captured(before.data[: rng.integers(len(data))], {}), {})
    assert capture(env, {}, {}) == before


def test_a_state_names_nothing_internal():
    for make in (cartpole, CASES["from_gym"]):
        assert b"zmqvec." not in capture(started(make), {}, {}).data


@pytest.mark.parametrize("make", [stack("FrozenLake8x8-v1"), CASES["from_gym"], pong])
def test_copies_with_one_seed_agree_and_with_another_differ(make):
    source, copy, results = started(make, steps=80), build(make), []
    for seed in (5, 5, 2**40):
        reseed(copy_into(copy, source), seed)
        assert copy.unwrapped.np_random_seed == seed
        results.append(play(copy, actions_for(copy, 40)))
    assert first_difference(results[0], results[1]) is None
    assert first_difference(results[0], results[2]) is not None
