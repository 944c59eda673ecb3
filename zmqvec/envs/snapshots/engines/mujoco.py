"""MuJoCo's model and data.

`mj_setState` and `mj_forward` are not enough: after a step, values such as `xpos` are one substep old,
and Ant and Humanoid read them. So every array is saved. The model is saved too, since envs change it.

Contacts and constraints lie in the data's *arena*, which only MuJoCo can lay out. A restore has it compute
an arena of the saved shape, and then writes the saved values into that.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import mujoco
import numpy as np

from zmqvec.envs.snapshots.arrays import flat_bytes
from zmqvec.envs.snapshots.engines import Change, Codec, Loading, Saving
from zmqvec.envs.snapshots.errors import ADVICE, Unfit
from zmqvec.envs.snapshots.parts import content_hash
from zmqvec.isolation.pages import address_of

_POINTERS = ("plugin_data",)
_DATA_SCALARS = (
    *("time", "flg_energypos", "flg_energyvel", "flg_subtreevel", "flg_rnepost"),
    *("ntree_awake", "nbody_awake", "nparent_awake", "nv_awake"),
)
_CALLBACKS = [name.removeprefix("get_") for name in dir(mujoco) if name.startswith("get_mjcb_")]
_array_names: dict[type, list[str]] = {}
_callbacks_lock = threading.Lock()


@cache
def _properties(cls: type) -> list[str]:
    return [name for name in dir(cls) if name[0] != "_" and isinstance(getattr(cls, name), property)]


def _fields(value: Any) -> list[str]:
    return _properties(type(value))  # type: ignore[arg-type]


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


def _callbacks() -> dict[str, Any]:
    """Return the user's `mjcb_*` functions. They belong to the process, and may have state."""
    return {name: found for name in _CALLBACKS if (found := getattr(mujoco, f"get_{name}")()) is not None}


def _set_callbacks(callbacks: dict[str, Any]) -> None:
    for name in _callbacks().keys() | callbacks.keys():
        getattr(mujoco, f"set_{name}")(callbacks.get(name))


@contextmanager
def _without_callbacks() -> Iterator[None]:
    with _callbacks_lock:
        callbacks = _callbacks()
        _set_callbacks({})
        try:
            yield
        finally:
            _set_callbacks(callbacks)


def _arena(value: Any) -> dict[str, np.ndarray]:
    """Return the arrays of some data's arena, or of its contacts. One that owns its memory is a stand-in."""
    others = {*_POINTERS, *(_arrays(value) if isinstance(value, mujoco.MjData) else ())}
    found = {name: getattr(value, name) for name in _fields(value) if name not in others}
    arrays = {name: array for name, array in found.items() if isinstance(array, np.ndarray)}
    return {name: array for name, array in arrays.items() if array.size and not array.flags.owndata}


def _arena_bytes(value: Any) -> dict[str, bytes]:
    return {name: array.tobytes() for name, array in _arena(value).items()}


def _write_arena(value: Any, saved: dict[str, bytes]) -> None:
    for name, array in _arena(value).items():
        if len(saved.get(name, b"")) == array.nbytes:
            array[...] = np.frombuffer(saved[name], array.dtype).reshape(array.shape)


class _Data(Codec):
    name = "mujoco.MjData"

    def save(self, value: Any, out: Saving) -> Any:
        return {
            "model": out.hold(value.model, "model"),
            "arrays": b"".join(_arrays(value).values()),  # type: ignore[arg-type]
            "scalars": {name: getattr(value, name) for name in _DATA_SCALARS if hasattr(value, name)},
            "warnings": value.warning.number.tolist(),
            "ncon": value.ncon,
            "contact": _arena_bytes(value.contact) if value.ncon else {},
            "arena": _arena_bytes(value),
            "callbacks": {name: out.hold(each, name) for name, each in _callbacks().items()},
        }

    def load(self, twin: Any, saved: Any, source: Loading) -> tuple[Any, Change | None]:
        model = source.value(saved["model"])
        with _without_callbacks():
            data = twin if twin is not None and twin.model is model else mujoco.MjData(model)
        targets = [memoryview(flat_bytes(array)) for array in _arrays(data).values()]  # type: ignore[arg-type]
        content = memoryview(saved["arrays"])
        if sum(map(len, targets)) != len(content) or len(saved["warnings"]) != len(data.warning):
            raise Unfit("has other sizes than its model gives it here. Install the MuJoCo that saved it")
        scalars = {name: saved["scalars"][name] for name in _DATA_SCALARS if name in saved["scalars"]}
        callbacks = {name: source.value(each) for name, each in saved.get("callbacks", {}).items()}
        restore_arena = _restore_arena if "arena" in saved else _restore_arena_of_format_1

        def write() -> None:
            start = 0
            for target in targets:
                target[:] = content[start : start + len(target)]
                start += len(target)
            for name, value in scalars.items():
                setattr(data, name, value)

        def change() -> None:
            with _without_callbacks():
                write()
                mujoco.mj_forward(model, data)  # This lays out the arena for the present positions.
                write()
                restore_arena(model, data, saved)
                write()
            data.warning.number[:] = saved["warnings"]
            if "callbacks" in saved:
                with _callbacks_lock:
                    _set_callbacks(callbacks)

        return data, change

    def arrays(self, value: Any) -> dict[str, np.ndarray]:
        return _arrays(value)


def _restore_arena(model: Any, data: Any, saved: dict[str, Any]) -> None:
    """Give the data the contacts and constraints that were saved, which are those of the last substep."""
    kinds, ids = (np.frombuffer(saved["arena"].get(name, b""), np.intc) for name in ("efc_type", "efc_id"))

    def has_the_rows() -> bool:
        return np.array_equal(data.efc_type, kinds) and np.array_equal(data.efc_id, ids)

    geoms = data.contact.geom1.tobytes() + data.contact.geom2.tobytes() if data.ncon else b""
    if not has_the_rows() or geoms != b"".join(
        saved["contact"].get(name, b"") for name in ("geom1", "geom2")
    ):
        data.ncon, blank = 0, mujoco.MjContact()
        for _ in range(saved["ncon"]):
            mujoco.mj_addContact(model, data, blank)
        if data.ncon:
            _write_arena(data.contact, saved["contact"])
        with _only_these_constraints(model, data, kinds, ids):
            _make_constraints(model, data, islands="efc_island" in saved["arena"])
    if data.ncon:
        _write_arena(data.contact, saved["contact"])
    if has_the_rows():
        _write_arena(data, saved["arena"])
    elif not len(kinds):
        for count in {"nefc", "ne", "nf", "nl", "nJ", "nA", "nY", "nisland"}.intersection(_fields(data)):
            setattr(data, count, 0)  # None had been computed yet.


@contextmanager
def _only_these_constraints(model: Any, data: Any, kinds: np.ndarray, ids: np.ndarray) -> Iterator[None]:
    """Make exactly these equalities and joint limits active, though the joints have moved on since."""
    limited, ranges = model.jnt_limited.copy(), model.jnt_range.copy()
    rows = np.bincount(ids[kinds == int(mujoco.mjtConstraint.mjCNSTR_LIMIT_JOINT)], minlength=model.njnt)
    far = np.abs(data.qpos).max(initial=0) + model.jnt_margin.max(initial=0) + 1
    model.jnt_limited[:] = rows > 0
    model.jnt_range[:] = np.where(rows[:, None] == 2, [far, -far], [far, 2 * far])  # Past both ends, or one.
    model.jnt_range[model.jnt_type == int(mujoco.mjtJoint.mjJNT_BALL)] = -1
    equalities = ids[kinds == int(mujoco.mjtConstraint.mjCNSTR_EQUALITY)]
    data.eq_active[:] = np.isin(np.arange(model.neq), equalities)
    try:
        yield
    finally:
        model.jnt_limited[:], model.jnt_range[:] = limited, ranges


def _make_constraints(model: Any, data: Any, *, islands: bool = True) -> None:
    mujoco.mj_makeConstraint(model, data)
    if islands:
        mujoco.mj_island(model, data)
    mujoco.mj_projectConstraint(model, data)
    mujoco.mj_referenceConstraint(model, data)


def _restore_arena_of_format_1(model: Any, data: Any, saved: dict[str, Any]) -> None:
    """Find the last substep's contacts again, from the positions of the geoms, which are as old."""
    found = data.contact.dist.tobytes() + data.contact.pos.tobytes() if data.ncon else b""
    if found != saved["contacts"] and data.xquat.any():  # With no rotation, nothing was ever computed.
        mujoco.mj_collision(model, data)
        _make_constraints(model, data)
    forces = np.frombuffer(saved["forces"], data.qpos.dtype)
    if rows := min(len(forces), data.nefc):  # The rows of contacts come last.
        data.efc_force[-rows:] = forces[-rows:]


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
        if twin is None or address_of(getattr(twin, saved[0])) != address_of(source.value(saved[1])):
            raise Unfit(f"shows another part of the simulation here. Keep an id in its place. Or: {ADVICE}")
        return twin, None


_WINDOWS = [cls for name, cls in vars(mujoco._structs).items() if name.endswith("Views")]
CODECS: dict[type, Codec] = {
    mujoco.MjModel: _Model(),
    mujoco.MjData: _Data(),
    **{cls: _Window(cls) for cls in (*_WINDOWS, mujoco.MjOption)},
}
