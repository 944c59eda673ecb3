"""The `zmqvec` command, for a worker that these variables alter.

WORKER_LACKS: Features to leave out of its hello, separated by spaces; or `bells`, as on macOS.
WORKER_NO_MEMORY: A path. While there is a file, it can map no shared memory for mailboxes.
WORKER_CALLS: A file that gets a line of JSON at each `run`: the calls made since the one before.
"""

import json
import os
import sys

from tests.support.calls import CallCounter
from zmqvec.cli.app import main
from zmqvec.protocol import features
from zmqvec.shm import group, mailboxes
from zmqvec.worker.peers import Peers


def leave_out(lacking):
    of_worker = features.of_worker
    features.of_worker = lambda **options: [each for each in of_worker(**options) if each not in lacking]
    mailboxes.HAS_BELLS &= "bells" not in lacking


def withhold_memory(path):
    map_shared = group.map_shared

    def unless_short(*args, **kwargs):
        if os.path.exists(path):
            print("withheld memory", flush=True)
            raise MemoryError
        return map_shared(*args, **kwargs)

    group.map_shared = unless_short


def log_calls(path):
    counter = CallCounter()

    def profile(frame, event, argument):
        if event == "call" and frame.f_code is Peers.run.__code__:
            with open(path, "a") as file:
                print(json.dumps(counter.take()), file=file)
        counter(frame, event, argument)

    sys.setprofile(profile)


if __name__ == "__main__":
    leave_out(os.environ.get("WORKER_LACKS", "").split())
    if "WORKER_NO_MEMORY" in os.environ:
        withhold_memory(os.environ["WORKER_NO_MEMORY"])
    if "WORKER_CALLS" in os.environ:
        log_calls(os.environ["WORKER_CALLS"])
    main()
