"""Envs that keep state outside themselves, in every way that we could think of."""
