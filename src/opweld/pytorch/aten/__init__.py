"""Lowerings of ATen ops, one file for each family. Importing a file fills in the table."""

from opweld.pytorch.aten import creation, layers, losses, pointwise, reductions, views  # noqa: F401
