"""Stable-Baselines3 on zmqvec: a VecEnv, and a PPO whose policy runs beside the envs."""

from zmqvec.adapters.sb3.ppo import RolloutPPO
from zmqvec.adapters.sb3.vec_env import SB3VecEnv

__all__ = ["RolloutPPO", "SB3VecEnv"]
