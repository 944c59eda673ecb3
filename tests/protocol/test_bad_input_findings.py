"""What the fuzzer has found, and proof that its seeds reach the code that they are meant for."""

import struct
import tracemalloc

import msgpack
import numpy as np
import pytest
from onnx import helper

from tests.fuzz import codec, mailboxes, models, replies, running, serving
from tests.fuzz.inputs import ADDRESS, BATCH, LIMITS, check_reply, encode, join, split
from tests.fuzz.serving import ask_worker
from tests.fuzz.targets import TARGETS
from tests.support import raw_run
from tests.support.in_process import SilenceError, batch_id
from tests.support.policies import INT64, Graph
from zmqvec import EnvError, ProtocolError
from zmqvec.client.worker_info import WorkerInfo, exception
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import pack, peek
from zmqvec.protocol.reply import SIZES, TIMES
from zmqvec.shm.mailboxes import PART_HEAD

PAIR = np.arange(2)  # Comparing it, or asking for its truth, raises ValueError.


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_a_target_takes_its_seeds(name):
    target, seeds, _ = TARGETS[name]
    for seed in seeds():
        target(seed)


def test_the_workers_seeds_are_valid_requests():
    opening = encode(op="open", id=0, env="plain", num_envs=2)
    for situation, frames in map(split, serving.worker_seeds()):
        assert "error" not in check_reply(ask_worker(*[opening] * situation, frames)[-1])


@pytest.mark.parametrize("run", [False, True], ids=["protocol 1", "run"])
def test_a_client_whose_forged_reply_is_the_real_one_gets_no_error(run):
    assert {replies.fuzz_client(seed, run=run) for seed in replies.real_replies(run=run)} == {None}
    ops = {peek(frames[0])["op"] for *_, frames in replies.situations(run=run)}
    plain = {"reset", "step", "step_many", "render", "invoke", "snapshot", "load", "restore", "rollout"}
    assert ops >= ({"run"} if run else plain)


def test_the_seeds_of_run_are_answered():
    assert all(running.fuzz_run(seed)[running.RUN["id"]] for seed in running.run_seeds())


def test_the_seeds_of_request_are_valid():
    assert {running.fuzz_request(seed) for seed in running.request_seeds()} == {None}


def test_the_seeds_of_models_run_unless_they_hold_what_is_forbidden():
    assert {models.fuzz_model(seed) for seed in models.allowed_seeds()} == {None}
    for seed in models.forbidden_seeds():
        assert models.forbidden_in(seed[1:]) and models.fuzz_model(seed)["code"] == "not_allowed"


def test_the_seeds_of_parts_are_read():
    assert all(map(replies.fuzz_reader, replies.reader_seeds()))
    assert all(map(mailboxes.fuzz_parts, mailboxes.parts_seeds()))


def test_the_seeds_of_orders_make_the_runner_answer():
    assert {tuple(mailboxes.fuzz_orders(seed)) for seed in mailboxes.orders_seeds()} == {(1, 0), (2, 1)}


def test_the_seeds_of_scribbles_spoil_some_steps_and_not_others():
    outcomes = {type(mailboxes.fuzz_scribbles(seed)) for seed in mailboxes.scribbles_seeds()}
    assert outcomes >= {tuple, ProtocolError}


def test_the_seeds_of_snapshots_are_taken():
    assert all(codec.fuzz_snapshot_file(seed) for seed in codec.snapshot_file_seeds())
    for seed in serving.load_seeds():
        assert "error" not in serving.fuzz_load(seed)


def test_a_snapshot_file_whose_body_is_no_msgpack_is_refused_with_a_cause():
    assert codec.fuzz_snapshot_file(b"\0\xc1") is None


def test_a_hello_that_gets_a_batchs_error_is_a_protocol_error():
    with pytest.raises(ProtocolError):
        WorkerInfo.read(ADDRESS, {"error": {"code": "needs_reset", "message": ""}})


def test_a_reply_with_an_array_for_its_op_and_no_id_is_passed_over():
    assert isinstance(replies.fuzz_client(join(0, encode(batch=batch_id(0), op=PAIR))), SilenceError)


@pytest.mark.parametrize("name", ["type", "traceback", "message", "bases", "class"])
def test_an_env_error_may_hold_an_array_in_any_field(name):
    assert isinstance(exception({"code": "env_error", "message": "", name: PAIR}), EnvError)


def test_an_empty_array_too_large_to_stack_is_refused():
    def decode(*shape):
        array = msgpack.ExtType(1, b"f\2\3" + struct.pack("<3I", *shape))
        return Decoder(LIMITS).decode([msgpack.packb({"a": array})])["a"]

    assert decode(0, 1 << 16, 1 << 16).shape == (0, 1 << 16, 1 << 16)
    with pytest.raises(ProtocolError, match="empty shape"):
        decode(0, (1 << 32) - 1, 1 << 30)


def test_a_place_that_starts_inside_a_page_costs_a_client_its_link_and_crashes_no_runner():
    assert mailboxes.fuzz_orders(mailboxes.order(place=64 | 16)) == [0, 0]


def test_parts_that_claim_millions_of_rows_take_no_memory():
    parts = [None, SIZES.pack(1 << 23, 0, 0, 0) * 2, bytes(2 * TIMES.itemsize), b"", b"", 0]
    data = join(0, pack({"id": running.RUN["id"], "number": 1, "parts": parts}))
    tracemalloc.start()
    try:
        assert replies.fuzz_reader(data) == []
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def test_a_model_with_a_name_that_is_not_utf8_is_refused_for_that():
    error = models.fuzz_model(models.allowed_seeds()[0].replace(b"value", b"val\x8ce"))
    assert error["code"] == "bad_request" and "not UTF-8" in error["message"]


@pytest.mark.parametrize("producer", ["an exporter", "zmqvec"])
@pytest.mark.parametrize(
    ("op", "settings"), [("RandomUniformLike", {"low": 2.0}), ("RandomNormalLike", {"scale": 0.0})]
)
def test_a_random_node_with_no_distribution_does_not_abort_the_process(op, settings, producer):
    graph = Graph()
    drawn = getattr(graph, op)(graph.input("obs", [2]), **settings)
    model = graph.output("action", graph.ArgMax(drawn, axis=1, keepdims=0)).proto()
    model.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(INT64, ["n"]))
    model.producer_name = producer
    assert f"random node {op} needs" in models.fuzz_model(join(0, [model.SerializeToString()]))["message"]


def test_a_reply_for_no_rows_fails_its_batches():
    situations = enumerate(replies.situations(run=True))
    each = [
        (n, msgpack.unpackb(frames[0]))
        for n, (talk, *_, frames) in situations
        if talk.env == "Small" and not talk.options.recovers
    ]
    number, reply = [(n, reply) for n, reply in each if "parts" in reply][-1]  # That to a step.
    _, sizes, times, _, tails, columns = reply["parts"]
    tail = msgpack.packb([msgpack.unpackb(tails)[0], *[[]] * 8, False, {}])
    forged = pack(reply | {"parts": [b"", sizes, times, b"", tail, columns]})
    assert isinstance(replies.fuzz_replies(join(number, forged)), ProtocolError)


def test_a_part_that_repeats_a_row_gets_no_more_of_the_block_than_its_own():
    rows = np.zeros(1000, np.int32).tobytes()
    head = PART_HEAD.pack(1, True) + SIZES.pack(1000, 0, 0, 0) + bytes(TIMES.itemsize) + rows
    with mailboxes.deferred(replies.Reader(replies.REQUESTS[0])) as (group, *_):
        [(_, reply)] = group.take_part(0, [head, b"", b""])
        assert sum(map(len, reply.block)) <= 2 * running.IMAGE_BYTES


def test_a_field_that_is_both_a_column_and_an_argument_is_refused_by_a_batch_with_threads():
    request = raw_run.encode("reset", [0, 1], columns={"seeds": [b"\1"] * 2}, args={"seeds": b"\1"})
    fields = {"request": request, "widths": [], "batches": raw_run.named((BATCH, 2))}
    with running.worker_with_group(threads=2) as worker:
        [[reply]] = worker.ask(pack(running.RUN | fields))
    assert [part.fields["error"]["code"] for part in raw_run.split(msgpack.unpackb(reply))] == ["bad_request"]
