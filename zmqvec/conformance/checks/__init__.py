"""The checks, which run in the order of these imports. A check's name states the promise that it tests."""

# isort: off
from zmqvec.conformance.checks import hello, messages, batches, stepping  # noqa: F401
from zmqvec.conformance.checks import encodings, modes, requests, recovery, sharing  # noqa: F401
from zmqvec.conformance.checks import snapshots, watching, rollouts  # noqa: F401
