"""Runs every row of the op table."""

import numpy as np
import pytest
from op_table import all_rows, inputs_in

from opweld import testing
from opweld.ops.math.formulas import FORMULAS
from opweld.ops.primitives.pointwise import TABLE
from opweld.runtime.building import interpret
from opweld.transforms.decomposition import to_prim
from opweld.transforms.serialization import from_json, op_classes, to_json
from opweld.transforms.tracing import trace, vjp

ROWS = all_rows()
DIFFERENTIABLE = [row for row in ROWS if row.order]


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


@each(ROWS)
def test_compiled_op_matches_its_reference(row):
    has_floats = any(np.asarray(x).dtype == np.float64 for x in row.inputs)
    for dtype in row.dtypes if has_floats else row.dtypes[:1]:
        testing.check_reference(row.function, *inputs_in(row, dtype), reference=row.reference)


@each(ROWS)
def test_op_matches_its_decomposition(row):
    testing.check_decomposition(row.function, *row.inputs, backward=row.order > 0)


@each(DIFFERENTIABLE)
def test_gradient_matches_finite_differences(row):
    testing.check_gradients(row.function, *row.inputs, order=row.order)


@each(DIFFERENTIABLE)
def test_compiled_gradient_matches_its_reference(row):
    testing.check_devices(row.function, *inputs_in(row, row.dtypes[0]))


@each(ROWS)
def test_op_survives_json(row):
    graph = trace(row.function, *row.inputs)
    for saved in (graph, to_prim(graph)):
        loaded = from_json(to_json(saved))
        expected = interpret(saved)(*row.inputs)
        testing.assert_close(interpret(loaded)(*row.inputs), expected)
        assert from_json(to_json(loaded)).op_names() == loaded.op_names()


def test_every_op_has_a_row():
    graphs = [trace(row.function, *row.inputs) for row in ROWS]
    graphs += [vjp(graph) for graph, row in zip(graphs, ROWS, strict=True) if row.order]
    used = [node.op for graph in graphs for node in (*graph.nodes, *to_prim(graph).nodes)]
    assert set(op_classes()) - {type(op).__name__ for op in used} == set()
    assert set(FORMULAS) - {op.name for op in used} == set()
    assert set(TABLE) - {op.name for op in used} == set()
