"""What `Executor` needs of a batch, whether it holds single envs or one native vector env."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from zmqvec.envs.autoreset import NEXT_STEP, Mode
from zmqvec.envs.output import Output
from zmqvec.envs.progress import Progress
from zmqvec.envs.rewards import RewardShape
from zmqvec.isolation.sharing import Sharing
from zmqvec.protocol.leaves import Column, FlatSpace
from zmqvec.protocol.records import Format


@dataclass(frozen=True)
class Rules:
    """How one client wants its envs stepped. A warm batch gets new rules with each client."""

    autoreset: Mode = NEXT_STEP
    done_infos_only: bool = False
    digests: bool = False  # Keep a digest of each episode, for the client's journal.
    seed_globals: bool = True  # A seeded reset also seeds `random` and `numpy.random`.
    pickles: bool = False  # The client takes any object that can be pickled, and not only data.
    first_env: int = 0  # The client's number for the batch's first env, for messages.


class EnvFailures(Exception):
    """Some envs raised, and there is no result. `details` are further fields for the reply."""

    def __init__(self, failures: dict[int, BaseException]) -> None:
        super().__init__(failures)
        self.failures = failures
        self.details: dict[str, Any] = {}


class Batch(abc.ABC):
    """Methods take `envs`, the env number of each row, and raise Refusal or EnvFailures.

    `out` has a row for each of `envs` to write into, with reward 0 and no flags.
    """

    size: int
    observation_spaces: list[Space]  # One per env.
    action_space: Space
    observations: FlatSpace
    actions: FlatSpace
    metadata: dict[str, Any]
    render_mode: str | None
    rewards: RewardShape
    progress: Progress  # From `begin` on. `Executor` keeps it up through steps and resets.
    arguments: Sequence[dict[str, Any]]  # Of each env, as they were before it could change them.
    isolation: Sharing
    rules = Rules()
    has_single_envs = False
    seeds_each = True  # Each env takes a seed of its own, so results do not depend on the batch's size.
    slowest = b""  # A reply's field of that name, once the batch has timed its single envs.
    without: Sequence[str] = ()  # The protocol's features that this batch lacks.

    def blank(self, rows: int) -> Output:
        """Return rows in which each leaf has a column of its own, and no info has a schema."""
        return Output(self.observations, rows, Format(self.rewards.expected), digests=self.rules.digests)

    def normalisers(self) -> list[str]:
        """Return the names of the wrappers that keep running statistics, which a new env lacks."""
        return []

    def latest_observations(self, envs: Sequence[int], out: Output) -> list[Column]:
        """Write the observations that these envs gave last into `out`, and return its columns."""
        nothing = [None] * len(envs)
        out.clear()
        self.reset(envs, nothing, nothing, [False] * len(envs), out)  # An env outside the mask gives them.
        if out.failures:
            raise EnvFailures(out.failures)
        return out.obs

    def active(self, envs: Sequence[int]) -> Any:
        """Return which agents of each of these games act in its next step, or None if that is not known."""
        return None

    @abc.abstractmethod
    def begin(self, rules: Rules) -> None:
        """Serve a client, the first or a later one: every env is new."""

    @abc.abstractmethod
    def reset(
        self,
        envs: Sequence[int],
        seeds: list[Any],
        options: list[Any],
        mask: list[bool] | None,
        out: Output,
    ) -> None: ...

    @abc.abstractmethod
    def step(self, envs: Sequence[int], actions: list[Column], out: Output) -> None: ...

    @abc.abstractmethod
    def render(self, envs: Sequence[int]) -> list[Any]: ...

    @abc.abstractmethod
    def was_reset(self, env: int) -> bool:
        """Tell whether an env has been reset, and has not raised since."""

    @abc.abstractmethod
    def last_observation(self, env: int) -> Any:
        """Return the latest observation of an env that was reset. It is not a copy."""

    @abc.abstractmethod
    def apply(self, function: Any, envs: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
        """Return `function(env, argument)` for each env."""

    @abc.abstractmethod
    def restore(self, states: list[str], seeds: list[int], given: list[Any], obs: list[Column]) -> None:
        """Section 7.9 of the protocol."""

    def restore_agents(self, masks: dict[str, Any]) -> None:  # noqa: B027
        """After `restore`, tell lost games which agents they had. Each mask has a row per env."""

    @abc.abstractmethod
    def close(self, on_closed: Callable[[int], None] = lambda _: None) -> None:
        """Close the envs, and call `on_closed` with the number of each that is done."""

    @abc.abstractmethod
    def spec(self) -> Any:
        """Return the first env's spec, if it has one."""
