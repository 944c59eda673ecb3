"""What Atari and MuJoCo keep outside their own saved states. tests/atari_sweep.py tries every game."""

from functools import partial

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from ale_py import AtariEnv

from tests.atari_sweep import differences, outputs
from tests.support.captures import actions_for, build, copy_into, first_difference, play, started
from zmqvec.envs.snapshots.state import SnapshotError, capture, prepare, reseed

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("game", "arguments"),
    [
        ("qbert", {}),  # The first frame of these two is broken off.
        ("tetris", {"repeat_action_probability": 0}),
        ("amidar", {"max_num_frames_per_episode": 128}),  # It draws only a part of some frames.
        ("miniature_golf", {}),  # ALE saves its counters as booleans.
        ("video_chess", {"repeat_action_probability": 0.95}),
    ],
)
def test_an_awkward_game_has_its_screen_and_its_future_after_a_restore(game, arguments):
    arguments = {"max_num_frames_per_episode": 300} | arguments
    assert differences(game, frames=330, **arguments) == []


def test_an_atari_env_that_sets_its_memory_and_goes_back_is_restored():
    make = partial(AtariEnv, "breakout", frameskip=2)
    source, target = started(make, steps=70), build(make)
    earlier = source.clone_state()
    for change in (
        lambda: source.ale.setRAM(57, 2),
        lambda: source.restore_state(earlier),
        lambda: reseed(source, 3),
    ):
        change()
        for seed in range(2):
            assert outputs(copy_into(target, source)) == outputs(source)
            actions = actions_for(source, 5, seed)
            assert first_difference(play(source, actions), play(target, actions)) is None


def test_atari_with_sound_is_refused():
    with pytest.raises(SnapshotError, match=r"`env.ale` has sound_obs=True.*replay"):
        capture(started(partial(AtariEnv, "pong", sound_obs=True), steps=1), {}, {})


def constraints(data):
    arrays = {name: getattr(data, name) for name in dir(data) if name.startswith("efc_")}
    arrays |= {name: getattr(data.contact, name) for name in ("dist", "frame", "geom", "efc_address")}
    filled = {
        name: array.tobytes() for name, array in arrays.items() if array.size and not array.flags.owndata
    }
    return filled, data.ncon, data.nefc, data.ne, data.nf, data.nl


@pytest.mark.parametrize("name", ["Ant-v5", "HalfCheetah-v5", "Humanoid-v5"])
def test_mujocos_constraints_are_those_of_the_last_substep(name):
    make = partial(gym.make, name)
    source, target = started(make), build(make)
    for action in actions_for(source, 80):
        play(source, [action])
        assert constraints(copy_into(target, source).unwrapped.data) == constraints(source.unwrapped.data)


class Controller:
    def __init__(self):
        self.calls = 0

    def control(self, model, data):
        self.calls += 1
        data.ctrl[0] = np.sin(self.calls / 10)

    def skips_contact(self, model, data, first, second):
        self.calls += 1
        return self.calls % 3 == 0


class Controlled(gym.Wrapper):
    """Gives MuJoCo callbacks with a state, which only MuJoCo holds unless it `keeps` them."""

    def __init__(self, keeps):
        super().__init__(gym.make("Hopper-v5", terminate_when_unhealthy=False))
        controller = Controller()
        self.controller = controller if keeps else None
        mujoco.set_mjcb_control(controller.control)
        mujoco.set_mjcb_contactfilter(controller.skips_contact)

    def step(self, action):
        contacts = self.unwrapped.data.ncon
        *result, info = self.env.step(action)
        return *result, info | {"contacts": contacts, "calls": self.controller and self.controller.calls}

    def close(self):
        mujoco.set_mjcb_control(None)
        mujoco.set_mjcb_contactfilter(None)


@pytest.mark.parametrize("keeps", [True, False])
def test_mujocos_callbacks_go_on_from_their_state(keeps):
    with started(partial(Controlled, keeps), steps=40) as source:
        captured, actions = capture(source, {}, {}), actions_for(source, 30)
        wanted = play(source, actions)
    with build(partial(Controlled, keeps)) as target:
        for _ in range(2):
            prepare(target, captured, {}).apply()
            assert first_difference(wanted, play(target, actions)) is None
