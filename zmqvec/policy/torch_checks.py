"""Finding what a trace of a PyTorch module would miss: Python's logic, side effects and attributes."""

from __future__ import annotations

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

# What every random number of each kind is, in each of the runs that compare an export with its module.
NOISE_LEVELS = (
    {"normal": 0.7, "uniform": 0.02, "gumbel": 0.0},
    {"normal": -1.3, "uniform": 0.83, "gumbel": 0.0},
)

_READING = frozenset(
    {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}
)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}
_SCALARS, _MOST_DEPTH = (bool, int, float, str), 3


class FixedNoise(TorchFunctionMode):
    """Gives each random function the result that a model has when all its noise is at one level.

    It also raises ValueError if the module reads a tensor's value, which a trace would keep as a constant.
    """

    def __init__(self, level: Mapping[str, float]) -> None:
        super().__init__()
        self._normal, self._uniform = level["normal"], level["uniform"]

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
        if name in ("randn", "randn_like"):
            return made.fill_(self._normal)
        if name in ("rand", "rand_like"):
            return made.fill_(self._uniform)
        if name == "normal":
            return made.fill_(self._normal).mul_(given[1]).add_(given[0])
        if name in ("normal_", "uniform_"):  # `rsample` uses these, unless it is being traced.
            first, second = given[1:3] + [0, 1][len(given) - 1 :]
            return made.fill_(
                first + (self._normal * second if name == "normal_" else self._uniform * (second - first))
            )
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
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        now = dict(module.named_buffers())
        changed = [name for name, (_, old) in before.items() if _plain(now.get(name)) != _plain(old)]
        for name in changed:
            owner, _, own_name = name.rpartition(".")
            setattr(module.get_submodule(owner), own_name, before[name][0].copy_(before[name][1]))
    if changed:
        raise ValueError(
            f"the module changes its buffer `{changed[0]}` as it runs, which it could not do in a rollout. "
            "Update statistics between rollouts, and call `eval()` for batch normalisation"
        )
    if random.getstate() != python or _plain(np.random.get_state()) != _plain(numpy):
        raise ValueError(
            "the module draws from `random` or `numpy.random`, and an export would keep one draw for good. "
            "Draw with PyTorch, as in `torch.rand_like`"
        )


def contents_of(module: torch.nn.Module) -> tuple[dict[str, torch.Tensor], list[Any]]:
    """Return a module's weights by an export's names, and what an export keeps as constants.

    Those are its classes and plain attributes, as far as they can be seen.
    """
    weights, settings = {}, list[Any]()
    for prefix, each in module.named_modules(prefix="module", remove_duplicate=False):
        own = vars(each)
        for name, tensor in (*own["_parameters"].items(), *own["_buffers"].items()):
            if tensor is not None:
                weights[f"{prefix}.{name}"] = tensor
        settings.append((type(each), {name: _plain(own[name]) for name in own.keys() - _OF_EVERY_MODULE}))
    return weights, settings


def _plain(value: Any, depth: int = 0) -> Any:
    """Return something that compares equal as long as the numbers in a value stay the same."""
    if value is None or isinstance(value, _SCALARS):
        return repr(value)
    if (
        isinstance(value, torch.nn.Parameter | torch.nn.Module | torch.distributions.Distribution)
        or depth > _MOST_DEPTH
    ):
        return None
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if callable(value) or isinstance(value, torch.optim.Optimizer):
        return getattr(value, "__qualname__", None)
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [_plain(item, depth + 1) for item in items.values()]
