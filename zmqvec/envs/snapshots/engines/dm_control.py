"""dm_control's `Physics` and its wrappers of MuJoCo's objects, which `mujoco.py` saves."""

from __future__ import annotations

import sys
from typing import Any

from dm_control.mujoco import Physics, wrapper

from zmqvec.envs.snapshots.engines import Change, Codec, Loading, Saving
from zmqvec.envs.snapshots.errors import ADVICE, Unfit

# Renderers, and what `Physics` works out from its data.
_LEFT_OUT = frozenset(
    {"_contexts", "_contexts_lock", "_named", "_warnings", "_warnings_before", "_new_warnings"}
)
_HANDLES = ("_data", "_model", "_ptr")


class _Holder(Codec):
    """An object that stays in place with the handles that it holds, since its indexes point into them."""

    def __init__(self, name: str) -> None:
        self.name = name

    def save(self, value: Any, out: Saving) -> Any:
        if isinstance(value, getattr(sys.modules.get("dm_control.mjcf.physics"), "Physics", ())):
            raise Unfit(
                f"is built from an MJCF tree, as Composer's envs are, which cannot be captured. {ADVICE}"
            )
        return {name: out.hold(item, name) for name, item in vars(value).items() if name not in _LEFT_OUT}

    def load(self, twin: Any, saved: Any, source: Loading) -> tuple[Any, Change | None]:
        attributes = {name: source.value(item) for name, item in saved.items()}
        if twin is None or any(attributes.get(name) is not vars(twin).get(name) for name in _HANDLES):
            raise Unfit(f"has a model of another structure than this env has compiled. {ADVICE}")

        def change() -> None:
            for name in vars(twin).keys() - _LEFT_OUT - attributes.keys():
                del vars(twin)[name]
            vars(twin).update(attributes)

        return twin, change


CODECS: dict[type, Codec] = {
    Physics: _Holder("dm_control.Physics"),
    wrapper.MjModel: _Holder("dm_control.MjModel"),
    wrapper.MjData: _Holder("dm_control.MjData"),
}
