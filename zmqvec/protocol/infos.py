"""The three forms of infos: a dict per env, columns for the wire, and Gymnasium's batched dict.

Columns (section 3.3 of the protocol) keep every value's type. Types are reconciled only when the batched
dict is made, from all envs at once, so the result does not depend on how the envs are split into batches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from zmqvec.errors import ProtocolError, printable

Columns = dict[Any, Any]

_MAX_NESTING = 16  # Deeper dicts, and so those that hold themselves, stay whole.
PYTHON_NUMBERS = {int: np.dtype(np.int64), float: np.dtype(float), bool: np.dtype(bool)}
_EXACT_INTEGERS = 1 << 53

InfoParts = list[tuple[Columns, Sequence[int]]]  # Columns, each time with the positions of their rows.


class PythonNumbers(NamedTuple):
    """A column from records, whose values were Python's own numbers and not NumPy's."""

    array: np.ndarray


def to_columns(infos: Sequence[Any], rows: Sequence[int] = (), total: int = 0, depth: int = 0) -> Columns:
    """Return the columns of one dict per env, or of the dicts of some ascending `rows` out of `total`."""
    rows, total = rows or range(len(infos)), total or len(infos)
    keys = list(infos[0])
    found: dict[Any, tuple[Any, Any]] = {}  # For each key, its rows and their values.
    if [*chain.from_iterable(infos)] == keys * len(infos):  # A dict has no key twice, so each has just these.
        for key in keys:
            found[key] = rows, [*map(itemgetter(key), infos)]
    else:
        for row, info in zip(rows, infos, strict=True):
            for key, value in info.items():
                own_rows, values = found.setdefault(key, ([], []))
                own_rows.append(row)
                values.append(value)
    columns = {}
    for key, (own_rows, values) in found.items():
        column = _column(key, values, depth)
        if len(own_rows) < total:
            column = {"rows": list(own_rows), **(column if type(column) is dict else {"array": column})}
        columns[key] = column
    return columns


def _column(key: Any, values: list[Any], depth: int) -> Any:
    first = values[0]
    if type(first) in PYTHON_NUMBERS or key == "final_obs":
        return {"values": values}
    if isinstance(first, np.number):
        if len(set(map(type, values))) == 1:
            return np.fromiter(values, first.dtype, len(values))
    elif isinstance(first, dict):
        if depth < _MAX_NESTING and all(isinstance(value, dict) for value in values):
            return {"columns": to_columns(values, depth=depth + 1)}
    elif type(first) is np.ndarray and first.ndim and first.dtype.kind in "biufc" and _stackable(values):
        return np.array(values)
    return {"values": values}


def _stackable(values: Sequence[Any]) -> bool:
    first = values[0]
    return all(
        type(value) is np.ndarray and value.shape == first.shape and value.dtype == first.dtype
        for value in values
    )


def read(infos: Any, count: int) -> Columns:
    """Check a peer's infos for `count` rows, in either form, and return them as columns."""
    if type(infos) is list:
        if len(infos) != count or not all(type(info) is dict for info in infos):
            raise ProtocolError(f"`infos` as a list must have {count} maps")
        return to_columns(infos) if count else {}
    if type(infos) is not dict:
        raise ProtocolError(f"`infos` must be a map or a list, got {type(infos).__name__}")
    for key, column in infos.items():
        if type(column) is np.ndarray and column.shape[:1] == (count,):
            continue
        if type(column) is not dict or not _read_column(column, count):
            raise ProtocolError(f"the info {printable(key, 80)} is not a column of up to {count} rows")
    return infos


def _read_column(column: dict[str, Any], count: int) -> bool:
    rows = column.get("rows")
    if rows is not None:
        if type(rows) is not list or not {*map(type, rows)} <= {int} or rows != sorted({*rows}):
            return False
        if rows and not 0 <= rows[0] <= rows[-1] < count:
            return False
        count = len(rows)
    if (values := column.get("values")) is not None:
        return type(values) is list and len(values) == count
    if (array := column.get("array")) is not None:
        return type(array) is np.ndarray and array.shape[:1] == (count,)
    column["columns"] = read(column.get("columns"), count)
    return True


def _split(column: Any, count: int) -> tuple[Sequence[int], Any]:
    """Return a column's rows and its content: an array, a list of values, or a dict of nested columns."""
    if type(column) is not dict:
        return range(count), column.array.tolist() if type(column) is PythonNumbers else column
    rows, content = column.get("rows"), column.get("values")
    if content is None:
        content = column.get("array")
    return range(count) if rows is None else rows, column["columns"] if content is None else content


def _values(content: Any, count: int) -> Any:
    if type(content) is np.ndarray and content.ndim > 1:
        return [row.copy() for row in content]  # A view would keep every env's value alive.
    return to_list(content, count) if type(content) is dict else content


def to_list(columns: Columns, count: int) -> list[dict[Any, Any]]:
    """Return one dict per env."""
    infos: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key, column in columns.items():
        rows, content = _split(column, count)
        for row, value in zip(rows, _values(content, len(rows)), strict=True):
            infos[row][key] = value
    return infos


def parts_to_list(parts: InfoParts, total: int) -> list[dict[Any, Any]]:
    """Return one dict for each of `total` envs."""
    infos: list[dict[Any, Any]] = [{} for _ in range(total)]
    for columns, positions in parts:
        for position, info in zip(positions, to_list(columns, len(positions)), strict=True):
            if info:
                infos[position] |= info
    return infos


def arrays_named(parts: InfoParts, key: str) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield the pieces of one info that are arrays, each with the positions of its rows."""
    for columns, positions in parts:
        if key in columns:
            rows, content = _split(columns[key], len(positions))
            if type(content) is np.ndarray:
                yield [*map(positions.__getitem__, rows)], content


def replace_in_info(
    info: dict[Any, Any], replace: Callable[[Any, Any], Any], depth: int = 0
) -> dict[Any, Any]:
    """Return one env's info with `replace(key, value)` in place of each value and each key."""
    return {
        replace(key, key): replace_in_info(value, replace, depth + 1)
        if isinstance(value, dict) and depth < 3
        else replace(key, value)
        for key, value in info.items()
    }


def replace_values(columns: Columns, replace: Callable[[Any, Any], Any], count: int) -> Columns:
    """As `replace_in_info`, for columns."""
    return to_columns([replace_in_info(info, replace) for info in to_list(columns, count)])


def to_batched(parts: InfoParts, total: int) -> dict[Any, Any]:
    """Return Gymnasium's dict for `total` envs.

    Where Gymnasium's result loses nothing, this is the same. Values of mixed types get a dtype that holds
    them all exactly, or else stay objects.
    """
    if (uniform := _batch_uniform(parts, total)) is not None:
        return uniform
    pieces: dict[Any, list[tuple[Sequence[int], Any]]] = {}
    for columns, positions in parts:
        for key, column in columns.items():
            rows, content = _split(column, len(positions))
            if not rows:
                continue
            if key != "final_obs" and type(content) is list and {*map(type, content)} == {dict}:
                content = to_columns(content)  # A worker may send maps as they are.
            where = positions if type(rows) is range else [*map(positions.__getitem__, rows)]
            pieces.setdefault(key, []).append((where, content))
    batched: dict[Any, Any] = {}
    for key, found in pieces.items():
        wheres, contents = zip(*found, strict=True)
        index = np.array([*chain(*wheres)])
        if key != "final_obs" and {*map(type, contents)} == {dict}:
            batched[key] = to_batched([*zip(contents, wheres, strict=True)], total) if any(contents) else {}
        else:
            merged = _merge(found, as_objects=key == "final_obs")
            blank = np.empty if merged.dtype == object and merged.ndim == 1 else np.zeros  # Nones or zeros.
            batched[key] = blank((total, *merged.shape[1:]), merged.dtype)
            batched[key][index] = merged
        batched[f"_{key}"] = mask = np.zeros(total, bool)
        mask[index] = True
    return batched


def from_batched(batched: dict[Any, Any], total: int) -> list[dict[Any, Any]]:
    """Return one dict for each of `total` envs, from Gymnasium's dict. Numbers stay NumPy's."""
    infos: list[dict[Any, Any]] = [{} for _ in range(total)]
    for key, column in batched.items():
        if (mask := batched.get(f"_{key}")) is not None:  # Or else it is a mask itself.
            values: Any = from_batched(column, total) if isinstance(column, dict) else column
            if type(values) is np.ndarray and values.dtype == bool and values.ndim == 1:
                values = values.tolist()  # NumPy's bools would be batched again as objects, with None.
            for row in np.flatnonzero(mask).tolist():
                infos[row][key] = values[row]
    return infos


def _batch_uniform(parts: InfoParts, total: int) -> dict[Any, Any] | None:
    """Return `to_batched`'s result if the parts are in order and have the same arrays, and otherwise None."""
    if not parts or "final_obs" in parts[0][0] or not _in_order(parts, total):
        return None
    (first, _), *others = parts
    if others and any(columns.keys() != first.keys() for columns, _ in others):
        return None
    batched, everywhere = {}, np.frombuffer(b"\1" * total, bool)
    for key, column in first.items():
        if (kind := type(column)) is PythonNumbers:
            array = column.array
        elif kind is np.ndarray:
            array = column
        elif not others and "rows" not in column and {*map(type, column.get("values") or ())} == {str}:
            array = np.fromiter(column["values"], object, total)
        else:
            return None
        if others:
            found = [columns[key] for columns, _ in parts]
            if set(map(type, found)) != {kind}:
                return None
            try:
                array = np.concatenate([*chain(*found)] if kind is PythonNumbers else found, casting="no")
            except (TypeError, ValueError):  # They differ in dtype or shape.
                return None
        batched[key], batched[f"_{key}"] = array, everywhere.copy()
    return batched


def _in_order(parts: InfoParts, total: int) -> bool:
    end = 0
    for _, where in parts:
        if type(where) is not range or where.start != end:
            return False
        end = where.stop
    return end == total


def _merge(found: list[tuple[Sequence[int], Any]], *, as_objects: bool) -> np.ndarray:
    """Return one array with a row for each value in the pieces."""
    first = found[0][1]
    if type(first) is np.ndarray and not as_objects:
        dtype, shape = first.dtype, first.shape[1:]
        if all(type(c) is np.ndarray and c.dtype == dtype and c.shape[1:] == shape for _, c in found):
            return np.concatenate([content for _, content in found])
    values = list(chain.from_iterable([_values(content, len(where)) for where, content in found]))
    stacked = None if as_objects else _stack(values)
    return np.fromiter(values, object, len(values)) if stacked is None else stacked


def _stack(values: list[Any]) -> np.ndarray | None:
    """Return the values as one array of numbers or of arrays, if that changes none of them."""
    kinds = set(map(type, values))
    first = values[0]
    if type(first) in PYTHON_NUMBERS and len(kinds) == 1:
        try:
            return np.array(values, PYTHON_NUMBERS[type(first)])
        except OverflowError:
            return None
    if kinds == {np.ndarray}:
        if _stackable(values):
            return np.stack(values)
        if any(value.shape != first.shape for value in values):
            return None
    # Gymnasium keeps NumPy's bools as objects, unless a Python value came first.
    elif type(first) is np.bool_ or not all(
        kind in PYTHON_NUMBERS or issubclass(kind, np.number | np.bool_) for kind in kinds
    ):
        return None
    arrays = [np.asarray(value) for value in values]
    if any(array.dtype.kind not in "biufc" for array in arrays):
        return None
    dtype = np.result_type(*{array.dtype for array in arrays})
    if dtype.kind in "fc" and any(
        array.dtype.kind in "iu" and array.size and max(int(array.max()), -int(array.min())) > _EXACT_INTEGERS
        for array in arrays
    ):
        return None
    return np.array(arrays, dtype)
