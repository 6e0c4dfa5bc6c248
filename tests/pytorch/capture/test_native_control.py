"""Branches and loops run in native code, from their first round to their last."""

import copy
import os
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_same, observe, python_calls
from torch import nn
from torch._higher_order_ops import scan

import opweld
from opweld.backends.cpu import runs
from opweld.runtime import driver


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.fixture(autouse=True)
def host_calls(monkeypatch):
    """The name of each op that compiled code has left to Python."""
    torch.manual_seed(0)
    names, call = [], runs.run_reference
    monkeypatch.setattr(runs, "run_reference", lambda *x: names.append(x[0].op.title) or call(*x))
    return names


def python_scan(step, carry, xs, reverse=False):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


def python_while(test, step, carried):
    while test(*carried):
        carried = step(*carried)
    return carried


class Python:
    scan, while_loop = staticmethod(python_scan), staticmethod(python_while)
    cond = staticmethod(lambda choice, a, b, operands: (a if choice else b)(*operands))


class Torch:
    scan, while_loop, cond = map(staticmethod, (scan, torch.while_loop, torch.cond))


def assert_like_python(function, *batches, options=STRICT):
    compiled = opweld.compile(lambda *xs: function(Torch, *xs), options=options)
    for batch in batches:
        expected = observe(None, lambda *xs: function(Python, *xs), copy.deepcopy(batch))
        assert_same(observe(None, compiled, batch), expected)
    return compiled


def cell(control, xs, h, weight, reverse=False):
    def step(h, x):
        h = (h @ weight + x).tanh()
        return h, h.sum(1) * x.mean()

    return control.scan(step, h, xs, reverse=reverse)


def halving(control, xs, h, weight):
    def step(i, h):
        return i + 1, control.cond(i % 2 == 0, lambda h: (h @ weight).sin(), torch.cos, (h,))

    return control.while_loop(lambda i, _: i < len(xs), step, (torch.tensor(0), h))[1:]


def operands(length, rows=3, width=4):
    weight = (torch.randn(width, width) / width**0.5).requires_grad_()
    return leaf(length, rows, width), leaf(rows, width), weight


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_and_its_gradient_for_any_length(reverse, host_calls):
    batches = operands(5), operands(9, 2), operands(2, 7), operands(1, 2)
    assert_like_python(lambda *xs: cell(*xs, reverse), *batches)
    assert not host_calls


def test_a_scan_takes_trees_and_another_axis_as_pytorchs_does():
    def function(xs, ids, table):
        def step(carry, x):
            total = carry["total"] * 0.5 + x[0] * table[x[1]].sum(1)
            return {"total": total, "count": carry["count"] + 1}, (total.cos(), x[1] * 2)

        start = {"total": torch.zeros(3), "count": torch.zeros((), dtype=torch.int64)}
        return scan(step, start, (xs, ids), dim=1)

    batch = torch.randn(3, 6), torch.randint(5, (3, 6)), torch.randn(5, 2)
    expected = function(*batch)
    assert_same(opweld.compile(function, options=STRICT)(*batch), expected)
    assert_same(torch.compile(function, backend="opweld", fullgraph=True)(*batch), expected)


def test_states_may_swap_stand_still_or_be_empty():
    def function(control, xs, a, b, c):
        def step(carry, x):
            a, b, c, nothing = carry
            return (b, a * x, c, nothing + 1), c + a

        return control.scan(step, (a, b, c, torch.zeros(0, 2)), xs)

    assert_like_python(function, *[(leaf(n, 2), leaf(2), leaf(2), leaf(2)) for n in (3, 4)])


@pytest.mark.parametrize("function", [cell, halving])
def test_python_does_no_more_for_many_rounds_than_for_few(function, host_calls):
    compiled = assert_like_python(function, operands(3), operands(4), operands(40))

    def count(length):
        batch = operands(length)
        counts = [python_calls(lambda: compiled(*batch)[0].sum().backward()) for _ in range(3)]
        return counts[-1]

    assert count(5) == count(500)
    assert not host_calls


def test_loops_nest_in_each_other_and_in_branches(host_calls):
    def function(control, xs, h, weight):
        def outer(h, block):
            h, ys = cell(control, block, h, weight)
            (h,) = control.while_loop(lambda h: h.norm() > 1, lambda h: (h / 2,), (h,))
            return h, ys.cumsum(0).sort(1).values + torch.tensor([1.0, 2.0, 3.0])

        def looped(h):
            return control.scan(outer, h, xs)[1].sum(0)

        return control.cond(h.sum() > 0, looped, lambda h: xs.sum((0, 3)), (h,))

    def batch(sign):
        return torch.randn(4, 5, 3, 4), sign * torch.rand(3, 4), torch.randn(4, 4)

    assert_like_python(function, batch(1), batch(-1))
    assert not host_calls


def test_a_loops_gradient_has_a_gradient(host_calls):
    def second(run):
        (first,) = torch.autograd.grad(run(*batch)[0].square().sum(), batch[1], create_graph=True)
        return torch.autograd.grad(first.square().sum(), batch[1:])

    batch = operands(3)
    for function in (cell, halving):
        compiled = opweld.compile(lambda *xs, f=function: f(Torch, *xs), options=STRICT)
        assert_same(second(compiled), second(lambda *xs, f=function: f(Python, *xs)))
    assert not host_calls


def test_a_shared_weights_gradient_is_summed_in_float32():
    def function(xs, weight):
        return scan(lambda total, x: (total, x * weight), torch.zeros(()), xs)[1]

    weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    xs = torch.ones(512, 2, dtype=torch.bfloat16)
    opweld.compile(function, options=STRICT)(xs, weight).sum().backward()
    assert weight.grad.tolist() == [512, 512]


def test_each_round_of_a_scan_draws_its_own_numbers():
    def function(xs):
        return scan(lambda count, x: (count + 1, F.dropout(x, 0.5)), torch.zeros(()), xs)[1]

    xs = torch.ones(3, 400, requires_grad=True)
    ys = opweld.compile(function, options=STRICT)(xs)
    assert len({tuple(y.tolist()) for y in ys}) == 3
    assert_same(torch.autograd.grad(ys.sum(), xs)[0], ys.detach())


@pytest.mark.parametrize("function", [cell, halving])
def test_the_bits_are_the_same_on_any_number_of_threads(function):
    compiled = opweld.compile(lambda *xs: function(Torch, *xs), options=STRICT)
    batch, before, found = operands(4, 300, 96), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.append(observe(None, compiled, copy.deepcopy(batch)))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, found[0] * 2, found[1] + found[2]))


class Reader(nn.Module):
    def __init__(self, control=Torch):
        super().__init__()
        self.table, self.control = nn.Embedding(5, 3), control

    def forward(self, ids):
        def step(h, word):
            h = (h + self.table.weight[word]).tanh()
            return h, h.sum()

        return self.control.scan(step, torch.zeros(2, 3), ids)[1].square().mean()


def test_a_step_trains_and_a_bad_index_in_a_round_names_its_line_and_changes_nothing(host_calls):
    model, reference, ids = Reader(), Reader(Python), torch.randint(5, (6, 2))
    reference.load_state_dict(model.state_dict())
    step, bad = opweld.training_model(model, options=STRICT), ids.clone()
    bad[3, 1] = 77
    for _ in range(2):
        reference.zero_grad()
        (loss := reference(ids)).backward()
        torch.optim.SGD(reference.parameters(), 0.01).step()
        assert_same(step(ids), loss.detach())
        with pytest.raises(IndexError, match=r"(?s)77.*test_native_control.py.*weight\[word\]"):
            step(bad)
    assert_same(model.state_dict(), reference.state_dict())
    assert not host_calls


def test_a_step_trains_through_a_loop_whose_length_is_data(host_calls):
    def loss_of(control, weight, h, limit):
        start = h, torch.zeros(())
        step = lambda h, total: ((h @ weight).tanh(), total + h.square().mean() + 1)
        return control.while_loop(lambda _, total: total < limit, step, start)[0].square().sum()

    _, h, weight = operands(1)
    ours, h = nn.Parameter(weight.detach().clone()), h.detach()
    step = opweld.training_model(lambda *xs: loss_of(Torch, ours, *xs), options=STRICT)
    for limit in torch.tensor([4.0, 9.0, 0.5]):
        (loss := loss_of(Python, weight, h, limit)).backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad
            weight.grad = None
        assert_same(step(h, limit), loss.detach())
    step(h, torch.tensor(-1.0))
    assert_same(ours, weight)
    assert not host_calls


def test_a_loop_of_no_rounds_cannot_fail():
    def function(control, x, table, index, rounds):
        def step(i, x):
            return i + 1, x @ table[index]

        return control.while_loop(lambda i, _: i < rounds, step, (torch.tensor(0), x))[1]

    def batch(index, rounds):
        return leaf(2, 3), leaf(4, 3), torch.tensor([0, 1, index]), torch.tensor(rounds)

    compiled = assert_like_python(function, batch(3, 2))
    x, *others = batch(99, 0)
    assert torch.equal(compiled(x, *others), x)
    with pytest.raises(IndexError, match=r"(?s)99.*table\[index\]"):
        compiled(*batch(99, 1))


def count_to(limit):
    return torch.while_loop(lambda i: i != limit, lambda i: (i + 1,), (torch.tensor(0),))[0]


def test_a_branch_that_is_not_taken_takes_no_time(host_calls):
    def function(limit):
        return torch.cond(limit >= 0, count_to, torch.neg, (limit,))

    run = opweld.inference_model(function, options=STRICT)
    assert [run(torch.tensor(n)).item() for n in (3, -1)] == [3, 1]
    assert not host_calls


def test_ctrl_c_stops_an_endless_loop():
    run = opweld.inference_model(count_to, options=STRICT)
    assert run(torch.tensor(3)) == 3
    for _ in range(2):
        timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            run(torch.tensor(-1))
        timer.join()
        # This is long enough to look for signals, and to go on when there is none.
        assert run(torch.tensor(2_000_000)) == 2_000_000


@pytest.mark.parametrize("needs_python", [lambda x: x[x > 0].sum(), torch.linalg.det])
def test_a_body_that_needs_python_gets_it_in_each_round(needs_python, host_calls):
    def function(control, xs, h):
        return control.scan(lambda h, x: (h * needs_python(x).tanh(), h + 1), h, xs)

    assert_like_python(function, (leaf(4, 2, 2), leaf(3)), options=None)
    assert host_calls.count("scan_loop") == 2


def test_a_size_from_data_may_enter_a_loop(host_calls):
    def function(control, xs, h, weight):
        return cell(control, xs[xs[:, 0, 0] > -0.5][:, :1], h[h[:, 0] > 0], weight)

    assert_like_python(function, operands(6, 8), operands(6, 8))
    assert not host_calls


def test_a_wide_recurrent_layer_with_few_rows_is_native_too(host_calls):
    model, x = nn.LSTM(4, 1100), torch.randn(40, 2, 4)
    assert_same(opweld.inference_model(model, options=STRICT)(x), model(x))
    assert not host_calls


def test_bad_scans_are_refused():
    def uneven(x):
        return scan(lambda h, pair: (h + pair[0], pair[1].neg()), x[0], (x, x[1:]))

    def growing(x):
        return scan(lambda h, y: (h.repeat(2), y.neg()), x[0], x)

    for function, message in (
        (uneven, "(of one length|the same scan dimension)"),
        (growing, "agree in shape"),
    ):
        with pytest.raises(opweld.Unsupported, match=f"(?s){message}.*test_native_control.py"):
            opweld.compile(function, options=STRICT)(torch.ones(3, 2))


def test_a_loop_is_cached_by_what_its_body_does(monkeypatch):
    compiles, compile_job = [], driver.compile_job
    monkeypatch.setattr(driver, "compile_job", lambda *x: compiles.append(1) or compile_job(*x))

    def run(factor, ids):
        def function(table, ids):
            return scan(lambda h, i: (h + table[i] * factor, h.neg()), torch.zeros(1), ids)[0]

        return opweld.inference_model(function, options=STRICT)(torch.ones(3), torch.tensor(ids))

    assert [run(x, [[0], [2]]).item() for x in (5.0, 7.0, 5.0)] == [10, 14, 10]
    with pytest.raises(IndexError, match=r"(?s)test_native_control.py.*table\[i\]"):
        run(7.0, [[0], [3]])
    assert len(compiles) == 2


def test_tools_show_a_loop_and_an_archive_holds_a_scan(tmp_path):
    run = opweld.inference_model(lambda *xs: cell(Torch, *xs), options=STRICT)
    batch = [x.detach() for x in operands(3)]
    expected = run(*batch)
    assert "stop unless index(round number) < index(round count)" in run.graph("loops")
    assert any("tanh" in kernel.ops for kernel in run.report().kernels)
    assert "scan_loop" in str(run.profile(*batch))
    with torch.profiler.profile() as profile:
        assert_same(run(*batch), expected)
    assert [event.name for event in profile.events()].count("opweld::scan_loop") == 1
    run.save(tmp_path / "scan.opweld")
    found = opweld.load(tmp_path / "scan.opweld")(*(x.numpy() for x in batch))
    assert_same(tuple(map(torch.as_tensor, found)), expected)
