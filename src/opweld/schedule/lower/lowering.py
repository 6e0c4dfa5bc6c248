"""Turns a graph of primitives into stages, by pushing indices from consumers to producers."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence

import numpy as np

from opweld.ir.graph import (
    DataSize,
    Form,
    Graph,
    Node,
    Reader,
    Value,
    loops_over,
    nodes_behind,
    restart_loop_names,
)
from opweld.ir.loops import Call, ReadSize
from opweld.ir.scalar import Buffer, Expr, Fold, Load, Rewriter, Write, as_size, walk
from opweld.ir.sizes import Shape, Size, Variable
from opweld.ops.control.row_major import RowMajor
from opweld.ops.control.within import Within
from opweld.ops.primitives.indexing import ScatterReduce, SetRows
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.segments import Again, ScatterChunks, is_sorted
from opweld.ops.primitives.sources import Constant
from opweld.ops.primitives.views import Concat, broadcast_index
from opweld.schedule.lower.packing import Packer
from opweld.schedule.lower.storing import choose_stored
from opweld.schedule.lower.sum_order import Conventions, fold_stages
from opweld.schedule.machine import Machine
from opweld.schedule.reshaping import find_split, layout_from, memory_order, order_by
from opweld.schedule.stages import Span, Stage, Unit, places
from opweld.transforms.blocks import has_blocks


class Lowering:
    """`units` compute the graph, each after those that it reads."""

    def __init__(
        self,
        graph: Graph,
        updates: Mapping[int, int],
        constants: Collection[int],
        machine: Machine,
        scratch_limit: int | None,
    ) -> None:
        self.units: list[Unit] = []
        self.constants: dict[Buffer, np.ndarray] = {}
        self._stored: dict[Value, Buffer] = {}
        self._elements: dict[tuple[Value, Shape], Expr] = {}
        self._sizes_read: set[DataSize] = set()
        self._ends: dict[Value, Buffer] = {}
        self._buffers = 0
        edge_chunks = {
            node.inputs[2].shape[node.op.axis]: node.op.chunk
            for node in graph.nodes
            if isinstance(node.op, ScatterChunks)
        }
        self._agreed = Conventions(edge_chunks, has_blocks(graph))

        self.inputs = tuple(self._buffer_like(x) for x in graph.inputs)
        self._stored.update(zip(graph.inputs, self.inputs, strict=True))
        self._packer = Packer(machine, scratch_limit, {self.inputs[at] for at in constants})
        in_place = _scatters_in_place(graph, updates)
        own_stage = choose_stored(graph) - in_place
        sweeps = _sweeps(graph, edge_chunks)
        for node in graph.nodes:
            self._read_sizes(node)
            if isinstance(node.op, Constant):
                self._stored[node.outputs[0]] = buffer = self._buffer_like(node.outputs[0])
                self.constants[buffer] = np.ascontiguousarray(node.op.array)
            elif node.op.form in (Form.ROUTINE, Form.HOST, Form.CONTROL):
                reads = tuple(map(self._copy, node.inputs))
                writes = tuple(map(self._buffer_like, node.outputs))
                self._stored.update(zip(node.outputs, writes, strict=True))
                self.units.append(Call(node, reads, writes))
            elif node.outputs[0] in own_stage:
                first = len(self.units)
                self._stored[node.outputs[0]] = self._store(node)
                for stage in self.units[first:]:
                    if isinstance(stage, Stage) and any(x in edge_chunks for x in stage.extents):
                        stage.sweep = sweeps.get(node)

        self.outputs = tuple(
            self.inputs[updates[at]] if at in updates else self._copy(y)
            for at, y in enumerate(graph.outputs)
        )
        # A read of an input always means its old contents, so the inputs are overwritten last.
        commits = [
            self._commit(self.inputs[target], graph.outputs[at], graph.outputs[at] in in_place)
            for at, target in updates.items()
            if graph.outputs[at] is not graph.inputs[target] and 0 not in graph.inputs[target].shape
        ]
        self.units += commits

    def _buffer_like(self, value: Value) -> Buffer:
        self._buffers += 1
        return Buffer(f"b{self._buffers}", value.shape, value.dtype, is_sorted=is_sorted(value))

    def _element(self, value: Value, index: Shape) -> Expr:
        if value in self._stored:
            return Load(self._stored[value], index)
        if (value, index) not in self._elements:
            assert value.node
            expr = value.node.op.element(value.node, index, *self._readers(value.node))
            self._elements[value, index] = expr
        return self._elements[value, index]

    def _readers(self, node: Node) -> list[Reader]:
        return [functools.partial(self._element, x) for x in node.inputs]

    def _inlined(self, values: Sequence[Value]) -> tuple[Node, ...]:
        return tuple(nodes_behind(values, self._stored))

    def _store(self, node: Node) -> Buffer:
        buffer, nodes = self._buffer_like(node.outputs[0]), (*self._inlined(node.inputs), node)
        restart_loop_names()
        writes = node.op.writes(node, *self._readers(node))
        if isinstance(writes[0].value, Fold):
            stages = fold_stages(buffer, writes[0], nodes, self._packer, self._agreed)
            if not self._packer.machine.is_gpu:
                self._add_span(node, stages)
            self.units += stages
        else:
            if not isinstance(node.op, RowMajor):
                buffer.layout = _layout_for(writes, self._agreed.channels_last)
            for write in writes:
                stage = _plain_stage(buffer, write, nodes)
                stage.is_piece = isinstance(node.op, Concat)
                if write.combine and isinstance(node.op, ScatterChunks):
                    stage.apart = (
                        write.loops[sum(n != 1 for n in buffer.shape[: node.op.axis])],
                        node.op.chunk,
                    )
                self.units += self._packer.pack(stage)
        return buffer

    def _add_span(self, node: Node, stages: Sequence[Stage]) -> None:
        """For a fold along the last axis of a value that is marked `Within`, or down its rows."""
        x, is_product = node.inputs[-1], type(node.op) is Matmul
        chunked = [stage for stage in stages if stage.chunk is not None]
        if is_product and isinstance(x.op, Within) and chunked:
            stage = chunked[0]
            rows, columns = _terms(stage, x.shape[-2]), stage.axes.get(x.ndim, [])
            index = (*stage.index[1:-2], *(row.size for row in rows[:1]), 0)
        elif isinstance((x := node.inputs[0]).op, Within) and not chunked:
            if not is_product and node.op.attributes.get("axes") != (x.ndim - 1,):
                return
            stage = stages[-1]
            rows, columns = stage.axes.get(x.ndim - 2, []), _terms(stage, x.shape[-1])
            index = stage.index
        else:
            return
        if len(rows) == len(columns) == 1:
            for y in x.operands[1:]:
                self._ends[y] = self._ends.get(y) or self._copy(y)
            ends = (Load(self._ends[y], broadcast_index(index, y.shape)) for y in x.operands[1:])
            stage.span = Span(columns[0], rows[0], *ends)

    def _copy(self, value: Value, buffer: Buffer | None = None) -> Buffer:
        """A row-major buffer that holds `value`. `elide_copies` later drops a needless one."""
        buffer = buffer or self._buffer_like(value)
        restart_loop_names()
        loops, index = loops_over(value.shape)
        if 0 not in value.shape:
            write = Write(loops, index, self._element(value, index))
            self.units += self._packer.pack(_plain_stage(buffer, write, self._inlined([value])))
        return buffer

    def _commit(self, buffer: Buffer, value: Value, in_place: bool) -> Stage:
        """A stage that writes `value` over an input, and reads only finished buffers."""
        if in_place:
            assert value.node
            old = functools.partial(Load, buffer)
            _, index, source = value.operands
            listed = self._row_list(value)
            staged = (functools.partial(Load, x) for x in (self._copy(index), self._copy(source)))
            write = value.node.op.writes(value.node, old, *staged)[1]
            if listed is None:
                return _plain_stage(buffer, write, (value.node,))
            row = self._element(index, (write.loops[0].variable.size, *[0] * (index.ndim - 1)))
            place = (as_size(row), *write.index[1:])
            return Stage(buffer, write.loops, place, write.value, (value.node,), row_list=listed)
        finished = self._stored.get(value) if value.node else None
        if finished is None or finished.layout != buffer.layout:
            finished = self._copy(value)
        restart_loop_names()
        loops, at = loops_over(value.shape)
        return _plain_stage(buffer, Write(loops, at, Load(finished, at)), ())

    def _row_list(self, scatter: Value) -> Buffer | None:
        """The buffer that lists a scatter's rows one after another, if it knows them distinct."""
        op, index = scatter.op, scatter.operands[1]
        loops, position = loops_over(index.shape)
        if op != SetRows("set", 0) or len(loops) != 1 or index.shape[0] in (0, 1):
            return None
        row = self._element(index, position)
        is_list = isinstance(row, Load) and row.address == loops[0].variable.size
        return row.buffer if is_list and row.buffer not in self.inputs else None  # type: ignore[attr-defined]

    def _read_sizes(self, node: Node) -> None:
        for leaf in node.op.leaves:
            if isinstance(leaf, DataSize) and leaf not in self._sizes_read:
                self._sizes_read.add(leaf)
                self.units.append(ReadSize(leaf, (self._copy(leaf.value),)))


def _terms(stage: Stage, count: Size) -> list[Variable]:
    found = (loop.variable for fold in stage.folds for loop in fold.loops)
    return [variable for variable in dict.fromkeys(found) if variable.extent == count]


def _sweeps(graph: Graph, edge_counts: Container[Size]) -> dict[Node, int]:
    """The number of the sweep that each op on edges is in."""
    found: dict[Node, int] = {}
    for node in graph.nodes if edge_counts else ():
        on_edges = (x for x in node.inputs if any(n in edge_counts for n in x.shape))
        before = [found[x.node] for x in on_edges if x.node in found]
        if isinstance(node.op, Again) or before:
            found[node] = node.op.number if isinstance(node.op, Again) else max(before)
    return found


def _scatters_in_place(graph: Graph, updates: Mapping[int, int]) -> set[Value]:
    """Scatters into an input that only update it, so cost nothing for the rows left alone."""
    uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
    return {
        value
        for at, target in updates.items()
        if isinstance((value := graph.outputs[at]).op, ScatterReduce)
        and value.operands[0] is graph.inputs[target]
        and uses[value] == 1
    }


def _layout_for(writes: Sequence[Write], channels_last: bool) -> tuple[int, ...]:
    """Lays a buffer out like the data that fills most of it."""
    with_data = [write for write in writes if write.value.leaves] or writes
    main = max(reversed(with_data), key=lambda write: len(write.loops))
    ordered = memory_order(main.loops, walk([main.value]), channels_last)
    return layout_from(ordered, main.index)


def _plain_stage(buffer: Buffer, write: Write, nodes: tuple[Node, ...]) -> Stage:
    loops = order_by(write.loops, buffer.address(write.index))
    stage = Stage(buffer, tuple(loops), write.index, write.value, nodes, write.combine)
    while found := find_split(stage.loops, places(stage.exprs)):
        change = Rewriter(found[1])
        index, value = tuple(map(change.size, stage.index)), change.expr(stage.value)
        stage = dataclasses.replace(stage, loops=tuple(found[0]), index=index, value=value)
    return stage
