"""The runs of an env that the findings rest on. Each has a process of its own: see `children.py`."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from zmqvec.doctor.records import Record, differing_infos, first_difference, record
from zmqvec.envs.agent_masks import action_mask_of, agents_of
from zmqvec.envs.batch import EnvFailures
from zmqvec.envs.building import build_batch
from zmqvec.envs.env_snapshots import prepare_env, save_env
from zmqvec.envs.episodes import capture_start, rewind
from zmqvec.envs.sealing import Saved
from zmqvec.envs.single import EnvBatch
from zmqvec.envs.snapshots.state import SnapshotError
from zmqvec.isolation.generators import SeedsGiven
from zmqvec.isolation.isolated import Isolated
from zmqvec.isolation.sharing import Doubt

RESET = None  # In a list of actions.
_STATES = 8  # Snapshots that are spread over a run. As many more come after its first resets.


class Subject(NamedTuple):
    name: str
    kwargs: dict[str, Any]
    seed: int
    steps: int


@dataclass
class Run:
    """What the first run did and saw, which the other trials repeat."""

    actions: list[Any] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)  # One for each action.
    starts: dict[int, dict[str, Any]] = field(default_factory=dict)  # For replay, by the reset's position.
    states: dict[int, Saved] = field(default_factory=dict)  # By how many of the actions came before.
    refusal: str | None = None  # Why there are no states.


def _build(subject: Subject, size: int) -> EnvBatch:
    (seeds := SeedsGiven()).start_env()
    try:
        batch = build_batch(
            [subject.name] * size, [subject.kwargs] * size, lambda own: Isolated(own, None, seeds)
        )
    except EnvFailures as failed:
        raise next(iter(failed.failures.values())) from None
    if not isinstance(batch, EnvBatch):
        raise TypeError("it is a vector env, and not one Gymnasium env")
    batch.isolation.finish_building()
    return batch


class Player:
    """One env of a batch, driven as a runner drives it."""

    def __init__(self, subject: Subject, batch: EnvBatch | None = None, number: int = 0) -> None:
        self._batch, self._number, self._kwargs = batch or _build(subject, 1), number, subject.kwargs
        self.env = self._in_turn(lambda env: env)
        self._over = False
        self._seen: tuple[Any, Any] = None, {}  # The latest observation and info.

    def _in_turn(self, function: Callable[[Any], Any]) -> Any:
        try:
            return self._batch.inspect(self._number, function)
        except EnvFailures as failed:
            raise failed.failures[self._number] from None

    def act(self, action: Any, seed: int | None = None) -> dict[str, Any]:
        """Reset or step, and return the results by name."""
        if action is RESET:
            if seed is not None:
                self._batch.isolation.seed(self._number, seed)
            self._seen, self._over = self.env.reset(seed=seed), False
            return {"observation": self._seen[0], "info": self._seen[1]}
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._seen, self._over = (obs, info), bool(terminated or truncated)
        return {
            "observation": obs,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "info": info,
        }

    def play(self, action: Any, when: str = "", seed: int | None = None) -> Record:
        return self._in_turn(lambda _: record(when, **self.act(copy.deepcopy(action), seed)))

    def save(self) -> Saved:
        return self._in_turn(lambda env: save_env(env, self._number, self._batch.isolation, {}, self._kwargs))

    def load(self, saved: Saved) -> None:
        self._in_turn(
            lambda env: prepare_env(env, self._number, self._batch.isolation, saved, self._kwargs).apply()
        )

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
    actions, episode, step = player.random_actions(subject.seed), 0, 0
    for at in range(subject.steps + 1):
        if (
            at % max(subject.steps // _STATES, 1) == 1 or at - 1 in [*run.starts][:_STATES]
        ) and not run.refusal:
            try:
                run.states[at] = player.save()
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
    player.env.close()
    return run


def repeat(subject: Subject, run: Run) -> tuple[str | None, set[str]]:
    """Return how a second run differs but for its infos, and the infos that differ, such as times."""
    player, infos = Player(subject), set[str]()
    for at, expected in enumerate(run.records):
        got = player.play(run.actions[at], seed=None if at else subject.seed)
        infos |= differing_infos(expected, got)
        if difference := first_difference([expected.without(infos)], [got]):
            return difference, infos
    return None, infos


def share(subject: Subject, run: Run) -> tuple[str | None, str | None]:
    """Repeat the run while a neighbour plays another game. Return the difference, and any doubt."""
    try:
        batch = _build(subject, 2)
    except Doubt as doubt:
        return None, doubt.cause
    neighbour, player = Player(subject, batch, 0), Player(subject, batch, 1)
    neighbour.play(RESET, seed=subject.seed + 1)
    actions = neighbour.random_actions(subject.seed + 1)
    for at in range(len(run.actions)):
        if difference := player.follow(run, at, subject.seed if at == 0 else None):
            return difference, None
        neighbour.play(next(actions))
    return None, None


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
    """Restore the last state into an env that was never reset, and each earlier one after another game."""
    player = Player(subject)
    for at, saved in reversed(run.states.items()):
        try:
            player.load(saved)
        except SnapshotError as error:
            return str(error)
        if difference := player.follow_all(run, range(at, len(run.actions))):
            return difference
        player.play(RESET, seed=subject.seed + 1)
        for _, action in zip(range(7), player.random_actions(subject.seed + 1), strict=False):
            player.play(action)
    return None


def measure(subject: Subject, run: Run) -> dict[str, Any]:
    """Return what the env costs. Each time is in seconds."""
    player = Player(subject)
    actions = player.random_actions(subject.seed)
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
        player.save()  # The first one studies the env's classes.
        started = time.process_time()
        data, parts = player.save().captured
        cost["snapshot_cpu_seconds"] = time.process_time() - started
        cost["snapshot_bytes"] = len(data) + sum(map(len, parts.values()))
    return cost
