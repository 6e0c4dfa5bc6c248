"""A chain of half-precision ops rounds where that can be seen, and nowhere else."""

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT

import opweld

LINKS = {
    "product": lambda x: x * x,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
}
each_link = pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def compiled(function, *inputs):
    return opweld.inference_model(function, options=STRICT)(*inputs)


def draw(dtype):
    return torch.randn(40, 96, generator=torch.Generator().manual_seed(0)).to(dtype)


@each_half
@each_link
def test_what_rounding_would_lose_reaches_the_next_op(link, dtype):
    x = draw(dtype)
    exact = link(x.double())
    near = exact.to(dtype)
    lost = compiled(lambda x, near: link(x) - near, x, near)
    assert lost.count_nonzero() > x.numel() // 2
    torch.testing.assert_close(lost.double(), exact - near, atol=2e-6, rtol=1e-2)


@each_half
@each_link
def test_a_comparison_and_a_jump_see_the_rounded_value(link, dtype):
    x = draw(dtype)
    y = compiled(link, x)
    same, whole = compiled(lambda x, y: (link(x) == y, link(x).floor()), x, y)
    assert same.all()
    assert torch.equal(whole, y.floor())


@each_half
@each_link
def test_a_returned_value_is_the_one_that_later_ops_read(link, dtype):
    def both(x):
        y = link(x)
        return y, y.float() * 2

    y, doubled = compiled(both, draw(dtype))
    assert torch.equal(doubled, y.float() * 2)


@each_half
def test_a_cast_that_the_model_asks_for_rounds(dtype):
    x = draw(torch.float32)
    y = compiled(torch.sigmoid, x)
    assert torch.equal(compiled(lambda x: x.sigmoid().to(dtype).float(), x), y.to(dtype).float())
