"""The threads of a batch. An env is built, used and closed by one thread, as OpenGL and CUDA need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

Job = tuple[int, int, Any]  # The row, the env's number and its argument.


class EnvThreads:
    """With one thread, that is the calling thread."""

    def __init__(self, threads: int) -> None:
        self._threads = [
            ThreadPoolExecutor(1, f"zmqvec-env-{n}") for n in range(threads if threads > 1 else 0)
        ]

    def run(
        self, work: Callable[..., None], envs: Sequence[int], arguments: Iterable[Any], *first: Any
    ) -> None:
        """Have each thread call `work(*first, jobs)` with the jobs of its own envs, and wait for all."""
        jobs = zip(range(len(envs)), envs, arguments)  # noqa: B905
        if not self._threads:
            work(*first, jobs)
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

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()
