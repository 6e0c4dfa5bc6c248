"""What a trace has to know of PyTorch Geometric's layers."""

import sys
from typing import Any

import torch

from opweld.pytorch.guards.ledger import Ledger
from opweld.pytorch.markers import declare_constant
from opweld.pytorch.survey import Survey


def has_empty_cache(module: torch.nn.Module) -> bool:
    """A PyG layer with `cached=True` normalises a sparse adjacency once, in ways no trace follows."""
    return vars(module).get("cached") is True and all(x is None for x in _caches(module))


def _caches(module: torch.nn.Module) -> list[Any]:
    return [x for name, x in vars(module).items() if name.startswith("_cached")]


def declare_caches(state: Survey) -> None:
    """Declares constant what such a layer has cached, so that its edges are sorted only once."""
    for module in state.modules:
        if vars(module).get("cached") is True:
            caches = _caches(module)
            tensors = Survey(caches, data=True).tensors
            if tensors and not any(x.requires_grad or x.is_inference() for x in tensors):
                declare_constant(caches)


def skip_kernel_choice(ledger: Ledger) -> None:
    """`RGCNConv` reads the edges to choose a kernel, even while compiling, when it has only one."""
    if (backend := sys.modules.get("torch_geometric.backend")) is not None:
        ledger.adopt(settings := vars(backend))
        if ledger.entry(settings, "use_segment_matmul") is None:
            ledger.journal.lend(settings, "use_segment_matmul", False)
