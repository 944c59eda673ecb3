"""TorchVectorEnv against SyncVectorEnv. The `meta` device stands in for a GPU."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.tools import need_module

need_module("torch")

import torch  # noqa: E402

from zmqvec.adapters.torch import TorchVectorEnv  # noqa: E402


def make_robot():
    """An env with nested spaces and episodes of three steps, which reports the action that it got."""

    class Robot(gym.Env):
        observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (4, 5, 3), np.uint8),
            ram=spaces.Box(0, 255, (6,), np.uint8),
            arm=spaces.Tuple(
                [spaces.Box(-1, 1, (2,)), spaces.Discrete(9), spaces.Box(0, 51, (2, 2), np.uint8)]
            ),
            order=spaces.Text(8),
        )
        action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), grip=spaces.Discrete(2))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.time = 0
            return self.observe(), {}

        def step(self, action):
            self.time += 1
            return self.observe(), float(action["move"].sum()), self.time == 3, False, dict(action)

        def observe(self):
            draw = self.np_random.integers
            return {
                "camera": draw(256, size=(4, 5, 3), dtype=np.uint8),
                "ram": draw(256, size=6, dtype=np.uint8),
                "arm": (
                    self.np_random.random(2, np.float32),
                    self.time,
                    draw(52, size=(2, 2), dtype=np.uint8),
                ),
                "order": "go" * (self.time + 1),
            }

    return Robot()


def moves(rows):
    return {"move": torch.linspace(-1, 0.5, 2 * rows).view(rows, 2), "grip": torch.arange(rows) % 2}


def as_arrays(value):
    if isinstance(value, torch.Tensor):
        return value.numpy()
    if isinstance(value, dict):
        return {key: as_arrays(item) for key, item in value.items()}
    return tuple(map(as_arrays, value)) if isinstance(value, tuple) else value


def cartpoles(count=4, **options):
    return TorchVectorEnv(zmqvec.make_vec("CartPole-v1", num_envs=count, processes=2, **options))


def local_cartpoles(count=4):
    return gym.make_vec("CartPole-v1", count, vectorization_mode="sync")


def test_nested_results_equal_the_reference_and_never_change():
    reference = SyncVectorEnv([make_robot] * 3)
    with TorchVectorEnv(zmqvec.make_vec([make_robot] * 3)) as envs:
        got = [envs.reset(seed=1)] + [envs.step(moves(3)) for _ in range(20)]
    expected = [reference.reset(seed=1)] + [reference.step(as_arrays(moves(3))) for _ in range(20)]
    obs, *columns, _ = got[-1]
    assert all(isinstance(part, torch.Tensor) for part in [obs["camera"], obs["ram"], *obs["arm"], *columns])
    assert data_equivalence(list(map(as_arrays, got)), expected, exact=True)


def test_tensors_on_the_cpu_share_the_arrays_memory():
    class Remembering(gym.vector.VectorObservationWrapper):
        def observations(self, observations):
            self.last = observations
            return observations

    inner = Remembering(zmqvec.make_vec([make_robot] * 2))
    with TorchVectorEnv(inner) as envs:
        obs, _ = envs.reset(seed=0)
        assert obs["camera"].data_ptr() == inner.last["camera"].ctypes.data


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("change", [lambda obs: obs[:, ::-1], lambda obs: np.broadcast_to(obs, obs.shape)])
def test_arrays_that_torch_cannot_share_are_copied(change):
    class Changed(gym.vector.VectorObservationWrapper):
        def observations(self, observations):
            return change(observations)

    obs, _ = TorchVectorEnv(Changed(local_cartpoles())).reset(seed=0)
    assert np.array_equal(obs, change(local_cartpoles().reset(seed=0)[0]))


@pytest.mark.parametrize("infos", ["dict", "list"])
def test_only_images_are_scaled_and_final_observations_too(infos):
    reference = SyncVectorEnv([make_robot] * 2, autoreset_mode="SameStep")
    arrays = zmqvec.make_vec([make_robot] * 2, autoreset_mode="SameStep", infos=infos)
    with TorchVectorEnv(arrays, scale_images=True) as envs:
        envs.reset(seed=0), reference.reset(seed=0)
        for _ in range(3):
            obs, *_, info = envs.step(moves(2))
            raw, *_, raw_info = reference.step(as_arrays(moves(2)))
    final = info["final_obs"][1] if infos == "dict" else info[1]["final_obs"]
    for got, expected in [(obs, raw), (final, raw_info["final_obs"][1])]:
        assert got["camera"].dtype == torch.float32
        assert np.array_equal(got["camera"], expected["camera"] / np.float32(255))
        assert np.array_equal(got["arm"][2], expected["arm"][2] / np.float32(255))
        assert np.array_equal(got["ram"], expected["ram"])
        assert got["order"] == expected["order"]
    assert as_arrays(obs) in envs.observation_space
    assert list(envs.single_observation_space) == list(reference.single_observation_space)
    assert envs.single_observation_space["arm"][2] == spaces.Box(0, 0.2, (2, 2))
    assert arrays.single_observation_space == reference.single_observation_space


def test_results_go_to_the_device():
    arrays = zmqvec.make_vec([make_robot] * 2, autoreset_mode="SameStep")
    with TorchVectorEnv(arrays, device="meta", scale_images=True) as envs:
        envs.reset(seed=0)
        for _ in range(3):
            obs, *columns, infos = envs.step(moves(2))
    tensors = [obs["camera"], obs["ram"], *obs["arm"], *columns, infos["final_obs"][0]["camera"]]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert (obs["camera"].dtype, obs["camera"].shape) == (torch.float32, (2, 4, 5, 3))


def test_a_missing_device_fails_at_once():
    with pytest.raises((RuntimeError, AssertionError), match=r"(?i)cuda|nvidia"):
        TorchVectorEnv(local_cartpoles(), device="cuda:99")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_actions_may_carry_gradients(dtype):
    move = (torch.tensor([[0.25, 0.5], [1.0, -1.0]], dtype=dtype, requires_grad=True) * 1).T
    with TorchVectorEnv(zmqvec.make_vec([make_robot] * 2)) as envs:
        envs.reset(seed=0)
        *_, infos = envs.step({"move": move, "grip": [torch.tensor(1), torch.tensor(0)]})
    assert data_equivalence(infos["move"], np.array([[0.25, 1.0], [0.5, -1.0]], np.float32), exact=True)
    assert infos["grip"].tolist() == [1, 0]


def test_ids_seeds_and_masks_may_be_tensors():
    reference = local_cartpoles()
    first, _ = reference.reset(seed=0)
    second = reference.step(np.array([0, 0, 0, 1]))[0]
    with cartpoles() as envs:
        assert np.array_equal(envs.reset(seed=torch.arange(4))[0], first)
        obs, *_ = envs.step(torch.tensor([1, 0]), env_ids=torch.tensor([3, 1]))
        assert np.array_equal(obs, second[[3, 1]])
        obs, _ = envs.reset(seed=0, options={"reset_mask": torch.tensor([False, True, False, False])})
        assert np.array_equal(obs, [*first[:3], second[3]])


def test_every_way_of_stepping_gives_tensors():
    actions, reference = torch.tensor([0, 1, 1, 0]), local_cartpoles()
    expected = [reference.reset(seed=5)[0]] + [reference.step(actions.numpy())[0] for _ in range(4)]
    with cartpoles() as envs:
        envs.send_reset(torch.arange(4), seed=5)
        obs, *_, env_ids = envs.recv(min_envs=4)
        assert torch.equal(obs, torch.from_numpy(expected[0][env_ids]))
        envs.reset_async(seed=5)
        got = [envs.reset_wait()[0]]
        envs.step_async(actions)
        got.append(envs.step_wait()[0])
        got.extend(envs.step_many(torch.stack([actions, actions]))[0])
        envs.send(actions, torch.arange(4))
        obs, *_, env_ids = envs.recv(min_envs=4)
        got.append(obs[env_ids.argsort()])
    assert np.array_equal(torch.stack(got), expected)


def test_step_many_converts_final_observations():
    with cartpoles(autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        _, _, terminations, _, infos = envs.step_many(torch.ones(12, 4, dtype=torch.long))
    step, env = terminations.nonzero()[0].tolist()
    assert isinstance(infos[step]["final_obs"][env], torch.Tensor)


def test_calls_pass_a_wrapper_but_steps_never_skip_it():
    scaled = gym.wrappers.vector.TransformReward(zmqvec.make_vec("CartPole-v1", num_envs=2), lambda r: 3 * r)
    with TorchVectorEnv(scaled) as envs:
        envs.reset(seed=0)
        envs.set_attr("gravity", [1.0, 2.0])
        assert envs.get_attr("gravity") == (1.0, 2.0)
        assert envs.step(torch.tensor([0, 1]))[1].tolist() == [3.0, 3.0]
        with pytest.raises(TypeError, match="TransformReward has no `send`"):
            envs.send(torch.tensor([0, 1]), [0, 1])
    assert envs.closed
