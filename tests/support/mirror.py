"""Stepping a vector env in every way, while a SyncVectorEnv for each of its envs says what must come out."""

import copy
import random
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv

from tests.support.reference import MODES, assert_same

WAYS = ["step", "subsets", "step_async", "send_recv", "step_many"]


def row_of(value, row):
    """Return one env's part of a batched observation or action."""
    if isinstance(value, dict):
        return {key: row_of(each, row) for key, each in value.items()}
    if isinstance(value, tuple) and not isinstance(value[0], str):
        return tuple(row_of(each, row) for each in value)
    return value[row]


def info_of(infos, row):
    """Return one env's part of batched infos."""
    return {
        key: info_of(value, row) if isinstance(value, dict) else value[row]
        for key, value in infos.items()
        if key[0] != "_" and infos[f"_{key}"][row]
    }


def result_of(result, row):
    obs, *outcome, infos = result
    return row_of(obs, row), *(each[row] for each in outcome), info_of(infos, row)


class Losable(gym.Wrapper):
    """Once `lost` is set, its episode ends as docs/failures.md says that a lost one does."""

    def reset(self, **arguments):
        self.lost, (self.last, info) = False, self.env.reset(**arguments)
        return self.last, info

    def step(self, action):
        if self.lost:
            return self.last, 0.0, False, True, {"worker_failure": True}
        self.last, *rest = self.env.step(action)
        return self.last, *rest


class Mirror:
    """Each method but `lose` makes calls of `envs`, and checks their results.

    Half of the results are kept for `check_kept`, and the others are written into, as a caller may.
    Each env's seeds and actions follow from `seed`, in whatever order the batches answer.

    Args:
        make: Builds an env like those of `envs`, from an item of `env_kwargs`.
    """

    def __init__(self, envs, make, env_kwargs, mode="next_step", seed=0):
        self.envs, self.mode, self.everyone = envs, mode, [*range(envs.num_envs)]
        self.episodes, self.spoils_images = 0, True
        self._random, self._kept, self._done = random.Random(seed), [], set()
        self._keeping = random.Random(seed)  # Drawn from as often as `recv` returns.
        self._references = [
            SyncVectorEnv(
                [partial(lambda own: Losable(make(**own)), own)],
                autoreset_mode=MODES["disabled" if mode == "freeze" else mode],
            )
            for own in env_kwargs
        ]
        self._last, self._unflagged = {}, set()
        envs.action_space.seed(seed)
        self.reset()

    def reset(self, ids=None, seed=None):
        seed = self._random.randrange(1000) if seed is None else seed
        got, ids = self.envs.reset(seed=seed, env_ids=ids), ids or self.everyone
        expected = [result_of(self._references[env].reset(seed=seed + env), 0) for env in ids]
        expected = [*map(self._flagged, ids, expected)]
        self._done -= {*ids}
        self._check(got, expected)

    def step(self):
        actions = self._actions(self.everyone)
        self._check(self.envs.step(actions), self._expected(actions, self.everyone))

    def subsets(self):
        batches = [row["env_ids"] for row in self.envs.stats()]
        whole = [env for batch in self._some(batches) for env in batch]
        for ids in (whole, self._some(self.everyone), self.everyone[::-1]):
            actions = self._actions(ids)
            self._check(self.envs.step(actions, env_ids=ids), self._expected(actions, ids))

    def step_async(self):
        self.envs.step_async(actions := self._actions(self.everyone))
        expected = self._expected(actions, self.everyone)
        _spoil(actions, images=True)
        self._check(self.envs.step_wait(), expected)

    def send_recv(self):
        """Send all envs, and each again as soon as it has come back."""
        expected, again = {}, {*self.everyone}

        def send(actions, ids):
            self.envs.send(actions, ids)
            expected.update(zip(ids, self._expected(actions, ids), strict=True))

        send(self._actions(self.everyone), self.everyone)
        later, seed = self.envs.action_space.sample(), self._random.randrange(1000)
        while expected:
            *got, ids = self.envs.recv()
            self._check(got, [expected.pop(env) for env in ids])
            if ids := [env for env in ids.tolist() if env in again]:
                again -= {*ids}
                self._make_ready(ids, seed)
                send(row_of(later, ids), ids)

    def step_many(self):
        turns = [self._actions(self.everyone) for _ in range(3)]
        *columns, infos = self.envs.step_many(_stacked(turns))
        for turn, actions in enumerate(turns):
            got = [_turn_of(column, turn) for column in columns]
            self._check((*got, infos[turn]), self._expected(actions, self.everyone))

    def reset_finished(self):
        if self._done:
            self.reset(sorted(self._done))

    def lose(self, ids):
        """Expect these envs' episodes to be given up, and their next results to be flagged."""
        self._unflagged |= {*ids}
        for env in ids:
            self._references[env].envs[0].lost = True

    def check_kept(self):
        for got, expected in self._kept:
            self._compare(got, expected)

    def _some(self, items):
        return self._random.sample(items, self._random.randint(1, len(items)))

    def _make_ready(self, ids, seed=None):
        if self.mode == "disabled" and (done := [env for env in ids if env in self._done]):
            self.reset(done, seed)

    def _actions(self, ids):
        self._make_ready(ids)
        return row_of(self.envs.action_space.sample(), ids)

    def _expected(self, actions, ids):
        return [
            self._flagged(env, self._step_one(env, row_of(actions, [row]))) for row, env in enumerate(ids)
        ]

    def _flagged(self, env, result):
        if env in self._unflagged:
            self._unflagged.remove(env)
            result[-1]["worker_failure"] = np.True_
        return result

    def _step_one(self, env, action):
        if self.mode == "freeze" and env in self._done:
            return self._last[env], np.float64(0), np.False_, np.False_, {"frozen": np.True_}
        obs, *outcome, info = result_of(self._references[env].step(copy.deepcopy(action)), 0)
        self._last[env] = obs
        self._done.discard(env)
        if outcome[1] or outcome[2]:
            self._done.add(env)
            self.episodes += 1
        return obs, *outcome, info

    def _check(self, got, expected):
        self._compare(got, expected)
        if self._keeping.random() < 0.5:
            self._kept.append((got, expected))
        else:
            _spoil(tuple(got), images=self.spoils_images)

    def _compare(self, got, expected):
        assert_same([result_of(got, row) for row in range(len(expected))], expected)


def _stacked(turns):
    if isinstance(turns[0], dict):
        return {key: _stacked([turn[key] for turn in turns]) for key in turns[0]}
    return np.array(turns, turns[0].dtype)


def _turn_of(value, turn):
    if isinstance(value, dict):
        return {key: _turn_of(each, turn) for key, each in value.items()}
    if isinstance(value, tuple) and isinstance(value[0], np.ndarray):
        return tuple(each[turn] for each in value)
    return value[turn]


def _spoil(value, *, images):
    if isinstance(value, dict | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            _spoil(each, images=images)
    elif isinstance(value, np.ndarray) and (images or value.ndim < 3):
        value[...] = 1
