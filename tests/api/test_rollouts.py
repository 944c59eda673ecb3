"""Policies and rollouts. tests/heavy/test_rollouts.py tries every link, and failures."""

import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnx
import pytest
from gymnasium.error import AlreadyPendingCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import zmqvec
from tests.support.envs import Counter, Sampler
from tests.support.games import alike
from tests.support.link_envs import Medley, Objectives
from tests.support.policies import INT64, Graph, assert_replays, assert_same, model_for
from zmqvec.adapters.pettingzoo import AgentRows

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


@pytest.fixture
def inline(stack):
    """Return a function that makes envs in this process, and resets them with a seed."""

    def inline(env="CartPole-v1", count=5, seed=3, **options):
        envs = stack.enter_context(zmqvec.make_vec(env, count, processes=0, **options))
        envs.reset(seed=seed)
        return envs

    return inline


def policy_for(envs, seed=0, **options):
    return zmqvec.Policy(model_for(envs, seed, **options))


def cartpole_model(action):
    """`action` takes a graph and the observation."""
    graph = Graph()
    return graph.output("action", action(graph, graph.input("obs", [4]))).bytes()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("path", ["direct", "tcp"])
def test_a_rollout_is_what_steps_give_and_is_the_same_on_any_batches(open_envs, inline, path, mode):
    envs, alone = (
        open_envs("Pendulum-v1", path, autoreset_mode=mode),
        inline("Pendulum-v1", autoreset_mode=mode),
    )
    reference = SyncVectorEnv([lambda: gym.make("Pendulum-v1")] * 5, autoreset_mode=mode)
    policy = policy_for(envs, recurrent=True)
    envs.reset(seed=3)
    rollout = envs.rollout(policy, 210)
    assert np.array_equal(rollout.obs[0], reference.reset(seed=3)[0])
    assert np.abs(rollout.actions).max() > 2  # They are returned as they were sampled.
    assert_replays(rollout, reference)
    assert_same(rollout, alone.rollout(policy, 210))


@pytest.mark.parametrize(
    "space", ["box", "scalar_box", "half_box", "discrete", "multi_discrete", "multi_binary", "tuple"]
)
@pytest.mark.filterwarnings("ignore:.*WARN")
def test_each_space_of_arrays_works(inline, space):
    envs, reference = inline(lambda: Sampler(space)), SyncVectorEnv([lambda: Sampler(space)] * 5)
    reference.reset(seed=3)
    rollout = envs.rollout(policy_for(envs), 12)
    assert_replays(rollout, reference)
    for ours, theirs in zip(envs.get_attr("actions"), reference.get_attr("actions"), strict=True):
        assert repr(ours) == repr(theirs)
        assert all(each in envs.single_action_space for each in ours)


def test_a_dict_may_have_parts_that_the_model_leaves_out(inline):
    envs, reference = inline(lambda: Medley(text=True)), SyncVectorEnv([lambda: Medley(text=True)] * 5)
    first, _ = reference.reset(seed=3)
    rollout = envs.rollout(policy_for(envs), 9)
    assert rollout.obs["text"][0] == first["text"]
    text = rollout.obs.pop("text")
    for t in range(9):
        obs, *_ = reference.step(
            {"move": rollout.actions["move"][t], "force": rollout.actions["force"][t].clip(-1, 1)}
        )
        assert text[t + 1] == obs["text"] and np.array_equal(rollout.obs["picture"][t + 1], obs["picture"])


@pytest.mark.parametrize("mode", [*MODES, "freeze"])
def test_valid_episodes_and_state_follow_each_episode_across_calls(inline, mode):
    envs = inline(lambda: Counter(length=4), 2, autoreset_mode=mode)
    policy = policy_for(envs, recurrent=True)
    envs.step([3, 3])
    first = envs.rollout(policy, 1)
    envs.step([2, 2])
    rollout = envs.rollout(policy, 7)
    valid, ages, ends = {
        MODES[0]: ([1, 0, 1, 1, 1, 1, 0], [1, 2, 0, 1, 2, 3, 4], [0, 5]),
        MODES[1]: ([1] * 7, [1, 0, 1, 2, 3, 0, 1], [0, 4]),
        "freeze": ([1] + [0] * 6, [1, 2, 0, 0, 0, 0, 0], [0]),
    }[mode]
    assert rollout.valid.T.tolist() == [valid] * 2
    assert rollout.outputs["age"].T.tolist() == [ages] * 2
    assert np.array_equal(rollout.state["h"], first.next_state["h"]) and first.next_state["h"].all()
    returns = [5 + first.rewards[0] + rollout.rewards[0], rollout.rewards[1 : ends[-1] + 1].sum(0)]
    expected = [(env, end, own[env], 4) for end, own in zip(ends, returns, strict=False) for env in (0, 1)]
    assert rollout.episodes.tolist() == expected


def test_a_step_that_ends_the_episode_or_a_reset_or_other_states_start_from_zeros(inline):
    envs = inline(lambda: Counter(length=4), 4, autoreset_mode=MODES[1])
    policy = policy_for(envs, recurrent=True)
    envs.rollout(policy, 3)
    envs.step([0], env_ids=[0])
    envs.reset(env_ids=[1])
    assert not envs.rollout(policy_for(envs, recurrent=True, width=3), 1, env_ids=[2]).state["age"].any()
    assert envs.rollout(policy, 1).state["age"].tolist() == [0, 0, 0, 3]


def test_two_rollouts_equal_one_and_a_subset_equals_its_columns(inline):
    envs, halves, subset = inline(count=7), inline(count=7), inline(count=7)
    policy = policy_for(envs, recurrent=True)
    whole, parts = envs.rollout(policy, 60), [halves.rollout(policy, steps) for steps in (1, 59)]
    assert np.array_equal(whole.actions, np.concatenate([each.actions for each in parts]))
    assert np.array_equal(whole.outputs["value"], np.concatenate([each.outputs["value"] for each in parts]))
    some = subset.rollout(policy, 60, env_ids=[6, 1, 5])
    assert np.array_equal(some.outputs["value"], whole.outputs["value"][:, [6, 1, 5]])
    assert sorted(some.episodes.tolist()) == sorted(
        each for each in whole.episodes.tolist() if each[0] in (6, 1, 5)
    )
    assert subset.rollout(policy, 3, env_ids=[]).obs.shape == (4, 0, 4)


def test_envs_that_were_never_seeded_sample_apart(inline):
    envs = inline("Pendulum-v1", 2, seed=None)
    graph = Graph()
    noise = graph.RandomNormalLike(graph.ReduceSum(graph.input("obs", [3]), [1]))
    policy = zmqvec.Policy(graph.output("action", noise).bytes())
    drawn = [envs.rollout(policy, 5).actions, inline("Pendulum-v1", 2, seed=None).rollout(policy, 5).actions]
    assert len(np.unique(drawn)) == 20


def test_each_random_node_has_its_distribution(inline):
    graph, logits = Graph(), np.log([0.1, 0.6, 0.3])
    zeros = graph.Mul(graph.input("obs", [4]), 0.0)
    graph.output("normal", graph.RandomNormalLike(zeros, mean=1.0, scale=2.0))
    graph.output("uniform", graph.RandomUniformLike(zeros, low=-1.0, high=3.0))
    graph.output("coin", graph.Bernoulli(graph.Add(zeros, 0.2)))
    graph.output("die", graph.Multinomial(graph.Gemm(zeros, np.zeros((4, 3)), logits)))
    graph.output("action", graph.ArgMax(zeros, axis=1))
    drawn = inline(count=40).rollout(zmqvec.Policy(graph.bytes()), 250).outputs
    shares = np.linspace(0.05, 0.95, 7)
    expected = 1 + 2 * np.array([-1.645, -0.842, -0.385, 0, 0.385, 0.842, 1.645])
    assert np.allclose(np.quantile(drawn["normal"], shares), expected, atol=0.06)
    assert np.allclose(np.quantile(drawn["uniform"], shares), -1 + 4 * shares, atol=0.04)
    assert abs(drawn["coin"].mean() - 0.2) < 0.01
    assert np.allclose(np.bincount(drawn["die"].ravel()) / 10_000, np.exp(logits), atol=0.02)
    normal = drawn["normal"]
    neighbours = [np.roll(normal, 1, axis) for axis in range(3)] + [drawn["uniform"], drawn["coin"]]
    assert np.abs(np.corrcoef([each.ravel() for each in (normal, *neighbours)])[0, 1:]).max() < 0.02


def test_snapshots_and_clones_hold_the_count_the_state_and_the_episode(inline):
    envs = inline()
    policy = policy_for(envs, recurrent=True)
    envs.rollout(policy, 5)
    snapshot = envs.snapshot()
    expected, other = envs.rollout(policy, 40), inline(seed=9)
    other.restore(snapshot)
    assert_same(other.rollout(policy, 40), expected)
    other.restore(snapshot)
    other.clone(0, [1, 2])
    other.clone(0, [3], seed=50)
    actions = other.rollout(policy, 40).actions
    assert np.array_equal(actions[:, :3], expected.actions[:, [0, 0, 0]])
    assert not np.array_equal(actions[:, 3], actions[:, 0])


def test_each_rollout_of_a_loop_is_one_update_behind(inline):
    envs, single = inline(), inline()
    policy, seen = policy_for(envs), []
    for rollout in envs.rollouts(policy, 10, 4):
        assert np.array_equal(rollout.actions, single.rollout(policy_for(envs, rollout.version), 10).actions)
        seen.append(rollout.version)
        policy.update(model_for(envs, policy.version + 1))
    assert seen == [0, 0, 1, 2] and policy.version == 4
    assert list(envs.rollouts(policy, 10, 0)) == []


def test_an_update_that_differs_in_more_than_its_weights_is_loaded_anew(inline):
    def model(op, gain):
        return cartpole_model(
            lambda g, obs: g.ArgMax(getattr(g, op)(g.Gemm(obs, gain * np.eye(4, 2))), axis=1)
        )

    envs, policy = inline(), zmqvec.Policy(model("Abs", 1.0))
    for op, gain in [("Abs", 1.0), ("Neg", 1.0), ("Neg", -1.0), ("Abs", -1.0), ("Neg", 1.0)]:
        policy.update(model(op, gain))
        rollout = envs.rollout(policy, 5)
        logits = {"Abs": np.abs, "Neg": np.negative}[op](gain * rollout.obs[:-1, :, :2])
        assert np.array_equal(rollout.actions, logits.argmax(2))


def test_a_loop_refuses_other_calls_to_its_envs_and_leaving_drops_the_queued_rollout(inline):
    envs, single = inline(), inline()
    policy = policy_for(envs)
    for _ in envs.rollouts(policy, 10, env_ids=[0, 1]):
        for call in (
            envs.reset,
            envs.snapshot,
            lambda: envs.get_attr("spec"),
            lambda: envs.rollout(policy, 1),
        ):
            with pytest.raises(AlreadyPendingCallError, match="envs 0-1 inside a loop over `rollouts`"):
                call()
        envs.step([0], env_ids=[4])
        break
    single.rollout(policy, 20)
    assert_same(*(each.rollout(policy, 5, env_ids=[0, 1]) for each in (envs, single)))


@pytest.mark.parametrize("mode", MODES)
def test_agents_share_a_policy_by_rows(inline, mode):
    rows, reference = (AgentRows(inline(alike, 3, autoreset_mode=mode)) for _ in range(2))
    policy = policy_for(rows, recurrent=True)
    rows.reset(seed=1)
    _, infos = reference.reset(seed=1)
    rollouts = [rows.rollout(policy, 3), *rows.rollouts(policy, 15, 2)]
    returns, lengths, ages = np.zeros((3, rows.num_envs))
    for rollout in rollouts:
        assert_replays(rollout, reference)
        episodes = []
        for t, valid in enumerate(rollout.valid):
            assert np.array_equal(valid, infos["agent_active"])
            assert np.array_equal(rollout.outputs["age"][t][valid], ages[valid])
            infos, ended = rollout.infos[t], rollout.terminations[t] | rollout.truncations[t]
            returns, lengths, ages = (
                returns + rollout.rewards[t],
                lengths + valid,
                (ages + 1) * valid * ~ended,
            )
            episodes += [(row, t, pytest.approx(returns[row]), lengths[row]) for row in np.flatnonzero(ended)]
            returns[ended] = lengths[ended] = 0
        assert rollout.episodes.tolist() == episodes
    assert len(episodes) > 5


def test_vector_rewards_keep_their_shape(inline):
    envs = inline(Objectives, 2)
    rollout = envs.rollout(policy_for(envs), 4)
    assert np.array_equal(rollout.rewards, (rollout.actions * rollout.valid)[..., None] * [1, 2])
    assert rollout.episodes["return"].tolist() == rollout.rewards.sum((0, 2)).tolist()


def test_a_policy_and_a_rollout_can_be_saved(inline, tmp_path):
    policy = policy_for(inline())
    expected = inline().rollout(policy, 30)
    policy.save(tmp_path / "saved.onnx")
    source = onnx.load_from_string(model_for(inline()))
    onnx.save(
        source, tmp_path / "split.onnx", save_as_external_data=True, size_threshold=100, location="weights"
    )
    for own in (zmqvec.Policy(tmp_path / "saved.onnx"), zmqvec.Policy(str(tmp_path / "split.onnx"))):
        assert_same(
            pickle.loads(pickle.dumps(inline().rollout(pickle.loads(pickle.dumps(own)), 30))), expected
        )
    with pytest.raises(ValueError, match="give its path"):
        zmqvec.Policy((tmp_path / "split.onnx").read_bytes())


def test_a_model_that_was_exported_for_one_env_serves_many(inline):
    graph = Graph()
    graph.output("action", graph.ArgMax(graph.Gemm(graph.input("obs", [4], rows=1), np.eye(4, 2)), axis=1))
    rollout = inline().rollout(zmqvec.Policy(graph.bytes()), 6)
    assert np.array_equal(rollout.actions, rollout.obs[:-1, :, :2].argmax(2))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda g, obs: g.ArgMax(g.Sub(obs, g.ReduceMean(obs, [0])), axis=1), "depends on the other envs"),
        (lambda g, obs: g.ReduceSum(obs), "a row for each env"),
        (lambda g, obs: g.Add(obs, g.RandomNormal(shape=[4])), "RandomNormal has no row for each env"),
        (lambda g, obs: g.Dropout(obs, 0.5, np.array(True)), "dropout"),
        (lambda g, obs: g.Multinomial(obs, sample_size=2), "several samples"),
        (lambda g, obs: g.Add(obs, np.zeros(3)), "onnxruntime cannot run the model"),
        (lambda g, obs: g.Add(obs, g.input("mask", [4])), "has the input `mask`"),
        (lambda g, obs: g.Add(obs, g.input("state.h", [4])), "`next_state.h` must be alike"),
    ],
)
def test_a_model_that_cannot_serve_is_refused_with_the_cause(action, message):
    with pytest.raises(ValueError, match=message):
        zmqvec.Policy(cartpole_model(action))


def test_mistakes_are_refused_before_any_step(inline):
    envs = inline()
    policy, before = policy_for(envs), envs.rollout(policy_for(envs), 1)
    other_obs, other_action = (
        policy_for(gym.make("Pendulum-v1")),
        zmqvec.Policy(cartpole_model(lambda _, x: x)),
    )
    recurrent, disabled = model_for(envs, recurrent=True), inline(autoreset_mode=AutoresetMode.DISABLED)
    for error, message, call in [
        (ValueError, "not an ONNX model", lambda: zmqvec.Policy(b"import torch")),
        (ValueError, "not an ONNX model", lambda: zmqvec.Policy(model_for(envs)[:300])),
        (TypeError, "needs a zmqvec.Policy", lambda: envs.rollout(model_for(envs), 1)),
        (ValueError, "at least 1", lambda: envs.rollouts(policy, 0)),
        (ValueError, "would need", lambda: envs.rollout(policy, 10**15)),
        (ValueError, r"`obs` is float32 \[envs, 3\], which does not fit", lambda: envs.rollout(other_obs, 1)),
        (ValueError, r"`action` is float32 \[envs, 4\]", lambda: envs.rollout(other_action, 1)),
        (ValueError, r"weights differ: it has \(4, 9\)", lambda: policy.update(model_for(envs, width=9))),
        (ValueError, "inputs and outputs differ: it has state.h", lambda: policy.update(recurrent)),
        (ValueError, "use 'freeze'", lambda: disabled.rollout(policy, 1)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert policy.version == 0
    assert np.array_equal(envs.rollout(policy, 1).obs[0], before.obs[1])
    with zmqvec.make_vec("CartPole-v1", 2, processes=0) as new, pytest.raises(ResetNeeded, match="`rollout`"):
        new.rollout(policy, 1)


def faulty_model(fault):
    """Return a model for Counter that has a fault where the episode's number is 2, and its steps are 1."""
    graph = Graph()
    where = graph.Equal(graph.Gemm(graph.input("obs", [4]), np.array([[10.0], [1], [0], [0]])), 21.0)
    logits = graph.Where(where, np.full(10, np.nan if fault == "logits" else 0.0), np.zeros(10))
    graph.output("value", graph.Where(where, np.nan if fault == "value" else 0.0, 0.0))
    action = graph.Multinomial(logits, dtype=INT64)
    if not isinstance(fault, str):
        action = graph.Where(where, fault, graph.Cast(action, to=onnx.TensorProto.FLOAT))
    return graph.output("action", action).bytes()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("logits", "NaN in what it chooses by"),
        ("value", "NaN in `value`"),
        (np.nan, "NaN in `action`"),
        (10.0, r"10.0 as `action`, which is outside Discrete\(10\)"),
        (-1.0, "-1.0 as `action`"),
        (0.5, "0.5 as `action`"),
    ],
)
def test_a_policy_that_goes_wrong_fails_as_an_env_would(inline, fault, message):
    envs = inline(lambda: Counter(length=9))
    envs.reset(env_ids=[3])
    with pytest.raises(zmqvec.EnvError, match=f"env 3: .*the policy gave {message}.*in step 1") as raised:
        envs.rollout(zmqvec.Policy(faulty_model(fault)), 3)
    assert raised.value.env_ids == (3,)
    with pytest.raises(ResetNeeded):
        envs.step([0] * 5)


def test_a_fault_in_an_action_that_is_ignored_is_none(inline):
    envs = inline(lambda: Counter(length=1))
    rollout = envs.rollout(zmqvec.Policy(faulty_model(np.nan)), 6)
    assert rollout.valid[:, 0].tolist() == [True, False] * 3 and rollout.actions.min() >= 0


def test_onnxruntime_is_imported_only_for_a_policy_and_never_with_its_telemetry():
    program = """if True:
        import ctypes, sys, zmqvec
        assert not {"onnx", "onnxruntime"} & {*sys.modules}
        getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
        name = b"ORT_DISABLE_TELEMETRY"
        sys.addaudithook(lambda event, args: args[:1] == ("onnxruntime",) and print(getenv(name)))
        import zmqvec.policy.model
    """
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, env={"PYTHONPATH": ":".join(sys.path)}
    )
    assert (run.stdout.split(), run.returncode) == ([b"b'1'"], 0), run.stderr
