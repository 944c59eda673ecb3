"""PettingZoo games, against the same games stepped by hand."""

import json
import re
from collections import Counter
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo.classic.connect_four import connect_four

import zmqvec
from tests.support.commands import run
from tests.support.games import (
    MASKS,
    Arena,
    Lottery,
    Poker,
    Referee,
    arena_with_state,
    masks_of,
    poker,
    reordered,
    row_of,
)
from tests.support.links import kill_runner
from tests.support.tools import need_module
from tests.support.workers import ROOT, Worker
from zmqvec.adapters.pettingzoo import AgentRows
from zmqvec.conformance import run_checks
from zmqvec.envs.snapshots.state import capture

need_module("mpe2")  # It has no release for Python 3.10 with these games.

from mpe2 import simple_spread_v4, simple_tag_v4  # noqa: E402

GAMES = {
    "spread": ("mpe2.simple_spread_v4:parallel_env", simple_spread_v4.parallel_env, {"max_cycles": 4}),
    "tag": ("mpe2.simple_tag_v4:parallel_env", simple_tag_v4.parallel_env, {"max_cycles": 4}),
    "four": ("pettingzoo.classic.connect_four.connect_four:env", connect_four.env, {}),
    "arena": ("tests.support.games:Arena", Arena, {}),
    "poker": ("tests.support.games:poker", poker, {}),
    "lottery": ("tests.support.games:Lottery", Lottery, {}),
    "reordered": ("tests.support.games:reordered", reordered, {}),
    "stately": ("tests.support.games:arena_with_state", arena_with_state, {}),
}
MODES = ["next_step", "same_step", "disabled", "freeze"]
OWN = ["arena", "poker"]  # The others take their runners a second to import.
own_games = pytest.mark.parametrize("game", OWN)
both_paths = pytest.mark.parametrize("path", ["direct", "tcp"])


@pytest.fixture(scope="module")
def worker():
    names = [f"{name}={target}" for name, (target, *_) in GAMES.items()]
    with Worker(*names, "--allow-kwarg", "all", "--allow-attr", "all", "--allow-snapshots") as worker:
        yield worker


@pytest.fixture
def open_game(worker):
    opened = []

    def open_game(game, path="inline", num_envs=3, env_kwargs=None, **options):
        _, make, kwargs = GAMES[game]
        options |= {"num_envs": num_envs, "env_kwargs": kwargs | (env_kwargs or {})}
        if path == "inline":
            opened.append(zmqvec.make_vec(make, processes=0, **options))
        else:
            options = {"processes": 2, "direct": path == "direct"} | options
            opened.append(zmqvec.connect(worker.address, env=game, **options))
        assert {row["path"] for row in opened[-1].stats()} == {path}
        return opened[-1]

    yield open_game
    for envs in opened:
        envs.close()


@pytest.fixture
def refereed(open_game):
    def refereed(game, path="inline", mode="next_step", **options):
        _, make, kwargs = GAMES[game]
        return Referee(open_game(game, path, autoreset_mode=mode, **options), partial(make, **kwargs), mode)

    return refereed


@both_paths
@pytest.mark.parametrize("game", ["spread", "tag", "four", "arena", "poker"])
def test_a_rollout_with_a_kill_equals_the_game_stepped_by_hand(refereed, game, path):
    referee = refereed(game, path, processes=2 if game in OWN else 1, on_failure="replay")
    envs = referee.envs
    assert envs.metadata["agents"] == list(envs.single_action_space) == referee.hands[0].agents
    while referee.episodes < 5:  # Later episodes have no seed, so their replay needs the game's generator.
        referee.play(1)
    referee.play(2)
    killed = kill_runner(envs, 0)
    referee.play(8)
    assert [envs.stats()[0][name] for name in ("replayed", "truncated")] == [len(killed), 0]


@own_games
@pytest.mark.parametrize("info_steps", ["all", "done"])
@pytest.mark.parametrize("mode", MODES)
def test_the_masks_come_with_every_step_and_reset(refereed, game, mode, info_steps):
    referee = refereed(game, mode=mode, info_steps=info_steps)
    for steps in (3, 12, 1, 12):
        referee.play(steps)
        referee.reset_some(np.array([False, True, False]))
    assert referee.episodes > 3


@own_games
def test_subsets_first_ready_and_step_many(refereed, game):
    referee = refereed(game, "tcp", info_steps="done")
    envs = referee.envs
    for _ in range(6):
        actions = referee.actions()
        referee.check(actions, *envs.step(row_of(actions, [2, 0]), env_ids=[2, 0]), [2, 0])
        envs.send(actions := referee.actions())
        waiting = 3
        while waiting:
            referee.check(actions, *(result := envs.recv()))
            waiting -= len(result[-1])
    turns = [referee.actions() for _ in range(12)]
    stacked = envs.step_many({agent: np.stack([turn[agent] for turn in turns]) for agent in turns[0]})
    for number, actions in enumerate(turns):
        referee.check(actions, *(row_of(part, number) for part in stacked))
    _, rewards, *_, infos, _ = envs.recv(timeout=0)
    assert [each.shape for each in (rewards, *map(infos.get, MASKS))] == [(0, 4)] * 4


@pytest.mark.parametrize(
    ("game", "path", "mode", "info_steps"),
    [
        ("arena", "direct", "next_step", "done"),
        ("arena", "tcp", "same_step", "all"),
        ("poker", "tcp", "freeze", "all"),
        ("poker", "direct", "same_step", "done"),
    ],
)
def test_a_lost_step_pays_nothing_and_truncates_just_the_agents_that_were_there(
    refereed, game, path, mode, info_steps
):
    referee = refereed(game, path, mode, num_envs=8, processes=1, info_steps=info_steps, on_failure="restart")
    envs = referee.envs
    referee.play(3)
    there = [[agent in hand.game.agents for agent in hand.agents] for hand in referee.hands]
    lost = np.flatnonzero(~referee.ended)[1:]
    assert len({tuple(there[env]) for env in lost}) > 1
    kill_runner(envs, 0)
    chosen = np.arange(8) == np.flatnonzero(~referee.ended)[0]
    _, infos = envs.reset(options={"reset_mask": chosen})
    for env in lost:
        assert masks_of(infos, env) == [referee.latest[env][4][0], [False] * 4, [False] * 4]
    _, rewards, terminations, truncations, infos = envs.step(referee.actions())
    last = infos["final_info"] if mode == "same_step" else infos
    for env in lost:
        assert (rewards[env].tolist(), terminations[env], truncations[env]) == ([0] * 4, False, True)
        assert masks_of(last, env) == [[False] * 4, [False] * 4, there[env]]
        assert any(masks_of(infos, env)[0]) == (mode == "same_step")


@pytest.mark.parametrize(
    ("game", "path"), [("spread", "inline"), ("four", "inline"), ("arena", "tcp"), ("poker", "direct")]
)
def test_a_snapshot_brings_back_the_masks_and_the_game(refereed, open_game, game, path):
    referee = refereed(game, path, info_steps="done")
    while not referee.ended.any():
        referee.play(1)
    snapshot = referee.envs.snapshot()
    referee.envs = open_game(game, path, info_steps="done")
    referee.check_at_rest(*referee.envs.restore(snapshot))
    referee.play(12)


@own_games
def test_clones_play_alike_unless_they_get_seeds(open_game, game):
    envs = open_game(game)
    _, infos = envs.reset(seed=0)
    assert envs.clone(0, [1, 2])[1]["agent_active"].tolist() == [infos["agent_active"][0].tolist()] * 2
    envs.clone(0, [2], seed=9)
    rewards = envs.step(row_of(envs.action_space.sample(), [0, 0, 0]))[1].tolist()
    assert rewards[0] == rewards[1] != rewards[2]


@own_games
def test_a_saved_state_names_no_class_of_ours(game):
    env = zmqvec.from_pettingzoo(GAMES[game][1]())
    env.reset()
    assert set(re.findall(rb"zmqvec[.:][a-z]+", capture(env, {}, {}).data)) == {b"zmqvec:from"}


def test_a_snapshot_of_another_game_is_refused(open_game):
    envs = open_game("four")
    envs.reset()
    with pytest.raises(zmqvec.RefusedError, match=r"another env: .*connect_four.*, and this is .*Poker"):
        open_game("poker").restore(envs.snapshot())


def test_a_snapshot_with_the_agents_in_another_order_is_refused(open_game):
    envs = open_game("arena")
    envs.reset()
    with pytest.raises(zmqvec.RefusedError, match=r"had agents \['zed', .*this one has \['ghost', "):
        open_game("reordered").restore(envs.snapshot())


def test_a_game_that_makes_its_generator_late_replays_and_its_clones_still_differ(open_game):
    envs, twin = open_game("lottery", "direct", processes=1, on_failure="replay"), open_game("lottery")
    obs, _ = envs.reset(seed=0)
    twin.reset(seed=0)
    for step in range(9):
        if step == 5:  # In the second episode, which has no seed.
            kill_runner(envs, 0)
        expected, obs = twin.step(obs)[0], envs.step(obs)[0]
        np.testing.assert_equal(obs, expected)
    obs, _ = envs.clone(0, [0, 1, 2], seed=1)
    assert len({*envs.step(obs)[0]["me"]}) == 3


def test_a_wrapper_of_observations_leaves_the_rewards_their_shape():
    class Seen(gym.ObservationWrapper):
        def observation(self, observation):
            return observation

    with zmqvec.make_vec(Arena, 2, wrappers=[Seen], processes=0) as envs:
        envs.send_reset()
        assert envs.recv(2)[1].shape == (2, *envs.reward_space.shape) == (2, 4)


@own_games
def test_restore_recovers_a_game(refereed, game):
    referee = refereed(game, "direct", "same_step", processes=1, on_failure="restore")
    referee.play(20)
    kill_runner(referee.envs, 0)
    referee.play(10)
    assert [(row["replayed"], row["truncated"]) for row in referee.envs.stats()] == [(3, 0)]


@pytest.mark.parametrize("style", ["standard", "patient", "stale", "generous"])
def test_turns_pay_what_pettingzoo_s_own_loop_counts(style):
    env, plain = zmqvec.from_pettingzoo(poker(style=style)), poker(style=style)
    for seed in range(30):
        plain.reset(seed=seed)
        totals, turns = Counter(), []
        for agent in plain.agent_iter():
            _, reward, terminated, truncated, _ = plain.last()
            totals[agent] += reward
            turns += [] if terminated or truncated else [agent]
            plain.step(None if terminated or truncated else len(turns) % 3)
        _, info = env.reset(seed=seed)
        returns, ends, done = np.zeros(4), np.zeros(4), False
        for number, agent in enumerate(turns, 1):
            assert not done
            assert info["agent_active"].tolist() == [each == agent for each in plain.possible_agents]
            obs, rewards, terminated, truncated, info = env.step({agent: number % 3})
            ending = info["agent_terminated"] | info["agent_truncated"]
            assert [own.any() for own in obs.values()] == (ending | info["agent_present"]).tolist()
            returns, ends, done = returns + rewards, ends + ending, terminated or truncated
        assert done
        assert returns.tolist() == [totals[agent] for agent in plain.possible_agents]
        assert ends.tolist() == [agent in totals for agent in plain.possible_agents]


def test_an_illegal_move_ends_connect_four_as_its_wrapper_says():
    env = zmqvec.from_pettingzoo(connect_four.env())
    env.reset()
    for _ in range(7):
        _, rewards, terminated, _, info = env.step({"player_0": 0, "player_1": 0})
    assert (rewards.tolist(), terminated, info["agent_terminated"].tolist()) == ([-1, 0], True, [True, True])


def test_a_game_that_goes_on_reporting_ended_agents_gives_the_same_rows(open_game):
    Referee(open_game("arena", env_kwargs={"sloppy": True}), Arena).play(60)


@pytest.mark.parametrize("path", ["direct", "tcp", "inline"])
def test_the_state_and_each_agent_s_infos_arrive(open_game, path):
    envs = open_game("stately", path)
    games = [arena_with_state() for _ in range(3)]
    _, infos = envs.reset(seed=0)
    assert infos["state"].tolist() == [[0, 2]] * 3
    for seed, game in enumerate(games):
        game.reset(seed=seed)
    for _ in range(2):
        actions = envs.action_space.sample()
        infos = envs.step(actions)[4]
        for row, game in enumerate(games):
            own = game.step(row_of(actions, row))[4]
            assert infos["state"][row].tolist() == [game.clock, len(game.living)]
            for agent in ("amy", "late"):
                there = agent in infos["agents"] and infos["agents"][f"_{agent}"][row]
                assert there == (agent in own.get("agents", {}))
                assert not there or infos["agents"][agent]["age"][row] == game.clock
    assert "late" in infos["agents"]


@own_games
def test_a_time_limit_truncates_the_agents_that_are_left(open_game, game):
    envs = open_game(game, num_envs=6, env_kwargs={"max_episode_steps": 1}, autoreset_mode="freeze")
    _, infos = envs.reset(seed=0)
    there = infos.get("agent_present", infos["agent_active"])
    *_, truncations, infos = envs.step(envs.action_space.sample())
    assert truncations.all() and not infos["agent_active"].any()
    assert (infos["agent_terminated"] | infos["agent_truncated"]).tolist() == there.tolist()
    infos = envs.step(envs.action_space.sample())[4]
    assert not any(infos[name].any() for name in MASKS)


def test_attributes_and_rendering_reach_the_game_inside_its_wrappers(open_game):
    envs = open_game("spread", render_mode="rgb_array", num_envs=2)
    plain = simple_spread_v4.parallel_env(render_mode="rgb_array")
    envs.reset(seed=5), plain.reset(seed=6)
    np.testing.assert_equal(envs.render()[1], plain.render())
    assert envs.get_attr("state_space")[0] == plain.state_space
    assert envs.np_random[1].random() == plain.unwrapped.np_random.random()
    envs.set_attr("max_cycles", [1, 9])
    assert envs.step(envs.action_space.sample())[3].tolist() == [True, False]


def test_make_vec_takes_a_game_s_own_factory():
    with zmqvec.make_vec(
        Arena, 2, processes=0, wrappers=[partial(zmqvec.from_pettingzoo, state=True)]
    ) as envs:
        Referee(envs, Arena).play(20)
        assert envs.reset()[1]["state"].shape == (2, 2)


def test_a_warm_game_does_not_go_on_with_the_last_client_s_seed(open_game):
    plain = Arena()
    plain.reset(seed=0)
    with open_game("arena", "tcp", 1) as envs:
        envs.reset(seed=0)
    obs, _ = open_game("arena", "tcp", 1).reset()
    assert obs["zed"][0, 1] != plain.reset()[0]["zed"][1]


def test_games_that_list_their_agents_in_different_orders_are_refused(worker):
    with pytest.raises(zmqvec.RefusedError, match="same agents in the same order"):
        zmqvec.make_vec([Arena, reordered], processes=0)
    with pytest.raises(zmqvec.RefusedError, match="same agents in the same order"):
        zmqvec.connect(worker.address, env=["arena", "reordered"])


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match="call it first"):
        zmqvec.from_pettingzoo(Arena)
    with pytest.raises(TypeError, match="needs a PettingZoo"):
        zmqvec.from_pettingzoo(gym.make("CartPole-v1"))
    with pytest.raises(TypeError, match=r"use zmqvec\.from_pettingzoo"):
        zmqvec.from_gym(Arena())
    game = Arena()
    game.possible_agents.remove("amy")
    with pytest.raises(ValueError, match=r"'amy' is in the game, but not in its `possible_agents`"):
        zmqvec.from_pettingzoo(game).reset()
    del game.possible_agents
    with pytest.raises(ValueError, match="has no `possible_agents`"):
        zmqvec.from_pettingzoo(game)
    stuck = zmqvec.from_pettingzoo(Poker("stuck"))
    stuck.reset(seed=0)
    with pytest.raises(RuntimeError, match="_was_dead_step"):
        for _ in range(9):
            stuck.step(stuck.action_space.sample())


@pytest.mark.parametrize("infos", ["dict", "list"])
@pytest.mark.parametrize("chatty", [False, True])
@pytest.mark.parametrize("mode", MODES[:3])
def test_agent_rows_flag_each_end_once_and_mark_the_filler(open_game, mode, chatty, infos):
    kwargs = {"alike": True, "chatty": chatty}
    rows = AgentRows(open_game("arena", env_kwargs=kwargs, autoreset_mode=mode, infos=infos))
    games = [Arena(**kwargs) for _ in range(3)]
    assert (rows.num_envs, rows.single_action_space) == (12, gym.spaces.Discrete(3))
    places = [(game, agent) for game in games for agent in game.possible_agents]

    def info(infos, row, key):
        if isinstance(infos, list):
            return infos[row].get(key)
        return row_of(infos[key], row) if key in infos and infos[f"_{key}"][row] else None

    def check(obs, infos, seen):
        assert obs in rows.observation_space
        for row, (game, agent) in enumerate(places):
            np.testing.assert_equal(obs[row], seen[game].get(agent, np.zeros(2)))
            assert info(infos, row, "agent_active") == (agent in game.agents)

    check(*rows.reset(seed=0), {game: game.reset(seed=seed)[0] for seed, game in enumerate(games)})
    rows.action_space.seed(0)
    filler = 0
    for _ in range(40):
        obs, rewards, terminations, truncations, infos = rows.step(actions := rows.action_space.sample())
        results = {}
        for game, own in zip(games, actions.reshape(3, 4), strict=True):
            by_agent = {agent: own[game.possible_agents.index(agent)] for agent in game.agents}
            results[game] = game.step(by_agent) if game.agents else (game.reset()[0], {}, {}, {}, {})
        for row, (game, agent) in enumerate(places):
            last, *outcome, own = (part.get(agent, 0) for part in results[game])
            assert [rewards[row], terminations[row], truncations[row]] == outcome
            filler += agent not in results[game][0]
            if mode == "same_step" and any(outcome[1:]):
                np.testing.assert_equal(info(infos, row, "final_obs"), last)
                assert not own or info(infos, row, "final_info")["age"] == own["age"]
            else:
                assert info(infos, row, "final_obs") is None
                assert not own or info(infos, row, "age") == own["age"]
        seen = {game: result[0] for game, result in results.items()}
        if mode == "disabled" and (terminations | truncations).any():
            obs, infos = rows.reset(options={"reset_mask": terminations | truncations})
        if mode != "next_step":
            seen |= {game: game.reset()[0] for game in games if not game.agents}
        check(obs, infos, seen)
    assert filler > 150


def test_agent_rows_keep_an_info_s_bools_as_bools(open_game):
    rows = AgentRows(open_game("arena", num_envs=2, env_kwargs={"alike": True}, autoreset_mode="freeze"))
    rows.reset(seed=0)
    for _ in range(8):
        infos = rows.step(rows.action_space.sample())[4]
    assert infos["frozen"].dtype == bool and infos["frozen"].all()


def test_agent_rows_say_why_they_refuse(open_game):
    with pytest.raises(ValueError, match=r"turn-based game: only one agent acts"):
        AgentRows(open_game("four"))
    with pytest.raises(ValueError, match=r"same observation space, but 'adversary_0' has .* 'agent_0' has"):
        AgentRows(open_game("tag"))
    with (
        zmqvec.make_vec("CartPole-v1", 1, processes=0) as envs,
        pytest.raises(ValueError, match="PettingZoo"),
    ):
        AgentRows(envs)
    rows = AgentRows(open_game("spread"))
    rows.reset()
    with pytest.raises(ValueError, match="got 3 actions for 9 rows"):
        rows.step(np.zeros(3, int))
    with pytest.raises(ValueError, match="reset as a whole"):
        rows.reset(options={"reset_mask": np.arange(9) == 4})


def test_run_reports_each_agent_s_returns_and_plays_legal_moves(worker):
    shared = ["--workers", worker.address, "--num-envs", 1, "--seed", 0]
    summary = json.loads(run("four", *shared, "--steps", 400, "--json"))
    assert summary["agents"] == ["player_0", "player_1"]
    assert sum(summary["mean_return"]) == 0  # An illegal move would cost one player, and pay nobody.
    assert (summary["min_return"], summary["max_return"]) == ([-1, -1], [1, 1])
    assert "\n          ghost  mean 0.00, min 0.00, max 0.00\n" in run("arena", *shared, "--steps", 50)


def test_the_conformance_checks_pass(worker):
    results = [*run_checks(worker.address, env="arena", only=["*freez*", "*mask*", "info_steps_*"])]
    assert {result.status for result in results} == {"passed"}


@pytest.mark.filterwarnings("ignore:.*precision lowered")  # By MO-Gymnasium's env.
def test_the_docs_snippets_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)
    assert len(blocks) > 3
    with mock.patch("zmqvec.make_vec", partial(zmqvec.make_vec, processes=0)):
        exec("\n".join(blocks), {})
