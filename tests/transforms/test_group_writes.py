"""Loops that fill a result group by group work on each group's own rows."""

import itertools

import pytest
import torch
from eager import STRICT, assert_like_eager, python_calls
from torch import nn

import opweld

ROWS, WIDTH, GROUPS = 50, 16, 5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Groups(nn.Module):
    def __init__(self, count=GROUPS):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))


class ByMasks(Groups):
    def forward(self, x, masks):
        y = x.sin()
        for mask, layer in zip(masks, self.layers, strict=True):
            y[mask] = layer(x[mask])
        return y


class BySpans(Groups):
    def forward(self, x, bounds):
        y = x.sin()
        for (start, stop), layer in zip(itertools.pairwise(bounds), self.layers, strict=True):
            y[start:stop] = layer(x[start:stop])
        return y


class ByLevels(Groups):
    """Each round reads what the earlier ones wrote."""

    def forward(self, x, masks):
        y = x.sin()
        for mask, layer in zip(masks, self.layers, strict=True):
            y[mask] = layer(y[mask]).tanh()
        return y


def rows(count=ROWS):
    return torch.randn(count, WIDTH, requires_grad=True)


@pytest.mark.parametrize("model", [ByMasks, ByLevels])
def test_masks_may_overlap_or_be_empty(model):
    apart = torch.randint(GROUPS + 1, (ROWS,)) == torch.arange(GROUPS)[:, None]
    masks = apart, torch.rand(GROUPS, ROWS) < 0.5, torch.zeros_like(apart), torch.ones_like(apart)
    assert_like_eager(model(), *((rows(), x) for x in masks))


def test_spans_may_overlap_be_empty_or_count_from_the_end():
    bounds = [0, 7, 7, 30, 41, 50], [3, 40, 9, 20, 5, 99], [-9, -2, 4, -30, -99, 2], [0] * 6
    compiled = assert_like_eager(BySpans(), *((rows(), torch.tensor(x)) for x in bounds))
    assert len(compiled.report().causes) == 1


def test_a_window_that_ends_before_its_start_is_empty():
    def function(x, start):
        y, at = x.sin(), start.item()
        y[at : at - 1] = 5.0
        return y

    assert_like_eager(function, (rows(), torch.tensor(4)))


def test_a_row_that_is_written_twice_keeps_the_last():
    def function(x, index, source):
        return x.cos().index_put((index,), source)

    inputs = torch.randn(9, WIDTH), torch.tensor([1, 4, 1, 8, 4, 1]), torch.randn(6, WIDTH)
    found = opweld.inference_model(function, options=STRICT)(*inputs)
    assert torch.equal(found[[1, 4, 8]], inputs[2][[5, 4, 3]])
    torch.testing.assert_close(found[0], inputs[0][0].cos())


def step_of(count):
    network = nn.ModuleList([BySpans(count), BySpans(count)])
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    step = opweld.training_model(
        lambda x, bounds: network[1](network[0](x, bounds), bounds).square().mean(),
        optimizer,
        options=STRICT,
    )
    batch = rows(1000).detach(), torch.linspace(0, 1000, count + 1).long()
    for _ in range(8):
        step(*batch)
    return step.graph("loops").count(f"float32[1000, {WIDTH}]"), python_calls(lambda: step(*batch))


def test_more_groups_add_no_pass_over_all_rows_and_no_return_to_python():
    assert step_of(7) == step_of(4)
