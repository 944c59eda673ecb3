"""From a vector env's batched infos to columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from zmqvec.protocol.infos import Columns, to_columns


def batched_to_columns(infos: Any, count: int, rows: np.ndarray | None = None) -> Columns:
    """Return the columns of some ascending `rows`, by default all, of the infos of `count` envs."""
    if isinstance(infos, list | tuple):
        return to_columns(infos if rows is None else [infos[row] for row in rows])
    columns = {}
    for key, value in infos.items():
        if type(key) is str and key[:1] == "_" and key[1:] in infos:
            continue
        mask = infos.get(f"_{key}")
        present = None if mask is None else np.asarray(mask if rows is None else mask[rows], bool)
        if present is None or present.all():
            column = _column(key, value, count, rows)
        elif present.any():
            where = np.flatnonzero(present)
            column = _column(key, value, count, where if rows is None else rows[where])
            column = {"rows": where.tolist(), **(column if type(column) is dict else {"array": column})}
        else:
            continue
        columns[key] = column
    return columns


def _column(key: Any, value: Any, count: int, rows: np.ndarray | None) -> Any:
    if type(value) is not np.ndarray:
        if isinstance(value, Mapping):
            return {"columns": batched_to_columns(value, count, rows)}
        if hasattr(value, "__array__") and not isinstance(value, np.generic):
            value = np.asarray(value)
    if type(value) is np.ndarray and value.shape[:1] == (count,):
        value = value if rows is None else value[rows]
        if value.dtype == bool and value.ndim == 1:
            return {"values": value.tolist()}  # NumPy's bools would be batched as objects.
        return value if value.dtype.kind in "biufc" and key != "final_obs" else {"values": list(value)}
    if not isinstance(value, list | tuple) or len(value) != count:
        value = [value] * count  # One value for the whole batch.
    return {"values": list(value) if rows is None else [value[row] for row in rows]}
