"""A buffer that one kernel alone uses has room for one tile."""

import re

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_same

import opweld


def two_layers(x, first, second):
    y = F.conv2d(x, first, padding=1).relu()
    return F.conv2d(y, second, padding=1).relu()


@pytest.mark.parametrize(("images", "side"), [(33, 32), (301, 7)])
def test_a_convolution_keeps_only_the_pixels_of_its_own_images(images, side):
    torch.manual_seed(0)
    x = torch.randn(images, 32, side, side).contiguous(memory_format=torch.channels_last)
    weights = [torch.randn(32, 32, 3, 3) / 17 for _ in range(2)]
    run = opweld.inference_model(two_layers, options=STRICT)
    for batch in (x, x[:-2]):
        assert_same(run(batch, *weights), two_layers(batch, *weights), 1e-4)
        products = re.findall(r"(\w+)\[.*\] = dot\(", run.graph("loops"))
        assert products
        assert all(name.startswith("p") for name in products)
