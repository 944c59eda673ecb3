"""Workers that are sick, down or late, among good ones. tests/unit/test_health.py has the rules over time."""

import contextlib
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.faulty_envs import Walk, ended
from tests.support.noise import user_warnings
from tests.support.proxy import Proxy
from tests.support.sick_envs import Ward
from tests.support.workers import wait_until
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.pool.background import Background
from zmqvec.pool.discovery import Discovery
from zmqvec.transport import addresses
from zmqvec.transport.exchange import ask_all


@pytest.fixture(scope="module")
def running_wards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wards")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(lambda n: stack.enter_context(Ward(folder / str(n), "--cores", 1)), range(4)))


@pytest.fixture
def wards(running_wards):
    for ward in running_wards:
        ward.make("")
    return running_wards


@pytest.fixture
def start(stack):
    """Return a function that opens and resets Patients, and their reference."""

    def start(wards, num_envs, **options):
        workers = [ward.address if isinstance(ward, Ward) else ward for ward in wards]
        options = {"on_failure": "replay", "connect_timeout": 60, "env_kwargs": {"length": 1000}} | options
        envs = stack.enter_context(zmqvec.connect(workers, num_envs, **options))
        reference = SyncVectorEnv([lambda: Walk(length=1000)] * num_envs)
        np.testing.assert_equal(envs.reset(seed=0), reference.reset(seed=0))
        return envs, reference

    return start


@pytest.fixture
def all_are_heard(monkeypatch):
    """The client waits for a worker that a busy machine holds up, and does not go on with the others."""
    monkeypatch.setattr("zmqvec.pool.search._HOME_PATIENCE", 30)
    monkeypatch.setattr("zmqvec.pool.starting._STRAGGLER_SECONDS", 30)


def agree(envs, reference, steps=3):
    for _ in range(steps):
        actions = np.ones(envs.num_envs, np.int64)
        np.testing.assert_equal(envs.step(actions), reference.step(actions))


def homes(envs):
    return [row["worker"] for row in envs.stats()]


def kill_runners(envs, *batches):
    pids = [envs.stats()[batch]["pid"] for batch in batches]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(map(ended, pids)))


@pytest.mark.parametrize("sickness", ["import", "spaces", "crash", "raise"])
@pytest.mark.usefixtures("all_are_heard")
def test_a_batch_leaves_a_sick_worker_and_loses_nothing(wards, start, sickness):
    good, bad = wards[:2]
    envs, reference = start([good, bad], 2)
    if sickness != "raise":  # An episode whose replay raises is given up there and then.
        agree(envs, reference)
    bad.make(sickness)
    if sickness in ("import", "spaces"):
        kill_runners(envs, 1)
    agree(envs, reference)
    assert homes(envs) == [good.address] * 2
    assert bad.built == 1


def test_a_batch_leaves_a_worker_on_which_it_hangs(wards, start):
    good, bad = wards[:2]
    envs, _ = start([good, zmqvec.Remote(bad.address, timeout=0.5, reset_timeout=60)], 2, max_restarts=50)
    bad.make("hang")
    envs.step(np.ones(2, np.int64))
    assert good.built > 1


@pytest.mark.usefixtures("all_are_heard")
def test_under_restart_a_batch_leaves_a_worker_that_answers_all_but_real_steps(wards, start):
    good, bad = wards[:2]
    bad.make("crash")
    envs, _ = start([good, bad], 2, on_failure="restart")
    failures = sum("worker_failure" in envs.step(np.ones(2, np.int64))[4] for _ in range(10))
    assert (failures, homes(envs)) == (2, [good.address] * 2)


@pytest.mark.usefixtures("all_are_heard")
def test_one_kill_of_each_runner_sends_no_batch_away(wards, start):
    envs, reference = start(wards[:2], 4, processes=2)
    before = homes(envs)
    kill_runners(envs, 0, 1)
    agree(envs, reference)
    assert homes(envs) == before


@pytest.mark.parametrize("sickness", ["import", "crash"])
@pytest.mark.usefixtures("all_are_heard")
def test_several_bad_workers_do_not_spend_the_budget(wards, start, sickness):
    envs, _ = start(wards, 1, on_failure="restart", max_restarts=2)
    assert homes(envs) == [wards[0].address]
    good = max(wards[1:], key=lambda ward: ward.address)  # Of equal workers, the last to be tried.
    for ward in wards:
        ward.make("" if ward is good else sickness)
    kill_runners(envs, 0)
    for _ in range(20):
        envs.step(np.ones(1, np.int64))
    assert homes(envs) == [good.address]
    assert all(ward.built for ward in wards)


@pytest.mark.parametrize("sickness", ["import", "crash"])
def test_an_env_that_fails_everywhere_raises_and_a_reset_uses_the_least_bad(wards, start, sickness):
    envs, reference = start(wards[:2], 1, on_failure="restart", max_restarts=2)
    for ward in wards:
        ward.make(sickness)
    kill_runners(envs, 0)
    with pytest.raises(zmqvec.ZmqVecError, match="max_restarts=2 is spent"):
        for _ in range(20):
            envs.step(np.ones(1, np.int64))
    for ward in wards:
        ward.make("")
    np.testing.assert_equal(envs.reset(seed=1), reference.reset(seed=1))
    agree(envs, reference)


def test_a_recovery_waits_for_room_at_no_cost_or_says_how_to(wards, start, stack, tmp_path, monkeypatch):
    small = stack.enter_context(Ward(tmp_path / "small", "--max-envs", 1))
    holder = stack.enter_context(zmqvec.connect(small.address, 1))
    proxy = stack.enter_context(Proxy(wards[0].address))
    options = {"direct": False, "max_restarts": 1}
    hasty, _ = start([zmqvec.Remote(proxy.address, connect_timeout=3)], 1, on_failure="raise", direct=False)
    patient, reference = start([proxy.address], 1, wait=60, **options)
    proxy.target = small.address
    proxy.cut()
    with pytest.raises(zmqvec.WorkerLostError):
        hasty.reset()
    with pytest.raises(zmqvec.WorkerLostError, match="Pass wait="):
        hasty.reset()
    hasty.close()

    # As if another client took the room each time, between `hello` and `open`.
    read, hellos = WorkerInfo.read, []
    monkeypatch.setattr(WorkerInfo, "read", lambda *a: hellos.append(1) or replace(read(*a), free=(1, 1)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (wait_until(lambda: len(hellos) > 12), holder.close()))
        agree(patient, reference)
    assert small.built == 2


def test_a_silent_worker_and_a_pool_that_hangs_hold_up_no_other_job(wards, late, stack):
    stack.callback((release := threading.Event()).set)
    background = stack.enter_context(contextlib.closing(Background()))
    held_up = [
        background.start(Discovery(names, None).survey(set(), 600, lambda found: False))
        for names in ([late.address], lambda: release.wait(600) and [])
    ]
    good = addresses.parse(wards[0].address)
    assert "error" not in background.start(ask_all({good: {"op": "hello"}}, None, 600)).result(60)[good]
    assert not any(each.done() for each in held_up)


# Workers that differ.


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A worker with a revision and a snapshot key of its own."""
    with keyed_ward(tmp_path_factory.mktemp("other"), "--revision", "v2") as ward:
        yield ward


def keyed_ward(folder, *flags):
    (folder / "key").write_text(os.urandom(32).hex())
    return Ward(folder / "ward", "--cores", 1, "--allow-snapshots", "--snapshot-key", folder / "key", *flags)


def test_a_mix_of_snapshot_keys_gets_one_warning(other, start, stack, tmp_path):
    first = stack.enter_context(keyed_ward(tmp_path))
    with user_warnings() as caught:
        envs, reference = start([first, other], 2, same_revision=False)
        (warning,) = caught
        kill_runners(envs, 0, 1)
        agree(envs, reference)
    assert len(caught) == 1 and warning.filename == __file__
    assert "different snapshot keys" in str(warning.message)


@pytest.mark.usefixtures("all_are_heard")
def test_same_revision_at_the_start(wards, other, start):
    with pytest.raises(zmqvec.RefusedError, match=r"same_revision.*v2.*min_workers"):
        start([other, wards[0]], 2, same_revision=True)
    envs, _ = start([other, *wards[:2]], 3, same_revision=True, min_workers=1)
    assert set(homes(envs)) == {wards[0].address, wards[1].address}


def test_another_revision_costs_no_restart_and_is_looked_at_again_after_its_own(wards, other, start, stack):
    proxy = stack.enter_context(Proxy(other.address))
    envs, reference = start([proxy.address], 1, same_revision=True, max_restarts=1, direct=False)
    proxy.target = wards[0].address  # It tells its revision only in the reply to `open`.
    proxy.cut()

    def restart_with_the_first():
        wait_until(lambda: wards[0].built and not envs._client.batches[0].id)
        accepted = proxy.accepted
        wait_until(lambda: proxy.accepted > accepted + 3)
        proxy.target = other.address
        proxy.cut()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(restart_with_the_first)
        agree(envs, reference)
    assert wards[0].built == 1


def test_under_restore_a_batch_goes_where_its_snapshots_can_be_read(wards, other, start, stack):
    home, twin = (stack.enter_context(Proxy(other.address)) for _ in range(2))
    options = {"on_failure": "restore", "direct": False, "same_revision": False}
    envs, reference = start([zmqvec.Remote(home.address, num_envs=1), wards[0], twin.address], 1, **options)
    agree(envs, reference)
    home.target = wards[0].address
    home.cut()
    agree(envs, reference)
    assert homes(envs) == [twin.address]


# Starting with fewer workers.


@pytest.fixture
def late(wards, stack):
    """An address at which nothing listens until `accept()`."""
    proxy = stack.enter_context(Proxy(wards[3].address))
    proxy.refuse()
    return proxy


@pytest.fixture
def dns(monkeypatch, stack):
    """Names that end in .test stand for what this dict says. "hang" blocks, and a missing one fails."""
    hosts, look_up, release = {}, socket.getaddrinfo, threading.Event()

    def getaddrinfo(host, *args, **kwargs):
        if not host.endswith(".test"):
            return look_up(host, *args, **kwargs)
        found = hosts.get(host)
        hosts["asked"] = hosts.get("asked", 0) + 1
        if found == "hang":
            release.wait(120)
        if found in (None, "hang"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up(found, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    stack.callback(release.set)
    return hosts


def named(host, ward):
    return ward.address.replace("127.0.0.1", host)


def test_a_run_starts_without_a_worker_that_is_down_and_recovers_onto_it(wards, start, late, caplog):
    envs, reference = start([late.address, wards[0]], 2, min_workers=1)
    assert homes(envs) == [wards[0].address]
    assert late.address in caplog.messages[0]
    agree(envs, reference)
    late.accept()
    wards[0].make("import")
    kill_runners(envs, 0)
    agree(envs, reference)
    assert homes(envs) == [late.address]


def test_a_remotes_seed_and_arguments_stay_with_its_env_ids(wards, late):
    remotes = [
        wards[0].address,
        zmqvec.Remote(late.address, num_envs=2, seed=100, env_kwargs={"length": 2}),
        zmqvec.Remote(wards[1].address, env_kwargs=[{"length": 3}], seed=200),
        late.address,
    ]
    reference = SyncVectorEnv([lambda n=n: Walk(length=n) for n in (9, 9, 2, 2, 3, 9, 9)])
    with zmqvec.connect(
        remotes, 7, min_workers=2, seed=0, env_kwargs={"length": 9}, connect_timeout=60
    ) as envs:
        np.testing.assert_equal(envs.reset(), reference.reset(seed=[0, 1, 100, 101, 200, 5, 6]))
        agree(envs, reference, 12)


@pytest.mark.parametrize("sickness", ["import", "spaces"])
@pytest.mark.usefixtures("all_are_heard")
def test_a_run_starts_without_a_worker_that_cannot_open_its_batch(wards, start, caplog, sickness):
    wards[0].make(sickness)
    envs, reference = start(wards[:3], 3, min_workers=2)
    assert set(homes(envs)) == {wards[1].address, wards[2].address}
    assert wards[0].address in caplog.messages[0]
    agree(envs, reference)


def test_with_too_few_that_can_open_the_envs_own_error_is_raised(wards):
    wards[0].make("import")
    with pytest.raises(ImportError, match=r"(?s)libsim.*2 workers are needed.*only 1"):
        zmqvec.connect([ward.address for ward in wards[:2]], 2, min_workers=2, connect_timeout=60)


def test_errors_name_each_missing_worker_and_the_way_out(wards, late, dns):
    dns["slow.test"] = "hang"
    workers = [late.address, "slow.test", "gone.test"]
    with pytest.raises(zmqvec.WorkerLostError, match=r"(?s)only 0.*not answer.*did not end.*gone.test"):
        zmqvec.connect(workers, 2, min_workers=1, connect_timeout=0.5)
    with pytest.raises(zmqvec.WorkerLostError, match=r"slow\.test.*did not end"):
        zmqvec.connect(
            [wards[0].address, zmqvec.Remote("slow.test", connect_timeout=0.3)], connect_timeout=60
        )


@pytest.mark.parametrize("before", [None, "127.0.0.2"], ids=["missing", "stale"])
def test_a_name_is_looked_up_afresh_until_the_deadline(wards, start, dns, before):
    dns["sim.test"] = before
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (wait_until(lambda: dns.get("asked")), dns.update({"sim.test": "127.0.0.1"})))
        envs, _ = start([named("sim.test", wards[0])], 1)
    assert homes(envs) == [wards[0].address]


def test_a_pool_is_listed_afresh_until_enough_answer(wards):
    listings = iter([[]])
    pool = SimpleNamespace(keys=None, addresses=lambda: next(listings, [wards[0].address]))
    with zmqvec.connect(pool, 1, min_workers=1, connect_timeout=60) as envs:
        assert homes(envs) == [wards[0].address]


def test_look_ups_that_hang_hold_up_neither_the_start_nor_a_recovery(wards, start, dns):
    dns.update({"slow.test": "hang", "a.test": "127.0.0.1", "b.test": "127.0.0.1"})
    names = ["slow.test", named("a.test", wards[0]), named("b.test", wards[1])]
    envs, reference = start(names, 2, min_workers=2)
    dns.update({"a.test": "hang", "b.test": None})
    wards[0].make("import")
    kill_runners(envs, 0)
    agree(envs, reference)
    assert homes(envs) == [wards[1].address] * 2


@pytest.mark.parametrize(
    ("workers", "options", "message"),
    [
        ("5555,5556", {"min_workers": 1}, "min_workers needs num_envs"),
        ("5555,5556", {"min_workers": 0, "num_envs": 2}, "at least 1"),
        ("5555,5556", {"min_workers": 3, "num_envs": 2}, "only 2 addresses"),
        ([zmqvec.Remote("5555", seed=1)], {"min_workers": 1, "num_envs": 2}, "needs its own num_envs"),
        ([zmqvec.Remote("5555", num_envs=3)], {"min_workers": 1, "num_envs": 2}, "add up to 3"),
        ("5555", {"same_revision": "yes"}, "same_revision must be one of"),
    ],
)
def test_a_mistake_raises_before_any_worker_is_asked(workers, options, message, monkeypatch):
    monkeypatch.delattr("zmqvec.pool.discovery.ask_all")
    with pytest.raises(ValueError, match=message):
        zmqvec.connect(workers, **options)


@pytest.mark.parametrize("option", ["min_workers", "same_revision"])
def test_make_vec_refuses_the_options_of_a_pool(option):
    with pytest.raises(TypeError, match=f"only connect takes '{option}'"):
        zmqvec.make_vec("CartPole-v1", 1, **{option: 1})
