"""The revision of a simulator as one runner imported it: text that differs when the code does.

Installed code counts by its package's version, and other code by a hash of its source. Nothing that differs
between machines, such as a path or a line ending, goes into it.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time
from pathlib import Path

import gymnasium as gym

from zmqvec.envs.factories import Target, latest_id, resolve

_INSTALLED = {"site-packages", "dist-packages"}
_NOT_SIMULATORS = {"zmqvec", *sys.stdlib_module_names}
_CLOCK_REALTIME_COARSE = 5  # Linux's number. Python has no name for it.


class Revision:
    """Make one before any env code is imported, and keep it for as long as the envs.

    Args:
        given: The operator's revision, which wins.
        script: The `source_hash` of the script that defines the env's factory, if a runner cannot import it.
    """

    def __init__(self, given: str | None, script: str | None) -> None:
        self.text, self._script = given, script
        self._loaded_before, self._since = set(sys.modules), file_time()

    def learn(self, target: Target) -> None:
        """Work out `text`, once the envs have been built from `target`."""
        if self.text is not None:
            return
        imported = [name for name in [*sys.modules] if name not in self._loaded_before]
        files = {file for file in map(_file_of, imported) if file and _INSTALLED.isdisjoint(file.parts)}
        module, version = _defining_module(target), None
        if own := _file_of(module):
            files.add(own)  # Also if it is installed, since a package in development keeps its version.
            version = None if _INSTALLED.isdisjoint(own.parts) else _version(module.partition(".")[0])
        # The hash of a file that changed while the envs were being built may not be of the code that runs.
        # Files elsewhere may be new because a library generates them.
        nearby = [file for file in files if own and file.is_relative_to(own.parent)]
        doubt = ", edited during the start" if any(map(self._just_changed, nearby)) else ""
        hashes = sorted(filter(None, [self._script, *map(source_hash, files)]))
        digest = hashlib.sha256("".join(hashes).encode()).hexdigest()[:10]
        self.text = f"{version or 'source'} {digest}{doubt}"

    def _just_changed(self, file: Path) -> bool:
        try:
            return self._since <= file.stat().st_ctime <= time.time()
        except OSError:
            return False


def file_time() -> float:
    """Return the earliest time that a file written from now on can bear.

    Linux stamps files by a clock that lags behind `time.time()` by some milliseconds.
    """
    if sys.platform == "linux":
        return time.clock_gettime(_CLOCK_REALTIME_COARSE)
    return time.time()


def source_hash(file: str | os.PathLike[str]) -> str | None:
    """Return a hash of a Python file, or None if it is compiled code or cannot be read."""
    try:
        source = Path(file).read_bytes() if Path(file).suffix == ".py" else None
    except OSError:
        return None
    return None if source is None else hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def factory_module(factory: object) -> str:
    """Return the name of the module that defines a callable, or what it is a `functools.partial` of."""
    return str(getattr(getattr(factory, "func", factory), "__module__", ""))


def _defining_module(target: Target) -> str:
    if isinstance(target, str) and (source := target.rpartition(":")[0]).endswith(".py"):
        return Path(source).stem  # Resolving it again would fail if the env has changed the current folder.
    entry = resolve(target)
    if isinstance(entry, str):
        spec = gym.spec(latest_id(entry))
        entry = spec.entry_point or spec.vector_entry_point or ""
    return entry.partition(":")[0] if isinstance(entry, str) else factory_module(entry)


def _file_of(module: str) -> Path | None:
    if module.partition(".")[0] in _NOT_SIMULATORS:
        return None
    try:  # A lazy module would run code for any other way of asking.
        file = object.__getattribute__(sys.modules[module], "__dict__")["__file__"]
    except (AttributeError, KeyError):
        return None
    return Path(file) if isinstance(file, str) else None


def _version(package: str) -> str | None:
    """Return the name and version of the distribution that installed a top-level package."""
    if package == "gymnasium":
        return f"gymnasium {gym.__version__}"  # It was imported when the worker started.
    import importlib.metadata  # It is large, and only a shared worker's runners come here.

    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        # This reads every distribution, so it is only for those that have another name than their package.
        names = sorted(importlib.metadata.packages_distributions().get(package, []))
        return f"{names[0]} {importlib.metadata.version(names[0])}" if names else None
