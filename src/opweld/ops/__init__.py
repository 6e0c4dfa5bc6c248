"""Functions that build graph nodes. They broadcast and promote; the ops under them do not."""

from opweld.ops import indexing, matmul, pointwise, reductions, views  # noqa: F401
