"""A trainer for a container beside the pool, and the handle by which a test follows it.

It steps until its input ends, and checks each step against SyncVectorEnv. For each number that it reads, it
takes that many more steps and reports where its envs are.
"""

import collections
import contextlib
import json
import select
import subprocess
import sys

import gymnasium as gym

import zmqvec
from tests.heavy.lockstep import Lockstep, restarts

NUM_ENVS = 24
HEALING = {"on_failure": "restore", "rebalance": True}
MODULE = "tests.heavy.container_trainer"
_ANSWER_SECONDS = 180


@contextlib.contextmanager
def following(command, **options):
    """Start this module by `command`. Yields a function that waits for some steps and returns the report."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:

        def step(count=10):
            print(count, file=process.stdin, flush=True)
            assert select.select([process.stdout], [], [], _ANSWER_SECONDS)[0], "the trainer is stuck"
            answer = process.stdout.readline()
            assert answer, "the trainer failed"
            return json.loads(answer)

        try:
            yield step
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.kill()


def _train():
    with zmqvec.connect(
        "sim", num_envs=NUM_ENVS, min_workers=1, timeout=10, connect_timeout=120, **HEALING
    ) as envs:
        rollout = Lockstep(envs, gym.make_vec("CartPole-v1", NUM_ENVS, vectorization_mode="sync"))
        steps = 0
        while True:
            asked = select.select([sys.stdin], [], [], 0)[0]
            if not (line := sys.stdin.readline() if asked else "1"):
                return
            rollout.step(int(line))
            steps += int(line)
            if asked:
                shares = collections.Counter()
                for batch in envs.stats():
                    shares[batch["worker"]] += len(batch["env_ids"])
                print(json.dumps({"steps": steps, "shares": shares, "restarts": restarts(envs)}), flush=True)


if __name__ == "__main__":
    _train()
