"""Carrying messages: addresses, keys, ZeroMQ and local links, and shared memory."""
