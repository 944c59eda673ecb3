"""Tests any worker against docs/protocol.md. It is what `zmqvec check` runs.

The checks build and read messages with a small codec of their own, and not with `zmqvec.protocol`: a mistake
that our worker and client share would otherwise pass.
"""

from zmqvec.conformance.runner import Result, run_checks

__all__ = ["Result", "run_checks"]
