"""A short-lived fork of the runner that renders its envs, so that nothing `render` does reaches the run.

A fork copies memory, but shares what lies outside: open files and connections, shared mappings, the disk and
other processes. The copy gives those up first, and a `render` that needs one gives no picture. The runner
never waits for the copy.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
import signal
import stat
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from zmqvec.envs.images import shrink
from zmqvec.envs.single import EnvBatch
from zmqvec.errors import printable

DEADLINE_SECONDS = 30
_ROUND_SECONDS = 1.0  # No further env is begun after this long.
_ENTRY_BYTES = 2048  # Room for a picture's other fields, or for a reason.

# Python's audit events for what reaches outside the process.
_OUTSIDE = (
    *("socket.bind", "socket.connect", "socket.send", "sqlite3.connect", "subprocess.", "shutil."),
    *("os.exec", "os.fork", "os.kill", "os.posix_spawn", "os.spawn", "os.system"),
    *("os.chmod", "os.chown", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"),
    *("os.truncate", "os.utime"),
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# These run a program, or fill a cache, to find a library or a font.
_FINDERS = ("ctypes.util", "glfw.library", "matplotlib.font_manager", "pygame.sysfont")

Picture = dict[str, Any]  # `env` and `time`, with `shape` and `data` or with `reason`.


class RenderCopy:
    """Renders some envs in turn, in a process of its own. Raises OSError if there can be none.

    Args:
        idle: Use only time that no other process wants.

    Attributes:
        cpu_seconds: What the copy used, once it has ended.
        used_pygame: Whether it had pygame loaded by then.
    """

    def __init__(self, batch: EnvBatch, envs: Sequence[int], size: int, *, idle: bool) -> None:
        self._pid, self._envs, self._time = 0, envs, time.monotonic()
        self._results = mmap.mmap(-1, len(envs) * (3 * size * size + _ENTRY_BYTES))
        self.cpu_seconds, self.used_pygame = 0.0, False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Of threads. A copy that hangs is ended.
            self._pid = os.fork()
        if not self._pid:
            try:
                _confine(self._results, idle=idle)
                self._render_all(batch, size)
            finally:
                os._exit(0)

    def _render_all(self, batch: EnvBatch, size: int) -> None:
        for number in self._envs:

            def render(env: Any, number: int = number) -> None:
                entry = {"env": number, "time": self._time, **_render(env, size)}
                self._results.write(msgpack.packb([entry, "pygame" in sys.modules]))

            batch.inspect(number, render)
            if time.monotonic() - self._time > _ROUND_SECONDS:
                return

    def pictures(self) -> list[Picture] | None:
        """Return None while the copy runs, and then its pictures: of the first envs, and at least one."""
        status = 0
        with contextlib.suppress(ChildProcessError):  # An env's own `os.wait` has taken it.
            pid, status, usage = os.wait4(self._pid, os.WNOHANG)
            if not pid:
                return None
            self.cpu_seconds = usage.ru_utime + usage.ru_stime
        self._pid, pictures = 0, []
        for entry in msgpack.Unpacker(self._results, max_buffer_size=len(self._results)):
            if not entry:  # The zeros after the last.
                break
            pictures.append(entry[0])
            self.used_pygame = entry[1]
        if (status or not pictures) and len(pictures) < len(self._envs):
            pictures.append({"env": self._envs[len(pictures)], "time": self._time, "reason": _fate(status)})
        return pictures

    def __del__(self) -> None:
        if self._pid:
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(self._pid, os.WNOHANG)[0]:
                    os.kill(self._pid, signal.SIGKILL)
                    os.waitpid(self._pid, 0)


def _fate(status: int) -> str:
    if os.waitstatus_to_exitcode(status) == -signal.SIGALRM:
        return (
            f"`render` hung for {DEADLINE_SECONDS} s in a copy of the env's process. A copy has none of its "
            "threads, and so cannot use an OpenGL context that the env has already made"
        )
    return (
        "`render` crashed in a copy of the env's process, which has no GPU and cannot write to shared memory"
    )


def _render(env: Any, size: int) -> Picture:
    try:
        frame = np.asarray(env.render())
        if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or not frame.size:
            raise ValueError(f"it gave an array of shape {frame.shape}, and not height x width x 3")
        image = shrink(frame[..., :3], size)
    except Exception as error:
        return {"reason": f"`render` failed in a copy of the env's process: {printable(error, 200)}"}
    return {"shape": image.shape, "data": image.tobytes()}


def _confine(results: mmap.mmap, *, idle: bool) -> None:
    """Take from this process the ways to change anything outside it, but for `results`."""
    import resource  # Windows has none.

    gc.disable()  # The runner's garbage is the runner's to finalise.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(DEADLINE_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if idle:
        os.nice(19)
    _replace_descriptors()
    _protect_shared_memory(but=ctypes.addressof(ctypes.c_char.from_buffer(results)))
    sys.dont_write_bytecode = True
    sys.addaudithook(_refuse_outside)


def _replace_descriptors() -> None:
    """Give each file that is only read a position of its own, and make all else /dev/null."""
    import fcntl

    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
        except OSError:  # That of the listing itself.
            continue
        own = null
        if stat.S_ISREG(mode) and not flags & _WRITING:
            with contextlib.suppress(OSError):
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor)
        if own != null:
            os.close(own)


def _protect_shared_memory(but: int) -> None:
    mprotect = ctypes.CDLL(None).mprotect
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights = line.split(maxsplit=2)[:2]
        if rights[1:2] == b"w" and rights.endswith(b"s"):
            start, end = (int(each, 16) for each in span.split(b"-"))
            if start != but and mprotect(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ
            ):
                raise OSError("a shared mapping could not be made read-only")


def _refuse_outside(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        if not flags & _WRITING or isinstance(path, int) or path == os.devnull:
            return
    elif not event.startswith(_OUTSIDE):
        return
    if not any(
        frame.f_globals.get("__name__") in _FINDERS for frame, _ in traceback.walk_stack(sys._getframe())
    ):
        raise PermissionError(f"a picture must change nothing outside its process, and it calls {event}")
