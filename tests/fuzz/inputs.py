"""What the targets share: the form of an input, small envs, and valid requests to them."""

import functools
import itertools

import gymnasium as gym
import msgpack
import numpy as np
from gymnasium import spaces

from tests.support.policies import model_for
from zmqvec.envs.attributes import Access, PolicyLimits
from zmqvec.envs.session import Session
from zmqvec.policy.model import Model
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.transport.addresses import Address

SEPARATOR = b"\xc1\xc1\xc1"  # The one byte that msgpack never uses.
LIMITS = Limits(max_message_bytes=MIB // 8)
POLICY_LIMITS = PolicyLimits(model_bytes=MIB // 16, memory_bytes=64 * MIB)
BATCH, OTHER_BATCH = b"b" * 16, b"o" * 16
ADDRESS = Address(path="fuzz")
ERROR_CODES = {
    *("bad_message", "bad_version", "unknown_op", "unknown_batch", "bad_id", "busy", "unknown_env", "full"),
    *("bad_request", "unsupported", "not_allowed", "needs_reset", "env_error", "too_large", "no_table"),
    "bad_snapshot",
}
JOURNAL = {"journal": True}
ERRORS = [
    {"code": "env_error", "message": "m", "envs": [1], "type": "E", "traceback": "t", "bases": ["KeyError"]},
    *({"code": code, "message": "m"} for code in ("needs_reset", "runner_died", "too_large", "bad_id")),
]


def join(situation, frames):
    return bytes([situation]) + SEPARATOR.join(map(bytes, frames))


def split(data):
    return data[0] if data else 0, data[1:].split(SEPARATOR)


def encode(**fields):
    return Encoder(LIMITS, frames=True, compression="lz4").encode({"v": 1, "batch": BATCH, **fields})


def values():
    """Return a value of each kind that can travel."""
    return [
        *(None, True, -1, 1 << 63, 1 << 80, 0.5, "text", b"bytes", [], {}, (), (1, ("a",)), {1: [2], (): 3}),
        *(np.float32(1), np.bool_(True), np.uint64(7), np.complex64(1j), np.array(3), np.zeros((2, 0))),
        *(np.arange(2), np.ones((2, 2), np.float16), np.zeros(2, bool), np.array(["a", "bc"])),
        np.array([None, {}], object),
        spaces.GraphInstance(np.zeros((1, 2)), None, None),
        np.random.default_rng(0),
        np.random.Generator(np.random.Philox(0)),
        spaces.Discrete(2, seed=0),
    ]


class Plain(gym.Env):
    """Ends at its second step, and echoes its options and actions in its infos."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)
    steps = knob = 0
    _np_random = np.random.default_rng(0)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {"options": options}

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps == 2, False, {"action": action, "more": {"steps": self.steps}}

    def observe(self):
        return self.steps

    def render(self):
        return np.zeros((1, 1, 3), np.uint8)

    def echo(self, *args, **kwargs):
        return args, kwargs


class Nested(Plain):
    observation_space = spaces.Dict(n=spaces.Discrete(3), more=spaces.Tuple([spaces.Text(2, charset="a")]))
    action_space = spaces.Dict(move=spaces.Tuple([spaces.Discrete(2)]))

    def observe(self):
        return {"n": self.steps, "more": ("a",)}


class Mixed(Plain):
    """Has a leaf that is small, one that is large and one that is no array, and rewards that are vectors."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (6000,), np.uint8), n=spaces.Discrete(3), word=spaces.Text(2, charset="a")
    )

    def step(self, action):
        self.steps += 1
        info = {"steps": self.steps, "pair": np.ones(2, np.float32)} if np.all(action) else {"flag": np.True_}
        return self.observe(), np.ones(2), self.steps == 2, False, info

    def observe(self):
        return {"image": np.zeros(6000, np.uint8), "n": self.steps, "word": "a"}


class Small(Plain):
    """Its snapshots fit into an input, and are the same each time."""

    def __init__(self):
        self._np_random = np.random.default_rng(0)

    def step(self, action):
        return *super().step(action)[:4], {}


def new_session(env):
    access = Access(["knob", "echo"], snapshot_keys=[b"key"], policy_limits=POLICY_LIMITS)
    return Session(LIMITS, access, lambda: (env, {}), in_caller=True)


@functools.cache
def small_model(env):
    """Return a recurrent model for `env`, as a client sends it."""
    return Model.read(model_for(env, recurrent=True, width=1), trusted=True).data


def requests(env):
    """Return the fields of valid requests to a batch of two of `env`."""
    nested = env is Nested
    actions = {"move": [np.array([0, 1])]} if nested else np.array([0, 1])
    obs = {"n": np.array([0, 1]), "more": [["a", "a"]]} if nested else np.array([0, 1])
    return [
        {"op": "reset", "seeds": [1, None], "options": [{"a": 1}, None]},
        {"op": "reset", "envs": [1, 0], "mask": [True, False]},
        {"op": "step", "actions": actions},
        {"op": "step_many", "actions": [actions] * 3},
        {"op": "rollout", "steps": 3, "model": small_model(env), "model_id": 1, "agents": False},
        {"op": "rollout", "steps": 1, "model_id": 1, "envs": [1], "progress": 1.0},
        {"op": "render"},
        {"op": "invoke", "kind": "set", "name": "knob", "values": [1, 2]},
        {"op": "invoke", "kind": "call", "name": "echo", "args": [1], "each": [[1], []], "kwargs": {"a": 1}},
        {"op": "invoke", "kind": "get", "name": "action_space"},
        {"op": "restore", "states": ["running", "done"], "seeds": [1, 2], "obs": obs},
    ]


def _named_entries(pairs):
    return {key: value for key, value in pairs if type(key) is str}


def check_reply(frames, *, plain=False):
    """A `plain` reply has lists for tuples, even as keys, which no dict can hold."""
    if plain:
        options = {"strict_map_key": False, "unicode_errors": "surrogatepass"}
        reply = msgpack.unpackb(frames[0], object_pairs_hook=_named_entries, **options)
    else:
        reply = Decoder(LIMITS, numpy_maps=True).decode(frames)
    assert reply["v"] == 1
    if "error" in reply:
        assert reply["error"]["code"] in ERROR_CODES and reply["error"]["message"] is not None
    return reply


def spare_values():
    """Return msgpack values for the fuzzer to put in the place of others."""
    words = ["rows", "values", "array", "columns", "final_obs", "render_mode", "step", "env_error", "\ud800"]
    words += ["bool", "uint8", "int64", "float64", "complex64", "image", "n", "rewards", "error"]
    words += ["replay", "reset", "invoke", "load", "lose", "new", "running", "done", "rollout", "sampling"]
    numbers = [0, 1, 2, 3, 65536, 1 << 31, (1 << 32) - 1, -(1 << 63), float("nan"), float("inf")]
    lists = [[each] * count for each, count in itertools.product((0, None, {}, [], (1 << 32) - 1), (1, 2))]
    header = encode(all=[*values(), *words, *numbers, *lists])[0]
    return msgpack.unpackb(header, strict_map_key=False, unicode_errors="surrogatepass")["all"]
