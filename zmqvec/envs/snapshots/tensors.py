"""PyTorch's tensors as data. Unlike a pickle of each, it keeps their gradients and the memory they share."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np


class Storage:
    """Stands for the memory of some tensors."""

    def __init__(self, tensor: Any) -> None:
        self._storage = storage = tensor.untyped_storage()
        # `numpy()` would stop the tensor from ever being resized.
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        self.bytes = np.frombuffer(memory, np.uint8)
        self.may_be_numpys = not storage.resizable()


def is_tensor(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain(tensor: Any) -> bool:
    """Tell whether a tensor is just numbers in this process's memory."""
    dense = tensor.is_cpu and str(tensor.layout) == "torch.strided" and not tensor.is_nested
    return bool(dense and tensor.numel() and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg()))


def save(tensor: Any) -> list[Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return [dtype, tensor.storage_offset(), [*tensor.shape], tensor.stride(), tensor.requires_grad]


def load_storage(content: bytes) -> Any:
    """Return a tensor of bytes. PyTorch allocates it, since its sums depend on how memory is aligned."""
    import torch

    return torch.frombuffer(bytearray(content), dtype=torch.uint8).clone()


def load(cls: type, memory: Any, dtype: str, offset: int, shape: Any, strides: Any, learns: bool) -> Any:
    import torch

    storage = torch.as_tensor(memory).untyped_storage()
    tensor = torch.empty(0, dtype=getattr(torch, dtype)).set_(storage, offset, shape, strides)
    return torch.Tensor._make_subclass(cls, tensor, learns)
