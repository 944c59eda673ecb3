"""Snapshot files of every format go on being restored."""

import pickle

import pytest

import zmqvec
from tests.support import saved_snapshots


@pytest.mark.parametrize(("name", "version"), saved_snapshots.files(heavy=False))
def test_a_file_goes_on_as_it_did(name, version):
    saved_snapshots.check(name, version)


def test_a_pickle_of_format_1_is_restored():
    content = (saved_snapshots.FOLDERS[1] / "toy_text.snapshot").read_bytes()
    pickled = b"\x80\x03czmqvec\nSnapshot\n)\x81B" + len(content).to_bytes(4, "little") + content + b"b."
    with zmqvec.make_vec("FrozenLake-v1", 1, processes=0) as envs:
        envs.restore(pickle.loads(pickled))
        envs.step(envs.action_space.sample())
