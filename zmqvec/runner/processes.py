"""Starting helper interpreters, and the operating system's part in ending processes."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

MAY_FORK = sys.platform == "linux"  # On macOS, a fork without exec can abort once Objective-C is in use.
_MATH_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_RLIMIT_LOCKS = 10
_THREAD_SECONDS = 5.0
_exit_code = 1


def start_python(module: str, *, private: bool = False) -> tuple[subprocess.Popen, socket.socket]:
    """Run `module.main(socket)` in a new interpreter with our import path, and return the socket's other end.

    It gets a session of its own, out of reach of the terminal's Ctrl-C. The `private` worker imports only
    its own part of this package. Any other imports all that its forks may need, so that they share it.
    """
    environ = dict(os.environ, ZMQVEC_PATH=json.dumps([str(entry) for entry in sys.path]))
    if _threads_are_rays():
        del environ["OMP_NUM_THREADS"]
    # The libraries each fall back on OMP_NUM_THREADS, so a default beside it would override the user.
    if "OMP_NUM_THREADS" not in environ:
        environ = dict.fromkeys(_MATH_THREADS, "1") | environ
    ours, theirs = socket.socketpair()
    with theirs:
        # Collecting what the imports make would take time, and later copy the pages that forks share.
        code = (
            "import gc; gc.disable(); "
            "import json, os, socket, sys; sys.path[:] = json.loads(os.environ.pop('ZMQVEC_PATH')); "
            f"{'' if private else 'import importlib.metadata; '}from {module} import main; "
            f"gc.freeze(); gc.enable(); main(socket.socket(fileno={theirs.fileno()}))"
        )
        process = subprocess.Popen(
            [sys.executable, *(["-X", "zmqvec_private"] if private else []), "-u", "-c", code],
            env=environ,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, ours


def _threads_are_rays() -> bool:
    """Tell whether OMP_NUM_THREADS is what Ray gave this actor or task: all of its CPUs."""
    ray, threads = sys.modules.get("ray"), os.environ.get("OMP_NUM_THREADS")
    if ray is None or threads is None:
        return False
    try:
        # Ray leaves alone a value that the process started with, from the shell or a `runtime_env`.
        if (
            not ray.is_initialized()
            or b"\0OMP_NUM_THREADS=" in b"\0" + Path("/proc/self/environ").read_bytes()
        ):
            return False
        return threads == str(max(int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0)), 1))
    except Exception:  # Ray has no resources to tell of in a driver.
        return False


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent ends, even if they left the process group."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def mark_descendants() -> None:
    """Let `marked_by` trace to this process all that it starts, even what leaves its group and session.

    The mark is the limit on file locks, which Linux ignores, and which outlasts both fork and exec.
    """
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(_RLIMIT_LOCKS, (os.getpid(), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def marked_by(pid: int) -> set[int]:
    """Return the processes that an orphan may stem from, by its mark and by its group."""
    import resource

    found = set()
    with contextlib.suppress(OSError, ValueError):
        found.add(os.getpgid(pid))
        found.add(resource.prlimit(pid, _RLIMIT_LOCKS)[0])
    return found


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def finish(code: int) -> NoReturn:
    """End a fork with the work of an interpreter's exit, in which simulators save and tidy up."""
    global _exit_code
    _exit_code = code
    try:
        _await_threads()
        gc.collect()  # For the envs' `__del__`, and the files that they left open.
        atexit._run_exitfuncs()
    finally:
        _exit()


def skip_earlier_exit_hooks() -> None:
    """Have `finish` run only the `atexit` hooks that are registered from now on.

    Hooks run newest first, so one that ends the process hides the rest. Removing them instead would free
    what they hold, and run its destructors.
    """
    atexit.register(_exit)


def _exit() -> NoReturn:
    try:
        flush_streams()
    finally:
        os._exit(_exit_code)


def _await_threads() -> None:
    for stop_pools in getattr(threading, "_threading_atexits", ()):
        threading.Thread(target=stop_pools, daemon=True).start()
    deadline = time.monotonic() + _THREAD_SECONDS
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                logging.getLogger("zmqvec").warning(
                    "an env's thread %r was cut short. To allow it longer, join it in `close`", thread.name
                )


def children() -> list[int]:
    """Return the children of this single-threaded process, where the system tells."""
    try:
        return [int(pid) for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()]
    except OSError:
        return []


def kill_group(pid: int) -> None:
    """Kill a process, and the group that it leads."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def resident_bytes(pid: int | None) -> int | None:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None


def raise_descriptor_limit() -> None:
    """A worker needs up to three descriptors for each runner, and its forkserver two."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 32768 if hard == resource.RLIM_INFINITY else min(hard, 32768)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
