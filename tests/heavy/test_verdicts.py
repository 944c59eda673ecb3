"""What `zmqvec run` blames, in runs built to have one fault, large enough to show on a loaded machine."""

import json

import pytest

from tests.support.commands import run
from tests.support.noise import despite_stalls
from tests.support.operating import quick_command
from tests.support.proxy import Proxy
from tests.support.worker_programs import QUICK_MINIMAL_WORKER, listening
from tests.support.workers import Worker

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


def verdict(*arguments):
    return json.loads(run(*arguments, "--seed", 0, "--json"))


@pytest.mark.parametrize(
    ("env", "num_envs", "link", "kind", "words"),
    [
        ("Heavy", 2, {}, "envs", "the envs themselves"),
        ("OneStraggler", 4, {}, "straggler", "env 2 on tcp://"),
        ("Idle", 4, {"round_trip": 0.1}, "link_delay", "a round trip to tcp://"),
        ("Noise", 2, {"bits_per_second": 6e6}, "link_width", "100.0 kB"),
        ("NoiseInInfos", 2, {"bits_per_second": 6e6}, "infos", "100.0 kB"),
        ("Talkative", 2, {}, "infos", "3,000 values"),
    ],
)
@despite_stalls
def test_run_names_the_fault(worker, env, num_envs, link, kind, words):
    with Proxy(worker.address, **link) as proxy:
        summary = verdict(env, "--workers", proxy.address, "--num-envs", num_envs, "--steps", 6)
    assert summary["bottleneck"]["kind"] == kind and words in summary["bottleneck"]["finding"], summary
    assert [(each["worker"], each["num_envs"]) for each in summary["by_worker"]] == [
        (proxy.address, num_envs)
    ]


@despite_stalls
def test_run_blames_batches_that_have_next_to_no_work():
    summary = verdict("tests.support.slow_envs:Idle", "--num-envs", 1, "--steps", 500)
    assert summary["bottleneck"]["kind"] == "small_batches", summary


@despite_stalls
def test_run_ends_with_each_worker_and_blames_the_distant_one(worker):
    with Proxy(worker.address, round_trip=0.1) as proxy:
        printed = run("Idle", "--workers", f"{worker.address},{proxy.address}", "--num-envs", 4, "--steps", 4)
    heading, near, far, limit, *rest = printed[printed.index("a step") :].splitlines()
    assert heading.split()[2:] == ["envs", "in", "envs", "waiting", "transport", "slowest", "env"]
    assert (near.split()[:2], far.split()[:2]) == ([worker.address, "2"], [proxy.address, "2"])
    assert limit.startswith(f"limit     the link's delay: a round trip to {proxy.address}")
    assert any(line.startswith("try       more envs, step_many") for line in rest)


@despite_stalls
def test_a_worker_that_times_nothing_gets_a_verdict_too():
    with listening(*QUICK_MINIMAL_WORKER, "CartPole-v1") as address, Proxy(address, 0.1) as proxy:
        printed = run("--workers", proxy.address, "--num-envs", 2, "--steps", 3)
    assert "limit     the link's delay" in printed and "?" in printed


def test_the_round_trip_is_measured_with_the_clients_keys(tmp_path):
    keys = tmp_path / "keys"
    assert quick_command("keygen", keys).returncode == 0
    with serving("--keys", keys) as worker, Proxy(worker.address, 0.1) as proxy:
        summary = verdict("Idle", "--workers", proxy.address, "--keys", keys, "--num-envs", 1, "--steps", 4)
    assert summary["bottleneck"]["kind"] == "link_delay", summary
