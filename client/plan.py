"""Plan with the simulator itself: before each move, try random futures on clones and follow the best.

    python client/plan.py --workers sim1:5555,sim2:5555    # `zmqvec serve CartPole-v1 --allow-snapshots`
    python client/plan.py                                  # Without workers, the envs run on this machine.

Env 0 plays one episode, and all the others are its clones. The last line is JSON, with that episode's return
as `mean_return`. The actions must be arrays or numbers, as those of Box and Discrete spaces are.
"""

import argparse
import json
import os
import sys

import numpy as np

import zmqvec


def best_action(envs: zmqvec.ZmqVectorEnv, horizon: int, rng: np.random.Generator) -> np.ndarray:
    """Return the first action of the random plan that earns most from env 0's present state."""
    clones = np.arange(1, envs.num_envs)
    # With no seed, the clones would draw the numbers that env 0 will draw, and so see its future.
    envs.clone(0, clones, seed=int(rng.integers(2**31)))
    plans = np.stack([envs.action_space.sample()[clones] for _ in range(horizon)])
    _, rewards, terminations, truncations, _ = envs.step_many(plans, env_ids=clones)  # One round trip.
    ends = terminations | truncations
    in_episode = ends.cumsum(axis=0) == ends  # Up to and including each clone's first end.
    return plans[0, (rewards * in_episode).sum(axis=0).argmax()]


def play(envs: zmqvec.ZmqVectorEnv, most_steps: int, horizon: int, seed: int) -> dict:
    rng = np.random.default_rng(seed)
    envs.action_space.seed(seed)
    envs.reset(seed=seed, env_ids=[0])  # The clones need no reset.
    result = {"mean_return": 0.0, "steps": 0}
    while result["steps"] < most_steps:
        _, rewards, terminations, truncations, _ = envs.step([best_action(envs, horizon, rng)], env_ids=[0])
        result = {"mean_return": result["mean_return"] + float(rewards[0]), "steps": result["steps"] + 1}
        if terminations[0] or truncations[0]:
            break
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--workers", default=os.environ.get("ZMQVEC_WORKERS"), help="comma-separated addresses"
    )
    parser.add_argument("--env", help="by default the workers' only env, or CartPole-v1 without workers")
    parser.add_argument("--num-envs", type=int, default=32, help="the one that plays, and its clones")
    parser.add_argument("--horizon", type=int, default=60, help="steps of each plan")
    parser.add_argument("--steps", type=int, default=500, help="the most to play")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.num_envs < 2 or args.horizon < 1 or args.seed < 0:
        parser.error("--num-envs must be at least 2, --horizon at least 1, and --seed at least 0")

    options = {"num_envs": args.num_envs, "on_failure": "restore"}
    if args.workers:
        envs = zmqvec.connect(args.workers, env=args.env, **options)
    else:
        envs = zmqvec.make_vec(args.env or "CartPole-v1", **options)
    with envs:
        if envs.single_action_space.shape is None:
            sys.exit(f"plan.py needs actions that are arrays or numbers, not {envs.single_action_space}")
        print(json.dumps(play(envs, args.steps, args.horizon, args.seed)))


if __name__ == "__main__":
    try:
        main()
    except zmqvec.ZmqVecError as error:
        sys.exit(f"plan.py: {error}")
