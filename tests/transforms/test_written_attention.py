"""Attention that a model writes out runs as one op, with eager's results."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_like_eager, observe
from threadpoolctl import threadpool_limits
from torch.utils.checkpoint import checkpoint

import opweld


def future(scores):
    rows, columns = scores.shape[-2:]
    return torch.arange(columns) > torch.arange(rows)[:, None]


def plain(q, k, v, bias):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def filled(value):
    def function(q, k, v, bias):
        scores = q @ k.mT * 0.25
        return scores.masked_fill(future(scores), value).softmax(-1) @ v

    return function


causal, large_fill = filled(-math.inf), filled(-1e9)


def added(q, k, v, bias):
    scores = q @ k.mT
    return (future(scores).to(q.dtype) * torch.finfo(q.dtype).min + scores).softmax(-1) @ v


def biased(q, k, v, bias):
    scores = 5 * torch.tanh(q @ k.mT * v[..., :1, :1] / 5) - bias + v.mT[..., :1, :]
    return torch.where(~future(scores), scores, -math.inf).softmax(-1) @ v


def slight_fill(q, k, v, bias):
    """The fill is too near the scores to hide anything."""
    scores = q @ k.mT * 1000
    return scores.masked_fill(future(scores), -900).div(1000).softmax(-1) @ v


def with_einsum(q, k, v, bias):
    scores = torch.einsum("bjd,bihd->bhij", k[:, 0], q.transpose(1, 2))
    return torch.einsum("bhij,bhjd->bihd", (scores + bias).softmax(-1), v)


def with_merged_heads(q, k, v, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])
    scores = scores.masked_fill(future(scores), -1e4).flatten(0, 1)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def checkpointed(q, k, v, bias):
    def region(q, turned, v):
        return (q @ turned).softmax(-1) @ v

    return checkpoint(region, q, (2 * k).mT, v, use_reentrant=False)


def inputs(rows, columns, dtype=torch.float32):
    torch.manual_seed(0)
    heads = (torch.randn(2, 3, n, 16, dtype=dtype) for n in (rows, columns, columns))
    return *(x.requires_grad_() for x in heads), torch.randn(3, rows, columns, dtype=dtype)


def is_fused(function, given):
    run = opweld.inference_model(function, options=STRICT)
    run(*given)
    return "written_attention" in run.graph("captured").op_names()


FORMS = plain, causal, large_fill, added, biased, slight_fill, with_einsum, with_merged_heads


@pytest.mark.parametrize("form", [*FORMS, checkpointed])
def test_results_and_gradients_match(form):
    assert is_fused(form, inputs(9, 7))
    assert_like_eager(form, inputs(384, 320, torch.float64), inputs(30, 33, torch.float64))


@pytest.mark.parametrize("form", [causal, large_fill, added])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_what_is_not_finite_spreads_as_in_eager(form, poison):
    def weighed(q, k, v, seed):
        return form(q, k, v, None) * seed

    compiled = opweld.compile(weighed, options=STRICT)
    for position, row in [(0, 5), (1, 500), (2, 500), (3, 5)]:
        given = [x.detach() for x in (*inputs(512, 512)[:3], torch.randn(2, 3, 512, 16))]
        given[position][0, 1, row, 3] = poison
        given = [x.requires_grad_() for x in given]
        expected = observe(None, weighed, copy.deepcopy(given))
        for ours, theirs in zip(observe(None, compiled, given), expected, strict=True):
            assert torch.equal(ours.isfinite(), theirs.isfinite()), position


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_a_query_that_sees_no_key_gives_what_eager_gives(fill):
    def function(q, k, v, bias):
        hidden = future(bias) | (torch.arange(bias.shape[1]) == 200)[:, None]
        return (q @ k.mT / 4).masked_fill(hidden, fill).softmax(-1) @ v

    found = observe(None, opweld.compile(function, options=STRICT), inputs(400, 400))
    expected = observe(None, function, inputs(400, 400))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_dropout_drops_the_same_weights_in_both_passes():
    def function(q, k, v, bias):
        return F.dropout(causal_weights(q, k), 0.25) @ v

    def causal_weights(q, k):
        scores = q @ k.mT / 4
        return scores.masked_fill(future(scores), -math.inf).softmax(-1)

    q, k, _, bias = inputs(300, 300)
    v = torch.eye(300).repeat(2, 3, 1, 1).requires_grad_()
    assert is_fused(function, (q, k, v, bias))
    result, weights = opweld.compile(function, options=STRICT)(q, k, v, bias), causal_weights(q, k)
    expected = weights * (result != 0) / 0.75 @ v
    assert (result != 0)[weights != 0].float().mean() == pytest.approx(0.75, abs=0.01)
    found, wanted = (
        torch.autograd.grad(y, (q, k, v), bias.expand_as(y)) for y in (result, expected)
    )
    torch.testing.assert_close((result, *found), (expected, *wanted), rtol=1e-4, atol=1e-4)


def test_second_gradients_match():
    def curvature(function):
        *given, bias = inputs(300, 260, torch.float64)
        loss = function(*given, bias).square().sum()
        slopes = torch.autograd.grad(loss, given, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in slopes), given)

    torch.testing.assert_close(curvature(opweld.compile(biased, options=STRICT)), curvature(biased))


def returns_weights(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def over_queries(q, k, v, bias):
    return (q @ k.mT).softmax(-2) @ v


def weights_on_the_right(q, k, v, bias):
    return v.mT @ (q @ k.mT).softmax(-1)


def not_monotonic(q, k, v, bias):
    return (bias / (q @ k.mT).abs().add(1)).softmax(-1) @ v


@pytest.mark.parametrize(
    "form", [returns_weights, over_queries, weights_on_the_right, not_monotonic]
)
def test_other_forms_stay_as_written(form):
    assert not is_fused(form, inputs(20, 20))
    assert_like_eager(form, inputs(20, 20))


def test_a_learnt_table_is_fused_only_for_inference():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.randn(3, 20, 20))

        def forward(self, q, k, v):
            return biased(q, k, v, self.bias).sum()

    given = [x.detach() for x in inputs(20, 20)[:3]]
    step = opweld.training_model(Model(), options=STRICT)
    step(*given)
    assert "written_attention" not in step.graph("captured").op_names()
    assert is_fused(Model(), given)


def test_multihead_attention_is_fused_when_its_weights_go_unused():
    class Model(torch.nn.MultiheadAttention):
        def forward(self, x, padding):
            return super().forward(x, x, x, key_padding_mask=padding)[0]

    model = Model(32, 2, batch_first=True)
    given = torch.randn(2, 300, 32), torch.arange(300) > torch.tensor([[299], [70]])
    assert is_fused(model, given)
    assert_like_eager(model.double(), (given[0].double(), given[1]))


@pytest.mark.parametrize("form", [causal, added])
def test_a_training_step_holds_no_square(form):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return form(*super().forward(x).chunk(3, -1), None).square().mean()

    step, length = opweld.training_model(Model(8, 48), options=STRICT), 4096
    step(torch.randn(1, 2, length, 8))
    assert "written_attention" in step.graph("captured").op_names()
    shapes = re.findall(r": \w+\[([\d, ]+)\]", str(step.graph("loops")))
    assert max(math.prod(map(int, x.split(","))) for x in shapes) <= length * length // 4


@pytest.mark.parametrize(("rows", "columns"), [(60, 70), (700, 900)])
def test_gradients_have_the_same_bits_at_symbolic_sizes_and_any_thread_count(rows, columns):
    def gradients(dynamic, threads):
        options = opweld.Options(strict=True, dynamic=dynamic)
        with threadpool_limits(threads):
            return observe(None, opweld.compile(large_fill, options=options), inputs(rows, columns))

    first = gradients(False, 2)
    for other in (gradients(True, 2), gradients(False, 5)):
        torch.testing.assert_close(other, first, rtol=0, atol=0)
