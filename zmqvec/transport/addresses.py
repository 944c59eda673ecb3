"""Addresses as people type them, and as ZeroMQ needs them."""

from __future__ import annotations

import ipaddress
import re
import socket
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace

from zmqvec.errors import RefusedError

DEFAULT_PORT = 5555
_MAX_IPC_BYTES = 107
_HOST = re.compile(r"[\w.-]+")


@dataclass(frozen=True)
class Address:
    """A host and port, or with `path` a Unix socket."""

    host: str = ""
    port: int = DEFAULT_PORT
    path: str | None = None

    def __str__(self) -> str:
        if self.path is not None:
            return f"ipc://{self.path}"
        return f"tcp://[{self.host}]:{self.port}" if self.ipv6 else f"tcp://{self.host}:{self.port}"

    @property
    def ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_name(self) -> bool:
        """Tell whether it must be looked up."""
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            return self.path is None
        return False

    @property
    def is_local(self) -> bool:
        """Tell whether only this machine can reach a resolved address."""
        return self.path is not None or ipaddress.ip_address(self.host).is_loopback


def parse(text: str, *, bind: bool = False) -> Address:
    """Read `host`, `host:port`, `tcp://host:port`, `[::1]:port`, `::1`, a bare port or `ipc://path`.

    For binding, the host `*` means every interface, and the port 0 or `*` any free one.
    """
    if not isinstance(text, str):
        raise TypeError(f"an address must be a string such as 'host:5555', got {text!r}")

    def invalid(reason: str) -> ValueError:
        return ValueError(
            f"invalid address {text!r}: {reason}. Write host, host:port, [::1]:port or ipc://path"
        )

    scheme, separator, rest = text.strip().rpartition("://")
    if scheme.lower() == "ipc":
        if not 0 < len(rest.encode()) <= _MAX_IPC_BYTES:
            raise invalid(f"an ipc path has 1 to {_MAX_IPC_BYTES} bytes")
        return Address(path=rest)
    if separator and scheme.lower() != "tcp":
        raise invalid("the scheme must be tcp or ipc")
    host, port = _split(rest.removesuffix("/"))
    if bind and port == "*":
        port = "0"
    if not (port.isascii() and port.isdigit() and (0 if bind else 1) <= int(port) <= 65535):
        raise invalid("the port must be a number from 1 to 65535")
    if host in ("*", "0.0.0.0", "::"):
        # A worker logs the wildcard that it bound, and people paste that into a client on the same machine.
        wildcard, loopback = ("::", "::1") if host == "::" else ("0.0.0.0", "127.0.0.1")
        host = wildcard if bind else loopback
    elif ":" in host:
        try:
            host = str(ipaddress.IPv6Address(host))
        except ValueError:
            raise invalid(f"{host!r} is not an IPv6 address") from None
    elif not _HOST.fullmatch(host):
        raise invalid("the host is missing or holds a character that no host name has")
    return Address(host, int(port))


def _split(text: str) -> tuple[str, str]:
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", text):
        return bracketed[1], str(DEFAULT_PORT) if bracketed[2] is None else bracketed[2]
    if re.fullmatch(r":?\d+", text):
        return "127.0.0.1", text.removeprefix(":")
    if text.count(":") == 1:
        host, port = text.split(":")
        return host.strip(), port.strip()
    return text, str(DEFAULT_PORT)


def parse_list(addresses: str | Iterable[str]) -> list[Address]:
    """Read addresses that are separated by commas, or given one by one."""
    texts = [addresses] if isinstance(addresses, str) else addresses
    return [parse(part) for text in texts for part in re.split(r"[,\n]", text) if part.strip()]


def need_unix(what: str) -> None:
    """Raise RefusedError on Windows, which lacks the Unix sockets that `what` needs."""
    if sys.platform == "win32":
        raise RefusedError(
            f"{what} does not work on Windows. What does: `zmqvec serve` on Linux, in WSL or in Docker, with "
            "connect('host:port') or `zmqvec run --workers host:port` here; or make_vec(..., processes=0)"
        )


def resolve(address: Address, *, both_families: bool = False) -> list[Address]:
    """Return the numeric addresses of a name, sorted. Raises OSError if it has none.

    A host with addresses of both families is one machine, so only its IPv4 ones count unless asked.
    """
    if address.path is not None:
        need_unix("An ipc:// address")
        return [address]
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"invalid host name: {error}") from error
    hosts = sorted(
        {ipaddress.ip_address(entry[4][0]) for entry in found}, key=lambda ip: (ip.version, int(ip))
    )
    return [replace(address, host=str(ip)) for ip in hosts if both_families or ip.version == hosts[0].version]
