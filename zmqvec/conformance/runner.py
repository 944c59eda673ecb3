"""Runs the checks one after another, each on connections of its own."""

from __future__ import annotations

import fnmatch
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import zmq

import zmqvec.conformance.checks  # noqa: F401
from zmqvec.conformance.checks.hello import describes_the_worker
from zmqvec.conformance.probe import CHECKS, Check, Probe, Target
from zmqvec.conformance.verdicts import Failure, NoReply, Skip
from zmqvec.errors import WorkerLostError, printable
from zmqvec.transport import addresses
from zmqvec.transport.keys import Folder, client_keys

_MAX_SILENCES = 3
_HELLO = Check("hello_describes_the_worker", "5.1", (), describes_the_worker)


@dataclass(frozen=True)
class Result:
    """One check's outcome. Its texts are safe to print.

    Attributes:
        section: The section of the protocol that was tested, or for a failure the one that was broken.
        expected, received: Only for a failure.
        reason: Only for a skip.
    """

    name: str
    section: str
    status: Literal["passed", "failed", "skipped"]
    expected: str | None = None
    received: str | None = None
    reason: str | None = None


def run_checks(
    address: str,
    *,
    env: str | None = None,
    keys: Folder | None = None,
    timeout: float = 30.0,
    only: Sequence[str] = (),
) -> Iterator[Result]:
    """Test the worker at `address`, and yield each result as it is known.

    Args:
        env: The name in the worker's catalog to test with; by default the first.
        timeout: Seconds to wait for each reply. After three checks that got none, the rest are skipped.
        only: Shell patterns for the names of the checks to run. The check of `hello` always runs.

    Raises:
        ValueError: An argument is wrong.
        ZmqVecError: The keys cannot be read, or the worker does not answer at all.
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"the timeout must be a number of seconds above 0, got {timeout}")
    checks = _select(only)
    parsed = addresses.parse(address)
    try:
        resolved = addresses.resolve(parsed)[0]
    except OSError as error:
        raise WorkerLostError(f"cannot find the host of {parsed}: {error}", worker=str(parsed)) from error
    with zmq.Context() as context:
        target = Target(context, resolved, client_keys(keys), timeout)
        first, silent = _run(_HELLO, target)
        if silent:
            advice = "Is a worker listening there, and does it need these keys or other ones (--keys)?"
            message = f"no reply to hello from {parsed}: {first.received}. {advice}"
            raise WorkerLostError(message, worker=str(parsed))
        stopped = "the reply to hello is not usable" if first.status == "failed" else None
        if not stopped:
            target.entry = _entry(target, env)
        yield first
        silences = 0
        for check in checks:
            lacking = [name for name in check.features if name not in target.hello.get("features", ())]
            if stopped or lacking:
                reason = stopped or f"the worker does not list {lacking[0]}"
                yield Result(check.name, check.section, "skipped", reason=reason)
                continue
            result, silent = _run(check, target)
            if result.status == "failed" and not silent and _learns_of_vectors(target):
                result, silent = _run(check, target)
            yield result
            silences += silent
            if silent and (silences == _MAX_SILENCES or _run(_HELLO, replace(target, hello={}))[1]):
                stopped = "the worker stopped answering"


def _learns_of_vectors(target: Target) -> bool:
    """Find out, once, whether the env's rewards are vectors. Every batch must then ask for those."""
    if target.pays_vectors is not None or "vector_rewards" not in target.hello["features"]:
        return False

    def step(probe: Probe) -> None:
        batch = probe.start(vector_rewards=True)
        batch.step()
        target.pays_vectors = batch.last_reply["rewards"][0].size > 1

    target.pays_vectors = False
    _run(Check("rewards", "7.17", (), step), target)
    return bool(target.pays_vectors)


def _select(patterns: Sequence[str]) -> list[Check]:
    for pattern in patterns:
        if not fnmatch.filter([check.name for check in (_HELLO, *CHECKS)], pattern):
            raise ValueError(f"no check has a name like {pattern!r}")
    return [check for check in CHECKS if any(fnmatch.fnmatch(check.name, p) for p in patterns or ["*"])]


def _entry(target: Target, env: str | None) -> dict:
    catalog = target.hello["envs"]
    for entry in catalog:
        if env in (None, entry["name"]):
            return entry
    names = printable(", ".join(entry["name"] for entry in catalog), 500)
    raise ValueError(f"the worker serves no env named {env!r}. It has: {names}")


def _run(check: Check, target: Target) -> tuple[Result, bool]:
    """Return the result, and whether it was for want of a reply."""
    probe, result = Probe(target), None
    try:
        check.body(probe)
        result = Result(check.name, check.section, "passed")
    except NoReply as failure:
        return _failed(check, failure), True
    except Failure as failure:
        result = _failed(check, failure)
    except Skip as skip:
        result = Result(check.name, check.section, "skipped", reason=printable(str(skip), 300))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        # A field so far from its type that the check could not even compare it.
        result = _failed(check, Failure("fields of the types that the protocol gives", error))
    finally:
        # After silence or Ctrl-C there is no result here, and the worker gets little time.
        probe.close(target.timeout if result else min(target.timeout, 1.0))
    return result, False


def _failed(check: Check, failure: Failure) -> Result:
    return Result(check.name, failure.section or check.section, "failed", failure.expected, failure.received)
