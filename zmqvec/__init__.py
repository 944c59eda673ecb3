"""One fast Gymnasium vector env over many ZeroMQ workers, which outlives its simulators."""

import importlib as _importlib
import sys as _sys

from zmqvec.adapters.gym import from_gym
from zmqvec.envs.games import from_pettingzoo
from zmqvec.errors import (
    EnvError,
    ProtocolError,
    RefusedError,
    WorkerLostError,
    WorkerTimeoutError,
    ZmqVecError,
)

# A program gets everything now, since a later import may find no free descriptor, or another release.
if "zmqvec_private" not in _sys._xoptions:
    from zmqvec.client.options import Remote
    from zmqvec.client.rollout import Rollout
    from zmqvec.client.snapshot import Snapshot
    from zmqvec.client.vector_env import ZmqVectorEnv
    from zmqvec.local import make_vec
    from zmqvec.policy.policy import Policy
    from zmqvec.pool.connect import connect
    from zmqvec.worker.serve import serve
else:
    # The worker of `make_vec` starts sooner without these. In its runners, an env may still ask for one.
    _MODULES = {
        "Policy": "policy.policy",
        "Remote": "client.options",
        "Rollout": "client.rollout",
        "Snapshot": "client.snapshot",
        "ZmqVectorEnv": "client.vector_env",
        "connect": "pool.connect",
        "make_vec": "local",
        "serve": "worker.serve",
    }

    def _import_export(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'zmqvec' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"zmqvec.{_MODULES[name]}"), name)

    globals()["__getattr__"] = _import_export  # Under that name, a type checker would accept any attribute.

__all__ = [
    "EnvError",
    "Policy",
    "ProtocolError",
    "RefusedError",
    "Remote",
    "Rollout",
    "Snapshot",
    "WorkerLostError",
    "WorkerTimeoutError",
    "ZmqVecError",
    "ZmqVectorEnv",
    "connect",
    "from_gym",
    "from_pettingzoo",
    "make_vec",
    "serve",
]
