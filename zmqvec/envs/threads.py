"""The threads of a batch. An env is built, used and closed by one thread, as OpenGL and CUDA need."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from zmqvec.envs.batch import EnvFailures
from zmqvec.isolation.sharing import Doubt, Job, Sharing


class EnvThreads:
    """With one thread, that is the calling thread."""

    def __init__(self, threads: int, isolation: Sharing) -> None:
        self._isolation, self._pid = isolation, os.getpid()
        self._threads = [
            ThreadPoolExecutor(1, f"zmqvec-env-{n}") for n in range(threads if threads > 1 else 0)
        ]
        self.count, self._inside = max(threads, 1), threading.local()

    def submit(self, thread: int, work: Callable[[], None]) -> Future[None]:
        """Have a thread do some work on its own envs, which are those whose number leaves that remainder."""

        def run() -> None:
            self._inside.own = True
            try:
                work()
            finally:
                self._inside.own = False

        return self._threads[thread].submit(run)

    def at_rest(self, envs: Sequence[int], size: int) -> Sequence[int]:
        """Return the envs that no other thread can be using, during a request for `envs`."""
        return envs if self._threads else range(size)

    def run(
        self,
        work: Callable[..., None],
        envs: Sequence[int],
        arguments: Iterable[Any],
        *first: Any,
        stepping: bool = False,
    ) -> None:
        """As `run_jobs`, with each env's own state in place during its job. Raises EnvFailures for doubt."""
        jobs = zip(range(len(envs)), envs, arguments)  # noqa: B905
        try:
            self.run_jobs(work, self._isolation.turns(jobs, stepping), *first)
        except Doubt as doubt:
            raise EnvFailures(dict.fromkeys(envs, doubt)) from doubt

    def run_jobs(self, work: Callable[..., None], jobs: Iterable[Job], *first: Any) -> None:
        """Have each thread call `work(*first, jobs)` with the jobs of its own envs, and wait for all."""
        if not self._threads or os.getpid() != self._pid:  # A fork, such as one that renders, has no threads.
            work(*first, jobs)
            return
        if getattr(self._inside, "own", False):
            work(*first, jobs)
            self._isolation.after_threads()
            return
        shares: list[list[Job]] = [[] for _ in self._threads]
        for job in jobs:
            shares[job[1] % len(shares)].append(job)
        futures = [
            thread.submit(work, *first, share)
            for thread, share in zip(self._threads, shares, strict=True)
            if share
        ]
        wait(futures)
        for future in futures:
            future.result()
        self._isolation.after_threads()

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()
