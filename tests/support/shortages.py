"""Leaving a process short of descriptors or memory, for a while."""

import contextlib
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
    """This process has open all the files that it may, but `leave`."""
    highest = max(map(int, os.listdir("/proc/self/fd")))
    with limited(0, resource.RLIMIT_NOFILE, highest + 1 + leave + 16), contextlib.ExitStack() as stack:
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for fd in taken[leave:]:
            stack.callback(os.close, fd)
        for fd in taken[:leave]:
            os.close(fd)
        yield
