"""Graphs as typed text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

# The types of a node's outputs show these already.
_SHOWN_BY_TYPE = ("shape", "dtype", "types")


def format_graph(inputs: Sequence[Any], nodes: Sequence[Any], outputs: Sequence[Any]) -> str:
    names = {value: f"%{value.name or f'in{i}'}" for i, value in enumerate(inputs)}
    data_sizes: dict[str, str] = {}

    def declare(value: Any) -> str:
        return f"{names.setdefault(value, f'%{len(names) - len(inputs)}')}: {value.type}"

    lines = [f"graph({', '.join(map(declare, inputs))}):"]
    for node in nodes:
        for leaf in node.op.leaves:
            if count := names.get(getattr(leaf, "value", None)):
                data_sizes[repr(leaf)] = count
        arguments = [names.get(value, "%undefined") for value in node.inputs] + [
            f"{name}={_format(attribute)}"
            for name, attribute in node.op.attributes.items()
            if name not in _SHOWN_BY_TYPE
            and attribute is not None
            and attribute is not node.op.name
        ]
        results = ", ".join(map(declare, node.outputs))
        lines.append(f"  {results} = {node.op.name}({', '.join(arguments)})")
    lines.append(f"  return {', '.join(names.get(value, '%undefined') for value in outputs)}")
    return re.sub(r"(?<![%\w])u\d+\b", lambda m: data_sizes.get(m[0], m[0]), "\n".join(lines))


def _format(attribute: Any) -> str:
    if isinstance(attribute, np.ndarray):
        return str(attribute.tolist()) if attribute.size <= 8 else "..."
    if callable(attribute):
        return getattr(attribute, "__name__", type(attribute).__name__)
    return repr(attribute)
