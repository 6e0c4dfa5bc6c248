"""PyTorch models on Triton kernels, against the CPU back end."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from small_workloads import ADAMW, SGD, WORKLOADS, Calls, scored
from torch import nn
from torch._higher_order_ops import scan

import opweld
from opweld import regularizers
from opweld.backends.gpu import library_ops
from opweld.pytorch import placement
from opweld.pytorch.calls.stand_ins import compiled_behind

pytest_plugins = ["gpu_fixtures"]
pytestmark = pytest.mark.filterwarnings("error:opweld")
STRICT = opweld.Options(strict=True)
assert_close = functools.partial(torch.testing.assert_close, check_device=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_like_cpu(move, model, inputs, make_optimizer, calls=1, options=STRICT, **settings):
    def run(model, inputs):
        torch.manual_seed(1)
        if make_optimizer is None:
            step = opweld.inference_model(model.eval(), options=options)
        else:
            optimizer = make_optimizer(model.parameters())
            step = opweld.training_model(model, optimizer, options=options, **settings)
        results = [step(*inputs) for _ in range(calls)]
        state = optimizer.state_dict()["state"] if make_optimizer else {}
        return step, (results, model.state_dict(), state)

    _, expected = run(copy.deepcopy(model), inputs)
    step, found = run(move(model), list(map(move, inputs)))
    is_half = any(x.dtype == torch.bfloat16 for x in inputs)
    assert_close(found, expected, **({} if is_half else {"rtol": 1e-4, "atol": 1e-5}))
    assert driver_of(step).executable.runner.actions
    return step


def driver_of(step):
    return compiled_behind(step)._latest.runnable.drivers()[0]


@pytest.mark.parametrize("make", WORKLOADS, ids=lambda make: make.__name__)
def test_a_small_workload(make, on_device):
    step = assert_like_cpu(on_device, *make())
    assert not step.report().fallbacks


def test_a_step_with_dropout_regularizers_and_clipping(on_device):
    model = scored(nn.Sequential(nn.Linear(6, 5), nn.Dropout()), F.mse_loss)
    chosen = {"*.weight": [regularizers.L1Norm(0.01), regularizers.MaxNorm(0.3)]}
    options = opweld.Options(strict=True, max_grad_norm=0.1)
    inputs, fused = (torch.randn(8, 6), torch.randn(8, 5)), functools.partial(ADAMW, fused=True)
    assert_like_cpu(on_device, model, inputs, fused, 3, options, regularizers=chosen)


def test_an_mlp_on_edges_trains_through_its_forces(on_device):
    def energy_and_forces(filters, table, places, kinds, sources, targets):
        places = places.detach().requires_grad_()
        gaps = places[sources] - places[targets]
        messages = filters(gaps) * table(kinds)[sources]
        energy = messages.new_zeros(len(kinds), 24).index_add(0, targets, messages).tanh().sum()
        (forces,) = torch.autograd.grad(energy, places, create_graph=True)
        return energy / 100 + forces.square().mean()

    filters = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 24))
    model = Calls(energy_and_forces, filters, nn.Embedding(5, 24))
    inputs = torch.randn(20, 3), torch.randint(5, (20,)), *torch.randint(20, (2, 150))
    assert_like_cpu(on_device, model, inputs, SGD)


def test_gradient_accumulation(on_device):
    model, inputs = scored(nn.Linear(3, 2), F.mse_loss), (torch.randn(8, 3), torch.randn(8, 2))
    assert_like_cpu(on_device, model, inputs, SGD, 2, opweld.Options(gradient_accumulation=2))


def test_a_replayed_step_follows_its_inputs_and_survives_a_bad_index(on_device, monkeypatch):
    monkeypatch.setattr(library_ops, "_SMALL_PRODUCT", 0)  # or it has too few kernels for a graph
    model = scored(
        nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3), nn.Linear(3, 3)), F.cross_entropy
    )
    twin = copy.deepcopy(model)
    optimizers = [ADAMW(x.parameters()) for x in (on_device(model), twin)]
    step, losses, expected = opweld.training_model(model, optimizers[0]), [], []
    batches = [(torch.randint(9, (5,)), torch.randint(3, (5,))) for _ in range(5)]
    moved = [list(map(on_device, batch)) for batch in batches]
    for number, batch in enumerate(batches):
        if number == 3:
            with pytest.raises(IndexError, match="got 9 at position 0"):
                step(torch.full_like(moved[3][0], 9), moved[3][1])
        if number == 4:
            for parameter in model.parameters():
                parameter.data = parameter.data.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01 * (number + 1)
        losses.append(step(*moved[number]))
        twin.zero_grad()
        expected.append(twin(*batch))
        expected[-1].backward()
        optimizers[1].step()
    assert_close((losses, model.state_dict()), (expected, twin.state_dict()))
    assert_close(*(x.state_dict()["state"] for x in optimizers))
    assert driver_of(step).executable.replay.recordings == 2


def test_backward_through_a_compiled_layer_and_a_fallback(on_device):
    def function(x, w):
        return torch.special.i0(x @ w).sum(1) * torch.tensor(2.0)

    def results(function, *inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return (y := function(*leaves)), torch.autograd.grad(y.sum(), leaves)

    inputs, compiled = (torch.rand(4, 3), torch.rand(2, 3).T), opweld.compile(function)
    assert_close(results(compiled, *map(on_device, inputs)), results(function, *inputs))
    assert compiled.report().fallbacks
    assert any("matmul" in kernel.ops for kernel in compiled.report().kernels)


def test_a_compiled_layer_keeps_convolution_and_attention_whole(on_device):
    def function(first, second, x):
        y = second(first(x).relu()).flatten(2)[:, None]
        return F.scaled_dot_product_attention(y, y, y)

    def results(layer, x):
        return (y := layer(x)), torch.autograd.grad(y.sin().sum(), list(layer.parameters()))

    model = Calls(function, nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, stride=2))
    expected = results(model, x := torch.randn(2, 3, 7, 7))
    compiled = opweld.compile(on_device(copy.deepcopy(model)), options=STRICT)
    assert_close(results(compiled, on_device(x)), expected, rtol=1e-4, atol=1e-5)
    calls = [x.ops[0] for x in compiled.report().kernels if x.name.startswith("library")]
    assert [calls.count(name) for name in ("conv", "conv_weight_grad", "attention")] == [2, 2, 1]


def test_a_steady_step_takes_the_shortcut_with_its_numbers_from_the_host(on_device):
    model = scored(nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2)), F.mse_loss)
    step = assert_like_cpu(on_device, model, (torch.randn(8, 3), torch.randn(8, 2)), ADAMW, 9)
    assert compiled_behind(step)._shortcuts.current.calls > 2


def test_attention_gives_zeros_where_no_key_may_be_seen(on_device):
    mask = torch.rand(2, 1, 5, 5) < 0.6
    mask[0, 0, 2] = False
    inputs = *torch.randn(3, 2, 2, 5, 8), mask
    step = assert_like_cpu(on_device, Calls(F.scaled_dot_product_attention), inputs, None)
    assert ("attention",) in [kernel.ops for kernel in step.report().kernels]


def test_branches_and_loops_have_their_gradients(on_device):
    def function(xs):
        h, ys = scan(lambda h, x: ((h + x).sin(), h * x), xs[0], xs)
        (h,) = torch.while_loop(lambda h: h.sum() < 9, lambda h: (h.abs() * 2 + 1,), (h,))
        return torch.cond(ys.sum() > 0, torch.neg, torch.square, (h,)).sum()

    def observed(xs):
        loss = opweld.compile(function)(xs := xs.detach().requires_grad_())
        return loss, torch.autograd.grad(loss, xs)

    expected = observed(xs := torch.randn(3, 2))
    assert_close(observed(on_device(xs)), expected)


def test_recurrent_cells_and_batch_norms_need_no_fallback(on_device):
    def function(gru, lstm, norm, x):
        return lstm(norm(x), (gru(x), x))

    model, x = (
        Calls(function, nn.GRUCell(3, 3), nn.LSTMCell(3, 3), nn.BatchNorm1d(3)),
        torch.randn(4, 3),
    )
    expected = copy.deepcopy(model)(x)
    assert_close(opweld.inference_model(on_device(model), options=STRICT)(on_device(x)), expected)
    with pytest.raises(opweld.Error, match="a state for each input row"):
        opweld.inference_model(model.parts[0], options=STRICT)(on_device(x), on_device(x[:1]))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_one_loop_serves_a_recurrent_layer_at_every_length(on_device, kind):
    def results(layer, x):
        return (y := layer(x)[0]), torch.autograd.grad(y.sin().sum(), list(layer.parameters()))

    layer = kind(3, 5, bidirectional=kind is nn.GRU)
    options = opweld.Options(strict=True, dynamic=True)
    compiled = opweld.compile(on_device(copy.deepcopy(layer)), options=options)
    for length in 10, 13:
        expected = results(layer, x := torch.randn(length, 2, 3))
        assert_close(results(compiled, on_device(x)), expected, rtol=1e-4, atol=1e-5)
    report = compiled.report()
    assert report.compilations == 1 and not report.fallbacks
    assert any("steps" in kernel.ops for kernel in report.kernels)


def test_a_wide_recurrent_layer_is_left_to_cudnn_on_cuda(cuda):
    layer, x = nn.LSTM(4, 512).cuda(), torch.randn(20, 2, 4, device=cuda)
    with pytest.warns(RuntimeWarning, match="cuDNN is faster"):
        assert_close(opweld.compile(layer)(x), layer(x))


def test_the_layer_norm_op(on_device):
    x, weight = (on_device(torch.randn(shape)).requires_grad_() for shape in ((5, 12), (12,)))
    found, expected = torch.ops.opweld.layer_norm(x, weight)[0], F.layer_norm(x, (12,), weight)
    assert found.device == x.device
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), (x, weight)) for y in (found, expected)))


def test_a_step_runs_under_the_profiler_autocast_and_inference_mode(on_device):
    layers = on_device(nn.Sequential(*(nn.Linear(160, 160) for _ in range(3))))
    predict, x = opweld.inference_model(layers), on_device(torch.randn(160, 160))
    expected = layers(x).detach()
    with torch.inference_mode():
        found = [predict(x.clone()) for _ in range(3)]
    with torch.profiler.profile():
        found.append(predict(x))
    assert_close(found, [expected] * 4)
    assert driver_of(predict).executable.replay.recordings

    product = opweld.trace(lambda a: a @ a, opweld.Spec((160, 160), "float32"))
    weight = layers[0].weight.detach()
    run = opweld.build(product, device=placement.common_device([x]))
    with torch.autocast(x.device.type, torch.bfloat16):
        found = run(weight)
        assert torch.is_autocast_enabled(x.device.type)
    assert_close(found, weight @ weight)


def test_mixed_devices_get_a_clear_error():
    with torch._subclasses.FakeTensorMode():
        first, second = (torch.empty(3, device=name) for name in ("cuda:0", "meta"))
    assert placement.common_device([torch.tensor(1.0), first]) == "cuda:0"
    for other in torch.ones(2), second:
        with pytest.raises(
            opweld.Error, match=rf"one device.*\[3\] on cuda:0 and .* {other.device}"
        ):
            placement.common_device([first, other])


def test_mixed_devices_and_host_scalars_on_cuda(cuda):
    x = torch.randn(4, 3, device="cuda")
    with pytest.raises(opweld.Error, match="one device"):
        opweld.inference_model(nn.Linear(3, 2), options=STRICT)(x)
    with pytest.raises(RuntimeError, match="same device"):
        opweld.inference_model(nn.Linear(3, 2))(x)
    with pytest.raises(opweld.Error, match="on the CPU"):
        opweld.build(opweld.trace(lambda x: -x, opweld.Spec((4, 3), "float32")))(x)
    scaled, total = opweld.compile(lambda x, k: (x * k, x.sum().cpu()))(x, torch.tensor(2.0))
    torch.testing.assert_close((scaled, total), (x * 2, x.sum().cpu()))


def test_the_current_stream_is_used_on_cuda(cuda):
    layer = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(3))).cuda()
    predict, x = opweld.inference_model(layer), torch.zeros(800, 64, device="cuda")
    busy = torch.randn(4096, 4096, device="cuda")
    for value in range(4):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                busy @ busy
            assert_close(predict(x.fill_(value)), layer(x))
    assert driver_of(predict).executable.replay.recordings == 1


def test_the_same_bits_on_every_run_on_cuda(cuda):
    def function(x, index):
        return torch.zeros_like(x).index_add(0, index, x), x.sum(0), x.flatten().cumsum(0)

    x = torch.randn(200_000, 8, device="cuda")
    index, compiled = (
        (torch.rand(len(x), device="cuda") ** 8 * 999).long(),
        opweld.compile(function),
    )
    first = compiled(x, index)
    assert_close(first, function(x.double(), index), rtol=1e-4, atol=1e-2, check_dtype=False)
    for _ in range(5):
        assert_close(compiled(x, index), first, rtol=0, atol=0)
