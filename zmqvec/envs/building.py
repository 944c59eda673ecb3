"""Building a batch from its envs' factories."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from gymnasium import Space

from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.factories import Target, make_env, resolve, takes
from zmqvec.envs.single import EnvBatch, close_envs
from zmqvec.envs.snapshots.state import before_building, watch
from zmqvec.envs.threads import EnvThreads
from zmqvec.envs.vector import NativeBatch, all_alike
from zmqvec.envs.vector_factory import VectorFactory, is_vector_env
from zmqvec.envs.vector_hosts import host_for
from zmqvec.isolation.sharing import Doubt, Job, Recipe, Sharing
from zmqvec.protocol.messages import Refusal


def build_batch(
    targets: Sequence[Target],
    kwargs: Sequence[dict[str, Any]],
    isolate: Callable[[Sequence[Recipe]], Sharing],
    *,
    threads: int = 1,
    native: bool = False,
    first_env: int = 0,
) -> Batch:
    """Build one env for each target, or one vector env for all.

    `first_env` is the client's number for the first. Raises Refusal, EnvFailures or Doubt, and then leaves no
    env open.
    """
    before_building()
    resolved: dict[int, Target] = {}
    for number, target in enumerate(targets):
        with _as_env_failure(number):
            resolved[id(target)] = resolved.get(id(target)) or resolve(target)
    recipes = [(resolved[id(target)], own) for target, own in zip(targets, kwargs, strict=True)]
    with _as_env_failure(0):
        first = recipes[0][0]
        sized = callable(first) and takes(first, "num_envs") and "num_envs" not in kwargs[0]
        # Asked first, as building may change them.
        alike = (native or sized) and all_alike(targets) and all_alike(kwargs)
        isolation = isolate(recipes[:1] if native else recipes)
        isolation.start()
        if native or sized:
            with isolation.building(0) as recipe:
                factory = VectorFactory(*recipe, len(targets))
                env = factory.build()
                if not (native or is_vector_env(env)):
                    _close(env)  # Its `num_envs` means something else.
            if native or is_vector_env(env):
                return _host(env, factory, isolation, threads, alike=alike)
            isolation.discard(0)
    try:
        return _build_singles(len(targets), isolation, threads, first_env)
    except _GotVectorEnv as found:
        env, recipe = found.env, found.recipe
    with _as_env_failure(0):
        isolation.as_one()
        factory = VectorFactory(*recipe, len(targets))
        if factory.accepts("num_envs") or "max_episode_steps" in kwargs[0]:
            _close(env)  # It was built without these.
            env = factory.build()
        return _host(env, factory, isolation, threads, alike=all_alike(targets) and all_alike(kwargs))


class _GotVectorEnv(Exception):
    """What was taken for a factory of single envs made a vector env."""

    def __init__(self, env: Any, recipe: Recipe) -> None:
        self.env, self.recipe = env, recipe


@contextmanager
def _as_env_failure(env: int) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise EnvFailures({env: error}) from error


def _host(env: Any, factory: VectorFactory, isolation: Sharing, threads: int, *, alike: bool) -> Batch:
    isolation.as_one()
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
        batch = NativeBatch(host_for(env, factory))
        batch.isolation = isolation
        return batch
    except BaseException:
        _close(env)
        raise


def _close(env: Any) -> None:
    sharing = Sharing([], in_caller=True)
    close_envs([env], EnvThreads(1, sharing), sharing)


def _build_singles(size: int, isolation: Sharing, threads: int, first_env: int) -> Batch:
    env_threads = EnvThreads(min(threads, size), isolation)
    envs: list[Any] = [None] * size
    failures: dict[int, BaseException] = {}

    def work(jobs: Iterable[Job]) -> None:
        for _, number, _ in jobs:
            if failures:
                return
            try:
                with isolation.building(number) as recipe:
                    envs[number] = _checked(make_env(_single(recipe), recipe[1]))
                    watch(envs[number], recipe[1])
                    isolation.built(number, envs[number])
                isolation.check()
            except Exception as error:
                failures[number] = error

    try:
        # The first is built alone, since importing a simulator in several threads at once is seldom safe.
        env_threads.run_jobs(work, [(0, 0, None)])
        env_threads.run_jobs(work, [(number, number, None) for number in range(1, size)])
        if failures:
            found = failures[min(failures)]
            raise found if isinstance(found, _GotVectorEnv | Doubt | Refusal) else EnvFailures(failures)
        return EnvBatch(envs, env_threads, isolation, first_env)
    except BaseException:
        close_envs(envs, env_threads, isolation, first_env)
        raise


def _single(recipe: Recipe) -> Target:
    """Return the target, made to stop at a vector env before any wrapper for single envs is put around it."""
    target = recipe[0]
    if isinstance(target, str):
        return target

    @wraps(target, updated=())
    def make(**kwargs: Any) -> Any:
        env = target(**kwargs)
        if is_vector_env(env):
            raise _GotVectorEnv(env, recipe)
        return env

    return make


def _checked(env: Any) -> Any:
    if not all(isinstance(getattr(env, name, None), Space) for name in ("observation_space", "action_space")):
        raise TypeError(
            f"the factory returned a {type(env).__name__}, which has no Gymnasium spaces. It must return a "
            "gymnasium.Env or a PettingZoo env; zmqvec.from_gym(env) adapts one with the old Gym API"
        )
    return env
