"""A module of settings that other modules change."""

SPEED = 1
TALLY = {"steps": 0}
REGISTRY = {}
