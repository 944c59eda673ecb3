"""Envs for the checks of `rollout`, and ways to break a worker's rollouts."""

import gymnasium as gym
import msgpack
import numpy as np
from gymnasium import spaces

from server import minimal_worker as minimal
from tests.support.broken_workers import asked, recoded, replied


class Echo(gym.Env):
    """Observes its action as it came, has a part that no model reads, and ends episodes at random."""

    action_space = spaces.Dict(
        force=spaces.Box(np.array([-np.inf, 5]), np.array([np.inf, 6]), dtype=np.float64),
        level=spaces.Box(0, 3, (2, 2), np.uint8),
        keys=spaces.Tuple(
            [spaces.Discrete(3, start=-1), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 5], start=[1, -2])]
        ),
    )
    observation_space = spaces.Dict(action=action_space, word=spaces.Text(3, charset="a"))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.action_space.seed(int(self.np_random.integers(2**31)))
        return {"action": self.action_space.sample(), "word": "a"}, {"began": True}

    def step(self, action):
        turn = int(action["keys"][0])
        obs = {"action": action, "word": "a" * (turn + 2)}
        return obs, float(action["force"].sum()), self.np_random.random() < 0.2, False, {"turn": turn}


def _sent(op="rollout", /, **changes):
    return {"before": lambda request: asked(op, **changes)["before"](None, request)}


def _answered(op="rollout", /, **changes):
    """Change fields of each good reply, by functions that take and give NumPy's arrays."""

    def on_wire(change):
        return lambda old: msgpack.unpackb(minimal.pack(change(minimal.decode(old))))

    after = replied(op, **{name: on_wire(change) for name, change in changes.items()})["after"]
    return {"after": lambda reply, _: after(reply)}


def _output(name, change):
    return _answered(outputs=lambda old: old | {name: change(old[name]).astype(np.float32)})


def _recoded(old, new):
    return {"after": lambda reply, _: recoded(old, new)["after"](reply)}


def _in_model(old, new):
    return _sent(model=lambda model: model and model.replace(old.tobytes(), new.tobytes()))


def _narrower(space):
    return space | {bound: np.asarray(space[bound] / 4) for bound in ("low", "high")}


_ALL_VALID = _answered(valid=np.ones_like)
_SEEN, _SAMPLES = "rollout_gives_the_model_each_observation", "rollout_samples_by_the_seed_and_the_count"
_MODELS, _FAILS = (
    "rollout_keeps_the_last_two_models",
    "rollout_fails_on_nan_or_a_wrong_action_in_a_valid_step",
)
_FIELDS = "rollout_refuses_bad_fields_and_takes_no_step"
# A check, words of what it must say that it expected, a fault for `tampering`, and the env if not CartPole.
ROLLOUT_FAULTS = {
    "runs unlisted": (
        "rollout_is_refused_unless_listed",
        "not_allowed or unknown_op",
        _answered("hello", features=lambda old: [name for name in old if name != "rollout"]),
    ),
    "no first observation": (_SEEN, "`obs` with a first axis of 10", _answered(obs=lambda old: old[1:])),
    "narrow actions": (_SEEN, "`actions` as int64", _answered(actions=np.int32)),
    "narrow rewards": (_SEEN, "`rewards` as float64", _answered(rewards=np.float32)),
    "outputs by env": (_SEEN, "`draw` in `outputs`", _output("draw", np.transpose)),
    "sees late": (_SEEN, "to be `obs[t]`", _output("seen", lambda old: np.roll(old, 1, 0))),
    "other actions": ("rollout_equals_step", "what `step` gives", _answered(actions=lambda old: 1 - old)),
    "does not clip": (
        "rollout_equals_step",
        "what `step` gives",
        _answered("open", action_space=_narrower),
        "Pendulum-v1",
    ),
    "resets are valid": ("rollout_equals_step", "`valid`", _ALL_VALID),
    "state outlives episodes": (
        "rollout_equals_step",
        "a state that began as zeros",
        _output("age", lambda old: np.indices(old.shape)[0]),
    ),
    "no final observation": (
        "rollout_equals_step_in_mode_same_step",
        "infos with the keys",
        _answered(infos=lambda old: [{}] * len(old)),
    ),
    "frozen steps are valid": ("rollout_equals_step_for_frozen_envs", "`valid`", _ALL_VALID),
    "no returns": ("rollout_takes_up_the_episodes_of_step", "`returns`", _answered(returns=np.zeros_like)),
    "no lengths": ("rollout_takes_up_the_episodes_of_step", "`lengths`", _answered(lengths=np.zeros_like)),
    "one draw for all": (_SAMPLES, "for each env", _output("draw", lambda old: old[:, [0, 0, 0]])),
    "unseeded": (_SAMPLES, "that seed before", _output("draw", lambda old: np.random.random(old.shape))),
    "draws by row": (_SAMPLES, "in any row", _output("draw", np.sort)),
    "state lost between rollouts": (
        "rollout_in_two_parts_equals_one",
        "one longer rollout",
        _output("age", lambda old: np.minimum(old, np.indices(old.shape)[0])),
    ),
    "state after for before": (
        "rollout_keeps_the_state_with_its_episode",
        "`state` of a count",
        _answered(state=lambda old: {name: each + 1 for name, each in old.items()}),
    ),
    "one model": (_MODELS, "last sent with `model_id`", _sent(model_id=lambda _: None)),
    "any id": (_MODELS, "never sent", _sent(model_id=lambda old: 0 if old == 7 else old)),
    "envs sorted": (
        "rollout_steps_only_its_envs",
        "with `envs`",
        _sent(envs=lambda old: old and sorted(old)),
    ),
    "seed lost": ("rollout_goes_on_after_a_load", "the snapshot", _sent("load", seeds=lambda _: [1, 2, 3])),
    "lost steps are valid": ("rollout_marks_a_lost_step_as_not_valid", "`valid`", _ALL_VALID),
    "agents ignored": ("rollout_gives_each_agent_a_row", "for `agents`", _sent(agents=lambda _: None)),
    "absent agents are valid": (
        "rollout_gives_each_agent_a_row",
        "agents that act",
        _ALL_VALID,
        "tests.support.games:alike",
    ),
    "no progress": ("rollout_reports_progress", "`progress` every", _sent(progress=lambda _: None)),
    "early progress": (
        "rollout_reports_progress",
        "before its time",
        _sent(progress=lambda old: old and 0.01),
    ),
    "no steps": (_FIELDS, "`steps` 0", _sent(steps=lambda old: 1 if old == 0 else old)),
    "new envs": (_FIELDS, "needs_reset", _recoded("needs_reset", "env_error")),
    "a misfit fails late": (
        "rollout_refuses_bad_models_and_takes_no_step",
        "a model with",
        _recoded("bad_request", "env_error"),
    ),
    "too large afterwards": (
        "rollout_refuses_a_reply_past_the_limit_and_takes_no_step",
        "too many steps",
        _recoded("bad_request", "too_large"),
    ),
    "runs when disabled": (
        "rollout_in_mode_disabled_gets_unsupported",
        "unsupported",
        _sent("open", autoreset=lambda _: None),
    ),
    "NaN passes": (_FAILS, "for NaN", _in_model(np.float32("nan"), np.float32(0))),
    "any action passes": (_FAILS, "outside its space", _in_model(np.int64(-(1 << 20)), np.int64(0))),
}
