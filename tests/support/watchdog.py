"""A pytest plugin that ends the run, with every thread's stack, when a test outlives its timeout.

pytest-timeout sends one signal. That stops no hang in native code, none where the client holds signals back,
and no second one in the clean-up. It also stops timing a test that has failed.
"""

import faulthandler
import os

import pytest

_STDERR, _SECONDS = pytest.StashKey[int](), pytest.StashKey[float]()
_PATIENCE = 1.5  # Times the test's timeout, so that the signal comes first.


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(2)  # While a test runs, pytest captures descriptor 2.


def _watch(item):
    faulthandler.dump_traceback_later(item.stash[_SECONDS], exit=True, file=item.config.stash[_STDERR])


def pytest_timeout_set_timer(item, settings):
    item.stash[_SECONDS] = settings.timeout * _PATIENCE
    _watch(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    if _SECONDS in item.stash:
        _watch(item)


def pytest_timeout_cancel_timer():
    faulthandler.cancel_dump_traceback_later()
