"""A PyBullet env as most are written: it names no client, so all in one process would use one world."""

import gymnasium as gym
import numpy as np
import pybullet


class Ball(gym.Env):
    """Push a ball that falls onto a floor."""

    def __init__(self):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float64)
        self.action_space = gym.spaces.Box(-1, 1, (3,), np.float64)
        pybullet.connect(pybullet.DIRECT)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        pybullet.resetSimulation()
        pybullet.setGravity(0, 0, -9.8)
        pybullet.createMultiBody(0, pybullet.createCollisionShape(pybullet.GEOM_PLANE))
        sphere = pybullet.createCollisionShape(pybullet.GEOM_SPHERE, radius=0.1)
        self.ball = pybullet.createMultiBody(1, sphere, basePosition=self.np_random.uniform(0.1, 0.12, 3))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        pybullet.applyExternalForce(self.ball, -1, 5 * action, (0, 0, 0), pybullet.LINK_FRAME)
        pybullet.stepSimulation()
        self.steps += 1
        observation = self.observe()
        return observation, float(observation[0]), False, self.steps == 25, {}

    def observe(self):
        position, _ = pybullet.getBasePositionAndOrientation(self.ball)
        return np.array([*position, *pybullet.getBaseVelocity(self.ball)[0]])
