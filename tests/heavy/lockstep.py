"""Steps a vector env beside a local reference, across whatever a test does to the workers in between."""

from gymnasium.utils.env_checker import data_equivalence


class Lockstep:
    def __init__(self, envs, reference, seed=7):
        self.envs, self.reference = envs, reference
        reference.action_space.seed(seed)
        assert data_equivalence(envs.reset(seed=seed), reference.reset(seed=seed), exact=True)

    def step(self, count):
        for index in range(count):
            actions = self.reference.action_space.sample()
            same = data_equivalence(self.envs.step(actions), self.reference.step(actions), exact=True)
            assert same, f"step {index} differs from the reference"


def workers_in_use(envs):
    return {batch["worker"] for batch in envs.stats()}


def restarts(envs):
    return sum(batch["restarts"] for batch in envs.stats())
