"""What a trace has to know of PyTorch Geometric's layers."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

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


@contextlib.contextmanager
def without_kernel_choice() -> Iterator[None]:
    """`RGCNConv` reads the edges to choose a kernel, even while compiling, when it has only one."""
    backend: Any = sys.modules.get("torch_geometric.backend")
    with contextlib.ExitStack() as stack:
        if getattr(backend, "use_segment_matmul", False) is None:
            backend.use_segment_matmul = False
            stack.callback(setattr, backend, "use_segment_matmul", None)
        yield
