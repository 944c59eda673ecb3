"""Building a batch from its envs' factories."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium import Space

from zmqvec.batch.base import Batch, EnvFailures
from zmqvec.batch.crew import Crew, Job
from zmqvec.batch.envs import EnvBatch, close_envs
from zmqvec.batch.factories import Target, make_env, resolve
from zmqvec.wire.messages import Refusal


def build_batch(
    targets: Sequence[Target], kwargs: Sequence[dict[str, Any]], *, threads: int = 1, native: bool = False
) -> Batch:
    """Build one env for each target. Raises Refusal or EnvFailures, and then leaves no env open."""
    if native:
        raise Refusal("unsupported", "this worker cannot host native vector envs")
    crew = Crew(min(threads, len(targets)))
    envs: list[Any] = [None] * len(targets)
    failures: dict[int, BaseException] = {}

    def work(jobs: Iterable[Job]) -> None:
        for _, number, target in jobs:
            if failures:
                return
            try:
                envs[number] = _checked(make_env(resolve(target), kwargs[number]))
            except Exception as error:
                failures[number] = error

    try:
        # The first is built alone, since importing a simulator in several threads at once is seldom safe.
        crew.run(work, [0], targets)
        crew.run(work, range(1, len(targets)), targets[1:])
        if failures:
            raise EnvFailures(failures)
        for number, env in enumerate(envs):
            if env.action_space != envs[0].action_space:
                raise Refusal(
                    "unsupported",
                    f"all envs need the same action space, but the batch's first has {envs[0].action_space} "
                    f"and its env {number} has {env.action_space}",
                )
        return EnvBatch(envs, crew)
    except BaseException:
        close_envs(envs, crew)
        raise


def _checked(env: Any) -> Any:
    if not all(isinstance(getattr(env, name, None), Space) for name in ("observation_space", "action_space")):
        raise TypeError(
            f"the factory returned a {type(env).__name__}, which has no Gymnasium spaces. It must return a "
            "gymnasium.Env; zmqvec.from_gym(env) makes one from an env with the old Gym API"
        )
    return env
