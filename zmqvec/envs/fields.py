"""Fields that several of a batch's requests have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.envs.agent_masks import agents_of
from zmqvec.envs.batch import Batch
from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import field, list_field


def read_envs(batch: Batch, request: dict[str, Any]) -> Sequence[int]:
    if request.get("envs") is None:
        return range(batch.size)
    envs = list_field(request, "envs", None, [int])
    if not envs or len(set(envs)) != len(envs) or min(envs) < 0 or max(envs) >= batch.size:
        raise ProtocolError(f"`envs` must list distinct numbers from 0 to {batch.size - 1}, and at least one")
    return envs


def read_seeds(
    request: dict[str, Any], rows: int, kinds: list[type], *default: Any, name: str = "seeds"
) -> list[Any]:
    seeds = list_field(request, name, rows, kinds, *default)
    if any(seed is not None and seed < 0 for seed in seeds):
        raise ProtocolError(f"`{name}` must not be negative")
    return seeds


def read_reset(
    batch: Batch, request: dict[str, Any]
) -> tuple[Sequence[int], list[Any], list[Any], list[bool] | None]:
    """Return the envs, seeds, options and mask of a `reset`."""
    envs = read_envs(batch, request)
    nothing = [None] * len(envs)
    seeds = read_seeds(request, len(envs), [int, type(None)], nothing)
    options = list_field(request, "options", len(envs), [dict, type(None)], nothing)
    return envs, seeds, options, list_field(request, "mask", len(envs), [bool], None)


def read_masks(batch: Batch, request: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return the field `agents` of a `restore`."""
    masks, shape = field(request, "agents", dict, {}), (batch.size, len(agents_of(batch.metadata) or ()))
    if not all(
        type(each) is np.ndarray and (each.dtype, each.shape) == (bool, shape) for each in masks.values()
    ):
        raise ProtocolError(f"each of `agents` must be a bool array of shape {shape}")
    return masks
