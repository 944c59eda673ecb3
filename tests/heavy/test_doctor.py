"""`zmqvec doctor` finds what is wrong with an env, and says where and what to do."""

import json

import pytest

from tests.support.operating import quick_command

SICK = "tests.support.doctor_envs"


def doctor(name, *options):
    done = quick_command("doctor", f"{SICK}:{name}", "--steps", "60", "--json", *options)
    report = json.loads(done.stdout)
    assert report["ok"] == (done.returncode == 0)
    return done.returncode, {finding["name"]: finding for finding in report.get("findings", ())} or report


def not_ok(findings):
    return {name: finding["status"] for name, finding in findings.items() if finding["status"] != "ok"}


def test_an_env_with_snapshots_and_no_replay_has_no_fault():
    status, findings = doctor("normalised")
    assert (status, not_ok(findings)) == (0, {"replay": "limit"})
    assert 'on_failure="restore"' in findings["replay"]["way_out"]
    assert findings["cost"]["figures"]["step_seconds"] > 0


def test_a_game_is_played_by_its_action_masks():
    done = quick_command("doctor", "tests.support.games:Lottery", "--steps", "60", "--json")
    assert [finding["status"] for finding in json.loads(done.stdout)["findings"]] == ["ok"] * 5


def test_an_env_with_replay_and_no_snapshots_has_no_fault():
    done = quick_command("doctor", f"{SICK}:Generating", "--steps", "60")
    assert done.returncode == 0
    labels = [line.split()[:2] for line in done.stdout.splitlines() if line[0] != " "]
    assert labels == [
        ["ok", "seed"],
        ["ok", "sharing"],
        ["ok", "replay"],
        ["limit", "snapshots"],
        ["ok", "cost"],
    ]
    assert "`env.world` is a generator" in done.stdout


def test_an_engine_with_one_world_for_each_process_gets_its_own_and_has_no_snapshots():
    status, findings = doctor("OneWorld")
    assert (status, not_ok(findings)) == (0, {"sharing": "limit", "snapshots": "limit"})
    assert "ctypes" in findings["sharing"]["difference"] and "ctypes" in findings["snapshots"]["difference"]


@pytest.mark.parametrize("name", ["GlobalGenerator", "Counting"])
def test_global_generators_and_class_variables_are_kept_apart_and_saved(name):
    status, findings = doctor(name)
    assert (status, not_ok(findings)) == (0, {"replay": "limit"})


def test_state_that_no_snapshot_holds_is_caught_also_if_only_an_info_shows_it():
    status, findings = doctor("InALibrary")
    assert (status, not_ok(findings)) == (1, dict.fromkeys(["sharing", "replay", "snapshots"], "fault"))
    assert "info['count']" in findings["snapshots"]["difference"]


@pytest.mark.parametrize(
    ("name", "way_out", "sharing"), [("SetOrder", "hash seed", "ok"), ("Unseeded", "no clock", "unknown")]
)
def test_an_env_that_a_seed_does_not_repeat_is_caught(name, way_out, sharing):
    status, findings = doctor(name)
    assert (status, findings["seed"]["status"], findings["sharing"]["status"]) == (1, "fault", sharing)
    assert way_out in findings["seed"]["way_out"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--kwargs", '{"how": "raise"}'], "raised KeyError: 'missing' (at "),
        (["--kwargs", '{"how": "exit"}'], "ended its process (status 3), after printing: "),
        (["--kwargs", '{"how": "hang"}', "--timeout", "0.5"], "took over 0.5 s"),
        (["--kwargs", "how=1"], "--kwargs must be a JSON object"),
    ],
)
def test_an_env_that_cannot_be_run_is_told_apart_from_a_fault(options, cause):
    status, report = doctor("Ending", *options)
    assert status == 2
    assert cause in report["error"]
