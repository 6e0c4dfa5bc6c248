"""A trace works out equal sums of sizes once."""

import torch
from eager import assert_same
from torch.fx.experimental.sym_node import SymNode

import opweld
from opweld.pytorch import private
from opweld.pytorch.capture.size_arithmetic import remembered_for


def test_only_equal_operations_on_this_traces_known_sizes_share_a_result():
    ours, others, before = private.ShapeEnv(), private.ShapeEnv(), dict(vars(SymNode))
    n, foreign = (private.size_symbol(x, "n", size, 2) for x, size in ((ours, 5), (others, 7)))
    unknown = ours.create_unbacked_symint()
    with remembered_for(ours):
        assert (n * 3).node is (n * 3).node
        assert [x.node.hint for x in (n * 3, n * 4, n + 3, foreign * 3)] == [15, 20, 8, 21]
        assert (unknown * 3).node is not (unknown * 3).node
    assert dict(vars(SymNode)) == before


def test_a_size_from_inside_a_branch_or_a_shape_rule_serves_the_rest_of_the_trace():
    def function(x):
        y = torch.cond(x.sum() > 0, lambda: x * (x.shape[0] * 3), lambda: x - x.shape[0] * 3)
        return y.flatten() + torch.arange(x.shape[0] * 3)

    compiled = opweld.compile(function, options=opweld.Options(strict=True, dynamic=True))
    for x in torch.rand(4, 3), -torch.rand(7, 3):
        assert_same(compiled(x), function(x))
    assert compiled.report().compilations == 1
