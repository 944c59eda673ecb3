"""`zmqvec.Policy`: the caller's handle on a model, through all its versions."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zmqvec.policy.model import Model
    from zmqvec.policy.torch_export import Export

Source = bytes | str | os.PathLike[str]


def has_extra() -> bool:
    """Tell whether the extra `policy` is installed."""
    return bool(find_spec("onnx") and find_spec("onnxruntime"))


def require_extra(what: str) -> None:
    if not has_extra():
        raise ImportError(f"{what} needs onnx and onnxruntime: pip install 'zmqvec[policy]'")


class Policy:
    """An ONNX model that chooses the actions of `envs.rollout`, beside the envs. See docs/rollouts.md.

    Raises ValueError, with the cause, for a model that cannot serve.

    Args:
        model: The path of an ONNX file, or its bytes. It takes `obs` and gives `action`, each with the envs
            on its first axis.

    Attributes:
        version: 0 at first, and one more after each `update`.
    """

    def __init__(self, model: Source) -> None:
        require_extra("zmqvec.Policy")
        self.version = 0
        self._export: Export | None = None
        self._model = _read(model)

    @classmethod
    def from_torch(cls, module: Any, envs: Any, state: Mapping[str, Any] | None = None) -> Policy:
        """Export a PyTorch module, in its present mode, and check the export against it.

        Args:
            module: Its `forward(obs)` or `forward(obs, state)` returns the action, or a dict with `"action"`,
                any other outputs, and `"next_state"` if it has a state.
            envs: The vector env, for its spaces.
            state: For a recurrent module, the shape of one env's state by name, such as `{"h": (128,)}`.
        """
        require_extra("zmqvec.Policy")
        from zmqvec.policy.torch_export import Export

        self = cls.__new__(cls)
        self.version, self._export = 0, Export(envs, state)
        self._model = self._export.of(module)
        return self

    def update(self, model: Any) -> None:
        """Take new weights, from a module, a path or bytes. Rollouts that were sent keep the old ones.

        Raises ValueError, and changes nothing, if the model has other shapes.
        """
        if isinstance(model, bytes | bytearray | memoryview | str | os.PathLike):
            new = _read(model)
        elif self._export is None:
            raise TypeError(
                f"this policy takes a path or bytes, got a {type(model).__name__}. To update it from a "
                "PyTorch module, make it with Policy.from_torch"
            )
        else:
            new = self._export.of(model)
        if new.signature is not self._model.signature:
            _require_same("inputs and outputs", self._model.signature.shown(), new.signature.shown())
            _require_same(
                "weights", *(dict.fromkeys(each.weight_shapes(), "") for each in (self._model, new))
            )
        self._model, self.version = new, self.version + 1

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the present version as an ONNX file, for `Policy(path)` or `zmqvec run --policy`."""
        Path(path).expanduser().write_bytes(self._model.data)

    def __repr__(self) -> str:
        parts = ", ".join(f"{name}: {each}" for name, each in self._model.signature.shown().items())
        return f"<zmqvec.Policy, version {self.version}: {parts}>"


def _read(source: Any) -> Model:
    from zmqvec.policy.model import Model

    if isinstance(source, bytes | bytearray | memoryview):
        return Model.read_own(bytes(source), None)
    if not isinstance(source, str | os.PathLike):
        hint = "; for a PyTorch module, use Policy.from_torch(module, envs)" * hasattr(source, "state_dict")
        raise TypeError(
            f"a Policy takes the path or the bytes of an ONNX model, got a {type(source).__name__}{hint}"
        )
    path = Path(source).expanduser()
    try:
        return Model.read_own(path.read_bytes(), path.parent)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _require_same(what: str, old: Mapping[Any, str], new: Mapping[Any, str]) -> None:
    if old != new:
        had, has = (
            ", ".join(f"{name} {each}".strip() for name, each in one.items() if other.get(name) != each)
            or "none"
            for one, other in ((old, new), (new, old))
        )
        raise ValueError(
            f"an update must have the shapes of the policy, but its {what} differ: it has {has} where the "
            f"policy has {had}. Make a new Policy for another model"
        )
