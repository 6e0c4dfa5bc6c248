"""Branches, loops, checkpoints, and gradients of gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_like_eager, assert_same, assert_trains_like_eager, observe
from torch import nn
from torch.utils.checkpoint import checkpoint

import opweld


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def python_cond(predicate, if_true, if_false, operands=()):
    return (if_true if predicate else if_false)(*operands)


def python_while(test, step, carried):
    while test(*carried):
        carried = step(*carried)
    return carried


def assert_like_python(function, *batches):
    """`function` takes a `cond` and a `while_loop`. PyTorch's own would run Dynamo in each call."""
    compiled = opweld.compile(
        lambda *xs: function(torch.cond, torch.while_loop, *xs), options=STRICT
    )
    for batch in batches:
        copies = copy.deepcopy(batch)
        for x in (*batch, *copies):
            x.grad = torch.zeros_like(x) if x.requires_grad else None
        expected = observe(None, lambda *xs: function(python_cond, python_while, *xs), copies)
        assert_same(observe(None, compiled, batch), expected)
    assert not compiled.report().fallbacks
    return compiled


def test_a_branch_that_is_not_taken_does_nothing():
    def function(cond, _, x, weight, index):
        def lookup(x):
            return {"y": x.log() * weight[index], "n": x.shape[0]}

        result = cond(x.min() > 0, lookup, lambda x: {"y": x @ x.T @ x, "n": 1}, (x,))
        return result["y"] * result["n"]

    def batch(rows, sign, index):
        x = (sign * torch.rand(rows, 3)).requires_grad_()
        return x, leaf(4), torch.tensor([0, 1, index])

    compiled = assert_like_python(
        function, batch(2, 1, 3), batch(2, -1, 99), batch(5, -1, 99), batch(4, 1, 2)
    )
    assert compiled.report().compilations == 2
    with pytest.raises(IndexError, match="(?s)99.*weight.index"):
        compiled(*batch(4, 1, 99))


def test_loops_carry_numbers_nest_and_have_gradients():
    def function(cond, while_loop, x, weight, steps):
        picked = x[x[:, 0] > 0]

        def step(i, h, total):
            h = cond(h.sum() > 0, lambda h: (h @ weight).tanh(), lambda h: h + picked, (h,))
            return i + 1, h, total + h.sum() * i

        start = 0, torch.ones_like(picked), torch.zeros(())
        count, _, total = while_loop(lambda i, *_: i < steps, step, start)
        return total + count

    assert_like_python(function, *[(leaf(7, 3), leaf(3, 3), torch.tensor(n)) for n in (4, 0, 1)])


def test_each_step_of_a_loop_draws_its_own_numbers():
    def function(x):
        def step(i, x):
            return i + 1, F.dropout(x, 0.5)

        return torch.while_loop(lambda i, x: i < 3, step, (torch.tensor(0), x))[1]

    x = torch.ones(4000, requires_grad=True)
    y = opweld.compile(function, options=STRICT)(x)
    assert 0.1 < (y > 0).float().mean() < 0.15
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (lambda x: x[1:].add_(1).repeat(3)[:3], "cannot change a tensor from outside"),
        (lambda x: x.double(), "agree in shape and dtype"),
        (lambda x: (x, x), "same structure"),
    ],
)
def test_bad_branches_are_refused(branch, message):
    with pytest.raises(opweld.Unsupported, match=f"(?s){message}.*test_control_flow.py"):
        opweld.compile(lambda x: torch.cond(x[0] > 0, branch, torch.sin, (x,)), options=STRICT)(
            torch.ones(3)
        )


def test_a_branch_that_only_raises_is_checked_in_each_call():
    class Checked(nn.Linear):
        def forward(self, x):
            if x.max() > 9 or not x.isfinite().all():
                raise ValueError(f"{x} is out of range")
            return super().forward(x).sum()

    model = Checked(2, 1)
    step = opweld.training_model(model, options=STRICT)
    expected = model(torch.ones(2)).detach()
    for bad in (10.0, torch.nan):
        with pytest.raises(opweld.Error, match=r"(?s)check in forward.*x\.max\(\) > 9"):
            step(torch.tensor([1, bad]))
    assert_same(step(torch.ones(2)), expected)


def test_an_assertion_is_checked_and_another_branch_is_followed():
    def other(x):
        if x.sum() > 0:
            x = -x
        if len(x) > 5:
            raise ValueError
        return x

    scope = {}  # pytest would rewrite an assertion in this file.
    exec("def checked(x):\n assert (x > 0).all(), 'no'\n return x.log()", scope)  # noqa: S102
    compiled = assert_like_eager(scope["checked"], (torch.ones(2),))
    with pytest.raises(opweld.Error, match="check in checked"):
        compiled(torch.zeros(2))
    assert_like_eager(other, (torch.ones(2),), (-torch.ones(2),))


class Deep(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.first = nn.Linear(4, 4)
        self.block = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4))

    def forward(self, x):
        x = self.first(x)
        for _ in range(3):
            x = x + checkpoint(self.block, x, use_reentrant=self.reentrant)
        return x.square().mean()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_only_its_inputs(reentrant):
    model, x, shapes = Deep(reentrant), torch.randn(9, 4), []
    compiled = assert_like_eager(model, (x,))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), id):
        compiled(x)
    assert (9, 4) in shapes and (9, 64) not in shapes


def test_a_step_trains_through_checkpoints():
    batches = [(torch.randn(9, 4),)] * 2
    assert_trains_like_eager(Deep(False), lambda m: torch.optim.SGD(m.parameters(), 0.1), batches)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * y * x


class ForceField(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.SiLU(), nn.Linear(5, 1))

    def forward(self, positions):
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            energy = self.energy(Exp.apply(positions)).sum()
            (forces,) = torch.autograd.grad(energy, positions, create_graph=True)
        return (forces - 1).square().mean()


def test_a_loss_on_gradients_trains_and_predicts():
    model, batches = ForceField(), [(torch.randn(4, 3),) for _ in range(2)]
    assert_trains_like_eager(model, lambda m: torch.optim.SGD(m.parameters(), 0.1), batches)
    predict = opweld.inference_model(model, options=STRICT)
    assert_same(predict(*batches[0]), model(*batches[0]).detach())


def test_inner_gradients_follow_autograd_not_equal_values():
    def function(x, plain):
        first, second, unused = x * 2, x * 2, x + 1
        plain = plain.clone()
        early = plain * 3
        plain.requires_grad_()
        y = first * second.sin() * early * plain
        found = torch.autograd.grad(
            y, [first, plain, unused, x], x.cos(), create_graph=True, allow_unused=True
        )
        (constant,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        assert found[2] is None
        return found[0], found[1], found[3], constant * x

    assert_like_eager(function, (leaf(3), torch.randn(3)))


def test_backward_through_backward():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), nn.Tanh(), nn.Linear(4, 2)
    )
    reference, x = copy.deepcopy(model), leaf(3, 5)

    def penalised(model, run):
        (gradient,) = torch.autograd.grad(run(x.T).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.norm(), [x, *model.parameters()])

    assert_same(penalised(model, opweld.compile(model)), penalised(reference, reference))


def test_third_gradients_with_a_branch_and_sizes_from_data():
    def function(cond, x):
        return cond(x[0] > 0, torch.sin, torch.exp, (x,))[x > 0] ** 3

    def third(run):
        y = run(x)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y

    x = torch.tensor([0.5, -1.0, 2.0], requires_grad=True)
    compiled = opweld.compile(lambda x: function(torch.cond, x))
    assert_same(third(compiled), third(lambda x: function(python_cond, x)))


def test_an_input_that_only_create_graph_needs_may_change():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).requires_grad_(False)
    x = leaf(2, 3)
    hidden = x * 1
    hidden += opweld.compile(model)(hidden)
    found = torch.autograd.grad(hidden.sum(), x, retain_graph=True)
    assert_same(found, torch.autograd.grad((x + model(x)).sum(), x))
    with pytest.raises(opweld.Error, match="changed in place"):
        torch.autograd.grad(hidden.sum(), x, create_graph=True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -Reversed.apply(gradient)


class Once(Exp):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1]


def test_a_backward_may_apply_its_function_or_have_no_gradient():
    def second(run):
        (first,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    x = leaf(3)
    assert_same(second(opweld.compile(lambda x: Reversed.apply(x))), second(Reversed.apply))
    once = assert_like_eager(lambda x: Once.apply(x), (x,))
    with pytest.raises(opweld.Unsupported, match="backward of Once has no gradient"):
        second(once)


def test_a_check_on_a_size_that_depends_on_data_is_made_in_each_call():
    class Pooled(nn.BatchNorm1d):
        def forward(self, x, mask):
            return super().forward(x[mask])

    x, model = torch.randn(5, 3), Pooled(3)
    compiled = assert_like_eager(model, *((x, torch.arange(5) > n) for n in (1, 2, 9)))
    before = model.running_var.clone()
    with pytest.raises(opweld.Error):  # PyTorch refuses one row too.
        compiled(x, torch.arange(5) > 3)
    assert torch.equal(model.running_var, before)
    model.zero_grad()
    assert_like_eager(model.eval(), *((x, torch.arange(5) > n) for n in (1, 3, 9)))


def test_a_users_own_check_on_such_a_size():
    def function(x):
        if (chosen := x[x > 0]).shape[0] > 2:
            raise ValueError
        return chosen.sum()

    compiled = assert_like_eager(function, (torch.tensor([1.0, 2, -3]),))
    with pytest.raises(opweld.Error, match=r"test_control_flow\.py"):
        compiled(torch.ones(3))


def test_ops_whose_shape_rule_asks_whether_a_masked_tensor_is_empty():
    def function(x, mask):
        return x[mask].logsumexp(0), x[mask].logsumexp(1), *x[mask].cummax(0)

    x = torch.randn(5, 3)
    assert_like_eager(function, (x, torch.arange(5) > 1), (x, torch.arange(5) > 9))
