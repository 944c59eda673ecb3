"""The release and today's code work together, whichever is the client."""

import json

import pytest

import zmqvec
from tests.heavy import release_checks as checks
from tests.support import release
from tests.support.reference import assert_same_rollout
from tests.support.tools import missing
from tests.support.workers import Worker

pytestmark = pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])


@pytest.fixture(scope="module", autouse=True)
def unpacked():
    try:
        release.unpack()
    except release.ReleaseMissingError:
        missing(f"commit {release.COMMIT}")


def start_worker(version, *flags):
    options = release.popen_options() if version == "release" else {}
    return Worker(checks.ENV, "--allow-kwarg", "all", "--allow-attr", "all", *flags, **options)


@pytest.fixture(scope="module", params=["release", "today"], ids=["released_worker", "released_client"])
def worker_version(request):
    return request.param


@pytest.fixture(scope="module")
def worker(worker_version):
    with start_worker(worker_version) as started:
        yield started


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / "keys"
    release.run("zmqvec", "keygen", folder)
    return str(folder)


@pytest.fixture(scope="module")
def worker_with_keys(worker_version, keys):
    with start_worker(worker_version, "--keys", keys) as started:
        yield started


@pytest.fixture
def run_other_client(worker_version):
    """Return a function that runs a check with the client of the version that the worker is not."""
    if worker_version == "release":
        return checks.run
    return lambda **arguments: release.run(checks.__name__, json.dumps(arguments))


@pytest.mark.parametrize("check", checks.CHECKS)
def test_mixed_versions_match_sync_vector_env(run_other_client, worker, check, direct):
    run_other_client(check=check, address=worker.address, direct=direct)


@pytest.mark.parametrize("check", ["images", "killed_runner"])
def test_mixed_versions_work_with_the_releases_keys(run_other_client, worker_with_keys, keys, check, direct):
    run_other_client(check=check, address=worker_with_keys.address, direct=direct, keys=keys)


@pytest.mark.parametrize("picture", [None, "noise"], ids=["small", "images"])
def test_episodes_move_from_todays_worker_to_a_released_one(picture, direct):
    with (
        start_worker("today") as new,
        start_worker("release") as old,
        zmqvec.connect(
            [new.address, old.address],
            num_envs=checks.NUM_ENVS,
            processes=2,
            env_kwargs={"picture": picture},
            on_failure="replay",
            direct=direct,
        ) as envs,
    ):
        assert envs.get_attr("runs_on_release") == (False,) * 3 + (True,) * 3
        reference = checks.make_reference(picture)
        assert_same_rollout(envs, reference, 14)
        new.kill()
        checks.assert_same_steps(envs, reference, 25)
        assert envs.get_attr("runs_on_release") == (True,) * 6
        assert {batch["worker"] for batch in envs.stats()} == {old.address}
        assert checks.total(envs, "replayed") > 0
        assert checks.total(envs, "truncated") == 0


def test_stats_tell_what_a_released_worker_can(direct):
    with (
        start_worker("release") as worker,
        zmqvec.connect(worker.address, 4, processes=2, direct=direct) as envs,
    ):
        envs.reset(seed=0)
        for _ in range(5):
            envs.step(envs.action_space.sample())
        rows = envs.stats()
    assert all(row["env_seconds"] > 0 and row["transport_seconds"] > 0 for row in rows)
    assert sum(row["waiting_seconds"] for row in rows) > 0
    assert [(row["slowest_env"], row["slowest_env_share"]) for row in rows] == [(None, None)] * 2
