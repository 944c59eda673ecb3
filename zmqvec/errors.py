"""The errors that zmqvec raises. A caller's own mistake raises ValueError, TypeError or Gymnasium's error."""

from __future__ import annotations

import builtins
import functools
import multiprocessing
from collections.abc import Iterable
from typing import Any

__all__ = [
    "EnvError",
    "ProtocolError",
    "RefusedError",
    "WorkerLostError",
    "WorkerTimeoutError",
    "ZmqVecError",
]


class ZmqVecError(RuntimeError):
    """The base of every failure of a worker, an env or the link to them.

    Attributes:
        worker: The worker's address, if one is to blame.
        env_ids: The envs concerned, as indices into the whole vector.
    """

    def __init__(self, message: str, *, worker: str | None = None, env_ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.worker = worker
        self.env_ids = tuple(env_ids)


class EnvError(ZmqVecError):
    """An env raised an exception.

    It is also an instance of the remote exception's class where that is known here, so `except ValueError`
    catches an env's ValueError as it does with Gymnasium's vector envs.

    Attributes:
        remote_type: The name of the exception's class.
        remote_traceback: Its traceback, as text.
    """

    remote_type = ""
    remote_traceback = ""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError, as a second base, would show the message's repr.

    def __reduce__(self) -> tuple[Any, ...]:
        return env_error, (self.args[0], type(self).__bases__[1:]), self.__dict__


class WorkerTimeoutError(ZmqVecError, TimeoutError, multiprocessing.TimeoutError):
    """A deadline passed with no reply."""


class WorkerLostError(ZmqVecError):
    """A worker cannot be reached, or no longer has the batch."""


class RefusedError(ZmqVecError):
    """A worker will not do this: a key, a limit, an unknown env or something not allowed."""


class ProtocolError(ZmqVecError):
    """A peer sent something that the wire protocol does not allow."""


def env_error(message: str, bases: Iterable[object]) -> EnvError:
    """Return an EnvError that is also the first usable one of `bases`: classes, or names of built-ins."""
    for base in bases:
        cls = getattr(builtins, base, None) if isinstance(base, str) else base
        # A StopIteration would silently end the caller's loop.
        if isinstance(cls, type) and issubclass(cls, Exception) and not issubclass(cls, StopIteration):
            try:
                blend = _blend(cls)  # type: ignore[arg-type]
                error = blend.__new__(blend)
            except TypeError:
                continue  # Its layout or constructor does not combine with ours.
            error.args, error.worker, error.env_ids = (message,), None, ()
            return error
    return EnvError(message)


@functools.lru_cache(maxsize=128)
def _blend(base: type) -> type[EnvError]:
    return type("EnvError", (EnvError, base), {"__module__": __name__})


def printable(text: object, limit: int = 2000, *, lines: bool = False) -> str:
    """Return a peer's text cut to `limit`, with control characters escaped; `lines` keeps line breaks."""
    whole = text if isinstance(text, str) else repr(text)
    cut = whole if len(whole) <= limit else f"{whole[: limit // 2]} ... {whole[-limit // 2 :]}"
    if cut.isprintable():
        return cut
    return "".join(c if c.isprintable() or (lines and c == "\n") else ascii(c)[1:-1] for c in cut)
