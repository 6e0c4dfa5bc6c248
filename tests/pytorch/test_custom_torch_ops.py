"""Ops exported to PyTorch."""

import pytest
import torch
import torchscript
from torch.nn import functional
from torch.testing import assert_close

import opweld
from opweld import ops
from opweld.pytorch import export_op


@opweld.define_op
def gated(x, gate=None, *, slope=1.0):
    return x * ops.sigmoid(slope * (x if gate is None else gate))


export_op("opweld_tests::gated", gated)
export_op("opweld_tests::every_other", lambda x, ids: x[ids][::2])


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def ours(x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None):
    return torch.ops.opweld.layer_norm(x, weight, bias, 1, 1e-4)


def theirs(x, weight, bias):
    variance, mean = torch.var_mean(x.flatten(1), 1, correction=0, keepdim=True)
    return functional.layer_norm(x, x.shape[1:], weight, bias, 1e-4), mean, (variance + 1e-4).sqrt()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: function,
        torchscript.script,
        lambda function: torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True),
        lambda function: opweld.compile(function, options=opweld.Options(strict=True)),
    ],
    ids=["eager", "script", "torch.compile", "opweld.compile"],
)
def test_layer_norm_and_its_gradients_match_pytorch(wrap):
    def observe(function, inputs):
        outputs = function(*inputs)
        loss = sum(y.sin().sum() for y in outputs)
        return outputs, torch.autograd.grad(loss, [x for x in inputs if x is not None])

    x, weight, bias = leaves((5, 3, 4), (3, 4), (3, 4))
    for inputs in [(x, weight, bias), (x.transpose(0, 2), None, None)]:
        assert_close(observe(wrap(ours), inputs), observe(theirs, inputs))


def test_layer_norm_passes_opcheck():
    inputs = leaves((5, 3, 4), (12,), (3, 4), dtype=torch.float32)
    results = torch.library.opcheck(torch.ops.opweld.layer_norm.default, (*inputs, 1, 1e-5))
    assert set(results.values()) == {"SUCCESS"}


def test_an_exported_op_has_defaults_and_second_gradients():
    x, gate = leaves((2, 3), (3,))
    assert_close(torch.ops.opweld_tests.gated(x), functional.silu(x))
    assert_close(torch.ops.opweld_tests.gated(x, gate, slope=2.0), x * torch.sigmoid(2 * gate))
    assert torch.autograd.gradgradcheck(torch.ops.opweld_tests.gated, (x, gate, 2.0))


def test_an_exported_op_takes_integers_and_computed_sizes():
    arguments = *leaves((4, 3)), torch.tensor([3, 3, 0, 1, 2])
    results = torch.library.opcheck(torch.ops.opweld_tests.every_other.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_mistakes_are_refused():
    with pytest.raises(opweld.InvalidArgument, match=r"weight of shape \(3,\), got \(2,\)"):
        ours(torch.ones(2, 3), torch.ones(2), None)
    for name, function, message in [
        ("gated", gated, "namespace::op"),
        ("opweld_tests::gated", gated, "taken"),
        ("opweld_tests::loose", lambda *xs: xs[0], "each have a name"),
    ]:
        with pytest.raises(opweld.InvalidArgument, match=message):
            export_op(name, function)


@torch.library.custom_op("opweld_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.long() + 2**40 + 1


counted.register_fake(torch.empty_like)


def test_a_fake_kernel_with_the_wrong_dtype_changes_no_result():
    x = torch.arange(3.0)
    with pytest.warns(RuntimeWarning, match="int64 where its fake kernel gives torch.float32"):
        assert_close(opweld.compile(lambda x: counted(x))(x), counted(x), rtol=0, atol=0)
