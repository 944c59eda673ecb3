"""Running short of descriptors or memory: noticing it, and saying what to do about it."""

from __future__ import annotations

import contextlib
import errno
import socket
import sys
from collections.abc import Iterator

import zmq

from zmqvec.errors import ZmqVecError

if sys.platform != "win32":
    import resource  # Now, since an import needs a descriptor.

SYSTEM_ERRORS = (OSError, MemoryError, zmq.ZMQError)


def explain(error: BaseException) -> str:
    """Return what went wrong and, if this process ran short of something, the way out."""
    number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    if number == errno.EMFILE:
        return (
            f"no file descriptor is free{_limit()}. Close some files, or raise the limit with `ulimit -n`: "
            "a client needs 4 to 8 descriptors for each worker, and a worker up to 7 for each runner"
        )
    if number == errno.ENFILE:
        return "the system has no free file descriptor. Close some files, or raise fs.file-max"
    if number in (errno.ENOMEM, errno.ENOBUFS):
        return "memory ran out. Use fewer envs or smaller batches, or allow the process more memory"
    if number == errno.EAGAIN:
        return "no more processes can be started. End some, or raise the limit with `ulimit -u`"
    return str(error) or repr(error)


def _limit() -> str:
    if sys.platform == "win32":
        return ""
    return f", of the limit of {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}"


@contextlib.contextmanager
def explained(kind: type[Exception], what: str) -> Iterator[None]:
    """Raise `kind` in place of an error that comes straight from the system. `what` starts its message."""
    try:
        yield
    except SYSTEM_ERRORS as error:
        if isinstance(error, ZmqVecError) or (isinstance(error, OSError) and error.errno is None):
            raise  # It was put into words already.
        raise kind(f"{what}: {explain(error)}") from error


def require_descriptors(count: int) -> None:
    """Raise OSError unless that many descriptors are free."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.socket())


def own_trouble() -> str | None:
    """Tell why this process could make no connection now. ZeroMQ only keeps trying, in silence."""
    try:
        require_descriptors(4)
    except OSError as error:
        return f"in this process, {explain(error)}"
    return None
