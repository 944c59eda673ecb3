"""What a worker says of its simulators: revisions, `--preflight`, failures and refusals."""

import json
import os
import re
import signal
import subprocess
import sys

import gymnasium as gym
import pytest

from tests.support.operating import Raw, command, quick_command, report
from tests.support.tool_env import RAISE, TOOL
from tests.support.workers import ROOT, Worker, wait_until
from zmqvec.envs.revisions import Revision, file_time
from zmqvec.transport import keys

SIM = """
import os
import gymnasium as gym

def make(edit=False):
    from physics import Sim
    if edit:
        with open(__file__, "a") as file:
            file.write("# edited\\n")
    os.chdir("/")
    return Sim()
"""
PHYSICS = """
import os, time
import gymnasium as gym

class Sim(gym.Env):
    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.Dict(push=gym.spaces.Box(-1, 1, (2,)), say=gym.spaces.Text(3))

    def __init__(self, broken=None):
        self.broken = broken
        self.enter("build")

    def reset(self, *, seed=None, options=None):
        self.enter("reset")
        return 0, {}

    def step(self, action):
        assert action in self.action_space
        self.enter("step")
        return 1, 0.0, False, False, {}

    def close(self):
        self.enter("close")

    def enter(self, stage):
        print("at", stage, "on", os.environ.get("SIM_PORT"))
        if self.broken == stage:
            raise OSError("no licence")
        if self.broken == "crash":
            os._exit(7)
        if self.broken == "hang":
            time.sleep(100)
"""
CONFIG = f"""
allow_kwargs = "all"
max_envs = 4
[envs]
sim.target = "one/sim.py:make"
copy.target = "other/sim.py:make"
warm = {{ target = "one/sim.py:make", keep_warm = true }}
named = {{ target = "one/sim.py:make", revision = "build 7" }}
cartpole.target = "CartPole-v1"
tool.target = "{TOOL}"
physics = {{ target = "one/physics.py:Sim", preflight = true, environ.SIM_PORT = 9000 }}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sims")
    for name, newline in (("one", "\n"), ("other", "\r\n")):
        (folder / name).mkdir()
        (folder / name / "sim.py").write_text(SIM, newline=newline)
        (folder / name / "physics.py").write_text(PHYSICS, newline=newline)
    (folder / "worker.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def worker(folder):
    with Worker("--config", folder / "worker.toml") as worker:
        yield worker


def revision(worker, env, **kwargs):
    with Raw(worker) as raw:
        reply = raw.ask("open", env=env, num_envs=1, kwargs=kwargs)
        assert [batch["revision"] for batch in report(worker)["batches"]] == [reply["revision"]]
        raw.ask("close")
    return reply["revision"]


def test_a_revision_follows_the_code_that_a_runner_imported(worker, folder):
    first = revision(worker, "sim")
    assert re.fullmatch(r"source \w{10}", first)
    assert revision(worker, "copy") == revision(worker, "warm") == first
    (folder / "one/physics.py").write_text(PHYSICS + "GRAVITY = 9.81\n")
    assert revision(worker, "sim") != first
    assert revision(worker, "copy") == revision(worker, "warm") == first


def test_a_file_that_is_edited_while_the_env_starts_does_not_pass_for_the_new_code(worker, folder):
    edited = revision(worker, "sim", edit=True)
    wait_until(lambda: file_time() > (folder / "one/sim.py").stat().st_ctime)
    assert edited == revision(worker, "sim") + ", edited during the start"


def test_an_edit_in_the_first_instant_counts_too(tmp_path):
    (file := tmp_path / "sim.py").write_text(SIM)
    wait_until(lambda: file_time() > file.stat().st_ctime)
    started = Revision(None, None)
    assert not started._just_changed(file)
    with file.open("a") as editor:  # A second change within the tick would get a finer stamp.
        editor.write("# edited\n")
    assert started._just_changed(file)


def test_an_installed_env_has_its_version_and_the_operator_has_the_last_word(worker):
    assert revision(worker, "cartpole").startswith(f"gymnasium {gym.__version__} ")
    assert revision(worker, "named") == "build 7"
    with Raw(worker) as raw:
        catalog = raw.ask("hello")["envs"]
    assert {entry["name"]: entry["revision"] for entry in catalog if "revision" in entry} == {
        "named": "build 7"
    }


def test_a_package_counts_by_its_distribution_and_a_script_by_its_text(tmp_path):
    site = tmp_path / "site-packages"
    (info := site / "arm_sim-1.2.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: arm-sim\nVersion: 1.2\n")
    (info / "top_level.txt").write_text("arm\n")
    (site / "arm.py").write_text(PHYSICS)
    (script := tmp_path / "script.py").write_text(
        PHYSICS + "import sys, zmqvec\nzmqvec.serve({'own': Sim}, 'arm=arm:Sim', bind=sys.argv[-1])\n"
    )
    seen = []
    for _ in range(2):
        with Worker(module="script", env={"PYTHONPATH": f"{site}:{tmp_path}"}) as worker:
            script.write_text(script.read_text() + "# edited\n")
            seen.append([revision(worker, "arm"), revision(worker, "own")])
    assert seen[0][0] == seen[1][0] and seen[0][0].startswith("arm-sim 1.2 ")
    assert seen[0][1] != seen[1][1]


def test_preflight_runs_an_env_with_its_variables_before_the_worker_listens(worker):
    before = worker.log.partition("listening on")[0]
    assert re.findall(r"at (\w+) on 9000", before) == ["build", "reset", "step", "close"]


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        ("build", r"failed in `open`: Traceback.*physics.py.*OSError: no licence"),
        ("step", r"failed in `step`: Traceback.*OSError: no licence"),
        ("crash", r"failed: its runner exited with status 7.*at build"),
        ("hang", r"took over 0.2 s; --preflight-timeout"),
    ],
)
def test_a_worker_that_fails_its_preflight_never_listens(folder, tmp_path, broken, words):
    (config := tmp_path / "worker.toml").write_text(f"kwargs.broken = '{broken}'")
    flags = [
        "--config",
        config,
        "--bind",
        "127.0.0.1:0",
        "--preflight-timeout",
        0.2 if broken == "hang" else 60,
    ]
    result = command("serve", f"arm={folder}/other/physics.py:Sim", "--preflight", *flags)
    assert result.returncode == 1 and "listening" not in result.stderr
    assert re.search(f"Error: preflight: arm {words}", result.stderr, re.S), result.stderr


def test_failed_opens_and_envs_that_raise_show_in_the_status_and_the_log(worker):
    for broken in ("build", "crash"):
        with Raw(worker) as raw:
            assert "error" in raw.ask("open", env="physics", num_envs=1, kwargs={"broken": broken})
    with Raw(worker) as raw:
        raw.ask("open", env="tool", num_envs=1, client="ada")
        raw.ask("invoke", kind="get", name="absent")  # A client's question, not the env's fault.
        raw.ask("invoke", kind="call", name="double")
        for _ in range(3):
            raw.ask("reset")
            raw.ask("step", actions=[RAISE])
        raw.ask("close")
    status = report(worker)
    assert (status["failed_opens"], status["env_errors"]) == (2, 3)
    table = quick_command("status", worker.address).stdout
    assert (
        "2 failed opens, 3 env errors" in table and "physics, last: its runner exited with status 7" in table
    )
    assert "tool, last: an env raised in `step`: RuntimeError the engine broke" in table
    wait_until(lambda: "for ada: closing" in worker.log)
    assert re.search("WARNING .*physics.*could not be opened: OSError no licence", worker.log)
    assert re.search("WARNING .*for ada: refused `invoke`.*--allow-attr double", worker.log)
    assert 1 <= len(re.findall("WARNING .*the engine broke", worker.log)) < 3


def test_a_client_without_room_hears_of_the_lease_and_shows_as_waiting(worker):
    with Raw(worker) as holder, Raw(worker) as waiter:
        holder.ask("open", env="tool", num_envs=3, client="ada")
        want = {"ticket": os.urandom(16), "envs": 2, "batches": 1, "wait": True, "client": "bob"}
        for _ in range(30):
            message = waiter.ask("reserve", **want)["error"]["message"]
        found = re.search(r"ada holds 3 envs and has been silent for (\d+) s; .*lease .* in (\d+) s", message)
        assert int(found[1]) + int(found[2]) in (60, 61)
        wait_until(
            lambda: (
                waiter.ask("reserve", **want)
                and "waiting bob for 2 envs" in quick_command("status", worker.address).stdout
            )
        )
        waiter.ask("reserve", **want | {"envs": 0})
        assert report(worker)["waiting"] == []
        holder.ask("close", force=True)
    wait_until(lambda: "WARNING refused bob: no room for 2 envs" in worker.log)
    assert worker.log.count("refused bob") < 10


def test_status_tells_a_refused_key_from_a_worker_that_is_down(worker, tmp_path):
    keys.generate(tmp_path)
    result = quick_command("status", worker.address, "--keys", tmp_path, "--timeout", 30)
    assert result.returncode == 1 and f"{worker.address}  refuses this client" in result.stdout
    result = quick_command("status", worker.address, "--keys", tmp_path, "--timeout", 30, "--json")
    assert json.loads(result.stdout)[0]["refused"] is True


@pytest.mark.parametrize("handling", ["SIG_DFL", "SIG_IGN"])
def test_sighup_drains_unless_it_was_ignored_at_the_start(folder, handling):
    code = (
        f"import signal, zmqvec; signal.signal(signal.SIGHUP, signal.{handling}); "
        f"zmqvec.serve('{folder}/other/physics.py:Sim', bind='127.0.0.1:0', on_ready=print, grace=60)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", code], cwd=ROOT, **pipes) as process:
        try:
            process.address = process.stdout.readline().strip()
            with Raw(process) as raw:
                raw.ask("open", num_envs=1, handover=True)
                process.send_signal(signal.SIGHUP)
                if handling == "SIG_IGN":
                    assert [raw.ask("hello")["draining"] for _ in range(2)] == [False, False]
                    process.terminate()
                assert raw.receive()["op"] == "leaving"
                process.send_signal(signal.SIGHUP)  # Unlike a second SIGTERM, it is no call to hurry.
                raw.send("close")
                assert "at close" in process.communicate(timeout=30)[1] and process.returncode == 0
        finally:
            process.kill()
