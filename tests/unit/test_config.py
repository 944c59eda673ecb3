"""Settings from keywords, flags, variables and worker.toml."""

import dataclasses
import inspect
import math
import os
import re

import pytest

import zmqvec
from tests.support.workers import ROOT
from zmqvec.cli.serve import serve as serve_command
from zmqvec.worker.config import OPTIONS, from_flags, make_settings
from zmqvec.worker.settings import ENV_OPTIONS, WORKER_OPTIONS, Served, Settings

SAMPLE = ROOT / "tests/formats/worker.toml"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ZMQVEC_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def load(tmp_path):
    def load(content, *envs, **options):
        path = tmp_path / "worker.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return make_settings(envs, {"config": path, **options})

    return load


def test_the_stored_format_reads_as_it_always_did(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    limit = {"max_episode_steps": 50}
    sled = Served(
        "Schlitten-größe",
        f"{SAMPLE.parent}/../../server/costly_sim.py:Sled",
        num_envs=2,
        kwargs=limit | {"start_seconds": 0},
        allow_kwargs=("friction",),
        allow_attrs=("all",),
        envs_per_process=1,
        keep_warm=1.5,
        environ={"GPU": [0, 1], "PORT": {"start": 9000, "step": 10}, "CACHE": r"C:\cache\{slot}"},
    )
    assert make_settings([], {"config": SAMPLE}) == Settings(
        [Served("CartPole-v1", "CartPole-v1", 4, limit, keep_warm=math.inf, native=True), sled],
        bind=f"ipc://{SAMPLE.parent}/run/worker.sock",
        keys=f"{SAMPLE.parent}/keys",
        cores=3,
        max_envs=100,
        max_runners=10,
        max_envs_per_client=50,
        max_runners_per_client=5,
        max_message_mb=1.5,
        lease=30,
        lease_cap=90.5,
        grace=2,
        metrics_port=9100,
        metrics_host="127.0.0.1",
        log_format="json",
    )
    assert sled.slot_environ(3) == {"GPU": "1", "PORT": "9030", "CACHE": r"C:\cache\3", "ZMQVEC_SLOT": "3"}


def test_every_setting_has_a_keyword_a_flag_and_a_row_in_the_manual():
    fields = {field.name for cls in (Settings, Served) for field in dataclasses.fields(cls)}
    names = {*WORKER_OPTIONS, *ENV_OPTIONS}
    assert names == fields - {"envs", "private", "name", "target"}
    assert names | {"config"} == OPTIONS.keys()
    assert names - inspect.signature(serve_command).parameters.keys() == {"kwargs", "environ"}
    assert names <= set(re.findall(r"`(\w+)`", (ROOT / "docs/operating.md").read_text()))


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding, newline):
    text = 'lease = 5\n[envs."größe"]\ntarget = "CartPole-v1"\nkwargs.note = """a\nb"""\n'
    saved = ("\ufeff" * (encoding == "utf-16-be") + text.replace("\n", newline)).encode(encoding)
    assert load(saved) == load(text)


def test_keywords_win_over_variables_and_those_over_the_file(load, monkeypatch):
    text = "lease = 1\ngrace = 1\nmax_envs = 10\ninsecure = true\n"
    text += "[envs.CartPole-v1]\nnum_envs = 1\nnative = true"
    variables = {"LEASE": "2", "GRACE": " 2 ", "MAX_ENVS": "", "NUM_ENVS": "2", "INSECURE": "False"}
    for name, value in (variables | {"ALLOW_KWARG": "a, b", "CORES": "overridden"}).items():
        monkeypatch.setenv(f"ZMQVEC_{name}", value)
    settings = load(text, lease=3, grace=None, native=False, cores=1)
    assert (settings.lease, settings.grace, settings.max_envs, settings.insecure) == (3, 2, 10, False)
    assert settings.envs == [Served("CartPole-v1", "CartPole-v1", 2, allow_kwargs=("a", "b"))]


def test_named_envs_replace_the_files_catalog_and_keep_their_tables(load, monkeypatch):
    text = '[envs.a]\ntarget = "CartPole-v1"\nnum_envs = 3\n[envs.b]\ntarget = "Pendulum-v1"'
    monkeypatch.setenv("ZMQVEC_ENVS", "b, c=Acrobot-v1")
    assert load(text).envs == [Served("b", "Pendulum-v1"), Served("c", "Acrobot-v1")]
    assert load(text, "a").envs == [Served("a", "CartPole-v1", 3)]


def test_callables_are_served_under_their_own_name_or_a_given_one():
    def arm():
        raise AssertionError("the worker builds no env")

    assert make_settings([arm, {"leg": arm}], {}).envs == [Served("arm", arm), Served("leg", arm)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_env = 3", "`max_env` is not a setting. Did you mean `max_envs`"),
        ("Max-Runners = 3", "Did you mean `max_runners`"),
        ("zzz = 3", "The valid ones are bind, "),
        ("[env.a]", "Did you mean `envs`"),
        ("[envs.a]\nkeepwarm = true", "`envs.a.keepwarm` is not a setting. Did you mean `keep_warm`"),
        ("[envs.a]\nlease = 3", "`lease` is for the whole worker"),
        ('max_envs = "3"', "`max_envs` must be a whole number .*, got '3'"),
        ("max_envs = true", "`max_envs` must be a whole number"),
        ("max_runners = 5000", "from 1 to 4096"),
        ("lease = nan", "`lease` must be a finite number of seconds"),
        ('insecure = "false"', "`insecure` must be true or false"),
        ('bind = "udp://x"', "`bind`: invalid address"),
        ('keys = ""', "`keys` must be a path"),
        ("[envs.a]\nkeep_warm = -1", "`envs.a.keep_warm` must be true, false or a number"),
        ("[envs.a]\nallow_attrs = [1]", "`envs.a.allow_attrs` must be a list of names"),
        ("[envs.a]\nenviron.GPU = []", "GPU must be text or a number"),
        ("[envs.a]\nenviron.PORT = {start = 1, stride = 2}", "PORT must be"),
        ('envs = ["a"]', "one table for each env"),
        ('envs.a = "CartPole-v1"', "`envs.a` must be a table"),
        ("version = 2\nnew_key = 1", "reads `version = 1`, got 2"),
        ("\nlease = ", "not valid TOML"),
        ("\nlease =\u00a03", "Line 2 has a no-break space"),
        (r'keys = "C:\Users\keys"', "single quotes"),
        ('\nkeys = "größe"'.encode("cp1252"), "line 2 is in an unknown encoding"),
    ],
)
def test_a_mistake_in_the_file_is_named(load, text, message):
    with pytest.raises(ValueError, match=f"worker.toml: .*{message}"):
        load(text)


@pytest.mark.parametrize(
    ("envs", "options", "error", "message"),
    [
        ([], {}, ValueError, "name an env"),
        (["CartPol-v1"], {}, ValueError, "Did you mean CartPole-v1"),
        (["no_such_file.py:make"], {}, ValueError, "does not exist"),
        (["no_such_package:make"], {}, ValueError, "not installed"),
        (["a="], {}, ValueError, "NAME=ENV"),
        (["a=CartPole-v1", "a=Pendulum-v1"], {}, ValueError, "two envs are named 'a'"),
        ([3], {}, TypeError, "an env is a name"),
        (["CartPole-v1"], {"max_env": 3}, TypeError, "Did you mean `max_envs`"),
        (["CartPole-v1"], {"private": True}, TypeError, "`private` is not a setting"),
        (["CartPole-v1"], {"lease": "3"}, TypeError, "`lease` must be a finite number"),
        (["CartPole-v1"], {"num_envs": 0}, ValueError, "`num_envs` must be"),
        (["CartPole-v1"], {"num_envs": 9, "max_envs_per_client": 8}, ValueError, "only 8"),
        (["CartPole-v1"], {"num_envs": 5, "max_runners": 2, "envs_per_process": 2}, ValueError, "only 4"),
        (["CartPole-v1"], {"lease_cap": 5}, ValueError, "less than --lease"),
        (["CartPole-v1"], {"on_ready": 5}, TypeError, "on_ready must be a callable"),
        (["CartPole-v1"], {"config": "no_such.toml"}, ValueError, "cannot read the config file"),
    ],
)
def test_serve_refuses_wrong_arguments(envs, options, error, message):
    with pytest.raises(error, match=message):
        zmqvec.serve(*envs, bind="127.0.0.1:0", **options)


def test_a_wrong_flag_or_variable_is_named_as_it_was_typed(monkeypatch):
    with pytest.raises(ValueError, match=r"--max-envs must be a whole number .*, got 'many'"):
        from_flags({"max_envs": "many"})
    monkeypatch.setenv("ZMQVEC_INSECURE", "maybe")
    with pytest.raises(ValueError, match="ZMQVEC_INSECURE must be true or false, got 'maybe'"):
        make_settings(["CartPole-v1"], {})


@pytest.mark.parametrize(("text", "seconds"), [("true", math.inf), ("false", 0), ("1", 1), ("0.5", 0.5)])
def test_keep_warm_takes_a_switch_or_seconds(text, seconds):
    assert from_flags({"keep_warm": text}) == {"keep_warm": seconds}
