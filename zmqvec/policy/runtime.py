"""Running models in onnxruntime, on one core and with nothing taken from a model but its graph."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from zmqvec.errors import printable

# Its wheels report their use by default. `os.environ` is left alone, since isolation watches it for envs.
os.putenv("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

ROWS = "n"  # The name of every input's first axis.
_SILENT, _EXTEND_AS_REQUESTED = 4, 1
_capped = False


class RuntimeFailure(ValueError):
    """onnxruntime cannot load or run a model. Its own errors have no common base."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"onnxruntime cannot run the model: {printable(str(error).strip(), 600)}")


def cap_memory(most_bytes: int) -> None:
    """Have all of this process's models share that much memory for their tensors. Only one call counts."""
    global _capped
    if not _capped:
        where = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
        arena = onnxruntime.OrtArenaCfg(most_bytes, _EXTEND_AS_REQUESTED, -1, -1)
        onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", *where), arena)
        _capped = True


class Session:
    """A loaded model. All methods raise RuntimeFailure.

    Args:
        rows: How many each input will have. Shapes then become constants, which halves a small model's time.
            Without it, the graph runs as it is written.
    """

    def __init__(self, data: bytes, rows: int | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = _SILENT
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.use_env_allocators", str(int(_capped)))
        if rows:
            options.add_free_dimension_override_by_name(ROWS, rows)
        else:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(
                data, options, ["CPUExecutionProvider"], read_config_from_model=False, enable_fallback=False
            )
        except Exception as error:
            raise RuntimeFailure(error) from None

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Return all outputs by name."""
        try:
            names = [output.name for output in self._session.get_outputs()]
            return dict(zip(names, self._session.run(None, dict(inputs)), strict=True))
        except Exception as error:
            raise RuntimeFailure(error) from None

    def bound(
        self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]
    ) -> Callable[[], None]:
        """Return a function that fills `outputs` from `inputs`. The caller keeps those arrays alive."""
        binding = self._session.io_binding()
        try:
            for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
                for name, array in arrays.items():
                    bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        except Exception as error:
            raise RuntimeFailure(error) from None
        return partial(self._run_bound, binding)

    def _run_bound(self, binding: Any) -> None:
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise RuntimeFailure(error) from None
