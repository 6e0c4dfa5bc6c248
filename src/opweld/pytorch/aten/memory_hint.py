"""`set_available_memory` as a PyTorch op, so that it stays in a traced graph."""

import torch
from torch import Tensor

from opweld.ops.control import memory_share
from opweld.pytorch.aten.table import lowers


@torch.library.custom_op("opweld::set_available_memory", mutates_args=())
def _marker(x: Tensor, share: float) -> Tensor:
    return x.clone()


_marker.register_fake(lambda x, share: torch.empty_like(x))
_marker.register_autograd(lambda context, grad: (grad, None))
lowers("opweld::set_available_memory")(memory_share.set_available_memory)


def set_available_memory(x: Tensor, share: float) -> Tensor:
    """`x`, with the scatter, gather or matmul behind it held to `share` of `Options.scratch_limit`.

    `share` is in (0, 1]. In plain PyTorch the result is a copy of `x`.
    """
    return _marker(x, memory_share.checked_share(share))
