"""Imported only by an env that is already running, and has not drawn until then."""

import random


def draw():
    return random.random()
