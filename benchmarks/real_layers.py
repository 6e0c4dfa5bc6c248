"""Layers whose shapes are drawn from those of published models, for sweep.py."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Scored, Workload, adamw

# A layer, and its input's shape for the size that varies.
Drawn = tuple[str, Callable[[], nn.Module], Callable[[int], tuple[int, ...]], int]
# Those of MiniLM, Whisper, BERT, ViT and GPT-2, and the towers of recommenders.
WIDTHS = 13, 64, 128, 256, 384, 512, 768, 1024
# Regression, digits, tags, ImageNet, and hidden layers.
OUTPUTS = 1, 2, 3, 9, 10, 17, 64, 100, 257, 384, 1000, 1536, 3072
# Sentences, ViT's patches, Whisper's frames, and batches.
ROWS = 8, 32, 50, 77, 128, 197, 512, 1500, 4096
# The channels and the side of the stages of ResNet and MobileNet.
STAGES = (16, 112), (24, 56), (64, 56), (96, 28), (128, 28), (256, 14), (320, 7), (512, 7)


class FirstResult(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


def head(draw: random.Random) -> Drawn:
    width, outputs = draw.choice(WIDTHS), draw.choice(OUTPUTS)
    make = partial(nn.Linear, width, outputs)
    return f"{width} to {outputs}", make, lambda n: (n, width), draw.choice(ROWS)


def convolution(draw: random.Random) -> Drawn:
    (channels, side), stride = draw.choice(STAGES), draw.choice((1, 1, 2))
    taps, groups = draw.choice(((1, 1), (3, 1), (3, channels), (5, channels)))

    def make() -> nn.Module:
        layer = nn.Conv2d(channels, channels, taps, stride, taps // 2, groups=groups, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(channels), nn.ReLU())

    name = f"{channels}x{side}x{side} taps {taps} stride {stride} groups {groups}"
    return name, make, lambda n: (n, channels, side, side), draw.choice((2, 4, 8))


def encoder(draw: random.Random) -> Drawn:
    width, heads = draw.choice(((64, 4), (128, 2), (256, 8), (384, 12), (512, 8)))
    make = partial(nn.TransformerEncoderLayer, width, heads, 4 * width, 0.0, batch_first=True)
    batch, tokens = draw.choice((1, 2, 4)), draw.choice(ROWS[:-2])
    return f"width {width} heads {heads} batch {batch}", make, lambda n: (batch, n, width), tokens


class Attending(nn.Module):
    def __init__(self, width: int, mask: str) -> None:
        super().__init__()
        self.gains, self.mask = nn.Parameter(torch.ones(3, 1, 1, 1, width)), mask

    def forward(self, x: Tensor) -> Tensor:
        position, settings = torch.arange(x.shape[-2], device=x.device), {}
        if self.mask == "causal":
            settings = {"is_causal": True}
        elif self.mask == "window":
            settings = {"attn_mask": (position[:, None] - position).abs() < 128}
        elif self.mask == "padding":
            settings = {"attn_mask": (position < 0.8 * len(position))[None]}
        return F.scaled_dot_product_attention(*(x * self.gains).unbind(), **settings)


def attention(draw: random.Random) -> Drawn:
    heads, width = draw.choice((2, 6, 12)), draw.choice((32, 64, 128))
    mask = draw.choice(("none", "causal", "window", "padding"))
    name, make = f"{heads} heads of {width}, mask {mask}", partial(Attending, width, mask)
    return name, make, lambda n: (3, 1, heads, n, width), draw.choice((*ROWS[:-1], 1024, 2048))


def recurrent(draw: random.Random) -> Drawn:
    kind, width = draw.choice((nn.LSTM, nn.GRU)), draw.choice((32, 50, 128, 256, 512))
    batch, steps = draw.choice((1, 8, 32)), draw.choice((20, 35, 100))
    name = f"{kind.__name__} width {width} batch {batch}"
    return name, lambda: FirstResult(kind(width, width)), lambda n: (n, batch, width), steps


def workload(drawn: Drawn, trains: bool, size: int) -> Workload:
    layer, x = drawn[1](), torch.randn(drawn[2](size))
    if not trains:
        return Workload(layer, (x,))
    with torch.no_grad():
        target = torch.randn_like(layer(x))
    return Workload(Scored(layer, F.mse_loss), (x, target), adamw)


def drawn_points(seed: int, count: int) -> Iterator[tuple[str, Callable[[int], Workload], int]]:
    """`count` points of each family, in the form of the sweep's."""
    draw = random.Random(seed)
    for family in (head, convolution, encoder, attention, recurrent):
        for _ in range(count):
            drawn, trains = family(draw), draw.random() < 0.5
            name = f"{family.__name__} {drawn[0]} size {drawn[3]}{', training' * trains}"
            yield name, partial(workload, drawn, trains), drawn[3]
