"""What an operator gives an env stays with the operator, and a client's envs stay with that client."""

from functools import partial

import gymnasium as gym
import pytest

import zmqvec
from tests.support.operating import Raw, report
from tests.support.secret_envs import CRASH, RAISE, Licensed, Login
from tests.support.tool_env import TOOL
from tests.support.workers import Worker
from zmqvec import EnvError, RefusedError, WorkerLostError
from zmqvec.envs.attributes import Access
from zmqvec.envs.redaction import redact, secret_texts
from zmqvec.transport.keys import add_client, generate

SECRET = "secret-of-the"  # How each of them starts.


@pytest.fixture(scope="module")
def witness(tmp_path_factory):
    return tmp_path_factory.mktemp("secrets") / "witness"


@pytest.fixture(scope="module")
def worker(witness):
    config = witness.with_name("worker.toml")
    config.write_text(
        f"""
        allow_kwargs = ["level", "typo"]
        environ.SIM_SERVER = "{SECRET}-variable"
        [envs.licensed]
        target = "tests.support.secret_envs:Licensed-v0"
        kwargs = {{ token = "{SECRET}-operator", witness = "{witness}" }}
        allow_attrs = ["level"]
        [envs.registered]
        target = "tests.support.secret_envs:Licensed-v0"
        [envs.metered]
        target = "tests.support.secret_envs:metered"
        [envs.open]
        target = "tests.support.secret_envs:metered"
        allow_attrs = ["spec", "token"]
        [envs.CartPole-v1]
        """
    )
    with Worker("--config", config) as worker:
        yield worker


@pytest.mark.parametrize("direct", [True, False])
def test_only_standard_and_allowed_attributes_can_be_read(worker, witness, direct):
    with zmqvec.connect(worker.address, 1, env="licensed", direct=direct) as envs:
        for name in ("token", "audited", "unwrapped", "env", "agents", "get_wrapper_attr"):
            with pytest.raises(RefusedError, match=f"--allow-attr {name}"):
                envs.get_attr(name)
        with pytest.raises(AttributeError):
            envs.get_attr("missing")
        with pytest.warns(match="repr"):
            infos = envs.reset(seed=3)[1]
        assert envs.get_attr("level") == (1,) and envs.np_random_seed == (3,) and envs.np_random
        assert envs.get_attr("action_space") == (envs.single_action_space,)
        assert envs.metadata["author"] == "ada" and "--allow-attr metadata" in envs.metadata["config"]
        assert envs.metadata["render_modes"] == ["rgb_array", "<hidden>"]
        assert SECRET not in repr([envs.metadata, envs.get_attr("metadata"), infos])
    assert not witness.exists()


def test_asking_whether_an_attribute_exists_runs_no_property(worker, witness):
    with Raw(worker) as raw:
        raw.ask("open", env="licensed", num_envs=1)
        assert raw.ask("invoke", kind="has", name="audited")["results"] == [True]
        assert raw.ask("invoke", kind="has", name="missing")["results"] == [False]
        assert raw.ask("invoke", kind="get", name="audited")["error"]["code"] == "not_allowed"
        raw.ask("close")
    assert not witness.exists()


@pytest.mark.parametrize("env", ["licensed", "registered", "metered"])
def test_a_spec_has_only_the_clients_own_arguments(worker, env):
    with zmqvec.connect(worker.address, 2, env=env, processes=1, env_kwargs=[{"level": 2}, {}]) as envs:
        specs = [envs.spec, *envs.get_attr("spec")]
    assert [spec.kwargs for spec in specs] == [{"level": 2}, {"level": 2}, {}]
    assert {(spec.id, spec.max_episode_steps) for spec in specs} == {("Licensed-v0", 77)}
    assert SECRET not in repr(specs)
    with pytest.raises(gym.error.Error, match="entry_point"):  # Rather than an env with other arguments.
        gym.make(specs[0])


def test_a_spec_with_nothing_to_hide_or_that_is_allowed_is_whole(worker):
    with zmqvec.connect(worker.address, 1, env="CartPole-v1") as envs:
        assert envs.spec == gym.make("CartPole-v1").spec
    with zmqvec.connect(worker.address, 1, env="open") as envs:
        assert envs.get_attr("token") == (envs.spec.kwargs["token"],) == (f"{SECRET}-factory",)


def test_errors_do_not_quote_what_the_operator_gave(worker):
    errors = []
    for env in ("licensed", "registered", "metered"):
        with pytest.raises(EnvError, match="unexpected keyword argument 'typo'") as raised:
            zmqvec.connect(worker.address, 1, env=env, env_kwargs={"typo": 1})
        errors.append(raised.value)
    with zmqvec.connect(worker.address, 1, env="licensed") as envs:
        for options, error in ((RAISE, EnvError), (CRASH, WorkerLostError)):
            with pytest.raises(error, match="no seat for <hidden> at <hidden>") as raised:
                envs.reset(options=options)
            errors.append(raised.value)
    assert 'secret_envs.py", line' in errors[2].remote_traceback
    with Raw(worker) as raw:
        assert SECRET not in repr([*map(str, errors), report(worker), raw.ask("hello")])


def test_values_are_found_inside_arguments_and_short_ones_garble_no_words():
    table = [[0.5] * 1000] * 1000
    kwargs = {"table": table, "login": Login("hunter2"), "pin": 4815162342, "arm": "low", "gpu": "0"}
    secrets = secret_texts(kwargs, partial(Licensed, b"key\\bytes"))
    text = redact("hunter2, 4815162342, b'key\\\\bytes' and 'low' are too slow on '0'", secrets)
    assert text == "<hidden>, <hidden>, b'<hidden>' and <hidden> are too slow on '0'"


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ("https://bob:hunter2hunter2@db.invalid:99/x?to=a@b", "hunter2hunter2"),
        ("postgres://bob:hunter%402@db.invalid/x", "hunter@2"),
        ("redis://:hun/ter@2@db.invalid", "hun/ter@2"),
        ("https://hunter2@git.invalid/x", "hunter2"),
        ("https://db.invalid/x?v=2&key=hunter%2B2&w=3", "hunter+2"),
        ("Server=db.invalid;Pwd=hunter two;Port=1", "hunter two"),
        ("Server=db.invalid;Pwd={hunter;2}", "hunter;2"),
        ("host=db.invalid password=hunter2== port=1", "hunter2=="),
        ("host=db.invalid password='hunter two'", "hunter two"),
        ("Authorization: Bearer hunter2", "hunter2"),
    ],
)
def test_a_secret_inside_a_value_is_hidden_without_the_rest(value, secret):
    assert redact(f"denied: {secret}!", secret_texts({"db": value})) == "denied: <hidden>!"


def test_metadata_keeps_the_standard_words_that_an_operator_also_gave():
    metadata = {"render_modes": ["rgb_array"], "autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    assert Access(secrets=secret_texts("rgb_array", "NextStep")).shown_metadata(metadata) == metadata


def runner(worker, env, keys=None):
    with Raw(worker, keys) as raw:
        pid = raw.ask("open", env=env, num_envs=1)["pid"]
        raw.ask("close")
    return pid


@pytest.fixture
def warm_config(tmp_path):
    (path := tmp_path / "worker.toml").write_text(
        f"""
        keep_warm = true
        envs.own = {{ target = "{TOOL}" }}
        envs.common = {{ target = "{TOOL}", keep_warm_for_all = true }}
        """
    )
    return path


def test_warm_envs_go_only_to_the_same_key_unless_they_are_for_all(warm_config, tmp_path):
    generate(keys := tmp_path / "keys")
    ada = add_client(keys, "ada")
    with Worker("--config", warm_config, "--keys", keys) as worker:
        first, others, again = (runner(worker, "own", each) for each in (keys, ada, keys))
        assert first == again != others
        assert runner(worker, "common", keys) == runner(worker, "common", ada)


def test_an_insecure_worker_keeps_only_envs_that_are_for_all(warm_config):
    with Worker("--config", warm_config, "--insecure") as worker:
        assert runner(worker, "own") != runner(worker, "own")
        assert runner(worker, "common") == runner(worker, "common")
        assert "--keep-warm-for-all" in worker.log
