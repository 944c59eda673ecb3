"""An env that reports the variables which a program may have changed before it calls `make_vec`."""

import logging
import os
import time

import numpy as np

from tests.support.habits import options
from tests.support.habits.toy import Toy


class Tile:
    pass


GRAVITY, NESTED, DATA = 9.8, {"wind": {"speed": 0}}, np.zeros(300_000)
WALL, TILES = Tile(), []
PID, RNG, RUN = os.getpid(), np.random.default_rng(), {"name": "none", "started": time.time_ns()}
HANDLE, READY = None, False
HARD, SEED, DESCRIPTOR = False, time.time_ns(), os.open(os.devnull, os.O_RDONLY)


def replaced():
    return "original"


def patched():
    return "patched"


def with_default(value=1):
    return value


class Reports(Toy):
    mass = 1

    def __init__(self):
        global HANDLE, READY
        if not READY:
            HANDLE, READY = (number for number in range(3)), True

    def method(self):
        return "method"

    def report(self):
        return {
            "gravity": GRAVITY,
            "wind": NESTED["wind"]["speed"],
            "data": DATA[-1],
            "walls": sum(tile is WALL for tile in TILES),
            "drawn": RNG.random(),
            "run": RUN["name"],
            "replaced": replaced(),
            "patched": patched(),
            "default": with_default(),
            "mass": self.mass,
            "added": getattr(self, "added", None),
            "method": self.method(),
            "own process": os.getpid() == PID,
            "set up": HANDLE is not None,
        }


class CopiesSettings(Toy):
    def __init__(self):
        self.HARD = HARD

    def report(self):
        return self.HARD, SEED, os.read(DESCRIPTOR, 1)


class AsksByName(Toy):
    def report(self):
        return getattr(options, "LEVEL", 0)


class AsksAfterAnImport(Toy):
    def report(self):
        from tests.support.habits import options

        return getattr(options, "LEVEL", 0)


class AsksTheDict(Toy):
    def report(self):
        return options.__dict__.get("level".upper(), 0)


class AsksItsGlobals(Toy):
    def report(self):
        return globals().get("LEVEL", 0)


STOCK = {"gold": 1}
AMOUNTS = STOCK.values()


class LogsAndCounts(Toy):
    def report(self):
        logging.getLogger(__name__).debug("counting")
        STOCK["wood"] = 10
        return sum(AMOUNTS)
