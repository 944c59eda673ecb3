"""The episodes and returns in a worker's status, against those that Gymnasium's own wrapper records."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

import zmqvec
from tests.support.games import Arena
from tests.support.link_envs import Medley, NativeObjectives, Objectives
from tests.support.links import kill_runner
from tests.support.operating import report
from tests.support.reference import MODES
from tests.support.workers import Worker


def counter(*workers):
    """Return a function that gives the episodes which these workers have counted since, and their returns."""

    def totals():
        return np.sum([[status["episodes"], status["return_sum"]] for status in map(report, workers)], 0)

    before = totals()
    return lambda: (totals() - before).tolist()


def recording(make, count, **options):
    return SyncVectorEnv([lambda: RecordEpisodeStatistics(make(), 1000)] * count, **options)


def recorded(returns):
    assert len(returns) > 2
    return pytest.approx([len(returns), np.sum(returns)])


def returns_of(reference):
    return [each for env in reference.envs for each in env.return_queue]


def play(envs, reference, steps, *, resets=False):
    for _ in range(steps):
        actions = reference.action_space.sample()
        envs.step(actions)
        _, _, terminations, truncations, _ = reference.step(actions)
        if resets and (done := terminations | truncations).any():
            for each in (envs, reference):
                each.reset(options={"reset_mask": done})


@pytest.fixture
def counted(unlike_workers):
    return counter(*unlike_workers.values())


@pytest.fixture
def begin(open_by):
    def begin(link, mode="next_step", **options):
        envs = open_by(link, Medley, autoreset_mode=MODES[mode], **options)
        reference = recording(Medley, envs.num_envs, autoreset_mode=MODES[mode])
        reference.action_space.seed(0)
        for each in (envs, reference):
            each.reset(seed=0)
        return envs, reference

    return begin


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_counts_finished_episodes_and_drops_those_that_a_reset_cuts(begin, counted, mode):
    envs, reference = begin("mixed", mode)
    play(envs, reference, 12, resets=mode == "disabled")
    for each in (envs, reference):
        each.reset(seed=1)
    play(envs, reference, 12, resets=mode == "disabled")
    assert counted() == recorded(returns_of(reference))


@pytest.mark.parametrize("on_failure", ["replay", "restore"])
def test_steps_that_are_played_again_count_once(begin, counted, on_failure):
    envs, reference = begin("direct", on_failure=on_failure)
    for batch in (0, 1):
        play(envs, reference, 11)
        kill_runner(envs, batch)
    play(envs, reference, 20)
    assert [row["restarts"] for row in envs.stats()] == [1, 1, 0]
    assert counted() == recorded(returns_of(reference))


def test_a_snapshot_keeps_the_return_so_far_and_subsets_count(open_by, counted):
    envs = open_by("remote", Medley, 2, 1, autoreset_mode="freeze")
    envs.reset(seed=0)
    action = {"move": np.ones(1, int), "force": np.zeros((1, 2), np.float32)}
    _, (earned,), terminated, truncated, _ = envs.step(action, env_ids=[0])
    assert earned and not (terminated or truncated)
    envs.clone(0, [1])
    earned += sum(envs.step(action, env_ids=[1])[1][0] for _ in range(60))  # It ends once, and is frozen.
    assert counted() == pytest.approx([1, earned])


@pytest.mark.parametrize(("env", "native"), [(Objectives, False), (NativeObjectives, True)])
def test_vector_rewards_are_summed_and_lost_episodes_left_out(open_by, counted, env, native):
    envs = open_by("direct", env, 2, 1, native=native, on_failure="restart")
    envs.reset(seed=0)
    for _ in range(5):  # An episode of three steps, a reset, and the start of the next.
        envs.step([1, 2])
    whole = [2, 3 * (1 + 2) * (1 + 2)]
    assert counted() == pytest.approx(whole)
    kill_runner(envs, 0)
    assert envs.step([1, 2])[3].all() and counted() == pytest.approx(whole)
    for _ in range(4):
        envs.step([1, 2])
    assert counted() == pytest.approx(np.multiply(whole, 2))


def test_a_game_counts_once_with_the_returns_of_all_its_agents():
    returns, games = [], [zmqvec.from_pettingzoo(Arena()) for _ in range(2)]
    with Worker("tests.support.games:Arena") as worker, zmqvec.connect(worker.address, 2) as envs:
        counted = counter(worker)
        envs.action_space.seed(0)
        for seed in (0, 2):
            envs.reset(seed=seed)
            for number, game in enumerate(games):
                game.reset(seed=seed + number)
                returns.append(0.0)
                over = False
                while not over:
                    actions = {agent: own[:1] for agent, own in envs.action_space.sample().items()}
                    envs.step(actions, env_ids=[number])
                    _, reward, terminated, truncated, _ = game.step({k: v[0] for k, v in actions.items()})
                    returns[-1], over = returns[-1] + reward.sum(), terminated or truncated
        assert counted() == recorded(returns)
