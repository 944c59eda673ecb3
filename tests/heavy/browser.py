"""The system's Chromium, headless, and kept from reaching anything but loopback."""

import contextlib

from tests.support.tools import need_module, need_program

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--no-proxy-server",
    # No name is looked up. A test of DNS rebinding gets `rebound.test`.
    "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    need_module("playwright")
    from playwright.sync_api import sync_playwright

    program = need_program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser,
    ):
        yield browser
