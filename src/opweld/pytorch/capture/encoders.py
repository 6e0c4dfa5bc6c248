"""What `nn.TransformerEncoder` gives on the shortcuts that a trace does not take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opweld.pytorch.guards.trust import watched


def is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """`nn.Transformer` reads its mask to find a shortcut. Applying the mask gives the same."""
    return is_causal is True


@watched
def encode(
    forward: Callable[..., Tensor],
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """In inference PyTorch leaves out padding that follows each sequence, and puts zeros there."""
    output = forward(encoder, src, mask, src_key_padding_mask, is_causal)
    if src_key_padding_mask is None or mask is not None or not _skips_padding(encoder, src):
        return output
    padded = src_key_padding_mask != 0
    if getattr(encoder, "mask_check", True):
        padded = padded & (padded[:, 1:] >= padded[:, :-1]).all()
    blank = output.new_zeros(output.shape[-1])
    return torch.where(
        padded[..., None], blank if encoder.norm is None else encoder.norm(blank), output
    )


@watched
def _skips_padding(encoder: Any, src: Tensor) -> bool:
    first = encoder.layers[0]
    if first.training or src.dim() != 3 or not getattr(encoder, "use_nested_tensor", False):
        return False
    if torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return False
    return not (
        torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
    )
