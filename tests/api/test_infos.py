"""Infos, attributes and odd values arrive whole."""

import enum
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest

import zmqvec
from tests.support.noise import user_warnings
from tests.support.reference import MODES, assert_same, sync

EIGHT = [(3, 2), (5, 2)]


def report(envs, infos):
    envs.reset()
    envs.set_attr("info", infos)
    return envs.step([0] * len(infos))[4]


def test_a_key_of_one_env_sits_at_its_index(open_envs, path):
    infos = report(open_envs("Puppet", path, EIGHT), [{"rare": 2.5} if env == 5 else {} for env in range(8)])
    assert_same(infos, {"rare": (np.arange(8) == 5) * 2.5, "_rare": np.arange(8) == 5})


def test_infos_of_one_type_are_batched_as_in_gymnasium(open_envs, path):
    envs, reference = open_envs("Puppet", path), sync("Puppet")
    values = [
        *(1, True, np.nan, -np.inf, -0.0, 1j, None, "text", b"bytes", (1, 2.0), [1, [2]], [], {}),
        *(np.bool_(True), np.uint64(2**64 - 1), np.float16(np.inf), np.complex64(1j), np.int8(-1)),
        *(np.array(3), np.zeros((0, 2)), np.eye(2, dtype=bool), np.arange(6.0).reshape(2, 3).T),
        *(np.array(["a", "bc"]), np.array([None, 1]), np.arange(30_000), {"a": {"b": 1, "c": "x"}}),
    ]
    if path != "inline":
        values.remove(1j)  # The wire has no form for Python's complex numbers.
    for present in ([0, 1, 2, 3, 4], [1, 4], [2]):
        info = {f"key {number}": value for number, value in enumerate(values)} | {7: 1}
        infos = [info if env in present else {} for env in range(5)]
        assert_same(report(envs, infos), report(reference, infos))


MIXED = [
    {"number": 0, "maybe": 1, "ragged": np.zeros(1), "nested": {"x": 1}, "big": 2**70, "odd": {"x": 1}},
    {"number": 0.7, "maybe": None, "ragged": np.ones(3), "nested": {"y": {"z": "deep"}}, "big": 1, "odd": 2},
    {"number": True, "maybe": "two", "ragged": np.ones((2, 2), int), "nested": {}},
    {"number": np.float32(0.1), "exact": 2**62 + 1},
    {"nested": {"x": 0.5}, "exact": 0.5},
]


def test_mixed_infos_lose_nothing(open_envs, path):
    infos = report(open_envs("Puppet", path), MIXED)
    assert infos["number"].tolist() == [0, 0.7, 1, float(np.float32(0.1)), 0]
    assert infos["nested"]["x"].tolist() == [1, 0, 0, 0, 0.5]
    assert infos["nested"]["y"]["z"][1] == "deep"
    assert infos["_nested"].tolist() == [True, True, True, False, True]
    for key in ("maybe", "ragged", "big", "odd", "exact"):
        assert_same(list(infos[key][infos[f"_{key}"]]), [info[key] for info in MIXED if key in info], key)
    assert_same(report(open_envs("Puppet", path, infos="list"), MIXED), MIXED)


def test_an_info_that_cannot_be_sent_arrives_as_its_repr_with_one_warning(open_envs, path):
    envs = open_envs("Puppet", path, [(2, 1)])
    envs.reset()
    envs.call("report_lock")
    with user_warnings() as caught:
        infos = [envs.step([0, 0])[4] for _ in range(3)][-1]
    assert infos["lock"][1].startswith("<unlocked _thread.lock")
    assert infos["fine"].tolist() == [1, 1]
    assert ["lock" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("shared", [False, True], ids=["own buffer", "one buffer for all"])
def test_an_env_may_reuse_its_buffer_and_its_info(open_envs, path, shared):
    kwargs = [{"tag": env, "shared": shared} for env in range(5)]
    envs = open_envs("Frugal", path, env_kwargs=kwargs, autoreset_mode=MODES["same_step"])
    envs.reset()
    first, _, last = [envs.step([0] * 5) for _ in range(3)]
    for (obs, *_, infos), steps in ((first, 1), (last, 0)):
        expected = [[env, steps] for env in range(5)]
        assert obs["fixed"].tolist() == expected
        assert infos["buffer"].tolist() == expected
        assert [each.tolist() for each in obs["loose"]] == expected
        assert infos["nested"]["steps"].tolist() == [steps] * 5
    infos, terminal = last[4], [[env, 3] for env in range(5)]
    assert [obs["fixed"].tolist() for obs in infos["final_obs"]] == terminal
    assert [obs["loose"].tolist() for obs in infos["final_obs"]] == terminal
    assert infos["final_info"]["buffer"].tolist() == terminal
    assert infos["final_info"]["nested"]["steps"].tolist() == [3] * 5


def test_an_observation_that_does_not_fit_its_space_is_the_env_s_error(open_envs, path):
    envs = open_envs("Puppet", path)
    for obs in (np.zeros(3, np.float32), np.zeros(1, np.float32), np.zeros(2, np.complex64), None):
        envs.set_attr("obs", np.zeros(2, np.float32))
        envs.reset()
        envs.set_attr("obs", [obs], env_ids=[3])
        with pytest.raises(zmqvec.EnvError, match="observation") as caught:
            envs.step([0] * 5)
        assert caught.value.env_ids == (3,)


def test_a_parameter_set_through_wrappers_changes_the_dynamics(open_envs, path):
    envs, reference = open_envs("wrapped_cartpole", path), sync("wrapped_cartpole")
    results = []
    for each in (envs, reference):
        each.reset(seed=[0] * 5)
        for _ in range(4):
            each.step([0] * 5)
        each.set_attr("force_mag", [1.0, 2.0, 3.0, 4.0, 5.0])
        results.append(each.step([1] * 5))
    assert_same(*results)
    assert len(set(results[0][0][:, 1])) == 5


def test_set_attr_splits_a_list_and_broadcasts_an_array(open_envs, path):
    envs = open_envs("Counter", path)
    envs.set_attr("tag", tuple("abcde"))
    assert envs.get_attr("tag") == tuple("abcde")
    envs.set_attr("tag", np.arange(5))
    assert_same(envs.get_attr("tag"), (np.arange(5),) * 5)
    with pytest.raises(ValueError, match="`2` values for 5"):
        envs.set_attr("tag", [1, 2])


def test_stepping_goes_on_after_a_bad_attribute(open_envs, path):
    envs = open_envs("Counter", path, env_kwargs={"length": 9})
    envs.reset()
    with pytest.raises(AttributeError, match="no_such_thing"):
        envs.get_attr("no_such_thing")
    with pytest.raises(zmqvec.ZmqVecError, match="lock"):
        envs.get_attr("lock")
    with pytest.raises(TypeError, match="generator"):
        envs.set_attr("tag", (each for each in ""))
    with pytest.raises(zmqvec.EnvError, match="argument"):
        envs.call("global_draws", 1)
    with pytest.raises(ValueError, match="directly"):
        envs.call("step", 1)
    assert envs.step([1] * 5)[0][:, :3].tolist() == [[1, 1, 1]] * 5


class Level(enum.IntEnum):
    HARD = 2


class Colour(str, enum.Enum):
    RED = "red"


Point = namedtuple("Point", "x y")


def test_other_containers_and_enums_travel_as_their_base_types(open_envs):
    envs = open_envs("Counter", layout=[(1, 1)])
    sent = [
        OrderedDict(a=1),
        defaultdict(int, b=2),
        Point(1, 2),
        range(2),
        Level.HARD,
        Colour.RED,
        np.str_("a"),
    ]
    assert_same(envs.call("describe", *sent)[0][1], ({"a": 1}, {"b": 2}, (1, 2), [0, 1], 2, "red", "a"))
