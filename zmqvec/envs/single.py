"""A batch of single Gymnasium envs: stepping them into given rows, autoreset, and restoring them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from zmqvec.envs.agent_masks import ACTIVE, unlike
from zmqvec.envs.autoreset import DONE, LOST, NEW, RUNNING, STATE_NAMES, require_reset
from zmqvec.envs.batch import Batch, EnvFailures, Rules
from zmqvec.envs.copies import own_copy
from zmqvec.envs.env_snapshots import PreparedEnv, prepare_env, save_env
from zmqvec.envs.env_times import EnvTimes
from zmqvec.envs.episodes import rewind
from zmqvec.envs.factories import spec_of
from zmqvec.envs.loop import step_envs
from zmqvec.envs.output import Output
from zmqvec.envs.places import Places
from zmqvec.envs.progress import Progress
from zmqvec.envs.rewards import RewardShape
from zmqvec.envs.sealing import Saved
from zmqvec.envs.shortcuts import add_shortcuts, remove_shortcuts, wrappers
from zmqvec.envs.snapshots.state import SnapshotError, outside_state, reseed
from zmqvec.envs.threads import EnvThreads
from zmqvec.envs.writer import ClientState, Writer
from zmqvec.isolation.sharing import Job, Sharing
from zmqvec.protocol.leaves import Column, FlatSpace
from zmqvec.protocol.messages import Refusal

_SHORTCUT_AFTER = 3  # Steps; Gymnasium checks the first two.
_SHORTCUT_EVERY = 1021  # For envs that a subset left out.

logger = logging.getLogger("zmqvec")


class EnvBatch(Batch):
    """Takes over `envs`, each of which `threads` built in that env's thread."""

    has_single_envs = True

    def __init__(self, envs: list[Any], threads: EnvThreads, isolation: Sharing, first_env: int) -> None:
        self._envs, self.threads, self.isolation = envs, threads, isolation
        self.size = len(envs)
        # An env's spaces may lie in a variable, which has the env's own value only in its turn.
        read = self._each(lambda _, env: [*map(isolation.detached, _traits(env))], range(self.size), envs)
        self.observation_spaces, actions, metadata, render_modes = map(list, zip(*read, strict=True))
        _check_alike(actions, metadata, first_env)
        self.action_space, self.metadata, self.render_mode = actions[0], dict(metadata[0]), render_modes[0]
        self.observations, self.actions = FlatSpace(self.observation_spaces[0]), FlatSpace(self.action_space)
        self.rewards = self.inspect(0, RewardShape)
        self._until_shortcuts = _SHORTCUT_AFTER
        self._state, self._times = ClientState(self, envs, Rules()), EnvTimes(self.size)

    def begin(self, rules: Rules) -> None:
        for env, obs in zip(self._envs, self._state.last_obs, strict=True):
            if obs is not None:
                env.unwrapped._np_random = None  # Or it would go on with the last client's seed.
        self.isolation.begin()
        self.rules, self._state = rules, ClientState(self, self._envs, rules)
        self._times, self.slowest = EnvTimes(self.size), b""
        self.progress = Progress(self.size, rules.autoreset)

    def reset(
        self, envs: Sequence[int], seeds: list[Any], options: list[Any], mask: list[bool] | None, out: Output
    ) -> None:
        state, writer = self._state, Writer(self._state, out)
        nothing_given = mask is None and seeds.count(None) == options.count(None) == len(envs)
        if nothing_given and state.plain_episodes and NEW not in state.states:
            for env in envs:  # This is just an autoreset, which the loop does itself.
                state.states[env] = DONE
            shared = self._envs, state.states, state.last_obs, out.places_with_flags, writer
            self.threads.run(step_envs, envs, seeds, *shared, stepping=True)
            return
        chosen = mask or [True] * len(envs)
        require_reset(
            state.states, [env for env, reset in zip(envs, chosen, strict=True) if not reset], (NEW,)
        )

        def work(jobs: Iterable[Job]) -> None:
            for row, env, reset in jobs:
                try:
                    if reset:
                        writer.write_info(row, writer.reset(row, env, seeds[row], options[row]))
                    else:
                        writer.write_obs(row, state.last_obs[env])
                        writer.write_at_rest(row, env)
                except Exception as error:
                    writer.fail(env, error)

        self.threads.run(work, envs, chosen)
        if state.digests and out.digests is not None:
            out.digests[:] = [state.digests.values[env] for env in envs]

    def step(self, envs: Sequence[int], actions: list[Column], out: Output) -> None:
        state, rules = self._state, self.rules
        places = out.places_with_flags if state.plain_episodes else out.places
        if NEW in state.states or rules.autoreset.refuses_done:
            require_reset(state.states, envs, rules.autoreset.unready)
        if self.rewards.shape != ():
            places = places._replace(rewards=None)
        if rules.done_infos_only:
            places = Places(places.obs, places.rewards, None, places.schema_numbers, places.odd_infos)
        writer, values = Writer(state, out), self.actions.values(actions, len(envs))
        loop = self._times.step_envs if (timed := self._times.is_due()) else step_envs
        self.threads.run(
            loop, envs, values, self._envs, state.states, state.last_obs, places, writer, stepping=True
        )
        if timed:
            self.slowest = self._times.slowest()
        if rules.done_infos_only and state.games:
            writer.write_dropped_masks(envs)
        if state.digests:
            state.digests.add_steps(envs, out, out.shaped_rewards(self.rewards.shape), writer.unstepped)
        self._until_shortcuts -= 1
        if self._until_shortcuts <= 0:
            self._until_shortcuts = _SHORTCUT_EVERY
            for env in self.threads.at_rest(envs, self.size):
                add_shortcuts(self._envs[env])

    def render(self, envs: Sequence[int]) -> list[Any]:
        # Copied, as envs may draw into one buffer.
        return self._each(lambda env, _: own_copy(self._envs[env].render()), envs, itertools.repeat(None))

    def was_reset(self, env: int) -> bool:
        return self._state.states[env] != NEW

    def last_observation(self, env: int) -> Any:
        return self._state.last_obs[env]

    def active(self, envs: Sequence[int]) -> Any:
        games = self._state.games
        return [games[env].latest_agent_masks[ACTIVE] for env in envs] if games else None

    def inspect(self, env: int, function: Callable[[Any], Any]) -> Any:
        """Return `function` of one env, from that env's thread. Unlike in `apply`, it must change nothing."""
        return self._each(lambda *_: function(self._envs[env]), [env], [None])[0]

    def apply(self, function: Any, envs: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
        for env in envs:
            remove_shortcuts(self._envs[env])
        self._until_shortcuts = _SHORTCUT_AFTER
        detached = self.isolation.detached
        return self._each(
            lambda env, argument: detached(function(self._envs[env], argument)), envs, arguments
        )

    def _each(
        self, function: Callable[[int, Any], Any], envs: Sequence[int], arguments: Iterable[Any]
    ) -> list[Any]:
        results: list[Any] = [None] * len(envs)
        failures: dict[int, BaseException] = {}

        def work(jobs: Iterable[Job]) -> None:
            for row, env, argument in jobs:
                try:
                    results[row] = function(env, argument)
                except Exception as error:
                    failures[env] = error

        self.threads.run(work, envs, arguments)
        if failures:
            raise EnvFailures(failures)
        return results

    def restore(self, states: list[str], seeds: list[int], given: list[Any], obs: list[Column]) -> None:
        state = self._state

        def restore_one(env: int, last_obs: Any) -> None:
            if states[env] == "new":
                return
            writer, done = Writer(state, self.blank(1)), states[env] == "done"
            self.progress.begin([env], DONE if done else LOST)
            try:
                writer.reset(0, env, seeds[env], None)
            except Exception:  # It may take only some seeds, such as the numbers of its scenes.
                writer.reset(0, env, given[env], None)
                self._reseed(env, seeds[env])  # Or it would repeat the episodes that it has had.
            state.last_obs[env], state.states[env] = last_obs, DONE if done else LOST

        self._each(restore_one, range(self.size), self.observations.values(obs, self.size))

    def restore_agents(self, masks: dict[str, Any]) -> None:
        for env, game in self._state.games.items():
            if self._state.states[env] == LOST:
                game.assume_agent_masks({name: column[env] for name, column in masks.items()})

    def rewind(self, envs: Sequence[int], starts: Sequence[dict[str, Any]]) -> list[Any]:
        """Give envs the generators that they had before these episodes' resets, and return those seeds."""
        self._each(lambda env, start: rewind(self._envs[env], start), envs, starts)
        return [start.get("seed") for start in starts]

    # Snapshots.

    def states(self, envs: Sequence[int]) -> list[int]:
        return [self._state.states[env] for env in envs]

    def digests(self, envs: Sequence[int]) -> list[int] | None:
        return [self._state.digests.values[env] for env in envs] if self._state.digests else None

    def ready_rows(self, envs: Sequence[int]) -> list[int]:
        """Return the positions of those of `envs` that can step."""
        unready = self.rules.autoreset.unready
        return [row for row, env in enumerate(envs) if self._state.states[env] not in unready]

    def save(self, envs: Sequence[int]) -> list[Saved]:
        state, digests = self._state, self._state.digests

        def save_one(env: int, _: None) -> Saved:
            # Gymnasium makes this generator at its first use. An unseeded reset could not be replayed.
            if new := state.states[env] == NEW:
                getattr(self._envs[env].unwrapped, "np_random", None)
            # An env that needs a reset may have failed for its last observation, which would never load.
            extra = {"state": STATE_NAMES[state.states[env]], "obs": None if new else state.last_obs[env]}
            extra["digests"] = [digests.values[env], digests.earlier[env]] if digests else [0, 0]
            extra |= self.progress.saved(env)
            return save_env(self._envs[env], env, self.isolation, extra, self.arguments[env])

        return self._each_or_refuse("unsupported", save_one, envs, itertools.repeat(None))

    def prepare(self, envs: Sequence[int], saved: Sequence[Saved]) -> list[PreparedEnv]:
        """Check that these envs can take these states, and change nothing."""

        def prepare_one(env: int, own: Saved) -> PreparedEnv:
            prepared = prepare_env(self._envs[env], env, self.isolation, own, self.arguments[env])
            if prepared.extra["state"] == "done" and self.rules.autoreset.resets_at_once:
                raise SnapshotError(
                    "the snapshot is of an env between two episodes, which same-step autoreset does not "
                    "have; use the autoreset_mode that it was taken in"
                )
            if prepared.extra["obs"] is not None:
                try:
                    Writer(self._state, self.blank(1)).write_obs(0, prepared.extra["obs"])
                except (LookupError, TypeError, ValueError) as error:
                    raise SnapshotError(
                        f"the snapshot's last observation does not fit this env ({error}); restore it into "
                        "an env that is built as the saved one was"
                    ) from error
            return prepared

        return self._each_or_refuse("bad_snapshot", prepare_one, envs, saved)

    def load(self, envs: Sequence[int], saved: Sequence[Saved], out: Output | None) -> list[str]:
        """Give envs these states, or raise before any has changed. Return warnings for the client.

        Args:
            out: Gets their observations, from which their digests start. With None, the digests go on.
        """
        state, digests, prepared = self._state, self._state.digests, self.prepare(envs, saved)
        self._each(lambda _, own: own.apply(), envs, prepared)
        self._until_shortcuts = _SHORTCUT_AFTER
        for row, (env, own) in enumerate(zip(envs, prepared, strict=True)):
            state.states[env], state.last_obs[env] = STATE_NAMES.index(own.extra["state"]), own.extra["obs"]
            self.progress.take_up(env, own.extra, state.states[env])
            if digests:
                digests.values[env], digests.earlier[env] = (0, 0) if out else own.extra["digests"]
            if out and own.extra["obs"] is not None:
                Writer(state, out).write_obs(row, own.extra["obs"])
                Writer(state, out).write_at_rest(row, env)
        if out and out.digests is not None:
            out.digests[:] = 0
        rows = zip(envs, prepared, saved, strict=True)
        return self.isolation.loaded({env: (own.extra, row.generators) for env, own, row in rows})

    def reseed(self, envs: Sequence[int], seeds: Sequence[int | None], *, lose: bool = False) -> None:
        """Seed those envs that have a seed, and with `lose` end their episodes as lost."""
        state = self._state
        chosen = {env: seed for env, seed in zip(envs, seeds, strict=True) if seed is not None}
        self._each(self._reseed, [*chosen], chosen.values())
        lost = [env for env in chosen if lose and state.states[env] == RUNNING]
        for env in lost:
            state.states[env] = LOST
        self.progress.lose(lost)

    def _reseed(self, env: int, seed: int) -> None:
        reseed(self._envs[env], seed, [self.isolation.generators_in_variables(env)])
        self.isolation.seed(env, seed)

    def is_outside(self, env: int, was_stopped: Callable[[Any], bool]) -> bool:
        """Tell whether an env has state outside itself, or was stopped from making some."""
        return was_stopped(self._envs[env]) or bool(outside_state(self._envs[env]))

    def came_out_as(self, env: int, digest: int | None, start: dict[str, Any] | None) -> bool:
        """Compare an env with the latest digest and start that it gave. One that has none was not reset."""
        digests = self._state.digests
        if digest is None or digests is None:
            return True
        earlier = start is None or start.get("earlier") == digests.earlier[env]
        return self._state.states[env] != NEW and digests.values[env] == digest and earlier

    def _each_or_refuse(
        self, code: str, function: Callable[[int, Any], Any], envs: Sequence[int], arguments: Iterable[Any]
    ) -> list[Any]:
        try:
            return self._each(function, envs, arguments)
        except EnvFailures as failed:
            env, error = min(failed.failures.items())
            if isinstance(error, SnapshotError):
                raise Refusal(code, f"env {self.rules.first_env + env}: {error}") from error
            raise

    def normalisers(self) -> list[str]:
        names = [type(wrapper).__name__ for wrapper in wrappers(self._envs[0])]
        return [name for name in names if "normali" in name.lower()]

    def spec(self) -> Any:
        return self.inspect(0, spec_of)

    def close(self, on_closed: Callable[[int], None] = lambda _: None) -> None:
        close_envs(self._envs, self.threads, self.isolation, self.rules.first_env, on_closed)


def _traits(env: Any) -> tuple[Any, ...]:
    metadata, render_mode = getattr(env, "metadata", None) or {}, getattr(env, "render_mode", None)
    return env.observation_space, env.action_space, metadata, render_mode


def _check_alike(action_spaces: list[Any], metadata: list[Any], first_env: int) -> None:
    for number, (space, own) in enumerate(zip(action_spaces, metadata, strict=True), first_env):
        if space != action_spaces[0]:
            raise Refusal(
                "unsupported",
                f"all envs need the same action space, but env {first_env} has {action_spaces[0]} "
                f"and env {number} has {space}",
            )
        if problem := unlike(f"env {first_env}", metadata[0], f"env {number}", own):
            raise Refusal("unsupported", problem)


def close_envs(
    envs: list[Any],
    threads: EnvThreads,
    isolation: Sharing,
    first_env: int = 0,
    on_closed: Callable[[int], None] = lambda _: None,
) -> None:
    """Close those of `envs` that are not None, whatever any of them raises, and then their threads."""

    def work(jobs: Iterable[Job]) -> None:
        for _, number, env in jobs:
            try:
                if env is not None:
                    env.close()
            except Exception:
                logger.warning("env %d raised in close", first_env + number, exc_info=True)
            on_closed(number)

    threads.run_jobs(work, isolation.closing((number, number, env) for number, env in enumerate(envs)))
    threads.close()
