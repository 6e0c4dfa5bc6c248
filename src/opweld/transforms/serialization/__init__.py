"""Graphs to and from versioned JSON. Loading trusts nothing in the text."""

from opweld.transforms.serialization.reading import from_json
from opweld.transforms.serialization.schema import op_classes
from opweld.transforms.serialization.writing import to_json

__all__ = ["from_json", "op_classes", "to_json"]
