"""Envs that share a process, and get the results that they would with a process each.

`isolated.py` puts one env's state in place for each of its calls. That state is the global generators
(`generators.py`) and the variables (`variables.py`) that the env's code can reach (`walk.py`).
"""
