"""Policies from PyTorch modules."""

import dataclasses
import random
import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Bernoulli, Beta, Categorical, Independent, Normal

import zmqvec
from tests.support.games import alike
from tests.support.policies import assert_same
from tests.support.workers import ROOT
from zmqvec.adapters.pettingzoo import AgentRows
from zmqvec.adapters.torch import TorchVectorEnv


class Noise(gym.Env):
    """Observes random samples of any space, for five steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        self._steps += 1
        return self._observe(), 1.0, self._steps == 5, False, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()


class Module(nn.Module):
    """`forward` is the function that it is given, which gets it first. It has the other arguments by name."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def box(*shape):
    return spaces.Box(-1, 1, shape, np.float32)


def mlp(inputs, outputs, width=16):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def make(stack):
    def make(observations=None, actions=None, count=5, processes=0, **options):
        env = lambda: Noise(observations or box(4), actions or spaces.Discrete(3))  # noqa: E731
        envs = stack.enter_context(zmqvec.make_vec(env, count, processes=processes, **options))
        envs.reset(seed=0)
        return envs

    return make


def sampling(distribution):
    def forward(self, obs):
        own = distribution(self.net(obs), self)
        action = own.sample()
        return {"action": action, "logprob": own.log_prob(action)}

    return Module(forward, net=mlp(4, 3), log_std=nn.Parameter(torch.tensor([-1.0, 0, 0.5])))


DISTRIBUTIONS = {
    "categorical": (spaces.Discrete(3), lambda x, _: Categorical(logits=4 * x)),
    "normal": (box(3), lambda x, self: Independent(Normal(x, self.log_std.exp()), 1)),
    "bernoulli": (spaces.MultiBinary(3), lambda x, _: Independent(Bernoulli(logits=4 * x), 1)),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_samples_follow_the_distribution_and_log_probabilities_match(make, name):
    space, distribution = DISTRIBUTIONS[name]
    envs, agent = TorchVectorEnv(make(actions=space, count=50)), sampling(distribution)
    policy = zmqvec.Policy.from_torch(agent, envs)
    with torch.no_grad():
        for each in agent.parameters():
            each.add_(0.3 * torch.randn_like(each))
        policy.update(agent)
        rollout = envs.rollout(policy, 200)
        own, actions = distribution(agent.net(rollout.obs[:-1]), agent), rollout.actions.float()
    assert torch.allclose(rollout.outputs["logprob"], own.log_prob(actions), atol=1e-5)
    if name == "categorical":
        actions, mean = nn.functional.one_hot(rollout.actions, 3), own.probs
        variance = mean * (1 - mean)
    else:
        mean, variance = own.mean, own.variance
    # Each half of the samples, split by their means, must have the mean that it should.
    for half in (mean > mean.median(), mean <= mean.median()):
        errors = ((actions - mean) * half).sum((0, 1)) / (variance * half).sum((0, 1)).sqrt().clamp(1e-9)
        assert errors.abs().max() < 4
    assert ((actions - mean).square().sum() / variance.sum()).item() == pytest.approx(1, abs=0.05)


def lstm(self, obs, state):
    out, (h, c) = self.core(obs[None], (state["h"][None], state["c"][None]))
    choice = Categorical(logits=self.head(out[0]))
    action = choice.sample()
    return {"action": action, "logprob": choice.log_prob(action), "next_state": {"h": h[0], "c": c[0]}}


def gru(self, obs, state):
    h = self.core(obs, state["h"])
    return {"action": self.head(h).argmax(1), "h": h, "next_state": {"h": h}}


def greedy(self, obs):
    best = self.net(obs).argmax(1)
    other = (
        torch.randint(3, best.shape) + torch.randint_like(best, -1, 2) + torch.randint(0, 2, size=best.shape)
    ) % 3
    return torch.where(torch.rand(obs.shape[0]) < self.epsilon, other, best)


def squashed(self, obs):
    mean, log_std = self.net(obs).chunk(2, 1)
    normal = Normal(mean, log_std.clamp(-5, 2).exp())
    action = (sample := normal.rsample()).tanh()
    return {"action": action, "logprob": (normal.log_prob(sample) - (1 - action**2 + 1e-6).log()).sum(1)}


def masked(self, obs):
    logits = self.net(self.norm(obs["x"]) + self.table(obs["id"])).masked_fill(obs["mask"] == 0, -1e9)
    assert not logits.isnan().any()
    return {
        "action": {"move": Categorical(logits=logits).sample(), "pair": (logits[:, :2], logits[:, 2] > 0)}
    }


def convolving(self, obs):
    logits = self.net(obs.permute(0, 3, 1, 2) / 255)
    return {"action": Categorical(logits=logits).sample(), "logits": logits}


IMAGE = spaces.Box(0, 255, (12, 12, 3), np.uint8)
PARTS = spaces.Dict(x=box(4), id=spaces.Discrete(7), mask=spaces.MultiBinary(3), name=spaces.Text(3))
ACTION_PARTS = spaces.Dict(move=spaces.Discrete(3), pair=spaces.Tuple([box(2), spaces.Discrete(2)]))


def cnn():
    return nn.Sequential(nn.Conv2d(3, 5, 4, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(20, 3))


AGENTS = {
    "lstm": lambda: (Module(lstm, core=nn.LSTM(4, 9), head=nn.Linear(9, 3)), {}, {"h": (9,), "c": 9}),
    "gru": lambda: (Module(gru, core=nn.GRUCell(4, 9), head=nn.Linear(9, 3)), {}, {"h": (9,)}),
    "greedy": lambda: (Module(greedy, net=mlp(4, 3), epsilon=0.3), {}, None),
    "squashed": lambda: (Module(squashed, net=mlp(4, 10, 256)), {"actions": box(5)}, None),
    "double": lambda: (Module(squashed, net=mlp(4, 10)).double(), {"actions": box(5)}, None),
    "cnn": lambda: (Module(convolving, net=cnn()), {"observations": IMAGE}, None),
    "masked": lambda: (
        Module(masked, net=mlp(4, 3), norm=nn.LayerNorm(4), table=nn.Embedding(7, 4)),
        {"observations": PARTS, "actions": ACTION_PARTS},
        None,
    ),
    "eval": lambda: (
        Module(
            lambda self, obs: self.net(obs), net=nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), mlp(4, 2))
        ).eval(),
        {"actions": box(2)},
        None,
    ),
}


@pytest.mark.parametrize("name", AGENTS)
def test_usual_agents_run_on_a_shared_worker_and_give_the_same_bits_in_any_rows(make, name):
    from zmqvec.policy.model import Model

    agent, spaces_of, state = AGENTS[name]()
    envs = make(**spaces_of, count=21)
    policy = zmqvec.Policy.from_torch(agent, envs, state)
    Model.read(policy._model.data, trusted=False)
    with torch.no_grad():
        for each in (*agent.parameters(), *(each for each in agent.buffers() if each.is_floating_point())):
            each.add_(0.2 * torch.rand_like(each))
    policy.update(agent)
    whole = envs.rollout(policy, 8)
    fresh = make(**spaces_of, count=21).rollout(zmqvec.Policy.from_torch(agent, envs, state), 8)
    fresh.version = 1
    assert_same(whole, fresh)
    envs.reset(seed=0)
    for env_ids in ([20], [0, 1, 2], [19, 3, 7, 11], [4, 5, 6, 8, 9, 10, *range(12, 19)]):
        some = envs.rollout(policy, 8, env_ids=env_ids)
        if name != "masked":
            assert np.array_equal(some.actions, whole.actions[:, env_ids])
        for output, values in some.outputs.items():
            assert np.array_equal(values, whole.outputs[output][:, env_ids])


def test_an_lstms_log_probabilities_match_from_the_state_that_comes_back(make):
    envs = TorchVectorEnv(make(processes=2))
    agent, _, shapes = AGENTS["lstm"]()
    for rollout in envs.rollouts(zmqvec.Policy.from_torch(agent, envs, shapes), 8, 2):
        h, c = rollout.state["h"][None], rollout.state["c"][None]
        for t, valid in enumerate(rollout.valid):
            out, (h, c) = agent.core(rollout.obs[t][None], (h, c))
            expected = Categorical(logits=agent.head(out[0])).log_prob(rollout.actions[t])
            assert torch.allclose(rollout.outputs["logprob"][t], expected, atol=1e-5)
            h, c = h * valid[:, None], c * valid[:, None]
        assert torch.allclose(rollout.next_state["c"], c[0], atol=1e-5) and c.any()


def test_an_update_sees_a_plain_attribute_and_the_mode(make):
    def forward(self, obs):
        mean = self.net(obs) * self.settings["gain"]
        return mean + torch.randn_like(mean) if self.training else mean

    envs, agent = make(actions=box(2)), Module(forward, net=mlp(4, 2), settings={"gain": 0.0})
    policy = zmqvec.Policy.from_torch(agent, envs)
    assert envs.rollout(policy, 2).actions.all()
    policy.update(agent.eval())
    assert not envs.rollout(policy, 2).actions.any()
    agent.settings["gain"] = 2.0
    policy.update(agent)
    rollout = envs.rollout(policy, 2)
    assert np.allclose(rollout.actions, agent(torch.tensor(rollout.obs[:-1])).detach(), atol=1e-6)


class Scale:
    def __init__(self):
        self.gain = np.float32(1)

    def __call__(self, obs):
        return obs * float(self.gain)


@dataclasses.dataclass(slots=True)
class Config:
    gain: float = 1.0


def hiding_places():
    """Return a module that has a gain in each place, and by the place's name what doubles that gain."""

    class Hider(nn.Module):
        gain = 1.0

        def __init__(self, place):
            super().__init__()
            self.place, self.scale, self.config, self.listed = place, Scale(), Config(), [nn.Linear(4, 4)]
            self.weight, self.unused, self.noise = (
                nn.Parameter(torch.ones(())),
                nn.Linear(1, 1),
                Normal(1.0, 1.0),
            )
            self.register_buffer("fleeting", torch.ones(()), persistent=False)
            self.register_buffer("one", torch.ones(()))
            self.register_buffer("twin", self.one)

        def forward(self, obs):
            self.latest = obs
            gain = {
                "data": lambda: self.weight.exp().data + self.weight,
                "tensor": lambda: torch.tensor([self.weight]),
                "fleeting": lambda: self.fleeting,
                "twin": lambda: self.one + 3 * self.twin,
                "distribution": lambda: self.noise.mean,
            }.get(self.place, lambda: self.gain * self.config.gain)()
            return self.listed[0](self.scale(obs)) * gain

    return Hider, {
        "data": lambda own: own.weight.mul_(2),
        "tensor": lambda own: own.weight.mul_(2),
        "fleeting": lambda own: own.fleeting.mul_(2),
        "twin": lambda own: setattr(own, "twin", own.twin * 2),
        "distribution": lambda own: setattr(own, "noise", Normal(2.0, 1.0)),
        "callable": lambda own: setattr(own.scale, "gain", np.float32(2)),
        "slots": lambda own: setattr(own.config, "gain", 2.0),
        "class": lambda own: setattr(type(own), "gain", 2.0),
        "list": lambda own: own.listed[0].weight.mul_(2),
    }


@pytest.mark.parametrize("place", hiding_places()[1])
def test_an_update_sees_what_the_export_took_for_a_constant(make, place):
    (hider, doubling), envs = hiding_places(), make(actions=box(4))
    agent = hider(place).requires_grad_(False)
    agent.listed[0].requires_grad_(False)
    policy = zmqvec.Policy.from_torch(agent, envs)
    first = policy._model.signature
    agent.unused.reset_parameters(), agent(torch.ones(3, 4))
    policy.update(agent)
    assert policy._model.signature is first  # It was not exported again.
    doubling[place](agent)
    policy.update(agent)
    rollout = envs.rollout(policy, 2)
    assert np.allclose(rollout.actions, agent(torch.tensor(rollout.obs[:-1])), atol=1e-5)


def test_several_choices_may_be_one_categorical_with_a_mask(make):
    def forward(self, obs):
        logits = self.net(obs["x"]).view(-1, 2, 3).masked_fill(obs["mask"] == 0, -torch.inf)
        return Categorical(logits=logits).sample()

    class Masks(spaces.Box):
        def sample(self):
            return np.array([[0, 1, 1], [1, 0, 1]], np.int8)

    envs = make(spaces.Dict(x=box(4), mask=Masks(0, 1, (2, 3), np.int8)), spaces.MultiDiscrete([3, 3]), 30)
    actions = envs.rollout(zmqvec.Policy.from_torch(Module(forward, net=mlp(4, 6)), envs), 4).actions
    assert {*map(tuple, actions.reshape(-1, 2).tolist())} == {(1, 0), (1, 2), (2, 0), (2, 2)}


def test_noise_may_be_drawn_in_place(make):
    agent = Module(lambda _, obs: 1 + torch.empty_like(obs).normal_(std=0.1))
    envs = make(actions=box(4), count=50)
    actions = envs.rollout(zmqvec.Policy.from_torch(agent, envs), 20).actions
    assert (actions.mean(), actions.std()) == pytest.approx((1, 0.1), abs=0.01)


def test_weights_that_are_equal_or_shared_are_each_refilled(make):
    one, other = nn.Linear(4, 4), nn.Linear(4, 4)
    other.load_state_dict(one.state_dict())
    agent = Module(lambda self, obs: self.again(self.other(self.one(obs))), one=one, other=other, again=one)
    envs = make(actions=box(4))
    policy = zmqvec.Policy.from_torch(agent, envs)
    other.reset_parameters()
    policy.update(agent)
    rollout = envs.rollout(policy, 2)
    assert np.allclose(rollout.actions, agent(torch.tensor(rollout.obs[:-1])).detach(), atol=1e-6)


def test_exporting_leaves_the_module_the_generator_and_the_terminal_alone(make, capfd, recwarn):
    envs, agent = make(), sampling(DISTRIBUTIONS["categorical"][1])
    agent.net[0].eval()
    before = torch.get_rng_state(), [each.training for each in agent.modules()]
    policy = zmqvec.Policy.from_torch(agent, envs)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == [
        each.training for each in agent.modules()
    ]
    assert torch.distributions.Distribution._validate_args
    assert capfd.readouterr() == ("", "") and not recwarn.list
    assert __file__.encode() not in policy._model.data and b"site-packages" not in policy._model.data


def counting(self, obs):
    self.norm.running_mean += obs.mean(0)
    return obs


def scheduled(self, obs):
    self.steps = getattr(self, "steps", 0) + 1
    return obs


def mixing_behind_zeros(self, obs):
    return obs + Categorical(logits=self.zeros(obs - obs.mean(0))).sample()[:, None]


def shifted_in_a_trace(_, obs):
    return obs + 1 if torch.jit.is_tracing() else obs


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, obs: Beta(obs.exp(), obs.exp()).sample(), "does not export.*dirichlet"),
        (
            lambda _, obs: obs if obs.sum() < 1e9 else -obs,
            r"line \d+ of .*test_torch_policies.py takes a Python value",
        ),
        (lambda _, obs: torch.from_numpy(obs.numpy() * 2), "takes a Python value"),
        (lambda _, obs: obs * (random.random() > 1e-9), "draws from `random`"),
        (lambda _, obs: obs + np.random.normal(), "draws from `random` or `numpy.random`"),
        (lambda _, obs: obs + torch.randn(4), "no row for each env"),
        (lambda _, obs: obs - obs.mean(0), "depends on the other envs"),
        (lambda _, obs: obs.reshape(len(obs), 4), "cannot run the model"),
        (lambda self, obs: self.drop(obs), r"dropout.*eval\(\)"),
        (lambda self, obs: self.norm(obs), "changes its buffer `norm.running_mean`"),
        (scheduled, "changes its attribute `steps`"),
        (mixing_behind_zeros, "depends on the other envs"),
        (
            lambda self, obs: obs if torch.equal(self.norm.weight, self.norm.bias) else -obs,
            "takes a Python value",
        ),
        (counting, "changes its buffer `norm.running_mean`"),
        (shifted_in_a_trace, "computes something else.*64 of 64 samples its `action` differs"),
        (lambda _, obs: (obs, obs.sum(1)), "returned a tuple. Return the action as a tensor, or a dict"),
        (lambda _, obs: {"action": obs, "next_state": {"h": obs}}, "state="),
        (lambda _, obs: {"action": obs, "entropy": obs.sum()}, "`entropy` must have a row for each env"),
        (lambda _, obs: obs[:, :3], r"`action` is float32 \[envs, 3\], which does not fit"),
        (lambda _, obs: obs @ torch.ones(5, 4), r"failed for obs torch.float32 \[64, 4\].*shapes"),
    ],
)
def test_a_module_that_an_export_would_not_equal_is_refused_with_the_cause(make, forward, message):
    agent = Module(forward, norm=nn.BatchNorm1d(4), drop=nn.Dropout(), zeros=nn.Linear(4, 3))
    nn.init.zeros_(agent.zeros.weight)
    with pytest.raises(ValueError, match=message):
        zmqvec.Policy.from_torch(agent, make(actions=box(4)))
    assert not agent.norm.running_mean.any()


def test_an_update_of_another_shape_is_refused_and_changes_nothing(make):
    envs, agent = make(), sampling(DISTRIBUTIONS["categorical"][1])
    policy = zmqvec.Policy.from_torch(agent, envs)
    expected, agent.net = make().rollout(policy, 3), mlp(4, 3, 17)
    with pytest.raises(ValueError, match=r"`net.0.weight` is torch.float32 \[17, 4\], and the policy's is"):
        policy.update(agent)
    with pytest.raises(TypeError, match=r"Policy.from_torch"):
        zmqvec.Policy(agent)
    assert_same(envs.rollout(policy, 3), expected)


def test_scaled_images_reach_the_policy_as_they_reach_the_caller(make, tmp_path):
    envs = TorchVectorEnv(make(IMAGE, box(3), autoreset_mode="SameStep"), scale_images=True)
    agent = Module(lambda self, obs: self.net(obs.permute(0, 3, 1, 2)), net=cnn())
    for rollout in envs.rollouts(zmqvec.Policy.from_torch(agent, envs), 5, 2):
        assert rollout.obs.max() == 1 and rollout.infos[4]["final_obs"][0].max() == 1
        assert torch.allclose(rollout.actions[2], agent(rollout.obs[2]), atol=1e-5)
        assert rollout.rewards.dtype == torch.float64 and rollout.valid.dtype == torch.bool
    zmqvec.Policy.from_torch(agent, envs).save(tmp_path / "model.onnx")
    bare = envs.env.rollout(zmqvec.Policy(tmp_path / "model.onnx"), 1)
    assert np.allclose(bare.actions[0], agent(torch.tensor(bare.obs[0]) / 255).detach(), atol=1e-5)
    with pytest.raises(ValueError, match="scale images otherwise"):
        envs.rollout(zmqvec.Policy.from_torch(agent, envs.env), 1)


def test_agent_rows_give_tensors():
    with TorchVectorEnv(AgentRows(zmqvec.make_vec(alike, 2, processes=0))) as rows:
        agent = Module(lambda self, obs: self.net(obs).argmax(1), net=mlp(2, 3))
        rows.reset(seed=0)
        rollout = rows.rollout(zmqvec.Policy.from_torch(agent, rows), 6)
    assert torch.equal(rollout.actions.flatten(), agent(rollout.obs[:-1].flatten(0, 1)))
    assert rollout.valid.shape == (6, 8) and 0 < rollout.valid.sum() < 36


def test_the_example_of_the_docs_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/rollouts.md").read_text(), re.DOTALL)[1]
    done = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", example], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [8 < float(line) < 500 for line in done.stdout.split()] == [True] * 10
