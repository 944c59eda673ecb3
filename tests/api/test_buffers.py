"""Large observations live in reused memory, and still never change under the caller."""

import contextlib
import gc
import itertools
import os

import numpy as np
import pytest

import zmqvec
from tests.support.reference import MODES, assert_same, assert_same_rollout, sync
from tests.support.shortages import descriptors_taken

ONES = np.ones(5, int)
NESTED = {"nested": True}


@pytest.fixture(params=["direct", "tcp"])
def path(request):
    return request.param


def twins(open_envs, path, **kwargs):
    envs, reference = open_envs("Camera", path, env_kwargs=kwargs), sync("Camera", env_kwargs=kwargs)
    assert_same(envs.reset(seed=0), reference.reset(seed=0))
    return envs, reference


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_large_nested_observations_are_exact(open_envs, path, mode):
    options = {"env_kwargs": [NESTED | {"length": 2 + env} for env in range(5)], "autoreset_mode": mode}
    assert assert_same_rollout(open_envs("Camera", path, **options), sync("Camera", **options), 20) > 10


@pytest.mark.parametrize("compression", [None, "lz4", "auto"])
def test_compression_is_lossless(open_envs, compression):
    kwargs = [{"noise": env == 2} for env in range(5)]
    envs = open_envs("Camera", "tcp", env_kwargs=kwargs, compression=compression)
    assert_same_rollout(envs, sync("Camera", env_kwargs=kwargs), 16)


def test_any_kind_of_view_keeps_its_data(open_envs, path):
    envs, reference = twins(open_envs, path, **NESTED)
    views = [
        lambda obs: obs["rgb"][4, 100:][::2].T,
        lambda obs: obs["more"][0][0],
        lambda obs: memoryview(obs["rgb"]),
        lambda obs: np.from_dlpack(obs["more"][0]),
        lambda obs: np.lib.stride_tricks.sliding_window_view(obs["rgb"][2, 0, :, 0], 3),
    ]
    kept = [(view(envs.step(ONES)[0]), view(reference.step(ONES)[0])) for view in views]
    for _ in range(30):
        envs.step(ONES * 2)
    envs.close()
    gc.collect()
    for got, expected in kept:
        assert_same(np.array(got), np.array(expected))


def test_a_caller_may_keep_hundreds(open_envs, path):
    envs, reference = twins(open_envs, path)
    kept = [envs.step(ONES)[0] for _ in range(200)]
    while kept:
        assert_same(kept.pop(0), reference.step(ONES)[0])
    assert_same(envs.step(ONES), reference.step(ONES))


def test_writing_into_an_observation_reaches_no_other(open_envs, path):
    envs = open_envs("Camera", path, env_kwargs={"length": 1}, autoreset_mode="freeze")
    envs.reset(seed=0)
    obs = envs.step(ONES)[0]
    expected = obs.copy()
    for _ in range(3):
        obs[:] = 1
        obs = envs.step(ONES)[0]
        assert_same(obs, expected)
    obs[:] = 1
    assert_same(envs.reset(options={"reset_mask": np.arange(5) == 0})[0][1:], expected[1:])


def test_results_of_subsets_and_recv_are_kept_apart(open_envs, path):
    envs, reference = twins(open_envs, path, length=10**6)
    rng, kept, sent = np.random.default_rng(0), [], {}
    groups = [[0, 1], [2], [3, 4], [4, 3], [0], [1, 2], [4, 0], [0, 1, 2], [2, 3, 4], [0, 1, 2, 3, 4]]
    turns = itertools.count()
    while next(turns) < 150 or len(kept) <= 12:  # How many stay depends on what each `recv` finds ready.
        ids = groups[rng.integers(len(groups))]
        if sent.keys() & ids:
            obs, *_, ids = envs.recv(int(rng.integers(1, 4)))
        else:
            sent.update({env: reference.envs[env].step(1)[0] for env in ids})
            if rng.random() < 0.7:
                envs.send(ONES[ids], ids)
                continue
            obs = envs.step(ONES[ids], env_ids=ids)[0]
        assert obs.flags.writeable
        kept.append((obs, np.stack([sent.pop(env) for env in ids])))
        if rng.random() < 0.7:
            assert_same(*kept.pop(rng.integers(len(kept))))
    for pair in kept:
        assert_same(*pair)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("shortage", [contextlib.nullcontext, descriptors_taken])
def test_a_forked_child_and_its_parent_keep_their_own_observations(open_envs, path, shortage):
    envs, reference = twins(open_envs, path)
    dropped, kept = envs.step(ONES)[0], envs.step(ONES)[0]
    expected = [reference.step(ONES)[0] for _ in range(2)]
    wait, go = os.pipe()
    with shortage():
        child = os.fork()
    if child == 0:
        status = 1
        try:
            os.close(go)
            os.read(wait, 1)
            kept[:] = 0
            with pytest.raises(zmqvec.ZmqVecError, match="fork"):
                envs.step(ONES)
            envs.close()
            status = 0 if np.array_equal(dropped, expected[0]) else 2
        finally:
            os._exit(status)
    try:
        del dropped
        for _ in range(15):
            assert_same(envs.step(ONES), reference.step(ONES))
    finally:
        os.close(go)
        os.close(wait)
        status = os.waitpid(child, 0)[1]
    assert status == 0
    assert_same(kept, expected[1])
    assert_same(envs.step(ONES), reference.step(ONES))
