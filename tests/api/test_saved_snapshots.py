"""Snapshot files of format 1 go on being restored."""

import pytest

from tests.support import saved_snapshots


@pytest.mark.parametrize("name", [name for name in saved_snapshots.ENVS if name != "dm_control"])
def test_a_file_of_format_1_goes_on_as_it_did(name):
    saved_snapshots.check(name)
