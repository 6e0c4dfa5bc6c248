"""Convolutions and the norms around them keep a pixel's channels together."""

import re

import pytest
import torch
from eager import STRICT, assert_like_eager, assert_same
from torch import nn

import opweld


def loops_of(model, x):
    run = opweld.inference_model(model, options=STRICT)
    assert_same(run(x), model(x).detach())
    return run.graph("loops")


@pytest.mark.parametrize("groups", [1, 32])
def test_a_bias_and_an_activation_take_the_sums_from_their_registers(groups):
    model = nn.Sequential(nn.Conv2d(32, 32, 3, groups=groups), nn.ReLU())
    x = torch.randn(8, 32, 18, 19).contiguous(memory_format=torch.channels_last)
    assert re.search(r"= maximum\((dot|sum)\(", loops_of(model, x))


def test_narrow_groups_write_whole_pixels():
    model = nn.Sequential(nn.Conv2d(32, 32, 3, groups=8, bias=False), nn.Conv2d(32, 16, 1))
    x = torch.randn(4, 10, 11, 32).permute(0, 3, 1, 2).requires_grad_()
    assert re.search(r"float32\[\d+, 8, 4\]", loops_of(model, x.detach()))
    assert_like_eager(model, [x])


@pytest.mark.parametrize("affine", ["", "weight", "bias", "weight bias"])
@pytest.mark.parametrize("image", [(7,), (5, 6), (3, 4, 2)])
def test_an_instance_norm_keeps_its_samples_apart(affine, image):
    def norm(x, *given):
        return nn.functional.instance_norm(x, **dict(zip(affine.split(), given, strict=True)))

    def batch(count):
        shapes = (count, 4, *image), *[(4,)] * len(affine.split())
        return [torch.randn(shape, requires_grad=True) for shape in shapes]

    run = assert_like_eager(norm, batch(3), batch(1), batch(2), batch(5))
    assert "instance_norm" in run.graph("captured").op_names()


def test_an_instance_norm_still_tracks_its_statistics():
    model = nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    assert_like_eager(model, *([torch.randn(3, 4, 5, 6, requires_grad=True)] for _ in range(2)))
