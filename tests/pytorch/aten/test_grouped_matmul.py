import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_like_eager, assert_same

import opweld


def batch(*counts):
    x, weights = torch.randn(sum(counts), 16), torch.randn(len(counts), 16, 8)
    return x.requires_grad_(), weights.requires_grad_(), torch.tensor(counts).cumsum(0).int()


def grouped(x, weights, stops):
    return F.grouped_mm(x, weights, offs=stops)


def test_groups_of_any_length_match_with_their_gradients():
    torch.manual_seed(0)
    assert_like_eager(grouped, batch(64, 0, 132, 4), batch(4, 200, 0, 68))


def test_an_infinity_stays_in_its_group():
    x, weights, stops = batch(4, 4)
    with torch.no_grad():
        x[0] = weights[0] = torch.inf
    result = opweld.compile(grouped, options=STRICT)(x, weights, stops)
    result[4:].sum().backward()
    assert_same(result[4:], x[4:] @ weights[1])
    assert weights.grad[1].isfinite().all() and x.grad[4:].isfinite().all()


def test_offsets_that_fall_are_refused():
    x, weights, stops = batch(4, 4)
    with pytest.raises(
        opweld.IndexOutOfRange, match="grouped_matmul needs offsets that never fall"
    ):
        opweld.inference_model(grouped, options=STRICT)(x, weights, stops.flip(0))
