"""Running each thing that is measured in an interpreter of its own.

No contender then inherits another's heap, threads, imports or CPU affinity, and all the processes of one can
be weighed together, or stopped while another has its turn.
"""

import contextlib
import multiprocessing
import os
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

Opener = Callable[[], contextlib.AbstractContextManager[Callable[..., Any]]]

CORES = sorted(os.sched_getaffinity(0))
REPLY_SECONDS = 300
EXIT_SECONDS = 20


class Host:
    """A process that enters `opener()` and, when called, calls what that yielded."""

    def __init__(self, opener: Opener, log: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._log = log
        self._process = context.Process(target=_serve, args=(opener, theirs, log.name))
        self._process.start()
        theirs.close()
        self._paused: list[psutil.Process] = []
        self._last_seen: list[psutil.Process] = []
        self.note = ""  # The `note` attribute of what was yielded, as of the last result.

    def __call__(self, *arguments: Any) -> Any:
        self.submit(*arguments)
        return self.result()

    def submit(self, *arguments: Any) -> None:
        self._pipe.send(arguments)

    def result(self) -> Any:
        succeeded, value = False, f"no answer within {REPLY_SECONDS} s"
        try:
            if self._pipe.poll(REPLY_SECONDS):
                succeeded, value, self.note = self._pipe.recv()
        except (EOFError, ConnectionError):
            value = "it died"
        if not succeeded:
            self._log.seek(0)
            raise RuntimeError(
                f"a benchmark process failed: {value}\nIts last output:\n{self._log.read()[-2000:]}"
            )
        return value

    def processes(self) -> list[psutil.Process]:
        """Return this process and all that it started."""
        try:
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def pss(self) -> float:
        """Return the proportional set size of all its processes, in MiB."""
        return sum(process.memory_full_info().pss for process in self.processes()) / 2**20

    def own_memory(self) -> float:
        """Return `pss` without mapped files, whose share moves whenever another Python starts or ends."""
        rollups = "".join(Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in self.processes())
        return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollups))) / 1024

    def cpu_seconds(self) -> float:
        return sum(cpu_seconds(process.pid) for process in self.processes())

    def pause(self) -> None:
        self._paused = self.processes()
        _each(self._paused, psutil.Process.suspend)

    def resume(self) -> None:
        _each(self._paused, psutil.Process.resume)
        self._paused = []

    def dismiss(self) -> None:
        self.resume()
        self._last_seen = self.processes()
        with contextlib.suppress(OSError):
            self._pipe.send(None)

    def reap(self) -> None:
        self._process.join(EXIT_SECONDS)
        _each(self._last_seen, psutil.Process.kill)
        self._process.join(EXIT_SECONDS)
        self._pipe.close()


@contextlib.contextmanager
def hosted(openers: Iterable[Opener]) -> Iterator[list[Host]]:
    """Start a host for each opener, all at once, and yield them when all are ready."""
    hosts: list[Host] = []
    with contextlib.ExitStack() as logs:
        try:
            for opener in openers:
                hosts.append(
                    Host(opener, logs.enter_context(tempfile.NamedTemporaryFile("w+", errors="replace")))
                )
            for host in hosts:
                host.result()
            yield hosts
        finally:
            for host in hosts:
                host.dismiss()
            for host in hosts:
                host.reap()


def together(hosts: list[Host], *arguments: Any) -> list[Any]:
    """Call all the hosts at once."""
    for host in hosts:
        host.submit(*arguments)
    return [host.result() for host in hosts]


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of all threads of one process, without its children's."""
    # The clock of clock_getcpuclockid(3), which counts nanoseconds where /proc counts 10 ms ticks.
    return time.clock_gettime(~pid << 3 | 2)


def _each(processes: list[psutil.Process], act: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            act(process)


def _serve(opener: Opener, pipe: Connection, log_path: str) -> None:
    multiprocessing.set_start_method(None, force=True)  # AsyncVectorEnv must get the platform's default.
    with open(log_path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        with opener() as function:
            pipe.send((True, None, ""))
            while (arguments := pipe.recv()) is not None:
                pipe.send((True, function(*arguments), getattr(function, "note", "")))
    except BaseException:
        pipe.send((False, traceback.format_exc(), ""))
