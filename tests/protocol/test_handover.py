"""The feature `handover`, through raw requests."""

import pytest

from tests.support.faulty_envs import WALK
from tests.support.operating import Raw, report
from tests.support.tool_env import TOOL
from tests.support.workers import Worker, wait_until


@pytest.fixture(scope="module")
def worker():
    with Worker(TOOL) as worker:
        yield worker


def test_renew_gives_each_batchs_memory(worker):
    with Raw(worker) as raw:
        raw.ask("open", num_envs=1)
        reply = raw.ask("renew", batches=[bytes(16), raw.batch], memory=True)
        assert reply["memory"][0] is None and reply["memory"][1] > 1e6
        assert "memory" not in raw.ask("renew", batches=[raw.batch])
        raw.ask("close")


def test_hello_gives_the_load_of_other_clients(worker):
    with Raw(worker) as raw, Raw(worker) as asker:
        raw.ask("open", num_envs=2, client="ada")
        raw.ask("reset")
        wait_until(lambda: raw.ask("step", actions=[0, 0]) and asker.ask("hello", client="bob")["busy_cores"])
        own = asker.ask("hello", client="ada")
        assert (own["runners"], own["busy_cores"]) == (1, 0)
        raw.ask("close")


def next_but_leaving(raw):
    while (message := raw.receive())["op"] == "leaving":
        pass
    return message


def test_a_draining_worker_serves_a_batch_until_its_client_has_moved_it():
    with Worker(TOOL, "--handover", 100) as worker, Raw(worker) as moving, Raw(worker) as plain:
        moving.ask("open", num_envs=1, handover=True)
        plain.ask("open", num_envs=1, notify=True)
        worker.process.terminate()
        assert plain.receive()["error"]["code"] == "draining"
        assert moving.receive() == {"v": 1, "op": "leaving", "batch": moving.batch}
        with Raw(worker, batch=moving.batch) as again:
            again.send("reset", id=1)
            assert "obs" in next_but_leaving(again)
            assert again.receive()["op"] == "leaving"
            assert report(worker)["draining"]
            again.send("close")
            assert "error" not in next_but_leaving(again)
        assert worker.process.wait(30) == 0


def test_a_batch_that_is_not_moved_in_time_is_closed_in_good_order(tmp_path):
    with Worker(WALK, "--allow-kwarg", "all", "--handover", 0.3, "--grace", 60) as worker, Raw(worker) as raw:
        raw.ask("open", num_envs=2, handover=True, notify=True, kwargs={"closed": str(tmp_path / "closed")})
        worker.process.terminate()
        assert raw.receive()["op"] == "leaving"
        assert next_but_leaving(raw)["error"]["code"] == "draining"
        assert worker.process.wait(30) == 0
    assert len((tmp_path / "closed").read_text().split()) == 2
