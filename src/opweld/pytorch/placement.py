"""Which device a call runs on, by where its tensors are."""

from collections.abc import Iterable

import torch
from torch import Tensor

from opweld.backends.contract import HostAddress
from opweld.errors import InvalidArgument
from opweld.ir.source import current_source
from opweld.runtime.backends import CPU, INTERPRETER


def common_device(tensors: Iterable[Tensor]) -> str:
    """As in PyTorch, a scalar on the CPU may join tensors on a GPU."""
    found = {x.device: x for x in tensors if x.ndim or not x.is_cpu}
    if len(found) > 1:
        places = (f"one of shape {list(x.shape)} on {device}" for device, x in found.items())
        raise InvalidArgument(
            f"a compiled call needs all its tensors on one device, got {' and '.join(places)}; "
            "move them with .to(device)",
            current_source(),
        )
    return str(next(iter(found), CPU))


def memory_of(device: str) -> torch.device:
    return torch.device(CPU if device == INTERPRETER else device)


def gpu_address(tensor: Tensor) -> int:
    """The tensor's address for a GPU's executable."""
    return HostAddress(tensor.data_ptr()) if tensor.is_cpu else tensor.data_ptr()
