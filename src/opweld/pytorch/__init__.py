"""The PyTorch front end. Importing it registers `torch.ops.opweld`."""

from opweld.pytorch.custom_ops import export_op
from opweld.pytorch.optim import LAMB, RowWiseAdagrad

__all__ = ["LAMB", "RowWiseAdagrad", "export_op"]
