"""What `zmqvec run` measures for its verdict, in runs built to have one fault.

A stall can outweigh any fault, so these check only figures that it cannot spoil. The verdict that follows
from such figures is in tests/unit/test_bottleneck.py.
"""

import json
from types import SimpleNamespace

import pytest

from tests.support.commands import run
from tests.support.operating import quick_command
from tests.support.proxy import Proxy
from tests.support.worker_programs import QUICK_MINIMAL_WORKER, listening
from tests.support.workers import Worker
from zmqvec.cli.bottleneck import find_bottleneck

ENVS = ["Idle", "Heavy", "OneStraggler", "Noise", "Talkative", "NoiseInInfos"]


def serving(*flags):
    """Start a worker without the direct path, so that a proxy in front of it carries the steps."""
    names = [f"{name}=tests.support.slow_envs:{name}" for name in ENVS]
    altered = {"env": {"WORKER_LACKS": "direct"}, "module": "tests.support.altered_worker"}
    return Worker(*names, "--cores", 2, *flags, **altered)


@pytest.fixture(scope="module")
def worker():
    with serving() as worker:
        yield worker


@pytest.fixture
def judged(monkeypatch):
    """The figures that the verdict is drawn from, and that verdict."""
    judged = SimpleNamespace()

    def judge(step, batches, load, round_trip):
        found = find_bottleneck(step, batches, load, round_trip)
        vars(judged).update(step=step, batches=batches, load=load, round_trip=round_trip, found=found)
        return found

    monkeypatch.setattr("zmqvec.cli.timing.find_bottleneck", judge)
    monkeypatch.setattr("zmqvec.cli.timing._PING_SECONDS", 60)
    monkeypatch.setattr("zmqvec.cli.timing._PINGS", 2)
    return judged


def verdict(*arguments):
    return json.loads(run(*arguments, "--seed", 0, "--json"))


@pytest.mark.parametrize(
    ("env", "num_envs", "link", "shows"),
    [
        ("Heavy", 2, {}, lambda run: min(batch.in_envs for batch in run.batches) >= 0.1),
        ("OneStraggler", 4, {}, lambda run: run.batches[1].in_envs >= 0.15),
        ("Idle", 4, {"round_trip": 0.1}, lambda run: min(run.round_trip, run.step) >= 0.1),
        (
            "Noise",
            2,
            {"bits_per_second": 6e6},
            lambda run: run.step >= 0.1 and run.load == pytest.approx((50_000, 0, 0), abs=20),
        ),
        (
            "NoiseInInfos",
            2,
            {"bits_per_second": 6e6},
            lambda run: run.step >= 0.1 and run.load == pytest.approx((0, 50_000, 0), abs=20),
        ),
        ("Talkative", 2, {}, lambda run: run.load.info_values == 1500),
    ],
)
def test_run_measures_the_fault(worker, judged, env, num_envs, link, shows):
    with Proxy(worker.address, **link) as proxy:
        summary = verdict(env, "--workers", proxy.address, "--num-envs", num_envs, "--steps", 6)
    assert shows(judged) and summary["bottleneck"] == judged.found._asdict(), judged
    for batch in judged.batches:
        assert 0 < batch.in_envs + batch.waiting + batch.transport <= judged.step
        assert batch.slowest_env in batch.env_ids
    assert [(each["worker"], each["num_envs"]) for each in summary["by_worker"]] == [
        (proxy.address, num_envs)
    ]


def test_a_private_worker_has_no_link_to_blame(judged):
    summary = verdict("tests.support.slow_envs:Idle", "--num-envs", 1, "--steps", 500)
    assert summary["bottleneck"]["kind"] in ("small_batches", "envs") and judged.round_trip == 0


def test_run_ends_with_each_worker_and_its_verdict(worker, judged):
    with Proxy(worker.address, round_trip=0.1) as proxy:
        printed = run("Idle", "--workers", f"{worker.address},{proxy.address}", "--num-envs", 4, "--steps", 4)
    heading, near, far, *rest = printed[printed.index("a step") :].splitlines()
    assert heading.split()[2:] == ["envs", "in", "envs", "waiting", "transport", "slowest", "env"]
    assert (near.split()[:2], far.split()[:2]) == ([worker.address, "2"], [proxy.address, "2"])
    assert all(batch.transport >= 0.1 for batch in judged.batches if batch.worker == proxy.address)
    assert f"limit {judged.found.finding}" in (words := " ".join(" ".join(rest).split()))
    assert f"try {judged.found.advice}" in words


def test_a_worker_that_times_nothing_gets_a_verdict_too(judged):
    with listening(*QUICK_MINIMAL_WORKER, "CartPole-v1") as address, Proxy(address, 0.1) as proxy:
        printed = run("--workers", proxy.address, "--num-envs", 2, "--steps", 3)
    assert "limit     " in printed and "?" in printed and judged.round_trip >= 0.1
    assert all(batch.transport is None and batch.in_envs >= 0.1 for batch in judged.batches)


def test_the_round_trip_is_measured_with_the_clients_keys(tmp_path, judged):
    keys = tmp_path / "keys"
    assert quick_command("keygen", keys).returncode == 0
    with serving("--keys", keys) as worker, Proxy(worker.address, 0.1) as proxy:
        verdict("Idle", "--workers", proxy.address, "--keys", keys, "--num-envs", 1, "--steps", 4)
    assert judged.round_trip >= 0.1
