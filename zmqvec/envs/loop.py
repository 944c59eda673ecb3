"""The loop over a batch's envs: the compiled one where it was built, and otherwise its Python twin."""

from zmqvec.envs.python_loop import step_envs, store_info, store_obs

__all__ = ["step_envs", "store_info", "store_obs"]
