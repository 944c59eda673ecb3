"""The list of checks, which the modules in `checks` fill."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from zmqvec.conformance.probe import Probe

Body = Callable[[Probe], None]


@dataclass(frozen=True)
class Check:
    name: str
    section: str
    features: tuple[str, ...]
    body: Body


CHECKS: list[Check] = []


def check(section: str, *features: str) -> Callable[[Body], Body]:
    """Register a check of a section of the protocol, for workers that list all of `features`."""

    def register(body: Body) -> Body:
        CHECKS.append(Check(body.__name__, section, features, body))
        return body

    return register
