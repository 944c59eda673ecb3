"""Keeping a check apart from what else goes on in the process and on the machine.

Earlier tests leave garbage, which closes descriptors, warns and frees memory whenever it is collected. Their
threads may still run.
"""

import contextlib
import gc
import os
import tracemalloc
import warnings


@contextlib.contextmanager
def user_warnings():
    """Yield the list of the UserWarnings that the block gives, repeats included."""
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        yield caught


def assert_keeps_less(most_bytes, work):
    """Check that `work()`, once it has filled its caches, leaves less than this allocated.

    A leak shows in every round. One round may also count another thread's memory, or a table of Python's that
    was built anew, such as that of interned strings.
    """

    def held():
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, growths = held(), []
        while len(growths) < 3:
            growths.append(held() - before)
            if growths[-1] < most_bytes:
                return
            before += growths[-1]
    finally:
        tracemalloc.stop()
    raise AssertionError(f"each round kept {most_bytes} bytes or more: {growths}")


def open_files(pid="self"):
    """Return what each descriptor of a process stands for, by its path. One may close while they are read."""
    files = {}
    for entry in [*os.scandir(f"/proc/{pid}/fd")]:
        with contextlib.suppress(FileNotFoundError):
            files[entry.path] = os.readlink(entry)
    return files
