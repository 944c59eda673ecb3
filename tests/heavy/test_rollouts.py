"""Rollouts on every link, through failures, and where a worker will not run the policy."""

import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import zmqvec
from tests.heavy import cpp
from tests.support.faulty_envs import Trap, Walk
from tests.support.games import alike
from tests.support.link_envs import BigEndian, Medley, NativeObjectives, Steady, Trail
from tests.support.links import LINKS, kill_runner
from tests.support.policies import Graph, assert_replays, assert_same, model_for
from tests.support.pool_envs import Busy, machines, shares
from tests.support.proxy import Proxy
from tests.support.worker_programs import QUICK_MINIMAL_WORKER, listening
from tests.support.workers import SNAPSHOT_KEY, Worker, wait_until
from zmqvec.adapters.pettingzoo import AgentRows

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, "freeze"]
ENVS = [
    "Walk=tests.support.faulty_envs:Walk",
    "Game=tests.support.games:alike",
    "Medley=tests.support.link_envs:Medley",
]
FLAGS = ["--allow-kwarg", "all", "--allow-snapshots", "--snapshot-key", SNAPSHOT_KEY, "--cores", 2]


@pytest.fixture(autouse=True)
def in_runners_unless_marked(request):
    """A rollout that falls back to the client would pass for one that ran beside the envs."""
    with warnings.catch_warnings():
        if not request.node.get_closest_marker("filterwarnings"):
            warnings.filterwarnings("error", "the policy runs in this process")
        yield


@pytest.fixture(scope="module")
def workers():
    """Addresses by kind. "refusing" lacks the flag, "small" takes no model, and "v1" lacks `run` too."""
    kinds = {
        "allowing": partial(Worker, *ENVS, *FLAGS, "--allow-policies"),
        "other": partial(Worker, *ENVS, *FLAGS, "--allow-policies"),
        "refusing": partial(Worker, *ENVS, *FLAGS),
        "small": partial(Worker, *ENVS, *FLAGS, "--allow-policies", "--max-policy-mb", 0.001),
        "v1": partial(
            Worker, *ENVS, *FLAGS, env={"WORKER_LACKS": "direct run"}, module="tests.support.altered_worker"
        ),
    }
    with ThreadPoolExecutor() as starter:
        started = dict(zip(kinds, starter.map(lambda start: start(), kinds.values()), strict=True))
    yield {name: worker.address for name, worker in started.items()}
    for worker in started.values():
        worker.stop()


@pytest.fixture
def connect(workers, stack, errors_wait_for_all):
    """Return a function that opens 5 seeded envs in 3 batches, on two workers of these kinds."""

    def connect(first="allowing", second="other", env="Walk", counts=(3, 2), **options):
        remotes = [
            zmqvec.Remote(workers[kind], num_envs=count, processes=batches)
            for kind, count, batches in zip((first, second), counts, (2, 1), strict=True)
        ]
        envs = stack.enter_context(zmqvec.connect(remotes, env=env, **{"rebalance": False} | options))
        envs.reset(seed=7)
        return envs

    return connect


@pytest.fixture
def twin(stack):
    """Return a function that makes the same envs in this process."""

    def twin(env=Walk, count=5, **options):
        envs = stack.enter_context(zmqvec.make_vec(env, count, processes=0, **options))
        envs.reset(seed=7)
        return envs

    return twin


@pytest.fixture
def trap(tmp_path):
    return Trap(tmp_path / "trap")


def policy_for(envs, seed=0):
    return zmqvec.Policy(model_for(envs, seed, recurrent=True))


def restarts(envs):
    return sum(row["restarts"] for row in envs.stats())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("link", LINKS)
def test_every_link_gives_the_same_rollouts_as_steps_would(open_by, twin, link, mode):
    envs, alone = open_by(link, Medley, autoreset_mode=mode), twin(Medley, autoreset_mode=mode)
    reference, policy = twin(Medley, autoreset_mode=mode), policy_for(envs)
    envs.reset(seed=7)
    for rollout in (envs.rollout(policy, 1), *envs.rollouts(policy, 12, 2)):
        assert_same(rollout, alone.rollout(policy, len(rollout.valid)))
        assert_replays(rollout, reference)
    assert_same(*(each.rollout(policy, 4, env_ids=[4, 0, 3]) for each in (envs, alone)))


@pytest.mark.parametrize("link", ["remote", "v1"])
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Medley, {"env_kwargs": {"text": True}, "infos": "list", "threads": 2}),
        (Medley, {"info_steps": "done", "compression": "lz4"}),
        (Medley, {"max_message_mb": 1}),
        (Trail, {}),
        (NativeObjectives, {"native": True}),
    ],
)
def test_options_and_odd_data_change_nothing(open_by, link, env, options):
    envs, reference = (open_by(link, env, **options) for _ in range(2))
    first, _ = reference.reset(seed=7)
    envs.reset(seed=7)
    rollout = envs.rollout(zmqvec.Policy(model_for(envs, width=2)), 30)
    if "env_kwargs" in options:
        assert rollout.obs["text"][0] == first["text"]
    assert_replays(rollout, reference)
    ended = rollout.terminations | rollout.truncations
    assert ended.any() and np.array_equal(rollout.valid[1:], ~ended[:-1])


def test_big_endian_spaces_and_a_box_of_integers(open_by):
    envs, reference = (open_by("remote", BigEndian) for _ in range(2))
    graph = Graph()
    policy = zmqvec.Policy(
        graph.output("action", graph.Mul(graph.input("obs", [1], 7), np.int64(40))).bytes()
    )
    envs.reset(), reference.reset()
    rollout = envs.rollout(policy, 3)
    assert rollout.actions[:, 0, 0].tolist() == [40, 1600, 39960] and rollout.rewards[:, 0].tolist() == [
        40,
        999,
        999,
    ]
    assert_replays(rollout, reference)


@pytest.mark.parametrize("name", ["CartPole-v1", "HalfCheetah-v5"])
def test_seeded_rollouts_equal_sync_vector_env_and_are_the_same_on_1_2_and_3_batches(name):
    rollouts, reference = [], SyncVectorEnv([lambda: gym.make(name)] * 37)
    policy = zmqvec.Policy(model_for(reference, recurrent=True, width=67))
    for processes in (1, 2, 3):
        with zmqvec.make_vec(name, 37, processes=processes) as envs:
            envs.reset(seed=1)
            rollouts.append(envs.rollout(policy, 70))
        assert_same(rollouts[-1], rollouts[0])
    reference.reset(seed=1)
    assert_replays(rollouts[0], reference)


def test_gymnasiums_own_vector_env_rolls_out():
    with zmqvec.make_vec("CartPole-v1", 6, native=True, processes=1) as envs:
        reference = gym.make_vec("CartPole-v1", 6, vectorization_mode="vector_entry_point")
        envs.reset(seed=2), reference.reset(seed=2)
        rollout = envs.rollout(policy_for(envs), 90)
    for t, actions in enumerate(rollout.actions):
        assert np.array_equal(reference.step(actions)[0], rollout.obs[t + 1])
    assert len(rollout.episodes) > 6 and np.array_equal(
        rollout.episodes["return"], rollout.episodes["length"]
    )


def test_a_model_travels_once_for_each_version(workers):
    with (
        Proxy(workers["allowing"]) as proxy,
        zmqvec.connect(proxy.address, env="Walk", num_envs=4, processes=2, direct=False) as envs,
    ):
        envs.reset(seed=0)
        models = [model_for(envs, seed, width=20_000) for seed in range(3)]
        learner, frozen = zmqvec.Policy(models[0]), zmqvec.Policy(models[1])
        for _ in range(2):
            list(envs.rollouts(learner, 3, 3))
            envs.rollout(frozen, 3)
            learner.update(models[2])
        assert round(proxy.requests.carried / len(models[0]), 1) == 3
        assert [row["steps"] for row in envs.stats()] == [48, 48]


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("on_failure", ["replay", "restore"])
@pytest.mark.parametrize("direct", [True, False])
def test_kills_change_nothing(connect, twin, trap, on_failure, direct, mode):
    envs = connect(
        on_failure=on_failure,
        direct=direct,
        autoreset_mode=mode,
        env_kwargs={"trap": trap.path},
        max_restarts=20,
    )
    alone = twin(autoreset_mode=mode)
    policy, actions = policy_for(envs), np.ones(5, int)
    for _ in range(9):  # The seeds are then of earlier episodes.
        envs.step(actions), alone.step(actions)
    kill_runner(envs, 0)
    assert_same(envs.rollout(policy, 11), alone.rollout(policy, 11))
    for _ in range(3):  # These end some episodes, and with them their states.
        envs.step(actions), alone.step(actions)
    kill_runner(envs, 2)
    for number, rollout in enumerate(envs.rollouts(policy, 9, 5)):
        assert_same(rollout, alone.rollout(policy, 9))
        if number == 1:
            trap.set("abort", 3)
    assert trap.sprung() and restarts(envs) >= 3


@pytest.mark.parametrize("killed", [False, True])
def test_no_state_passes_into_an_episode_that_step_began(connect, killed):
    envs = connect(on_failure="replay", env_kwargs={"length": 4})
    policy = policy_for(envs)
    assert envs.rollout(policy, 4).terminations[-1].all()
    envs.step([0] * 5)
    if killed:
        kill_runner(envs, 0)
    assert not envs.rollout(policy, 1).state["age"].any()


@pytest.mark.parametrize("killed", [False, True])
def test_no_state_passes_to_an_agent_that_came_back_in_a_step(connect, killed):
    rows = AgentRows(games := connect(env="Game", counts=(30, 20), on_failure="replay"))
    policy = policy_for(rows)
    rows.reset(seed=0)
    stayed = rows.rollout(policy, 1).infos[0]["agent_active"].copy()
    for _ in range(3):
        active = rows.step(np.zeros(200, int))[4]["agent_active"]
        stayed &= active
    if killed:
        kill_runner(games, 0)
    ages = rows.rollout(policy, 1).state["age"]
    assert (active & ~stayed)[::4].any() and np.array_equal(ages[active], stayed[active])


@pytest.mark.filterwarnings("ignore:the policy runs in this process")
@pytest.mark.parametrize("share", [0.2, 0.44, 0.6])
def test_steps_that_nearly_fill_a_message_still_roll_out(open_by, share):
    envs = open_by(
        "remote", Steady, 1, 1, max_message_mb=1, env_kwargs={"size": int(share * 2**20), "noise": True}
    )
    graph = Graph()
    first_byte = graph.Gather(graph.input("obs", envs.single_observation_space.shape, 2), np.int64(0), axis=1)
    policy = zmqvec.Policy(
        graph.output("action", graph.Add(graph.Mod(first_byte, np.uint8(2)), np.uint8(1))).bytes()
    )
    envs.reset(seed=0)
    assert [each.obs[-1, 0, 0] for each in envs.rollouts(policy, 20, 2)] == [39, 79]


@pytest.mark.filterwarnings("ignore:.*cut short|.*killed|.*not closed")
@pytest.mark.parametrize("then", ["raise", "replay", "close"])
def test_after_ctrl_c_a_long_rollout_is_not_waited_for(open_by, then):
    options = {"on_failure": "raise" if then == "close" else then, "env_kwargs": {"seconds": 0.1}}
    envs = open_by("direct", Steady, 1, 1, **options)
    policy = policy_for(envs)
    envs.reset()
    envs.rollout(policy, 1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        list(envs.rollouts(policy, 1000))
    started = time.monotonic()
    if then == "close":
        envs.close()
    else:
        envs.reset()
        assert envs.rollout(policy, 2).valid.all()
    assert time.monotonic() - started < 40


def test_a_kill_after_a_restore_keeps_the_snapshots_sampling(connect, twin):
    envs, alone = connect(on_failure="restore"), twin()
    policy = policy_for(envs)
    envs.rollout(policy, 5), alone.rollout(policy, 5)
    snapshot = envs.snapshot()
    envs.reset(seed=99)
    envs.rollout(policy, 3)
    envs.restore(snapshot)
    kill_runner(envs, 0)
    assert_same(envs.rollout(policy, 9), alone.rollout(policy, 9))


@pytest.mark.filterwarnings("ignore:the policy runs in this process")
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("kind", ["allowing", "refusing", "v1"])
def test_a_lost_episode_ends_with_a_step_that_is_not_valid(connect, kind, mode):
    envs = connect(kind, on_failure="restart", autoreset_mode=mode, env_kwargs={"length": 9})
    policy = policy_for(envs)
    before, lost = envs.rollout(policy, 3), kill_runner(envs, 0)
    rollout = envs.rollout(policy, 7)
    assert np.array_equal(rollout.obs[0], before.obs[-1])
    for flags in (~rollout.valid[0], rollout.truncations[0], rollout.infos[0]["worker_failure"]):
        assert np.flatnonzero(flags).tolist() == lost
    assert rollout.episodes["env"].tolist() == [2, 3, 4] and set(rollout.episodes["length"]) == {9}
    assert not rollout.outputs["age"][1 if mode is AutoresetMode.SAME_STEP else 2, lost].any()


@pytest.mark.filterwarnings("ignore:the policy runs in this process")
@pytest.mark.parametrize("kind", ["allowing", "refusing"])
def test_a_loss_is_flagged_once_in_all_pieces_and_rollouts_of_a_loop(connect, kind):
    envs = connect(kind, on_failure="restart")
    lost = kill_runner(envs, 0)
    flags = [
        each.get("worker_failure") for own in envs.rollouts(policy_for(envs), 300, 2) for each in own.infos
    ]
    assert np.flatnonzero(flags[0]).tolist() == lost and all(each is None for each in flags[1:])


def test_a_loss_is_flagged_once_in_all_pieces_of_a_step_many(connect):
    envs = connect(on_failure="restart", max_message_mb=1, env_kwargs={"size": 4096})
    lost = kill_runner(envs, 0)
    first, *later = envs.step_many(np.zeros((300, 5), int))[4]
    assert np.flatnonzero(first["worker_failure"]).tolist() == lost
    assert not any("worker_failure" in each for each in later)


def test_a_loss_in_a_dropped_rollout_is_flagged_in_the_next_result(connect, trap):
    envs = connect(
        on_failure="restart", env_kwargs=[{"length": 99}] * 4 + [{"length": 99, "trap": trap.path}]
    )
    trap.set("abort", 5)
    for rollout in envs.rollouts(policy_for(envs), 3):
        assert not any("worker_failure" in each for each in rollout.infos)
        break
    assert trap.sprung() and np.flatnonzero(envs.step([0] * 5)[4]["worker_failure"]).tolist() == [3, 4]
    assert "worker_failure" not in envs.step([0] * 5)[4]


@pytest.mark.parametrize("direct", [True, False])
def test_a_slow_machines_envs_move_inside_a_loop_without_a_bit_changing(tmp_path, stack, twin, direct):
    pair, alone = stack.enter_context(machines(tmp_path, 2, "--allow-policies")), twin(Busy, 16)
    remotes = [zmqvec.Remote(each.address, num_envs=8) for each in pair]
    options = {"on_failure": "restore", "rebalance": True, "direct": direct, "env_kwargs": {"seconds": 0.002}}
    envs = stack.enter_context(zmqvec.connect(remotes, **options))
    envs.reset(seed=7)
    pair[0].slow_down(4)
    policy, deadline = policy_for(envs), time.monotonic() + 90
    for rollout in envs.rollouts(policy, 8):
        assert_same(rollout, alone.rollout(policy, 8))
        assert time.monotonic() < deadline
        if shares(envs, pair)[0] < 8:
            break
    alone.rollout(policy, 8)
    assert_same(envs.rollout(policy, 20), alone.rollout(policy, 20))
    assert not restarts(envs)


def test_a_loop_goes_on_while_its_worker_hands_over(workers, twin):
    alone = twin()
    with Worker(*ENVS, *FLAGS, "--allow-policies") as leaving:
        remotes = [zmqvec.Remote(leaving.address, num_envs=3), zmqvec.Remote(workers["other"], num_envs=2)]
        with zmqvec.connect(remotes, env="Walk", on_failure="restore", rebalance=True) as envs:
            envs.reset(seed=7)
            policy = policy_for(envs)
            for number, rollout in enumerate(envs.rollouts(policy, 30)):
                assert_same(rollout, alone.rollout(policy, 30))
                if number == 2:
                    leaving.process.terminate()
                if leaving.process.poll() is not None:
                    break
            alone.rollout(policy, 30)
            assert_same(envs.rollout(policy, 9), alone.rollout(policy, 9))
            assert {row["worker"] for row in envs.stats()} == {workers["other"]}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("kinds", "why"),
    [
        (("refusing", "allowing"), "envs 0-2.*--allow-policies"),
        (("allowing", "small"), "envs 3-4.*--max-policy-mb"),
        (("v1", "refusing"), "envs 0-4.*--allow-policies"),
    ],
)
def test_the_client_runs_the_policy_where_a_worker_will_not(connect, twin, kinds, why, mode):
    envs, alone = connect(*kinds, autoreset_mode=mode), twin(autoreset_mode=mode)
    policy = policy_for(envs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for steps in (1, 3, 20):
            for _ in range(steps % 4):
                envs.step([2] * 5), alone.step([2] * 5)
            for rollout in envs.rollouts(policy, steps, 2):
                assert_same(rollout, alone.rollout(policy, steps))
            envs.reset(seed=[1, None], env_ids=[3, 0]), alone.reset(seed=[1, None], env_ids=[3, 0])
        envs.rollout(policy, 2), alone.rollout(policy, 2)
        for each in (envs, alone):
            each.restore(each.snapshot([3, 4])[[0, 1, 0, 1, 0]])
        assert_same(envs.rollout(policy, 9), alone.rollout(policy, 9))
    (warning,) = caught
    assert warning.filename == __file__
    with pytest.warns(UserWarning, match=why):
        warnings.warn(warning.message, stacklevel=1)


@pytest.mark.filterwarnings("ignore:the policy runs in this process")
@pytest.mark.parametrize("kinds", [("allowing", "other"), ("refusing", "v1")])
def test_agents_get_the_same_rows_anywhere(connect, twin, kinds):
    rows, alone = AgentRows(connect(*kinds, env="Game")), AgentRows(twin(alike))
    policy = policy_for(rows)
    rows.reset(seed=1), alone.reset(seed=1)
    for _ in range(3):
        rows.step(np.ones(20, int)), alone.step(np.ones(20, int))
        assert_same(rows.rollout(policy, 8), alone.rollout(policy, 8))


@pytest.mark.filterwarnings("ignore:the policy runs in this process")
def test_a_batch_that_recovers_on_a_worker_without_policies_goes_on_in_the_client(workers, twin):
    alone = twin()
    with Worker(*ENVS, *FLAGS, "--allow-policies") as dying:
        remotes = [zmqvec.Remote(dying.address, num_envs=3), zmqvec.Remote(workers["refusing"], num_envs=2)]
        with zmqvec.connect(remotes, env="Walk", on_failure="replay") as envs:
            envs.reset(seed=7)
            policy = policy_for(envs)
            for number, rollout in enumerate(envs.rollouts(policy, 10, 6)):
                assert_same(rollout, alone.rollout(policy, 10))
                if number == 1:
                    dying.kill()
            assert {row["worker"] for row in envs.stats()} == {workers["refusing"]}


@pytest.mark.parametrize("program", ["minimal", "cpp"])
def test_workers_of_other_kinds_get_a_loop_over_step(stack, program):
    if program == "cpp":
        address = stack.enter_context(cpp.worker()).address
    else:
        address = stack.enter_context(listening(*QUICK_MINIMAL_WORKER, "CartPole-v1"))
    envs, reference = (stack.enter_context(zmqvec.connect(address, num_envs=5)) for _ in range(2))
    for each in (envs, reference):
        each.reset(seed=7)
        obs, *_ = each.step(np.ones(5, int))
    with pytest.warns(UserWarning, match="the policy runs in this process for envs 0-4"):
        rollout = envs.rollout(policy_for(envs), 60)
    assert np.array_equal(rollout.obs[0], obs)
    assert_replays(rollout, reference)
    first = rollout.episodes[0]
    assert first["return"] == first["length"] == first["step"] + 2


@pytest.mark.parametrize("link", ["direct", "remote", "v1"])
def test_the_timeout_holds_for_each_step(open_by, tmp_path, link):
    gate = tmp_path / "gate"
    envs = open_by(link, Steady, 1, 1, timeout=2, env_kwargs={"seconds": 0.1, "gate": str(gate)})
    policy = policy_for(envs)
    envs.reset()
    assert envs.rollout(policy, 30).valid.all()
    gate.touch()
    started = time.monotonic()
    with pytest.raises(zmqvec.WorkerTimeoutError, match="env 0"):
        envs.rollout(policy, 1000)
    assert time.monotonic() - started < 10
    threading.Timer(3, gate.unlink).start()
    envs.reset()
    assert envs.rollout(policy, 2).obs[0].tolist() == [[0] * 4]
    wait_until(lambda: not gate.exists())


def test_an_env_that_raises_is_named_and_a_reset_mends_it(connect, twin, trap):
    envs = connect(env_kwargs=[{}] * 4 + [{"trap": trap.path}])
    policy = policy_for(envs)
    trap.set("raise", 2)
    with pytest.raises(ValueError, match=r"env 4: .*the solver diverged"):
        list(envs.rollouts(policy, 9, 3))
    with pytest.raises(ResetNeeded, match="envs 3-4"):
        envs.rollout(policy, 9)
    envs.reset(seed=7)
    assert_same(envs.rollout(policy, 9), twin().rollout(policy, 9))


def test_ctrl_c_ends_a_loop_and_leaves_the_envs_usable(connect, twin, trap):
    envs = connect(env_kwargs={"trap": trap.path})
    policy = policy_for(envs)
    trap.set("wait", 2)
    with ThreadPoolExecutor() as helper, pytest.raises(KeyboardInterrupt):
        helper.submit(lambda: wait_until(trap.sprung) and os.kill(os.getpid(), signal.SIGINT))
        list(envs.rollouts(policy, 9))
    trap.release()
    envs.reset(seed=7)
    assert_same(envs.rollout(policy, 9), twin().rollout(policy, 9))


def test_closing_inside_a_loop_ends_it(connect):
    envs = connect()
    with pytest.raises(ClosedEnvironmentError):
        for _ in envs.rollouts(policy_for(envs), 9):
            envs.close()
