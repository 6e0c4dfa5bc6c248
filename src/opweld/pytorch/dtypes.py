"""Converts dtypes and tensors between PyTorch and NumPy."""

import numpy as np
import torch

from opweld.errors import Unsupported
from opweld.ir import dtypes
from opweld.ir.dtypes import DType
from opweld.ir.source import current_source

_TO_TORCH = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}


def is_supported(dtype: torch.dtype) -> bool:
    return dtype in _FROM_TORCH


def from_torch(dtype: torch.dtype) -> DType:
    if dtype not in _FROM_TORCH:
        message = f"a tensor's dtype must be one of {', '.join(dtypes.BY_NAME)}, got {dtype}"
        raise Unsupported(message, current_source())
    return _FROM_TORCH[dtype]


def to_torch(dtype: DType) -> torch.dtype:
    return _TO_TORCH[dtype]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """An array on the memory of a CPU tensor, or on a copy of any other."""
    tensor = tensor.detach().resolve_neg().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtypes.BFLOAT16)
    return tensor.numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on the array's memory, or on a copy where PyTorch cannot share it."""
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.dtype == dtypes.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
