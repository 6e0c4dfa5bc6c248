"""Lowerings of ATen ops, one file for each family. Importing a file fills in the table."""

from opweld.pytorch.aten import (  # noqa: F401
    clamping,
    contractions,
    creation,
    images,
    indexing,
    layers,
    losses,
    memory_hint,
    pointwise,
    reductions,
    views,
)
