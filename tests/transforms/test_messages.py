"""Messages without a matmul are computed where they are summed, however they are spelled."""

import pytest
import torch
from eager import STRICT, assert_like_eager, assert_same
from torch import nn

import opweld

NODES, WIDTH = 30, 64


def rotated(u, v, w):
    return torch.cat([u * w[:, :1] - v * w[:, 1:], u * w[:, 1:] + v * w[:, :1]], 1)


def gated(u, v):
    return u * v.sigmoid()


# From the rows of an edge's two ends, and its two weights.
MESSAGES = {
    "merged heads": lambda a, b, w: (a.view(-1, 2, 32) * w[:, :, None]).flatten(1),
    "repeated weights": lambda a, b, w: a * w.repeat_interleave(32, 1),
    "mixture": lambda a, b, w: (a.view(-1, 2, 32) * w[:, :, None]).mean(1),
    "outer product": lambda a, b, w: a[:, None] * w[:, :, None],
    "concatenation": lambda a, b, w: torch.cat([a, b - a, w], 1) * w[:, :1],
    "stack": lambda a, b, w: torch.stack([a * w[:, :1], b * w[:, 1:]], 1),
    "chunks": lambda a, b, w: gated(*(a + b).chunk(2, 1)),
    "rotation": lambda a, b, w: rotated(*a.chunk(2, 1), w),
}


class Layer(nn.Module):
    def __init__(self, message, kind="sum"):
        super().__init__()
        torch.manual_seed(0)
        self.message, self.kind, self.x = message, kind, nn.Parameter(torch.randn(NODES, WIDTH))

    def forward(self, pairs, weights):
        x = self.x.tanh()
        messages = self.message(x[pairs[0]], x[pairs[1]], weights)
        index = pairs[1].view(-1, *[1] * (messages.ndim - 1)).expand_as(messages)
        base = x[:, :1].view(-1, *[1] * (messages.ndim - 1)).expand(-1, *messages.shape[1:])
        y = base.scatter_reduce(0, index, messages / 16, self.kind)
        return y, y.square().mean()


def edges(count):
    """Node 0 is a hub, and the last node has no edges."""
    pairs = torch.randint(NODES - 1, (2, count))
    pairs[1, ::2] = 0
    return pairs, torch.rand(count, 2)


@pytest.mark.parametrize("name", MESSAGES)
def test_results_and_gradients_match(name):
    assert_like_eager(Layer(MESSAGES[name]), edges(5000), edges(70))


def test_the_pieces_of_a_maximum_match():
    assert_like_eager(Layer(MESSAGES["concatenation"], "amax"), edges(3000))


def test_a_piece_of_one_number_matches():
    assert_like_eager(Layer(lambda a, b, w: torch.cat([a * b, w[:, :1]], 1)), edges(3000))


@pytest.mark.parametrize("name", MESSAGES)
def test_a_step_keeps_no_row_for_each_edge(name):
    step, count = opweld.training_model(Layer(MESSAGES[name]), options=STRICT), 100_000
    step(*edges(count))
    assert step.report().scratch_bytes < count * WIDTH * 4 / 2


def test_a_gated_message_that_one_sum_reads_is_never_stored():
    def gated(keys, queries, values, scales, pairs):
        gate = (keys[pairs[0]] + queries[pairs[1]]).sigmoid()
        return torch.zeros_like(keys).index_add(
            0, pairs[1], gate * values[pairs[0]] * scales[pairs[0]]
        )

    inputs = *torch.randn(4, 500, 64), torch.randint(500, (2, 5000))
    run = opweld.inference_model(gated, options=STRICT)
    assert_same(run(*inputs), gated(*inputs))
    assert run.report().scratch_bytes < 5000 * 64 * 4 / 2
