"""Play one episode for each task in a list, giving the next task to whichever env finishes first.

    python client/evaluate.py --workers sim1:5555,sim2:5555 --tasks tasks.json

A task is the arguments of one reset, so the file is a list like [{"seed": 1, "options": {"high": 0.2}}].
Prints a line of JSON as each task ends, then one with `mean_return`. Replace `policy` with your own.
"""

import argparse
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import zmqvec

EXAMPLE_TASKS = [{"seed": seed, "options": {"low": -0.1, "high": 0.1}} for seed in range(32)]


def policy(obs: np.ndarray) -> np.ndarray:
    """Push each CartPole's cart the way its pole is falling."""
    return (obs[:, 2] + obs[:, 3] > 0).astype(np.int64)


def evaluate(envs: zmqvec.ZmqVectorEnv, tasks: list[dict]) -> Iterator[dict]:
    """Yield each task's result as it ends. `envs` must not reset by itself."""
    waiting = deque(enumerate(tasks))
    running = {}  # The result so far, for each env that has a task.

    def start_next_task(env: int) -> None:
        if waiting:
            number, task = waiting.popleft()
            running[env] = {"task": number, "return": 0.0, "length": -1}  # The reset's reply makes it 0.
            envs.send_reset([env], seed=[task.get("seed")], options=task.get("options"))

    for env in range(envs.num_envs):
        start_next_task(env)
    while running:
        obs, rewards, terminations, truncations, _, env_ids = envs.recv()
        dones = terminations | truncations
        if not dones.all():
            envs.send(policy(obs[~dones]), env_ids[~dones])
        for env, reward, done in zip(env_ids.tolist(), rewards.tolist(), dones, strict=True):
            running[env]["return"] += reward
            running[env]["length"] += 1
            if done:
                yield running.pop(env)
                start_next_task(env)


def read_tasks(path: Path) -> list[dict]:
    try:
        tasks = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"evaluate.py: cannot read {path}: {error}")
    usable = isinstance(tasks, list) and all(
        isinstance(t, dict) and set(t) <= {"seed", "options"} for t in tasks
    )
    if not usable or not tasks:
        sys.exit(
            f'evaluate.py: {path} must hold a list of one or more tasks like {{"seed": 1, "options": {{}}}}'
        )
    return tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--workers", default=os.environ.get("ZMQVEC_WORKERS"), help="comma-separated addresses"
    )
    parser.add_argument("--env", help="by default the workers' only env, or CartPole-v1 without workers")
    parser.add_argument("--num-envs", type=int, default=8)
    parser.add_argument("--tasks", type=Path, help="a JSON file; by default, 32 starts for CartPole")
    args = parser.parse_args()

    tasks = read_tasks(args.tasks) if args.tasks else EXAMPLE_TASKS
    options = {"num_envs": args.num_envs, "autoreset_mode": "Disabled"}
    if args.workers:
        envs = zmqvec.connect(args.workers, env=args.env, **options)
    else:
        envs = zmqvec.make_vec(args.env or "CartPole-v1", **options)
    returns = []
    with envs:
        for result in evaluate(envs, tasks):
            print(json.dumps(result), flush=True)
            returns.append(result["return"])
    print(json.dumps({"mean_return": float(np.mean(returns)), "tasks": len(returns)}))


if __name__ == "__main__":
    try:
        main()
    except zmqvec.ZmqVecError as error:
        sys.exit(f"evaluate.py: {error}")
