"""The loop over a batch's envs: the compiled one where it was built, and otherwise its Python twin."""

from zmqvec.compiled import compiled_module, fastest
from zmqvec.envs import python_loop

KIND = "compiled" if compiled_module() else "python"

step_envs, add_rewards = fastest(python_loop.step_envs), fastest(python_loop.add_rewards)
store_obs, store_info = fastest(python_loop.store_obs), fastest(python_loop.store_info)
