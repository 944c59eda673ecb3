"""`zmqvec status`, metrics and logs."""

import json
import re
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

import zmqvec
from tests.support.operating import Raw, assert_works, command, quick_command, report
from tests.support.tool_env import CRASH, TOOL
from tests.support.tools import need_module
from tests.support.worker_programs import QUICK_MINIMAL_WORKER
from tests.support.workers import ROOT, Worker, wait_until
from zmqvec.cli.status_tables import showing_tables
from zmqvec.transport import keys


@pytest.fixture(scope="module")
def worker():
    with Worker(f"tool={TOOL}", "--allow-kwarg", "say", "--log-format", "json") as worker:
        yield worker


@pytest.fixture
def silent():
    """An address of our own at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{held.getsockname()[1]}"


def test_status_shows_who_uses_the_worker_and_how_fast(worker):
    with (
        zmqvec.connect(worker.address, num_envs=3, processes=1) as direct,
        zmqvec.connect(worker.address, num_envs=2, processes=1, direct=False) as relayed,
    ):
        assert_works(direct, steps=10)
        assert_works(relayed, steps=5)
        for batch in report(worker)["batches"]:
            assert batch["steps_per_second"] > 0 and batch["step_seconds"] > 0 and batch["memory_bytes"] > 1e6
        result = quick_command("status", "--json", env={"ZMQVEC_WORKERS": worker.address})
        table = quick_command("status", worker.address).stdout
    (row,) = json.loads(result.stdout)
    assert (result.returncode, row["address"], row["up"], row["num_envs"]) == (0, worker.address, True, 5)
    assert [(batch["path"], batch["steps"]) for batch in row["batches"]] == [("direct", 30), ("zmq", 10)]
    assert re.search(r"tool +3 +direct +open .* MiB", table) and "5/16,384 envs" in table
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/operating.md").read_text()))
    assert {*row, *row["batches"][0], *row["envs"][0]} <= documented


def test_status_counts_crashes_and_restarts(worker):
    before = report(worker)
    with zmqvec.connect(worker.address, num_envs=1, on_failure="restart") as envs:
        envs.reset()
        assert envs.step([CRASH])[3][0]
    after = report(worker)
    assert [after[key] - before[key] for key in ("runner_crashes", "restarts")] == [1, 1]


def test_status_fails_if_a_worker_does_not_answer(silent):
    result = quick_command("status", silent, "--timeout", 0.2)
    assert result.returncode == 1 and f"{silent}  down" in result.stdout


def test_status_fails_if_a_worker_is_down_and_still_shows_the_rest(worker, monkeypatch):
    def look_up(host, *arguments, real=socket.getaddrinfo, **options):
        if host == "gone.test":  # It is down at once, so the other can have all the time that it needs.
            raise socket.gaierror(socket.EAI_NONAME, "not known")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    result = quick_command("status", f"gone.test:5555 , {worker.address}", "--timeout", 60)
    assert result.returncode == 1
    assert "gone.test:5555  down" in result.stdout and f"{worker.address}  up" in result.stdout


def test_status_shows_a_worker_that_lacks_the_feature():
    line = [*QUICK_MINIMAL_WORKER, "CartPole-v1", "--bind", "tcp://127.0.0.1:*"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            result = quick_command("status", re.search(r"tcp://[\d.:]+", process.stdout.readline())[0])
        finally:
            process.terminate()
    assert result.returncode == 0 and "serves  CartPole-v1" in result.stdout


def test_watch_reports_until_interrupted(worker):
    line = [sys.executable, "-m", "zmqvec", "status", worker.address, "--watch", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            first, second = (json.loads(process.stdout.readline())[0] for _ in range(2))
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "" and process.wait(30) == 0
    assert second["uptime_seconds"] > first["uptime_seconds"]


def test_a_peers_text_stays_text(capsys):
    name = "[/bold]:smile:\x1b[2J\n"
    batches = [{"client": name, "env": [1], "num_envs": "many", "step_seconds": name}, 7]
    up = {
        "address": "tcp://[::1]:1",
        "up": True,
        "software": name,
        "envs": [{"name": name}],
        "batches": batches,
    }
    with showing_tables(watch=False) as show:
        show([up, {"address": "b", "up": False, "error": name}])
    shown = capsys.readouterr().out
    assert shown.count(r"[/bold]:smile:\x1b[2J\n") == 4 and "\x1b[2J" not in shown and "[::1]" in shown


def test_json_logs_hold_batches_and_what_envs_print(worker):
    with Raw(worker) as raw:
        raw.ask("open", num_envs=1, client="ada\nforged", kwargs={"say": "hello \x1b[2J"})
        raw.ask("close")
    wait_until(lambda: "hello" in worker.log and "forged: closing" in worker.log)
    records = [json.loads(line) for line in worker.log.splitlines()]
    assert all(record.keys() >= {"time", "level", "logger", "message"} for record in records)
    assert any(
        each["logger"] == "zmqvec.env" and each["message"].endswith(r"hello \x1b[2J") for each in records
    )
    assert any((each.get("client"), each.get("env")) == (r"ada\nforged", "tool") for each in records)


def test_metrics_count_steps_on_both_paths_and_name_no_client(tmp_path):
    need_module("prometheus_client")
    from prometheus_client.parser import text_string_to_metric_families

    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=20) as response:
            text = response.read().decode()
        assert "lovelace" not in text
        samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
        return {(each.name, *each.labels.values()): each.value for each in samples}

    keys.generate(tmp_path)
    own = keys.add_client(tmp_path, "lovelace")
    with Worker(f"tool={TOOL}", "--metrics-port", 0, "--keys", tmp_path, bind="127.0.0.2:0") as worker:
        url = re.search(r"metrics at (\S+)", worker.log)[1]
        assert url.startswith("http://127.0.0.1:")  # With keys, they do not follow the worker's host.
        for total, path in ((20, "direct"), (40, "zmq")):
            with zmqvec.connect(
                worker.address, num_envs=2, processes=1, direct=path == "direct", keys=own
            ) as envs:
                assert_works(envs, steps=10)
                metrics = scrape()
                assert metrics["zmqvec_steps_total", "tool"] == total
                assert metrics["zmqvec_batches", "tool", path, "open"] == 1
                assert (metrics["zmqvec_envs",], metrics["zmqvec_clients",]) == (2, 1)
        assert (scrape()["zmqvec_steps_total", "tool"], scrape()["zmqvec_envs",]) == (40, 0)
        with Raw(worker, own) as raw:
            assert "error" in raw.ask("open", num_envs=1, native=True)
        assert (scrape()["zmqvec_failed_opens_total", "tool"], scrape()["zmqvec_waiting_clients",]) == (1, 0)
        taken = command(
            "serve", TOOL, "--bind", "127.0.0.1:0", "--metrics-port", url.split(":")[2].split("/")[0]
        )
        assert taken.returncode == 1 and "--metrics-port" in taken.stderr
    assert re.search(r"^[\d-]+ [\d:]+ INFO +slot 0, 2 x tool for lovelace: opened", worker.log, re.M)
