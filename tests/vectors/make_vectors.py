"""Write vectors.json. The bytes are laid out here from docs/protocol.md, with no msgpack library."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

INF = float("inf")
DTYPES = {  # name: kind, item size, struct's letter
    "bool": ("b", 1, "?"),
    **{f"int{8 * size}": ("i", size, letter) for size, letter in zip((1, 2, 4, 8), "bhiq", strict=True)},
    **{f"uint{8 * size}": ("u", size, letter) for size, letter in zip((1, 2, 4, 8), "BHIQ", strict=True)},
    **{f"float{8 * size}": ("f", size, letter) for size, letter in zip((2, 4, 8), "efd", strict=True)},
    "complex64": ("c", 8, "f"),
    "complex128": ("c", 16, "d"),
}


class Value(NamedTuple):
    data: bytes
    meaning: dict
    needs: frozenset = frozenset()


def number(x):
    """Return `x` in a form that every JSON reader keeps exactly."""
    if isinstance(x, complex):
        return [x.real, x.imag]
    inexact = abs(x) >= 2**53 if isinstance(x, int) else x != x or abs(x) == INF
    return str(x) if inexact else x


def needs_of(values, *more):
    return frozenset(more).union(*(value.needs for value in values))


def sized(n, fix, fix_limit, wide):
    return bytes([fix | n]) if n < fix_limit else struct.pack(">BH", wide, n)


def integer(x):
    if -32 <= x < 128:
        return struct.pack("b", x)
    first, letters = (0xCC, "BHIQ") if x >= 0 else (0xD0, "bhiq")
    power = next(p for p in range(4) if -(2 ** (8 * 2**p - 1)) <= x < 2 ** (8 * 2**p))
    return struct.pack(">B" + letters[power], first + power, x)


def value(x):
    """Return plain Python data as a Value, in its shortest msgpack form."""
    if isinstance(x, Value):
        return x
    if x is None:
        return Value(b"\xc0", {"type": "nil"})
    if isinstance(x, bool):
        return Value(b"\xc3" if x else b"\xc2", {"type": "bool", "value": x})
    if isinstance(x, int):
        return Value(integer(x), {"type": "int", "value": number(x)})
    if isinstance(x, float):
        return Value(struct.pack(">Bd", 0xCB, x), {"type": "float", "value": number(x)})
    if isinstance(x, str):
        text = x.encode()
        head = bytes([0xA0 | len(text)] if len(text) < 32 else [0xD9, len(text)])
        return Value(head + text, {"type": "str", "value": x})
    if isinstance(x, bytes):
        return Value(bytes([0xC4, len(x)]) + x, {"type": "bin", "hex": x.hex()})
    if isinstance(x, dict):
        flat = [value(part) for pair in x.items() for part in pair]
        entries = [[k.meaning, v.meaning] for k, v in zip(flat[::2], flat[1::2], strict=True)]
        data = sized(len(x), 0x80, 16, 0xDE) + b"".join(part.data for part in flat)
        return Value(data, {"type": "map", "entries": entries}, needs_of(flat))
    items = [value(item) for item in x]
    data = sized(len(x), 0x90, 16, 0xDC) + b"".join(item.data for item in items)
    meanings = [item.meaning for item in items]
    if isinstance(x, tuple):
        return Value(ext(4, data), {"type": "tuple", "items": meanings}, needs_of(items, "ext4"))
    return Value(data, {"type": "list", "items": meanings}, needs_of(items))


def ext(code, payload):
    fixed = {1: 0xD4, 2: 0xD5, 4: 0xD6, 8: 0xD7, 16: 0xD8}
    n = len(payload)
    head = bytes([fixed[n]]) if n in fixed else bytes([0xC7, n]) if n < 256 else struct.pack(">BH", 0xC8, n)
    return head + struct.pack("b", code) + payload


def head(kind, size, shape):
    return struct.pack(f"<cBB{len(shape)}I", kind.encode(), size, len(shape), *shape)


def raw(dtype, items):
    if dtype.startswith("complex"):
        items = [part for item in items for part in (item.real, item.imag)]
    return struct.pack(f"<{len(items)}{DTYPES[dtype][2]}", *items)


def array(dtype, shape, items):
    meaning = {"type": "array", "dtype": dtype, "shape": shape, "data": [number(x) for x in items]}
    return Value(ext(1, head(*DTYPES[dtype][:2], shape) + raw(dtype, items)), meaning)


def framed(dtype, shape, items, index, codec=0):
    data = ext(2, head(*DTYPES[dtype][:2], shape) + struct.pack("<IB", index, codec))
    return Value(data, array(dtype, shape, items).meaning, frozenset(["frames", "lz4"][: 1 + (codec == 1)]))


def scalar(dtype, item):
    kind, size, _ = DTYPES[dtype]
    data = ext(3, kind.encode() + bytes([size]) + raw(dtype, [item]))
    return Value(data, {"type": "scalar", "dtype": dtype, "value": number(item)}, frozenset(["ext3"]))


def big(x, length):
    data = ext(5, x.to_bytes(length, "little", signed=True))
    return Value(data, {"type": "int", "value": number(x)}, frozenset(["ext5"]))


def objects(kind, shape, items):
    meaning = {"type": "objects", "kind": kind, "shape": shape, "items": [value(x).meaning for x in items]}
    inner = value([kind, shape, items])
    return Value(ext(6, inner.data), meaning, inner.needs | {"ext6"})


def graph(*parts):
    meaning = dict(zip(("nodes", "edges", "edge_links"), (value(x).meaning for x in parts), strict=True))
    return Value(ext(7, value(list(parts)).data), {"type": "graph", **meaning}, frozenset(["ext7"]))


def spelled(text, x):
    """Return `x` in the longer msgpack form that the hex digits `text` give."""
    return value(x)._replace(data=bytes.fromhex(text))


def numpy_map(**fields):
    return value({key.encode(): field for key, field in fields.items()}).data


def nested(levels):
    return [nested(levels - 1)] if levels else 0


def valid_values():
    plain = {
        "nil": None,
        "true": True,
        "false": False,
        "zero": 0,
        "minus_one": -1,
        "int_300": 300,
        "largest_uint64": 2**64 - 1,
        "smallest_int64": -(2**63),
        "float": 1.5,
        "infinity": INF,
        "empty_string": "",
        "unicode_string": "π ≈ 3",
        "binary": b"\x00\xff",
        "empty_list": [],
        "mixed_list": [1, "a", None, [2.5]],
        "empty_map": {},
        "map": {"b": 1, "a": {"c": True}},
        "map_with_int_keys": {1: "one"},
    }
    shortest = {
        **plain,
        "array_from_the_protocol": array("float32", [1, 2], [1.0, 2.0]),
        "array_bool": array("bool", [3], [True, False, True]),
        **{
            f"array_int{b}": array(f"int{b}", [3], [-(2 ** (b - 1)), 1, 2 ** (b - 1) - 1])
            for b in (8, 16, 32, 64)
        },
        **{f"array_uint{b}": array(f"uint{b}", [3], [0, 1, 2**b - 1]) for b in (8, 16, 32, 64)},
        **{f"array_float{b}": array(f"float{b}", [3], [-0.25, 1024.0, INF]) for b in (16, 32, 64)},
        **{f"array_complex{b}": array(f"complex{b}", [2], [1 + 2j, -0.5 + 0j]) for b in (64, 128)},
        "array_nan": array("float64", [1], [float("nan")]),
        "array_row_major": array("int16", [2, 3], [1, 2, 3, 4, 5, 6]),
        "array_no_dimensions": array("float64", [], [2.5]),
        "array_empty": array("float32", [0, 3], []),
        "array_32_dimensions": array("uint8", [1] * 32, [7]),
        "array_in_fixext4": array("uint8", [], [9]),
        "array_in_fixext8": array("uint8", [1], [9]),
        "array_in_fixext16": array("uint8", [9], list(range(9))),
        "array_in_ext16": array("uint8", [256], list(range(256))),
        "arrays_in_a_map": {"pos": array("float32", [1], [0.5]), "rest": [array("int8", [1], [-1])]},
        "scalar_float32": scalar("float32", 0.5),
        "scalar_float64": scalar("float64", -2.0),
        "scalar_int64": scalar("int64", -3),
        "scalar_uint8": scalar("uint8", 255),
        "scalar_bool": scalar("bool", True),
        "tuple": (1, "a"),
        "tuple_empty": (),
        "tuple_nested": ((array("int8", [1], [1]),), [2]),
        "big_integer": big(2**64, 9),
        "big_integer_negative": big(-(2**63) - 1, 9),
        "big_integer_with_sign_byte": big(2**128 - 1, 17),
        "objects": objects("O", [2], [None, {"a": 1}]),
        "objects_strings": objects("U", [2, 1], ["a", "bc"]),
        "graph": graph(
            array("float32", [2, 1], [0.5, 1.5]), array("int64", [1], [2]), array("int32", [1, 2], [0, 1])
        ),
        "graph_without_edges": graph(array("int64", [1], [0]), None, None),
    }
    longer = {
        "int_as_uint64": spelled("cf0000000000000005", 5),
        "int_as_int16": spelled("d10005", 5),
        "float_as_float32": spelled("ca3fc00000", 1.5),
        "string_as_str16": spelled("da00026869", "hi"),
        "binary_as_bin32": spelled("c60000000107", b"\x07"),
        "list_as_array32": spelled("dd0000000101", [1]),
        "map_as_map16": spelled("de0001a16101", {"a": 1}),
        "array_in_ext32": spelled("c900000008017501010100000009", array("uint8", [1], [9])),
        "big_integer_that_is_small": big(-2, 1),
    }
    for table, is_shortest in ((shortest, True), (longer, False)):
        for name, x in table.items():
            data, meaning, needs = value(x)
            yield {
                "name": name,
                "needs": sorted(needs),
                "shortest": is_shortest,
                "hex": data.hex(),
                "value": meaning,
            }


def invalid_values():
    one = head("f", 4, [1])
    table = {
        "nothing": b"",
        "unused_msgpack_byte": b"\xc1",
        "string_cut_short": b"\xa5hi",
        "string_not_utf8": b"\xa2\xc3\x28",
        "list_cut_short": b"\x93\x01",
        "list_claims_4_billion_items": b"\xdd\xff\xff\xff\xff\x01",
        "map_claims_4_billion_entries": b"\xdf\xff\xff\xff\xff\x01\x01",
        "extension_cut_short": b"\xc7\x20\x01" + one,
        "extension_unknown": ext(42, b"\x00"),
        "extension_private": ext(100, b"\x00"),
        "array_no_head": ext(1, b""),
        "array_head_cut_short": ext(1, b"f\x04\x02\x01\x00\x00\x00"),
        "array_data_too_short": ext(1, one + bytes(3)),
        "array_data_too_long": ext(1, one + bytes(5)),
        "array_kind_object": ext(1, head("O", 8, [1]) + bytes(8)),
        "array_kind_string": ext(1, head("U", 4, [1]) + bytes(4)),
        "array_item_size_0": ext(1, head("u", 0, [1])),
        "array_int_of_3_bytes": ext(1, head("i", 3, [1]) + bytes(3)),
        "array_float_of_16_bytes": ext(1, head("f", 16, [1]) + bytes(16)),
        "array_bool_of_2_bytes": ext(1, head("b", 2, [1]) + bytes(2)),
        "array_33_dimensions": ext(1, head("u", 1, [1] * 33) + bytes(1)),
        "array_size_wraps_32_bits": ext(1, head("u", 1, [2**16] * 2)),
        "array_size_wraps_64_bits": ext(1, head("u", 1, [2**16] * 4)),
        "array_in_a_missing_frame": ext(2, one + struct.pack("<IB", 0, 0)),
        "scalar_too_short": ext(3, b"f\x04" + bytes(3)),
        "scalar_too_long": ext(3, b"f\x04" + bytes(8)),
        "scalar_kind_object": ext(3, b"O\x08" + bytes(8)),
        "tuple_of_a_number": ext(4, b"\x01"),
        "tuple_with_trailing_bytes": ext(4, b"\x90\x01"),
        "big_integer_empty": ext(5, b""),
        "big_integer_1025_bytes": ext(5, b"\x01" * 1025),
        "objects_wrong_count": ext(6, value(["O", [3], [1, 2]]).data),
        "objects_unknown_kind": ext(6, value(["V", [1], [1]]).data),
        "objects_number_as_string": ext(6, value(["U", [1], [1]]).data),
        "graph_of_two_parts": ext(7, value([None, None]).data),
        "space_of_a_number": ext(8, b"\x01"),
        "generator_unknown": ext(9, value({"bit_generator": "NoSuchGenerator"}).data),
    }
    return [{"name": name, "needs": [], "hex": data.hex()} for name, data in table.items()]


def box(dtype, shape, low, high, **more):
    """Return a Box on the wire and its meaning. A bound that is no list is sent with ndim 0."""
    count = 1
    for size in shape:
        count *= size
    wire, meaning = {"type": "Box", "dtype": dtype, "shape": shape}, {}
    for key, bound in {"low": low, "high": high, **more}.items():
        kind = dtype if key in ("low", "high") else "bool"
        wire[key] = array(kind, shape, bound) if isinstance(bound, list) else array(kind, [], [bound])
        meaning[key] = [number(x) for x in (bound if isinstance(bound, list) else [bound] * count)]
    return wire, {"type": "Box", "dtype": dtype, "shape": shape, **meaning}


def valid_spaces():
    def same(**fields):
        return fields, fields

    two = {"type": "Discrete", "n": 2}, {"type": "Discrete", "n": 2, "start": 0, "dtype": "int64"}
    unit = box("float32", [2], [-1.0, 0.0], [1.0, INF])
    grid = {"type": "MultiDiscrete", "dtype": "int32", "shape": [2, 1], "nvec": [2, 3], "start": [-1, 5]}

    def both(build):
        return build(two[0], unit[0]), build(two[1], unit[1])

    table = {
        "box": unit,
        "box_same_bound_everywhere": box("uint8", [2, 2, 3], 0, 255),
        "box_one_bound_of_each_form": box("float64", [2], -INF, [1.0, 2.0]),
        "box_no_dimensions": box("float32", [], 0.0, 1.0),
        "box_integer_unbounded": box(
            "int8", [2], [-128, 0], 127, bounded_below=[False, True], bounded_above=False
        ),
        "discrete": two,
        "discrete_with_start": same(type="Discrete", n=3, start=-1, dtype="int64"),
        "discrete_with_dtype": same(type="Discrete", n=3, start=0, dtype="int32"),
        "discrete_nil_is_absent": ({**two[0], "start": None, "dtype": None}, two[1]),
        "discrete_unknown_key": ({**two[0], "colour": "red"}, two[1]),
        "multi_discrete": (
            {"type": "MultiDiscrete", "nvec": array("int64", [2], [2, 3])},
            {**grid, "dtype": "int64", "shape": [2], "start": [0, 0]},
        ),
        "multi_discrete_with_start": (
            {
                "type": "MultiDiscrete",
                "nvec": array("int32", [2, 1], [2, 3]),
                "start": array("int32", [2, 1], [-1, 5]),
            },
            grid,
        ),
        "multi_binary": same(type="MultiBinary", n=3),
        "multi_binary_with_shape": same(type="MultiBinary", n=[2, 3]),
        "text": same(type="Text", min_length=1, max_length=4, charset="abc"),
        "tuple": both(lambda a, b: {"type": "Tuple", "spaces": [a, b]}),
        "dict_keeps_its_order": both(lambda a, b: {"type": "Dict", "spaces": [["z", a], ["a", b]]}),
        "dict_in_tuple": both(
            lambda a, b: {"type": "Tuple", "spaces": [{"type": "Dict", "spaces": [["k", a]]}, b]}
        ),
        "one_of": both(lambda a, b: {"type": "OneOf", "spaces": [a, b]}),
        "sequence": (
            {"type": "Sequence", "space": two[0]},
            {"type": "Sequence", "space": two[1], "stack": False},
        ),
        "sequence_stacked": both(lambda a, b: {"type": "Sequence", "space": b, "stack": True}),
        "graph": both(lambda a, b: {"type": "Graph", "node_space": b, "edge_space": a}),
        "graph_without_edges": both(lambda a, b: {"type": "Graph", "node_space": b, "edge_space": None}),
        "opaque": same(type="Opaque", name="my_sim.Board"),
    }

    def types(x):
        if isinstance(x, dict):
            return {x["type"]}.union(*map(types, x.values()))
        return set().union(*map(types, x)) if isinstance(x, list) else set()

    for name, (wire, meaning) in table.items():
        yield {"name": name, "needs": sorted(types(meaning)), "hex": value(wire).data.hex(), "space": meaning}


def invalid_spaces():
    good = box("float32", [2], 0.0, 1.0)[0]
    table = {
        "not_a_map": "Box",
        "no_type": {"n": 2},
        "unknown_type": {"type": "Sphere"},
        "box_no_low": {**good, "low": None},
        "box_unknown_dtype": {**good, "dtype": "object"},
        "box_negative_size": {**good, "shape": [-2]},
        "box_bound_of_wrong_shape": {**good, "low": array("float32", [3], [0.0] * 3)},
        "box_bound_of_wrong_dtype": {**good, "low": array("float64", [2], [0.0] * 2)},
        "box_bound_is_a_list": {**good, "low": [0.0, 0.0]},
        "discrete_no_n": {"type": "Discrete"},
        "discrete_n_is_0": {"type": "Discrete", "n": 0},
        "discrete_n_is_text": {"type": "Discrete", "n": "2"},
        "multi_discrete_of_floats": {"type": "MultiDiscrete", "nvec": array("float32", [1], [2.0])},
        "multi_binary_negative": {"type": "MultiBinary", "n": -1},
        "tuple_of_numbers": {"type": "Tuple", "spaces": [1]},
        "dict_without_pairs": {"type": "Dict", "spaces": [good]},
    }
    return [{"name": name, "needs": [], "hex": value(x).data.hex()} for name, x in table.items()]


BATCH = bytes(range(16))
HELLO = {"v": 1, "op": "hello", "id": 0}
STEP = {"v": 1, "op": "step", "id": 3, "batch": BATCH}
SEVENS = bytes.fromhex("1f 07 0100 07 50 0707070707")  # One LZ4 block: 1 literal, a match of 26, 5 literals.


def valid_messages():
    limits = {"max_message_bytes": 2**28, "max_frames": 0, "max_depth": 64, "max_values": 2**20}
    obs = array("float32", [2, 2], [0.0, 0.5, 1.0, 1.5])
    stepped = {
        **STEP,
        "obs": obs,
        "rewards": array("float64", [2], [1.0, -0.5]),
        "terminations": array("bool", [2], [False, True]),
        "truncations": array("bool", [2], [False, False]),
    }
    numpy_form = frozenset(["msgpack_numpy"])
    requests = {
        "hello": [HELLO],
        "hello_largest_id": [{**HELLO, "id": 2**63 - 1}],
        "hello_keys_in_any_order": [{"id": 0, "colour": "red", "op": "hello", "v": 1}],
        "hello_64_levels_deep": [{**HELLO, "x": nested(63)}],
        "open": [
            {
                **STEP,
                "op": "open",
                "id": 0,
                "env": "CartPole-v1",
                "num_envs": 2,
                "kwargs": {"max_episode_steps": 5},
            }
        ],
        "reset": [
            {**STEP, "op": "reset", "id": 2, "seeds": [2**64 - 1, None], "options": [None, {"low": -0.5}]}
        ],
        "step": [{**STEP, "actions": array("int64", [2], [0, 1])}],
        "step_dict_and_tuple": [{**STEP, "actions": {"move": [array("int8", [1], [1]), obs]}}],
        "close": [{**STEP, "op": "close", "force": True}],
        "step_in_a_frame": [{**STEP, "actions": framed("int16", [2], [1, 2], 0)}, raw("int16", [1, 2])],
        "step_frames_out_of_order": [
            {**STEP, "actions": [framed("uint8", [1], [5], 1), framed("uint8", [2], [3, 4], 0)]},
            b"\x03\x04",
            b"\x05",
        ],
        "step_in_an_lz4_frame": [{**STEP, "actions": framed("uint8", [32], [7] * 32, 0, 1)}, SEVENS],
        "step_msgpack_numpy": [
            {
                **STEP,
                "actions": array("int16", [2], [1, 2])._replace(
                    data=numpy_map(nd=True, type="<i2", kind=b"", shape=[2], data=raw("int16", [1, 2])),
                    needs=numpy_form,
                ),
            }
        ],
        "scalar_msgpack_numpy": [
            {
                **HELLO,
                "x": scalar("float32", 0.5)._replace(
                    data=numpy_map(nd=False, type="<f4", data=raw("float32", [0.5])),
                    needs=numpy_form,
                ),
            }
        ],
    }
    replies = {
        "hello_reply": [
            {
                **HELLO,
                "worker": "5f0c",
                "software": "example 1.0",
                "features": [],
                "cores": 1,
                "envs": [{"name": "CartPole-v1", "num_envs": 2, "max_batch_envs": 64}],
                "limits": {**limits, "max_envs": 64, "max_batches": 8},
            }
        ],
        "open_reply": [
            {
                **STEP,
                "op": "open",
                "id": 0,
                "observation_space": box("float32", [2], -INF, INF)[0],
                "action_space": {"type": "Discrete", "n": 2},
            }
        ],
        "reset_reply": [{**STEP, "op": "reset", "id": 2, "obs": obs}],
        "step_reply": [stepped],
        "step_reply_infos_by_row": [{**stepped, "infos": [{}, {"lives": 1}]}],
        "step_reply_infos_by_column": [{**stepped, "infos": {"lives": {"rows": [1], "values": [1]}}}],
        "error_reply": [{**STEP, "error": {"code": "env_error", "message": "it broke", "envs": [1]}}],
        "error_reply_to_garbage": [{"v": 1, "error": {"code": "bad_message", "message": "not a map"}}],
    }
    for kind, table in (("request", requests), ("reply", replies)):
        for name, (header, *frames) in table.items():
            data, meaning, needs = value(header)
            frames = [frame.hex() for frame in (data, *frames)]
            yield {"name": name, "kind": kind, "needs": sorted(needs), "frames": frames, "header": meaning}


def invalid_messages():
    def without(header, key):
        return {k: v for k, v in header.items() if k != key}

    def acting(actions, *frames):
        return [{**STEP, "actions": actions}, *frames]

    def numpy_array(**changes):
        fields = {"nd": True, "type": "<i2", "kind": b"", "shape": [1], "data": bytes(2), **changes}
        return acting(Value(numpy_map(**fields), {}, frozenset(["msgpack_numpy"])))

    pair = framed("uint8", [2], [0, 0], 0)
    envelopes = {
        "not_msgpack": [b"\xc1"],
        "header_is_a_list": [[1, "hello", 0]],
        "header_cut_short": [value(HELLO).data[:-1]],
        "bytes_after_the_header": [value(HELLO).data + b"\x00"],
        "no_v": [without(HELLO, "v")],
        "v_is_text": [{**HELLO, "v": "1"}],
        "v_is_true": [{**HELLO, "v": True}],
        "no_op": [without(HELLO, "op")],
        "op_is_a_number": [{**HELLO, "op": 1}],
        "no_id": [without(HELLO, "id")],
        "id_negative": [{**HELLO, "id": -1}],
        "id_too_large": [{**HELLO, "id": 2**63}],
        "id_is_a_float": [{**HELLO, "id": 1.0}],
        "no_batch": [without(STEP, "batch")],
        "batch_of_15_bytes": [{**STEP, "batch": BATCH[:15]}],
        "batch_is_text": [{**STEP, "batch": "0123456789abcdef"}],
    }
    contents = {
        "65_levels_deep": [{**HELLO, "x": nested(64)}],
        "frame_missing": acting(pair),
        "frame_too_short": acting(pair, b"\x01"),
        "frame_too_long": acting(pair, b"\x01\x02\x03"),
        "frame_used_twice": acting([pair, pair], b"\x01\x02"),
        "frame_unknown_codec": acting(framed("uint8", [2], [0, 0], 0, 9), b"\x01\x02"),
        "lz4_frame_is_garbage": acting(framed("uint8", [32], [0] * 32, 0, 1), b"\xff\xff\xff"),
        "lz4_frame_too_short": acting(framed("uint8", [33], [0] * 33, 0, 1), SEVENS),
        "lz4_frame_too_long": acting(framed("uint8", [31], [0] * 31, 0, 1), SEVENS),
        "msgpack_numpy_of_objects": numpy_array(type="|O", kind=b"O", data=bytes(8)),
        "msgpack_numpy_without_data": numpy_array(data=None),
        "msgpack_numpy_wrong_length": numpy_array(shape=[2]),
    }
    groups = (
        (envelopes, ["bad_message"]),
        ({"version_2": [{**HELLO, "v": 2}]}, ["bad_version"]),
        (contents, ["bad_message", "bad_request"]),
    )
    for table, codes in groups:
        for name, (header, *frames) in table.items():
            header = Value(header, {}) if isinstance(header, bytes) else value(header)
            frames = [frame.hex() for frame in (header.data, *frames)]
            yield {"name": name, "needs": sorted(header.needs), "frames": frames, "errors": codes}


def text():
    """Return the file's contents, with one vector on each line."""
    groups = {
        "values": valid_values(),
        "invalid_values": invalid_values(),
        "spaces": valid_spaces(),
        "invalid_spaces": invalid_spaces(),
        "messages": valid_messages(),
        "invalid_messages": invalid_messages(),
    }
    parts = [f'"{name}": [\n' + ",\n".join(map(json.dumps, group)) + "\n]" for name, group in groups.items()]
    return '{\n"protocol": 1,\n' + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    Path(__file__).with_name("vectors.json").write_text(text())
