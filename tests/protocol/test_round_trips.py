"""Values, spaces and infos survive the wire exactly, whatever they are."""

import gc
from collections import OrderedDict
from itertools import pairwise

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as nps

from tests.support.reference import assert_same
from zmqvec.protocol import infos as info_forms
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.limits import Limits

quick = settings(
    max_examples=80, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
FLOATS = ["f2", "f4", "f8"]
dtypes = st.sampled_from(["?", *INTEGERS, *FLOATS, "c8", "c16"]).map(np.dtype)
shapes = nps.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
arrays = nps.arrays(dtypes, shapes)
texts = st.text("ab\0é😀\ud800", max_size=4)
plain = (
    st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.floats() | texts | st.binary(max_size=4)
)
leaves = plain | dtypes.flatmap(nps.from_dtype) | arrays | arrays.map(np.transpose)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(texts | st.integers() | st.tuples(st.integers()), inner, max_size=3)
    ),
    max_leaves=6,
)


def across(value, **options):
    frames = Encoder(Limits(), **options).encode({"value": value})
    return Decoder(Limits()).decode([bytes(frame) for frame in frames])["value"]


@quick
@given(values)
def test_values_keep_their_types_and_bits(value):
    assert_same(across(value), value)


@quick
@given(nps.arrays(dtypes, 3), st.sampled_from([None, "lz4", "auto"]), st.sampled_from([1, -2]))
def test_large_arrays_arrive_exact_and_writable(pattern, compression, stride):
    array = np.tile(pattern, (50_000, 1))[::stride]
    got = across([array, array.T], frames=True, compression=compression)
    assert_same(got, [array, array.T])
    assert all(each.flags.writeable and each.flags.aligned for each in got)


@st.composite
def boxes(draw):
    dtype, shape = np.dtype(draw(st.sampled_from(INTEGERS + FLOATS))), draw(shapes)
    if dtype.kind != "u" and draw(st.booleans()):
        return spaces.Box(draw(st.sampled_from([-np.inf, 0])), np.inf, shape, dtype.type)
    finite = {"allow_nan": False, "allow_infinity": False} if dtype.kind == "f" else None
    bounds = np.sort(draw(nps.arrays(dtype, (2, *shape), elements=finite)), axis=0)
    return spaces.Box(bounds[0, ...], bounds[1, ...], shape, dtype.type)


small = st.integers(1, 4)
discretes = st.builds(spaces.Discrete, small, start=st.integers(-9, 9))
any_space = st.recursive(
    boxes()
    | discretes
    | st.builds(spaces.MultiBinary, small | st.lists(small, min_size=1, max_size=2))
    | st.builds(
        lambda nvec, start: spaces.MultiDiscrete(nvec, nvec.dtype, start=np.full_like(nvec, start)),
        nps.arrays(st.sampled_from(INTEGERS), nps.array_shapes(max_side=3), elements=small),
        small,
    )
    | st.builds(spaces.Text, small, min_length=st.integers(0, 1), charset=st.text("zab\0😀", min_size=1))
    | st.builds(spaces.Graph, boxes() | discretes, st.none() | discretes),
    lambda inner: (
        st.builds(spaces.Tuple, st.lists(inner, max_size=3))
        | st.builds(spaces.OneOf, st.lists(inner, min_size=1, max_size=3))
        | st.builds(spaces.Dict, st.dictionaries(texts, inner, max_size=3).map(OrderedDict))
        | st.builds(spaces.Sequence, inner)
        | st.builds(spaces.Sequence, boxes(), stack=st.just(True))
    ),
    max_leaves=4,
)


# What Gymnasium works out from the rest of a space, and never samples from.
DERIVED = {"batch_node_space", "batch_edge_space", "stacked_feature_space", "low_repr", "high_repr"}
if not hasattr(spaces.Dict(), "sort_keys"):
    DERIVED.add("sort_keys")  # An older Gymnasium never reads it.


def anatomy(value):
    """Everything in a space, in order, since `==` on spaces overlooks small differences."""
    if isinstance(value, spaces.Space):
        parts = {name: anatomy(part) for name, part in vars(value).items() if name not in DERIVED}
        return type(value).__name__, parts
    if isinstance(value, np.generic):
        return np.asarray(value)
    if isinstance(value, dict):
        return [(key, anatomy(part)) for key, part in value.items()]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return tuple(map(anatomy, value)) if isinstance(value, tuple) else value


@quick
@given(any_space, st.none() | small)
def test_spaces_arrive_the_same_in_every_detail(space, seed):
    if seed is not None:
        space.seed(seed)
    got = across(space)
    assert got == space
    assert_same(anatomy(got), anatomy(space))


keys = st.sampled_from("abc")
mixed_infos = st.lists(
    st.dictionaries(keys, leaves | st.dictionaries(keys, leaves, max_size=2)), min_size=1, max_size=5
)
cuts = st.sets(st.integers(1, 4))


def batched(infos, cuts):
    """Return Gymnasium's form of the infos, after they were sent in batches that end at `cuts`."""
    edges = sorted({0, len(infos), *(cut for cut in cuts if cut < len(infos))})
    parts = [
        (info_forms.read(across(info_forms.to_columns(infos[start:end])), end - start), range(start, end))
        for start, end in pairwise(edges)
    ]
    return info_forms.to_batched(parts, len(infos))


def assert_holds(batch, env, info):
    assert {key for key in batch if key[0] != "_" and batch[f"_{key}"][env]} == info.keys()
    for key, value in info.items():
        if isinstance(batch[key], dict):
            assert_holds(batch[key], env, value)
        elif batch[key].dtype == object:
            assert_same(batch[key][env], value)
        else:
            np.testing.assert_equal(batch[key][env].tolist(), np.asarray(value).tolist())


@quick
@given(mixed_infos)
def test_a_list_of_infos_arrives_as_it_was(infos):
    columns = info_forms.read(across(info_forms.to_columns(infos)), len(infos))
    assert_same(info_forms.to_list(columns, len(infos)), infos)


@quick
@given(mixed_infos, cuts)
def test_batched_infos_lose_nothing_on_any_layout(infos, cuts):
    batch = batched(infos, cuts)
    assert_same(batch, batched(infos, ()))
    for env, info in enumerate(infos):
        assert_holds(batch, env, info)


@st.composite
def agreeing_infos(draw):
    kinds = st.sampled_from([st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), texts, st.none()])
    kinds |= dtypes.map(nps.from_dtype) | st.builds(nps.arrays, dtypes, shapes)
    info = st.fixed_dictionaries({}, optional={key: draw(kinds) for key in "ab"})
    nested = st.fixed_dictionaries({}, optional={"a": draw(kinds), "inner": info})
    return draw(st.lists(nested, min_size=1, max_size=5))


@quick
@given(agreeing_infos(), cuts)
def test_infos_whose_types_agree_are_batched_as_in_gymnasium(infos, cuts):
    reference, expected = VectorEnv(), {}
    reference.num_envs = len(infos)
    for env, info in enumerate(infos):
        expected = reference._add_info(expected, info, env)
    assert_same(batched(infos, cuts), expected)


@pytest.mark.parametrize("opaque", [False, True])
def test_measuring_a_message_stays_inside_it(monkeypatch, opaque):
    """Looking at the program's other objects would copy the pages that a fork shares."""
    seen, referents = [], gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda *objects: seen.extend(objects) or referents(*objects))
    fields = {"space": spaces.Discrete(3), "padding": bytes(10_000)}
    Decoder(Limits(), opaque=opaque).decode(Encoder(Limits()).encode(fields))
    assert 0 < len(seen) < 20
