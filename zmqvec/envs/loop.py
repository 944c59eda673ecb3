"""The loop over a batch's envs: the compiled one where it was built, and otherwise its Python twin.

ZMQVEC_LOOP=python chooses the twin in any case. `KIND` says which is in use.
"""

import contextlib
import importlib
import os
from typing import Literal

from zmqvec.envs.python_loop import add_rewards, step_envs, store_info, store_obs

__all__ = ["KIND", "add_rewards", "step_envs", "store_info", "store_obs"]

KIND: Literal["compiled", "python"] = "python"

if os.environ.get("ZMQVEC_LOOP") != "python":
    with contextlib.suppress(ImportError):
        # Imported by name, so that a type checker sees the twin's signatures whether or not it was built.
        _compiled = importlib.import_module("zmqvec.envs._compiled_loop")
        step_envs, store_info, store_obs = _compiled.step_envs, _compiled.store_info, _compiled.store_obs
        add_rewards, KIND = _compiled.add_rewards, "compiled"
