"""`zmqvec check` passes our workers, and catches broken ones."""

import functools
import json
import re
import threading

import pytest
import typer
import zmq
from typer.testing import CliRunner

from tests.support.broken_workers import (
    FAULTS,
    FEATURE_FAULTS,
    Silence,
    Tampered,
    replied,
    serving,
    tampering,
)
from tests.support.worker_programs import QUICK_MINIMAL_WORKER, ROOT, ZMQVEC, listening
from zmqvec.cli.check import check
from zmqvec.conformance import run_checks
from zmqvec.conformance.connection import Connection
from zmqvec.conformance.probe import CHECKS
from zmqvec.protocol import features
from zmqvec.transport import keys

EVERY_SPACE = "tests.support.protocol_envs:every_space"
VECTORS = "tests.support.protocol_envs:mixed_vectors"
SNAPSHOTS = ["--allow-snapshots", "--snapshot-key", ROOT / "tests/support/snapshot.key"]
PROTOCOL = (ROOT / "docs" / "protocol.md").read_text()
NAMED = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^### 7\.\d+ (.*)", PROTOCOL, re.MULTILINE))))
FEATURES = NAMED - {"run", "direct"}  # Those two are between zmqvec's own ends, and test_run.py has them.


def outcomes(address, **options):
    results = list(run_checks(address, **options))
    return {status: [r for r in results if r.status == status] for status in ("passed", "failed", "skipped")}


def command(*arguments):
    app = typer.Typer()
    app.command()(check)
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_the_protocol_names_the_features_that_the_worker_lists():
    listed = features.of_worker(private=False, snapshots=True, policies=True, pictures=True)
    assert {*listed, "direct"} == NAMED


def test_every_feature_has_a_check_and_every_check_cites_a_section():
    assert {name for check in CHECKS for name in check.features} == FEATURES
    assert {check.section for check in CHECKS} <= set(
        re.findall(r"^#+ (\d+(?:\.\d+)?)", PROTOCOL, re.MULTILINE)
    )
    assert len({check.name for check in CHECKS}) == len(CHECKS)


@pytest.fixture(scope="module")
def python_worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    keys.generate(folder)
    with listening(
        *ZMQVEC,
        "serve",
        "CartPole-v1",
        EVERY_SPACE,
        "--keys",
        folder,
        "--max-envs",
        "8",
        "--allow-snapshots",
        "--allow-watch",
    ) as address:
        yield functools.partial(outcomes, address, keys=folder)


def test_python_worker_passes_the_checks_of_every_feature(python_worker):
    results = python_worker(env="CartPole-v1")
    assert results["failed"] == []
    passed = {result.name for result in results["passed"]}
    assert {"unknown_key_fails_the_handshake", "rollout_is_refused_unless_listed"} <= passed
    tested = {name for check in CHECKS if check.name in passed for name in check.features}
    assert tested == FEATURES - {"rollout"}  # tests/heavy/test_rollout_checks.py has that.


def test_python_worker_passes_with_every_kind_of_space(python_worker):
    only = [
        "step_gives_*",
        "same_step_*",
        "lz4_in_replies_*",
        "msgpack_numpy_*",
        "restore_truncates_*",
        "load_goes_on_*",
        "render_gives_*",
    ]
    results = python_worker(env=EVERY_SPACE, only=only)
    assert results["failed"] == results["skipped"] == []


@pytest.fixture(scope="module")
def keyless_worker():
    with listening(
        *ZMQVEC, "serve", VECTORS, "CartPole-v1", "--max-envs", "8", "--allow-watch", *SNAPSHOTS
    ) as address:
        yield address


def test_python_worker_passes_with_rewards_that_are_vectors(keyless_worker):
    results = outcomes(keyless_worker, env=VECTORS, only=["step_gives_*", "step_many_*", "vector_rewards_*"])
    assert results["failed"] == results["skipped"] == []


@pytest.mark.parametrize("case", FEATURE_FAULTS)
def test_fault_in_a_feature_is_caught_by_its_check(keyless_worker, case):
    name, fault = FEATURE_FAULTS[case]
    with tampering(keyless_worker, **fault) as address:
        failed = outcomes(address, env="CartPole-v1", only=[name])["failed"]
    assert [result.name for result in failed] == [name]
    assert not failed[0].received.startswith(("nothing in", "TypeError", "KeyError"))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("pictures_are_of_the_first_envs_of_the_client", lambda reply: reply.get("pictures", []).reverse()),
        (
            "pictures_change_no_result",
            lambda reply: [each.pop("reason", 0) for each in reply.get("pictures", [])],
        ),
        (
            "status_numbers_its_events_in_order",
            lambda reply: reply.get("status", {}).get("events", []).reverse(),
        ),
        ("status_counts_episodes", lambda reply: reply.get("status", {}).update(episodes=0)),
    ],
)
def test_fault_in_what_a_watcher_sees_is_caught_by_its_check(keyless_worker, name, change):
    assert outcomes(keyless_worker, env="CartPole-v1", only=[name])["failed"] == []
    with tampering(keyless_worker, after=lambda reply, _: change(reply)) as address:
        failed = outcomes(address, env="CartPole-v1", only=[name])["failed"]
    assert [result.name for result in failed] == [name]


@pytest.mark.parametrize("forced", [True, False])
def test_worker_that_ignores_the_field_vector_rewards_is_caught(keyless_worker, forced):
    with tampering(keyless_worker, lambda request: request.update(vector_rewards=forced)) as address:
        failed = outcomes(address, env=VECTORS, only=["vector_rewards_*"])["failed"]
    assert [result.name for result in failed] == ["vector_rewards_come_only_when_asked_for"]


def test_minimal_worker_passes():
    with listening(*QUICK_MINIMAL_WORKER, "tests.support.protocol_envs:nested") as address:
        results = outcomes(address)
    assert results["failed"] == []
    assert len(results["passed"]) >= 70


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1", "Pendulum-v1"])
def test_worker_with_no_features_passes_and_is_left_empty(env):
    worker = Tampered(env=env)
    with serving(worker) as address:
        results = outcomes(address, only=["[!r]*", "re[!n]*", "ro*"])  # All but rendering, which is slow.
    assert results["failed"] == []
    assert len(results["passed"]) >= 70
    assert "rollout_is_refused_unless_listed" in {result.name for result in results["passed"]}
    assert worker.batches == {}


@pytest.mark.parametrize(("name", "section", "fault"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_fault_is_caught_by_its_check(name, section, fault):
    with serving(Tampered(**fault)) as address:
        failed = outcomes(address, only=[name], timeout=10)["failed"]
    assert [(result.name, result.section) for result in failed] == [(name, section)]


# Ignoring `notify` shows only at shutdown, `native` only in speed, and `vector_rewards` only with an
# env that has them.
@pytest.mark.parametrize("feature", sorted(FEATURES - {"notify", "native", "vector_rewards"}))
def test_feature_that_is_listed_but_missing_is_caught(feature):
    own = [check for check in CHECKS if check.features[-1:] == (feature,)]
    env = (
        "CartPole-v1" if feature == "rollout" else "tests.support.protocol_envs:nested"
    )  # No model writes text.
    with serving(Tampered(features=own[0].features, env=env)) as address:
        assert outcomes(address, only=[check.name for check in own], timeout=10)["failed"]


def test_worker_that_admits_any_key_is_caught(tmp_path):
    keys.generate(tmp_path)

    def use_curve(socket):
        socket.curve_publickey, socket.curve_secretkey = keys.server_keys(tmp_path)
        socket.curve_server = True

    with serving(Tampered(), use_curve) as address:
        [failure] = outcomes(address, keys=tmp_path, only=["unknown_key_*"])["failed"]
        assert failure.received == "a reply"
        without_keys = command(address)
    assert without_keys.exit_code == 2
    assert "--keys" in without_keys.output


@pytest.mark.parametrize(("silent_on", "failures"), [("step", 3), ("everything", 1)])
def test_worker_that_falls_silent_ends_the_run(silent_on, failures, monkeypatch):
    dropped, waited = threading.Semaphore(0), []

    def before(worker, request):
        if request["op"] == "step" or (silent_on == "everything" and worker.batches):
            dropped.release()
            raise Silence

    def wait(connection, seconds, real=Connection.wait):
        """The time is up once the worker has dropped a request, and never for one that it answers."""
        while not real(connection, 0.01):
            if dropped.acquire(blocking=False):
                waited.append(seconds)
                return False
        return True

    monkeypatch.setattr(Connection, "wait", wait)
    with serving(Tampered(before)) as address:
        results = outcomes(address, timeout=0.4, only=["*_id*", "step_*"])
    assert [result.received for result in results["failed"]] == ["nothing in 0.4 s"] * failures
    assert results["skipped"][-1].reason == "the worker stopped answering"
    assert sum(waited) < 2


def test_failure_shows_the_section_and_both_sides_with_peer_text_escaped():
    error = {"code": "odd\x1b[2J", "message": "line\nbreak\x07" + "x" * 10_000}
    with serving(Tampered(**replied("reset", error=lambda _: error))) as address:
        result = command(address, "--only", "reset_gives_*")
    assert result.exit_code == 1
    assert "docs/protocol.md, section 5.3" in result.output
    assert "expected: a good reply to `reset`" in result.output
    assert r"received: the error 'odd\x1b[2J': 'line\nbreak\x07xxx" in result.output
    assert len(result.output) < 1500


@pytest.mark.parametrize(("fault", "status"), [({}, 0), (replied("reset", obs=lambda _: None), 1)])
def test_json_and_exit_status_agree(fault, status):
    with serving(Tampered(**fault)) as address:
        result = command(address, "--json", "--only", "reset_gives_*", "--only", "lease_is_a_time")
    report = json.loads(result.stdout)
    assert result.exit_code == status
    assert [report[key] for key in ("ok", "passed", "failed", "skipped")] == [
        not status,
        2 - status,
        status,
        1,
    ]
    assert report["checks"][1]["received"] == ("nil" if status else None)


def test_mistakes_in_the_command_are_explained():
    with serving(Tampered()) as address:
        cases = {
            "It has: CartPole-v1": [address, "--env", "Pong"],
            "no check has a name like": [address, "--only", "nothing"],
            "above 0": [address, "--timeout", "0"],
            "cannot read the key": [address, "--keys", ROOT / "docs"],
            "invalid address": ["http://127.0.0.1"],
        }
        for message, arguments in cases.items():
            result = command(*arguments)
            assert (result.exit_code, message in result.output) == (2, True), result.output


def test_peer_that_never_answers_is_an_error():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as mute:
        mute.bind("tcp://127.0.0.1:*")
        result = command(mute.last_endpoint.decode(), "--timeout", "0.2", "--json")
    assert result.exit_code == 2
    assert "no reply to hello" in json.loads(result.stdout)["error"]
