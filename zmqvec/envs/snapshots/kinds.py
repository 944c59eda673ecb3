"""All kinds of node: which function writes an object of each class, and which one reads each kind back."""

from __future__ import annotations

import enum
import io
import random
import weakref
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from zmqvec.envs.snapshots import (
    array_nodes,
    arrays,
    boxes,
    code_nodes,
    constants,
    generators,
    names,
    object_nodes,
    pickling,
    pymunk_calls,
    surfaces,
    tensors,
)
from zmqvec.envs.snapshots.classes import shape_of
from zmqvec.envs.snapshots.engines import codec_for
from zmqvec.envs.snapshots.errors import SnapshotError, Unfit
from zmqvec.envs.snapshots.small_values import ITERATORS, SMALL, SMALL_NAMES
from zmqvec.envs.snapshots.writer import Write, Writer
from zmqvec.isolation.per_class import per_class


def write_state(writer: Writer) -> dict[str, Any]:
    """Return the state's `nodes`, `places`, `held` and `carried`, or raise SnapshotError."""
    writer.special.update(dict.fromkeys(range(len(writer.layers)), object_nodes.write_layer))
    try:
        writer.walk()
        boxes.write_shared_boxes(writer)
        constants.write_changed_constants(writer)
        if writer.views or writer.storages:
            array_nodes.Views(writer).write()
        code = code_nodes.write_carried(writer) if writer.classes or writer.functions else None
    except Unfit as error:
        raise SnapshotError(
            f"cannot take a snapshot: `{writer.path(writer.at)}` {error}"
        ) from error.__cause__
    return {**writer.finish(), "carried": code}


_EXACT: dict[type, Write] = {
    **object_nodes.CONTAINERS,
    **dict.fromkeys(SMALL_NAMES, object_nodes.write_small),
    **dict.fromkeys(ITERATORS, object_nodes.write_iterator),
    **dict.fromkeys(generators.BIT_GENERATORS.values(), generators.write_bits),
    **dict.fromkeys(weakref.ProxyTypes, object_nodes.write_proxy),
    spaces.Box: boxes.write_box,
    spaces.Discrete: boxes.write_box,
    tensors.Storage: array_nodes.write_storage,
    pymunk_calls.World: pymunk_calls.write_world,
    np.ndarray: array_nodes.write_array,
    np.random.Generator: generators.write_generator,
    np.random.SeedSequence: generators.write_sequence,
    np.random.RandomState: generators.write_random_state,
    random.Random: generators.write_random,
    FunctionType: code_nodes.write_function,
    CellType: code_nodes.write_cell,
    MethodType: code_nodes.write_method,
    partial: code_nodes.write_partial,
    weakref.ref: object_nodes.write_weakref,
}
_BY_BASE: dict[type, Write] = {
    type: code_nodes.write_class,
    enum.Enum: code_nodes.write_enum,
    ModuleType: code_nodes.write_module,
    np.ndarray: array_nodes.write_subarray,
    np.generic: array_nodes.write_scalar,
    np.dtype: array_nodes.write_dtype,
    io.IOBase: object_nodes.write_stream,
}
_BY_NAME: dict[str, Write] = {
    "pygame.mask:Mask": surfaces.write_mask,
    "pygame.event:Event": surfaces.write_event,
}


@per_class
def writer_for(cls: type) -> Write:
    if cls in _EXACT:
        return _EXACT[cls]
    shape = shape_of(cls)
    if shape.hooks:
        return object_nodes.write_hooks
    if codec_for(cls):
        return object_nodes.write_engine
    if shape.left_out:
        return object_nodes.write_left_out
    for base, write in _BY_BASE.items():
        if issubclass(cls, base):
            return write
    if shape.name in _BY_NAME:
        return _BY_NAME[shape.name]
    if tensors.is_tensor(cls):
        return array_nodes.write_tensor
    if pymunk_calls.is_member(cls):
        return pymunk_calls.write_member
    if shape.base is None:
        return object_nodes.write_other
    return (
        object_nodes.write_with_own_pickling if pickling.has_own_pickling(cls) else object_nodes.write_object
    )


# By a node's first item. Each is given the reader and all of the node's items.
READERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(object_nodes.EMPTY, object_nodes.read_container),
    "object": object_nodes.read_object,
    "constant": object_nodes.read_constant,
    "hooks": object_nodes.read_hooks,
    "engine": object_nodes.read_engine,
    "hashed": object_nodes.read_hashed,
    "reduced": object_nodes.read_reduced,
    "box": boxes.read_box,
    "space": boxes.read_space,
    "log": object_nodes.read_log,
    "surface": surfaces.read_surface,
    "mask": lambda reader, _, *saved: surfaces.mask_from(*saved),
    "event": lambda reader, _, kind, saved: surfaces.event_from(kind, *reader.completed([saved])),
    "pymunk": pymunk_calls.read_member,
    "pymunk world": pymunk_calls.read_world,
    "subarray": array_nodes.read_subarray,
    "tensor": array_nodes.read_tensor,
    "storage": array_nodes.read_storage,
    "transitions": object_nodes.read_transitions,
    "left out": object_nodes.read_left_out,
    "atom": lambda reader, _, value: value,
    "tuple": lambda reader, _, items: tuple(reader.values(items)),
    "frozenset": object_nodes.read_frozenset,
    "small": lambda reader, _, name, items: SMALL[name].join(*reader.completed(items)),
    "iterator": object_nodes.read_iterator,
    "weakref": object_nodes.read_weak,
    "proxy": object_nodes.read_weak,
    "array": array_nodes.read_array,
    "view": array_nodes.read_view,
    "objects": array_nodes.read_objects,
    "item": lambda reader, _, node: array_nodes.read_array(reader, *node)[()],
    "dtype": lambda reader, _, saved: arrays.load_dtype(saved),
    "generator": lambda reader, _, bits: np.random.Generator(generators.bits_of(reader, bits)),
    "bits": lambda reader, _, *saved: generators.load_bits(*saved),
    "seed sequence": lambda reader, _, *saved: generators.load_sequence(*saved),
    "random state": generators.read_random_state,
    "random": generators.read_random,
    "global generator": lambda reader, _, name: generators.GLOBALS[name],
    "class": lambda reader, _, name: reader.class_named(name, reader.twin(reader.at)),
    "enum": code_nodes.read_enum,
    "named": lambda reader, _, name: names.find_named(name),
    "function": code_nodes.read_function,
    "cell": code_nodes.read_cell,
    "method": code_nodes.read_method,
    "bound": lambda reader, _, holder, function: MethodType(reader.value(function), reader.value(holder)),
    "partial": code_nodes.read_partial,
}
