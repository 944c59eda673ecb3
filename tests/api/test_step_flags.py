"""What an env may return as `terminated` and `truncated`."""

import gymnasium as gym
import numpy as np
import pytest

import zmqvec


class Flagger(gym.Env):
    """Its steps return the flags that its reset was given."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.flags = {"terminated": False, "truncated": False} | options
        return 0, {}

    def step(self, action):
        return 0, 0.0, self.flags["terminated"], self.flags["truncated"], {}


@pytest.fixture(scope="module")
def envs():
    with zmqvec.make_vec(Flagger, 1) as envs:
        yield envs


@pytest.mark.parametrize("name", ["terminated", "truncated"])
@pytest.mark.parametrize(
    "flag",
    [(False, False), [False], {"car": False}, "False", np.zeros(2, bool)],
    ids=lambda flag: type(flag).__name__,
)
def test_a_container_is_an_error_that_names_the_flag(envs, name, flag):
    envs.reset(options={name: flag})
    with pytest.raises(zmqvec.EnvError, match=rf"`{name}` must be one bool.*any\({name}\)"):
        envs.step([0])


@pytest.mark.parametrize("value", [False, True])
def test_one_value_of_any_type_is_a_flag(envs, value):
    for flag in (np.bool_(value), int(value), float(value), np.array(value), np.array([value])):
        envs.reset(options={"terminated": flag, "truncated": flag})
        assert [each.tolist() for each in envs.step([0])[2:4]] == [[value], [value]]
