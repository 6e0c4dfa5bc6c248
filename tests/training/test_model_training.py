"""Regularizers and optimizers in the `Model` builder."""

import threading
from collections import Counter

import numpy as np
import pytest
import torch

import opweld
from opweld import Optimizer, Spec, ops
from opweld.pytorch import LAMB, RowWiseAdagrad
from opweld.regularizers import (
    L1Norm,
    L2Norm,
    LogBarrier,
    MaxNorm,
    current_regularizers,
    use_regularizers,
)


def test_scopes_nest_by_key_and_belong_to_one_thread():
    outer, inner, other = L1Norm(1), L2Norm(1), MaxNorm()
    elsewhere = []
    with use_regularizers({"WEIGHT": outer, "BIAS": outer}):
        with pytest.raises(KeyError), use_regularizers(weight=[inner, other], default=other):
            found = [current_regularizers(key) for key in ("WEIGHT", "bias", "NORM")]
            thread = threading.Thread(target=lambda: elsewhere.append(current_regularizers()))
            thread.start()
            thread.join()
            raise KeyError
        assert found == [(inner, other), (outer,), (other,)] and elsewhere == [()]
        assert current_regularizers("WEIGHT") == (outer,) and current_regularizers() == ()
    assert current_regularizers("WEIGHT") == ()


def test_layers_read_scopes_and_each_penalty_shows_in_the_graph():
    model = opweld.Model()
    x = model.input("x", Spec(("n", 3)))
    with use_regularizers(WEIGHT=L1Norm(0.1), DEFAULT=L2Norm(0.1)):
        x = model.linear("second", model.linear("first", x, 3), 3)
        with use_regularizers(BIAS=None, NORM=LogBarrier(0.1)):
            x = model.batch_norm("norm", model.linear("third", x, 3))
        x = x * model.parameter("gain", (3,), 1.0) + model.parameter("free", (), regularizer=None)
    model.configure("third.weight", regularizer=[L2Norm(0.5), MaxNorm()])
    init, train = model.training_graphs(ops.sum(x))
    counts = Counter(name for name in train.op_names() if "penalty" in name)
    wanted = {"l1_norm": 2, "l2_norm": 4, "log_barrier": 2}
    assert counts == {f"{x}_penalty{end}": n for x, n in wanted.items() for end in ("", "_grad")}
    assert not any("penalty" in name for name in opweld.to_prim(train).op_names())
    assert {"L2Norm.reg_lambda", "L2Norm_2.reg_lambda", "SGD.lr"} <= init.structure.keys()
    assert opweld.from_json(opweld.to_json(train)).op_names() == train.op_names()


def test_each_optimizer_has_the_defaults_and_formulas_of_pytorchs():
    kinds = {
        x: getattr(torch.optim, x) for x in ["Adam", "AdamW", "Adagrad", "RMSprop", "Adadelta"]
    }
    kinds |= {"LAMB": LAMB, "RowWiseAdagrad": RowWiseAdagrad}
    first = np.float32([[1, -2], [0.5, 3]])
    model, twins = opweld.Model(), {kind: torch.tensor(first, requires_grad=True) for kind in kinds}
    weights = [model.parameter(f"w{x}", (2, 2), first, optimizer=Optimizer(x)) for x in kinds]
    init, train = model.training_graphs(sum(ops.sum(ops.sin(w)) for w in weights))
    workspace = opweld.Workspace()
    workspace.run(init)
    for _ in range(3):
        workspace.run(train)
    for kind, twin in twins.items():
        optimizer = kinds[kind]([twin])
        for _ in range(3):
            optimizer.zero_grad()
            twin.sin().sum().backward()
            optimizer.step()
        change = workspace.fetch(f"w{kind}") - first
        np.testing.assert_allclose(change, twin.detach().numpy() - first, rtol=1e-3)


def test_a_sparse_table_trains_its_rows_under_a_schedule_and_resumes(tmp_path):
    model = opweld.Model()
    with use_regularizers(WEIGHT=L1Norm(1.0, proximal=True)):
        ids = model.input("ids", Spec(("n",), "int64"))
        rows = model.embedding("table", ids, 4, 2, weight_init=1.0, sparse=True)
    model.parameter("barred", (), 0.5, regularizer=LogBarrier(1), optimizer=Optimizer("SGD", lr=0))
    init, train = model.training_graphs(ops.sum(rows), Optimizer("SGD", lr=0.125))
    workspace, resumed = opweld.Workspace(), opweld.Workspace()
    workspace.run(init)
    workspace.run(train, {"ids": np.array([1, 3, 1])})
    assert workspace.fetch("table.weight")[:, 0].tolist() == [1, 0.625, 1, 0.75]
    with pytest.raises(IndexError):
        workspace.run(train, {"ids": np.array([1, 4])})
    workspace.save(tmp_path / "saved")
    resumed.load(tmp_path / "saved")
    resumed.run(train, {"ids": np.array([1]), "L1Norm.reg_lambda": 8.0})
    assert resumed.fetch("table.weight")[:, 0].tolist() == [1, 0, 1, 0.75]
    assert resumed.fetch("training.penalty") == pytest.approx(8 * 1.25 + np.log(2) / 3)


def test_bad_choices_are_refused():
    model = opweld.Model()
    loss = ops.sum(model.parameter("w", (2,)))
    for attempt, message in [
        (lambda: Optimizer("Adan"), "one of SGD, Adam"),
        (lambda: Optimizer("Adam", beta=0.9), "'betas'"),
        (lambda: Optimizer("Adam", betas=(0.9, 1)), "two numbers"),
        (lambda: Optimizer("SGD", lr=-1), "lr to be at least 0"),
        (lambda: model.parameter("v", (), optimizer="SGD"), "an opweld.Optimizer"),
        (lambda: model.configure("v", regularizer=None), "a trainable parameter: 'w'"),
        (lambda: model.training_graphs(model.parameters["w"]), "a floating scalar"),
        (lambda: model.training_graphs(ops.stop_gradient(loss)), "depends on a trainable"),
    ]:
        with pytest.raises(opweld.InvalidArgument, match=message):
            attempt()
