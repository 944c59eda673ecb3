"""A stack of VecEnvWrappers and an SB3 policy, as one module that can run beside the envs."""

from __future__ import annotations

from typing import Any

import torch
from stable_baselines3.common import vec_env
from torch import nn

from zmqvec.adapters.sb3.vec_env import SB3VecEnv

_HONOURED = (
    vec_env.VecMonitor,
    vec_env.VecNormalize,
    vec_env.VecTransposeImage,
    vec_env.VecExtractDictObs,
    vec_env.VecCheckNan,
)
_INSIDE_THE_ENV = {
    vec_env.VecFrameStack: "Stack frames inside the env, with gymnasium.wrappers.FrameStackObservation",
    vec_env.VecVideoRecorder: "Record an evaluation env instead",
}


def unstack(env: Any) -> tuple[SB3VecEnv, list[Any]]:
    """Return the SB3VecEnv and its wrappers, innermost first. Raises ValueError if a rollout would skip one.

    Classes must match exactly, since a subclass may change observations or actions in any way.
    """
    wrappers: list[Any] = []
    while isinstance(env, vec_env.VecEnvWrapper):
        if type(env) not in _HONOURED:
            way_out = _INSIDE_THE_ENV.get(type(env), "Do its work inside the env, with a Gymnasium wrapper")
            raise ValueError(
                f"RolloutPPO cannot honour {type(env).__name__}: the policy runs beside the envs, where that "
                f"wrapper does not. {way_out}, or use PPO. It takes exactly these wrappers: "
                + ", ".join(each.__name__ for each in _HONOURED)
            )
        wrappers.insert(0, env)
        env = env.venv
    if type(env) is not SB3VecEnv:
        raise ValueError(
            f"RolloutPPO needs an SB3VecEnv itself to run its policy, got a {type(env).__name__}. Use "
            "SB3VecEnv(env_id, num_envs=...) or make_vec_env(..., vec_env_cls=SB3VecEnv), or use PPO"
        )
    return env, wrappers


class Acting(nn.Module):
    """What the wrappers would do to an observation now, and then the policy.

    Attributes:
        see: The wrappers' part, for a batch of tensors on any device. It has its own copy of any statistics.
    """

    def __init__(self, wrappers: list[Any], policy: nn.Module) -> None:
        super().__init__()
        self.see = nn.Sequential(*(each for wrapper in wrappers for each in _transforms(wrapper)))
        self.policy = policy

    def forward(self, obs: Any) -> dict[str, torch.Tensor]:
        action, value, logprob = self.policy(self.see(obs))
        return {"action": action, "value": value, "logprob": logprob}


def _transforms(wrapper: Any) -> list[nn.Module]:
    if isinstance(wrapper, vec_env.VecNormalize) and wrapper.norm_obs:
        if isinstance(wrapper.obs_rms, dict):
            return [_AtKey(key, _Normalise(wrapper, wrapper.obs_rms[key])) for key in wrapper.norm_obs_keys]
        return [_Normalise(wrapper, wrapper.obs_rms)]
    if isinstance(wrapper, vec_env.VecTransposeImage) and not wrapper.skip:
        keys = vars(wrapper).get("image_space_keys")
        return [_ChannelsFirst()] if keys is None else [_AtKey(key, _ChannelsFirst()) for key in keys]
    return [_Extract(wrapper.key)] if isinstance(wrapper, vec_env.VecExtractDictObs) else []


class _Normalise(nn.Module):
    def __init__(self, wrapper: Any, statistics: Any) -> None:
        super().__init__()
        self.clip = float(wrapper.clip_obs)
        self.register_buffer("mean", torch.tensor(statistics.mean, dtype=torch.float64))
        self.register_buffer(
            "std", torch.tensor(statistics.var + wrapper.epsilon, dtype=torch.float64).sqrt()
        )

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        obs = obs.float().double()  # The model gets float32, and the buffer must hold what the model saw.
        scaled = (obs - self.mean.to(obs.device)) / self.std.to(obs.device)
        return scaled.float().clamp(-self.clip, self.clip)


class _ChannelsFirst(nn.Module):
    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return obs.permute(0, 3, 1, 2)


class _Extract(nn.Module):
    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key

    def forward(self, obs: dict[str, Any]) -> Any:
        return obs[self.key]


class _AtKey(nn.Module):
    def __init__(self, key: str, transform: nn.Module) -> None:
        super().__init__()
        self.key, self.transform = key, transform

    def forward(self, obs: dict[str, Any]) -> dict[str, Any]:
        return {**obs, self.key: self.transform(obs[self.key])}
