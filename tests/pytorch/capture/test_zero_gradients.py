"""An operand of which nothing is read gets a gradient of zeros. An optimizer would skip a None."""

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_like_eager, assert_trains_like_eager

import opweld

NONE = torch.zeros(0, dtype=torch.long)
ROWS = NONE[:, None].expand(0, 4)
CASES = {
    "gather": lambda x, y: x.gather(0, ROWS),
    "take_along_dim": lambda x, y: x.take_along_dim(ROWS, 0),
    "take": lambda x, y: x.take(NONE),
    "index_select": lambda x, y: x.index_select(0, NONE),
    "subscript": lambda x, y: x[NONE, NONE],
    "scatter": lambda x, y: x.scatter(0, ROWS, y[:0]),
    "scatter_add": lambda x, y: x.scatter_add(0, ROWS, y[:0]),
    "scatter_max": lambda x, y: x.scatter_reduce(0, ROWS, y[:0], "amax"),
    "scatter_mean": lambda x, y: x.scatter_reduce(0, ROWS, y[:0], "mean", include_self=False),
    "index_add": lambda x, y: x.index_add(0, NONE, y[:0]),
    "index_copy": lambda x, y: x.index_copy(0, NONE, y[:0]),
    "index_put": lambda x, y: x.index_put((NONE,), y[:0], accumulate=True),
    "index_fill": lambda x, y: x.index_fill(0, NONE, y[0, 0]),
    "put": lambda x, y: x.put(NONE, y[0, :0]),
    "diagonal": lambda x, y: x.diagonal(9),
    "diagonal_scatter": lambda x, y: x.diagonal_scatter(y[0, :0], 9),
    "slice_scatter": lambda x, y: x.slice_scatter(y[:0], 0, 2, 2),
    "masked_scatter": lambda x, y: x[:0].masked_scatter(ROWS > 0, y),
    "cat": lambda x, y: torch.cat([x, y[:0]]),
    "cat_of_a_flat_nothing": lambda x, y: torch.cat([x, y[0, :0]]),
    "part_of_cat": lambda x, y: torch.cat([x, y])[:3] * 2,
    "part_of_stack": lambda x, y: torch.stack([x, y])[1] * 2,
    "also_detached": lambda x, y: torch.stack([x, y])[0] * y.detach(),
    "also_compared": lambda x, y: torch.stack([x, y])[0] * (y > 0),
    "overwritten": lambda x, y: x.slice_scatter(y, 0),
    "copied_over": lambda x, y: x.clone().copy_(y),
    "cropped_away": lambda x, y: F.pad(x, (0, 0, 2, -4)) + y[0],
    "pad": lambda x, y: F.pad(x[:0], (0, 0, 1, 1)),
    "repeat": lambda x, y: x.repeat(0, 1),
    "repeat_interleave": lambda x, y: x.repeat_interleave(0, 0),
    "roll": lambda x, y: x[:0].roll(1, 0),
    "matmul": lambda x, y: x[:, :0] @ y[:0],
    "einsum": lambda x, y: torch.einsum("ik,kj->ij", x[:, :0], y[:0]),
    "conv": lambda x, y: F.conv1d(x[:0, :, None], y[..., None], y[0]),
    "embedding": lambda x, y: F.embedding(NONE, x),
    "bag": lambda x, y: F.embedding_bag(NONE, x, torch.zeros(2, dtype=torch.long)),
    "bag_max": lambda x, y: F.embedding_bag(NONE, x, torch.zeros(2, dtype=torch.long), mode="max"),
    "layer_norm": lambda x, y: F.layer_norm(x[:0], (4,), y[0], y[1]),
    "softmax": lambda x, y: x[:0].softmax(0),
    "cumsum": lambda x, y: x[:0].cumsum(0),
    "prod": lambda x, y: x[:0].prod(0),
    "topk": lambda x, y: x.topk(0)[0],
    "sort": lambda x, y: x[:0].sort(0)[0],
    "loss": lambda x, y: F.cross_entropy(x[:0], NONE, reduction="sum"),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None, :0], y[None], y[None]),
}


@pytest.mark.parametrize("name", CASES)
def test_each_operand_gets_the_gradient_that_eager_gives(name):
    assert_like_eager(CASES[name], [torch.randn(4, 4, requires_grad=True) for _ in range(2)])


def test_only_the_result_that_reaches_an_operand_gives_it_zeros():
    run = opweld.compile(lambda x, y: (torch.stack([x, y])[0].exp(), x.sin()), options=STRICT)
    x, y = (torch.randn(4, requires_grad=True) for _ in range(2))
    run(x, y)[1].sum().backward()
    assert y.grad is None
    run(x, y)[0].sum().backward()
    assert torch.equal(y.grad, torch.zeros(4))


def test_a_result_gives_zeros_to_an_operand_that_another_result_reads():
    run = opweld.compile(lambda x, y: (torch.stack([x, y])[0].exp(), y.sin()), options=STRICT)
    x, y = (torch.randn(4, requires_grad=True) for _ in range(2))
    run(x, y)[0].sum().backward()
    assert torch.equal(y.grad, torch.zeros(4))


def test_a_result_that_drops_an_operand_gets_the_gradient_of_a_later_one():
    def chain(x, y):
        hidden = torch.stack([x.exp(), y])[0].sin()
        return hidden, hidden * 3

    x, y = (torch.randn(4, requires_grad=True) for _ in range(2))
    hidden, last = opweld.compile(chain, options=STRICT)(x, y)
    hidden.retain_grad()
    last.sum().backward()
    assert torch.equal(hidden.grad, torch.full([4], 3.0))
    assert torch.equal(y.grad, torch.zeros(4))


def test_a_sparse_lookup_of_no_rows_has_a_sparse_gradient():
    table = torch.randn(4, 4, requires_grad=True)
    run = opweld.compile(lambda ids: F.embedding(ids, table, sparse=True).sum(), options=STRICT)
    run(NONE).backward()
    assert table.grad.is_sparse
    assert not table.grad.to_dense().any()


def test_weights_decay_in_a_step_on_a_graph_without_edges():
    class Model(torch.nn.Linear):
        def forward(self, x, index):
            messages = super().forward(x).gather(0, index)
            return x.scatter_add(0, index, messages).square().mean()

    batches = [(torch.randn(5, 4), index) for index in (torch.randint(5, (6, 4)), ROWS)]
    assert_trains_like_eager(
        Model(4, 4), lambda x: torch.optim.SGD(x.parameters(), 0.1, 0.9, weight_decay=0.1), batches
    )
