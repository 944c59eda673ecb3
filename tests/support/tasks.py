"""Two tasks with the same spaces, and one with others."""

import gymnasium as gym


def earth():
    return gym.make("CartPole-v1")


def moon():
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = 1.62
    return env


def pendulum():
    return gym.make("Pendulum-v1")
