"""The checks of `rollout` in `zmqvec check` pass our worker, and catch broken ones."""

import subprocess
import sys

import pytest

from tests.support.broken_rollouts import ROLLOUT_FAULTS
from tests.support.broken_workers import tampering
from tests.support.worker_programs import ROOT, ZMQVEC, listening
from zmqvec.conformance import run_checks
from zmqvec.conformance.probe import CHECKS

ECHO, GAME = "tests.support.broken_rollouts:Echo", "tests.support.games:alike"
VECTORS = "tests.support.protocol_envs:mixed_vectors"
NAMES = {check.name for check in CHECKS if check.section == "7.21"}


@pytest.fixture(scope="module")
def worker():
    flags = "--allow-policies", "--allow-snapshots", "--snapshot-key", ROOT / "tests/support/snapshot.key"
    envs = "CartPole-v1", "Pendulum-v1", ECHO, GAME, VECTORS
    with listening(*ZMQVEC, "serve", *envs, *flags) as address:
        yield address


@pytest.mark.parametrize(
    ("env", "only"),
    [
        ("CartPole-v1", "rollout_*"),
        (ECHO, "rollout_*"),
        ("Pendulum-v1", "rollout_equals_step"),
        (GAME, "rollout_gives_*"),
        (VECTORS, "rollout_takes_up_*"),
    ],
)
def test_python_worker_passes(worker, env, only):
    _, *results = run_checks(worker, env=env, only=[only])
    own = [result for result in results if result.name != "rollout_is_refused_unless_listed"]
    assert own and [result for result in own if result.status != "passed"] == []


def test_every_check_has_a_fault():
    assert {fault[0] for fault in ROLLOUT_FAULTS.values()} == NAMES


@pytest.mark.parametrize("case", ROLLOUT_FAULTS)
def test_fault_is_caught_by_its_check(worker, case):
    name, words, fault, env = (*ROLLOUT_FAULTS[case], "CartPole-v1")[:4]
    with tampering(worker, **fault) as address:
        _, result = run_checks(address, env=env, only=[name])
    assert result.status == "failed"
    assert words in result.expected, result


def test_the_checks_need_no_onnx(worker):
    program = f"""
import sys
sys.modules["onnx"] = sys.modules["onnxruntime"] = None
from zmqvec.conformance import run_checks
print(*(result.status for result in run_checks({worker!r}, only=["rollout_equals_step"])))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert done.stdout == "passed passed\n", done.stderr
