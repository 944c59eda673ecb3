"""What AsyncVectorEnv gives a program, beside steps: time to close, early calls, specs and true messages."""

import copy
import pickle
import time
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.moving_envs import Filming
from tests.support.noise import user_warnings
from tests.support.workers import Worker

FILMING, NORMALISED = (f"tests.support.moving_envs:{name}" for name in ("Filming", "normalised"))


@pytest.fixture(scope="module")
def worker():
    with Worker(
        FILMING, NORMALISED, "--allow-kwarg", "all", "--grace", 2, "--allow-attr", "obs_rms,unwrapped,lock"
    ) as worker:
        yield worker


def films(folder, *seconds):
    return [{"path": str(folder / str(env)), "seconds": each} for env, each in enumerate(seconds)]


def saved(folder):
    return sorted(int(path.name) for path in folder.iterdir())


def test_each_env_has_its_own_time_to_close_and_those_cut_short_are_named(worker, tmp_path):
    kwargs = films(tmp_path, *[0.5] * 6, *[0] * 4, 600, 0)
    envs = zmqvec.connect(worker.address, env=FILMING, env_kwargs=kwargs, processes=2, timeout=2)
    with pytest.warns(UserWarning, match="envs 10-11 .*--grace"):
        envs.close()
    assert saved(tmp_path) == [*range(10)]


def test_a_timeout_of_close_holds_and_names_what_it_cuts_short(tmp_path):
    envs = zmqvec.make_vec(Filming, env_kwargs=films(tmp_path, 0, 0, 0, 600), processes=2, inherit=True)
    started = time.monotonic()
    with pytest.warns(UserWarning, match=r"env 3 .*close\(timeout=\)"):
        envs.close(timeout=1)
    assert time.monotonic() - started < 6 and saved(tmp_path) == [0, 1, 2]


def test_envs_killed_in_a_step_are_named_and_a_writing_thread_may_finish(tmp_path):
    kwargs = [each | {"in_thread": True} for each in films(tmp_path, 0.3, 0)]
    envs = zmqvec.make_vec(Filming, env_kwargs=kwargs, processes=2, inherit=True, timeout=2)
    envs.reset()
    envs.send([0, 1])
    with pytest.warns(UserWarning, match="env 1 .*without `close`"):
        envs.close()
    assert saved(tmp_path) == [0]


def test_render_and_reset_are_left_to_the_env(worker):
    with user_warnings() as caught, zmqvec.connect(worker.address, 2, env=FILMING) as envs:
        assert envs.spec is None and envs.render()[1].shape == (2, 2, 3)
        envs.reset(seed=0)
        assert [envs.step([0, 0])[2][0] for _ in range(2)] == [True, False]
    assert not caught
    with zmqvec.connect(worker.address, 1, env=NORMALISED, render_mode="rgb_array") as envs:
        with pytest.raises(gym.error.ResetNeeded):
            envs.render()
        envs.reset()


def test_specs_and_plain_objects_travel_as_data(worker):
    with zmqvec.connect(worker.address, 2, env=NORMALISED, env_kwargs={"max_episode_steps": 9}) as envs:
        envs.reset(seed=0)
        twin = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1", max_episode_steps=9))
        twin.reset(seed=0)
        (wrapper,) = twin.spec.additional_wrappers  # Its arguments are the operator's.
        shown = replace(twin.spec, additional_wrappers=(replace(wrapper, kwargs=None),))
        assert envs.spec == envs.get_attr("spec")[1] == shown
        assert np.array_equal(envs.get_attr("obs_rms")[0].mean, twin.obs_rms.mean)
        with pytest.raises(zmqvec.RefusedError):
            envs.get_attr("unwrapped")
    with zmqvec.connect(worker.address, 1, env=FILMING) as envs, pytest.raises(zmqvec.RefusedError):
        envs.get_attr("lock")
    with zmqvec.make_vec("CartPole-v1", 1, processes=0) as envs:
        assert envs.spec == gym.make("CartPole-v1").spec


def test_messages_give_the_true_cause_and_the_vector_s_env_ids(worker):
    def other_actions():
        env = Filming()
        env.action_space = gym.spaces.Discrete(3)
        return env

    with pytest.raises(zmqvec.RefusedError, match=r"env 2 has Discrete\(2\) and env 3 has"):
        zmqvec.make_vec([Filming] * 3 + [other_actions], processes=2, inherit=True)
    with pytest.raises(TypeError, match="vector wrappers"):
        zmqvec.connect(worker.address, wrappers=[gym.wrappers.ClipAction])
    with pytest.raises(zmqvec.EnvError, match="zmqvec could not use the env: TypeError"):
        zmqvec.make_vec([dict], processes=0)
    with zmqvec.make_vec(Filming, 1, env_kwargs={"obs": [1, 2]}, processes=0) as envs:
        with pytest.raises(zmqvec.EnvError, match="zmqvec could not use the env"):
            envs.reset()
        for duplicate in (pickle.dumps, copy.deepcopy):
            with pytest.raises(TypeError, match="cannot be pickled or copied"):
                duplicate(envs)
