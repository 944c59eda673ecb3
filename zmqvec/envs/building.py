"""Building a batch from its envs' factories."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import wraps
from typing import Any

from gymnasium import Space

from zmqvec.envs.agent_masks import unlike
from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.factories import Target, make_env, resolve, takes
from zmqvec.envs.single import EnvBatch, close_envs
from zmqvec.envs.snapshots.state import watch
from zmqvec.envs.threads import EnvThreads, Job
from zmqvec.envs.vector import NativeBatch, all_alike
from zmqvec.envs.vector_factory import VectorFactory, is_vector_env
from zmqvec.envs.vector_hosts import host_for
from zmqvec.protocol.messages import Refusal


def build_batch(
    targets: Sequence[Target],
    kwargs: Sequence[dict[str, Any]],
    *,
    threads: int = 1,
    native: bool = False,
    first_env: int = 0,
    separate: bool = False,
) -> Batch:
    """Build one env for each target, or one vector env for all.

    `first_env` is the client's number for the first. With `separate`, factories that return the same env get
    a copy each, as they would in processes of their own. Raises Refusal or EnvFailures, and then leaves no
    env open.
    """
    with _as_env_failure():
        first = resolve(targets[0])
        sized = callable(first) and takes(first, "num_envs") and "num_envs" not in kwargs[0]
        if native or sized:
            alike = all_alike(targets) and all_alike(kwargs)  # Asked first, as building may change them.
            factory = VectorFactory(first, kwargs[0], len(targets))
            env = factory.build()
            if native or is_vector_env(env):
                return _host(env, factory, threads, alike=alike)
            close_envs([env], EnvThreads(1))  # Its `num_envs` means something else.
    try:
        return _build_singles(targets, kwargs, threads, first_env, separate)
    except _GotVectorEnv as found:
        env = found.env
    with _as_env_failure():
        factory = VectorFactory(first, kwargs[0], len(targets))
        if factory.accepts("num_envs") or "max_episode_steps" in kwargs[0]:
            close_envs([env], EnvThreads(1))  # It was built without these.
            env = factory.build()
        return _host(env, factory, threads, alike=all_alike(targets) and all_alike(kwargs))


class _GotVectorEnv(Exception):
    """What was taken for a factory of single envs made a vector env."""

    def __init__(self, env: Any) -> None:
        self.env = env


@contextmanager
def _as_env_failure() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise EnvFailures({0: error}) from error


def _host(env: Any, factory: VectorFactory, threads: int, *, alike: bool) -> Batch:
    factory.check(env)
    try:
        if not alike:
            raise Refusal(
                "unsupported", "a native batch is one vector env, from one factory and one set of arguments"
            )
        if threads > 1:
            raise Refusal(
                "unsupported", "a native batch takes no `threads`; EnvPool and ale-py have `num_threads`"
            )
        return NativeBatch(host_for(env, factory))
    except BaseException:
        close_envs([env], EnvThreads(1))
        raise


def _separate(envs: list[Any]) -> None:
    """Replace with a copy each env that is an earlier one, or wraps the same one."""
    first: dict[int, int] = {}
    for number, env in enumerate(envs):
        if first.setdefault(id(getattr(env, "unwrapped", env)), number) != number:
            try:
                envs[number] = deepcopy(env)
            except Exception as error:  # Copying runs the env's own code.
                raise Refusal(
                    "unsupported",
                    f"several factories return the same env, which cannot be copied: {error}. "
                    "Build it inside the factory, or pass processes=num_envs",
                ) from error


def _build_singles(
    targets: Sequence[Target], kwargs: Sequence[dict[str, Any]], threads: int, first_env: int, separate: bool
) -> Batch:
    env_threads = EnvThreads(min(threads, len(targets)))
    envs: list[Any] = [None] * len(targets)
    failures: dict[int, BaseException] = {}

    def work(jobs: Iterable[Job]) -> None:
        for _, number, target in jobs:
            if failures:
                return
            try:
                envs[number] = _checked(make_env(_single(resolve(target)), kwargs[number]))
            except Exception as error:
                failures[number] = error

    try:
        # The first is built alone, since importing a simulator in several threads at once is seldom safe.
        env_threads.run(work, [0], targets)
        env_threads.run(work, range(1, len(targets)), targets[1:])
        if failures:
            found = failures[min(failures)]
            raise found if isinstance(found, _GotVectorEnv) else EnvFailures(failures)
        if separate:
            _separate(envs)
        for number, env in enumerate(envs):
            watch(env, kwargs[number])
            if env.action_space != envs[0].action_space:
                raise Refusal(
                    "unsupported",
                    f"all envs need the same action space, but env {first_env} has {envs[0].action_space} "
                    f"and env {first_env + number} has {env.action_space}",
                )
            first, own = (getattr(each, "metadata", None) or {} for each in (envs[0], env))
            if problem := unlike(f"env {first_env}", first, f"env {first_env + number}", own):
                raise Refusal("unsupported", problem)
        return EnvBatch(envs, env_threads)
    except BaseException:
        close_envs(envs, env_threads, first_env)
        raise


def _single(target: Target) -> Target:
    """Return `target`, made to stop at a vector env before any wrapper for single envs is put around it."""
    if isinstance(target, str):
        return target

    @wraps(target, updated=())
    def make(**kwargs: Any) -> Any:
        env = target(**kwargs)
        if is_vector_env(env):
            raise _GotVectorEnv(env)
        return env

    return make


def _checked(env: Any) -> Any:
    if not all(isinstance(getattr(env, name, None), Space) for name in ("observation_space", "action_space")):
        raise TypeError(
            f"the factory returned a {type(env).__name__}, which has no Gymnasium spaces. It must return a "
            "gymnasium.Env or a PettingZoo env; zmqvec.from_gym(env) adapts one with the old Gym API"
        )
    return env
