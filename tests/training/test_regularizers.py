"""Regularizers on bare values and inside a training step."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from eager import STRICT, assert_same
from torch import nn, optim

import opweld
from opweld import ops, regularizers
from opweld.regularizers import (
    BoundedGradientProjection,
    ConstantNorm,
    ElasticNet,
    GroupL1Norm,
    L0ApproxNorm,
    L1Norm,
    L1NormTrimmed,
    L2Norm,
    LogBarrier,
    LpNorm,
    MaxNorm,
    Regularizer,
    SparseLpNorm,
)

CAFFE2 = json.loads((Path(__file__).parents[1] / "recorded/caffe2.json").read_text())
TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Tables(nn.ParameterList):
    """Weights whose data loss has gradient zero. Those with `rows` get a sparse one."""

    __call__ = nn.Module.__call__

    def forward(self, rows=()):
        rows = [*rows, *[None] * (len(self) - len(rows))]
        lookup = nn.functional.embedding
        used = (
            w if r is None else lookup(r, w, sparse=True) for w, r in zip(self, rows, strict=True)
        )
        return sum((x * 0).sum() for x in used)


def step_for(weights, chosen, lr):
    model = Tables([x.clone() for x in weights])
    patterns = {str(position): x for position, x in enumerate(chosen)}
    optimizer = optim.SGD(model.parameters(), lr=lr)
    return opweld.training_model(model, optimizer, regularizers=patterns, options=STRICT), model


def named(case):
    return getattr(regularizers, case["name"])(*case["args"])


def evaluate(function, *arrays):
    return opweld.interpret(opweld.trace(function, *arrays))(*arrays)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_penalties_match_caffe2(dtype):
    cases = CAFFE2["penalties"]
    weights = [torch.tensor(case["weight"], dtype=dtype) for case in cases]
    step, model = step_for(weights, map(named, cases), lr=0.1)
    step()
    tolerance = TOLERANCES[dtype]
    assert float(step.penalty) == pytest.approx(sum(x["penalty"] for x in cases), rel=tolerance)
    for case, after in zip(cases, model, strict=True):
        wanted = torch.tensor(case["weight"]) - 0.1 * torch.tensor(case["gradient"])
        torch.testing.assert_close(after.float(), wanted, rtol=tolerance, atol=tolerance / 4)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_constraints_match_caffe2_and_treat_a_repeated_row_once(dtype):
    cases = CAFFE2["constraints"]
    weights = [torch.tensor(case["weight"], dtype=dtype) for case in cases]
    step, model = step_for(weights, map(named, cases), lr=0.0)
    step([case["rows"] and torch.tensor(case["rows"] * 2) for case in cases])
    for case, after in zip(cases, model, strict=True):
        tolerance = TOLERANCES[dtype]
        wanted = torch.tensor(case["after"])
        torch.testing.assert_close(after.float(), wanted, rtol=tolerance, atol=tolerance / 4)


def test_each_phase_works_on_a_bare_value():
    for case in CAFFE2["penalties"]:
        found = evaluate(lambda w, case=case: named(case).penalty(w), np.float32(case["weight"]))
        assert found == pytest.approx(case["penalty"], rel=1e-5)
    for case in CAFFE2["constraints"]:
        rows = case["rows"] and case["rows"] * 2
        weight = np.float32(case["weight"])
        found = evaluate(lambda w, case=case, rows=rows: named(case).constrain(w, rows), weight)
        np.testing.assert_allclose(found, case["after"], rtol=1e-5, atol=1e-7)


def test_bare_phases_take_rows_and_strengths_as_values_and_a_missing_one_gives_none():
    def function(weight, rows, strength):
        assert L1Norm(1).constrain(weight) is None and L1Norm(1).constrain(weight, rows) is None
        assert MaxNorm().penalty(weight) is None and MaxNorm().penalty(weight, rows) is None
        return L1Norm(strength).penalty(weight, rows)

    weight, strength = np.float32([[1, -2], [4, 8], [-16, 32]]), np.float32(0.5)
    assert evaluate(function, weight, np.array([2, 0, 2]), strength) == 25.5
    with pytest.raises(IndexError, match=r"L1Norm needs indices in \[0, 3\), got 3"):
        evaluate(function, weight, np.array([2, 3, 2]), strength)


def test_a_zero_column_has_gradient_zero():
    weight = torch.tensor([[0.0, 0.0, 1.0]])
    chosen = GroupL1Norm(0.1, [2, 1]), LpNorm(0.1), L0ApproxNorm(0.2, 2), LpNorm(0.1)
    step, model = step_for([weight, weight, weight, weight * 0], chosen, lr=1.0)
    step()
    assert_same(list(model), [weight * 0.9] * 3 + [weight * 0])


def test_proximal_forms_give_exact_zeros():
    weight = torch.tensor([[0.03, -0.04, 3.0], [0.0, 0.0, -4.0]])
    chosen = [
        L1Norm(1.0, proximal=True),
        ElasticNet(1.0, 5.0, proximal=True),
        GroupL1Norm(1.0, [2, 1], proximal=True),
    ]
    step, model = step_for([weight] * 3, chosen, lr=0.1)
    step()
    shrunk = torch.tensor([[0, 0, 2.9], [0, 0, -3.9]])
    assert_same(list(model), [shrunk, shrunk / 2, torch.tensor([[0, 0, 2.94], [0, 0, -3.92]])])
    assert not any(x[:, :2].any() for x in model)
    assert float(step.penalty) == pytest.approx(2 * 7.07 + 5 * 25.0025 + 0.05 * 2**0.5 + 5)


def test_under_a_sparse_gradient_a_penalty_covers_the_table_and_a_proximal_one_its_rows():
    step, model = step_for([torch.ones(3, 2)] * 2, [L1Norm(1), L1Norm(1, proximal=True)], lr=0.25)
    step([torch.tensor([1, 1]), torch.tensor([1, 1])])
    assert [x[:, 0].tolist() for x in model] == [[0.75] * 3, [1, 0.75, 1]]
    assert float(step.penalty) == 6 + 2


@pytest.mark.parametrize(
    ("policy", "options", "discount"),
    [
        ("fixed", None, 1),
        ("inv", {"gamma": 0.5, "power": 2}, 3.5**-2),
        ("step", {"gamma": 0.5, "stepsize": 2}, 0.25),
        ("exp", {"gamma": 0.5}, 1 / 32),
        ("poly", {"max_iter": 10, "power": 2}, 0.25),
        ("poly", {"max_iter": 4, "power": 0.5}, 0),
    ],
)
def test_the_log_barriers_discount_at_step_five(policy, options, discount):
    barrier = LogBarrier(2.0, policy, options)
    found = evaluate(lambda w: barrier.penalty(w, step=5), np.exp([-1.0, -2.0]))
    assert found == pytest.approx(6 * discount)


class Pull(Regularizer):
    """Pulls toward a centre, and rounds to a grid."""

    strengths = ("strength",)

    def __init__(self, strength, centre):
        self.strength, self.centre = strength, centre

    def on_loss(self, weight, progress):
        return self.strength * ops.sum(ops.square(weight - self.centre))

    def after_optimizer(self, weight, progress):
        return ops.round(weight * 8) / 8


def test_a_subclass_and_a_schedule_of_strengths_compile_once():
    pull, bound = Pull(1.0, centre=1.0), BoundedGradientProjection(ub=9)
    step, model = step_for([torch.zeros(2)], [[pull, bound]], lr=0.1)
    seen = []
    for pull.strength, bound.ub in ((1.0, 9), (2.0, 9), (0.0, 0.3)):
        step()
        seen.append((float(step.penalty), model[0][0].item()))
    assert seen == [(2, 0.25), (2.25, 0.5), (0, pytest.approx(0.3))]
    assert step.report().compilations == 1

    pull.strength, pull.centre = 1.0, -1.0
    step()
    assert model[0].tolist() == [0, 0] and step.report().compilations == 2
    pull.strength = -1.0
    with pytest.raises(opweld.InvalidArgument, match="strength to be finite and at least 0"):
        step()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.frozen(self.tied(self.first(x).tanh())).square().mean()


@pytest.mark.parametrize("kind", [optim.Adam, optim.NAdam], ids=["fused", "unfused"])
def test_the_order_is_penalties_clipping_optimizer_constraints(kind):
    torch.manual_seed(0)
    model, x = Network(), torch.randn(8, 4)
    reference = copy.deepcopy(model)
    chosen = {"*.weight": [L2Norm(0.1), MaxNorm(0.5)], "tied.bias": L1Norm(0.2)}
    step = opweld.training_model(
        model,
        kind(model.parameters(), lr=0.1, eps=1e-2),
        regularizers=chosen,
        options=opweld.Options(max_grad_norm=0.1),
    )
    optimizer = kind(reference.parameters(), lr=0.1, eps=1e-2)
    weights = reference.first.weight, reference.unused.weight
    for _ in range(3):
        optimizer.zero_grad()
        penalty = (
            sum(0.1 * w.square().sum() for w in weights) + 0.2 * reference.tied.bias.abs().sum()
        )
        (penalty + (loss := reference(x))).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        optimizer.step()
        for weight in weights:
            weight.data.renorm_(2, 0, 0.5)
        assert_same((step(x), step.penalty), (loss.detach(), penalty.detach()))
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L1Norm(-1), "reg_lambda to be finite and at least 0, got -1"),
        (lambda: ElasticNet(1, float("nan")), "l2 to be finite"),
        (lambda: L2Norm("1"), "a number"),
        (lambda: LpNorm(1, 0), "p_value"),
        (lambda: L0ApproxNorm(1, alpha=0), "alpha"),
        (lambda: L1NormTrimmed(1, 1.5), "k to be an integer"),
        (lambda: GroupL1Norm(1, [2, 0]), "positive integers"),
        (lambda: GroupL1Norm(1, [2], 0.1, proximal=True), "stabilizing_val"),
        (lambda: evaluate(lambda w: GroupL1Norm(1, [2]).penalty(w), np.ones((2, 3))), "3 columns"),
        (lambda: LogBarrier(1, "cosine"), "one of fixed"),
        (lambda: LogBarrier(1, "step"), "stepsize"),
        (lambda: BoundedGradientProjection(1, 0), r"not empty, got \[1.0, 0.0\]"),
        (lambda: BoundedGradientProjection(1, 1, left_open=True), "not empty"),
        (lambda: ConstantNorm(0), "above 0"),
        (lambda: SparseLpNorm(3, 1), "1 or 2"),
        (lambda: type("Mine", (Regularizer,), {"penalty": None}), "to define on_loss"),
        (lambda: opweld.training_model(Network(), regularizers={"*": L1Norm}), "a regularizer"),
        (lambda: opweld.training_model(Network(), regularizers={"*": Regularizer()}), "neither"),
        (lambda: opweld.training_model(Network(), regularizers={"frist*": MaxNorm()}), "frist"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(opweld.InvalidArgument, match=message):
        make()
