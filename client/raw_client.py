"""Step a worker with plain pyzmq and msgpack-numpy: `python raw_client.py tcp://127.0.0.1:5555`.

The worker must list the feature `msgpack_numpy`, as `zmqvec serve` does, and its first env must have Discrete
actions.
"""

import itertools
import os
import sys

import msgpack
import msgpack_numpy
import numpy as np
import zmq

if len(sys.argv) != 2 or "://" not in sys.argv[1]:
    sys.exit("usage: raw_client.py tcp://HOST:PORT")
socket = zmq.Context().socket(zmq.REQ)
socket.linger, socket.rcvtimeo = 0, 30_000
socket.connect(sys.argv[1])
batch, ids = os.urandom(16), itertools.count()


def decode(fields):
    if b"nd" in fields and (fields.get(b"kind") or np.dtype(fields[b"type"]).hasobject):
        sys.exit("the worker sent an array of objects or records, which msgpack-numpy may unpickle")
    return msgpack_numpy.decode(fields)


def ask(op, **fields):
    socket.send(msgpack.packb({"v": 1, "op": op, "id": next(ids), **fields}, default=msgpack_numpy.encode))
    try:
        reply = msgpack.unpackb(socket.recv(), object_hook=decode)
    except zmq.Again:
        sys.exit(f"{op}: no reply from {sys.argv[1]} in 30 s")
    if reply.get("error"):
        sys.exit(f"{op}: {reply['error']['code']!r}: {reply['error']['message']!r}")
    return reply


name = ask("hello")["envs"][0]["name"]
space = ask("open", batch=batch, env=name, num_envs=4, encoding="msgpack-numpy")["action_space"]
if space["type"] != "Discrete":
    ask("close", batch=batch)
    sys.exit(f"this example needs Discrete actions, not {space['type']!r}")
ask("reset", batch=batch, seeds=[0, 1, 2, 3])
rng = np.random.default_rng(0)
actions = rng.integers(space["n"], size=(100, 4)) + (space.get("start") or 0)
steps = [ask("step", batch=batch, actions=row) for row in actions]
ask("close", batch=batch)
print("rewards of 100 steps:", sum(step["rewards"] for step in steps).tolist())
