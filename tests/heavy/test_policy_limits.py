"""What a shared worker does with a client's model that it should not run."""

import gymnasium as gym
import numpy as np
import onnx
import psutil
import pytest
from onnx import helper

import zmqvec
from tests.support.operating import Raw
from tests.support.policies import Graph, model_for
from tests.support.workers import Worker

HUGE = [1024, 1024, 256]  # A gigabyte of floats.


@pytest.fixture(scope="module")
def worker():
    limits = ["--max-policy-mb", 1, "--max-policy-memory-mb", 200, "--max-policy-seconds", 2]
    with Worker("CartPole-v1", "--allow-policies", *limits) as worker:
        yield worker


@pytest.fixture
def batch(worker):
    with Raw(worker) as raw:
        raw.pid = raw.ask("open", num_envs=2)["pid"]
        raw.ask("reset", seeds=[1, 2])
        yield raw
        raw.ask("close")


def model_with(work=lambda graph, obs: obs, *, prepared=False):
    """Return a policy for CartPole that adds up what `work` gives. A prepared one gets no probe."""
    graph = Graph()
    total = graph.ReduceSum(work(graph, graph.input("obs", [4])), keepdims=0)
    proto = graph.output(
        "action", graph.ArgMax(graph.Add(graph.Gemm("obs", np.eye(4, 2)), total), axis=1)
    ).proto()
    if prepared:
        proto.producer_name, proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "zmqvec", "n"
        proto.graph.output[0].CopyFrom(
            helper.make_tensor_value_info("action", onnx.TensorProto.INT64, ["n", 1])
        )
    return proto


def refusal(batch, proto):
    """Return the error for a model, having seen that it took no step and left the batch usable."""
    error = batch.ask("rollout", steps=3, model=proto.SerializeToString())["error"]
    good = batch.ask(
        "rollout", steps=1, model=model_with(lambda graph, _: graph.weight(0.0)).SerializeToString()
    )
    assert good["lengths"].tolist() == [0, 0]
    return f"{error['code']}: {error['message']}"


def external(tensor):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="README.md")
    return tensor


def node(op, **attributes):
    return lambda proto: proto.graph.node.append(helper.make_node(op, [], ["unused"], **attributes))


def branch(*nodes):
    return helper.make_graph(nodes, "branch", [], [])


TENSOR = helper.make_tensor("tensor", onnx.TensorProto.UINT8, [1], b"x", raw=True)
FROM_FILE = helper.make_node(
    "Constant", [], ["read"], value=external(onnx.TensorProto(dims=[1], data_type=2))
)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda proto: external(proto.graph.initializer[0]), "another file"),
        (lambda proto: proto.graph.node.append(FROM_FILE), "another file"),
        (node("If", then_branch=branch(FROM_FILE), else_branch=branch()), "another file"),
        (node("If", then_branch=branch(), else_branch=branch(helper.make_node("Loop", [], []))), "op `Loop`"),
        (node("Scan"), "op `Scan`"),
        (node("Add", domain="com.microsoft"), "op `com.microsoft.Add`"),
        (node("Add", body=branch()), "a graph inside"),
        (node("Constant", values=[TENSOR]), "`tensors`"),
        (lambda proto: proto.functions.add(name="Add"), "`functions`"),
        (lambda proto: proto.graph.sparse_initializer.add(), "`sparse_initializer`"),
        (lambda proto: [node("Abs")(proto) for _ in range(10_000)], "over 10,000 nodes"),
        (lambda proto: setattr(proto, "doc_string", "x" * 2**20), "--max-policy-mb"),
    ],
)
def test_what_a_worker_does_not_run_is_refused_by_name(batch, spoil, message):
    spoil(proto := model_with())
    said = refusal(batch, proto)
    assert said.startswith("not_allowed") and message in said


def peak_mb(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def many_folds(graph, _):
    constants = [graph.Expand(float(number + 1), [1024, 4096]) for number in range(64)]
    return graph.Sum(*[graph.ReduceSum(graph.Mul(each, graph.ReduceSum("obs"))) for each in constants])


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(
    "work",
    [
        lambda graph, _: graph.Expand(1.0, HUGE),
        lambda graph, obs: graph.Expand(graph.ReduceSum(obs, keepdims=0), HUGE),
        many_folds,
    ],
)
def test_a_few_bytes_cannot_take_a_gigabyte(batch, work, prepared):
    error = batch.ask("rollout", steps=1, model=model_with(work, prepared=prepared).SerializeToString()).get(
        "error"
    )
    assert peak_mb(batch.pid) < 600
    # onnxruntime may give up folding, and then needs only one of the tensors at a time.
    assert work is many_folds or "--max-policy-memory-mb` of 200" in error["message"]


def test_wide_noise_counts_as_memory(batch):
    proto = model_with(prepared=True)
    proto.graph.input.append(
        helper.make_tensor_value_info("normal:1", onnx.TensorProto.FLOAT, ["n", 1 << 21])
    )
    assert "--max-policy-memory-mb" in refusal(batch, proto)


def test_outputs_that_would_not_fit_are_refused_before_they_are_allocated(batch):
    proto = model_with(prepared=True)
    proto.graph.output.append(helper.make_tensor_value_info("obs", onnx.TensorProto.FLOAT, ["n", 1 << 25]))
    assert "--max-policy-memory-mb" in refusal(batch, proto)
    proto.graph.output[-1].type.tensor_type.shape.dim[1].dim_value = 1 << 18
    error = batch.ask("rollout", steps=1 << 20, model=proto.SerializeToString())["error"]
    assert error["code"] == "bad_request" and "fewer steps" in error["message"]


@pytest.mark.parametrize("folded", [False, True])
def test_a_model_that_takes_too_long_ends_only_its_own_runner(worker, batch, folded):
    def work(graph, obs):
        square = graph.Expand(0.0 if folded else graph.ReduceSum(obs), [1, 1, 2048, 2048])
        return graph.MaxPool(square, kernel_shape=[1024, 1024])

    with zmqvec.connect(worker.address, num_envs=1) as others:
        others.reset()
        error = batch.ask("rollout", steps=1, model=model_with(work, prepared=True).SerializeToString())[
            "error"
        ]
        assert error["code"] == "runner_died" and "`--max-policy-seconds` of 2" in error["message"]
        assert not psutil.pid_exists(batch.pid)
        assert others.rollout(zmqvec.Policy(model_for(others)), 3).valid.all()


def test_the_time_in_the_envs_does_not_count_against_a_policy():
    flags = "--allow-policies", "--max-policy-seconds", 1, "--allow-kwarg", "all"
    with (
        Worker("tests.support.link_envs:Steady", *flags) as slow,
        zmqvec.connect(slow.address, num_envs=1, env_kwargs={"seconds": 2}) as envs,
    ):
        envs.reset()
        assert envs.rollout(zmqvec.Policy(model_for(envs)), 1).valid.all()


def test_without_the_flag_a_worker_lists_no_rollouts_and_runs_none():
    with Worker("CartPole-v1") as plain, Raw(plain) as raw:
        assert "rollout" not in raw.ask("hello", id=0)["features"]
        raw.ask("open", num_envs=2), raw.ask("reset", seeds=[1, 2])
        error = raw.ask("rollout", steps=1, model=model_with().SerializeToString())["error"]
        assert error["code"] == "not_allowed" and "--allow-policies" in error["message"]


def test_the_next_client_of_a_warm_runner_finds_no_model_and_no_state():
    with Worker("CartPole-v1", "--allow-policies", "--keep-warm", "true") as warm:
        model, pids = model_for(gym.make("CartPole-v1"), recurrent=True), []
        for _ in range(2):
            with Raw(warm) as raw:
                pids.append(raw.ask("open", num_envs=2)["pid"])
                raw.ask("reset", seeds=[None, None])
                assert raw.ask("rollout", steps=1)["error"]["code"] == "bad_request"
                assert not raw.ask("rollout", steps=3, model=model)["state"]["h"].any()
                raw.ask("close")
        assert pids[0] == pids[1]
