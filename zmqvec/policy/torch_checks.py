"""Finding what a trace of a PyTorch module would miss: Python's logic, side effects and constants."""

from __future__ import annotations

import contextlib
import pickle
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from zmqvec.policy.torch_contents import digest

# What every random number of each kind is, in each of the runs that compare an export with its module.
NOISE_LEVELS = (
    {"normal": 0.7, "uniform": 0.02, "gumbel": 0.0},
    {"normal": -1.3, "uniform": 0.83, "gumbel": 0.0},
)

_READING = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
    | {"__array__", "__bool__", "__int__", "__float__", "__index__"}
)


class FixedNoise(TorchFunctionMode):
    """Gives each random function the result that a model has when all its noise is at one level.

    It also raises ValueError if the module reads a tensor's value, which a trace would keep as a constant.

    Attributes:
        used: The `id` of each tensor that was computed with.
        leaves_trace: The module has used `.data` or `torch.tensor`, whose results a trace keeps as constants.
    """

    def __init__(self, level: Mapping[str, float]) -> None:
        super().__init__()
        self._normal, self._uniform = level["normal"], level["uniform"]
        self.used, self.leaves_trace = set[int](), False

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _READING:
            _refuse_reading()
        if (
            name in ("dropout", "dropout1d", "dropout2d", "alpha_dropout")
            and kwargs.get("training")
            and kwargs.get("p")
        ):
            raise ValueError("it has dropout, which no seed would repeat. Call `eval()` on it first")
        made, given = function(*args, **kwargs), [*args, *kwargs.values()]
        if isinstance(made, torch.Tensor | tuple | list) and not isinstance(made, torch.Size):
            tensors = [*_tensors_in(given)]
            self.used.update(map(id, tensors))
            attribute = getattr(getattr(function, "__self__", None), "__name__", "")
            self.leaves_trace |= bool(tensors) and (attribute == "data" or name in ("tensor", "new_tensor"))
        if name in ("randn", "randn_like"):
            return made.fill_(self._normal)
        if name in ("rand", "rand_like"):
            return made.fill_(self._uniform)
        if name in ("normal", "normal_"):  # `rsample` uses the second, unless it is being traced.
            named = (
                {"mean": 0, "std": 1}
                | dict(zip(("mean", "std"), args[name == "normal_" :], strict=False))
                | kwargs
            )
            return made.fill_(self._normal).mul_(named["std"]).add_(named["mean"])
        if name == "bernoulli":
            return made.copy_(given[0] > self._uniform)
        if name == "multinomial":
            return made.copy_(given[0].argmax(-1, keepdim=True))
        if name in ("randint", "randint_like"):
            low, high = _integer_range(args, kwargs)
            return made.fill_(low + int(self._uniform * (high - low)))
        return made


class ExportableIntegers(TorchFunctionMode):
    """Draws random integers from uniform numbers. The exporter fails on most forms of `randint`."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        made = function(*args, **(kwargs or {}))
        if function not in (torch.randint, torch.randint_like):
            return made
        low, high = _integer_range(args, kwargs or {})
        size = (
            args[0].shape if function is torch.randint_like else (kwargs or {}).get("size", args and args[-1])
        )
        drawn = torch.rand(size, device=made.device) * (high - low)
        return (drawn.long().clamp(max=high - low - 1) + low).to(made.dtype)


def _tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _integer_range(args: Any, kwargs: Mapping[str, Any]) -> tuple[int, int]:
    numbers = [int(each) for each in args if isinstance(each, int | np.integer)]
    numbers += [int(kwargs[name]) for name in ("low", "high") if name in kwargs]
    low, high = [0, *numbers][-2:]
    return low, high


def _refuse_reading() -> None:
    caller = traceback.extract_stack(limit=3)[0]
    is_check = (caller.line or "").startswith("assert") or caller.filename.startswith(torch.__path__[0])
    if not is_check:
        raise ValueError(
            f"line {caller.lineno} of {caller.filename} takes a Python value from a tensor, which an export "
            "would keep as a constant. Stay with tensors, as by `torch.where` in place of `if`"
        )


@contextlib.contextmanager
def no_side_effects(module: torch.nn.Module) -> Iterator[None]:
    """Raise ValueError, and undo it, if the module changes its buffers or draws from Python's generators."""
    before = {name: (each, each.clone()) for name, each in module.named_buffers()}
    python, numpy = random.getstate(), pickle.dumps(np.random.get_state())
    try:
        yield
    finally:
        now = dict(module.named_buffers())
        changed = [
            name for name, (_, old) in before.items() if name not in now or digest(now[name]) != digest(old)
        ]
        for name in changed:
            owner, _, own_name = name.rpartition(".")
            setattr(module.get_submodule(owner), own_name, before[name][0].copy_(before[name][1]))
    if changed:
        raise ValueError(
            f"the module changes its buffer `{changed[0]}` as it runs, which it could not do in a rollout. "
            "Update statistics between rollouts, and call `eval()` for batch normalisation"
        )
    if random.getstate() != python or pickle.dumps(np.random.get_state()) != numpy:
        raise ValueError(
            "the module draws from `random` or `numpy.random`, and an export would keep one draw for good. "
            "Draw with PyTorch, as in `torch.rand_like`"
        )
