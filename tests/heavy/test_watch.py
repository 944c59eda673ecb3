"""`zmqvec watch` over HTTP, with real workers. test_page.py has it in a browser."""

import base64
import io
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import zmqvec
from tests.support.faulty_envs import WALK, Trap
from tests.support.operating import quick_command
from tests.support.watching import StandIns, Watch, fetch, kinds, malformed, states
from tests.support.worker_programs import QUICK_MINIMAL_WORKER
from tests.support.workers import Worker, wait_until
from zmqvec.transport.keys import add_client, generate


def decode(picture):
    return np.array(Image.open(io.BytesIO(base64.b64decode(picture["url"].partition(",")[2]))), int)


def test_the_page_follows_a_client_through_episodes_pictures_a_crash_and_its_workers_death(tmp_path):
    keys, trap = tmp_path / "keys", Trap(tmp_path / "trap")
    generate(keys)
    flags = ["--keys", keys, "--allow-watch", "--allow-kwarg", "all"]
    with (
        Worker("camera=tests.support.envs:Camera", f"walk={WALK}", *flags) as worker,
        Watch(worker.address, "--keys", keys) as page,
    ):
        assert page.wait(lambda pool: states(pool) == ["up"])["clients"] == []

        def connect(env, own_keys, **options):
            one_batch = zmqvec.Remote(worker.address, num_envs=2, processes=1)
            return zmqvec.connect([one_batch], env=env, keys=own_keys, **options)

        with connect("camera", keys) as envs:
            envs.reset(seed=0)
            for _ in range(7):  # One episode, whose reward is the action.
                observations = envs.step(np.array([1, 3]))[0]
            pool = page.wait(lambda pool: pool["history"]["returns"] and any(pool["history"]["total"]))
            (client,), (returns,) = pool["clients"], pool["history"]["returns"]
            assert (client["name"], client["num_envs"], client["episodes"]) == ("client", 2, 2)
            assert [value for value in returns["values"] if value is not None] == [14]

            def has_both(reply):
                return ["url" in each for each in reply["pictures"]] == [True, True]

            pictures = page.wait(has_both, "pictures", client="client")["pictures"]
            assert np.abs([decode(each) for each in pictures] - observations).mean() < 3  # JPEG loses some.

        options = {"on_failure": "restart", "env_kwargs": {"trap": trap.path}}
        with connect("walk", add_client(keys, "ada"), **options) as envs:
            envs.reset(seed=0)
            trap.set("abort", 1)
            envs.step(np.zeros(2, int))
            page.wait(lambda pool: {"open", "close", "crash", "recovery"} <= kinds(pool))
            refused = page.wait(lambda reply: reply["refusals"], "pictures", client="ada")
            assert refused["pictures"] == [] and "--watcher client" in refused["refusals"][0]["text"]
        worker.kill()
        assert "down" in kinds(page.wait(lambda pool: states(pool) == ["down"]))


@pytest.fixture(scope="module")
def odd_pool():
    """A page, and its stand-ins: eight that talk nonsense, one of a huge status, and a silent one."""
    crowd = [{"client": f"{number:0>200}", "slot": number, "steps_per_second": 1} for number in range(2000)]
    huge = {"batches": crowd, "events": crowd, "waiting": crowd, "software": "x" * 10**6}

    def answer(number, request):
        if number == 8:
            return {"status": huge}
        return malformed(number, request) if number < 8 else None

    line = [*QUICK_MINIMAL_WORKER, "CartPole-v1", "--bind", "tcp://127.0.0.1:*"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as minimal:
        try:
            address = re.search(r"tcp://[\d.:]+", minimal.stdout.readline())[0]
            with StandIns(10, answer) as workers, Watch(*workers.addresses, address) as page:
                page.wait(lambda pool: states(pool)[:9] == ["up"] * 9 and len(pool["clients"]) == 100)
                yield page, workers
        finally:
            minimal.terminate()


def test_workers_that_talk_nonsense_say_little_or_are_silent_hold_up_no_other(odd_pool):
    page, workers = odd_pool
    pool = page.wait(lambda pool: states(pool) == ["up"] * 9 + ["down", "up"])
    assert [worker["address"] for worker in pool["workers"][:10]] == workers.addresses
    assert (pool["workers"][-1]["serves"], pool["workers"][-1]["has_figures"]) == (["CartPole-v1"], False)
    assert len(fetch(page.port, f"/api/pool?token={page.token}").body) < 200_000


def test_workers_are_asked_for_pictures_only_when_the_page_is(odd_pool):
    page, workers = odd_pool
    path = "/api/pictures?client=ada"
    assert fetch(page.port, path).status == 403
    assert fetch(page.port, f"{path}&token={page.token}", Sec_Fetch_Site="cross-site").status == 403
    assert page.get("pictures", client="a stranger")["pictures"] == []
    asked = workers.asked["status"]
    wait_until(lambda: workers.asked["status"] > asked + 10)
    assert workers.asked["pictures"] == 0
    reply = page.wait(lambda reply: len(reply["pictures"]) == 8, "pictures", client="ada")
    assert not any("url" in picture for picture in reply["pictures"])


def test_it_only_reads_and_only_under_its_own_names(odd_pool):
    port, token = odd_pool[0].port, odd_pool[0].token
    for path in (f"/?token={token}", f"/{token}/main.js", f"/api/pool?token={token}"):
        assert fetch(port, path, Host="localhost:9000").status == 200  # As through an ssh tunnel.
        assert "default-src 'none'" in fetch(port, path).getheader("Content-Security-Policy")
        assert fetch(port, path, Host=f"rebound.test:{port}").status == 421
        assert fetch(port, path, "POST").status in (403, 405)
    wrong = [fetch(port, f"{path}token={token}").status for path in ("/../server.py?", "/api/pool?span=7&")]
    assert wrong == [404, 400]


def test_every_route_needs_the_whole_token(odd_pool):
    page = odd_pool[0]
    for token in ("", page.token[:-1], page.token + "0", "%C3%A9", "%FF"):
        for path in ("/?token={}", "/{}/main.js", "/api/pool?token={}", "/api/pictures?token={}", "/no?{}"):
            response = fetch(page.port, path.format(token))
            assert response.status == 403 and b"?token=" in response.body
            assert page.token.encode() not in response.body


def test_a_weak_token_is_refused():
    result = quick_command("watch", 5555, "--port", 0, env={"ZMQVEC_WATCH_TOKEN": "1234"})
    assert result.returncode == 2 and "ZMQVEC_WATCH_TOKEN" in result.stderr


def test_an_array_in_place_of_a_word_spoils_no_other_workers_answer():
    array, batches = np.arange(2), [{"client": "ada", "num_envs": 1}]

    def answer(number, request):
        if number == 0 or request["op"] == "pictures":
            return {"error": {"code": array, "message": "no"}}
        return {"status": {"batches": batches}} | ({"op": array} if number == 1 else {})

    token = "one-that-the-operator-chose"
    with StandIns(3, answer) as workers, Watch(*workers.addresses, env={"ZMQVEC_WATCH_TOKEN": token}) as page:
        assert page.token == token
        page.wait(lambda pool: states(pool) == ["refused", "up", "up"], timeout=15)
        refused = page.wait(lambda reply: reply["refusals"], "pictures", client="ada")
        assert refused["refusals"][0]["text"] == "no"


def test_a_taken_port_or_a_missing_extra_gets_one_line(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = quick_command("watch", port, "--port", port)
        assert result.returncode == 1 and re.fullmatch("Error: cannot serve .*--port.*\n", result.stderr)
        monkeypatch.delitem(sys.modules, "zmqvec.watch.server")
        monkeypatch.setitem(sys.modules, "aiohttp", None)
        result = quick_command("watch", port, "--port", port)
        assert result.stderr == "Error: zmqvec watch needs an extra: pip install 'zmqvec[watch]'\n"
