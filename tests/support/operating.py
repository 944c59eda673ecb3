"""Ways for tests to ask a worker: the command line, its report, and a raw client."""

import itertools
import os
import subprocess
import sys

import numpy as np
from typer.testing import CliRunner

from tests.support.workers import ROOT
from zmqvec.cli.app import app
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import pack
from zmqvec.transport import addresses
from zmqvec.transport.exchange import exchange
from zmqvec.transport.keys import client_keys
from zmqvec.transport.sockets import Dealer


def assert_works(envs, steps=3):
    envs.reset(seed=0)
    for count in range(1, steps + 1):
        assert (envs.step(np.zeros(envs.num_envs, int))[0] == count).all()


def command(*arguments, env=None, cwd=ROOT):
    """Run `zmqvec`, and return the finished process."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ZMQVEC_")}
    line = [sys.executable, "-m", "zmqvec", *map(str, arguments)]
    return subprocess.run(
        line, env=variables | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=60
    )


def quick_command(*arguments, env=None):
    """As `command`, in this process, for one that starts no env."""
    variables = dict.fromkeys(name for name in os.environ if name.startswith("ZMQVEC_")) | (env or {})
    result = CliRunner().invoke(app, list(map(str, arguments)), env=variables, catch_exceptions=False)
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


def report(worker, keys=None):
    (answer,) = exchange({addresses.parse(worker.address): {"op": "status"}}, client_keys(keys), 20).values()
    assert isinstance(answer, dict), answer
    return answer["status"]


class Raw:
    """A client that sends exactly what it is told to, about one batch."""

    def __init__(self, worker, keys=None, batch=None):
        self.dealer = Dealer(addresses.parse(worker.address), client_keys(keys), Limits.max_message_bytes)
        self.batch, self._ids = batch or os.urandom(16), itertools.count()

    def send(self, op, **fields):
        head = {"v": 1, "op": op, "id": fields.pop("id") if "id" in fields else next(self._ids)}
        self.dealer.socket.send_multipart(pack({**head, "batch": self.batch, **fields}))

    def receive(self):
        assert self.dealer.socket.poll(30_000), "no reply"
        return Decoder(Limits()).decode(self.dealer.receive(Limits.max_frames))

    def ask(self, op, **fields):
        self.send(op, **fields)
        return self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.dealer.close()
