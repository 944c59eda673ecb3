"""The usual step is known by its bytes, so whatever changes from one step to the next must be noticed."""

import http

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.envs import Screens
from tests.reference import assert_same, assert_same_rollout, sync
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.forms import FramedForm, ReplyForm, RequestForm, step_entries, step_envelope
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import Draft, envelope, peek

BATCH = bytes(range(16))
NUMBERS = [
    *(1, -(2**63), 2**63 - 1, 0.1, -0.0, np.nan, True, np.bool_(True), np.float16(0.1), np.float32(0.1)),
    *(np.float64(0.1), np.int8(-1), np.int64(-1), np.uint64(2**64 - 1)),
]
INFOS = [
    *({"a": number} for number in NUMBERS),
    *({"a": 1, "b": 2.0}, {"b": 2.0, "a": 1}, {"b": 1, "a": 2.0}, {}, {"é": 1}, {7: 1}),
    *({"a": 1, "text": "x"}, {"a": np.ones(2)}, {"a": {"b": 1}}, {f"key {n}": n for n in range(65)}),
]


@pytest.mark.parametrize("form", ["dict", "list"])
def test_infos_may_change_in_any_way_between_steps(open_envs, path, form):
    envs, reference = open_envs("Puppet", path, infos=form), sync("Puppet")
    envs.reset()
    reference.reset()
    actions = np.zeros(5, int)
    for info in INFOS if form == "dict" else [*INFOS, {"a": 2**63}]:
        envs.set_attr("info", [info] * 5)
        reference.set_attr("info", [info if form == "dict" else {}] * 5)
        for _ in range(3):
            got, expected = envs.step(actions), reference.step(actions)
            assert_same(got, expected if form == "dict" else (*expected[:4], [info] * 5))
            assert list(got[4]) == list(expected[4]) if form == "dict" else list(got[4][0]) == list(info)


def test_batches_may_report_one_key_in_different_types(open_envs, path):
    envs = open_envs("Puppet", path)
    envs.reset()
    envs.set_attr("info", [{"a": value} for value in (1, 1, 0.5, True, True)])
    for _ in range(3):
        assert envs.step(np.zeros(5, int))[4]["a"].tolist() == [1, 1, 0.5, 1, 1]


def test_results_are_separate_and_writable(open_envs, path):
    envs = open_envs("Counter", path, env_kwargs={"length": 99})
    envs.reset(seed=0)
    arrays = []
    for _ in range(3):
        *columns, infos = envs.step(np.ones(5, int))
        arrays += [*columns, *infos.values()]
    assert all(array.flags.writeable and array.flags.c_contiguous and array.flags.aligned for array in arrays)
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])


def test_actions_may_change_their_type_between_steps(open_envs, path):
    envs = open_envs("Sampler", path, env_kwargs={"space": "box"}, autoreset_mode="same_step")
    envs.reset(seed=0)
    # The first three have the same number of bytes.
    kinds = [(np.float64, 3), (np.int64, 3), (np.float32, 6), (np.float32, 3), (np.float64, 3)]
    sent = [np.arange(5 * width, dtype=dtype).reshape(width, 5).T for dtype, width in kinds for _ in range(3)]
    for actions in sent:
        envs.step(actions)
    assert_same(envs.get_attr("actions"), tuple([actions[env] for actions in sent] for env in range(5)))


def test_an_env_that_raises_in_a_usual_step_is_named(open_envs, path):
    envs = open_envs("Counter", path, env_kwargs={"length": 99})
    envs.reset()
    for _ in range(3):
        envs.step(np.zeros(5, int))
    with pytest.raises(zmqvec.EnvError, match="poison") as caught:
        envs.step(np.array([0, 0, 0, 99, 0]))
    assert caught.value.env_ids == (3,)


@pytest.mark.parametrize("compression", [None, "auto", "lz4"])
def test_each_frame_may_shrink_in_one_step_and_not_in_the_next(open_envs, compression):
    envs, reference = open_envs("Screens", "tcp", compression=compression), sync("Screens")
    envs.reset(seed=0)
    reference.reset(seed=0)
    got, expected = [], []
    for turn, action in enumerate([0, 0, 0, 1, 1, 2, 2, 3, 3, 0, 0, 3] * 2):
        actions = np.full(5, action)
        if turn % 3:
            got.append(envs.step(actions))
        else:
            envs.send(actions)
            got.append(envs.recv(min_envs=5)[:5])
        expected.append(reference.step(actions))
    assert_same(got, expected)
    assert all(type(lane.usual.form) is FramedForm for lane in envs._scheduler.lanes)


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("key", [http.HTTPStatus.OK, (1, 2), np.int64(3), 2**70, "\udc80"], ids=ascii)
def test_a_large_observation_may_lie_under_any_key(key, direct):
    with zmqvec.make_vec(Screens, 5, env_kwargs={"key": key}, direct=direct) as envs:
        assert_same_rollout(envs, sync("Screens", env_kwargs={"key": key}), 5)


@pytest.mark.parametrize("direct", [True, False])
def test_an_empty_part_of_an_observation_may_lie_under_any_key(direct):
    def make():
        env, nothing = Screens(), gym.spaces.Dict({2**70: gym.spaces.Tuple(())})
        space = gym.spaces.Tuple([env.observation_space, nothing])
        return gym.wrappers.TransformObservation(env, lambda obs: (obs, {2**70: ()}), space)

    with zmqvec.make_vec(make, 5, direct=direct) as envs:
        assert_same_rollout(envs, gym.vector.SyncVectorEnv([make] * 5), 5)


def changes_of_one_byte(header):
    return [header[:at] + bytes([header[at] ^ 1]) + header[at + 1 :] for at in range(len(header))]


def test_a_request_form_reads_only_what_the_decoder_reads_alike():
    actions = np.arange(6, dtype=np.float32).reshape(3, 2)
    entries = step_entries(actions.dtype, actions.shape)
    form = RequestForm(BATCH, entries, actions)
    (header,) = Draft(2, entries + actions.tobytes()).seal(BATCH, 7)
    found = {
        each: form.read(each) for each in [header, header + b"\0", header[:-1], *changes_of_one_byte(header)]
    }
    matches = {each: read for each, read in found.items() if read}
    assert len(matches) == 1 + 8 + actions.nbytes
    for each, (request_id, actions) in matches.items():
        expected = {"v": 1, "batch": BATCH, "id": request_id, "op": "step", "actions": actions}
        assert_same(Decoder(Limits()).decode([each]), expected)


@pytest.mark.parametrize("rows", [3, 300])
def test_a_steps_envelope_is_known_by_its_bytes_only_where_decoding_gives_the_same(rows):
    actions = np.full(rows, 10, np.uint8)
    (header,) = Draft(2, step_entries(actions.dtype, actions.shape) + actions.tobytes()).seal(BATCH, 7)
    huge_id = header.replace(b"\xcf\x00", b"\xcf\x80")
    headers = [header, header + b"\0", header[:-1], huge_id, *changes_of_one_byte(header)]
    matches = {each: head for each in headers if (head := step_envelope(each))}
    # The array's head, of 7 bytes, is for the runner to check.
    assert len(matches) == 1 + len(BATCH) + 8 + 7 + rows
    for each, head in matches.items():
        assert_same(head, envelope(peek(each)))


def test_a_reply_form_reads_only_what_the_decoder_reads_alike():
    fields = {"record_infos": {"lives": "int"}}
    form = ReplyForm(BATCH, fields, 18)
    header = form.write(7, bytes(18), 0.5)
    found = {each: form.read(each, 7) for each in [header, header + b"\0", *changes_of_one_byte(header)]}
    matches = {each: read for each, read in found.items() if read}
    assert len(matches) == 1 + 18 + 8
    for each, (records, seconds) in matches.items():
        expected = {"v": 1, "batch": BATCH, "id": 7, "op": "step", "records": records, "seconds": seconds}
        assert_same(Decoder(Limits()).decode([each]), expected | fields)


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_framed_form_reads_only_what_the_decoder_reads_alike(compression):
    obs = [np.ones((2, 8192), np.uint8), np.random.default_rng(0).integers(-(2**31), 2**31, 4096, np.int32)]
    form = FramedForm(BATCH, {}, 20, obs, list)
    header, *raw = form.write(
        7, bytes(20), 0.5, [*map(Encoder(Limits(), compression=compression).frame, obs)]
    )
    messages = [[each, *raw] for each in [header, header + b"\0", *changes_of_one_byte(header)]]
    messages += [[header], [header, *raw, b""], [header, raw[0][:-1], raw[1]], [header, raw[0], raw[1][:-4]]]
    matches = [(frames, read) for frames in messages if (read := form.read(frames, 7))]
    assert len(matches) == 1 + 20 + 8
    for frames, (records, seconds, columns) in matches:
        expected = {"v": 1, "batch": BATCH, "id": 7, "op": "step", "records": records, "seconds": seconds}
        assert_same(Decoder(Limits()).decode(frames), expected | {"obs": obs})
        assert_same(columns, obs)
