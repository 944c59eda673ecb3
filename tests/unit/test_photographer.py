"""A `render` that reaches outside its process changes nothing there, and costs the runner little."""

import multiprocessing
import os
import socket
import subprocess
import time

import numpy as np
import pytest

from tests.support.envs import Counter
from tests.support.workers import wait_until
from zmqvec.envs.batch import Rules
from zmqvec.envs.building import build_batch
from zmqvec.isolation.sharing import Sharing
from zmqvec.runner import render_copy
from zmqvec.runner.pictures import Photographer


def watched(deed):
    """Return a function that orders pictures of an env whose `render` does `deed`, and returns all so far."""

    class Doer(Counter):
        def render(self):
            return np.full((4, 4, 3), deed() or 0, np.uint8)

    batch, pictures = build_batch([Doer], [{"render_mode": "rgb_array"}], Sharing), []
    batch.begin(Rules(seed_globals=False))
    batch.reset([0], [0], [None], None, batch.blank(1))
    camera = Photographer(batch, lambda report: pictures.extend(report["pictures"]))
    return lambda: camera.take(1, 64) or pictures


def picture(deed):
    return wait_until(watched(deed), "a picture or a reason", 30)[0]


def test_open_files_are_left_as_they_were(tmp_path):
    (tmp_path / "events").write_bytes(b"\1\2\3")
    with (tmp_path / "events").open("rb", 0) as events, (tmp_path / "log").open("wb", 0) as log:
        events.read(1)
        assert picture(lambda: log.write(b"x") and events.read(1)[0])["data"][0] == 2
        assert events.read() == b"\2\3"
    assert not (tmp_path / "log").read_bytes()


def test_a_simulator_hears_nothing():
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.create_server(("127.0.0.1", 0)) as server:
        assert "`render` failed" in picture(lambda: ours.send(b"x"))["reason"]
        address = server.getsockname()
        assert "socket.connect" in picture(lambda: socket.create_connection(address))["reason"]
        theirs.setblocking(False)
        server.setblocking(False)
        for listen in (lambda: theirs.recv(1), server.accept):
            with pytest.raises(BlockingIOError):
                listen()


def test_the_disk_and_shared_memory_are_read_and_never_written(tmp_path):
    path, shared = tmp_path / "state", multiprocessing.RawArray("b", [5])
    path.write_text("4")
    assert picture(lambda: int(path.read_text()) + shared[0])["data"][0] == 9
    for deed in (lambda: path.write_text(""), path.unlink, lambda: subprocess.run(["rm", path])):
        assert "must change nothing outside" in picture(deed)["reason"]
    assert "shared memory" in picture(lambda: shared.__setitem__(0, 6))["reason"]
    assert (path.read_text(), shared[0]) == ("4", 5)


def test_a_render_that_hangs_is_ended_and_never_waited_for(monkeypatch):
    monkeypatch.setattr(render_copy, "DEADLINE_SECONDS", 1)
    order = watched(lambda: time.sleep(60))
    assert order() == []
    assert "hung" in wait_until(order)[0]["reason"]


def test_a_slow_render_is_rationed():
    def burn():
        while time.process_time() < 0.03:
            os.getpid()

    order = watched(burn)
    wait_until(lambda: len(order()) >= 3, "three pictures", 60)
    _, second, third = order()[:3]  # The first is free.
    assert third["time"] - second["time"] >= 0.03 / 0.1
