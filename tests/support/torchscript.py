"""TorchScript's entry points. From 2.16, PyTorch has them only in private modules."""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
