"""Attention and its gradient as routines of our own, whose memory is linear in the length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opweld.backends.gpu.attention_text import Variant, backward_text, blocks_for, forward_text
from opweld.backends.gpu.devices import Device, our_dtype
from opweld.ir.dtypes import FLOAT32
from opweld.ir.graph import Op, Type
from opweld.ops.nn.attention import Attention

# Results are stored with the heads of a position together, as the next layer wants them.
RESULT_ORDER = 0, 2, 1, 3


@dataclass(frozen=True)
class BlockedAttention(Op):
    """`attention` on operands of four axes. It also gives each query's shift and scale."""

    attention: Attention
    name = "attention"

    def infer(self, queries: Type, keys: Type, values: Type, *extras: Type) -> tuple[Type, ...]:
        return self.attention.infer(queries, keys, values), Type((*queries.shape[:3], 2), FLOAT32)


@dataclass(frozen=True)
class BlockedGradient(Op):
    """Takes the operands of `backward_text`, and gives the gradients of the first three."""

    attention: Attention
    name = "attention_gradient"

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return inputs[:3]


def attend(
    op: BlockedAttention | BlockedGradient,
    device: Device,
    shapes: Sequence[tuple[int, ...]],
    operands: Sequence[Tensor],
) -> list[Tensor]:
    """`shapes` are those of the results as they are stored."""
    attention, is_forward = op.attention, isinstance(op, BlockedAttention)
    if not operands[0].is_cuda:  # Triton's interpreter gets bfloat16 wrong.
        operands = [x.float() if x.dtype is torch.bfloat16 else x for x in operands]
    count = 3 if is_forward else 6
    dense, extras = operands[:count], operands[count:]
    (batch, heads, queries, width), (_, _, keys, value_width) = dense[0].shape, dense[2].shape
    dtype, mask = our_dtype(dense[0].dtype), extras[0] if attention.masked else None
    variant = Variant(
        dtype,
        width,
        value_width,
        1 / math.sqrt(width) if attention.scale is None else float(attention.scale),
        attention.causal,
        None if mask is None else our_dtype(mask.dtype),
        (False, False) if mask is None else (bool(mask.stride(2)), bool(mask.stride(3))),
        attention.dropout,
    )
    dtypes = (dtype, FLOAT32) if is_forward else (dtype,) * 3
    results = list(map(device.empty, shapes, dtypes))
    dense = [*dense, *(x.permute(RESULT_ORDER) for x in results)]
    strides = [stride // x.shape[3] for x in dense for stride in x.stride()[:3]]
    strides += () if mask is None else mask.stride()[:3]
    own, matrices = blocks_for(variant).own, batch * heads
    blocks = -(-queries // own) + (0 if is_forward else -(-keys // own))
    text = forward_text(variant) if is_forward else backward_text(variant)
    device.launch(
        text, matrices * blocks, *dense, *extras, *strides, matrices, heads, queries, keys
    )
    return results
