"""Stable-Baselines3's PPO, collecting by rollouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO

from zmqvec import Policy, Rollout
from zmqvec.adapters.sb3.acting import Acting, unstack
from zmqvec.adapters.sb3.vec_env import SB3VecEnv
from zmqvec.policy.policy import require_extra


class RolloutPPO(PPO):
    """PPO whose policy runs beside the envs, so that `n_steps` steps take one round trip.

    It takes PPO's arguments, with an SB3VecEnv as the env. Wrappers and callbacks get the steps one by one
    once the envs have taken them all. So what a callback changes, in the envs or the policy, holds from the
    next rollout, and the policy sees VecNormalize's statistics as they were when a rollout began.

    Raises ValueError for `use_sde`, for another VecEnv, and for a wrapper that a rollout would skip.
    """

    _sent: tuple[Any, Policy] | None = None  # The exported policy, after what it was made for.

    def _setup_model(self) -> None:
        if self.env is not None:  # A model that is loaded without one only predicts.
            self._check(self.env)
        super()._setup_model()

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        self._check(env)
        super().set_env(env, force_reset)

    def _check(self, env: Any) -> None:
        if self.use_sde:
            raise ValueError(
                "RolloutPPO cannot honour use_sde=True: its noise is drawn in this process and kept between "
                "steps, and the policy runs beside the envs. Leave it out, or use PPO"
            )
        unstack(env)
        require_extra("RolloutPPO")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_sent"]

    def collect_rollouts(self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fill the buffer from one rollout. Callbacks read the local variables, so they have PPO's names."""
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()

        base, wrappers = unstack(env)
        acting = Acting(wrappers, self.policy)
        rollout = base._rows.rollout(self._exported(acting, base), n_rollout_steps)
        with torch.no_grad():
            seen = _each(lambda part: torch.from_numpy(part).flatten(0, 1), rollout.obs)
            seen = _each(lambda part: part.unflatten(0, (-1, env.num_envs)), acting.see(seen))
            all_actions, all_values, all_log_probs = self._choices(rollout, seen)
            beyond_limits = self.gamma * self._final_values(rollout, acting)
            last_values = self.policy.predict_values(self._pick(seen, -1))
        all_clipped = all_actions
        if isinstance(self.action_space, spaces.Box):
            all_clipped = np.clip(all_actions, self.action_space.low, self.action_space.high)

        def replay() -> Iterator[Any]:
            for step, actions in enumerate(all_clipped):
                with base._replaying(rollout, step):
                    result = env.step(actions)
                yield result
                self._last_obs, self._last_episode_starts = result[0], result[2]

        steps = replay()
        try:
            for n_steps, (new_obs, rewards, dones, infos) in enumerate(steps):  # noqa: B007
                actions, clipped_actions = all_actions[n_steps], all_clipped[n_steps]
                values, log_probs = all_values[n_steps], all_log_probs[n_steps]
                obs_tensor = self._pick(seen, n_steps)
                self.num_timesteps += env.num_envs
                callback.update_locals(locals())
                if not callback.on_step():
                    return False
                self._update_info_buffer(infos, dones)
                if isinstance(self.action_space, spaces.Discrete):
                    actions = actions.reshape(-1, 1)
                rewards += beyond_limits[n_steps]
                obs = _each(lambda part: part.numpy(force=True), obs_tensor)
                rollout_buffer.add(obs, actions, rewards, self._last_episode_starts, values, log_probs)
        finally:
            for _ in steps:  # After an early stop, the wrappers must still come as far as the envs have.
                pass

        n_steps, values = n_rollout_steps, last_values
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _exported(self, acting: Acting, base: SB3VecEnv) -> Policy:
        made_for = base, self.policy, repr(acting.see)
        if self._sent and self._sent[0] == made_for:
            self._sent[1].update(acting)
        else:
            self._sent = made_for, Policy.from_torch(acting, base._rows)
        return self._sent[1]

    def _pick(self, seen: Any, index: Any) -> Any:
        return _each(lambda part: part[index].to(self.device), seen)

    def _choices(self, rollout: Rollout, seen: Any) -> tuple[np.ndarray, torch.Tensor, torch.Tensor]:
        """Return the actions, values and log-probabilities of all steps.

        SB3 cannot leave out a step that was lost, or an absent agent's. Those get a choice that is made here.
        """
        actions = rollout.actions
        values, log_probs = (
            torch.as_tensor(rollout.outputs[name], device=self.device) for name in ("value", "logprob")
        )
        if not rollout.valid.all():
            ignored = np.nonzero(~rollout.valid)
            chosen, values[ignored], log_probs[ignored] = self.policy(self._pick(seen, ignored))
            actions[ignored] = chosen.numpy(force=True)
        return actions, values, log_probs

    def _final_values(self, rollout: Rollout, acting: Acting) -> np.ndarray:
        """Return the value of the last observation for each step that cut an episode short, and else 0."""
        values = np.zeros(rollout.valid.shape, np.float32)
        cut_short = rollout.truncations & ~rollout.terminations
        if finals := [rollout.infos[step][row]["final_obs"] for step, row in np.argwhere(cut_short).tolist()]:
            seen = acting.see(_each(lambda *parts: torch.from_numpy(np.stack(parts)), *finals))
            values[cut_short] = self.policy.predict_values(self._pick(seen, ...)).numpy(force=True).ravel()
        return values


def _each(function: Callable[..., Any], *observations: Any) -> Any:
    """Apply a function to the parts of some observations."""
    if isinstance(observations[0], dict):
        return {key: _each(function, *(obs[key] for obs in observations)) for key in observations[0]}
    return function(*observations)
