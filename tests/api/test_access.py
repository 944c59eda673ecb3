"""Keys, ownership, and what the operator allows."""

import shutil
import stat

import numpy as np
import pytest
import zmq
from zmq.auth import load_certificate

import zmqvec
from tests.support.operating import Raw, assert_works, quick_command, report
from tests.support.tool_env import TOOL
from tests.support.workers import Worker, wait_until
from zmqvec import RefusedError
from zmqvec.transport import keys as key_folders


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access") / "keys"
    assert quick_command("keygen", folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def locked(keys):
    with Worker(TOOL, "--keys", keys, "--max-envs-per-client", 4) as worker:
        yield worker


@pytest.fixture(scope="module")
def plain():
    with Worker(TOOL, "--allow-kwarg", "gain", "--allow-kwarg", "size", "--allow-attr", "gain") as worker:
        yield worker


def test_keygen_makes_private_certificates_in_the_stored_layout(keys):
    files = {str(path.relative_to(keys)) for path in keys.glob("*.key*")}
    assert files == {"server.key", "server.key_secret", "client.key", "client.key_secret"}
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [keys, *keys.rglob("*")])
    for side, public_file in (("server", "server.key"), ("client", "authorized/client.key")):
        public, secret = load_certificate(keys / f"{side}.key_secret")
        assert zmq.curve_public(secret) == public
        assert load_certificate(keys / public_file) == (public, None)


def test_each_side_needs_only_its_files_in_the_stored_format(tmp_path):
    def write(name, *pair):
        newline = "\r\n" if "ada" in name else "\n"  # Hers came from Windows.
        lines = [f'    {kind}-key = "{key.decode()}"' for kind, key in zip(("public", "secret"), pair)]  # noqa: B905
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(newline.join(["# A comment", "metadata", "curve", *lines, ""]).encode())

    server, client = zmq.curve_keypair(), zmq.curve_keypair()
    write("worker/server.key_secret", *server)
    write("worker/authorized/ada.key", client[0])
    write("ada/server.key", server[0])
    write("ada/client.key_secret", *client)
    with (
        Worker(TOOL, "--keys", tmp_path / "worker") as worker,
        zmqvec.connect(worker.address, num_envs=1, keys=tmp_path / "ada") as envs,
    ):
        assert_works(envs)
        assert report(worker, tmp_path / "ada")["clients"] == ["ada"]


def test_keygen_never_replaces_a_key(keys):
    before = (keys / "server.key_secret").read_bytes()
    again = quick_command("keygen", keys)
    assert again.returncode == 1 and "already holds keys" in again.stderr
    assert (keys / "server.key_secret").read_bytes() == before


def test_keygen_refuses_a_name_that_is_a_path_before_it_writes(tmp_path):
    assert quick_command("keygen", tmp_path / "keys", "--client", "../ada").returncode == 2
    assert not list(tmp_path.iterdir())


def test_a_missing_key_is_refused(locked):
    with pytest.raises(RefusedError, match="needs a key"):
        zmqvec.connect(locked.address)


def test_a_key_that_was_never_allowed_is_refused_and_logged(locked, keys, tmp_path):
    key_folders.generate(tmp_path)
    with pytest.raises(RefusedError, match=r"another key than this client's server\.key"):
        zmqvec.connect(locked.address, keys=tmp_path)
    shutil.copy(keys / "server.key", tmp_path)
    with pytest.raises(RefusedError, match="never allowed"):
        zmqvec.connect(locked.address, keys=tmp_path)
    wait_until(lambda: "refused a key" in locked.log)


def test_a_client_with_keys_does_not_fall_back_to_plain_text(plain, keys):
    with pytest.raises(RefusedError, match="has no keys"):
        zmqvec.connect(plain.address, keys=keys)


@pytest.mark.parametrize("direct", [True, False])
def test_a_client_is_added_and_revoked_without_a_restart(locked, keys, direct, monkeypatch):
    name = f"ada-{direct}"
    assert quick_command("keygen", keys, "--client", name).returncode == 0
    monkeypatch.setenv("ZMQVEC_KEYS", str(keys / "clients" / name))
    with (
        zmqvec.connect(locked.address, num_envs=1, keys=keys) as other,
        zmqvec.connect(locked.address, num_envs=1, direct=direct) as envs,
    ):
        assert_works(envs)
        assert name in report(locked, keys)["clients"]
        (keys / "authorized" / f"{name}.key").unlink()
        wait_until(lambda: name not in report(locked, keys)["clients"])
        with pytest.raises(RefusedError, match="revoked"):
            envs.step([0])
        with pytest.raises(RefusedError, match="revoked"):
            zmqvec.connect(locked.address)
        assert_works(other)


def test_a_worker_fails_closed(tmp_path):
    refused = quick_command("serve", TOOL, "--bind", "127.0.0.1:0", "--keys", tmp_path)
    assert refused.returncode == 1 and "server.key_secret" in refused.stderr
    key_folders.generate(tmp_path)
    shutil.rmtree(tmp_path / "authorized")
    with Worker(TOOL, "--keys", tmp_path, "--insecure") as worker:
        with pytest.raises(RefusedError, match="never allowed"):
            zmqvec.connect(worker.address, keys=tmp_path)
        with pytest.raises(RefusedError, match="needs a key"):
            zmqvec.connect(worker.address)
        assert "no client is allowed" in worker.log


def test_a_batch_answers_only_its_owner(locked, keys):
    with Raw(locked, keys) as owner, Raw(locked, key_folders.add_client(keys, "bob"), owner.batch) as other:
        assert "error" not in owner.ask("open", num_envs=1) and "error" not in owner.ask("reset")
        for op, number in (("reset", 1), ("reset", 2), ("open", 0)):  # A repeat would get the stored reply.
            assert other.ask(op, id=number, num_envs=1)["error"]["code"] == "unknown_batch"
        assert other.ask("renew", batches=[owner.batch])["unknown"] == [owner.batch]
        assert "error" not in other.ask("close", force=True)
        assert owner.ask("step", actions=[0])["obs"].tolist() == [[1]]
        shown = repr(report(locked, keys)) + locked.log
        secrets = [owner.batch.hex(), repr(owner.batch), *map(bytes.decode, key_folders.client_keys(keys))]
        assert not any(secret in shown for secret in secrets)
        owner.ask("close")


def test_limits_per_client_follow_the_key_whatever_name_it_claims(locked, keys):
    first, second = key_folders.add_client(keys, "cy"), key_folders.add_client(keys, "di")
    with zmqvec.connect(locked.address, num_envs=4, keys=first), Raw(locked, first) as again:
        assert "--max-envs-per-client" in again.ask("open", num_envs=1, client="di")["error"]["message"]
        with zmqvec.connect(locked.address, num_envs=4, keys=second) as envs:
            assert_works(envs)


@pytest.mark.parametrize("bind", ["0.0.0.0:0", "*:0", "[::]:0"])
def test_serve_refuses_an_open_address_without_keys(bind):
    with pytest.raises(RefusedError, match=r"--keys DIR.*--insecure"):
        zmqvec.serve(TOOL, bind=bind, on_ready=pytest.fail)


def test_only_names_in_the_catalog_open(plain):
    for name in ("CartPole-v1", "tests.support.tool_env:noisy", TOOL.lower()):
        with pytest.raises(RefusedError, match=TOOL):
            zmqvec.connect(plain.address, env=name)
        with Raw(plain) as raw:
            assert raw.ask("open", env=name, num_envs=1)["error"]["code"] == "unknown_env"


def test_arguments_need_allow_kwarg(plain):
    kwargs = {"gain": 3, "max_episode_steps": 1}
    with zmqvec.connect(plain.address, num_envs=1, env_kwargs=kwargs, render_mode="rgb_array") as envs:
        envs.reset()
        _, rewards, _, truncations, _ = envs.step([0])
        assert (rewards[0], truncations[0], envs.render()[0].shape) == (3, True, (31, 45, 3))
    for kwargs in ({"say": "x"}, [{"gain": 2}, {"say": "x"}]):
        with pytest.raises(RefusedError, match="--allow-kwarg say"):
            zmqvec.connect(plain.address, num_envs=2, env_kwargs=kwargs)


@pytest.mark.parametrize("direct", [True, False])
def test_calls_and_changes_need_allow_attr(plain, direct):
    with zmqvec.connect(plain.address, num_envs=2, direct=direct) as envs:
        envs.set_attr("gain", [2, 3])
        for refused in (envs.call, envs.get_attr):
            with pytest.raises(RefusedError, match="--allow-attr double"):
                refused("double")
        with pytest.raises(RefusedError, match="--allow-attr pid"):
            envs.set_attr("pid", 0)
        assert envs.get_attr("gain") == (2, 3)
        assert_works(envs)


def test_all_allows_every_public_name_and_no_other():
    with (
        Worker(TOOL, env={"ZMQVEC_ALLOW_KWARG": "all", "ZMQVEC_ALLOW_ATTR": "all"}) as worker,
        zmqvec.connect(worker.address, num_envs=1, env_kwargs={"gain": np.int64(2)}) as envs,
    ):
        assert envs.call("double") == (4,)
        for name in ("_count", "__class__", "action_space.n"):
            with pytest.raises(RefusedError, match="underscore or a dot"):
                envs.get_attr(name)
