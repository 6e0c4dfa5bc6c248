"""The PyTorch front end. Importing it registers `torch.ops.opweld`."""

from opweld.pytorch.custom_ops import export_op

__all__ = ["export_op"]
