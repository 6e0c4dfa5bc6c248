"""Which ATen ops PyTorch takes apart for us, so that the table can stay short."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from opweld.pytorch import private
from opweld.pytorch.aten.table import find_lowering

# Decompositions beyond those that export applies by default.
_EXTRA = [
    "split",
    "unsafe_split",
    "roll",
    "rot90",
    "glu",
    "diag_embed",
    "trace",
    "heaviside",
    "isposinf",
    "isneginf",
    "deg2rad",
    "rad2deg",
    "aminmax",
    "logspace",
    "renorm",
    "pixel_shuffle",
    "pixel_unshuffle",
    "channel_shuffle",
    "tril_indices",
    "triu_indices",
    "block_diag",
    "special_entr",
    "soft_margin_loss",
    "_euclidean_dist",
    "narrow_copy",
    "grid_sampler_2d",
]

# Ops that stay whole although we lack them, by the start of their names. Their parts would fall
# back too, and tracing chooses among those parts as if no gradient were needed.
_WHOLE = ("linalg_", "fft_", "svd", "stft", "istft", "ctc_loss", "nuclear_norm", "pinverse")
_NOT_WHOLE = [
    "linalg_diagonal",
    "linalg_matmul",
    "linalg_multi_dot",
    "linalg_vander",
    "linalg_vecdot",
    "fft_fftshift",
    "fft_ifftshift",
    "linalg_norm",
    "linalg_matrix_norm",
    "linalg_matrix_power",
]


# Differentiating PyTorch's decomposition of these does not give eager's gradient.
_WRONG_GRADIENT = ("special_log_ndtr",)


def _stays_whole(op: Any) -> bool:
    name = op.overloadpacket.__name__
    if find_lowering(op) or name in _WRONG_GRADIENT:
        return True
    return name.startswith(_WHOLE) and name not in _NOT_WHOLE


@functools.cache
def _candidates() -> dict[Any, Callable[..., Any]]:
    extra = private.get_decompositions([getattr(torch.ops.aten, name) for name in _EXTRA])
    defaults = private.default_decompositions()
    return {**extra, **{op: rule for op, rule in defaults.items() if op.namespace == "aten"}}


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """What to pass to `run_decompositions`: ops that have a lowering stay whole."""
    return {op: rule for op, rule in _candidates().items() if not _stays_whole(op)}
