"""A small graph with the two kinds of destination that a sum over edges can get wrong."""

import torch

WIDTH = 16


def graph(nodes, edges):
    """Node 0 is a hub whose edges span several chunks, and the last node has none."""
    pairs = torch.randint(nodes - 1, (2, edges))
    pairs[1, ::2] = 0
    return torch.randn(nodes, WIDTH), pairs, torch.randn(edges, WIDTH)
