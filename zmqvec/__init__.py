"""One fast Gymnasium vector env over many ZeroMQ workers, which outlives its simulators."""

from zmqvec.adapters.gym import from_gym
from zmqvec.client.connect import connect
from zmqvec.client.options import Remote
from zmqvec.client.snapshot import Snapshot
from zmqvec.client.vector_env import ZmqVectorEnv
from zmqvec.envs.games import from_pettingzoo
from zmqvec.errors import (
    EnvError,
    ProtocolError,
    RefusedError,
    WorkerLostError,
    WorkerTimeoutError,
    ZmqVecError,
)
from zmqvec.local import make_vec
from zmqvec.worker.serve import serve

__all__ = [
    "EnvError",
    "ProtocolError",
    "RefusedError",
    "Remote",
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
