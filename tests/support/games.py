"""PettingZoo games for tests, and what zmqvec should make of any game, worked out by hand."""

import copy

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import OrderEnforcingWrapper

import zmqvec

MASKS = ("agent_active", "agent_terminated", "agent_truncated")


class Arena(ParallelEnv):
    """Agents come and go at random. "ghost" never comes, and the names are not in sorted order.

    Args:
        alike: All agents have the same spaces.
        sloppy: It goes on listing and reporting the agents that have ended.
    """

    metadata = {"name": "arena", "render_modes": ["ansi"]}  # noqa: RUF012

    def __init__(self, alike=False, sloppy=False, chatty=True, length=7, render_mode=None):
        self.possible_agents = ["zed", "amy", "late", "ghost"]
        self.alike, self.sloppy, self.chatty, self.length = alike, sloppy, chatty, length
        self.render_mode = render_mode
        self.rng = np.random.default_rng()  # Not `np_random`: PettingZoo fixes no name.

    def observation_space(self, agent):
        if agent == "amy" and not self.alike:
            return spaces.Dict(clock=spaces.Discrete(99), noise=spaces.Box(0, 9, (1,), np.float64))
        return spaces.Box(0, 99, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Box(0, 1, (), np.float32) if agent == "late" and not self.alike else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.clock, self.living, self.dead = 0, ["amy", "zed"], []
        self.agents = self.living[:]
        return {agent: self._observe(agent) for agent in self.agents}, self._infos(self.agents)

    def step(self, actions):
        assert list(actions) == self.living
        self.clock += 1
        rewards = {agent: 1 + float(action) + self.rng.random() for agent, action in actions.items()}
        terminations = {agent: self.rng.random() < 0.2 for agent in self.living}
        truncations = {agent: self.clock >= self.length or self.rng.random() < 0.05 for agent in self.living}
        ended = [agent for agent in self.living if terminations[agent] or truncations[agent]]
        self.living = [agent for agent in self.living if agent not in ended]
        newcomer = {2: "late", 4: "zed"}.get(self.clock)  # "zed" comes back, if it has left.
        if newcomer and self.living and newcomer not in actions:
            self.living.append(newcomer)
            rewards[newcomer], terminations[newcomer], truncations[newcomer] = 0.5, False, False
        obs, infos = {agent: self._observe(agent) for agent in rewards}, self._infos(rewards)
        self.dead = [agent for agent in self.dead if agent not in self.living]
        for agent in self.dead * self.sloppy:
            obs[agent], rewards[agent], terminations[agent] = obs[next(iter(actions))], 7.0, True
        self.dead += ended
        self.agents = self.living + self.dead * self.sloppy
        return obs, rewards, terminations, truncations, infos

    def _observe(self, agent):
        if agent == "amy" and not self.alike:
            return {"clock": self.clock + 1, "noise": 1 + self.rng.random(1)}
        return np.array([self.clock + 1, self.rng.random()], np.float32)

    def _infos(self, agents):
        return {agent: {"age": self.clock} if self.chatty and agent != "zed" else {} for agent in agents}

    def state(self):
        return np.array([self.clock, len(self.living)])

    def render(self):
        return f"{self.clock}: {' '.join(self.living)}"


class Poker(AECEnv):
    """Each turn pays everyone. Players drop out at random, and "dee" joins at the fourth turn.

    Args:
        style: "standard"; "patient", in which an ended player waits for its turn, and is paid meanwhile;
            "stale", whose None steps leave `rewards` as they were; "generous", whose None steps pay the
            others; or "stuck", which never removes a player.
    """

    metadata = {"name": "poker"}  # noqa: RUF012
    render_mode = None

    def __init__(self, style="standard"):
        self.possible_agents, self.style = ["cy", "al", "bo", "dee"], style

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,), np.int64)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.turns, self.agents, self._skip_agent_selection = 0, [], None
        self.rewards, self._cumulative_rewards, self.infos = {}, {}, {}
        self.terminations, self.truncations = {}, {}
        for agent in self.possible_agents[:3]:
            self._join(agent)
        self.agent_selection = self.agents[self.np_random.integers(3)]

    def _join(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {}

    def _over(self, agent):
        return self.terminations[agent] or self.truncations[agent]

    def observe(self, agent):
        assert agent in self.agents
        return np.array([self.turns + 1, agent == self.agent_selection and not self._over(agent)])

    def step(self, action):
        player = self.agent_selection
        following = self.agents[(self.agents.index(player) + 1) % len(self.agents)]
        if self._over(player):
            self._leave(player, action, following)
            return
        self.turns += 1
        if self.turns == 4:
            self._join("dee")
        self._cumulative_rewards[player] = 0
        self.rewards = {agent: int(action + self.np_random.integers(1, 9)) for agent in self.agents}
        self._accumulate_rewards()
        self.infos[player] = {"played": int(action)}
        for agent in self.agents:
            if not self._over(agent):
                self.terminations[agent] = bool(self.np_random.random() < 0.15)
                self.truncations[agent] = self.turns >= 9
        self.agent_selection = following
        if self.style != "patient":
            alive = [agent for agent in self.agents if not self._over(agent)]
            self.agent_selection = following if following in alive or not alive else alive[0]
            self._deads_step_first()

    def _leave(self, player, action, following):
        if self.style == "stuck":
            return
        paid = dict(self.rewards)
        self._was_dead_step(action)
        if self.style == "patient":
            self.agent_selection, self._skip_agent_selection = following, None
        elif self.style == "stale":
            self.rewards = {agent: paid[agent] for agent in self.agents}
        elif self.style == "generous":
            self.rewards = dict.fromkeys(self.agents, 100)
            self._accumulate_rewards()


class Lottery(ParallelEnv):
    """It makes its generator in its first reset, and raises at a move that its info's mask forbids."""

    metadata = {"name": "lottery"}  # noqa: RUF012
    possible_agents = ("me",)
    rng = render_mode = None

    def observation_space(self, agent):
        return spaces.Discrete(50)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        if seed is not None or self.rng is None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.clock = ["me"], 0
        return self._draw()

    def _draw(self):
        self.number = int(self.rng.integers(50))
        return {"me": self.number}, {"me": {"action_mask": np.arange(50) == self.number}}

    def step(self, actions):
        assert actions["me"] == self.number
        self.clock += 1
        self.agents = ["me"] * (self.clock < 3)
        obs, infos = self._draw()
        return obs, {"me": 1.0}, {"me": not self.agents}, {"me": False}, infos


def poker(**kwargs):
    return OrderEnforcingWrapper(Poker(**kwargs))


def reordered():
    game = Arena()
    game.possible_agents.reverse()
    return game


def alike():
    return Arena(alike=True)


def arena_with_state(**kwargs):
    return zmqvec.from_pettingzoo(Arena(**kwargs), state=True)


def zeros(space):
    if isinstance(space, spaces.Dict):
        return {key: zeros(part) for key, part in space.items()}
    return np.zeros(space.shape, space.dtype)


def row_of(batched, row):
    if isinstance(batched, dict):
        return {key: row_of(part, row) for key, part in batched.items()}
    return batched[row]


class ByHand:
    """Steps one well-behaved game by PettingZoo's own API, and says what its row should hold.

    A result is (observations, rewards, terminated, truncated, masks), with the masks as lists.
    """

    def __init__(self, game):
        self.game, self.agents = game, game.possible_agents
        self.turn_based = isinstance(game, AECEnv)

    def reset(self, seed=None):
        result = self.game.reset(seed=seed)
        seen = (
            {agent: self.game.observe(agent) for agent in self.game.agents} if self.turn_based else result[0]
        )
        return self._result(seen, {}, {}, {})

    def step(self, actions):
        game = self.game
        if not self.turn_based:
            return self._result(*game.step({agent: actions[agent] for agent in game.agents})[:4])
        game.step(actions[game.agent_selection])
        rest = copy.deepcopy((game.rewards, game.terminations, game.truncations))
        seen = {}
        while game.agents and any(game.last(observe=False)[2:4]):
            seen[game.agent_selection] = game.last()[0]
            game.step(None)
        return self._result(seen | {agent: game.observe(agent) for agent in game.agents}, *rest)

    def _result(self, seen, rewards, terminations, truncations):
        game, over = self.game, not self.game.agents
        acting = [game.agent_selection] if self.turn_based and not over else game.agents
        masks = [dict.fromkeys(acting, True), terminations, truncations]
        return (
            {agent: seen.get(agent, zeros(game.observation_space(agent))) for agent in self.agents},
            [float(rewards.get(agent, 0)) for agent in self.agents],
            over and any(terminations.values()),
            over and not any(terminations.values()),
            [[bool(mask.get(agent)) for agent in self.agents] for mask in masks],
        )


class Referee:
    """Checks each row of a vector env against a game of its own that it steps by hand.

    Attributes:
        ended: For each game, whether it waits for its reset.
        episodes: How many have ended.
    """

    def __init__(self, envs, make, mode="next_step", seed=3):
        self.envs, self.mode, self.episodes = envs, mode, 0
        self.hands = [ByHand(make()) for _ in range(envs.num_envs)]
        self.ended = np.zeros(envs.num_envs, bool)
        self.latest = [hand.reset(seed + row) for row, hand in enumerate(self.hands)]
        self._rng = np.random.default_rng(seed)
        envs.action_space.seed(seed)
        self.check_at_rest(*envs.reset(seed=seed))

    def actions(self):
        """Return random actions, which are legal where an observation has a mask."""
        actions = self.envs.action_space.sample()
        for row, (obs, *_) in enumerate(self.latest):
            for agent, own in obs.items():
                if isinstance(own, dict) and np.any(own.get("action_mask", 0)):
                    actions[agent][row] = self._rng.choice(np.flatnonzero(own["action_mask"]))
        return actions

    def play(self, steps):
        for _ in range(steps):
            actions = self.actions()
            self.check(actions, *self.envs.step(actions))
            if self.mode == "disabled" and self.ended.any():
                self.reset_some(self.ended.copy())

    def reset_some(self, mask):
        for row in np.flatnonzero(mask):
            self.latest[row], self.ended[row] = self.hands[row].reset(), False
        self.check_at_rest(*self.envs.reset(options={"reset_mask": mask}))

    def check_at_rest(self, obs, infos):
        for row in range(len(self.hands)):
            expected = self._at_rest(row)
            np.testing.assert_equal(row_of(obs, row), expected[0])
            assert masks_of(infos, row) == expected[4]

    def _at_rest(self, row):
        obs, rewards, _, _, (active, *_) = self.latest[row]
        return obs, [0.0] * len(rewards), False, False, [active, [False] * len(active), [False] * len(active)]

    def check(self, actions, obs, rewards, terminations, truncations, infos, env_ids=None):
        """Check a step's results. `actions` are for all envs, whichever the results are for."""
        assert rewards.dtype == np.float64
        for row, env in enumerate(range(len(self.hands)) if env_ids is None else env_ids):
            hand = self.hands[env]
            if not self.ended[env]:
                expected = hand.step(row_of(actions, env))
            else:
                expected = self._at_rest(env) if self.mode == "freeze" else hand.reset()
            done = expected[2] or expected[3]
            self.episodes += done
            self.ended[env] = done or (self.ended[env] and self.mode == "freeze")
            assert (rewards[row].tolist(), terminations[row], truncations[row]) == expected[1:4]
            if done and self.mode == "same_step":
                np.testing.assert_equal(infos["final_obs"][row], expected[0])
                assert masks_of(infos["final_info"], row) == expected[4]
                expected, self.ended[env] = hand.reset(), False
            np.testing.assert_equal(row_of(obs, row), expected[0])
            assert masks_of(infos, row) == expected[4]
            self.latest[env] = expected


def masks_of(infos, row):
    assert all(infos[name].dtype == bool and infos[f"_{name}"][row] for name in MASKS)
    return [infos[name][row].tolist() for name in MASKS]
