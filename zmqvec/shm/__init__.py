"""Shared memory between one owner and the runners of a host. Nothing here reads a request or a part."""
