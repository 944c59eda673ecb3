"""Leaving a process short of descriptors or memory, for a while."""

import contextlib
import gc
import os
import resource

import psutil


@contextlib.contextmanager
def limited(pid, kind, soft):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (soft, before[1]))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, kind, before)


def no_descriptors(pid):
    """Another process keeps the descriptors that it has, and gets no new one."""
    return limited(pid, resource.RLIMIT_NOFILE, 3)


def little_memory(pid, spare_mb):
    return limited(pid, resource.RLIMIT_AS, psutil.Process(pid).memory_info().vms + (spare_mb << 20))


@contextlib.contextmanager
def descriptors_taken(leave=0):
    """This process has open all the files that it may, but `leave`.

    Yields a function that takes all that are free, as those are which another thread has closed since.
    """
    gc.collect()  # Or garbage would free some later.
    highest = max(map(int, os.listdir("/proc/self/fd")))
    with limited(0, resource.RLIMIT_NOFILE, highest + 1 + leave + 16), contextlib.ExitStack() as stack:

        def take():
            with contextlib.suppress(OSError):
                while True:
                    stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))

        left = [os.open(os.devnull, os.O_RDONLY) for _ in range(leave)]
        take()
        for fd in left:
            os.close(fd)
        yield take
