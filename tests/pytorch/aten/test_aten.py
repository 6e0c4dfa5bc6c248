"""ATen ops against eager PyTorch: values, dtypes and gradients, at the edges too."""

import math

import pytest
import torch
import torch.nn.functional as F

import opweld

STRICT = opweld.Options(strict=True)
INF, NAN = math.inf, math.nan
EDGES = torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 3, -3, 6, 2.5, 1e-20, 100, -100])
SPECIAL = torch.tensor([INF, -INF, NAN, 0, 2])


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def results(function, inputs, gradients):
    inputs = [x.clone().requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    outputs = list(function(*inputs))
    if trained := [y for y in outputs if y.requires_grad]:
        seeds = [noise(*y.shape, seed=i).to(y.dtype) for i, y in enumerate(trained)]
        torch.autograd.backward(trained, seeds)
    return outputs, [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]


def assert_like_eager(function, *inputs, gradients=True, tolerance=1e-5, options=STRICT):
    compiled = opweld.compile(function, options=options)
    actual, expected = (results(f, inputs, gradients) for f in (compiled, function))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return compiled


def assert_each_like_eager(functions, x, **options):
    """Gives each function an input of its own, so that one NaN gradient hides no other."""

    def together(*copies):
        return [f(copy) for f, copy in zip(functions, copies, strict=True)]

    assert_like_eager(together, *[x] * len(functions), **options)


ACTIVATIONS = [
    *(F.relu, F.relu6, F.gelu, F.silu, F.elu, F.selu, F.celu, F.mish, F.softplus, F.logsigmoid),
    *(F.hardtanh, F.hardswish, F.hardsigmoid, F.leaky_relu, F.hardshrink, F.softshrink),
    *(torch.sigmoid, torch.tanh, lambda x: F.gelu(x, approximate="tanh")),
]
ELEMENTARY = [
    *(torch.abs, torch.sign, torch.round, torch.frac, torch.sqrt, torch.rsqrt, torch.reciprocal),
    *(torch.asin, torch.acos, torch.atan, torch.sinh, torch.cosh, torch.asinh, torch.acosh),
    *(torch.atanh, torch.log2, torch.log10, torch.exp2, torch.erfc, torch.nan_to_num),
    lambda x: torch.logit(x + 0.0),  # At -0.0, releases differ in the sign of the infinite slope.
    *(lambda x: x.clamp(-1, 1), lambda x: x.clamp(min=0), lambda x: x.clamp(1, -1)),
    *(lambda x, n=n: x**n for n in (0, 1, 2, 3, 0.5, -1, 1.5)),
    *(lambda x: x.div(0.5, rounding_mode="floor"), lambda x: x % -2, lambda x: 2**x),
]


@pytest.mark.parametrize("functions", [ACTIVATIONS, ELEMENTARY], ids=["activations", "elementary"])
def test_values_and_gradients_at_kinks_and_poles(functions):
    assert_each_like_eager(functions, EDGES)


@pytest.mark.parametrize(("dtype", "end"), [(torch.float32, 9), (torch.float64, 26)])
def test_erfc_keeps_its_digits_in_the_tail(dtype, end):
    x = torch.linspace(-6, end, 5001, dtype=dtype)
    exact = torch.tensor(list(map(math.erfc, x.tolist())), dtype=torch.float64)
    found = opweld.inference_model(torch.erfc, options=STRICT)(x)
    torch.testing.assert_close(found.double(), exact, rtol=6 * torch.finfo(dtype).eps, atol=0)


def test_gradients_at_ties_are_those_of_the_installed_release():
    one = torch.ones(7)
    ends = [lambda x, n=n: x.new_full(x.shape, n) for n in (-1, 0, 1, 2)]
    functions = [
        *(lambda x: x.clamp_max(1), lambda x: x.clamp(1, 1), lambda x: x.clip(0, 1)),
        *(lambda x, f=f: f(x, one) for f in (torch.clamp_min, torch.clamp_max, torch.fmax)),
        *(lambda x, f=f: f(one, x) for f in (torch.clamp_min, torch.clamp_max, torch.fmin)),
        *(lambda x, end=end: x.clamp(end(x), one) for end in ends),
        *(lambda x, end=end: end(x).clamp(x, one) for end in ends),
        *(lambda x, end=end: end(x).clamp(one, x) for end in ends),
        lambda x: F.margin_ranking_loss(x, one, one, reduction="none"),
        lambda x: F.hinge_embedding_loss(x, -one, reduction="none"),
        lambda x: F.triplet_margin_loss(0 * one[:, None], one[:, None], x[:, None], eps=0),
        lambda x: F.normalize(x[:, None], eps=1.0),
    ]
    assert_each_like_eager(functions, torch.tensor([-2.0, -1, 0, 0.5, 1, 2, 3]))


def test_values_at_infinity_and_nan():
    functions = [F.relu, torch.sigmoid, F.softplus, F.elu, F.hardtanh, *ELEMENTARY]
    assert_each_like_eager(functions, SPECIAL, gradients=False)


def test_softplus_on_both_sides_of_its_threshold():
    functions = [lambda x, limit=limit: F.softplus(x, 1, limit) for limit in (2, 17, 20, 40)]
    x = torch.tensor([-30, 1.5, 2.5, 16.5, 17.5, 19.5, 20.5, 39, 41, 1e30])
    for dtype in (torch.float32, torch.float64):
        assert_each_like_eager(functions, x.to(dtype))


def test_type_promotion():
    def mixed(flag, byte, whole, half, brain, double):
        scalars = whole.sum(), double.sum()
        return [
            *(flag + flag, flag * 2, flag + 0.5, byte + whole, byte - 9, byte / 2, whole * 1.5),
            *(half + brain, half * scalars[1], byte + scalars[0], whole + half, whole > 0.5),
            *(flag.sum(), byte.sum(), whole.sqrt(), whole**2, 2**byte, whole.clamp(0.5, 2)),
            *(
                torch.where(flag, whole, 0.5),
                torch.cat([byte, half]),
                byte.any(),
                ~byte,
                byte.clamp(-1, 1),
                whole >> 1,
            ),
            *(torch.add(whole, byte, alpha=3), half.mean(), brain.softmax(0, dtype=torch.float32)),
        ]

    base = torch.tensor([0, 1, 5])
    dtypes = torch.bool, torch.uint8, torch.int32, torch.half, torch.bfloat16, torch.double
    assert_like_eager(mixed, *map(base.to, dtypes), gradients=False)


def test_integer_division_is_exact_and_never_traps():
    def divide(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")

    a, b = torch.tensor([7, -7, 7, -7, 2**60 + 5]), torch.tensor([2, 2, -2, -2, 7])
    compiled = assert_like_eager(divide, a, b)
    assert compiled(torch.full((5,), -(2**63)), torch.full((5,), -1))[1].tolist() == [0] * 5
    with pytest.raises(ZeroDivisionError, match="position 3"):
        compiled(a, torch.tensor([1, 1, 1, 0, 1]))


REDUCTIONS = [
    *(torch.sum, torch.mean, torch.prod, torch.amax, torch.amin, torch.argmax, torch.argmin),
    *(torch.logsumexp, torch.softmax, torch.log_softmax, torch.any, torch.count_nonzero),
    lambda x, dim: x.max(dim).values,
    lambda x, dim: x.min(dim, keepdim=True).indices,
    lambda x, dim: x.var(dim, correction=0),
    lambda x, dim: x.std(dim, correction=0),
    *(lambda x, dim, p=p: x.norm(p, dim) for p in (1, 2, 3, INF)),
    lambda x, dim: x.max(),
]


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor([[0.0, 0, 0], [2, 2, -1], [3, 0, -4]]),
        torch.tensor(2.5),
    ],
    ids=["ties_and_zeros", "no_axes"],
)
def test_reductions(x):
    assert_each_like_eager([lambda x, f=f: f(x, -1) for f in REDUCTIONS], x)


def test_reductions_with_nan_and_with_no_elements():
    def reduce(x, empty):
        picks = x.argmax(1), x.argmin(1), x.max(1).values, x.max(), x.nansum()
        return *picks, empty.sum(0), empty.mean(0), empty.prod(0), empty.amax(1), empty.softmax(0)

    assert_like_eager(reduce, torch.tensor([[9, NAN, NAN], [1, 5, 5]]), torch.zeros(0, 2))


def test_variance_survives_a_large_mean():
    x = 1e4 + noise(3, 50) / 10
    found = opweld.inference_model(lambda x: x.var(1), options=STRICT)(x)
    torch.testing.assert_close(found.double(), x.double().var(1), rtol=1e-5, atol=0)


def test_views():
    def look(x):
        return [
            *(x[1:, ::2, -3:], x[-1], x[:, 7:], x.permute(2, 0, 1).reshape(5, -1), x.flip(0, 2)),
            *(
                x.diagonal(1, 2, 1),
                x.unfold(2, 3, 2),
                x.repeat(2, 1, 2, 1),
                x.roll(2, 2),
                x.tril(1),
            ),
            *(x.as_strided((3, 3), (7, 2), 4), x[1].as_strided((2, 2), (1, 30), 2), *x.chunk(2, 2)),
            *(F.pad(x, (2, -1, 0, 1), value=3), F.pad(x, (2, 1), mode="reflect"), *x.unbind(0)),
        ]

    assert_like_eager(look, noise(3, 4, 5))


def test_writes_through_views():
    def write(x, row):
        y = x.clone()
        y[1] = row
        y[:, 1::2] *= 2
        y.t()[:2].add_(row[:4])
        y.diagonal(-1).sub_(row[:3])
        y.as_strided((2, 2), (6, 1), 3).mul_(3)
        return [y]

    assert_like_eager(write, noise(4, 5), noise(5))


def test_creation():
    def create(x):
        return [
            *(
                torch.arange(5),
                torch.arange(1, -2, -0.3),
                torch.linspace(-1, 2, 7),
                torch.eye(2, 3),
            ),
            *(torch.full_like(x, 2, dtype=torch.int8), x.new_ones(2), torch.tensor([1, 2]) * x),
        ]

    assert_like_eager(create, noise(2))


def test_losses():
    def score(x, chances, labels, grid):
        weight = torch.tensor([0.5, 1, 2, 3])
        return [
            *(F.cross_entropy(x, labels, weight, reduction=r) for r in ("none", "sum", "mean")),
            F.cross_entropy(x, labels, weight, label_smoothing=0.2),
            F.cross_entropy(x, chances, weight, label_smoothing=0.1),
            F.cross_entropy(x[0], labels[0]),
            F.cross_entropy(x[None].transpose(1, 2), grid, ignore_index=2),
            F.cross_entropy(x, torch.full_like(labels, -100)),
            F.nll_loss(x, labels, weight),
            *(f(x, chances) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)),
            F.binary_cross_entropy(x.sigmoid(), chances),
            F.binary_cross_entropy_with_logits(x * 50, chances, weight, pos_weight=weight),
            F.kl_div(x, chances, reduction="batchmean"),
        ]

    labels = torch.tensor([3, -100, 0]), torch.tensor([[1, 2, 3]])
    assert_like_eager(score, noise(3, 4), noise(3, 4, seed=1).softmax(1), *labels, tolerance=1e-4)


@pytest.mark.parametrize("label", [4, -1])
def test_a_bad_label_is_named(label):
    loss = opweld.inference_model(lambda x, y: F.cross_entropy(x, y), options=STRICT)
    with pytest.raises(IndexError, match=rf"\[0, 4\), got {label} at position 1\n.*test_aten.py"):
        loss(noise(2, 4), torch.tensor([0, label]))


def test_attention():
    def attend(q, k, v, bias, visible):
        attention = F.scaled_dot_product_attention
        return [
            attention(q, k, v, enable_gqa=True),
            attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True),
            attention(q[:, :2], k, v, bias),
            attention(q[:, :2], k, v, visible),
        ]

    visible = torch.tensor([[1, 0, 1, 1, 0], [0] * 5, [1] * 5]).bool()
    assert_like_eager(
        attend, noise(2, 4, 3, 6), noise(2, 2, 5, 6), noise(2, 2, 5, 7), noise(3, 5), visible
    )


def test_random_draws_have_the_right_moments_and_are_independent():
    def draw(x):
        integers, coins = torch.randint(2, 6, x.shape), torch.bernoulli(x * 0.3)
        draws = torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), F.dropout(x, 0.2)
        in_place = x.clone().exponential_(2), x.clone().uniform_(1, 4), x.clone().normal_(3, 0.5)
        return torch.stack([*draws, integers, coins, *in_place, torch.normal(x, 0.5)])

    torch.manual_seed(0)
    rows = opweld.inference_model(draw, options=STRICT)(torch.ones(100_000))
    means = [0.5, 0.5, 0, 1, 3.5, 0.3, 0.5, 2.5, 3, 1]
    variances = [1 / 12, 1 / 12, 1, 0.25, 1.25, 0.21, 0.25, 0.75, 0.25, 0.25]
    torch.testing.assert_close(rows.mean(1), torch.tensor(means), rtol=0, atol=0.015)
    torch.testing.assert_close(rows.var(1), torch.tensor(variances), rtol=0.04, atol=0)
    with_neighbours = torch.cat([rows, rows.roll(1, 1), rows.roll(1024, 1)])
    assert (torch.corrcoef(with_neighbours) - torch.eye(30)).abs().max() < 0.02


def test_item_as_a_number_a_size_and_a_position():
    def use(x, count, factor):
        n = count.item()
        return x * factor.item(), x[n], x[:n] + 1, x.new_ones(abs(n) + 1), x + (n // 2 + n % 3)

    compiled = opweld.inference_model(use, options=STRICT)
    for count in (2, 0, -3):
        inputs = noise(5), torch.tensor(count), torch.tensor(0.25)
        torch.testing.assert_close(compiled(*inputs), use(*inputs))
    with pytest.raises((IndexError, ValueError)):
        compiled(noise(5), torch.tensor(5), torch.tensor(0.25))


def test_assertions_are_kept_although_nothing_uses_them():
    def guarded(x, count):
        torch._check(count.item() < 3)
        torch._assert_async((x > 0).all(), "x must be positive")
        return x + 1

    compiled = opweld.inference_model(guarded, options=STRICT)
    assert compiled(torch.ones(2), torch.tensor(2)).tolist() == [2, 2]
    with pytest.raises(opweld.Error):
        compiled(torch.ones(2), torch.tensor(3))
    with pytest.raises(opweld.Error, match="x must be positive"):
        compiled(torch.zeros(2), torch.tensor(2))


def test_a_mask_with_no_axes():
    def masked(x, flag):
        y, total = x.clone(), x.sum()
        y[1, flag] = 5
        return x[flag], x[..., flag, 1], x[None, :, flag], total[flag], y

    compiled = assert_like_eager(masked, noise(2, 3), torch.tensor(True))
    arguments = noise(2, 3), torch.tensor(False)
    torch.testing.assert_close(compiled(*arguments), masked(*arguments))


def test_sizes_that_depend_on_data():
    def masked(x, labels, first, second):
        return F.cross_entropy(x[first], labels[first]), x[first] * x[second], x[first].amax(0)

    x, labels = noise(4, 3), torch.tensor([0, 2, 1, 1])
    first, second = torch.tensor([[1, 0, 1, 0], [0, 1, 1, 0]]).bool()
    compiled = assert_like_eager(masked, x, labels, first, second)
    with pytest.raises(opweld.Error):
        compiled(x, labels, first, first | second)
    with pytest.raises(opweld.Error, match="amax"):
        compiled(x, labels, first & False, first & False)


def test_arithmetic_on_changing_sizes():
    def use(x):
        n = x.shape[0]
        pairs = x.view(n // 2, 2)
        return (
            pairs.flatten() + x,
            x[1:-1:3] / n**0.5,
            x.new_ones(math.ceil(n * 1.5)),
            x.var(),
            x[-2],
        )

    compiled = opweld.inference_model(use, options=STRICT)
    for size in (6, 10, 14):
        torch.testing.assert_close(compiled(noise(size)), use(noise(size)))
    assert compiled.report().compilations == 2


def test_pytorch_runs_and_differentiates_what_is_missing():
    def missing(x, counts):
        spectrum = torch.fft.rfft(x)
        return [
            *(torch.linalg.svdvals(x), torch.fft.irfft(spectrum * spectrum), x.lgamma()),
            torch.unique_consecutive(counts, return_counts=True, dim=0)[1],
            *counts.unique_consecutive(return_counts=True, dim=-1),
            *(torch.igamma(counts + 1.0, x[0].exp()), torch.unique_consecutive(counts, dim=0) + 1),
        ]

    compiled = assert_like_eager(
        missing, noise(3, 4), torch.tensor([1, 1, 0, 2]), tolerance=1e-4, options=None
    )
    assert "lgamma" in str(compiled.report().fallbacks)
    with pytest.raises(opweld.Error, match=r"lgamma.*\n.*test_aten.py"):
        opweld.compile(lambda x: x.lgamma(), options=STRICT)(noise(3))


def test_backward_sees_the_draw_of_a_random_fallback():
    x = torch.ones(50, requires_grad=True)
    y = opweld.compile(lambda x: x * torch.poisson(x * 9))(x)
    y.sum().backward()
    assert y.std() > 1
    torch.testing.assert_close(x.grad, y)


def test_complex_results_reach_the_caller():
    x = noise(6).requires_grad_()
    found, expected = opweld.compile(torch.fft.rfft)(x), torch.fft.rfft(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.abs().sum(), x) for y in (found, expected)))


def test_functions_whose_own_code_looks_at_data():
    def looks(x, weights, start):
        return [
            *(
                x.cov(aweights=weights),
                x.corrcoef(),
                x[0].masked_select(x > -9),
                x.narrow(1, start, 2),
            ),
            F.gaussian_nll_loss(x, x * 0.5, weights.expand(2, 4)),
            x * torch.equal(x, x + 1) + torch.allclose(x, x),
        ]

    assert_like_eager(looks, noise(2, 4), noise(4).exp(), torch.tensor(-3), tolerance=1e-4)


def test_a_seed_set_inside_compiled_code_is_refused():
    def seeded(x):
        torch.manual_seed(1234)
        return F.dropout(x)

    torch.manual_seed(0)
    with pytest.raises(opweld.Unsupported, match="seed"):
        opweld.compile(seeded, options=STRICT)(noise(3))


def test_eagers_wrong_gradient_of_as_strided_scatter_is_refused():
    scatter = opweld.compile(
        lambda x: x.as_strided_scatter(x[:2] * 0, (2,), (1,), 1), options=STRICT
    )
    assert scatter(torch.ones(4)).tolist() == [1, 0, 0, 1]
    with pytest.raises(opweld.Unsupported, match="as_strided_scatter"):
        scatter(torch.ones(4, requires_grad=True))


def test_a_transformer_layer_does_not_read_its_mask_while_traced():
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0).requires_grad_(False)
    encoder = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    causal = torch.nn.Transformer.generate_square_subsequent_mask(3)
    compiled = assert_like_eager(
        lambda x, mask: [encoder(x, mask)], noise(3, 2, 4), causal, gradients=False
    )
    x, other = noise(3, 2, 4), noise(3, 3)
    torch.testing.assert_close(compiled(x, other)[0], encoder(x, other))


def test_a_distribution_checks_its_parameters_in_each_call():
    def density(x, scale):
        return [torch.distributions.Normal(x, scale, validate_args=True).log_prob(x * 2)]

    compiled = assert_like_eager(density, noise(3), noise(3).exp())
    with pytest.raises(opweld.Error, match="constraints"):
        compiled(noise(3), -noise(3).exp())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ctc_loss_falls_back(reduction):
    def loss(x, *rest):
        return [F.ctc_loss(x.log_softmax(2), *rest, reduction=reduction)]

    rest = map(torch.tensor, ([[1, 2], [3, 1]], [5, 4], [2, 1]))
    assert_like_eager(loss, noise(5, 2, 4), *rest, options=None)


def test_grid_sample():
    def warp(x, grid):
        return [F.grid_sample(x, grid, align_corners=False)]

    assert_like_eager(warp, noise(2, 3, 4, 5), noise(2, 3, 2, 2))


def test_a_function_transform_is_refused():
    with pytest.raises(opweld.Unsupported, match="vmap"):
        opweld.compile(torch.vmap(torch.sin), options=STRICT)(noise(2, 3))
