"""Stable-Baselines3's PPO on zmqvec's envs, with the policy running beside them.

    zmqvec serve CartPole-v1 --allow-policies --allow-snapshots    # On each worker.
    python client/sb3_ppo.py --workers sim1:5555,sim2:5555
    python client/sb3_ppo.py                                       # Without workers, the envs run here.

The last line is JSON, in which `mean_return` is the mean over one fresh episode per env, played by the
trained policy. The settings suit CartPole.
"""

import argparse
import json
import os
import sys
from contextlib import closing

import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

import zmqvec
from zmqvec.adapters.sb3 import RolloutPPO, SB3VecEnv


def open_envs(args: argparse.Namespace) -> SB3VecEnv:
    options = {"num_envs": args.num_envs, "on_failure": args.on_failure or "restore"}
    if not args.workers:
        return SB3VecEnv(args.env or "CartPole-v1", **options)
    try:
        return SB3VecEnv.connect(args.workers, env=args.env, **options)
    except zmqvec.RefusedError as error:
        if args.on_failure or "`run`" not in str(error):
            raise
        print(f"{error}. Using --on-failure restart", file=sys.stderr)  # As with the C++ worker.
        return SB3VecEnv.connect(args.workers, env=args.env, **options | {"on_failure": "restart"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--workers", default=os.environ.get("ZMQVEC_WORKERS"), help="comma-separated addresses"
    )
    parser.add_argument("--env", help="by default the workers' only env, or CartPole-v1 without workers")
    parser.add_argument("--num-envs", type=int, default=16)
    parser.add_argument("--steps", type=int, default=80_000, help="in all envs together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--on-failure",
        choices=["raise", "restart", "replay", "restore"],
        help="by default restore, if the workers can",
    )
    args = parser.parse_args()

    torch.set_num_threads(1)  # The network is tiny, and the cores are better spent on envs.
    envs = open_envs(args)
    with closing(envs):
        monitored = VecMonitor(envs)
        model = RolloutPPO(
            "MlpPolicy",
            VecNormalize(monitored, norm_obs=False),
            n_steps=32,
            batch_size=32 * envs.num_envs,
            n_epochs=10,
            gamma=0.99,
            gae_lambda=0.95,
            learning_rate=lambda left: 2e-3 * max(left, 0.0),
            clip_range=lambda left: 0.2 * max(left, 0.0),
            seed=args.seed,
            device="cpu",
            verbose=1,
        )
        model.learn(args.steps, log_interval=20)
        mean_return, _ = evaluate_policy(model, monitored, n_eval_episodes=envs.num_envs)
        workers = {batch["worker"] for batch in envs.vector_env.stats()}
    print(
        json.dumps({"mean_return": float(mean_return), "steps": model.num_timesteps, "workers": len(workers)})
    )


if __name__ == "__main__":
    try:
        main()
    except zmqvec.ZmqVecError as error:
        sys.exit(f"sb3_ppo.py: {error}")
