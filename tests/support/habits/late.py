"""Imported only by an env that is already running."""

from tests.support.habits import config

config.REGISTRY["late"] = 7
CALLS = []


def count():
    CALLS.append(0)
    return len(CALLS)
