"""A shared worker remembers the envs that need a process each, and counts that as no failure."""

import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from tests.support.operating import Raw, report
from tests.support.workers import Worker


class Hiding(CartPoleEnv):
    """No one can tell which variables it uses."""

    def step(self, action):
        globals()[f"seen_{action}"] = True
        return super().step(action)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    (config := tmp_path_factory.mktemp("unshareable") / "worker.toml").write_text(
        f"""
        max_runners = 4
        envs.refused = {{ target = "{__name__}:Hiding", num_envs = 9 }}
        envs.opened = {{ target = "{__name__}:Hiding" }}
        envs.tried = {{ target = "{__name__}:Hiding", preflight = true }}
        envs.shared = {{ target = "{__name__}:Hiding", share = true }}
        """
    )
    with Worker("--config", config) as worker:
        yield worker


def open_error(worker, env, num_envs, **fields):
    with Raw(worker) as raw:
        error = raw.ask("open", env=env, num_envs=num_envs, **fields).get("error")
        raw.ask("close")
    return error


def entry(worker, env):
    with Raw(worker) as raw:
        return next(each for each in raw.ask("hello")["envs"] if each["name"] == env)


def test_a_refusal_is_remembered_and_is_no_failure(worker):
    most = entry(worker, "refused")["max_batch_envs"]
    by_runner, by_worker = (open_error(worker, "refused", 2) for _ in range(2))
    assert by_runner["code"] == by_worker["code"] == "unsupported"
    assert by_runner["alone"] == by_worker["alone"]
    known = entry(worker, "refused")
    assert (known["max_batch_envs"], known["num_envs"], known["alone"]["max_shared_envs"]) == (1, 4, most)
    status = report(worker)
    assert status["failed_opens"] == 0 and "refused" not in [event["env"] for event in status["events"]]
    assert worker.log.count("each env of refused gets a process") == 1
    assert open_error(worker, "refused", 2, share=True) is None


def test_one_env_or_a_preflight_tells_as_much_and_share_turns_it_off(worker):
    assert open_error(worker, "opened", 1) is open_error(worker, "shared", 2) is None
    assert ["alone" in entry(worker, env) for env in ("opened", "tried", "shared")] == [True, True, False]
