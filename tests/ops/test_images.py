"""Convolution, pooling, padding and interpolation against eager PyTorch."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_like_eager, assert_same, assert_trains_like_eager, observe
from torch import nn

import opweld
from opweld import ops


def noise(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).requires_grad_()


def assert_each_like_eager(*cases):
    """Compiles the cases together. Each is a function, then its arguments."""

    def together(arguments):
        return [case[0](*own) for case, own in zip(cases, arguments, strict=True)]

    def fresh():
        return ([[x.detach().clone().requires_grad_() for x in case[1:]] for case in cases],)

    actual = observe(together, opweld.compile(together, options=STRICT), fresh())
    expected = observe(together, together, fresh())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_convolutions():
    x = noise(2, 4, 7, 6)
    assert_each_like_eager(
        (partial(F.conv2d, stride=(2, 3), padding=(1, 2)), x, noise(19, 4, 3, 4), noise(19)),
        (partial(F.conv2d, stride=2), x, noise(5, 4, 1, 1)),
        (partial(F.conv2d, padding="same", dilation=(2, 1), groups=2), x, noise(6, 2, 3, 3)),
        (partial(F.conv2d, stride=2, padding=1, groups=4), x, noise(8, 1, 3, 3), noise(8)),
        (F.conv2d, noise(4, 3, 3), noise(2, 4, 3, 3)),
        (partial(F.conv1d, stride=2, padding=5, dilation=2), noise(1, 1, 9), noise(3, 1, 3)),
        (partial(F.conv3d, stride=(1, 2, 2)), noise(2, 2, 3, 4, 5), noise(3, 2, 2, 2, 2)),
        (F.conv1d, noise(0, 2, 4), noise(3, 2, 2)),
        (F.conv_tbc, noise(5, 2, 3), noise(2, 3, 4), noise(4)),
        (lambda x, g: torch.nn.grad.conv1d_weight(x, (3, 7, 2), g, 2), x[0], noise(4, 3, 3)),
    )


def test_transposed_convolutions():
    x, transposed = noise(2, 4, 3, 4), F.conv_transpose2d
    assert_each_like_eager(
        (partial(transposed, stride=2, padding=1), x, noise(4, 3, 4, 4), noise(3)),
        (partial(transposed, stride=(3, 1), output_padding=(2, 0), groups=4), x, noise(4, 1, 2, 2)),
        (partial(F.conv_transpose1d, dilation=3, output_padding=2), x[0], noise(3, 2, 2)),
    )


def test_every_phase_of_the_input_gradient():
    """The interpreter runs the decomposition, which is quick enough to try all small settings."""
    for taps, stride, dilation, padding, size in itertools.product(
        (1, 2, 3, 4), (1, 2, 3, 4), (1, 2, 3), (0, 1, 3), (1, 4)
    ):
        if (size - 1) * stride + (taps - 1) * dilation < 2 * padding:
            continue
        options = {"stride": stride, "dilation": dilation, "padding": padding}
        x, weight = noise(1, 2, size).detach(), noise(2, 2, taps).detach()
        graph = opweld.trace(partial(ops.conv_transpose, **options), x.numpy(), weight.numpy())
        actual = opweld.interpret(opweld.to_prim(graph))(x.numpy(), weight.numpy())
        expected = F.conv_transpose1d(x, weight, **options)
        np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=f"{taps} {options}")


def test_max_pooling_breaks_ties_and_passes_nan_as_pytorch_does():
    x = noise(2, 3, 7, 6).detach().round()
    x[0, 0, 1:3, 1:3], x[0, 1], x[1, 0, :3] = math.nan, -math.inf, math.inf
    indexed = {"return_indices": True}
    assert_each_like_eager(
        (partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, **indexed), x),
        (partial(F.max_pool2d, kernel_size=2, dilation=(2, 1), ceil_mode=True, **indexed), x),
        (partial(F.max_pool1d, kernel_size=2, stride=3, padding=1, ceil_mode=True), x[1]),
        (partial(F.max_pool3d, kernel_size=2, stride=1, **indexed), x),
        (partial(F.adaptive_max_pool2d, output_size=(3, 4), **indexed), x),
        (partial(F.adaptive_max_pool2d, output_size=1, **indexed), x),
    )


def test_average_pooling():
    x, pool = noise(2, 3, 7, 6), partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1)
    assert_each_like_eager(
        (partial(pool, ceil_mode=True), x),
        (partial(pool, ceil_mode=True, count_include_pad=False), x),
        (partial(F.avg_pool3d, kernel_size=2, divisor_override=5), x),
        (partial(F.adaptive_avg_pool2d, output_size=(2, 8)), x),
        (partial(F.adaptive_avg_pool1d, output_size=3), x[0]),
    )


def test_padding_and_patches():
    x, patches = noise(2, 2, 4, 5), {"kernel_size": (2, 3), "stride": (1, 2), "padding": 1}
    modes = "constant", "reflect", "replicate", "circular"
    assert_each_like_eager(
        *((partial(F.pad, pad=(2, -1, 1, 3), mode=mode), x) for mode in modes),
        (partial(F.pad, pad=(1, 1), value=-math.inf), x),
        (partial(F.unfold, dilation=(2, 1), **patches), x),
        (partial(F.fold, output_size=(4, 5), **patches), noise(12, 15)),
        (lambda x: x.unfold(2, 2, 1), x),
    )


def test_interpolation():
    x, resize = noise(2, 2, 5, 7), F.interpolate
    assert_each_like_eager(
        (partial(resize, scale_factor=(2, 0.6)), x),
        (partial(resize, size=(11, 3), mode="nearest-exact"), x),
        (partial(resize, scale_factor=1.7, mode="bilinear"), x),
        (partial(resize, size=(1, 9), mode="bicubic", align_corners=True), x),
        (partial(resize, size=(8, 2), mode="bicubic", antialias=True), x),
        (partial(resize, size=4, mode="linear"), x[0]),
        (partial(resize, size=3, mode="trilinear", align_corners=True), x[None]),
    )


class Hourglass(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(2, 4, 3, stride=2, padding=1)
        self.up = nn.ConvTranspose2d(4, 2, 2, stride=2)

    def forward(self, x):
        small = F.max_pool2d(self.down(x), 2, ceil_mode=True)
        large = F.interpolate(self.up(small), x.shape[2:], mode="bilinear")
        return large, F.adaptive_avg_pool2d(x, 3), F.max_pool1d(x.flatten(2), 3)


def test_batch_and_image_sizes_become_symbolic():
    shapes = (2, 2, 9, 8), (3, 2, 12, 13), (4, 2, 15, 10), (2, 2, 14, 16)
    compiled = assert_like_eager(Hourglass(), *((noise(*shape),) for shape in shapes))
    # An older tracer asks whether the sides are even.
    assert compiled.report().compilations == (2 if torch.__version__ >= "2.13" else 3)


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 6, 2, groups=2, bias=False), nn.BatchNorm2d(6)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)),
    )


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = classifier()

    def forward(self, x):
        return self.network(x).square().mean()


def test_a_convolutional_network_trains():
    x = noise(4, 3, 6, 6).detach()
    batches = [(x,), (x.flip(2),), (-x,)]
    assert_trains_like_eager(Scored(), lambda m: torch.optim.SGD(m.parameters(), 0.1), batches)


@pytest.mark.parametrize(("channels", "features"), [(64, 64), (21, 37)])
def test_a_wide_convolutions_weight_is_updated(channels, features):
    """The second call needs the gradient of its input, and so the weight with its taps reversed."""

    class Wide(nn.Conv2d):
        def forward(self, x):
            return super().forward(super().forward(x)[:, : self.in_channels]).square().mean()

    batches = [(torch.randn(2, channels, 5, 5),) for _ in range(2)]
    assert_trains_like_eager(
        Wide(channels, features, 3), lambda x: torch.optim.SGD(x.parameters(), 0.1, 0.9), batches
    )


def test_windows_are_never_stored():
    predict = opweld.inference_model(nn.Conv2d(16, 16, 5, padding=2), options=STRICT)
    x = noise(4, 16, 64, 64)
    predict(x)
    assert predict.report().scratch_bytes < 3 * x.nbytes


def test_freeze_folds_batch_norm_into_convolutions():
    model, x = classifier(), noise(4, 3, 6, 6)
    model(x)
    for norm in (model[1], model[5]):
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    predict = opweld.inference_model(model.eval(), options=opweld.Options(strict=True, freeze=True))
    assert_same(predict(x), model(x))
    assert [rewrite.name for rewrite in predict.report().rewrites] == ["fold_batch_norm"] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.conv(x, np.ones((2, 3, 1), "float32")), "conv needs 3 channels"),
        (lambda x: ops.conv(x, np.ones((2, 4, 6), "float32")), "a kernel that fits"),
        (lambda x: ops.conv(x, np.ones((3, 2, 1), "float32"), groups=2), "into 2 groups"),
        (lambda x: ops.conv(x, np.ones((2, 4, 1), "float32"), stride=0), "stride of at least 1"),
        (lambda x: ops.conv(x, np.ones((2, 4, 1), "float32"), np.ones(3)), "bias of shape"),
        (lambda x: ops.max_pool(x, 2, padding=2), "at most half the kernel"),
        (lambda x: ops.avg_pool(x, (2, 2)), "for all 1 axes"),
        (lambda x: ops.pad(x, [(5, 0)], mode="reflect"), "at least 6 elements"),
        (lambda x: ops.interpolate(x, 3, mode="area"), "a mode among"),
    ],
)
def test_bad_settings_are_explained(function, message):
    with pytest.raises(opweld.Error, match=message):
        opweld.trace(function, opweld.Spec((1, 4, 5), "float32"))


def test_an_image_smaller_than_the_kernel_is_refused_at_run_time():
    weight = np.ones((1, 1, 3), "float32")
    run = opweld.build(
        opweld.trace(lambda x: ops.conv(x, weight), opweld.Spec((1, 1, "n"), "float32"))
    )
    assert run(np.ones((1, 1, 4), "float32")).tolist() == [[[3, 3]]]
    with pytest.raises(opweld.Error):
        run(np.ones((1, 1, 1), "float32"))
