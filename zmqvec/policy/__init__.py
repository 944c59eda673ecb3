"""Policies: ONNX models that choose the actions of a rollout, in a runner or in the client.

Only `checker.py`, `graph.py`, `loaded.py`, `model.py`, `runtime.py` and `torch_export.py` need the extra
`policy`. They are imported when a model is first used.
"""
