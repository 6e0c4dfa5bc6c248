"""The answers that a trace has assumed, as checks in its graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
from torch import fx

from opweld.errors import Unsupported
from opweld.ir.dtypes import BOOL, INT64
from opweld.ir.graph import Value
from opweld.ir.source import Source, at_source
from opweld.ops.primitives.pointwise import cast
from opweld.pytorch.aten.scalars import Symbols, as_scalar, calculate, evaluate
from opweld.pytorch.private import pytree


@dataclass(frozen=True)
class Claim:
    """`sources` has, for each symbol that depends on data, a node and the way into its result."""

    question: sympy.Basic
    answer: bool | int | float
    sources: dict[sympy.Symbol, tuple[fx.Node, Any]]
    line: Source | None


@fx.node.has_side_effect
def check(*sources: Any) -> None:
    """The target of a node that has a `Claim` in its `meta`, and its sources as arguments."""


def insert(graph: fx.Graph, claims: Sequence[Claim], shapes: Any) -> None:
    for claim in claims:
        # The trace may since have found that two sizes of the arguments are equal.
        sizes = {x: shapes.replace(x) for x in claim.question.free_symbols - claim.sources.keys()}
        with graph.inserting_before(graph.output_node()):
            node = graph.call_function(check, tuple(x for x, _ in claim.sources.values()))
        node.meta["claim"] = replace(claim, question=claim.question.xreplace(sizes))


def known_sizes(graph: fx.Graph) -> dict[sympy.Symbol, int]:
    """The symbols that a claim fixes."""
    claims = (node.meta["claim"] for node in graph.find_nodes(op="call_function", target=check))
    return {x.question: x.answer for x in claims if x.question.is_Symbol and type(x.answer) is int}


def require(node: fx.Node, results: Sequence[Any], symbols: Symbols) -> None:
    claim: Claim = node.meta["claim"]
    pairs = zip(claim.sources.items(), results, strict=True)
    numbers = {symbol: _number_at(path, result) for (symbol, (_, path)), result in pairs}
    with at_source(claim.line):
        found = evaluate(claim.question, (symbols.sizes | numbers).__getitem__)
        message = f"the values lead Python another way than {claim.answer} here"
        symbols.require(calculate("eq", (found, claim.answer)), message)


def _number_at(path: Any, result: Any) -> Any:
    """A path goes through a list of results, then to a number or to a tensor's size."""
    for key in path:
        if isinstance(key, pytree.SequenceKey):
            result = result[key.idx]
        elif getattr(key, "name", None) == "size":
            result = getattr(result, "value", result).shape
        elif type(key).__name__ != "ConvertIntKey":
            raise Unsupported(f"the model's Python code depends on {key} of an op's result")
    if isinstance(result, Value):
        return cast(result, INT64) if result.dtype == BOOL else as_scalar(result)
    return result
