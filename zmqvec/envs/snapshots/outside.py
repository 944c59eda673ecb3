"""Noticing that an env keeps state where no snapshot reaches: in a process, behind a socket or on disk.

An audit hook sees the events. They are rare, so only then does it search the stack for the env whose `reset`
or `step` is running, and a step pays nothing. Writing alone is no state, so logs and videos do not count.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import re
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from zmqvec.compiled import add_audit_hook
from zmqvec.envs.snapshots.classes import shape_of
from zmqvec.envs.snapshots.names import name_of
from zmqvec.isolation.imports import after_import
from zmqvec.isolation.per_class import per_class

# What these modules do inside a step is no state of the env: imports and compilers' caches, logs and videos,
# and the search for fonts, libraries and displays.
_HARMLESS = re.compile(
    r"(importlib\._bootstrap\w*|_frozen_importlib\w*|zipimport|numba|torch\._inductor|torch\._dynamo|jax"
    r"|logging|loguru|warnings|linecache|tqdm|wandb|mlflow|tensorboardX?|torch\.utils\.tensorboard|ipykernel"
    r"|gymnasium\.wrappers\.rendering|moviepy|imageio_ffmpeg|matplotlib|multiprocessing\.resource_tracker"
    r"|pygame|pyglet|glfw|OpenGL|ctypes\.util|platform|uuid"
    r"|importlib[._]metadata|pkgutil|pkg_resources|zmqvec\.(runner|transport|shm|envs\.old_files))(\.|$)"
)
_HARMLESS_FUNCTIONS = frozenset({"render", "_write_to_self", "_read_from_self"})  # The last are asyncio's.
_HARMLESS_PROGRAMS = re.compile(r"\b(ffmpeg|ffprobe|fc-list|fc-match)\b")
# An env that holds one of these talks through it with no event.
_CHANNELS = {
    "subprocess:Popen": "holds a process",
    "multiprocessing.process:BaseProcess": "holds a process",
    "zmq.sugar.socket:Socket": "holds a socket",
    "grpc._channel:Channel": "holds a socket",
}
_READS = frozenset({"read", "readline", "readlines", "seek", "load"})
_SQL_READ = re.compile(r"\bselect\s.*\sfrom\s", re.I | re.S)
_SQL_WRITE = re.compile(r"\b((insert|replace)\s+into|update\s+\S+\s+set|delete\s+from)\s", re.I)
_MAX_PATHS = 4096


class OutsideStateError(RuntimeError):
    """Raised inside an env, under `forbid_outside`, instead of what it was about to do."""


class _Record:
    """What one env, with its wrappers, has done."""

    def __init__(self, inner: Any) -> None:
        self.has_hooks = shape_of(type(inner)).hooks
        self.causes: dict[str, Callable[[], bool]] = {}  # Each with a test of whether it holds now.
        self.written: dict[str, bool] = {}  # With whether the file was there before.
        self.read: dict[str, bool] = {}
        self.folders: dict[str, _Folder] = {}
        self.stopped = False


class _Folder:
    """What one env has done in one folder.

    Attributes:
        entries: The paths that it made, removed or renamed there, each with whether it was there before.
        is_own: The env made the folder.
        saw_changes: A listing has shown the env some of its own changes.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.entries: dict[str, bool] = {}
        self.is_own = self.is_listed = self.saw_changes = False

    def has_changed(self) -> bool:
        return any(os.path.lexists(path) != before for path, before in [*self.entries.items()])

    def holds_state(self) -> bool:
        # A scratch folder that the env has removed again holds nothing.
        return os.path.isdir(self.path) and (self.saw_changes or self.has_changed())


_records: dict[int, _Record] = {}  # By the `id` of each wrapper and env.
_entries = {"reset", "step"}  # The names that those methods have in a frame.
_forbidding = 0
_gc_lock = threading.RLock()  # Held in `_gc_paused`, so that no thread cuts it short and no fork keeps it.


@functools.cache
def watch_events() -> None:
    """Start to listen. Python cannot remove a hook, but it does nothing while no env is watched."""
    add_audit_hook(_hear, tuple(_EVENTS))
    if hasattr(os, "register_at_fork"):
        release = _gc_lock.release
        os.register_at_fork(before=_gc_lock.acquire, after_in_parent=release, after_in_child=release)
    # No event tells of these, so a socket that was connected earlier would go unseen.
    _report_calls(socket.socket, ("send", "sendall", "recv", "recv_into"), "used a socket")
    after_import("ssl", lambda ssl: _report_calls(ssl.SSLSocket, ("send", "read"), "used a socket"))
    after_import(
        "multiprocessing.connection",
        lambda module: _report_calls(module.Connection, ("recv", "recv_bytes"), "read from a process"),
    )


def watch_env(envs: list[Any], inner: Any, held: list[Any]) -> None:
    """Watch the innermost env `inner`. `envs` are it, its wrappers and what it adapts, and hold `held`."""
    watch_events()
    record = _Record(inner)
    for env in envs:
        with contextlib.suppress(TypeError):  # It takes no weak references.
            weakref.finalize(env, _records.pop, id(env), None).atexit = False
            _records[id(env)] = record
        methods = [getattr(type(env), name, None) for name in ("reset", "step")]
        _entries.update(each.__code__.co_name for each in methods if hasattr(each, "__code__"))  # type: ignore
    for value in () if any(shape_of(type(env)).hooks for env in envs) else held:
        _note_held(record, value)


def outside_state(env: Any) -> str | None:
    """Return what shows that an env has state outside itself, or None. `__snapshot__` answers for any."""
    record = _records.get(id(env))
    causes = [*record.causes.items()] if record else []
    return next((cause for cause, holds in causes if holds()), None)


@contextlib.contextmanager
def forbid_outside() -> Iterator[Callable[[Any], bool]]:
    """Make envs raise instead of acting on state outside them, as they must while steps are played again.

    Yields a function that tells whether an env was stopped, since it may have caught the error.
    """
    global _forbidding
    for record in [*_records.values()]:
        record.stopped = False
    _forbidding += 1
    try:
        yield lambda env: id(env) in _records and _records[id(env)].stopped
    finally:
        _forbidding -= 1


def _note_held(record: _Record, value: Any) -> None:
    cls = type(value)
    if cause := _channel_of(cls):
        if not _HARMLESS_PROGRAMS.search(str(getattr(value, "args", ""))):
            record.causes[cause] = _always
    elif issubclass(cls, getattr(sys.modules.get("sqlite3"), "Connection", ())):
        with contextlib.suppress(Exception):  # It is closed.
            record.causes["changed an SQLite database that it holds"] = _changes(value, value.total_changes)
    elif issubclass(cls, io.IOBase) and isinstance(getattr(value, "name", None), str):
        mode = str(getattr(value, "mode", ""))
        if mode.strip("bt") not in ("", "r") and os.path.isfile(value.name):
            record.written[os.path.abspath(value.name)] = True
            if mode[0] == "r":
                record.causes[f"holds {value.name} open to read and write"] = _always


@per_class
def _channel_of(cls: type) -> str | None:
    names = (name_of(base) for base in cls.__mro__)
    return next((_CHANNELS[name] for name in names if name in _CHANNELS), None)


def _changes(connection: Any, before: int) -> Callable[[], bool]:
    def changed() -> bool:
        try:
            return connection.total_changes != before
        except Exception:  # It was closed since, which hides the count.
            return True

    return changed


def _always() -> bool:
    return True


# Events.


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    # At the interpreter's very end, this module's names are None.
    if _records and event in _EVENTS:
        _report(_EVENTS[event], arguments, sys._getframe().f_back)


def _report_calls(cls: type, names: tuple[str, ...], cause: str) -> None:
    def note(record: _Record, *_: Any) -> None:
        _add(record, cause)

    def reporting(method: Any) -> Any:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if _records:
                _report(note, (), sys._getframe().f_back)
            return method(*arguments, **keywords)

        return call

    for name in names:
        setattr(cls, name, reporting(getattr(cls, name)))


def _report(note: Callable[..., None], arguments: tuple[Any, ...], frame: FrameType | None) -> None:
    if (frames := _frames_to_env(frame)) is None:
        return
    if _record_at(frames) or threading.get_ident() == threading.main_thread().ident:
        watched = _watched([frames])
    else:  # This may be a helper thread, for which an env is waiting.
        with _gc_paused() if sys.version_info[:2] == (3, 11) else contextlib.nullcontext():
            waiting = [each for each in sys._current_frames().values() if _module(each) == "threading"]
            watched = _watched([frames + more for more in map(_frames_to_env, waiting) if more])
    for record, stack in watched:
        with contextlib.suppress(OSError, TypeError, ValueError):  # The call itself will say what is wrong.
            note(record, stack, *arguments)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Keep the garbage collector off while other threads' frames are read.

    Python 3.11 makes frame objects on demand, and can start a collection halfway through.
    `sys._current_frames` then holds the interpreter's list of threads, and the whole process deadlocks if a
    thread starts or ends (CPython's issue 106883).
    """
    _gc_lock.acquire()  # Leaving a `with` allocates, and so could run finalisers that wait under this lock.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
        _gc_lock.release()


def _watched(stacks: list[list[FrameType]]) -> list[tuple[_Record, list[FrameType]]]:
    """Return the stacks that end in an env that does not save its own state, each with that env's record."""
    return [
        (record, stack)
        for stack in stacks
        if (record := _record_at(stack)) and not record.has_hooks and not _has_hooks(stack)
    ]


def _frames_to_env(frame: FrameType | None) -> list[FrameType] | None:
    """Return the stack up to the nearest `reset` or `step` of an env, or None if it is in harmless code."""
    frames = []
    while frame is not None:
        if _is_harmless(_module(frame)) or frame.f_code.co_name in _HARMLESS_FUNCTIONS:
            return None
        frames.append(frame)
        if _record_at(frames):
            break
        frame = frame.f_back
    return frames


def _record_at(frames: list[FrameType]) -> _Record | None:
    return _records.get(id(_self(frames[-1]))) if frames and frames[-1].f_code.co_name in _entries else None


def _has_hooks(stack: list[FrameType]) -> bool:
    """Tell whether the call came through an object that saves its own state, or a wrapper that does."""
    frames = [*stack]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    return any(hasattr(type(_self(frame)), "__snapshot__") for frame in frames)


def _self(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.lru_cache(4096)
def _is_harmless(module: str) -> bool:
    return bool(_HARMLESS.match(module))


def _add(record: _Record, cause: str, holds: Callable[[], bool] = _always, *, stop: bool = True) -> None:
    if len(record.causes) >= 16:  # Such as the scratch files of many steps, which are gone.
        record.causes = dict([each for each in record.causes.items() if each[1]()][:8])
    record.causes.setdefault(f"{cause} in `reset` or `step`", holds)
    if _forbidding and stop:
        record.stopped = True
        raise OutsideStateError(f"the env {cause}, which must not happen again while it is recovered")


def _started(record: _Record, stack: list[FrameType], *arguments: Any) -> None:
    command = next(
        (each for each in (*arguments[1:2], *arguments[:1]) if isinstance(each, list | tuple)), None
    )
    text = " ".join(map(str, command)) if command else str(arguments[0]) if arguments else "a fork"
    if not _HARMLESS_PROGRAMS.search(text):
        _add(record, f"started a process ({text[:80]})")


def _used_socket(record: _Record, stack: list[FrameType], _: Any, address: Any) -> None:
    _add(record, f"used a socket ({address})" if address else "used a socket")


def _opened(record: _Record, stack: list[FrameType], name: Any, mode: Any, flags: int) -> None:
    if isinstance(name, int) or (path := os.path.abspath(os.fsdecode(name))).startswith(("/dev/", "/proc/")):
        return
    writes = bool(flags & (os.O_WRONLY | os.O_RDWR))
    reads = not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
    if reads and flags & os.O_APPEND:  # Many logs are opened with "a+".
        reads = any(_READS.intersection(frame.f_code.co_names) for frame in stack)
    if flags & os.O_CREAT:
        _altered(record, path)
    _touched(record, path, reads=reads, writes=writes)


def _renamed(record: _Record, stack: list[FrameType], source: Any, target: Any, *folders: Any) -> None:
    _touched(record, os.path.abspath(os.fsdecode(target)), reads=False, writes=True)
    for name, within in zip((source, target), folders, strict=True):
        _altered(record, name, within)


def _made_folder(record: _Record, stack: list[FrameType], name: Any, mode: int, within: int) -> None:
    if within < 0 and not os.path.lexists(name):
        _folder(record, name).is_own = True
    _altered(record, name, within)


def _removed(record: _Record, stack: list[FrameType], name: Any, within: int) -> None:
    _altered(record, name, within)


def _linked(record: _Record, stack: list[FrameType], source: Any, target: Any, *folders: int) -> None:
    _altered(record, target, folders[-1])


def _altered(record: _Record, name: Any, within: int = -1) -> None:
    """Note that an entry is about to be made or removed. `within` is a folder's descriptor, or negative."""
    if within >= 0:
        name = os.path.join(os.readlink(f"/proc/self/fd/{within}"), os.fsdecode(name))
    path = os.path.abspath(os.fsdecode(name))
    folder = _folder(record, os.path.dirname(path))
    if path not in folder.entries:
        _make_room(folder.entries)
        folder.entries[path] = os.path.lexists(path)
    if folder.is_listed:
        _add_folder(record, folder, stop=False)


def _listed(record: _Record, stack: list[FrameType], name: Any) -> None:
    if isinstance(name, int):  # So `shutil.rmtree` lists what it removes.
        return
    folder = _folder(record, name or ".")
    folder.is_listed, folder.saw_changes = True, folder.saw_changes or folder.has_changed()
    folder.entries.clear()
    if folder.saw_changes:
        _add_folder(record, folder, stop=not folder.is_own)


def _folder(record: _Record, name: Any) -> _Folder:
    if (path := os.path.abspath(os.fsdecode(name))) not in record.folders:
        _make_room(record.folders)
        record.folders[path] = _Folder(path)
    return record.folders[path]


def _add_folder(record: _Record, folder: _Folder, *, stop: bool) -> None:
    _add(record, f"listed the folder {folder.path}, which it changed,", folder.holds_state, stop=stop)


def _make_room(paths: dict[str, Any]) -> None:
    if len(paths) >= _MAX_PATHS:
        del paths[next(iter(paths))]


def _touched(record: _Record, path: str, *, reads: bool, writes: bool) -> None:
    for paths, wanted in ((record.read, reads), (record.written, writes)):
        if wanted and path not in paths:
            _make_room(paths)
            paths[path] = os.path.exists(path)
    if path in record.read and path in record.written:
        # A scratch file that the env has removed again holds nothing.
        exists = functools.partial(os.path.isfile, path)
        _add(record, f"read back {path}, which it wrote,", exists, stop=record.written[path] and exists())


def _connected(record: _Record, stack: list[FrameType], database: Any) -> None:
    """Note an SQLite file. No event shows its statements, so the calling code must tell a log or a table."""
    if not (name := os.fsdecode(database)) or re.search(":memory:|mode=memory", name):
        return
    path = os.path.abspath(name.removeprefix("file:").partition("?")[0])
    texts = [each for frame in stack for each in frame.f_code.co_consts if type(each) is str]
    reads, writes = (any(map(pattern.search, texts)) for pattern in (_SQL_READ, _SQL_WRITE))
    _touched(record, path, reads=reads, writes=writes)
    if not writes:  # Its statements may be elsewhere.
        before = _stamp(path)
        cause = f"used the SQLite database {path}, which has changed,"
        _add(
            record, cause, lambda: _stamp(path) not in (before, []), stop=not reads and "mode=ro" not in name
        )


def _stamp(path: str) -> list[Any]:
    """Return what changes with an SQLite file. Opening it here would drop this process's locks on it."""
    found = []
    for each in (path, f"{path}-wal"):
        with contextlib.suppress(OSError):
            if (status := os.stat(each)).st_size:
                found.append((status.st_mtime_ns, status.st_size))
    return found


_EVENTS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.forkpty"), _started),
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), _used_socket),
    "open": _opened,
    **dict.fromkeys(("os.listdir", "os.scandir"), _listed),
    **dict.fromkeys(("os.remove", "os.rmdir"), _removed),
    **dict.fromkeys(("os.link", "os.symlink"), _linked),
    "os.mkdir": _made_folder,
    "os.rename": _renamed,
    "sqlite3.connect": _connected,
}
