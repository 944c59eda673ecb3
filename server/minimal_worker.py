"""A whole zmqvec worker in one file, for a simulator that is stuck on an old Python.

    pip install pyzmq numpy msgpack
    python minimal_worker.py CartPole-v1 --keys keys    # A folder from `zmqvec keygen keys`.
    python minimal_worker.py my_sim:make_env --insecure

It runs on Python 3.8 and later, and serves a Gymnasium env or one with old Gym's four-value `step`. It has
the required requests of docs/protocol.md, whose sections the comments cite, and the feature `lease`, so that
a crashed client does not hold its room for ever. Each env has a process of its own, unless given `--share`.
"""

import argparse
import contextlib
import importlib
import math
import multiprocessing
import os
import random
import signal
import struct
import sys
import time
import traceback
import uuid
from pathlib import Path

import msgpack
import numpy as np
import zmq
from zmq.auth.certs import load_certificate
from zmq.utils import z85

LIMITS = {"max_message_bytes": 2**28, "max_frames": 0, "max_depth": 64, "max_values": 2**20}
MAX_BATCHES = 64
CLOSE_SECONDS = 8
ITEM_SIZES = {"b": (1,), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}
ARRAY, SCALAR, TUPLE = 1, 3, 4
SPACES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Tuple", "Dict")


class Refusal(Exception):
    """Becomes the `error` of a reply (6)."""

    def __init__(self, code, message, **more):
        super().__init__(message)
        self.error = {"code": code, "message": message, **more}


def require(condition, message, code="bad_request"):
    if not condition:
        raise Refusal(code, message)


# Values (2)


def pack(value):
    return msgpack.packb(value, default=to_extension, strict_types=True)


def to_extension(value):
    if isinstance(value, (np.ndarray, np.generic)):
        kind, size = value.dtype.kind, value.dtype.itemsize
        if size in ITEM_SIZES.get(kind, ()):
            head, data = kind.encode() + bytes([size]), np.asarray(value, f"<{kind}{size}").tobytes()
            if isinstance(value, np.generic):
                return msgpack.ExtType(SCALAR, head + data)
            return msgpack.ExtType(
                ARRAY, head + struct.pack(f"<B{value.ndim}I", value.ndim, *value.shape) + data
            )
    if isinstance(value, tuple):
        return msgpack.ExtType(TUPLE, pack(list(value)))
    for base in (dict, list, str):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"cannot send a {type(value).__name__}")


def unpack(data, code="bad_request"):
    """Parse msgpack. Extensions stay as they are until `decode`, which bounds how deep they nest."""
    most = min(LIMITS["max_values"], len(data))
    try:
        return msgpack.unpackb(data, strict_map_key=False, max_array_len=most, max_map_len=most)
    except (ValueError, TypeError) as error:
        raise Refusal(code, f"not one msgpack value within the limits: {error!r:.200}") from None


def read_array(code, data):
    require(len(data) >= 3, "an array's head is cut short")
    kind, size = chr(data[0]), data[1]
    require(size in ITEM_SIZES.get(kind, ()), f"no dtype has kind {kind!r} and item size {size}")
    ndim, start = (data[2], 3 + 4 * data[2]) if code == ARRAY else (0, 2)
    require(ndim <= 32 and len(data) >= start, f"an array's head does not hold {ndim} sizes, of at most 32")
    shape = struct.unpack_from(f"<{ndim}I", data, start - 4 * ndim)
    needed, got = size * math.prod(shape), len(data) - start
    require(got == needed, f"an array of shape {shape} needs {needed} bytes, got {got}")
    require(math.prod(n for n in shape if n) < 2**48, f"an array cannot have the shape {shape}")
    array = np.frombuffer(data[start:], f"<{kind}{size}").reshape(shape)
    return array.copy() if code == ARRAY else array[()]


def decode(root):
    """Return what `unpack` gave with its extensions decoded, within the limits (1.4)."""
    count = 0

    def walk(value, level):
        nonlocal count
        if isinstance(value, msgpack.ExtType) and value.code in (ARRAY, SCALAR):
            return read_array(value.code, value.data)
        if isinstance(value, msgpack.ExtType) and value.code == TUPLE:
            items = unpack(value.data)
            require(isinstance(items, list), "a tuple must hold a list")
            return tuple(walk(items, level))
        require(not isinstance(value, (msgpack.ExtType, msgpack.Timestamp)), "unknown msgpack extension")
        if not isinstance(value, (list, dict)):
            return value
        count += len(value)
        require(
            level <= LIMITS["max_depth"] and count <= LIMITS["max_values"], "too deep, or too many values"
        )
        if isinstance(value, list):
            return [walk(item, level + 1) for item in value]
        return {key: walk(item, level + 1) for key, item in value.items()}

    return walk(root, 1)


# Spaces (3). They are told apart by class name, so that Gym's and Gymnasium's both work.


def kind_of(space):
    for cls in type(space).__mro__:
        if cls.__name__ in SPACES:
            return cls.__name__
    raise TypeError(f"this worker has no {type(space).__name__} space; it has {', '.join(SPACES)}")


def describe(space):
    kind = kind_of(space)
    if kind == "Box":
        fields = {"dtype": space.dtype.name, "shape": [int(size) for size in space.shape]}
        fields.update(low=np.asarray(space.low, space.dtype), high=np.asarray(space.high, space.dtype))
        if space.dtype.kind == "i" and hasattr(space, "bounded_below"):
            fields["bounded_below"] = np.asarray(space.bounded_below)
            fields["bounded_above"] = np.asarray(space.bounded_above)
    elif kind == "Discrete":
        fields = {"n": int(space.n), "start": int(getattr(space, "start", 0)), "dtype": space.dtype.name}
    elif kind == "MultiDiscrete":
        fields = {"nvec": np.asarray(space.nvec, space.dtype), "start": getattr(space, "start", None)}
    elif kind == "MultiBinary":
        fields = {"n": np.asarray(space.n).tolist()}
    elif kind == "Text":
        fields = {"min_length": space.min_length, "max_length": space.max_length}
        fields["charset"] = "".join(space.character_list)
    elif kind == "Tuple":
        fields = {"spaces": [describe(part) for part in space.spaces]}
    else:
        fields = {"spaces": [[key, describe(part)] for key, part in space.spaces.items()]}
    return {"type": kind, **fields}


def to_columns(space, rows):
    kind = kind_of(space)
    if kind == "Dict":
        return {key: to_columns(part, [row[key] for row in rows]) for key, part in space.spaces.items()}
    if kind == "Tuple":
        return [to_columns(part, [row[i] for row in rows]) for i, part in enumerate(space.spaces)]
    if kind == "Text":
        return list(rows)
    return np.array(rows, space.dtype).reshape(len(rows), *space.shape)


def to_rows(space, columns, n):
    kind = kind_of(space)
    if kind == "Dict":
        require(isinstance(columns, dict), f"actions need a map with the keys {list(space.spaces)}")
        parts = {key: to_rows(part, columns.get(key), n) for key, part in space.spaces.items()}
        return [{key: rows[i] for key, rows in parts.items()} for i in range(n)]
    if kind == "Tuple":
        size = len(space.spaces)
        require(isinstance(columns, list) and len(columns) == size, f"actions need a list of {size} columns")
        parts = [to_rows(part, column, n) for part, column in zip(space.spaces, columns)]
        return [tuple(rows[i] for rows in parts) for i in range(n)]
    if kind == "Text":
        require(
            is_list(columns, n, lambda text: isinstance(text, str)), f"actions need a list of {n} strings"
        )
        return columns
    needed = f"{space.dtype} array of shape {[n, *map(int, space.shape)]}"
    got = type(columns).__name__
    if isinstance(columns, np.ndarray):
        got = f"{columns.dtype} array of shape {list(columns.shape)}"
    require(got == needed, f"actions need a {needed}, got a {got}")
    return list(columns)


def is_list(value, n, is_item):
    return isinstance(value, list) and len(value) == n and all(map(is_item, value))


def is_int(value, low, high):
    return type(value) is int and low <= value <= high


def sendable(value):
    """Return an info with whatever cannot be encoded as its repr."""
    if isinstance(value, dict):
        return {sendable(key): sendable(item) for key, item in value.items()}
    try:
        pack(value)
    except (TypeError, ValueError, OverflowError):
        return repr(value)
    return value


# Envs (4.3)


class Factory:
    """Builds the env that a Gymnasium or Gym id, or `module:callable`, names."""

    def __init__(self, name, old_api=None):
        self.name, self.function, self.old_api = name, None, old_api
        module, _, attribute = name.rpartition(":")
        if module:  # As in Gymnasium, `module:id` imports the module that registers the id.
            self.function = getattr(importlib.import_module(module), attribute, None)
        self.make = self.function or self.find_make(attribute)
        if old_api is None:
            self.try_env()

    def __reduce__(self):
        return Factory, (self.name, self.old_api)  # An env's process looks the name up again.

    def try_env(self):
        env = self.make()
        describe(env.observation_space), describe(env.action_space)  # Fail now, not at a client's `open`.
        env.reset()
        self.old_api = len(env.step(env.action_space.sample())) == 4
        env.close()

    @staticmethod
    def find_make(env_id):
        reasons = []
        for library in ("gymnasium", "gym"):
            try:
                gym = importlib.import_module(library)
                gym.spec(env_id)
            except Exception as error:
                reasons.append(f"{library}: {error}")
            else:
                return lambda **kwargs: gym.make(env_id, **kwargs)
        raise LookupError("it is no callable and no registered id (" + "; ".join(reasons) + ")")

    def build(self, render_mode, max_episode_steps):
        kwargs = {}
        if render_mode and not self.old_api:
            kwargs["render_mode"] = render_mode
        if max_episode_steps and not self.old_api and not self.function:
            kwargs["max_episode_steps"] = max_episode_steps
        env = self.make(**kwargs)
        if max_episode_steps and self.old_api and "_max_episode_steps" in vars(env):
            env._max_episode_steps = max_episode_steps  # Old `make` cannot lift the registered limit.
        return env


def flag(name, value):
    """Return a step's flag as a bool. A container would count as true, whatever it holds."""
    if isinstance(value, (tuple, list, dict, set)):
        raise TypeError(f"step must return one bool as `{name}`, got {value!r:.200}; use any() or all()")
    return bool(value)


class Env:
    """One env of either API, with next-step autoreset."""

    def __init__(self, factory, kwargs):
        self.render_mode, self.max_steps = kwargs.get("render_mode"), kwargs.get("max_episode_steps")
        self.env, self.old_api = factory.build(self.render_mode, self.max_steps), factory.old_api
        self.state, self.steps = "new", 0

    def reset(self, seed=None, options=None):
        self.state, self.steps = "running", 0
        if not self.old_api:
            obs, info = self.env.reset(seed=seed, options=options)
            return obs, sendable(info)
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset(**({"options": options} if options else {})), {}

    def step(self, action):
        if self.state == "done":
            obs, info = self.reset()
            return obs, 0.0, False, False, info
        if self.old_api:
            obs, reward, done, info = self.env.step(action)
            done = flag("done", done)
            truncated = done and info.get("TimeLimit.truncated", False)
            terminated = done and not truncated
        else:
            obs, reward, terminated, truncated, info = self.env.step(action)
            terminated, truncated = flag("terminated", terminated), flag("truncated", truncated)
        self.steps += 1
        truncated = truncated or self.steps == self.max_steps
        if terminated or truncated:
            self.state = "done"
        return obs, float(reward), bool(terminated), bool(truncated), sendable(info)

    def render(self):
        if self.render_mode is None:
            return None
        return self.env.render(mode=self.render_mode) if self.old_api else self.env.render()

    def properties(self):
        metadata = dict(getattr(self.env, "metadata", {}))
        metadata.setdefault("render_modes", metadata.get("render.modes", []))  # Old Gym's spelling.
        return self.env.observation_space, self.env.action_space, sendable(metadata)

    def close(self):
        with contextlib.suppress(Exception):  # The batch ends whatever the env says (5.6).
            self.env.close()

    def begin(self, method, *arguments):
        """Call a method. `finish` gives its result and None, or None and the fields of its `env_error`."""
        try:
            self.outcome = getattr(self, method)(*arguments), None
        except Exception as error:
            self.outcome = None, error_fields(error)

    def finish(self):
        return self.outcome


class EnvProcess:
    """An `Env` in a process of its own, so that it shares no generator, variable or engine with others."""

    def __init__(self, factory, kwargs):
        # A plain fork would hand on this process's sockets, and whatever the factory's trial env changed.
        has_server = "forkserver" in multiprocessing.get_all_start_methods()
        context = multiprocessing.get_context("forkserver" if has_server else "spawn")
        if has_server:
            libraries = ("numpy.random", "msgpack", "zmq.auth", "gym", "gymnasium")
            context.set_forkserver_preload([name for name in libraries if name in sys.modules])
        self.state, (self.pipe, other_end) = "new", context.Pipe()
        with other_end:
            self.process = context.Process(target=host_env, args=(other_end, factory, kwargs))
            self.process.start()

    def begin(self, method, *arguments):
        if method == "reset":
            self.state = "running"
        with contextlib.suppress(OSError):  # `finish` reports a process that has ended.
            self.pipe.send((method, arguments))

    def finish(self):
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(CLOSE_SECONDS)
            raise Refusal("runner_died", f"an env's process ended with {self.process.exitcode}") from None
        except Exception as error:  # The result does not unpickle. Raising would leave other results unread.
            return None, error_fields(error)

    def close(self):
        self.pipe.close()
        self.process.join(CLOSE_SECONDS)
        if self.process.is_alive():
            self.process.kill()


def host_env(pipe, factory, kwargs):
    """The process of an `EnvProcess`. It ends when the pipe closes, so it does not outlive the worker."""
    signal.signal(signal.SIGINT, lambda *_: None)  # At Ctrl-C, the worker closes the envs in good order.
    np.random.seed()  # Forks begin with equal generators.
    try:
        env = Env(factory, kwargs)
    except Exception as error:
        pipe.recv()  # The error is the answer to the first call.
        pipe.send((None, error_fields(error)))
        return
    with contextlib.closing(env), contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            if method == "reset" and arguments[0] is not None:
                seed_globals(arguments[0])
            env.begin(method, *arguments)
            pipe.send(env.finish())


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed if seed < 2**32 else [seed % 2**32, seed >> 32])


def error_fields(error):
    name = type(error).__name__
    bases = [cls.__name__ for cls in type(error).__mro__[:-1] if cls.__module__ == "builtins"]
    return {"message": str(error) or name, "type": name, "traceback": traceback.format_exc(), "bases": bases}


def call_each(envs, method, *columns):
    """Return what a method of each env gives. Envs that have processes run at the same time."""
    for env, *arguments in zip(envs, *columns):
        env.begin(method, *arguments)
    results, errors = zip(*[env.finish() for env in envs])
    failed = [row for row, error in enumerate(errors) if error]
    if failed:
        raise Refusal("env_error", envs=failed, **errors[failed[0]])
    return list(results)


class Batch:
    def __init__(self, request_id):
        self.envs, self.last_id, self.last_used = [], request_id, time.monotonic()

    def build(self, kind, factory, all_kwargs):
        """Build envs of the class `kind`, and return the reply to `open`."""
        for row, kwargs in enumerate(all_kwargs):
            try:
                self.envs.append(kind(factory, kwargs))
            except Exception as error:
                raise Refusal("env_error", envs=[row], **error_fields(error)) from None
        self.observation_space, self.action_space, metadata = call_each(self.envs, "properties")[0]
        return {
            "observation_space": describe(self.observation_space),
            "action_space": describe(self.action_space),
            "metadata": metadata,
            "render_mode": all_kwargs[0].get("render_mode"),
        }

    def reset(self, request):
        n = len(self.envs)
        seeds, options = (field(request, name, [None] * n) for name in ("seeds", "options"))
        require(
            is_list(seeds, n, lambda seed: seed is None or is_int(seed, 0, 2**64 - 1)),
            f"seeds must be a list of {n}, each nil or an integer from 0 to 2^64-1",
        )
        require(
            is_list(options, n, lambda option: option is None or isinstance(option, dict)),
            f"options must be a list of {n}, each nil or a map",
        )
        return self.advance("reset", seeds, options)[0]

    def step(self, request):
        actions = to_rows(self.action_space, request.get("actions"), len(self.envs))
        self.require_reset()
        reply, (rewards, terminations, truncations) = self.advance("step", actions)
        reply["rewards"] = np.array(rewards, np.float64)
        return {**reply, "terminations": np.array(terminations), "truncations": np.array(truncations)}

    def render(self, request):
        self.require_reset()
        return {"frames": call_each(self.envs, "render")}

    def require_reset(self):
        new = [i for i, env in enumerate(self.envs) if env.state == "new"]
        require(not new, f"envs {new} need a reset", "needs_reset")

    def advance(self, method, *columns):
        """Reset or step every env. Return the fields that both replies have, and the other results."""
        try:
            obs, *others, infos = zip(*call_each(self.envs, method, *columns))
            return {"obs": to_columns(self.observation_space, obs), "infos": list(infos)}, others
        except Exception:
            for env in self.envs:
                env.state = "new"  # An `env_error` with no results means this (5.4).
            raise

    def close(self):
        for env in self.envs:
            env.close()


def field(request, name, default):
    return default if request.get(name) is None else request[name]


# Requests (5)


class Worker:
    """Turns requests into replies, with no sockets.

    `batches` has each batch under its client's key and its id, so that no other key can reach it (8).
    """

    def __init__(self, factory, num_envs=1, max_envs=1024, lease=60.0, share=False):
        self.factory, self.num_envs, self.max_envs, self.lease = factory, num_envs, max_envs, lease
        self.id, self.batches = uuid.uuid4().hex, {}
        self.kind = Env if share else EnvProcess

    def answer(self, frames, key=b"", allowed=True):
        """Return the reply's header for a request's header and raw frames, from the client with `key`."""
        envelope = {"v": 1}
        try:
            request = self.read_envelope(frames, envelope)
            require(allowed, "this key is no longer in the worker's folder `authorized`", "unauthorized")
            reply = self.run({**request, "key": key, "batch": key + envelope.get("batch", b"")})
            try:
                data = pack({**envelope, **reply})
            except (TypeError, ValueError, OverflowError) as error:
                raise Refusal("unsupported", f"the env's result cannot be encoded: {error}") from None
            require(len(data) <= LIMITS["max_message_bytes"], f"the reply has {len(data)} bytes", "too_large")
            return data
        except Refusal as refusal:
            return msgpack.packb({**envelope, "error": refusal.error}, unicode_errors="replace")

    def read_envelope(self, frames, envelope):
        """Return the request, and copy the fields that its reply repeats into `envelope` (1.2)."""
        request = unpack(frames[0] if frames else b"", "bad_message")
        require(isinstance(request, dict), "the header must be a map", "bad_message")
        if isinstance(request.get("op"), str):
            envelope["op"] = request["op"]
        if is_int(request.get("id"), 0, 2**63 - 1):
            envelope["id"] = request["id"]
        if isinstance(request.get("batch"), bytes) and len(request["batch"]) == 16:
            envelope["batch"] = request["batch"]
        require(type(request.get("v")) is int, "v must be an integer", "bad_message")
        if request["v"] != 1:
            raise Refusal("bad_version", f"this worker speaks version 1, not {request['v']}", versions=[1])
        require("op" in envelope and "id" in envelope, "op or id is missing or not valid", "bad_message")
        needs_batch = request["op"] in ("open", "reset", "step", "render", "close")
        require("batch" in envelope or not needs_batch, "batch must be 16 bytes of binary", "bad_message")
        require(len(frames) == 1, "this worker takes no raw frames", "bad_message")
        return request

    def run(self, request):
        op = request["op"]
        if op in ("hello", "open", "close", "renew"):
            return getattr(self, op)(decode(request))
        require(op in ("reset", "step", "render"), f"this worker has no request {op!r:.80}", "unknown_op")
        batch = self.batches.get(request["batch"])
        require(batch, "no such batch", "unknown_batch")
        self.take_id(batch, request["id"])
        try:
            return getattr(batch, op)(decode(request))
        except Refusal as refusal:
            if refusal.error["code"] == "runner_died":
                self.close(request)
            raise
        except Exception as error:  # The envs returned something that does not fit their API or space.
            raise Refusal("env_error", envs=list(range(len(batch.envs))), **error_fields(error)) from None
        finally:
            batch.last_used = time.monotonic()

    def take_id(self, batch, request_id):
        require(
            request_id == batch.last_id + 1, f"expected id {batch.last_id + 1}, got {request_id}", "bad_id"
        )
        batch.last_id = request_id

    def hello(self, request):
        return {
            "worker": self.id,
            "software": f"zmqvec minimal worker on Python {sys.version.split()[0]}",
            "features": ["lease"],
            "lease": self.lease,
            "cores": 1,
            "envs": [{"name": self.factory.name, "num_envs": self.num_envs, "max_batch_envs": self.max_envs}],
            "limits": {**LIMITS, "max_envs": self.max_envs, "max_batches": MAX_BATCHES},
        }

    def open(self, request):
        require(request["batch"] not in self.batches, "this batch is already open", "bad_id")
        all_kwargs = self.check_open(request)
        self.make_room(len(all_kwargs))
        batch = Batch(request["id"])
        try:
            reply = batch.build(self.kind, self.factory, all_kwargs)
        except Refusal:
            batch.close()
            raise
        self.batches[request["batch"]] = batch
        return reply

    def check_open(self, request):
        """Return each env's kwargs."""
        name, n = field(request, "env", self.factory.name), request.get("num_envs")
        require(isinstance(name, str), "env must be a string")
        require(name == self.factory.name, f"this worker serves only {self.factory.name}", "unknown_env")
        require(is_int(n, 1, self.max_envs), f"num_envs must be an integer from 1 to {self.max_envs}")
        mode = field(request, "autoreset", "next_step")
        require(isinstance(mode, str) and mode == "next_step", "autoreset must be next_step", "unsupported")
        require(request.get("encoding") is None, "this worker has no other encoding", "unsupported")
        given = field(request, "kwargs", {})
        all_kwargs = [given] * n if isinstance(given, dict) else given
        require(is_list(all_kwargs, n, lambda x: isinstance(x, dict)), f"kwargs must be a map or {n} maps")
        for kwargs in all_kwargs:
            others = set(kwargs) - {"render_mode", "max_episode_steps"}
            require(not others, f"set {others!r:.200} in the callable that the worker serves", "not_allowed")
            require(isinstance(field(kwargs, "render_mode", ""), str), "render_mode must be a string")
            steps = field(kwargs, "max_episode_steps", 1)
            require(is_int(steps, 1, math.inf), "max_episode_steps must be an integer of at least 1")
        return all_kwargs

    def make_room(self, n):
        """Close batches whose lease has run out, oldest first, until `n` more envs fit (7.8)."""
        while True:
            used = sum(len(batch.envs) for batch in self.batches.values())
            if used + n <= self.max_envs and len(self.batches) < MAX_BATCHES:
                return
            oldest = min(self.batches, key=lambda key: self.batches[key].last_used)
            figures = (
                f"{used} of {self.max_envs} envs and {len(self.batches)} of {MAX_BATCHES} batches are in use"
            )
            require(time.monotonic() - self.batches[oldest].last_used > self.lease, figures, "full")
            self.batches.pop(oldest).close()

    def renew(self, request):
        ids, key = request.get("batches"), request["key"]
        require(isinstance(ids, list) and all(type(each) is bytes for each in ids), "batches must list ids")
        for name in self.batches.keys() & {key + each for each in ids}:
            self.batches[name].last_used = time.monotonic()
        return {"unknown": [each for each in ids if key + each not in self.batches]}

    def close(self, request):
        if request["batch"] in self.batches:
            self.batches.pop(request["batch"]).close()
        return {}


# The socket (1.1) and its keys (8)


class Keys:
    """A key folder. It answers ZeroMQ's question at each handshake, whether a client may connect (RFC 27)."""

    def __init__(self, folder):
        self.folder, self.read_at = Path(folder), -math.inf
        self.secret = load_certificate(self.folder / "server.key_secret")[1]
        if not self.secret:
            raise ValueError("server.key_secret holds no secret key")
        # It is bound before the worker's socket, since ZeroMQ admits every key while nothing answers here.
        self.socket = zmq.Context.instance().socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind("inproc://zeromq.zap.01")

    def allows(self, key, max_age=1.0):
        if time.monotonic() - self.read_at >= max_age:
            self.allowed, self.read_at = set(), time.monotonic()
            for path in self.folder.glob("authorized/*.key"):
                with contextlib.suppress(OSError, ValueError, IndexError):  # A damaged file admits no one.
                    self.allowed.add(load_certificate(path)[0])
        return key in self.allowed

    def answer_handshake(self):
        version, number, *_, credential = self.socket.recv_multipart()
        key = z85.encode(credential)
        status = b"200" if self.allows(key, max_age=0) else b"400"
        self.socket.send_multipart([version, number, status, b"", key, b""])


def endpoint(address):
    """Return `[tcp://]HOST:PORT` as ZeroMQ spells it. Raise ValueError if it is not one to bind."""
    host, _, port = (address[len("tcp://") :] if address.startswith("tcp://") else address).rpartition(":")
    if not host or "/" in host or not (port == "*" or (port.isdecimal() and int(port) < 65536)):
        raise ValueError(f"--bind takes tcp://HOST:PORT, got {address!r}")
    host = "127.0.0.1" if host == "localhost" else host
    return f"tcp://{host}:{'*' if port == '0' else port}"


def bind(address, keys=None):
    socket = zmq.Context.instance().socket(zmq.ROUTER)
    socket.linger, socket.ipv6, socket.maxmsgsize = 0, "[" in address, LIMITS["max_message_bytes"]
    if keys:
        socket.zap_domain, socket.curve_server, socket.curve_secretkey = b"zmqvec", True, keys.secret
    socket.bind(address)
    return socket


def serve_one(socket, worker, keys=None):
    message = socket.recv_multipart(copy=False)
    key = message[-1].get("User-Id").encode() if keys else b""
    route, *frames = (frame.bytes for frame in message)
    prefix = [route, frames.pop(0)] if frames[0] == b"" else [route]
    socket.send_multipart([*prefix, worker.answer(frames, key, not keys or keys.allows(key))])


def main():
    parser = argparse.ArgumentParser(description="Serve one env to zmqvec clients.")
    parser.add_argument("env", help="a Gymnasium or Gym id, or module:callable")
    parser.add_argument("--bind", default="tcp://127.0.0.1:5555", help="port 0 or * picks a free one")
    parser.add_argument("--keys", metavar="DIR", help="encrypt, and admit only the clients in DIR/authorized")
    parser.add_argument("--insecure", action="store_true", help="serve anyone who can reach the port")
    parser.add_argument("--share", action="store_true", help="run all envs in one process, and let them mix")
    parser.add_argument("--num-envs", type=int, default=1, help="for a client that names no number")
    parser.add_argument("--max-envs", type=int, default=1024, help="for all clients together")
    parser.add_argument(
        "--lease", type=float, default=60, help="seconds for which an idle batch keeps its room"
    )
    args = parser.parse_args()
    if not (1 <= args.num_envs <= args.max_envs and args.lease > 0):
        parser.error("--num-envs must be from 1 to --max-envs, and --lease above 0")
    if not (args.keys or args.insecure):
        parser.error(
            "pass --keys DIR, a folder from `zmqvec keygen DIR`; or --insecure, to serve anyone who can "
            "reach the port, which on loopback is every user of this machine"
        )
    try:
        keys = Keys(args.keys) if args.keys else None
    except (OSError, ValueError, IndexError) as error:
        parser.error(f"cannot read the keys in {args.keys}: {error}. `zmqvec keygen DIR` makes them")
    try:
        socket = bind(endpoint(args.bind), keys)
    except (ValueError, zmq.ZMQError) as error:
        parser.error(f"cannot bind: {error}")
    sys.path.insert(0, os.getcwd())
    try:
        worker = Worker(Factory(args.env), args.num_envs, args.max_envs, args.lease, args.share)
    except Exception as error:
        sys.exit(f"cannot serve {args.env}: {type(error).__name__}: {error}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    poller = zmq.Poller()
    for each in [socket, keys.socket] if keys else [socket]:
        poller.register(each, zmq.POLLIN)
    try:
        with socket, contextlib.suppress(KeyboardInterrupt):
            print("listening on", socket.last_endpoint.decode(), flush=True)
            while True:
                for ready, _ in poller.poll(1000):  # Wake now and then: on Windows, Ctrl-C ends no wait.
                    if ready is socket:
                        serve_one(socket, worker, keys)
                    else:
                        keys.answer_handshake()
    finally:
        for batch in worker.batches.values():
            batch.close()


if __name__ == "__main__":
    main()
