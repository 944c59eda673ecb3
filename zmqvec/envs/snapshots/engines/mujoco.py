"""MuJoCo's model and data.

`mj_setState` and `mj_forward` are not enough: after a step, values such as `xpos` are one substep old,
and Ant and Humanoid read them. So every array is saved. The model is saved too, since envs change it.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import mujoco
import numpy as np

from zmqvec.envs.snapshots.arrays import address, flat_bytes
from zmqvec.envs.snapshots.engines import Change, Codec, Loading, Saving
from zmqvec.envs.snapshots.errors import ADVICE, Unfit
from zmqvec.envs.snapshots.parts import content_hash

_POINTERS = ("plugin_data",)
_DATA_SCALARS = (
    *("time", "flg_energypos", "flg_energyvel", "flg_subtreevel", "flg_rnepost"),
    *("ntree_awake", "nbody_awake", "nparent_awake", "nv_awake"),
)
_array_names: dict[type, list[str]] = {}


def _fields(value: Any) -> list[str]:
    names = [name for name in dir(value) if not name.startswith("_")]
    return [name for name in names if isinstance(getattr(type(value), name, None), property)]


def _arrays(value: Any) -> dict[str, np.ndarray]:
    """Return the arrays that stay where they are. Those in the arena are made anew for each reader."""
    if type(value) not in _array_names:
        _array_names[type(value)] = [
            name
            for name in _fields(value)
            if isinstance(array := getattr(value, name), np.ndarray)
            and array is getattr(value, name)
            and name not in _POINTERS
        ]
    return {name: array for name in _array_names[type(value)] if (array := getattr(value, name)).size}


def _model_bytes(model: Any) -> np.ndarray:
    content = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, content)
    return content


def _copy_fields(target: Any, source: Any) -> None:
    """Copy a model into one of the same sizes, or one of the structs in it."""
    for name in _fields(source):
        value = getattr(source, name)
        if isinstance(value, np.ndarray):
            if value.size and value.flags.writeable:
                getattr(target, name)[...] = value
        elif not isinstance(value, int | float | bytes | str):
            _copy_fields(getattr(target, name), value)
        elif getattr(type(source), name).fset and getattr(target, name) != value:
            setattr(target, name, value)


class _Model(Codec):
    name = "mujoco.MjModel"

    def save(self, value: Any, out: Saving) -> Any:
        return [mujoco.__version__, out.add_part(_model_bytes(value).data)]

    def load(self, twin: Any, saved: Any, source: Loading) -> tuple[Any, Change | None]:
        version, name = saved
        if twin is not None and content_hash(_model_bytes(twin).data) == name:
            return twin, None
        content = source.part(name)
        try:
            if version != mujoco.__version__:
                raise ValueError(version)
            model = mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": content})
        except ValueError:
            raise Unfit(
                f"is a model of MuJoCo {version}, which MuJoCo {mujoco.__version__} cannot read. "
                f"Install mujoco=={version}"
            ) from None
        if twin is None or _structure(twin) != _structure(model):
            return model, None  # The env has compiled another model.
        return twin, partial(_copy_fields, twin, model)

    def arrays(self, value: Any) -> dict[str, np.ndarray]:
        return _arrays(value) | {f"opt.{name}": array for name, array in _arrays(value.opt).items()}


def _structure(model: Any) -> list[Any]:
    """Return what cannot be changed in a model once it is compiled."""
    fixed = [name for name in _fields(model) if not getattr(type(model), name).fset and name != "signature"]
    values = [getattr(model, name) for name in fixed]
    return [value for value in values if isinstance(value, int | bytes)]


def _contacts(data: Any) -> bytes:
    return data.contact.dist.tobytes() + data.contact.pos.tobytes() if data.ncon else b""


class _Data(Codec):
    name = "mujoco.MjData"

    def save(self, value: Any, out: Saving) -> Any:
        return {
            "model": out.hold(value.model, "model"),
            "arrays": b"".join(_arrays(value).values()),  # type: ignore[arg-type]
            "scalars": {name: getattr(value, name) for name in _DATA_SCALARS if hasattr(value, name)},
            "warnings": value.warning.number.tolist(),
            "contacts": _contacts(value),
            "forces": value.efc_force.tobytes(),
        }

    def load(self, twin: Any, saved: Any, source: Loading) -> tuple[Any, Change | None]:
        model = source.value(saved["model"])
        data = twin if twin is not None and twin.model is model else mujoco.MjData(model)
        targets = [memoryview(flat_bytes(array)) for array in _arrays(data).values()]  # type: ignore[arg-type]
        content, forces = memoryview(saved["arrays"]), np.frombuffer(saved["forces"], data.qpos.dtype)
        if sum(map(len, targets)) != len(content) or len(saved["warnings"]) != len(data.warning):
            raise Unfit("has other sizes than its model gives it here. Install the MuJoCo that saved it")
        scalars = {name: saved["scalars"][name] for name in _DATA_SCALARS if name in saved["scalars"]}

        def write() -> None:
            start = 0
            for target in targets:
                target[:] = content[start : start + len(target)]
                start += len(target)
            for name, value in scalars.items():
                setattr(data, name, value)

        def change() -> None:
            write()
            mujoco.mj_forward(model, data)  # This fills the arena: contacts and constraints.
            write()
            if _contacts(data) != saved["contacts"]:
                _find_earlier_contacts(model, data, any_at_all=bool(saved["contacts"]))
                write()
            if rows := min(len(forces), data.nefc):  # The rows of contacts come last.
                data.efc_force[-rows:] = forces[-rows:]
            data.warning.number[:] = saved["warnings"]

        return data, change

    def arrays(self, value: Any) -> dict[str, np.ndarray]:
        return _arrays(value)


def _find_earlier_contacts(model: Any, data: Any, *, any_at_all: bool) -> None:
    """Find the contacts of the last substep again, from the positions of the geoms, which are as old."""
    if not any_at_all and not data.xquat.any():
        return  # Nothing was ever computed.
    mujoco.mj_collision(model, data)
    mujoco.mj_makeConstraint(model, data)
    mujoco.mj_island(model, data)
    mujoco.mj_projectConstraint(model, data)
    mujoco.mj_referenceConstraint(model, data)


class _Window(Codec):
    """Some fields of a model or of data, such as `data.body("torso")` or `model.opt`. It has no state."""

    def __init__(self, cls: type) -> None:
        self.name = f"mujoco.{cls.__name__.lstrip('_')}"

    def save(self, value: Any, out: Saving) -> Any:
        name, array = next(iter(_arrays(value).items()), (None, None))
        if name is None:
            raise Unfit(f"is a {type(value).__name__}, whose state cannot be captured. {ADVICE}")
        return [name, out.hold(array, name)]

    def load(self, twin: Any, saved: Any, source: Loading) -> tuple[Any, Change | None]:
        if twin is None or address(getattr(twin, saved[0])) != address(source.value(saved[1])):
            raise Unfit(f"shows another part of the simulation here. Keep an id in its place. Or: {ADVICE}")
        return twin, None


_WINDOWS = [cls for name, cls in vars(mujoco._structs).items() if name.endswith("Views")]
CODECS: dict[type, Codec] = {
    mujoco.MjModel: _Model(),
    mujoco.MjData: _Data(),
    **{cls: _Window(cls) for cls in (*_WINDOWS, mujoco.MjOption)},
}
