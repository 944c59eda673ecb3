"""What the fuzzer has found, and proof that its seeds reach the code that they are meant for."""

import struct

import msgpack
import numpy as np
import pytest
from zmqvec.table.table import DONE_WITH_EXTRAS

from tests.fuzz import targets
from tests.fuzz.targets import ADDRESS, LIMITS, TARGETS, Client, ask_worker, check_reply, encode, split
from zmqvec import EnvError, ProtocolError
from zmqvec.client.worker_info import WorkerInfo, exception
from zmqvec.protocol.decode import Decoder

PAIR = np.arange(2)  # Comparing it, or asking for its truth, raises ValueError.


@pytest.mark.filterwarnings("ignore:on_failure")
@pytest.mark.parametrize("name", TARGETS)
def test_a_target_takes_its_seeds(name):
    target, seeds, _ = TARGETS[name]
    for seed in seeds():
        target(seed)


def test_the_workers_seeds_are_valid_requests():
    opening = encode(op="open", id=0, env="plain", num_envs=2)
    for situation, frames in map(split, targets.worker_seeds()):
        assert "error" not in check_reply(ask_worker(*[opening] * situation, frames)[-1])


def test_the_clients_seeds_answer_its_requests():
    for situation, frames in map(split, targets.client_seeds()):
        client, reply = Client(situation), Decoder(LIMITS).decode(frames)
        if not {"error", "observation_space"} & reply.keys():
            assert client.take(reply) is None
            assert not client.call.waiting


def test_the_seeds_of_step_batches_step():
    for situation, frames in map(split, targets.step_batches_seeds()):
        with targets.worker_with_table() as worker:
            assert targets.answered(worker.ask(frames)), situation


def test_the_seeds_of_rows_answer_a_step_unless_they_are_errors():
    for situation, frames in map(split, targets.rows_seeds()):
        if "error" not in msgpack.unpackb(frames[0]):
            assert targets.take_rows(situation, frames)[1].shape[0] == 3


def test_the_seeds_of_table_make_the_runner_step():
    assert {targets.fuzz_table(seed)[0] for seed in targets.table_seeds()} == {DONE_WITH_EXTRAS}


def test_the_seeds_of_scribbles_spoil_some_steps_and_not_others():
    outcomes = {type(targets.fuzz_scribbles(seed)) for seed in targets.scribbles_seeds()}
    assert outcomes >= {tuple, ProtocolError}


def test_the_seeds_of_snapshots_are_taken():
    assert all(targets.fuzz_snapshot_file(seed) for seed in targets.snapshot_file_seeds())
    for seed in targets.load_seeds():
        assert len(seed) < 2048 and "error" not in targets.fuzz_load(seed)


def test_the_client_that_gets_forged_snapshots_otherwise_recovers_from_real_ones():
    (conversation := targets.Conversation()).run()
    assert [reply["replayed"] for reply in conversation.replies if "replayed" in reply] == [[True, True]] * 2
    assert len(conversation.replies) <= 8  # So that each of them can be forged.


def test_a_snapshot_file_whose_body_is_no_msgpack_is_refused_with_a_cause():
    assert targets.fuzz_snapshot_file(b"\0\xc1") is None


def test_a_hello_that_gets_a_batchs_error_is_a_protocol_error():
    with pytest.raises(ProtocolError):
        WorkerInfo.read(ADDRESS, {"error": {"code": "needs_reset", "message": ""}})


def test_a_reply_with_an_array_for_its_op_and_no_id_is_passed_over():
    client = Client(0)
    assert client.take({"op": PAIR}) is None
    assert client.vector.batch.flight.op == "open"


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
