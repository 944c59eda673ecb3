"""Data that is easy to get wrong without any error."""

import collections

import numpy as np
import pytest

from tests.support.link_envs import BigEndian, Keyed, Medley, NativeTrail, Steady, Trail, phases
from tests.support.links import LINKS, kill_runner, recovery_by
from tests.support.mirror import WAYS, Mirror, info_of
from tests.support.reference import assert_same

every_link = pytest.mark.parametrize("link", LINKS[:4])
ZEROS = np.zeros(5, int)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("size", [1, 1 << 12], ids=["small", "large"])
def test_envs_may_list_their_keys_in_different_orders(open_by, link, size):
    kwargs = [{"order": order, "size": size} for order in ("xy", "yx", "yx", "xy", "yx")]
    envs = open_by(link, Keyed, env_kwargs=kwargs, autoreset_mode="same_step", on_failure=recovery_by(link))
    mirror = Mirror(envs, Keyed, kwargs, "same_step")
    for way in WAYS:
        getattr(mirror, way)()
    if link != "inline" and recovery_by(link) == "replay":
        kill_runner(envs, 1)
    for way in WAYS:
        getattr(mirror, way)()
    assert list(envs.reset()[0]) == ["x", "y", "inner"]


@every_link
@pytest.mark.parametrize(("size", "dtype"), [(1, "<u2"), (1 << 14, ">u2")], ids=["small", "large"])
def test_big_endian_values_keep_their_meaning(open_by, link, size, dtype):
    envs = open_by(
        link, BigEndian, env_kwargs={"size": size}, autoreset_mode="same_step", on_failure=recovery_by(link)
    )
    assert (envs.reset(seed=0)[0] == 1).all()
    actions = np.arange(1, 6, dtype=dtype)[:, None]
    for step in range(1, 4):
        if step == 3 and link != "inline" and recovery_by(link) == "replay":
            kill_runner(envs, 0)
        obs, rewards, _, truncations, infos = envs.step(actions)
        assert obs.dtype == envs.single_observation_space.dtype
        assert (obs == actions).all() and (infos["action"] == actions).all()
        assert rewards.tolist() == [1, 2, 3, 4, 5] and not truncations.any()
    obs, *_, infos = envs.step_many(actions[None])
    assert (obs == 1).all() and (np.stack(infos[0]["final_obs"]) == actions).all()


def shown_steps(info):
    """Return the step numbers that the objects in one of Trail's infos hold."""
    return {*info["deque"], *info["list"], *info["array"], *info["dict"]["list"]}


@every_link
@pytest.mark.parametrize("many", [False, True], ids=["step", "step_many"])
def test_each_step_has_its_own_value_of_a_live_object(open_by, link, many):
    envs = open_by(link, Trail, autoreset_mode="same_step")
    first = envs.reset()[1]
    steps = envs.step_many([ZEROS] * 4)[4] if many else [envs.step(ZEROS)[4] for _ in range(4)]
    for env in range(5):
        infos = [info_of(each, env) for each in (first, *steps)]
        assert [*map(shown_steps, infos)] == [{0}, {1}, {2}, {0}, {1}]
        assert shown_steps(infos[3]["final_info"]) == {3}
        assert link != "inline" or type(infos[1]["deque"]) is collections.deque


@every_link
@pytest.mark.parametrize("many", [False, True], ids=["step", "step_many"])
def test_each_step_has_its_own_value_of_a_native_env_s_live_objects(open_by, link, many):
    envs = open_by(link, NativeTrail, native=True)
    envs.reset()
    steps = envs.step_many([ZEROS] * 3) if many else zip(*[envs.step(ZEROS) for _ in range(3)], strict=True)
    obs, rewards, _, _, infos = steps
    expected = [[step] * 5 for step in (1, 2, 3)]
    assert np.array(obs)[..., 0].tolist() == np.array(rewards).tolist() == expected
    assert [each["steps"].tolist() for each in infos] == expected
    assert [[own[0] for own in each["list"]] for each in infos] == expected


@pytest.mark.parametrize("link", ["direct", "inline"])
@pytest.mark.parametrize("depth", [0, 1, 2], ids=["env", "passive_checker", "order_checker"])
def test_an_env_or_a_checker_may_get_a_new_step(open_by, link, depth):
    envs = open_by(link, phases, 2, 1, env_kwargs={"depth": depth})
    for seed in (1, 5, 9):
        envs.reset(seed=seed)
        assert [envs.step(ZEROS[:2])[1].tolist() for _ in range(6)] == [[seed, seed + 1]] * 6


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("on_failure", "form"), [("raise", "dict"), ("replay", "list")])
def test_a_call_for_no_envs_gives_empty_results(open_by, link, on_failure, form):
    envs = open_by(
        link, Medley, env_kwargs={"text": True}, on_failure=recovery_by(link, on_failure), infos=form
    )
    actions = envs.action_space.sample()
    none = {key: column[:0] for key, column in actions.items()}
    picture, depth = np.zeros((0, 64, 64, 3), np.uint8), np.zeros((0, 5000), np.float32)
    obs = {"picture": picture, "more": (depth, ZEROS[:0]), "state": np.zeros((0, 2), int), "text": ()}
    infos = {} if form == "dict" else []
    step = (obs, np.zeros(0), np.zeros(0, bool), np.zeros(0, bool), infos)
    for _ in range(2):  # Before the first reset, and after a step.
        assert_same(envs.reset(env_ids=[]), (obs, infos))
        assert_same(envs.reset(seed=0, options=[], env_ids=np.flatnonzero([])), (obs, infos))
        assert_same(envs.step(none, env_ids=[]), step)
        envs.step_async(none, env_ids=[])
        assert_same(envs.step_wait(), step)
        envs.send(none, [])
        envs.send_reset([])
        assert_same(envs.recv(timeout=0), (*step, ZEROS[:0]))
        turns = envs.step_many({key: np.stack([each] * 2) for key, each in none.items()}, env_ids=[])
        assert (turns[0]["picture"].shape, turns[1].shape, turns[4]) == (
            (2, 0, 64, 64, 3),
            (2, 0),
            [infos] * 2,
        )
        assert envs.render(env_ids=[]) == envs.get_attr("tag", env_ids=[]) == ()
        assert envs.call_each("get_wrapper_attr", [], env_ids=[]) == ()
        envs.set_attr("tag", [], env_ids=[])
        envs.reset()
        assert len(envs.step(actions)[1]) == 5


def bytes_behind(array):
    """Return the size of the memory that an array keeps alive."""
    while (base := array.obj if type(array) is memoryview else getattr(array, "base", None)) is not None:
        array = base
    return memoryview(array).nbytes


@every_link
@pytest.mark.parametrize("size", [1000, 100_000])
def test_one_env_s_result_keeps_no_other_s_alive(open_by, link, size):
    kwargs = {"size": size, "noise": True, "infos": "array", "max_episode_steps": 3}
    options = {"autoreset_mode": "same_step", "infos": "list", "render_mode": "rgb_array"}
    envs = open_by(link, Steady, 8, 1, env_kwargs=kwargs, **options)
    envs.reset()
    infos = [envs.step(np.ones(8, int))[4][0] for _ in range(3)]
    kept = {
        "frame": envs.render()[0],
        "attribute": envs.call("observe")[0],
        "first info": infos[0]["array"],
        "second info": infos[1]["array"],
        "final_obs": infos[2]["final_obs"],
        "final_info": infos[2]["final_info"]["array"],
    }
    assert {name: bytes_behind(each) for name, each in kept.items() if bytes_behind(each) > 2 * size} == {}
