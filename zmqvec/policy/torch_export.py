"""From a PyTorch module to a model: export it once, check the export, and then refill its weights."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from gymnasium import spaces

from zmqvec.errors import printable
from zmqvec.policy.model import Model
from zmqvec.policy.runtime import ROWS, Session
from zmqvec.policy.signature import Fit, leaf_name
from zmqvec.policy.torch_checks import NOISE_LEVELS, ExportableIntegers, FixedNoise, no_side_effects
from zmqvec.policy.torch_contents import Contents, Path, differences, digest
from zmqvec.protocol.leaves import FlatSpace, Leaf

_OPSET = 18
_TRACED_ROWS, _CHECKED_ROWS = 7, 64  # A number of envs that the trace took for a constant then shows.
_MOST_UNLIKE_ROWS = 1  # Two logits may be so close that rounding decides between them.
# Errors, as shares of an output's largest value. The loose one is for GPUs, which round to TF32, and for
# outputs such as the log-probability of a squashed action, in which rounding grows.
_TIGHT, _LOOSE = 1e-3, 3e-2


class _Exported(NamedTuple):
    proto: onnx.ModelProto
    model: Model
    settings: dict[Path, Any]
    frozen: dict[str, int]  # The digest of each weight that it may hold as a constant.


class Export:
    """Makes the models of one policy, for a vector env's spaces.

    Args:
        state: By name, the shape of one env's recurrent state.

    Attributes:
        scaled: The names of the images that the model divides by 255, as `envs` does for its caller.
    """

    def __init__(self, envs: Any, state: Mapping[str, Any] | None) -> None:
        if not hasattr(envs, "single_observation_space"):
            raise TypeError(f"from_torch takes the module and then the vector env, got {envs!r:.80}")
        if state is not None and not isinstance(state, Mapping):
            raise TypeError(
                f"state must give one env's shapes by name, as in {{'h': (64,)}}, got {state!r:.80}"
            )
        self._observations, self._actions = (
            FlatSpace(envs.single_observation_space),
            FlatSpace(envs.single_action_space),
        )
        self._leaves = {
            leaf_name("obs", leaf.path): leaf for leaf in self._observations.leaves if leaf.dtype is not None
        }
        self._states = {name: np.empty(shape, bool).shape for name, shape in (state or {}).items()}
        self.scaled: frozenset[str] = getattr(envs, "_scaled_names", frozenset())
        self._latest: _Exported | None = None
        self._scratch: set[Path] = set()  # The settings that `forward` itself writes.
        self._shapes: dict[str, Any] | None = None

    def of(self, module: torch.nn.Module) -> Model:
        """Return a model of the module as it is now, or raise ValueError with the cause."""
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"expected a torch.nn.Module, got a {type(module).__name__}")
        weights = (contents := Contents(module)).weights
        shapes = {name: (each.dtype, each.shape) for name, each in weights.items()}
        if self._shapes is not None and shapes != self._shapes:
            name = next(
                name for name in (*shapes, *self._shapes) if shapes.get(name) != self._shapes.get(name)
            )
            has, had = (
                f"{each[name][0]} {[*each[name][1]]}" if name in each else "missing"
                for each in (shapes, self._shapes)
            )
            raise ValueError(
                f"an update must have the shapes of the policy, but its `{name[7:]}` is {has}, and the "
                f"policy's is {had}. Make a new Policy for another model"
            )
        latest = self._latest
        if (
            latest is None
            or differences(latest.settings, contents.settings) - self._scratch
            or any(digest(weights[name]) != own for name, own in latest.frozen.items())
        ):
            self._latest, self._shapes = self._export(module, contents), shapes
            return self._latest.model
        for tensor in latest.proto.graph.initializer:
            tensor.raw_data = weights[tensor.name].numpy(force=True).tobytes()
        return Model(latest.proto.SerializeToString(), latest.model.signature)

    def _export(self, module: torch.nn.Module, contents: Contents) -> _Exported:
        flat = _FlatModule(
            module, self._observations, self._leaves, [*self._states], self._actions, self.scaled
        )
        weights, modes = contents.weights, [*map(FixedNoise, NOISE_LEVELS)]
        device = next((each.device for each in weights.values()), torch.device("cpu"))
        floats = [each.dtype for each in module.parameters() if each.is_floating_point()] or [torch.float32]
        devices = [device] if device.type == "cuda" else []
        with torch.no_grad(), torch.random.fork_rng(devices), _without_validation():
            try:
                expected = [self._run(flat, samples := self._samples(floats[0], device), modes[0])]
            except ValueError:  # Some sample's mask of actions may have allowed none.
                expected = [
                    self._run(flat, samples := self._samples(floats[0], device, masks=True), modes[0])
                ]
            between = Contents(module).settings
            expected.append(self._run(flat, samples, modes[1]))
            _refuse_counting(between, after := Contents(module).settings)
            file, names = io.BytesIO(), [*samples]
            try:
                with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
                    warnings.simplefilter("ignore")
                    torch.onnx.export(
                        flat,
                        tuple(each[:_TRACED_ROWS].clone() for each in samples.values()),
                        file,
                        dynamo=False,
                        opset_version=_OPSET,
                        input_names=names,
                        output_names=[*expected[0]],
                        dynamic_axes={name: {0: ROWS} for name in names},
                        training=torch.onnx.TrainingMode.PRESERVE,
                        # Or it would merge, fold and drop weights, which could then not be refilled by name.
                        do_constant_folding=False,
                        keep_initializers_as_inputs=True,
                        verbose=False,
                    )
            except Exception as error:
                raise ValueError(f"the module does not export to ONNX: {_cause(error)}") from error
        proto = onnx.ModelProto.FromString(file.getvalue())
        if strays := [each.name for each in proto.graph.initializer if each.name not in weights]:
            raise ValueError(f"the export has `{strays[0]}`, which is no parameter or buffer of the module")
        model = Model.of(proto)
        Fit(model.signature, self._observations, self._actions)
        _compare(model, samples, expected, on_cpu=device.type == "cpu")
        settings = Contents(module).settings
        for earlier in (contents.settings, between, after):
            self._scratch |= differences(earlier, settings)
        # Such as a buffer that is not persistent, which the exporter takes for a constant.
        refilled = (
            set() if modes[0].leaves_trace else {id(weights[each.name]) for each in proto.graph.initializer}
        )
        frozen = {
            name: digest(each) for name, each in weights.items() if id(each) in modes[0].used - refilled
        }
        return _Exported(proto, model, settings, frozen)

    def _samples(
        self, dtype: torch.dtype, device: torch.device, *, masks: bool = False
    ) -> dict[str, torch.Tensor]:
        """Return inputs that lie in the spaces. The module gets a Box as floats, and others as integers.

        Args:
            masks: Give ones for each part that may be a mask.
        """
        random, samples = np.random.default_rng(0), {}
        values: Any
        for name, leaf in self._leaves.items():
            space, shape = leaf.pick(self._observations.space), (_CHECKED_ROWS, *leaf.shape)
            if isinstance(space, spaces.Box):
                low, high = space.low.astype(float), space.high.astype(float)
                values = np.clip(random.normal(size=shape), low, high)
                if space.dtype.kind != "f" or np.abs([low, high]).max() < 1e3:
                    values = random.uniform(
                        np.maximum(low, -1e3), np.clip(high, low, np.maximum(low, 0) + 1e3), shape
                    )
                samples[name] = torch.tensor(
                    values if space.dtype.kind == "f" else values.round(), dtype=dtype
                )
            else:
                sizes = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
                values = getattr(space, "start", 0) + random.integers(
                    space.n if sizes is None else sizes, size=shape
                )
                samples[name] = torch.tensor(values, dtype=torch.int64)
            if name in self.scaled:
                samples[name] = (samples[name] * 255).round()
            elif masks and leaf.shape and 0 <= samples[name].min() <= samples[name].max() <= 1:
                samples[name].fill_(1)
        for name, shape in self._states.items():
            samples[f"state.{name}"] = torch.tensor(
                random.uniform(-1, 1, (_CHECKED_ROWS, *shape)), dtype=dtype
            )
        return {name: each.to(device) for name, each in samples.items()}

    def _run(self, flat: _FlatModule, samples: dict[str, torch.Tensor], mode: FixedNoise) -> dict[str, Any]:
        with no_side_effects(flat.module), mode:
            try:
                outputs = flat.by_name(*[each.clone() for each in samples.values()])
            except Exception as error:
                given = ", ".join(f"{name} {each.dtype} {[*each.shape]}" for name, each in samples.items())
                raise ValueError(
                    f"the module cannot be exported, as it failed for {given}: {_cause(error)}"
                ) from error
        return {name: each.numpy(force=True).copy() for name, each in outputs.items()}


class _FlatModule(torch.nn.Module):
    """The user's module, with one tensor for each of a model's inputs and outputs."""

    def __init__(
        self,
        module: torch.nn.Module,
        space: FlatSpace,
        leaves: dict[str, Leaf],
        states: list[str],
        actions: FlatSpace,
        scaled: frozenset[str],
    ) -> None:
        super().__init__()
        self._scaled = [leaves[name] for name in scaled]
        self.module, self.training = module, module.training
        self._space, self._leaves, self._states, self._actions = space, [*leaves.values()], states, actions

    def train(self, mode: bool = True) -> _FlatModule:
        return self  # The exporter would give all submodules one mode.

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The exporter has one name for each tensor, so none may be two outputs, or an input too.
        with ExportableIntegers():
            return tuple(each.clone() for each in self.by_name(*inputs).values())

    def by_name(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        given = dict(zip(self._leaves, inputs, strict=False))
        given |= {leaf: given[leaf] / 255 for leaf in self._scaled}
        obs = self._space.nest([*map(given.get, self._space.leaves)])
        state = dict(zip(self._states, inputs[len(given) :], strict=True))
        made = self.module(obs, state) if state else self.module(obs)
        outputs = made if isinstance(made, Mapping) and "action" in made else {"action": made}
        if "next_state" in outputs and not state:
            raise ValueError(
                "it gives `next_state`, so pass its shapes, as in from_torch(..., state={'h': (64,)})"
            )
        if not isinstance(outputs["action"], torch.Tensor) and self._actions.flat:
            raise TypeError(
                f"it returned a {type(made).__name__}. Return the action as a tensor, or a dict such as "
                '{"action": action, "logprob": logprob, "value": value}'
            )
        return dict(_flattened((), outputs))


def _refuse_counting(before: dict[Path, Any], after: dict[Path, Any]) -> None:
    """Raise ValueError if a run has changed a number that the run before it had left, as a schedule does."""
    for path in differences(before, after):
        if type(before.get(path)) is type(after.get(path)) is str:
            name = ".".join(each for each in path if type(each) is str).removeprefix("module.")
            raise ValueError(
                f"the module changes its attribute `{printable(name, 80)}` as it runs, which it could not do "
                "in a rollout. Change it between rollouts, and then call `policy.update`"
            )


def _flattened(path: tuple[Any, ...], value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened((*path, key), item)
    elif isinstance(value, torch.Tensor):
        yield leaf_name(str(path[0]), path[1:]), value
    else:
        raise TypeError(
            f"its output `{leaf_name(str(path[0]), path[1:])}` is a {type(value).__name__}, not a tensor"
        )


@contextlib.contextmanager
def _without_validation() -> Iterator[None]:
    """The distributions' checks of their arguments read values, which a graph cannot."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)


def _cause(error: Exception) -> str:
    """Return an error's first sentences, without the exporter's dump of the graph."""
    return (
        printable(re.split(r"\n|\s*\[Caused by|Please feel free", str(error).strip())[0], 600)
        or type(error).__name__
    )


def _compare(
    model: Model, samples: dict[str, torch.Tensor], expected: list[dict[str, Any]], *, on_cpu: bool
) -> None:
    session, inputs = Session(model.data, _CHECKED_ROWS), model.signature.inputs
    for level, wanted in zip(NOISE_LEVELS, expected, strict=True):
        got = session.run(
            {
                name: samples[name].numpy(force=True)
                if name in samples
                else np.full((_CHECKED_ROWS, *each.shape), level[name.partition(":")[0]], each.dtype)
                for name, each in inputs.items()
            }
        )
        for name, values in wanted.items():
            if got[name].shape != values.shape:
                raise ValueError(
                    f"the export gives `{name}` the shape {got[name].shape}, and the module {values.shape}"
                )
            scale = (
                np.abs(values[np.isfinite(values)].astype(float)).max(initial=0)
                if values.dtype.kind == "f"
                else 0
            )
            tolerance = _TIGHT if on_cpu and name not in model.signature.extras else _LOOSE
            close = np.isclose(got[name], values, 0, tolerance * scale + 1e-6, equal_nan=True)
            if len(rows := np.flatnonzero(~close.reshape(_CHECKED_ROWS, -1).all(1))) > _MOST_UNLIKE_ROWS:
                raise ValueError(
                    f"the export computes something else than the module: for {len(rows)} of {_CHECKED_ROWS} "
                    f"samples its `{name}` differs, as in {printable(str(got[name][rows[0]]), 200)} for "
                    f"{printable(str(values[rows[0]]), 200)}. An export has only the operations on tensors"
                )
