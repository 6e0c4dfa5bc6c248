"""Imports the regions that `control_flow.py` marks: branches, loop bodies and checkpoints."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from opweld.errors import Unsupported
from opweld.ir import sizes
from opweld.ir.dtypes import FLOATS, INT64
from opweld.ir.graph import DataSize, Type, Value, as_tuple, leaves_in, nodes_behind
from opweld.ir.sizes import Atom, Poly
from opweld.ir.source import current_source
from opweld.ops.math import random
from opweld.ops.primitives.views import reshape
from opweld.pytorch.aten.scalars import Symbols
from opweld.pytorch.capture.fallback import Carried
from opweld.pytorch.private import tree_leaves
from opweld.runtime.control.branches import Cond, WhileLoop
from opweld.runtime.control.scans import scan
from opweld.runtime.control.subgraphs import Closure, close_over
from opweld.transforms.autodiff.checkpoints import Checkpoint, Distinct
from opweld.transforms.autodiff.custom_gradient import Incoming

# From the name of a marker op to its method in `Regions`.
MARKERS = {
    f"opweld.{name}.default": name
    for name in ("begin", "end", "end_checkpoint", "cond", "while_loop", "scan")
}


@dataclass
class _Region:
    """What held before a region began, and once it has ended, what it computes from what."""

    begin: Node
    repeats: bool
    seed: Value
    passed: Value | None
    sizes: dict[Any, sizes.Size]
    items: dict[Any, Value]
    outside: set[Value] = field(default_factory=set)
    outer_sizes: set[Atom] = field(default_factory=set)
    results: list[Value] = field(default_factory=list)


class Regions:
    """Has a method for each marker. `seed` is the key from which random ops draw at present."""

    def __init__(self, results: dict[Node, Any], symbols: Symbols, seed: Value) -> None:
        self._results, self._symbols, self.seed = results, symbols, seed
        self._streams = itertools.count()
        self._depth = 0
        # PyTorch reuses some nodes and numbers of regions that have ended. Those are not outside.
        self._ended: set[Any] = set()

    def random_key(self) -> Value:
        return random.split(self.seed, next(self._streams))

    def begin(self, node: Node, _: Value, repeats: bool) -> _Region:
        symbols = self._symbols
        items = {name: x for name, x in symbols.items.items() if name not in self._ended}
        region = _Region(node, repeats, self.seed, symbols.passed, dict(symbols.sizes), items)
        if not _is_checkpoint(node):
            symbols.passed = None
        if repeats:
            self._depth += 1
            self.seed = self._loop_seed(self._depth)
        return region

    def end(self, node: Node, region: _Region, results: Sequence[Any]) -> _Region:
        if any(isinstance(x, Carried) for x in results):
            message = "a branch or loop cannot return this dtype; convert it to a real one"
            raise Unsupported(message, current_source())
        symbols = self._symbols
        region.results = list(map(symbols.after_assertions, results))
        sources = self._sources(region.begin, node)
        read = [x for source in sources for x in self._values(source, Poly)]
        values = [x for x in read if isinstance(x, Value)]
        # A constant costs less inside.
        variable = (x for x in values if x.operands or isinstance(x.op, Incoming))
        region.outside = {region.seed, *region.items.values(), *variable}
        numbers = (*region.sizes.values(), *(x for x in read if isinstance(x, Poly)))
        region.outer_sizes = leaves_in(values).union(*map(sizes.leaves, numbers))
        self.seed, symbols.passed, symbols.sizes = region.seed, region.passed, region.sizes
        self._ended.update(_between(region.begin, node), symbols.items.keys() - region.items.keys())
        self._depth -= region.repeats
        return region

    def cond(self, _: Node, predicate: Value, ends: Sequence[_Region], like: Any) -> list[Value]:
        closure = _close(ends, [end.results for end in ends], ())
        types = tuple(x.type for x in ends[0].results)
        op = Cond(tuple(closure.subgraphs), closure.extents, types)
        return list(as_tuple(op(predicate, *closure.captured)))

    def while_loop(
        self, _: Node, ends: Sequence[_Region], slots: list[Value], initial: list[Value]
    ) -> list[Value]:
        test, step, count = [reshape(ends[0].results[0], ())], ends[1].results, len(slots)
        if key := self._carried_key([*test, *step], ends[1]):
            slots, initial, step = [*slots, key[0]], [*initial, key[1]], [*step, key[2]]
        ends[0].outer_sizes |= leaves_in(slots)
        closure = _close(ends, [test, step], slots)
        types = *(x.type for x in slots), Type((), INT64)
        op = WhileLoop(tuple(closure.subgraphs), closure.extents, types)
        return list(op(*initial, *closure.captured))[:count]

    def scan(
        self,
        _: Node,
        end: _Region,
        slots: list[Value],
        initial: list[Value],
        sequences: list[Value],
        like: Any,
    ) -> list[Value]:
        step = end.results
        if key := self._carried_key(step, end):
            slots, initial, step = [key[0], *slots], [key[1], *initial], [key[2], *step]
        closure = close_over([step], slots, end.outside, end.outer_sizes | leaves_in(slots))
        given = sequences[0].shape[0], initial, sequences, closure.captured
        outputs = scan(closure.subgraphs[0], closure.extents, *given).outputs
        return list(outputs[bool(key) : len(step)])

    def end_checkpoint(self, node: Node, region: _Region) -> None:
        """Routes all that later nodes take from the region through a `Checkpoint`."""
        inside = dict.fromkeys(_between(region.begin, node))
        leaving = [x for x in inside if any(user not in inside for user in x.users)]
        leaving = [x for x in leaving if _floats([self._results[x]])]
        sources = {
            value: source.op == "placeholder" and source.name.startswith("state")
            for source in self._sources(region.begin, node)
            for value in _floats(self._values(source))
        }
        results = list(dict.fromkeys(self._results[x] for x in leaving))
        # Computing a size again would give another size, and an inner gradient needs its path.
        has_data_size = any(isinstance(x, DataSize) for x in leaves_in([*results, *sources]))
        is_watched = any(isinstance(x.op, Distinct) for x in results)
        if not results or has_data_size or is_watched:
            return
        ordered = sorted(sources, key=sources.__getitem__)
        op = Checkpoint(len(results), list(sources.values()).count(False))
        kept = dict(zip(results, as_tuple(op(*results, *ordered)), strict=True))
        self._results.update({x: kept[self._results[x]] for x in leaving})

    def _sources(self, begin: Node, end: Node) -> list[Node]:
        """The earlier nodes that a region reads."""
        pending = [*_between(begin, end), end]
        found: list[Node] = []
        seen = set(pending)
        while pending:
            for node in pending.pop().all_input_nodes:
                if node not in seen:
                    seen.add(node)
                    (pending if node in self._ended else found).append(node)
        return found

    def _carried_key(self, results: Sequence[Value], step: _Region) -> list[Value]:
        """If a loop draws random numbers, one more state: its slot, its first value and its next."""
        seed = self._loop_seed(self._depth + 1)
        if not any(seed in x.inputs for x in nodes_behind(results, step.outside)):
            return []
        return [seed, self.random_key(), random.split(seed, next(self._streams))]

    def _loop_seed(self, depth: int) -> Value:
        return Incoming(f"seed {depth}", Type((), INT64))()

    def _values(self, node: Node, *also: type) -> list[Any]:
        found = (x.value if isinstance(x, Carried) else x for x in tree_leaves(self._results[node]))
        return [x for x in found if isinstance(x, (Value, *also))]


def _close(
    ends: Sequence[_Region], results: Sequence[Sequence[Value]], parameters: Sequence[Value]
) -> Closure:
    first, second = ends
    outer_sizes = first.outer_sizes | second.outer_sizes
    return close_over(results, parameters, first.outside | second.outside, outer_sizes)


def _floats(values: Iterable[Any]) -> list[Value]:
    return [x for x in values if isinstance(x, Value) and x.dtype in FLOATS]


def _is_checkpoint(begin: Node) -> bool:
    return any(x.target is torch.ops.opweld.end_checkpoint.default for x in begin.users)


def _between(begin: Node, end: Node) -> Iterator[Node]:
    node = begin
    while (node := node.next) is not end:
        yield node
