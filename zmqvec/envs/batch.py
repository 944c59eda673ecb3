"""What `Session` needs of a batch, whether it holds single envs or one native vector env."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from zmqvec.table.leaves import Column, FlatSpace
from zmqvec.table.steps import Steps


@dataclass(frozen=True)
class Rules:
    """How one client wants its envs stepped. A warm batch gets new rules with each client."""

    autoreset: str = "next_step"
    done_infos_only: bool = False
    journal: bool = False
    seed_globals: bool = True  # A seeded reset also seeds `random` and `numpy.random`.


class Outcome:
    """The result of a reset or a step."""

    __slots__ = ("failures", "infos", "starts", "steps")

    def __init__(self, steps: Steps, infos: list[dict[Any, Any]]) -> None:
        self.steps = steps
        self.infos = infos  # A dict for each row; or none, if `steps` has them as columns.
        self.failures: dict[int, BaseException] = {}  # By env number. Their rows of `steps` are filler.
        self.starts: list[list[Any]] = []  # The reply's field of that name, if the rules ask for a journal.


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
    without: Sequence[str] = ()  # The protocol's features that this batch lacks.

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
        out: Steps,
    ) -> Outcome: ...

    @abc.abstractmethod
    def step(self, envs: Sequence[int], actions: list[Column], out: Steps) -> Outcome: ...

    @abc.abstractmethod
    def render(self, envs: Sequence[int]) -> list[Any]: ...

    @abc.abstractmethod
    def apply(self, function: Any, envs: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
        """Return `function(env, argument)` for each env."""

    @abc.abstractmethod
    def restore(
        self, states: list[str], seeds: list[int], obs: list[Column], episodes: list[Any]
    ) -> list[bool]:
        """Section 7.9 of the protocol. Returns whether each env was replayed."""

    @abc.abstractmethod
    def close(self) -> None: ...
