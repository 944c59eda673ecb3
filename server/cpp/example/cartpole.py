"""The simulator of cartpole.cpp as a Gymnasium env. The two give the same bits for the same seed.

zmqvec serve cartpole=server/cpp/example/cartpole.py:make_env
"""

import gymnasium
import numpy as np

CART_MASS = 1.0
POLE_MASS = 0.1
TOTAL_MASS = CART_MASS + POLE_MASS
HALF_LENGTH = 0.5
PUSH = 10.0
DT = 0.02
MAX_POSITION = 2.4
MAX_ANGLE = 0.21


def sine(x):
    return x * (1 - x * x / 6 * (1 - x * x / 20 * (1 - x * x / 42)))


def cosine(x):
    return 1 - x * x / 2 * (1 - x * x / 12 * (1 - x * x / 30))


class SplitMix64:
    """The C++ library's `zmqvec::Random`."""

    def __init__(self, seed):
        self.state = seed

    def uniform(self, low, high):
        self.state = bits = (self.state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return low + (high - low) * (((bits ^ bits >> 31) >> 11) * 2.0**-53)


class CartPole(gymnasium.Env):
    def __init__(self, gravity=9.8, render_mode=None):
        if not 0 <= gravity <= 100:
            raise ValueError("gravity must be from 0 to 100")
        high = np.array([4.8, np.inf, 0.42, np.inf], np.float32)
        self.observation_space = gymnasium.spaces.Box(-high, high)
        self.action_space = gymnasium.spaces.Discrete(2)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 50}
        self.render_mode = render_mode
        self.gravity = float(gravity)
        self.random = SplitMix64(int(self.np_random.integers(2**63)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.random = SplitMix64(seed)
        self.position, self.velocity, angle, self.spin = (self.random.uniform(-0.05, 0.05) for _ in range(4))
        self.angle = float((options or {}).get("angle", angle))
        if not abs(self.angle) <= MAX_ANGLE:
            raise ValueError("angle must be from -0.21 to 0.21")
        return self.observe(), {}

    def step(self, action):
        if action not in (0, 1):
            raise ValueError(f"the action must be 0 or 1, got {action}")
        sin, cos = sine(self.angle), cosine(self.angle)
        force = PUSH if action == 1 else -PUSH
        thrust = (force + POLE_MASS * HALF_LENGTH * self.spin * self.spin * sin) / TOTAL_MASS
        inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * cos * cos / TOTAL_MASS)
        swing = (self.gravity * sin - cos * thrust) / inertia
        self.position += DT * self.velocity
        self.velocity += DT * (thrust - POLE_MASS * HALF_LENGTH * swing * cos / TOTAL_MASS)
        self.angle += DT * self.spin
        self.spin += DT * swing

        fell = abs(self.angle) > MAX_ANGLE
        terminated = fell or abs(self.position) > MAX_POSITION
        return self.observe(), 1.0, terminated, False, {"fell": fell} if terminated else {}

    def observe(self):
        return np.array([self.position, self.velocity, self.angle, self.spin], np.float32)

    def render(self):
        if self.render_mode is None:
            return None
        rows, columns = np.mgrid[:128, :384]
        x, y = (columns - 191.5) / 64 - self.position, (87.5 - rows) / 64  # Metres from the hinge.
        along = x * sine(self.angle) + y * cosine(self.angle)
        across = x * cosine(self.angle) - y * sine(self.angle)
        picture = np.full((128, 384, 3), (190, 120, 120), np.uint8)
        picture[abs(x + self.position) < MAX_POSITION] = 120, 130, 120  # Track
        picture[y > -0.33] = 230, 240, 250  # Sky
        picture[(abs(x) < 0.32) & (y < 0) & (y > -0.24)] = 50, 90, 160  # Cart
        picture[(abs(x) - 0.2) ** 2 + (y + 0.25) ** 2 < 0.0064] = 30, 30, 30  # Wheels
        picture[(along > 0) & (along < 2 * HALF_LENGTH) & (abs(across) < 0.04)] = 200, 90, 50  # Pole
        picture[x * x + y * y < 0.0025] = 250, 200, 60  # Hinge
        return picture


def make_env(max_episode_steps=500, **kwargs):
    return gymnasium.wrappers.TimeLimit(CartPole(**kwargs), max_episode_steps)
