"""Resets, subsets, `send` and `recv`, `step_many`, freezing, the info forms, threads and rendering."""

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode

import zmqvec
from tests.support.envs import Counter
from tests.support.reference import MODES, assert_same, assert_same_rollout, sync

TAGS = [{"tag": env} for env in range(5)]
ONES = np.ones(5, int)
STEPS = 1  # The column of a Counter's observation that counts steps.


def test_a_caller_s_mistake_advances_no_env(open_envs, path):
    envs = open_envs("Counter", path)
    with pytest.raises(ResetNeeded):
        envs.step(ONES)
    envs.reset(env_ids=[0, 1, 2])
    with pytest.raises(ResetNeeded, match="3"):
        envs.step(ONES)
    with pytest.raises(ResetNeeded):
        envs.reset(options={"reset_mask": np.arange(5) < 4})
    envs.reset(env_ids=[3, 4])
    for actions in ([1, 1], np.ones(6, int), 1, None, np.array(1), "11111", {"a": ONES}):
        with pytest.raises((ValueError, TypeError), match="actions"):
            envs.step(actions)
    for env_ids in ([0, 0], [0, 5], [-1, 0], [0.0, 1.0], [True, False], [[0, 1]], 1):
        with pytest.raises((ValueError, TypeError), match="env_ids"):
            envs.step([1, 1], env_ids=env_ids)
    for options in ([{}], "fast", [1] * 5, {"reset_mask": [True] * 5}, {"reset_mask": np.zeros(5, bool)}):
        with pytest.raises((ValueError, TypeError), match="options"):
            envs.reset(options=options)
    with pytest.raises(TypeError):
        envs.step([1, 1, 1, 1, (each for each in "")])
    assert envs.step(ONES)[0][:, :3].tolist() == [[1, 1, 1]] * 5


def test_one_env_s_exception_names_it_and_spares_the_rest(open_envs, path):
    envs = open_envs("Counter", path, env_kwargs={"length": 9})
    envs.reset()
    with pytest.raises(zmqvec.EnvError, match="the action was poison") as caught:
        envs.step([1, 1, 1, 1, Counter.POISON])
    assert caught.value.env_ids == (4,)
    assert caught.value.remote_type == "ZeroDivisionError"
    assert "in step" in caught.value.remote_traceback
    assert envs.get_attr("steps") == (1, 1, 1, 1, 0)
    envs.reset()
    assert envs.step(ONES)[0][:, :3].tolist() == [[2, 1, 1]] * 5
    assert not any(row["restarts"] for row in envs.stats())


@pytest.mark.parametrize("how", [{}, {"env_ids": range(5)}, {"options": {"reset_mask": np.ones(5, bool)}}])
def test_a_reset_cancels_the_pending_autoreset(open_envs, how):
    envs = open_envs("Counter", env_kwargs={"length": 1})
    envs.reset()
    assert envs.step(ONES)[2].all()
    envs.reset(**how)
    assert envs.step(ONES * 3)[1].tolist() == [3] * 5


def test_a_mask_across_workers_leaves_the_others_alone(open_envs, path):
    envs = open_envs("Counter", path, env_kwargs={"length": 9})
    envs.reset(seed=0)
    returned = envs.step(ONES)[0]
    before = returned.copy()
    returned[:] = -1
    mask = np.array([False, True, False, True, False])
    options = {"reset_mask": mask, "level": 2}
    obs, infos = envs.reset(options=options)
    assert options.keys() == {"reset_mask", "level"}
    assert_same(obs[~mask], before[~mask])
    assert_same(infos["_limit"], mask)
    assert envs.get_attr("options") == (None, {"level": 2}, None, {"level": 2}, None)
    assert envs.step(ONES)[0][:, STEPS].tolist() == [2, 1, 2, 1, 2]


def test_without_autoreset_a_finished_env_must_be_reset(open_envs):
    envs = open_envs("Counter", env_kwargs=[{"length": 9}] * 4 + [{"length": 1}], autoreset_mode="Disabled")
    envs.reset()
    envs.step(ONES)
    with pytest.raises(ResetNeeded, match="4"):
        envs.step(ONES)
    assert envs.step(ONES[:4], env_ids=range(4))[0][:, STEPS].tolist() == [2] * 4


class Alone:
    """What one Counter must return in each mode, written out plainly."""

    def __init__(self, tag, mode):
        self.env, self.mode = Counter(tag=tag), mode

    def reset(self, seed=None):
        self.obs, info = self.env.reset(seed=seed)
        self.done = False
        return self.obs, 0.0, False, False, info

    def step(self, action):
        if self.done:
            return (self.obs, 0.0, False, False, {"frozen": True}) if self.mode == "freeze" else self.reset()
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.done = terminated or truncated
        if self.done and self.mode == "SameStep":
            info = {"final_obs": self.obs, "final_info": info, **self.reset()[4]}
        return self.obs, reward, terminated, truncated, info


def assert_rows(got, rows):
    obs, rewards, terminations, truncations, infos = zip(*rows, strict=True)
    assert_same(
        got, (np.stack(obs), np.array(rewards), np.array(terminations), np.array(truncations), list(infos))
    )


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "freeze"])
def test_any_mix_of_calls_on_subsets_equals_each_env_alone(open_envs, path, mode):
    envs = open_envs("Counter", path, env_kwargs=TAGS, autoreset_mode=mode, infos="list")
    alone, rng, sent = [Alone(env, mode) for env in range(5)], np.random.default_rng(1), {}
    envs.reset(seed=0)
    for env, each in enumerate(alone):
        each.reset(env)
    for turn in range(200):
        idle = [env for env in range(5) if env not in sent]
        calls = ["step", "step", "reset", "step_many", "send", "send_reset", "get_attr"] if idle else []
        call = rng.choice(calls + ["recv"] * (2 if sent else 0))
        ids = rng.permutation(idle)[: rng.integers(1, 6)]
        actions = rng.integers(0, 10, (3, len(ids)))
        steps = (alone[env].step(action) for env, action in zip(ids, actions[0], strict=True))
        resets = (alone[env].reset(turn + int(env)) for env in ids)
        if call == "step":
            assert_rows(envs.step(actions[0], env_ids=ids), steps)
        elif call == "reset":
            obs, infos = envs.reset(seed=turn, env_ids=ids)
            nothing = np.zeros(len(ids), bool)
            assert_rows((obs, nothing * 0.0, nothing, nothing, infos), resets)
        elif call == "step_many":
            for *got, row in zip(*envs.step_many(actions, env_ids=ids), actions, strict=True):
                assert_rows(
                    tuple(got), [alone[env].step(action) for env, action in zip(ids, row, strict=True)]
                )
        elif call == "send":
            envs.send(actions[0], ids)
            sent.update(zip(ids, steps, strict=True))
        elif call == "send_reset":
            envs.send_reset(ids, turn)
            sent.update(zip(ids, resets, strict=True))
        elif call == "get_attr":
            assert envs.get_attr("total", env_ids=ids) == tuple(alone[env].env.total for env in ids)
        else:
            *got, ready = envs.recv(min_envs=int(rng.integers(1, 6)))
            assert_rows(tuple(got), [sent.pop(env) for env in ready])


def test_a_subset_s_arguments_and_results_follow_its_order(open_envs, path):
    envs = open_envs("Counter", path, env_kwargs=TAGS, render_mode="rgb_array")
    ids = [4, 0, 3, 1]
    _, infos = envs.reset(env_ids=ids, options=[{"task": "a"}, None, {"task": "c"}, {}], seed=[9, 8, 7, 6])
    assert infos["tag"].tolist() == ids
    assert envs.get_attr("options", env_ids=[0, 1, 3, 4]) == (None, {}, {"task": "c"}, {"task": "a"})
    assert envs.get_attr("np_random_seed", env_ids=ids) == (9, 8, 7, 6)
    assert [frame[0, 0, 0] for frame in envs.render(env_ids=ids)] == ids
    assert envs.call("describe", 1, env_ids=[3, 2], x=2) == ((3, (1,), {"x": 2}), (2, (1,), {"x": 2}))
    results = envs.call_each("describe", [(1, 2), "one", (), [3]], env_ids=ids)
    assert results == ((4, (1, 2), {}), (0, ("one",), {}), (3, (), {}), (1, ([3],), {}))
    with pytest.raises(ValueError, match="2 items for 5 envs"):
        envs.call_each("describe", [1, 2])
    envs.set_attr("tag", [40, 10], env_ids=[4, 1])
    assert envs.get_attr("tag") == (0, 10, 2, 3, 40)


def test_an_empty_subset_does_nothing(open_envs, path):
    envs = open_envs("Counter", path)
    envs.reset()
    assert envs.reset(env_ids=[])[0].shape == (0, 4)
    obs, rewards, *_, infos = envs.step(ONES[:0], env_ids=[])
    assert (obs.shape, obs.dtype, rewards.shape, infos) == ((0, 4), np.int64, (0,), {})
    assert envs.step_many(np.ones((2, 0), int), env_ids=[])[0].shape == (2, 0, 4)
    envs.send([], [])
    envs.send_reset([])
    assert envs.get_attr("steps", env_ids=[]) == ()
    assert envs.step(ONES)[0][:, :3].tolist() == [[1, 1, 1]] * 5


@pytest.mark.parametrize("path", ["direct", "tcp"])
def test_a_slow_env_holds_up_only_its_own_batch(open_envs, path, tmp_path):
    envs = open_envs("Counter", path, env_kwargs={"length": 9})
    with pytest.raises(NoAsyncCallError):
        envs.recv()
    envs.set_attr("gate", str(tmp_path / "open"), env_ids=[1])
    envs.send_reset()
    assert envs.recv(3)[-1].tolist() == [2, 3, 4]
    envs.send([5, 6, 7], [4, 2, 3])
    _, rewards, *_, ids = envs.recv(3)
    assert dict(zip(ids, rewards, strict=True)) == {4: 5, 2: 6, 3: 7}
    assert envs.step([1], env_ids=[3])[0][0, STEPS] == 2
    with pytest.raises(AlreadyPendingCallError):
        envs.send([1, 1], [2, 0])
    obs, *_, ids = envs.recv(timeout=0.02)
    assert (obs.shape, ids.tolist()) == ((0, 4), [])
    (tmp_path / "open").touch()
    obs, rewards, terminations, truncations, _, ids = envs.recv(5)
    assert ids.tolist() == [0, 1]
    assert not (rewards.any() or terminations.any() or truncations.any())
    assert envs.get_attr("steps") == (0, 0, 1, 2, 1)


def test_recv_keeps_the_other_results_when_one_env_raises(open_envs, path):
    envs = open_envs("Counter", path)
    envs.reset()
    envs.send([1, 1, Counter.POISON, 1, 1])
    with pytest.raises(zmqvec.EnvError) as caught:
        envs.recv(5)
    assert caught.value.env_ids == (2,)
    assert envs.recv(5)[-1].tolist() == [0, 1, 3, 4]
    envs.send_reset([2])
    assert envs.recv()[-1].tolist() == [2]


def test_actions_may_change_once_they_are_sent(open_envs, path):
    envs = open_envs("Counter", path)
    envs.reset()
    actions = ONES.copy()
    envs.step_async(actions)
    actions[:] = 7
    assert envs.step_wait()[1].tolist() == [1] * 5


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [("Frugal", {}), ("Sampler", {"space": "dict"}), ("Camera", {"nested": True, "length": 3})],
)
def test_step_many_equals_that_many_steps(open_envs, path, mode, name, kwargs):
    options = {"env_kwargs": kwargs, "autoreset_mode": MODES[mode]}
    envs, twin = (open_envs(name, path, [(2, 1)], **options) for _ in range(2))
    envs.reset(seed=0)
    twin.reset(seed=0)
    twin.action_space.seed(0)
    turns = [twin.action_space.sample() for _ in range(8)]
    *arrays, infos = zip(*[twin.step(actions) for actions in turns], strict=True)
    space = envs.single_observation_space
    expected = (stack(arrays[0], space), *map(np.stack, arrays[1:]), list(infos))
    assert_same(envs.step_many(stack(turns, envs.single_action_space)), expected)


def stack(turns, space):
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, dict):
            return {key: stack([turn[key] for turn in turns], part) for key, part in space.items()}
        return tuple(stack([turn[key] for turn in turns], part) for key, part in enumerate(space))
    return np.stack(turns) if isinstance(turns[0], np.ndarray) else tuple(turns)


def test_step_many_refuses_other_shapes(open_envs):
    envs = open_envs("Counter")
    envs.reset()
    for actions in (ONES, np.ones((0, 5), int), np.ones((5, 2), int), [[1] * 5, [1] * 4], 1, None):
        with pytest.raises((ValueError, TypeError), match="actions"):
            envs.step_many(actions)
    assert envs.get_attr("steps") == (0,) * 5


def test_a_frozen_env_raises_its_flags_once(open_envs):
    envs = open_envs("Counter", env_kwargs=[{"length": 1}] + [{"length": 9}] * 4, autoreset_mode="freeze")
    assert envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED
    envs.reset()
    last, _, terminations, _, infos = envs.step(ONES)
    assert terminations[0]
    assert not np.any(infos.get("frozen"))
    obs, rewards, terminations, truncations, infos = envs.step(ONES)
    assert_same(obs[0], last[0])
    assert (rewards.tolist(), terminations.any(), truncations.any()) == ([0, 1, 1, 1, 1], False, False)
    assert infos["frozen"].tolist() == [True, False, False, False, False]
    envs.reset(options={"reset_mask": infos["frozen"]})
    assert envs.step(ONES)[0][:, STEPS].tolist() == [1, 3, 3, 3, 3]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_info_steps_done_sends_only_the_infos_of_last_steps(open_envs, mode):
    options = {"env_kwargs": TAGS, "autoreset_mode": mode, "infos": "list"}
    envs, full = open_envs("Counter", info_steps="done", **options), open_envs("Counter", "inline", **options)
    assert_same(envs.reset(seed=0), full.reset(seed=0))
    for _ in range(15):
        *rest, infos = full.step(ONES)
        kept = [info if done else {} for info, done in zip(infos, rest[2] | rest[3], strict=True)]
        assert_same(envs.step(ONES), (*rest, kept))


@pytest.mark.parametrize("threads", [1, 3])
def test_each_env_stays_in_the_thread_that_built_it(open_envs, path, threads):
    envs = open_envs("Counter", path, [(5, 1)], threads=threads, render_mode="rgb_array", share=True)
    assert_same_rollout(envs, sync("Counter"), 15)
    envs.step([1, 1], env_ids=[4, 2])
    envs.render(env_ids=[1])
    used = envs.call("thread_ids")
    assert [len(own) for own in used] == [1] * 5
    assert len({own[0] for own in used}) == threads


def test_frames_are_tiled_row_by_row(open_envs):
    envs = open_envs("Counter", env_kwargs=[{"tag": env + 1} for env in range(5)], render_mode="rgb_array")
    envs.reset()
    picture = envs.render_tiled()
    assert (picture.shape, picture.dtype) == ((8, 18, 3), np.uint8)
    assert_same(picture[..., 0], np.kron([[1, 2, 3], [4, 5, 0]], np.ones((4, 6))).astype(np.uint8))
    assert envs.render_tiled(env_ids=[3, 0])[0, ::6, 0].tolist() == [4, 1]
    with pytest.raises(ValueError, match="render_mode"):
        open_envs("Counter", "inline").render_tiled()


def test_stats_count_each_batch_s_steps(open_envs, shared_workers):
    envs = open_envs("Counter")
    envs.reset()
    envs.step(ONES)
    envs.step([1], env_ids=[2])
    first, second = shared_workers
    rows = envs.stats()
    assert [(row["worker"], row["env_ids"], row["steps"]) for row in rows] == [
        (first, [0, 1], 2),
        (first, [2], 2),
        (second, [3, 4], 2),
    ]
    assert all(row["env_seconds"] > 0 and row["other_seconds"] > 0 for row in rows)
