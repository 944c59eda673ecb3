"""`zmqvec watch` in a process of its own, and stand-ins for the workers that a real pool cannot supply."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from urllib.parse import urlencode

import zmq

from tests.support.workers import ROOT, wait_until
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.limits import Limits


def fetch(port, path, method="GET", **headers):
    """Return the response from a port on loopback, with its `body` read."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, headers={key.replace("_", "-"): v for key, v in headers.items()})
        response = connection.getresponse()
        response.body = response.read()
        return response
    finally:
        connection.close()


class Api:
    """What a browser would ask of the page on this port."""

    def __init__(self, port, token):
        self.port, self.token, self.url = port, token, f"http://127.0.0.1:{port}/?token={token}"

    def get(self, what, **query):
        response = fetch(self.port, f"/api/{what}?{urlencode(query | {'token': self.token})}")
        assert response.status == 200, response.body

        def refuse(constant):
            raise AssertionError(f"a browser cannot read {constant} in JSON")

        return json.loads(response.body, parse_constant=refuse)

    def wait(self, condition, what="pool", timeout=30, **query):
        """Return the first reply that meets the condition."""
        pause = threading.Event().wait  # The page shares the machine's cores with the test.

        def meets():
            return reply if condition(reply := self.get(what, **query)) else pause(0.1)

        return wait_until(meets, f"the page's {what}", timeout)


class Watch(Api):
    """A context manager. At its end, SIGTERM must stop the command, which must have logged nothing."""

    def __init__(self, *arguments, env=None):
        command = [sys.executable, "-m", "zmqvec", "watch", "--port", "0", *map(str, arguments)]
        self.process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        found = re.search(r"http://127.0.0.1:(\d+)/\?token=(\S+)", self.process.stdout.readline())
        assert found, self._end()
        super().__init__(int(found[1]), found[2])

    def _end(self):
        self.process.terminate()
        try:
            return self.process.communicate(timeout=30)[1]
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        assert (self._end(), self.process.returncode) == ("", 0)


def states(pool):
    return [worker["state"] for worker in pool["workers"]]


def kinds(pool):
    return {event["kind"] for event in pool["events"]}


class StandIns:
    """Sockets on loopback that answer with the fields of `answer(number, request)`, or not at all for None.

    `asked` counts the requests by their `op`.
    """

    def __init__(self, count, answer):
        self.answer, self.asked = answer, Counter()
        self._context, self._stop = zmq.Context(), threading.Event()
        self._sockets = [self._context.socket(zmq.ROUTER) for _ in range(count)]
        self.addresses = [
            f"127.0.0.1:{each.bind_to_random_port('tcp://127.0.0.1')}" for each in self._sockets
        ]
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        while not self._stop.is_set():
            for socket, _ in zmq.zmq_poll([(each, zmq.POLLIN) for each in self._sockets], 50):
                sender, *frames = socket.recv_multipart()
                request = Decoder(Limits()).decode(frames)
                self.asked[request["op"]] += 1
                if (fields := self.answer(self._sockets.index(socket), request)) is not None:
                    head = {key: request[key] for key in ("v", "id", "op")}
                    socket.send_multipart([sender, *Encoder(Limits()).encode(head | fields)])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join(30)
        self._context.destroy(linger=0)


MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>\x1b[2J'


def marked_up(_, request):
    """Answer with MARKUP wherever a worker can put text."""
    if request["op"] == "pictures":
        return {"pictures": [{"index": 0, "reason": MARKUP}]}
    named = dict.fromkeys(("client", "env", "name", "state", "path", "kind", "text"), MARKUP)
    rows = {key: [named | {"num_envs": 1, "number": 1}] for key in ("batches", "envs", "waiting", "events")}
    return {"status": {"worker": MARKUP, "software": MARKUP, **rows}}


def malformed(number, request):
    """Answer with another kind of nonsense for each number below 8."""
    wrong = [None, True, -1, float("nan"), 1e300, "x" * 1000, b"\xff", [[{"a": []}]]][number]
    row_keys = (
        "slot pid client env state path num_envs age_seconds steps_per_second step_seconds busy_seconds "
        "memory_bytes episodes return_sum number kind text name index image reason"
    )
    rows = [dict.fromkeys(row_keys.split(), wrong), wrong, {"client": "ada", "num_envs": 1}]
    if request["op"] == "pictures":
        return {"pictures": rows}
    plain = ("address", "up", "worker", "software", "cores", "uptime_seconds", "restarts", "runner_crashes")
    lists = dict.fromkeys(("batches", "envs", "waiting", "events"), rows)
    return {"status": dict.fromkeys(plain, wrong) | lists | ({"events": wrong} if number % 2 else {})}
