"""Which Host headers the page answers.

Any web site can point a name of its own at 127.0.0.1, and its scripts could then read this page as their own
("DNS rebinding"). Such a request carries that name, so names are what must be checked. The port is not: a
container's published port, or an ssh tunnel's, differs from the one that is listened on.
"""

from __future__ import annotations

import ipaddress
import re
import socket

_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?")


class Hosts:
    """Args:
    named: The host as the user gave it, a name or an address.
    bound: The address that is listened on.
    """

    def __init__(self, named: str, bound: str) -> None:
        self._bound = ipaddress.ip_address(bound)
        self._names = {"localhost", named.lower()}
        if self._bound.is_unspecified:
            self._names.add(socket.gethostname().lower())

    def allow(self, header: str) -> bool:
        if not (parts := _HEADER.fullmatch(header.lower())):
            return False
        host = parts[1] or parts[2]
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host in self._names
        # On every interface, as in a container, the address that the browser used cannot be known here.
        return address.is_loopback or address == self._bound or self._bound.is_unspecified
