"""Where a worker's snapshot keys come from, and `zmqvec reseal`."""

import os
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest

import zmqvec
from tests.support.operating import Raw, quick_command, report
from tests.support.workers import Worker
from zmqvec import RefusedError
from zmqvec.client.snapshot import rows_of, snapshot_of
from zmqvec.protocol.seals import fingerprint
from zmqvec.transport import keys
from zmqvec.worker.config import make_settings
from zmqvec.worker.snapshot_keys import find_keys, read_key

TEXT = "00112233445566778899aabbccddeeff" * 2


def key_of(tmp_path, content):
    (path := tmp_path / "key").write_bytes(content)
    return read_key(path)


def test_a_key_file_gives_the_key_that_it_always_did(tmp_path):
    assert fingerprint(key_of(tmp_path, TEXT.encode())) == "95201d1edab31b62"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}{}\n", " {}{}\r\n\r\n", "{}\r\n{}"])
def test_text_gives_the_same_key_however_it_was_saved(tmp_path, encoding, form):
    saved = form.format(TEXT[:40], TEXT[40:]).encode(encoding)
    assert key_of(tmp_path, saved) == key_of(tmp_path, TEXT.encode())


def test_every_random_byte_counts(tmp_path):
    data = bytes(range(128, 160))
    assert len({key_of(tmp_path, each) for each in (data, data + b"\n", b" " + data)}) == 3


@pytest.mark.parametrize("content", [b"", b"secret\n", b" " * 40, b"x" * 70_000], ids=len)
def test_a_file_that_cannot_be_a_key_is_refused(tmp_path, content):
    with pytest.raises(RefusedError, match=r"is no snapshot key.*keygen --snapshot-key"):
        key_of(tmp_path, content)


def test_a_missing_file_is_named_but_a_key_in_its_place_is_not_repeated():
    with pytest.raises(RefusedError, match="cannot read the snapshot key no/such"):
        find_keys(["no/such"], None)
    with pytest.raises(RefusedError, match="not the key itself") as refusal:
        find_keys([TEXT], None)
    assert TEXT not in str(refusal.value)


def test_a_key_folder_gives_a_key_that_its_secret_file_stands_for(tmp_path):
    for name in "ab":
        keys.generate(tmp_path / name)
    derived = find_keys([], tmp_path / "a")
    assert (
        derived
        == find_keys([tmp_path / "a/server.key_secret"], tmp_path / "b")
        != find_keys([], tmp_path / "b")
    )
    with pytest.raises(RefusedError, match="is a public key"):
        find_keys([tmp_path / "a/server.key"], None)


def test_workers_that_start_at_once_make_one_private_key(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(lambda _: find_keys([], None), range(16)))) == 1
    (made,) = (tmp_path / ".config/zmqvec").iterdir()
    assert (made.name, made.stat().st_mode & 0o777) == ("snapshot.key", 0o600)


def test_without_a_home_the_worker_says_what_to_pass():
    nowhere = {"HOME": os.devnull, "XDG_CONFIG_HOME": None}
    result = quick_command("serve", "CartPole-v1", "--allow-snapshots", "--bind", "127.0.0.1:0", env=nowhere)
    assert result.returncode == 1 and "Pass --snapshot-key FILE" in result.stderr


def test_keygen_makes_a_key_once(tmp_path):
    first, second = (quick_command("keygen", "--snapshot-key", tmp_path / "pool/key") for _ in range(2))
    assert (first.returncode, second.returncode, first.stdout.replace("Made", "Kept")) == (
        0,
        0,
        second.stdout,
    )
    assert fingerprint(read_key(tmp_path / "pool/key")) in first.stdout
    assert quick_command("keygen").returncode == 2


def test_keys_are_named_in_a_file_or_a_variable(tmp_path, monkeypatch):
    (config := tmp_path / "worker.toml").write_text("snapshot_keys = ['new key', '/old']")
    assert make_settings(["CartPole-v1"], {"config": config}).snapshot_keys == (f"{tmp_path}/new key", "/old")
    monkeypatch.setenv("ZMQVEC_SNAPSHOT_KEY", "a b, c")
    assert make_settings(["CartPole-v1"], {"config": config}).snapshot_keys == ("a b", "c")


def test_hello_offers_snapshots_only_if_they_are_allowed(tmp_path):
    paths = [tmp_path / name for name in ("new,er", "old")]
    for path in paths:
        path.write_text(TEXT + path.name)
    flags = ["--snapshot-key", paths[0], "--snapshot-key", paths[1]]
    with Worker("CartPole-v1", *flags) as worker, Raw(worker) as raw:
        hello = raw.ask("hello")
        assert "snapshots" not in hello["features"] and not hello["snapshot_keys"]
        assert "no effect without --allow-snapshots" in worker.log
    with Worker("CartPole-v1", *flags, "--allow-snapshots") as worker, Raw(worker) as raw:
        hello = raw.ask("hello")
        assert "snapshots" in hello["features"]
        assert hello["snapshot_keys"] == [fingerprint(read_key(path)) for path in paths]
        assert TEXT not in worker.log + str(report(worker))


@pytest.fixture
def saved(tmp_path):
    """The file of a snapshot from `make_vec`, just after a reset with the seed 3."""
    with zmqvec.make_vec("CartPole-v1", 2, processes=0) as envs:
        envs.reset(seed=3)
        envs.snapshot().save(path := tmp_path / "run.snapshot")
    return path


def test_a_pool_takes_a_snapshot_once_it_is_resealed_with_any_of_its_keys(tmp_path, saved):
    for name in ("new", "old"):
        (tmp_path / name).write_text(TEXT + name)
    (config := tmp_path / "worker.toml").write_text("allow_snapshots = true\nsnapshot_keys = ['new', 'old']")
    reference = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    with Worker("CartPole-v1", "--config", config) as worker, zmqvec.connect(worker.address, 2) as envs:
        with pytest.raises(RefusedError, match="zmqvec reseal"):
            envs.restore(zmqvec.Snapshot.load(saved))
        adopted = quick_command("reseal", saved, env={"ZMQVEC_SNAPSHOT_KEY": str(tmp_path / "old")})
        assert "came from make_vec" in adopted.stdout and "You are trusting its author" in adopted.stdout
        renewed = quick_command("reseal", saved, tmp_path / "copy", "--config", config)
        assert "trusting" not in renewed.stdout and report(worker)["snapshot_keys"][0] in renewed.stdout
        for path in (saved, tmp_path / "copy"):
            assert (envs.restore(zmqvec.Snapshot.load(path))[0] == reference.reset(seed=3)[0]).all()
            assert (envs.step([0, 1])[0] == reference.step([0, 1])[0]).all()


@pytest.mark.parametrize("damage", ["cut short", "altered after it was sealed"])
def test_reseal_leaves_a_damaged_snapshot_as_it_is(tmp_path, saved, damage):
    if damage == "cut short":
        saved.write_bytes(saved.read_bytes()[:-1])
    else:
        snapshot_of([row._replace(state=b"other") for row in rows_of(zmqvec.Snapshot.load(saved))]).save(
            saved
        )
    before = saved.read_bytes()
    (tmp_path / "key").write_text(TEXT)
    result = quick_command("reseal", saved, "--snapshot-key", tmp_path / "key")
    assert (result.returncode, damage in result.stderr, saved.read_bytes()) == (2, True, before)
