"""Convolutions in front of a norm take fewer products, and give what they gave."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_like_eager, assert_same, assert_trains_like_eager
from torch import nn

import opweld
from opweld.ir.graph import Graph, Type, Value
from opweld.ops.nn import winograd
from opweld.ops.nn.sliding import slide
from opweld.ops.nn.winograd import WinogradConvolution
from opweld.ops.primitives.products import Matmul


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(winograd, "_FEWEST_TERMS", dict.fromkeys(winograd._FEWEST_TERMS, (1, 1)))
    monkeypatch.setattr(winograd, "_FEWEST", (1, 1))
    for name in ("_SHORTEST", "SHORTEST_MATRIX_AXIS"):
        monkeypatch.setattr(winograd, name, 1)
    monkeypatch.setenv("OPWELD_CACHE_MB", "0")


def allowed(compiled):
    return sum(isinstance(x.op, WinogradConvolution) for x in compiled.graph("captured").nodes)


def multiply_adds(graph):
    products = (x for x in graph.nodes if isinstance(x.op, Matmul))
    return sum(np.prod(x.outputs[0].shape) * x.inputs[0].shape[-1] for x in products)


def random_case(seed, result):
    draw = random.Random(seed)
    rank = draw.randint(1, 3)
    kernel = [3, *draw.choices([1, 2, 3, 3, 4], k=rank - 1)]
    draw.shuffle(kernel)
    before, after = ([draw.randrange(taps) for taps in kernel] for _ in range(2))
    image = tuple(draw.randint(taps, 7) for taps in kernel)
    sliding = slide("conv", image, tuple(kernel), 1, 1, before, after)
    op = WinogradConvolution(*sliding.geometry, 1, result)
    batch, channels, features = draw.randint(1, 3), draw.randint(2, 5), draw.randint(2, 5)
    shapes = {
        "input": (batch, *image, channels),
        "weight": (*kernel, channels, features),
        "output": (batch, *op.positions, features),
    }
    numbers = np.random.default_rng(seed)
    return op, [numbers.integers(-9, 9, shapes[role]).astype("float32") for role in op.given]


def graph_of(op, arrays):
    inputs = tuple(Value(Type(x.shape, x.dtype)) for x in arrays)
    return opweld.to_prim(Graph(inputs, (op(*inputs),), 0))


@pytest.mark.parametrize("result", ["output", "input", "weight"])
def test_whole_numbers_come_out_exactly(result, at_any_size):
    for seed in range(40):
        op, arrays = random_case(seed, result)
        graph = graph_of(op, arrays)
        assert "subtract" in graph.op_names()
        run = opweld.build(graph) if seed < 5 else opweld.interpret(graph)
        np.testing.assert_array_equal(run(*arrays), op.reference(*arrays))


def wide_case(channels, x):
    op = WinogradConvolution(*slide("conv", x.shape[1:3], (3, 3), 1, 1, 1, 1).geometry, 1, "output")
    weight = np.random.default_rng(0).standard_normal((3, 3, channels, channels), "float32")
    return op, (x, weight)


@pytest.mark.parametrize(
    ("channels", "share"), [(16, 1), (32, 4 / 6), (64, 16 / 36), (96, 4 / 6), (128, 16 / 36)]
)
def test_it_takes_fewer_products_with_a_like_error(channels, share):
    x = np.maximum(np.random.default_rng(1).standard_normal((8, 16, 16, channels), "float32"), 0)
    op, arrays = wide_case(channels, x)
    graph, exact = graph_of(op, arrays), op.reference(*arrays)
    assert multiply_adds(graph) == pytest.approx(share * 9 * x.size * channels)
    images, weight = map(torch.from_numpy, arrays)
    theirs = (
        F.conv2d(images.permute(0, 3, 1, 2), weight.permute(3, 2, 0, 1), padding=1)
        .permute(0, 2, 3, 1)
        .numpy()
    )
    ours = opweld.build(graph)(*arrays)
    assert np.linalg.norm(ours - exact) < 3 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("channels", [32, 128])
def test_flat_regions_keep_their_ties_and_zeros(channels):
    x = np.random.default_rng(1).standard_normal((8, 16, 16, channels), "float32")
    x[0, 3:12, 2:11], x[1, 2:11, 3:12] = x[0, 0, 0], 0
    op, arrays = wide_case(channels, x)
    y = opweld.build(graph_of(op, arrays))(*arrays)
    assert (y[0, 4:11, 3:10] == y[0, 4, 3]).all() and not y[1, 3:10, 4:11].any()


class After(nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.conv, self.rest = nn.Conv2d(4, 4, 3, padding=1), rest
        self.batch, self.group = nn.BatchNorm2d(4), nn.GroupNorm(2, 4)

    def forward(self, x):
        return self.rest(self, x, self.conv(x))


HIDDEN = {
    "batch": lambda m, x, y: m.batch(y),
    "group": lambda m, x, y: m.group(y),
    "instance": lambda m, x, y: F.instance_norm(y),
    "both": lambda m, x, y: m.batch(y) + m.group(x + y),
}
SEEN = {
    "returned": lambda m, x, y: (m.batch(y), y),
    "activation": lambda m, x, y: m.batch(y.relu()),
    "skip": lambda m, x, y: m.batch(y) + y,
    "running statistics": lambda m, x, y: m.batch.eval()(y),
    "over channels": lambda m, x, y: F.layer_norm(y.permute(0, 2, 3, 1), [4]),
    "over rows": lambda m, x, y: F.layer_norm(y, [6]),
    "as a weight": lambda m, x, y: F.layer_norm(x, [4, 5, 6], y[0]),
}


@pytest.mark.parametrize("name", HIDDEN | SEEN)
def test_only_a_norm_over_images_allows_it(name, at_any_size):
    model = After((HIDDEN | SEEN)[name]).double()
    model.batch.train(name != "running statistics")
    x = torch.randn(3, 4, 5, 6, dtype=torch.float64, requires_grad=True)
    assert allowed(assert_like_eager(model, [x])) == (name in HIDDEN)


@pytest.mark.parametrize("name", HIDDEN)
@pytest.mark.parametrize("number", [torch.inf, torch.nan])
def test_a_number_that_is_not_finite_spreads_as_in_eager(name, number, at_any_size):
    model, x = After(HIDDEN[name]), torch.randn(3, 4, 5, 6)
    x[1, 2, 3, 0] = number
    found = []
    for run in (copy.deepcopy(model), opweld.compile(model, options=STRICT)):
        y = run(given := x.clone().requires_grad_())
        y.backward(torch.linspace(-1, 1, y.numel()).view_as(y))
        found.append([y, given.grad, run.conv.weight.grad])
    torch.testing.assert_close(*found, equal_nan=True, rtol=1e-3, atol=1e-4)


class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Conv2d(3, width, 1)
        self.body = nn.Sequential(
            *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.Tanh()),
            *(nn.ConvTranspose2d(width, width, 3, bias=False), nn.GroupNorm(2, width), nn.Tanh()),
        )

    def forward(self, x):
        return (self.body(self.first(x)) - 0.5).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5)


def test_a_network_trains_on_batches_of_any_size():
    shapes = (8, 16, 16), (9, 17, 15), (7, 20, 19), (2, 5, 4), (300, 3, 3), (10, 15, 15)
    batches = [(torch.randn(n, 3, height, width),) for n, height, width in shapes]
    assert allowed(assert_trains_like_eager(Network(32), sgd, batches)) == 2


def test_the_bits_do_not_depend_on_which_sizes_came_before():
    model, large, small = Network(32), torch.randn(9, 3, 17, 16), torch.randn(3, 3, 6, 6)
    for first, second in ((large, small), (small, large)):
        varying = opweld.inference_model(model.body, options=opweld.Options(dynamic=True))
        varying(model.first(first).detach())
        x = model.first(second).detach()
        assert torch.equal(varying(x), opweld.inference_model(model.body)(x))


def test_a_backward_in_the_compiled_code_takes_it_too(at_any_size):
    model, x = Network(4), torch.randn(3, 3, 5, 6)
    reference = copy.deepcopy(model)
    train = opweld.compile(lambda x: model(x).backward(), options=STRICT)
    train(x)
    reference(x).backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (model, reference)))
    assert allowed(train) == 6


FROZEN = opweld.Options(freeze=True, strict=True)


def frozen_network():
    layers = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))
    model = nn.Sequential(*(x for layer in layers for x in (layer, nn.BatchNorm2d(32), nn.ReLU())))
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_frozen_layers_after_the_first_take_it(memory_format):
    model, x = frozen_network().to(memory_format=memory_format), torch.randn(2, 32, 17, 16)
    x[0, 5, 8, 0] = torch.inf
    predict = opweld.inference_model(model, options=FROZEN)
    torch.testing.assert_close(predict(x), model(x), equal_nan=True)
    assert allowed(predict) == 2
    assert [x.name for x in predict.report().rewrites] == ["fold_batch_norm"] * 3
    (unfrozen := opweld.inference_model(model, options=STRICT))(x)
    assert not allowed(unfrozen)


def test_a_frozen_masked_convolution_stays_exactly_causal():
    model, x = frozen_network(), torch.randn(2, 32, 16, 16)
    for layer in model[::3]:
        layer.weight[:, :, 2] = 0
    predict = opweld.inference_model(model, options=FROZEN)
    before = predict(x)
    x[:, :, 9:] *= 1000
    assert torch.equal(predict(x)[:, :, :9], before[:, :, :9])


@pytest.mark.parametrize("option", [{"precision": "bfloat16"}, {"scratch_limit": 1 << 20}])
def test_half_precision_and_a_limit_on_memory_keep_the_plain_sum(option, at_any_size):
    options = opweld.Options(strict=True, **option)
    step = opweld.training_model(Network(4), options=options)
    step(torch.randn(3, 3, 5, 6))
    assert not allowed(step)


def test_a_saved_step_gives_the_same_bits(tmp_path):
    step, x = opweld.training_model(Network(32), options=STRICT), torch.randn(8, 3, 16, 16)
    step(x)
    step.save(tmp_path / "step.opweld")
    loaded = opweld.load(tmp_path / "step.opweld")
    assert [float(loaded(x.numpy())) for _ in range(2)] == [step(x).item() for _ in range(2)]
