"""The release as a contender: the same opener, actions and timed loop, in a host that imports the release."""

import contextlib
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from benchmarks.hosts import Opener
from tests.support import release


def name_of(contender: str) -> str:
    """Return the name of a contender's released twin."""
    return f"release-{contender}"


def with_twins(openers: Mapping[str, Opener]) -> dict[str, Opener]:
    """Follow each contender with a twin, whose client, workers and runners are all the release's."""
    paired = {}
    for name, opener in openers.items():
        paired[name] = opener
        # Unpickling an opener can import zmqvec, so it stays pickled until its host has chosen the release.
        paired[name_of(name)] = partial(_open, pickle.dumps(opener))
    return paired


def _open(opener: bytes) -> contextlib.AbstractContextManager[Callable[..., Any]]:
    release.enter()
    return pickle.loads(opener)()
