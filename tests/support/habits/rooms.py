"""Loaded with the envs, which only ever get it by a name that they compute."""

VISITS = []
