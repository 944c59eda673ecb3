"""With this folder on PYTHONPATH, a Python on Linux lacks what macOS lacks, and has three of its hazards.

A fork without exec is an error. A socket that its sender closed before it was received arrives dead. A Unix
socket's buffer is 8 KB, and a full one gives ENOBUFS. C libraries, libzmq among them, are not affected.
"""

import contextlib
import errno
import importlib
import mmap
import os
import select
import socket
import sys
import sysconfig

LINUX_ONLY = {
    os: ("eventfd", "EFD_", "memfd_", "MFD_", "sched_", "SCHED_", "pidfd_", "pipe2", "O_TMPFILE"),
    select: ("epoll", "EPOLL"),
    socket: ("SO_PEERCRED", "TCP_CONGESTION", "MSG_CMSG_CLOEXEC"),
    mmap: ("MADV_REMOVE",),
}


def refuse(event, arguments):
    if event == "os.fork" and "ALLOW_FORK" not in os.environ:
        raise SystemError("a fork without exec")
    if event == "ctypes.dlsym" and arguments[1] in ("prctl", "memfd_create", "eventfd", "syscall"):
        raise AttributeError(arguments[1])
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(errno.ENOENT, "no such file", arguments[0])
    if event in ("socket.bind", "socket.connect") and arguments[1][:1] in ("\0", b"\0"):
        raise SystemError("an abstract socket")


def sending(send):
    def patched(sock, *arguments):
        if sock.family != socket.AF_UNIX:
            return send(sock, *arguments)
        blocking = sock.getblocking()
        sock.setblocking(False)
        try:
            return send(sock, *arguments)
        except BlockingIOError:
            raise OSError(errno.ENOBUFS, "no buffer space") from None
        finally:
            sock.setblocking(blocking)

    return patched


def setsockopt(sock, level, option, value, real=socket.socket.setsockopt):
    if (sock.family, level, option) == (socket.AF_UNIX, socket.SOL_SOCKET, socket.SO_SNDBUF):
        real(sock, level, option, 4096)  # Linux doubles it.
        raise OSError(errno.ENOBUFS, "no buffer space")
    real(sock, level, option, value)


def recvmsg(sock, *arguments, real=socket.socket.recvmsg, peer_option=socket.SO_PEERCRED):
    """A socket comes from a process's parent, or from the process that made it."""
    received = real(sock, *arguments)
    for fd in (fd for _, _, packed in received[1] for fd in memoryview(packed).cast("i")):
        if (name := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
            with socket.socket(fileno=os.dup(fd)) as arrived:
                maker = arrived.getsockopt(socket.SOL_SOCKET, peer_option)
                if name not in files_of(os.getppid()) and name not in files_of(maker):
                    arrived.shutdown(socket.SHUT_RD)
    return received


def files_of(pid):
    for entry in list(os.scandir(f"/proc/{pid}/fd")):
        with contextlib.suppress(OSError):
            yield os.readlink(entry)


for module, prefixes in LINUX_ONLY.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
importlib.reload(socket.selectors)  # It chose epoll when `socket` imported it.
socket.socket.send, socket.socket.sendmsg = sending(socket.socket.send), sending(socket.socket.sendmsg)
socket.socket.setsockopt, socket.socket.recvmsg = setsockopt, recvmsg
# These load what was built for the real platform.
sysconfig.get_config_vars()
importlib.import_module("numpy")
sys.platform = "darwin"
sys.addaudithook(refuse)
