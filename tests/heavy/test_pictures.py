"""What a worker shows to those who watch it: pictures, events and episodes."""

import os
import re
import signal
import time
import urllib.request
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.operating import Raw, quick_command, report
from tests.support.reference import assert_same, sync
from tests.support.tools import need_module
from tests.support.watched_envs import (
    PAINTER,
    Painter,
    has_image,
    has_reason,
    own_name,
    pictures_once,
    watching,
)
from tests.support.workers import SNAPSHOT_KEY, Worker, wait_until
from zmqvec.protocol.features import HAS_DIRECT
from zmqvec.transport import keys

CAMERA = "tests.support.envs:Camera"


@pytest.fixture(scope="module")
def worker():
    names = [f"painter={PAINTER}"]
    flags = ["--allow-watch", "--allow-kwarg", "all", "--allow-attr", "all"]
    flags += ["--allow-snapshots", "--snapshot-key", SNAPSHOT_KEY]
    names += ["muralist=tests.support.watched_envs:Muralist", "slow=tests.support.watched_envs:SlowPainter"]
    with Worker(*names, f"camera={CAMERA}", "CartPole-v1", *flags) as worker:
        yield worker


def connect(worker, env="painter", num_envs=2, render_mode="rgb_array", **options):
    options = {"processes": 1} | options
    return zmqvec.connect(worker.address, env=env, num_envs=num_envs, render_mode=render_mode, **options)


def step_alike(envs, reference, until):
    """Step both with the same actions until a condition holds, and a few times more."""

    def step():
        actions = reference.action_space.sample()
        assert_same(envs.step(actions), reference.step(actions))
        return until()

    wait_until(step, "enough pictures", 60)
    for _ in range(10):
        step()


def painters(count, **kwargs):
    return SyncVectorEnv([lambda: Painter(**kwargs)] * count)


@pytest.mark.parametrize("direct", [True, False])
def test_pictures_are_the_latest_image_observations(worker, direct):
    options = {"render_mode": None, "env_kwargs": {"noise": True, "nested": True}, "direct": direct}
    with connect(worker, "camera", 5, processes=2, **options) as envs:
        pictures_once(worker, has_reason("waits for a reset"))
        envs.reset(seed=0)
        obs = envs.step([1] * 5)[0]["rgb"]
        pictures = pictures_once(
            worker, lambda each: np.array_equal(each.get("image"), obs[each["index"]]), count=4
        )
        assert [(each["index"], each["env"]) for each in pictures] == [(n, "camera") for n in range(4)]
        assert len({each["slot"] for each in pictures}) == 2
        assert pictures_once(worker, has_image, count=1, size=50)[0]["image"].shape == (40, 40, 3)


@pytest.mark.parametrize(
    "options", [{"direct": True}, {"direct": False, "threads": 2, "share": True}], ids=str
)
def test_a_render_that_changes_its_env_and_its_class_changes_no_result(worker, options):
    with connect(worker, **options) as envs, watching(worker) as seen:
        reference = painters(2)
        assert_same(envs.reset(seed=3), reference.reset(seed=3))
        step_alike(envs, reference, until=lambda: len(seen) >= 3)
        if "threads" in options:  # Each env was built and stepped by one thread.
            assert [*map(len, envs.call("thread_ids"))] == [1, 1]


def test_a_render_that_draws_from_global_generators_changes_no_result(worker):
    rewards = []
    for watched in (False, True):
        with connect(worker, env_kwargs={"vice": "globals"}) as envs:
            envs.reset(seed=3)
            if watched:
                pictures_once(worker, has_image)
            rewards.append(envs.step([0, 0])[1])
    assert_same(*rewards)


@pytest.mark.parametrize("on_failure", ["replay", "restore"])
def test_watched_cartpoles_recover_exactly(worker, on_failure):
    need_module("pygame")
    with connect(worker, "CartPole-v1", on_failure=on_failure) as envs, watching(worker) as seen:
        reference = sync("CartPole-v1", 2)
        assert_same(envs.reset(seed=3), reference.reset(seed=3))
        step_alike(envs, reference, until=lambda: len(seen) >= 2)
        os.kill(envs.stats()[0]["pid"], signal.SIGKILL)
        step_alike(envs, reference, until=lambda: True)
        assert envs.stats()[0]["restarts"] == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"render_mode": None}, "--render-mode rgb_array"),
        ({"render_mode": "rgb_array_list"}, "--render-mode rgb_array"),
        ({"env_kwargs": {"vice": "raise"}}, r"RuntimeError('no display\x1b[2J')"),
        ({"env_kwargs": {"vice": "text"}}, "not height x width x 3"),
        ({"env_kwargs": {"vice": "crash"}}, "`render` crashed"),
    ],
    ids=["no mode", "list", "raises", "no array", "crashes"],
)
def test_a_missing_picture_has_a_reason_and_the_envs_go_on(worker, options, reason):
    with connect(worker, **options) as envs:
        reference = painters(2)
        assert_same(envs.reset(seed=3), reference.reset(seed=3))
        pictures_once(worker, has_reason(reason))
        step_alike(envs, reference, until=lambda: True)


def test_a_hung_runner_shows_as_busy_and_keeps_its_last_pictures(worker, tmp_path):
    with connect(worker) as envs:
        envs.reset(seed=0)
        pictures_once(worker, has_image)
        wait_until(lambda: report(worker)["batches"][-1]["busy_seconds"] == 0)
        envs.set_attr("gate", str(tmp_path / "open"))
        envs.step_async([0, 0])
        wait_until(lambda: report(worker)["batches"][-1]["busy_seconds"] > 0.3)
        pictures_once(worker, lambda each: has_image(each) and each["age_seconds"] > 0.3)
        (tmp_path / "open").touch()
        envs.step_wait()
        pictures_once(worker, lambda each: each["image"][0, 0, 1] == 1)  # It paints its number of steps.


@pytest.mark.skipif(not HAS_DIRECT, reason="needs the direct path")
def test_a_frozen_worker_that_is_owed_pictures_holds_up_no_direct_step(worker):
    with connect(worker, "muralist", 1, timeout=10) as envs, Raw(worker) as raw:
        envs.reset(seed=0)
        errors, runner = report(worker)["env_errors"], psutil.Process(envs.stats()[0]["pid"])
        ask = partial(raw.ask, "pictures", client=own_name(worker), size=1000)
        ask()
        wait_until(lambda: [each.status() for each in runner.children()] == ["zombie"], "the render")
        runner.suspend()
        try:
            # The picture is sent at the next order, and those are at least 50 ms apart.
            asked_at = time.monotonic()
            wait_until(lambda: ask() and time.monotonic() > asked_at + 0.2)
            os.kill(worker.pid, signal.SIGSTOP)
            runner.resume()
            envs.step([0])
            frozen_at = time.monotonic()
            with pytest.raises(zmqvec.EnvError):  # The runner tells its worker of this too.
                envs.step([Painter.POISON])
            envs.reset()
            envs.step([0])
            frozen_for = time.monotonic() - frozen_at
        finally:
            runner.resume()
            os.kill(worker.pid, signal.SIGCONT)
        wait_until(lambda: report(worker)["env_errors"] == errors + 1, "all that the runner had to tell")
        (picture,) = ask()["pictures"]
        assert picture["image"].shape == (1000, 1000, 3) and (picture["image"] == 7).all()
        assert picture["age_seconds"] > frozen_for


def test_events_tell_what_happened_in_order(worker):
    known = len(events := report(worker)["events"]) and events[-1]["number"]
    with connect(worker, on_failure="restart") as envs:
        client = own_name(worker)
        envs.reset(seed=0)
        os.kill(envs.stats()[0]["pid"], signal.SIGKILL)
        envs.step([0, 0])
    with Raw(worker) as moved, Raw(worker) as failed:
        moved.ask("open", env="painter", num_envs=1, client=client, move=True)
        moved.ask("reset")
        moved.ask("step", actions=[Painter.POISON])
        moved.ask("close", force=True)
        failed.ask("open", env="painter", num_envs=1, client=client, kwargs={"no_such": 1})
    events = [each for each in report(worker)["events"] if each["number"] > known]
    kinds = ["open", "crash", "recovery", "close", "move", "env_error", "kill", "failed_open"]
    assert [each["kind"] for each in events] == kinds
    assert {(each["client"], each["env"]) for each in events} == {(client, "painter")}
    assert "the action was poison" in events[5]["text"] and "SIGKILL" in events[1]["text"]


def test_status_counts_episodes_and_returns(worker):
    before = report(worker)
    with connect(worker, "camera", render_mode=None, env_kwargs={"length": 2}) as envs:
        envs.reset(seed=0)
        for _ in range(5):
            envs.step([1, 2])
        batch, table = report(worker)["batches"][-1], quick_command("status", worker.address).stdout
    assert (batch["episodes"], batch["return_sum"]) == (4, 12)
    assert re.search(r"camera +2 +direct .* 4 +3 +\d+ MiB", table) and "played  camera" in table
    after = report(worker)
    assert [after[key] - before[key] for key in ("episodes", "return_sum")] == [4, pytest.approx(12)]


def test_pictures_need_the_flag(shared_workers):
    with Raw(SimpleNamespace(address=shared_workers[0])) as raw:
        assert "pictures" not in raw.ask("hello")["features"]
        error = raw.ask("pictures", client="anyone")["error"]
    assert error["code"] == "not_allowed" and "--allow-watch" in error["message"]


def test_with_keys_only_the_owner_and_watchers_see_pictures_and_errors(tmp_path):
    keys.generate(tmp_path)
    for name in ("ada", "eve", "ops"):
        assert quick_command("keygen", tmp_path, "--client", name).returncode == 0
    ada, eve, ops = (tmp_path / "clients" / name for name in ("ada", "eve", "ops"))
    flags = ["--keys", tmp_path, "--render-mode", "rgb_array", "--allow-kwarg", "vice"]
    with (
        Worker(PAINTER, *flags, env={"ZMQVEC_ALLOW_WATCH": "true", "ZMQVEC_WATCHER": "ops"}) as worker,
        zmqvec.connect(worker.address, num_envs=1, keys=ada, env_kwargs={"vice": "tell"}) as envs,
    ):
        envs.reset(seed=0)
        for folder in (ada, ops):
            with Raw(worker, folder) as raw:
                wait_until(lambda raw=raw: has_image(raw.ask("pictures", client="ada")["pictures"][0]))
        with Raw(worker, eve) as raw:
            assert raw.ask("pictures", client="eve")["pictures"] == []
            error = raw.ask("pictures", client="ada")["error"]
        assert error["code"] == "not_allowed" and "--watcher eve" in error["message"]
        with pytest.raises(zmqvec.EnvError):
            envs.step([0])
        wait_until(lambda: report(worker, eve)["env_errors"])
        assert [repr(report(worker, each)).count("swordfish") for each in (ada, ops, eve)] == [2, 2, 0]


@pytest.fixture(scope="module")
def strict_worker():
    flags = ["--max-message-mb", 0.5, "--lease", 1, "--max-envs", 12, "--metrics-port", 0]
    need_module("prometheus_client")
    with Worker(f"camera={CAMERA}", "--allow-watch", *flags) as worker:
        yield worker


def test_a_reply_fits_the_message_limit_whatever_is_asked(strict_worker):
    with zmqvec.connect(strict_worker.address, num_envs=12, processes=3) as envs:
        envs.reset(seed=0)
        pictures = pictures_once(strict_worker, has_image, count=10**9, size=10**9)
    assert len(pictures) == 12 and sum(each["image"].nbytes for each in pictures) < 2**19


def test_watching_renews_no_lease_and_an_expiry_is_an_event(strict_worker):
    with Raw(strict_worker) as silent, Raw(strict_worker) as other:
        silent.ask("open", num_envs=12, client="silent")
        with watching(strict_worker):
            wait_until(lambda: report(strict_worker)["batches"][0]["state"] == "expired")
        other.ask("open", num_envs=1)
        other.ask("close")
    events = report(strict_worker)["events"]
    assert [each["kind"] for each in events if each["client"] == "silent"] == ["open", "expiry"]


def test_the_sum_of_returns_is_a_gauge_that_can_fall(strict_worker):
    with zmqvec.connect(strict_worker.address, num_envs=1) as envs:
        envs.reset(seed=0)
        for _ in range(7):
            envs.step([-0.5])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(re.search(r"metrics at (\S+)", strict_worker.log)[1], timeout=20) as response:
        lines = response.read().decode().splitlines()
    assert {"# TYPE zmqvec_return_sum gauge", 'zmqvec_return_sum{env="camera"} -3.5'} <= {*lines}
    assert 'zmqvec_episodes_total{env="camera"} 1.0' in lines


def test_a_runner_whose_queue_is_never_empty_still_takes_its_workers_orders(worker):
    with connect(worker, "slow", 8, render_mode=None) as envs, Raw(worker) as raw:
        envs.reset(seed=0)
        for env in range(8):
            envs.send([0], [env])
        reasons = []
        while len(reasons) < 40 and not any("render_mode" in each for each in reasons):
            for env in envs.recv()[-1]:
                envs.send([0], [env])
            reasons.append(raw.ask("pictures", client=own_name(worker))["pictures"][0]["reason"])
        assert "render_mode" in reasons[-1]
