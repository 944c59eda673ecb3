"""The runs of an env that the findings rest on. Each has a process of its own: see `children.py`."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from zmqvec.doctor.records import Record, first_difference, record
from zmqvec.doctor.shared_state import shared_values
from zmqvec.envs.agent_masks import action_mask_of, agents_of
from zmqvec.envs.episodes import capture_start, rewind
from zmqvec.envs.factories import make_env, resolve
from zmqvec.envs.global_random import GlobalRandom
from zmqvec.envs.snapshots.state import Captured, SnapshotError, capture, prepare, watch

RESET = None  # In a list of actions.


class Subject(NamedTuple):
    name: str
    kwargs: dict[str, Any]
    seed: int
    steps: int


class Saved(NamedTuple):
    at: int  # How many of the actions came before it.
    captured: Captured
    generators: bytes


@dataclass
class Run:
    """What the first run did and saw, which the other trials repeat."""

    actions: list[Any] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)  # One for each action.
    starts: dict[int, dict[str, Any]] = field(default_factory=dict)  # For replay, by the reset's position.
    states: list[Saved] = field(default_factory=list)
    refusal: str | None = None  # Why there are no states.
    drew_globals: bool = False
    changed: list[str] = field(default_factory=list)  # Variables of classes and modules.


class Player:
    """One env, driven as a runner drives it."""

    def __init__(self, subject: Subject) -> None:
        self.env = make_env(resolve(subject.name), copy.deepcopy(subject.kwargs))
        if not isinstance(getattr(self.env, "action_space", None), Space) or hasattr(self.env, "num_envs"):
            raise TypeError(
                f"it is a {type(self.env).__name__}, and not one Gymnasium env. zmqvec.from_gym(env) makes "
                "one from an env with the old Gym API"
            )
        watch(self.env, subject.kwargs)
        self.globals = GlobalRandom()
        self._over = False
        self._seen: tuple[Any, Any] = None, {}  # The latest observation and info.

    def act(self, action: Any, seed: int | None = None) -> dict[str, Any]:
        """Reset or step, and return the results by name."""
        if action is RESET:
            self._seen, self._over = self.env.reset(seed=seed), False
            return {"observation": self._seen[0]}
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._seen, self._over = (obs, info), bool(terminated or truncated)
        return {"observation": obs, "reward": reward, "terminated": terminated, "truncated": truncated}

    def play(self, action: Any, when: str = "", seed: int | None = None) -> Record:
        if seed is not None:
            self.globals.seed(seed)
        return record(when, **self.act(copy.deepcopy(action), seed))

    def random_actions(self, seed: int) -> Iterator[Any]:
        """Yield actions for good, with a reset after each episode. In a game they obey the action masks."""
        space = copy.deepcopy(self.env.action_space)
        space.seed(seed)
        is_game = isinstance(space, spaces.Dict) and agents_of(getattr(self.env, "metadata", {}))
        while True:
            if self._over:
                yield RESET
            elif is_game:
                yield {agent: _legal(own, action_mask_of(agent, *self._seen)) for agent, own in space.items()}
            else:
                yield space.sample()

    def follow(self, run: Run, at: int, seed: int | None = None) -> str | None:
        """Take one of the run's actions, and return how the result differs."""
        return first_difference([run.records[at]], [self.play(run.actions[at], seed=seed)])

    def follow_all(self, run: Run, positions: range) -> str | None:
        return next(filter(None, (self.follow(run, at) for at in positions)), None)


def _legal(space: Space, mask: Any) -> Any:
    if isinstance(space, spaces.Discrete) and np.shape(mask) == (space.n,):
        return space.sample(np.not_equal(mask, 0).astype(np.int8))
    return space.sample()


def first_run(subject: Subject) -> Run:
    """Play at random from a seed. There is a reset half way, so that even a long episode has a successor."""
    player, run = Player(subject), Run()
    before = shared_values(player.env)
    actions, episode, step = player.random_actions(subject.seed), 0, 0
    for at in range(subject.steps + 1):
        if at in (subject.steps // 4 + 1, subject.steps * 3 // 4) and not run.refusal:
            try:
                run.states.append(Saved(at, capture(player.env, {}, subject.kwargs), player.globals.save()))
            except SnapshotError as error:
                run.refusal = str(error)
        action = RESET if at in (0, subject.steps // 2) else next(actions)
        seed = subject.seed if at == 0 else None
        if action is RESET:
            episode, step, run.starts[at] = episode + 1, 0, capture_start(player.env, seed)
        else:
            step += 1
        when = f"step {step} of episode {episode}" if step else f"the reset of episode {episode}"
        run.actions.append(action)
        run.records.append(player.play(action, when, seed))
    run.drew_globals = player.globals.drawn
    after = shared_values(player.env)
    run.changed = sorted(name for name in after if before.get(name, "") != after[name])
    player.env.close()
    return run


def repeat(subject: Subject, run: Run) -> str | None:
    player = Player(subject)
    return player.follow(run, 0, subject.seed) or player.follow_all(run, range(1, len(run.actions)))


def share(subject: Subject, run: Run) -> str | None:
    """Repeat the run while an env that was built earlier plays another game."""
    neighbour, player = Player(subject), Player(subject)
    neighbour.play(RESET, seed=subject.seed + 1)
    actions = neighbour.random_actions(subject.seed + 1)
    for at in range(len(run.actions)):
        if difference := player.follow(run, at, subject.seed if at == 0 else None):
            return difference
        neighbour.play(next(actions))
    return None


def replay(subject: Subject, run: Run) -> str | None:
    """Play the run's later episodes on a new env, the last first, each from the generator at its start."""
    player, end = Player(subject), len(run.actions)
    for start in sorted(run.starts, reverse=True)[:-1]:
        rewind(player.env, run.starts[start])
        if difference := player.follow_all(run, range(start, end)):
            return difference
        end = start
    return None


def restore(subject: Subject, run: Run) -> str | None:
    """Restore the later state into an env that was never reset, and the earlier one after another game."""
    player = Player(subject)
    for saved in reversed(run.states):
        try:
            prepare(player.env, saved.captured, subject.kwargs).apply()
        except SnapshotError as error:
            return str(error)
        player.globals.load(saved.generators, drawn=False)
        if difference := player.follow_all(run, range(saved.at, len(run.actions))):
            return difference
        player.play(RESET, seed=subject.seed + 1)
        for _, action in zip(range(7), player.random_actions(subject.seed + 1), strict=False):
            player.play(action)
    return None


def measure(subject: Subject, run: Run) -> dict[str, Any]:
    """Return what the env costs. Each time is in seconds."""
    player = Player(subject)
    env, actions = player.env, player.random_actions(subject.seed)
    player.play(RESET, seed=subject.seed)
    steps, cpu, resets = [], [], []
    for at in range(subject.steps):
        action = RESET if at == subject.steps // 2 else next(actions)
        cpu_started, started = time.process_time(), time.perf_counter()
        player.act(action)
        seconds = time.perf_counter() - started
        if action is RESET:
            resets.append(seconds)
        else:
            cpu.append(time.process_time() - cpu_started)
            steps.append(seconds)
    cost: dict[str, Any] = {
        "step_seconds": statistics.median(steps),
        "step_cpu_seconds": min(statistics.median(cpu), statistics.median(steps)),
        "reset_seconds": statistics.median(resets),
        "snapshot_cpu_seconds": None,
        "snapshot_bytes": None,
    }
    if not run.refusal:
        capture(env, {}, subject.kwargs)  # The first one studies the env's classes.
        started = time.process_time()
        data, parts = capture(env, {}, subject.kwargs)
        cost["snapshot_cpu_seconds"] = time.process_time() - started
        cost["snapshot_bytes"] = len(data) + sum(map(len, parts.values()))
    return cost
