"""The web server. Its handlers answer from memory, and nothing that they do changes a worker."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from zmqvec.runner.processes import raise_descriptor_limit
from zmqvec.transport.addresses import Address
from zmqvec.transport.keys import ClientKeys
from zmqvec.watch.gallery import Gallery
from zmqvec.watch.history import SPANS
from zmqvec.watch.hosts import Hosts
from zmqvec.watch.polling import Poller
from zmqvec.watch.pool import Pool
from zmqvec.watch.view import pool_view

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types required, the browser itself refuses to make markup out of a string.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def serve_page(
    named: list[Address],
    keys: ClientKeys | None,
    host: str,
    port: int,
    token: str,
    say: Callable[[str], None],
) -> None:
    """Serve those who have the `token` until Ctrl-C or SIGTERM, and `say` where."""
    if sys.platform != "win32":
        raise_descriptor_limit()  # Each silent worker holds a few, and browsers must still get theirs.
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise OSError(f"cannot serve on {host}, port {port}: {error}. Change --port or --host") from error
    bound, port = listener.getsockname()[:2]
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, host)
    lines = [
        f"The page is at http://{f'[{reachable}]' if ':' in reachable else reachable}:{port}/?token={token}"
    ]
    if not Address(bound).is_local:
        lines.append(f"It listens on {bound} without TLS, so the network between can read its token.")
    application = _application(_Page(named, keys), Hosts(host, bound), token)
    web.run_app(application, sock=listener, print=lambda _: say("\n".join(lines)), shutdown_timeout=1)


class _Page:
    def __init__(self, named: list[Address], keys: ClientKeys | None) -> None:
        self._pool = Pool()
        self._poller, self._gallery = Poller(self._pool, named, keys), Gallery(self._pool, keys)

    async def polling(self, _: web.Application) -> AsyncIterator[None]:
        task = self._task = asyncio.create_task(self._poll())
        yield
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    async def _poll(self) -> None:
        """Ask at the start of each second and sample in its middle, so that each second has one point."""
        while True:
            self._poller.collect()
            self._poller.ask(time.monotonic())
            await asyncio.sleep(1 - (time.monotonic() + 0.5) % 1)
            self._poller.collect()
            self._pool.sample(time.monotonic())
            self._gallery.forget_unwatched(time.monotonic())
            await asyncio.sleep(0.5)

    async def pool(self, request: web.Request) -> web.Response:
        if self._task.done():
            self._task.result()  # Raise what ended the polling, rather than show old figures as live.
        query = request.query
        if (span := query.get("span", str(SPANS[0]))) not in map(str, SPANS):
            raise web.HTTPBadRequest(text=f"span must be one of {', '.join(map(str, SPANS))}\n")
        view = pool_view(self._pool, time.monotonic(), int(span), query.get("client"), query.get("worker"))
        return web.json_response(view)

    async def pictures(self, request: web.Request) -> web.Response:
        return web.json_response(self._gallery.look(request.query.get("client", ""), time.monotonic()))


def _application(page: _Page, hosts: Hosts, token: str) -> web.Application:
    application = web.Application(middlewares=[_guard(hosts, token)])
    application.cleanup_ctx.append(page.polling)
    application.on_response_prepare.append(_add_headers)
    application.router.add_get("/api/pool", page.pool)
    application.router.add_get("/api/pictures", page.pictures)
    for path in _STATIC.iterdir():
        if path.name == "index.html":
            body = path.read_bytes().replace(b"TOKEN/", f"{token}/".encode())
            application.router.add_get("/", _file(body, path.suffix))
        elif path.suffix in _TYPES:
            # A module's imports keep its folder, but not its query.
            application.router.add_get("/{token}/" + path.name, _file(path.read_bytes(), path.suffix))
    return application


def _file(body: bytes, suffix: str) -> Handler:
    async def handler(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=_TYPES[suffix], charset="utf-8")

    return handler


def _guard(hosts: Hosts, token: str) -> Middleware:
    """The token is in every URL. A cookie would also go to other users' servers on this host."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not hosts.allow(request.headers.get("Host", "")):
            raise web.HTTPMisdirectedRequest(
                text="This page is not served under that name. Open it at the address that `zmqvec watch` "
                "printed, or start that with --host NAME.\n"
            )
        given = request.match_info.get("token") or request.query.get("token", "")
        if not (given.isascii() and hmac.compare_digest(given, token)):
            raise web.HTTPForbidden(
                text="This page needs its token. Open the whole address that `zmqvec watch` printed, which "
                "ends in ?token=...\n"
            )
        # Another site may link to the page. It could not read these replies, but could make envs render.
        if request.path.startswith("/api/") and request.headers.get("Sec-Fetch-Site", "").endswith("-site"):
            raise web.HTTPForbidden(text="Only the page itself may ask for this.\n")
        return await handler(request)

    return guard


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
