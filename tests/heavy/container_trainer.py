"""Runs in a container beside the pool. For each number read, takes and checks that many steps."""

import json
import sys

import gymnasium as gym

import zmqvec
from tests.heavy.lockstep import Lockstep, restarts, workers_in_use

NUM_ENVS = 6

if __name__ == "__main__":
    with zmqvec.connect("sim", num_envs=NUM_ENVS, processes=1, on_failure="replay", timeout=10) as envs:
        rollout = Lockstep(envs, gym.make_vec("CartPole-v1", NUM_ENVS, vectorization_mode="sync"))
        for line in sys.stdin:
            rollout.step(int(line))
            print(
                json.dumps({"workers": sorted(workers_in_use(envs)), "restarts": restarts(envs)}), flush=True
            )
