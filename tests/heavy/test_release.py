"""The protocol's required part works between the release and today's code, and stored files still open.

tests/formats has the samples of snapshots and of `worker.toml`.
"""

import json
import subprocess
import sys

import pytest

from tests.heavy import release_checks as checks
from tests.support import release
from tests.support.tools import missing
from tests.support.workers import Worker

RELEASES = ["4ba8f13", release.COMMIT]


def unpacked(commit=release.COMMIT):
    try:
        return release.unpack(commit)
    except release.ReleaseMissingError:
        return missing(f"commit {commit}")


@pytest.fixture(scope="module")
def key_folders(tmp_path_factory):
    """A folder from each release's `keygen`, with the second client `guest`."""
    folders = {commit: tmp_path_factory.mktemp(commit) / "keys" for commit in RELEASES}
    for commit, folder in folders.items():
        for flags in ([], ["--client", "guest"]):
            command = [sys.executable, "-m", "zmqvec", "keygen", folder, *flags]
            subprocess.run(command, cwd=unpacked(commit), check=True, timeout=60)
    return folders


def test_todays_client_steps_the_releases_worker():
    unpacked()
    with Worker(checks.ENV, "--allow-kwarg", "picture", **release.popen_options()) as worker:
        checks.run(worker.address, worker_is_release=True)


def test_the_releases_client_steps_todays_worker():
    unpacked()
    with Worker(checks.ENV, "--allow-kwarg", "picture") as worker:
        release.run(checks.__name__, json.dumps({"address": worker.address, "worker_is_release": False}))


@pytest.mark.parametrize("commit", RELEASES)
def test_the_key_folder_of_every_release_opens(key_folders, commit):
    folder = key_folders[commit]
    with Worker(checks.ENV, "--allow-kwarg", "picture", "--keys", folder) as worker:
        for keys in (folder, folder / "clients" / "guest"):
            checks.run(worker.address, worker_is_release=False, keys=keys)
