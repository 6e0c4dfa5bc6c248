"""Times shapes that suit PyTorch's library kernels, and what a causal mask saves.

Both engines run in one process and take turns, as in sweep.py.
"""

import statistics
from collections.abc import Callable
from functools import partial

import race
import torch
import torch.nn.functional as F
from sweep import measure, round_time
from torch import nn
from workloads import Calls, Scored, Workload, adamw


class Outputs(nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[0]


def lstm(steps: int) -> Workload:
    inputs = torch.randn(steps, 32, 64), torch.randn(steps, 32, 128)
    return Workload(Scored(Outputs(64, 128, 2), F.mse_loss), inputs, adamw)


def few_outputs(rows: int) -> Workload:
    return Workload(nn.Linear(256, 3), (torch.randn(rows, 256),))


def attention(tokens: int, is_causal: bool = True) -> Workload:
    attend = partial(F.scaled_dot_product_attention, is_causal=is_causal)
    return Workload(Calls(attend), tuple(torch.randn(3, 1, 4, tokens, 64)))


def trained(layer: nn.Module, *shape: int) -> Workload:
    x = torch.randn(shape)
    network = nn.Sequential(
        nn.BatchNorm1d(shape[1]) if len(shape) == 3 else nn.BatchNorm2d(shape[1]), layer
    )
    return Workload(Scored(network, F.mse_loss), (x, torch.randn_like(layer(x))), adamw)


CASES: dict[str, tuple[Callable[[int], Workload], int]] = {
    "LSTM(64, 128, 2), training": (lstm, 100),
    "Linear(256, 3)": (few_outputs, 50_000),
    "causal attention": (attention, 4096),
    "depthwise convolution, training": (
        lambda n: trained(nn.Conv2d(96, 96, 3, groups=96), n, 96, 28, 28),
        16,
    ),
    "1x1 convolution, training": (lambda n: trained(nn.Conv2d(96, 24, 1), n, 96, 28, 28), 16),
    "strided 1-d convolution, training": (
        lambda n: trained(nn.Conv1d(32, 32, 3, 2), 4, 32, n),
        3199,
    ),
}


def main() -> None:
    for name, (make, size) in CASES.items():
        theirs, ours = measure(make, size, symbolic=False)
        print(
            f"{name:36} {theirs * 1e3:7.1f} ms {ours * 1e3:7.1f} ms {theirs / ours:5.2f}x",
            flush=True,
        )
    steps = [(race.opweld(x), x.inputs) for x in (attention(8192), attention(8192, False))]
    rounds = [[round_time(*step) for step in steps] for _ in range(2)]
    masked, plain = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"At 8192 tokens, causal attention takes {masked / plain:.2f} of the time without a mask."
    )


if __name__ == "__main__":
    main()
