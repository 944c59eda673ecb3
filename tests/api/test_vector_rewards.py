"""Rewards that are arrays of one shape. SyncVectorEnv takes only numbers, so these tests state the values."""

import numpy as np
import pytest

import zmqvec
from tests.support.link_envs import NativeObjectives, Objectives, summed
from tests.support.links import LINKS, kill_runner
from tests.support.mirror import WAYS
from tests.support.operating import Raw
from tests.support.reference import assert_same

every_link = pytest.mark.parametrize("link", LINKS)
ACTIONS, ZEROS = np.arange(1, 6), np.zeros(5, int)
PAID = np.array([[action, 2.0 * action] for action in ACTIONS])
UNPAID = np.zeros((5, 2))


def rewards_by(way, envs, actions=ACTIONS):
    """Step each env once, and return the rewards in the order of the envs."""
    if way == "step":
        return envs.step(actions)[1]
    if way == "step_async":
        envs.step_async(actions)
        return envs.step_wait()[1]
    if way == "step_many":
        return envs.step_many(actions[None])[1][0]
    rows = {}
    if way == "subsets":
        for ids in ([4, 0], [1, 2, 3]):
            rows.update(zip(ids, envs.step(actions[ids], env_ids=ids)[1], strict=True))
    else:
        envs.send(actions)
        while len(rows) < 5:
            _, rewards, *_, ids = envs.recv()
            rows.update(zip(ids, rewards, strict=True))
    return np.stack([rows[env] for env in range(5)])


@every_link
@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled", "freeze"])
def test_every_way_of_stepping_gives_a_row_for_each_env(open_by, link, mode):
    envs = open_by(link, Objectives, autoreset_mode=mode)
    after_the_end = {"next_step": [UNPAID, PAID], "same_step": [PAID], "disabled": [], "freeze": [UNPAID] * 2}
    for way in WAYS[:-1] if mode == "disabled" else WAYS:
        envs.reset(seed=0)
        for expected in [PAID] * 3 + after_the_end[mode]:
            assert_same(rewards_by(way, envs), expected, way)
    envs.send_reset()
    assert_same(envs.recv(5)[1], UNPAID)
    assert_same(envs.step(ZEROS[:0], env_ids=[])[1], UNPAID[:0])


@pytest.mark.parametrize("link", ["direct", "remote", "inline"])
@pytest.mark.parametrize(
    ("shape", "declared", "expected"),
    [((2, 3), None, (2, 3)), ((2,), (2,), (2,)), ((1,), (1,), (1,)), ((1,), None, ()), ((1, 1), None, ())],
    ids=str,
)
def test_the_shape_holds_from_the_first_step_even_if_that_pays_nothing(
    open_by, link, shape, declared, expected
):
    envs = open_by(link, Objectives, 5, 2, env_kwargs={"shape": shape, "declared": declared})
    envs.reset()
    paid = np.multiply.outer(ACTIONS, 1.0 + np.arange(np.prod(shape))).reshape(5, *expected)
    for actions, rewards in [(ZEROS, 0 * paid), (ACTIONS, paid), (ZEROS, 0 * paid), (ACTIONS, 0 * paid)]:
        assert_same(envs.step(actions)[1], rewards)


def test_a_declared_shape_holds_before_the_first_step(open_by):
    envs = open_by("mixed", Objectives, env_kwargs={"declared": [2]})
    envs.send_reset()
    assert_same(envs.recv(5)[1], UNPAID)


@pytest.mark.parametrize(
    ("link", "wrapper"),
    [("direct", "gymnasium"), ("remote", "own"), *((link, "forwarding") for link in LINKS)],
)
def test_a_wrapper_may_turn_a_declared_vector_into_a_number(open_by, link, wrapper):
    envs = open_by(link, summed, env_kwargs={"wrapper": wrapper})
    envs.reset()
    for way in WAYS:
        for actions, paid in [(ZEROS, 0.0), (ACTIONS, 3.0), (ZEROS, 0.0), (ACTIONS, 0.0)]:
            assert_same(rewards_by(way, envs, actions), paid * ACTIONS, way)


@pytest.mark.parametrize(
    ("link", "on_failure"),
    [("direct", "replay"), ("remote", "replay"), *((each, "restart") for each in ("direct", "remote", "v1"))],
)
@pytest.mark.parametrize("declared", [None, [2]], ids=["undeclared", "declared"])
def test_the_shape_outlives_every_runner(open_by, link, on_failure, declared):
    envs = open_by(link, Objectives, 5, 2, env_kwargs={"declared": declared}, on_failure=on_failure)
    envs.reset(seed=0)
    for _ in range(2):
        assert_same(envs.step(ZEROS)[1], UNPAID)
    for batch in range(2):
        kill_runner(envs, batch)
    for expected in (PAID if on_failure == "replay" else UNPAID, UNPAID, PAID, PAID):
        assert_same(envs.step(ACTIONS)[1], expected)
    assert sum(row["replayed"] for row in envs.stats()) == (5 if on_failure == "replay" else 0)


@every_link
@pytest.mark.parametrize(("shape", "paid"), [((2,), PAID), ((1,), PAID[:, 0])], ids=["vector", "size_1"])
def test_a_native_vector_env_may_pay_arrays(open_by, link, shape, paid):
    envs = open_by(link, NativeObjectives, env_kwargs={"shape": shape}, native=True, on_failure="restart")
    envs.reset(seed=0)
    for way in ("step", "step_async", "send_recv", "step_many"):
        for expected in (paid, paid, paid, 0 * paid):
            assert_same(rewards_by(way, envs), expected, way)
    if link != "inline":
        expected = paid.copy()
        expected[kill_runner(envs, 0)] = 0
        assert_same(envs.step(ACTIONS)[1], expected)


@pytest.mark.parametrize("link", ["direct", "remote", "v1"])
@pytest.mark.parametrize(("way", "other"), [("step", ()), ("send_recv", ()), ("step_many", (3,))], ids=str)
def test_batches_that_disagree_are_refused(open_by, link, way, other):
    envs = open_by(link, Objectives, 5, 2, env_kwargs=[{"shape": (2,)}] * 3 + [{"shape": other}] * 2)
    envs.reset()
    with pytest.raises(zmqvec.RefusedError, match="rewards must have one shape"):
        rewards_by(way, envs)


@pytest.mark.parametrize("link", ["direct", "remote", "v1"])
def test_batches_that_disagree_are_refused_though_they_never_step_together(open_by, link):
    envs = open_by(link, Objectives, 2, 2, env_kwargs=[{"shape": (2,)}, {"shape": (3,)}])
    envs.reset()
    envs.step(ACTIONS[:1], env_ids=[0])
    with pytest.raises(zmqvec.RefusedError, match="rewards must have one shape"):
        envs.step(ACTIONS[:1], env_ids=[1])


@pytest.mark.parametrize("link", ["direct", "inline"])
def test_an_env_that_disagrees_with_its_batch_is_named(open_by, link):
    envs = open_by(link, Objectives, 2, 1, env_kwargs=[{"shape": (2,)}, {"shape": ()}])
    envs.reset()
    with pytest.raises(zmqvec.EnvError, match=r"shape \(\), but the first one had \(2,\)") as caught:
        envs.step(ACTIONS[:2])
    assert caught.value.env_ids == (1,)


@pytest.mark.parametrize(
    ("env", "fields"),
    [
        ("Objectives", {}),
        ("Objectives", {"kwargs": {"declared": [2]}}),
        ("NativeObjectives", {"native": True}),
    ],
    ids=["undeclared", "declared", "native"],
)
def test_a_client_without_the_feature_is_told_what_to_do(unlike_workers, env, fields):
    with Raw(unlike_workers["full"]) as client:
        assert "error" not in client.ask("open", env=env, num_envs=2, **fields)
        assert "error" not in client.ask("reset")
        reply = client.ask("step", actions=[1, 1])
        client.ask("close")
    assert "arrays of shape (2,)" in reply["error"]["message"]
    assert "vector_rewards" in reply["error"]["message"]
    assert reply.get("rewards", np.zeros(2)).shape == (2,)
