"""Which user of this machine is at the other end of a connection."""

from __future__ import annotations

import atexit
import contextlib
import functools
import ipaddress
import os
import socket
import struct
import sys
import threading

End = tuple[bytes, int]  # A packed IP address and a port.

# Linux's sock_diag(7): a request for one TCP socket, and the start of its answer.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHHII BBxxI 4s16s16sIq")
_ANSWER = struct.Struct("=4xH10x 4x4s44x 12xII")

_kernel_lock = threading.Lock()  # The metrics' threads ask too.


@functools.cache
def kernel_socket() -> socket.socket | None:
    """Call it early. It stays open, so that a worker that is out of descriptors still knows its user."""
    with contextlib.suppress(AttributeError, OSError):
        kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
        kernel.setblocking(False)  # An answer is there when `send` returns.
        atexit.register(kernel.close)
        return kernel
    return None


def is_own_user(connection: socket.socket) -> bool:
    """Tell whether this process's user owns the peer's socket. False if that cannot be told."""
    try:
        if connection.family == socket.AF_UNIX:
            _, user, _ = struct.unpack(
                "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            )
            return bool(user == os.geteuid())
        theirs, ours = _end(connection.getpeername()), _end(connection.getsockname())
    except OSError:  # The peer has gone.
        return False
    for find in (ask_kernel, read_proc, search_processes):
        with contextlib.suppress(OSError, ImportError):
            return find(theirs, ours) == os.geteuid()
    return False


def _end(address: tuple[str, int]) -> End:
    """An IPv6 socket shows an IPv4 connection with mapped addresses, which its peer's socket may not."""
    ip = ipaddress.ip_address(address[0])
    return (getattr(ip, "ipv4_mapped", None) or ip).packed, address[1]


# Each of the next three returns the owner of the TCP socket with these two ends, or None if it has none. It
# raises where it does not work. A socket that was closed has no inode, and Linux shows it as root's.


def ask_kernel(local: End, remote: End) -> int | None:
    """Linux looks this up in constant time, however many sockets there are."""
    if not (kernel := kernel_socket()):
        raise OSError("no sock_diag")
    family = socket.AF_INET if len(local[0]) == 4 else socket.AF_INET6
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0
    ports = struct.pack("!HH", local[1], remote[1])
    wanted = ports, local[0], remote[0], 0, -1  # Any interface and cookie.
    with _kernel_lock:
        kernel.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, 0xFFFFFFFF, *wanted))
        kind, found, user, inode = _ANSWER.unpack_from(kernel.recv(8192).ljust(_ANSWER.size))
    if kind != _SOCK_DIAG_BY_FAMILY:
        raise OSError("no such socket, or a kernel without the module tcp_diag")
    # Without such a connection, the kernel answers with whatever listens on its port.
    return user if inode and found == ports else None


def read_proc(local: End, remote: End) -> int | None:
    """For a Linux without sock_diag, as in some sandboxes."""

    def end(text: str) -> End:
        words, port = text.split(":")
        packed = b"".join(
            int(words[n : n + 8], 16).to_bytes(4, sys.byteorder) for n in range(0, len(words), 8)
        )
        return _end((str(ipaddress.ip_address(packed)), int(port, 16)))

    for path in ["/proc/net/tcp", *filter(os.path.exists, ["/proc/net/tcp6"])]:
        with open(path) as table:
            for row in map(str.split, table):
                if row[1].endswith(f":{local[1]:04X}") and (end(row[1]), end(row[2])) == (local, remote):
                    return int(row[7]) if int(row[9]) else None
    return None


def search_processes(local: End, remote: End) -> int | None:
    """macOS shows a user only the sockets of that user's own processes, so this finds no other owner."""
    import psutil  # type: ignore[import-untyped]

    for pid in reversed(psutil.pids()):  # A client is most often among the newest.
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).uids().effective == os.geteuid():
                for each in process.net_connections("tcp"):
                    if each.raddr and (_end(each.laddr), _end(each.raddr)) == (local, remote):
                        return os.geteuid()
    return None
