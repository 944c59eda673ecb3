"""Stepping envs, without sockets."""
