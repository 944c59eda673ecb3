"""Where clients on the same host present their one-time tokens, to be put through to their runners."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from zmqvec.transport.poller import Poller
from zmqvec.transport.unix_connection import CONTROL, UnixConnection, listen
from zmqvec.worker.peer_user import is_own_user

_TOKEN_SECONDS = 5.0
_MAX_VISITORS = 512


class AttachListener:
    """Accepts the clients on this host that want to reach a runner directly.

    Args:
        on_attach: Gets a visitor's message and the descriptor of its socket, to pass on.
        own_user_only: Turn away other users' processes.
    """

    def __init__(
        self, poller: Poller, on_attach: Callable[[dict[str, Any], int], None], *, own_user_only: bool
    ) -> None:
        self._poller, self._on_attach, self._own_user_only = poller, on_attach, own_user_only
        self._name = f"zmqvec-{os.urandom(16).hex()}"
        self._listener = listen(self._name)
        self._visitors: dict[UnixConnection, float] = {}
        self._paused = False
        poller.add(self._listener.fileno(), self._accept)

    def offer(self, token: bytes) -> dict[str, Any]:
        return {"socket": self._name, "token": token}

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError:  # The visitor waits in the backlog, and would wake us again at once.
            self._paused = True
            self._poller.remove(self._listener.fileno())
            return
        if len(self._visitors) >= _MAX_VISITORS or (self._own_user_only and not is_own_user(sock)):
            sock.close()
            return
        link = UnixConnection(sock, 0)
        self._visitors[link] = time.monotonic() + _TOKEN_SECONDS
        link.watch(self._poller, partial(self._read, link))

    def _read(self, link: UnixConnection) -> None:
        try:
            if link.closed or not (messages := link.receive()):
                return
            if messages[0][0] == CONTROL:
                self._on_attach(messages[0][1], link.socket.fileno())
        except (EOFError, OSError, MemoryError):
            pass  # Its batch goes on through the worker.
        self._dismiss(link)

    def _dismiss(self, link: UnixConnection) -> None:
        del self._visitors[link]
        link.close()

    def tick(self, now: float) -> None:
        if self._paused:
            self._poller.add(self._listener.fileno(), self._accept)
            self._paused = False
        for link in [link for link, deadline in self._visitors.items() if deadline < now]:
            self._dismiss(link)

    def close(self) -> None:
        self.tick(float("inf"))
        self._poller.remove(self._listener.fileno())
        self._listener.close()
