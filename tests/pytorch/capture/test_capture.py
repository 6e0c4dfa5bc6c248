"""What a trace alone would lose is honoured or refused, and changes to a model are noticed."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_like_eager, assert_same
from torch import nn

import opweld


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_gradients_stop_where_autograd_stops_them():
    def function(x):
        y, z = x * 2, x * 3
        with torch.no_grad():
            scale, row = x.exp(), x[0]
            y[0].mul_(5)
        z.data.add_(x.detach())
        return x * scale, x * row, y * x, z * x, x * x.data, x * x.detach(), scale

    assert_like_eager(function, (leaf(2, 3),))


class Skewed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, weight):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.round() * weight, x.argmax()

    @staticmethod
    def backward(ctx, gradient, _):
        return -gradient * ctx.factor, None, gradient * ctx.saved_tensors[0].sin()


def test_a_function_keeps_its_own_backward():
    def function(x, weight):
        first, position = Skewed.apply(x * 3, 2.0, weight)
        return Skewed.apply(first + x, 0.5, weight)[0], position

    assert_like_eager(function, (leaf(2, 3), leaf(3)), (leaf(5, 3), leaf(3)))


def hooked_module():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda *_: None)
    return layer


def hooks_too_late(x):
    y = x * 2
    z = y.sin()
    y.register_hook(torch.neg)
    return z


class KeepsGradient(nn.Module):
    def keep(self, gradient):
        self.gradient = gradient
        return gradient

    def forward(self, x):
        (y := x * 2).register_hook(self.keep)
        return y


def test_a_tensor_hook_changes_the_gradient():
    def function(x):
        y = x.exp()
        y.register_hook(lambda gradient: -gradient.clamp(-0.5, 0.5) * y.detach())
        return y, y.sin() * x, y.clone().relu_()

    assert_like_eager(function, (leaf(2, 3),), (leaf(4, 3),))


def branches(x):
    return x if torch.rand(()) > 0.5 else -x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (hooked_module, "backward hook"),
        (
            lambda: lambda x: (x * 2).register_hook(lambda g: None),
            "(?s)returns nothing.*test_capture.py",
        ),
        (lambda: lambda x: x.register_hook(torch.neg), "just computed"),
        (lambda: hooks_too_late, "before any use"),
        (KeepsGradient, "has a side effect"),
        (lambda: lambda x: x * random.randint(0, 9), "torch.rand"),
        (lambda: branches, r"(?s)random numbers.*torch.where.*in branches: return x if"),
        (lambda: lambda x: x @ x[:2], "(?s)cannot be captured.*test_capture.py"),
    ],
)
def test_refusals_name_the_cause(make, message):
    with pytest.raises(opweld.Error, match=message):
        opweld.compile(make(), options=STRICT)(leaf(3))


def test_aliased_arguments():
    add = opweld.inference_model(lambda a, b: a.add_(1) * b, options=STRICT)
    x, y = torch.ones(6), torch.ones(6)
    assert_same(add(x, x), torch.full((6,), 4.0))
    assert_same(add(x, y), torch.full((6,), 3.0))
    assert_same(add(y, y), torch.full((6,), 4.0))
    with pytest.raises(opweld.Error, match="shares memory"):
        add(x[:4], x[2:])
    assert_same(x, torch.full((6,), 3.0))


def test_tied_weights_buffers_and_arguments_changed_in_place():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
            self.second.weight = self.first.weight
            self.register_buffer("scale", torch.ones(3))

        def forward(self, x, gaps):
            y = self.second(self.first(x)) * self.scale.clone()
            self.scale.mul_(2)
            gaps += 1
            return y

    assert_like_eager(Net(), *[(leaf(2, 3), torch.zeros(6)[::2]) for _ in range(2)])


def test_an_in_place_change_keeps_its_gradient():
    x = leaf(4)
    hidden = x * 2
    opweld.compile(lambda h: h.mul_(3).sum())(hidden)
    assert_same(torch.autograd.grad(hidden.sum(), x)[0], torch.full((4,), 6.0))


def test_strides_are_kept_and_not_copied():
    def function(image, row):
        return image * row, image.transpose(0, 1).sin()

    image = torch.randn(2, 4, 5, 3).permute(0, 3, 1, 2).requires_grad_()
    row = torch.randn(5).expand(4, 5)
    compiled = assert_like_eager(function, (image, row))
    assert [y.stride() for y in compiled(image, row)] == [y.stride() for y in function(image, row)]
    assert [x.shape for x in compiled.graph("captured").inputs] == [(2, 4, 5, 3), (1, 5)]


@pytest.mark.parametrize("trained", [False, True])
def test_a_write_reaches_an_argument_with_gaps_only_through_a_real_view(trained):
    def function(x):
        x.contiguous().add_(1)
        x.reshape(-1).mul_(2)
        return x[0].contiguous().neg_() * 1

    def results(run, key):
        weight = torch.arange(12.0).view(2, 6).requires_grad_(trained)
        whole = weight * 1
        y = run(whole[key])
        return y, whole, trained and torch.autograd.grad(y.sum() + whole.sum(), weight)

    compiled = opweld.compile(function, options=STRICT)
    for key in [(..., slice(1, None)), (..., slice(None, None, 2))]:
        assert_same(results(compiled, key), results(function, key))


def test_backward_sees_what_autograd_would():
    compiled = opweld.compile(lambda a, b: (a.sin(), b.log()))
    a, b = leaf(3), torch.zeros(3, requires_grad=True)
    first, second = compiled(a, b)[0], compiled(a * 2, b)[0]
    (first + second).sum().backward()
    assert_same(a.grad, (a.cos() + 2 * (2 * a).cos()).detach())
    assert b.grad is None
    y = compiled(changed := a * 1, b)[0]
    changed.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_sizes_that_depend_on_data_cross_into_backward():
    def function(x):
        picked = x[x[:, 0] > 0]
        return picked.softmax(1), picked.sum()

    assert_like_eager(function, (leaf(9, 3),), (leaf(14, 3),))


def test_a_branch_on_a_size_is_guarded():
    def function(x):
        return x * 2 if x.shape[0] < 6 else x.sum(0) / x.shape[0]

    compiled = opweld.inference_model(function)
    for rows in (3, 4, 5, 9, 7, 1, 0, 2):
        assert_same(compiled(x := torch.randn(rows, 2)), function(x))
    assert compiled.report().compilations == 5


def test_changes_to_the_model_are_noticed():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU()), torch.randn(4, 3)
    predict = opweld.inference_model(lambda x: model(x))
    changes = [
        lambda: None,
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[0].weight, "data", model[0].weight.data.t()),
        lambda: setattr(model[0], "bias", nn.Parameter(torch.randn(3))),
        lambda: setattr(model[1], "negative_slope", 0.5),
        lambda: model[0].register_forward_hook(lambda _, __, y: -y),
    ]
    for change in changes:
        change()
        assert_same(predict(x), model(x))
    assert predict.report().compilations == 4


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    count: int


def test_nested_values_and_assignments():
    class Remembers(nn.Module):
        previous = None

        def forward(self, pair, *, scales):
            change = pair.x if self.previous is None else pair.x - self.previous
            self.previous = pair.x = pair.x * scales["a"][0]
            return {"pair": Pair(change, pair.count + 1), "rows": change.shape[0], "no": None}

    model, reference = Remembers(), Remembers()
    predict = opweld.inference_model(model)
    for count in (2, 3, 4, 5):
        x, scales = torch.randn(3), {"a": [2.0]}
        ours, theirs = Pair(x, count), Pair(x, count)
        actual, expected = predict(ours, scales=scales), reference(theirs, scales=scales)
        assert_same(vars(actual.pop("pair")), vars(expected.pop("pair")))
        assert_same((ours.x, model.previous), (theirs.x, reference.previous))
        assert actual == expected
    assert predict.report().compilations == 3


def test_frozen_weights_and_declared_constants():
    model, x = nn.Linear(3, 2), opweld.declare_constant(torch.randn(4, 3))
    original = [parameter.detach().clone() for parameter in model.parameters()]
    predict = opweld.inference_model(model, options=opweld.Options(freeze=True))
    for change in (lambda: x, lambda: x.mul_(2), lambda: x + 1, lambda: x[:2]):
        assert_same(predict(given := change()), F.linear(given, *original))
        model.weight.data.add_(1)


def test_only_random_graphs_draw_from_the_generator():
    x, state = torch.ones(200, requires_grad=True), torch.get_rng_state()
    opweld.compile(torch.exp)(x)
    assert torch.equal(torch.get_rng_state(), state)
    dropout = opweld.compile(nn.Dropout(), options=STRICT)
    y = dropout(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())
    assert not torch.equal(dropout(x), y)
    torch.set_rng_state(state)
    assert torch.equal(dropout(x), y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_batch_norm_in_halves_updates_its_statistics_natively(dtype):
    ours, theirs = (nn.BatchNorm1d(4, dtype=dtype) for _ in range(2))
    x = torch.arange(32, dtype=dtype).reshape(8, 4)
    found = opweld.compile(ours, options=opweld.Options(strict=True))(x)
    torch.testing.assert_close((found, ours.state_dict()), (theirs(x), theirs.state_dict()))


def test_batch_norm_with_a_cumulative_average():
    assert_like_eager(nn.BatchNorm1d(3, momentum=None), *[(leaf(5, 3),) for _ in range(3)])


def test_the_report_lists_a_fallback():
    compiled = opweld.inference_model(lambda x: torch.linalg.eigvalsh(x @ x.T))
    compiled(torch.randn(3, 4))
    assert "eig" in str(compiled.report())


def test_requires_grad_and_modes_are_noticed():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    compiled = opweld.compile(model)
    assert compiled(x).requires_grad
    with torch.inference_mode():
        assert_same(compiled(x.clone()), model(x))
    with torch.autocast("cpu"):
        assert_same(compiled(x), model(x), 0.05)
    assert compiled(x).dtype == torch.float32
    model.requires_grad_(False)
    assert not compiled(x).requires_grad
    assert compiled(x.requires_grad_()).requires_grad


def test_as_strided_is_refused_where_the_trace_cannot_see_the_memory():
    compiled = opweld.inference_model(lambda x: x.as_strided([2], [1], 1) * 1, options=STRICT)
    x = torch.arange(8.0)
    assert_same(compiled(x[:4]), x[1:3])
    for sliced in (x[4:], x[::2]):
        with pytest.raises(opweld.Unsupported, match="as_strided.*pass a clone"):
            compiled(sliced)
    assert_same(opweld.inference_model(lambda x: x.as_strided([2], [2]) * 1)(x[4:]), x[4::2])


def test_a_write_to_an_expanded_argument_and_an_inner_seed_are_refused():
    with pytest.raises(opweld.Unsupported, match="expanded argument"):
        opweld.compile(lambda x: x[0].neg_(), options=STRICT)(torch.ones(1).expand(3))
    with pytest.raises(opweld.Unsupported, match="seed"):
        opweld.compile(lambda x: (torch.manual_seed(0), torch.rand_like(x))[1], options=STRICT)(
            torch.ones(3)
        )


def test_out_takes_the_shape_of_the_result_unless_it_is_an_argument():
    def function(x):
        total = torch.empty(0)
        torch.add(x, 1, out=total)
        return total, total.sum(-1) * len(total)

    x = torch.randn(4, 3)
    if torch.__version__ < "2.16":
        assert_like_eager(function, (x,))
    else:  # Its tracer cannot let a tensor grow.
        with pytest.warns(RuntimeWarning, match="resize"):
            torch.testing.assert_close(opweld.compile(function)(x), function(x))
    with pytest.raises(opweld.Unsupported, match="resize"):
        opweld.compile(lambda x, out: torch.mul(x, 2, out=out), options=STRICT)(
            torch.ones(2, 3), torch.ones(2, 1)
        )
