"""Writing and reading the nodes of NumPy's arrays and PyTorch's tensors, with the memory that they share."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from zmqvec.envs.snapshots import arrays, object_nodes, pickling, surfaces, tensors
from zmqvec.envs.snapshots.classes import own_dict, shape_of
from zmqvec.envs.snapshots.engines import codec_for
from zmqvec.envs.snapshots.errors import ADVICE, Unfit
from zmqvec.envs.snapshots.parts import content_hash
from zmqvec.envs.snapshots.paths import UNKNOWN
from zmqvec.envs.snapshots.reader import Reader
from zmqvec.envs.snapshots.writer import PART_BYTES, Node, Writer
from zmqvec.isolation.objects import MISSING
from zmqvec.isolation.pages import address_of


def write_array(writer: Writer, array: np.ndarray) -> Node:
    if array.dtype.kind == "O":
        return ["objects", array.shape, writer.items(array.flat, UNKNOWN)]
    if array.dtype.hasobject:
        return object_nodes.write_other(writer, array)
    if array.base is not None and array.size:
        writer.views.append(writer.at)
        return []  # Only the end of the walk tells what else shares its memory.
    return _own_array(writer, array)


def _own_array(writer: Writer, array: np.ndarray) -> Node:
    order: Any = "F" if array.flags.fnc else "C"
    content: Any
    if array.nbytes < PART_BYTES:
        content = array.tobytes(order)
    else:
        content = writer.add_part(arrays.flat_bytes(np.asarray(array, order=order)).data)
        writer.find_twin()
    return ["array", arrays.save_dtype(array.dtype), array.shape, order, array.flags.writeable, content]


def read_array(
    reader: Reader, _: str, dtype: Any, shape: list[int], order: Any, writeable: bool, content: Any
) -> Any:
    dtype = arrays.plain_dtype(dtype)

    def is_same(twin: Any) -> bool:
        # A writeable array of its own might be a module's constant, of which the saved env had a copy.
        return (
            type(twin) is np.ndarray
            and (twin.dtype, twin.shape, twin.flags.writeable) == (dtype, tuple(shape), writeable)
            and twin.flags[order]
            and (not writeable or arrays.owner(twin).base is not None)
            and content_hash(arrays.flat_bytes(twin).data) == content
        )

    if type(content) is str:
        if (twin := reader.claim(is_same)) is not MISSING:
            return twin  # So envs go on sharing the pages of a large argument.
        content = reader.part(content)
    array = np.ndarray(shape, dtype, content, order=order).copy(order)
    if not writeable:
        reader.last.append(partial(array.setflags, write=False))  # A view of it may be writeable.
    return array


def read_objects(reader: Reader, _: str, shape: list[int], saved: list[Any]) -> Any:
    array = np.empty(len(saved), object)

    def fill() -> None:
        for index, item in enumerate(reader.values(saved)):
            array[index] = item

    reader.unfilled[reader.at] = fill
    return array.reshape(shape)


def write_subarray(writer: Writer, array: Any) -> Node:
    attributes = object_nodes.attributes_of(array, shape_of(type(array)))
    if isinstance(array, np.memmap) and attributes.get("_mmap") is not None:
        if array.mode in ("r+", "w+"):
            raise Unfit(f"is mapped to {array.filename}, which holds its state. {ADVICE}")
        if array.mode == "r" and array.base is attributes["_mmap"] and array.filename:
            layout = (array.dtype, "r", array.offset, array.shape, "F" if array.flags.fnc else "C")
            return object_nodes.write_reduced(
                writer, array, pickling.Reduced(np.memmap, (str(array.filename), *layout)), {}
            )
        attributes["_mmap"] = None
    plain = writer.value(np.ndarray.view(array, np.ndarray), UNKNOWN, "")
    return ["subarray", writer.class_name(type(array)), plain, writer.attributes(attributes)]


def read_subarray(reader: Reader, _: str, name: str, plain: Any, saved: dict[str, Any]) -> Any:
    return reader.with_attributes(reader.value(plain).view(reader.finder.find_class(name)), saved)


def write_scalar(writer: Writer, value: np.generic) -> Node:
    if value.dtype.hasobject:
        return object_nodes.write_other(writer, value)
    return ["item", _own_array(writer, np.array(value))]


def write_dtype(writer: Writer, value: np.dtype) -> Node:
    if value.kind == "T":  # NumPy's strings of any length.
        return object_nodes.write_other(writer, value)
    return ["dtype", arrays.save_dtype(value)]


# Tensors.


def write_tensor(writer: Writer, tensor: Any) -> Node:
    if not tensors.is_plain(tensor):
        return object_nodes.write_other(writer, tensor)
    start = tensor.untyped_storage().data_ptr()
    storage = writer.storages.get(start)
    if storage is None or storage.bytes.size < tensor.untyped_storage().nbytes():
        storage = writer.storages[start] = tensors.Storage(tensor)
    gradient = writer.value(tensor.grad if tensor.is_leaf else None, UNKNOWN, ".grad")
    memory, saved = writer.value(storage, UNKNOWN, ""), writer.attributes(own_dict(tensor))
    return ["tensor", writer.class_name(type(tensor)), memory, tensors.save(tensor), gradient, saved]


def read_tensor(
    reader: Reader, _: str, name: str, memory: Any, layout: list[Any], gradient: Any, saved: Any
) -> Any:
    tensor = tensors.load(reader.finder.find_class(name), reader.value(memory), *layout)
    if gradient is not None:
        tensor.grad = reader.value(gradient)
    return reader.with_attributes(tensor, saved)


def write_storage(writer: Writer, storage: tensors.Storage) -> Node:
    memory = storage.bytes
    writer.regions.append((writer.at, None, memory))
    return ["storage", memory.tobytes() if memory.size < PART_BYTES else writer.add_part(memory.data)]


def read_storage(reader: Reader, _: str, content: Any) -> Any:
    return tensors.load_storage(reader.part(content) if type(content) is str else content)


# Views.


class Views:
    """The arrays and storages that may share memory, which are written once the walk has met all objects."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._plain: dict[int, np.ndarray] = {}  # For an array of a subclass that owns its memory.
        self._spans: list[Any] = []  # The writer's `regions`, by address.

    def write(self) -> None:
        """Write each view as a place in an engine or in an array, or as an array if it shares nothing."""
        writer = self._writer
        views = {number: writer.objects[number] for number in writer.views}
        owners = {number: self._owner(view) for number, view in views.items()}
        for number, storage, owner in self._storages_in_arrays(owners):
            views[number], owners[number] = storage.bytes, owner
        sharers = Counter(map(id, owners.values()))
        for number, owner in owners.items():
            writer.at, view = number, views[number]
            start = address_of(view)
            place: Any = None if arrays.owner(owner).base is None else self._place_outside_numpy(start)
            shared = id(owner) in writer.numbers or sharers[id(owner)] > 1
            if place is None and owner is not view and shared and owner.flags.forc:
                if id(owner) not in writer.numbers:
                    writer.value(owner, UNKNOWN, ".base")
                    writer.nodes.append(_own_array(writer, owner))
                place = writer.numbers[id(owner)], None, start - address_of(owner)
            elif place is None and owner is not view and id(owner) in writer.held and owner.flags.forc:
                # The owner may be a whole data set, so only the view is saved, for a reader that lacks it.
                [holder], copy = writer.value(owner, UNKNOWN, ".base"), _own_array(writer, view)
                writer.nodes.append(["atom", None])
                place = holder, None, start - address_of(owner), copy
            if place is None:
                writer.nodes[number] = _own_array(writer, view)
            else:
                dtype = arrays.save_dtype(view.dtype)
                writer.nodes[number] = ["view", dtype, view.shape, view.strides, view.flags.writeable, *place]

    def _owner(self, view: np.ndarray) -> np.ndarray:
        owner = arrays.owner(view)
        if type(owner) is np.ndarray:
            return owner
        return self._plain.setdefault(id(owner), np.ndarray.view(owner, np.ndarray))

    def _storages_in_arrays(self, owners: dict[int, np.ndarray]) -> list[tuple[int, Any, np.ndarray]]:
        """Return the storages that `torch.from_numpy` made of an array here, each with that array."""
        writer = self._writer
        storages = [each for each in writer.storages.values() if each.may_be_numpys]
        held = (*owners.values(), *writer.objects) if storages else ()
        own = [each for each in held if type(each) is np.ndarray and each.base is None and each.flags.forc]
        found = []
        for storage in storages:
            start = address_of(storage.bytes)
            owner = next((each for each in own if 0 <= start - address_of(each) < each.nbytes), None)
            if owner is not None:
                found.append((writer.numbers[id(storage)], storage, owner))
        return found

    def _place_outside_numpy(self, start: int) -> tuple[int, str | None, int] | None:
        """Return the node and the engine's array that hold this address, and the offset there."""
        writer = self._writer
        while writer.engines:
            value = writer.objects[number := writer.engines.pop(0)]
            found = codec_for(type(value)).arrays(value)  # type: ignore[union-attr]
            writer.regions += [(number, name, array) for name, array in found.items()]
        if len(self._spans) < len(writer.regions):
            self._spans = [(address_of(array), array.nbytes, *place) for *place, array in writer.regions]
        for base, size, number, name in self._spans:
            if 0 <= start - base < size:
                return number, name, start - base
        return None


def read_view(
    reader: Reader, _: str, dtype: Any, shape: Any, strides: Any, writeable: bool, *place: Any
) -> Any:
    holder, name, offset, *copy = place
    owner = reader.value([holder])
    if owner is None and copy:  # The variable that it was a view of is not the same here.
        return read_array(reader, *copy[0])
    if codec := codec_for(type(owner)):
        owner = codec.arrays(owner)[name]
    elif surfaces.is_surface(type(owner)):
        owner = np.asarray(owner.get_buffer())
    elif type(owner) is not np.ndarray:
        owner = np.asarray(owner)
    # This checks the bounds.
    view = np.ndarray(shape, arrays.plain_dtype(dtype), arrays.flat_bytes(owner), offset, strides)
    view.flags.writeable = writeable
    return view
