"""Static programs: the Model builder and the Workspace."""

import os

import numpy as np
import pytest
from op_table import floats

import opweld
from opweld import Model, Spec, Workspace, initializers, ops
from opweld.testing import assert_close

SCHEMA = {"batch": {"ids": Spec(["n"], "int64"), "dense": Spec(("n", 3), "float32")}}
BATCH = {"batch": {"ids": np.array([1, 4, 1, 0]), "dense": floats(4, 3).astype("float32")}}


def network(seed=0):
    model = Model(seed=seed)
    batch = model.input("batch", SCHEMA["batch"])
    joined = ops.concat([model.embedding("table", batch["ids"], 5, 2), batch["dense"]], 1)
    hidden = model.batch_norm("bn", model.linear("fc", model.name("joined", joined), 6))
    model.output("result", {"features": model.layer_norm("ln", hidden)})
    return model


def started(model):
    workspace = Workspace()
    workspace.run(model.init_graph())
    workspace.feed(BATCH, schema=model.input_schema)
    return workspace


def test_schemas_are_records_of_specs():
    model = network()
    assert model.input_schema == SCHEMA
    assert model.output_schema == {"result": {"features": Spec(("n", 6), "float32")}}
    assert model.output_schema != {"result": {"features": Spec(("n", 6), "float64")}}
    assert {name: x.shape for name, x in model.parameters.items()} == {
        "table.weight": (5, 2),
        "fc.weight": (6, 5),
        **dict.fromkeys(["fc.bias", "bn.weight", "bn.bias", "ln.weight", "ln.bias"], (6,)),
    }


def test_intermediates_and_running_statistics_live_in_the_workspace():
    model = network()
    workspace = started(model)
    for _ in range(2):
        workspace.run(model.main_graph())
    table, weight, fc = workspace.fetch(["table.weight", "fc.weight", "fc"])
    assert_close(fc, np.hstack([table[BATCH["batch"]["ids"]], BATCH["batch"]["dense"]]) @ weight.T)
    assert_close(workspace.fetch("bn"), (fc - fc.mean(0)) / np.sqrt(fc.var(0) + 1e-5))
    running = workspace.fetch(["bn.running_mean", "bn.running_var"])
    assert_close(running, (0.19 * fc.mean(0), 0.81 + 0.19 * fc.var(0, ddof=1)))

    workspace.run(model.main_graph(training=False))
    bn = (fc - running[0]) / np.sqrt(running[1] + 1e-5)
    features = (bn - bn.mean(1, keepdims=True)) / np.sqrt(bn.var(1, keepdims=True) + 1e-5)
    assert_close(workspace.fetch(model.output_schema)["result"]["features"], features)
    assert_close(workspace.fetch(["bn.running_mean", "bn.running_var"]), running, tolerance=0)


def test_keep_chooses_the_intermediates():
    graph = network().main_graph(training=False, keep=["fc"])
    assert list(graph.structure) == ["fc", "result.features"]


def test_assigned_parameters_learn():
    model = Model()
    x = model.input("x", Spec(("n", 3)))
    error = model.linear("fc", x, 1) - (x @ np.float32([[1], [2], [3]]) + 4)
    for name, gradient in model.gradients(ops.mean(error * error)).items():
        model.assign(name, model.parameters[name] - 0.3 * gradient)
    workspace = Workspace()
    workspace.run(model.init_graph())
    graph = model.main_graph()
    for _ in range(60):
        workspace.run(graph, {"x": floats(64, 3).astype("float32")})
    learned = workspace.fetch(["fc.weight", "fc.bias"])
    assert_close(learned, (np.float32([[1, 2, 3]]), np.float32([4])))


def test_initialisers_follow_the_seed_and_have_their_spread():
    def first_values(seed):
        model = Model(seed=seed)
        for init in (
            initializers.he_normal,
            initializers.xavier_uniform,
            initializers.fan_in_uniform,
        ):
            model.parameter(init.__name__, (100, 200), init)
        return opweld.build(model.init_graph())()

    values = first_values(0)
    spreads = [x.std() for x in values.values()]
    np.testing.assert_allclose(spreads, np.sqrt([2 / 200, 2 / 300, 1 / 600]), rtol=0.02)
    assert_close(first_values(0), values, tolerance=0)
    assert (first_values(1)["he_normal"] != values["he_normal"]).mean() > 0.99


def test_a_layer_that_is_refused_adds_nothing():
    model = Model()
    x, other = model.input("x", Spec(("n", "width"))), Model().input("x", Spec((2, 2)))
    y = model.input("y", Spec(("n", 3)))
    for attempt, message in [
        (lambda: model.linear("fc", x, 4), r"fixed shape, got \(4, 'width'\)"),
        (lambda: model.linear("fc", y, 4, bias_init=np.zeros(3)), r"float32\[4\], got .*\[3\]"),
        (lambda: model.linear("fc", other, 4), "from elsewhere"),
        (lambda: model.linear("y", y, 4), "'y', which is taken"),
        (lambda: model.batch_norm("fc", y, layout="CHW"), "NCHW or NHWC"),
        (lambda: model.embedding("fc", y, 5, 2), "integer"),
        (lambda: model.assign("y", y), "a parameter"),
        (lambda: model.main_graph(keep=["fc"]), "got 'fc'"),
    ]:
        with pytest.raises(opweld.InvalidArgument, match=message):
            attempt()
    assert not model.parameters
    assert model.linear("fc", y, 4).shape[1] == 4


def test_a_call_that_fails_changes_nothing():
    model = network()
    workspace, graph = started(model), model.main_graph()
    before = workspace.fetch(workspace.names())
    short = {"batch": BATCH["batch"] | {"ids": np.array([0])}}
    for attempt, message in [
        (lambda: workspace.run(graph, {"batch.ids": np.array([0, 1, 5, 2])}), r"\[0, 5\), got 5"),
        (lambda: workspace.feed(short, schema=SCHEMA), "with n = 1"),
        (lambda: workspace.feed({"ids": 1}, schema=SCHEMA), "the names"),
        (lambda: workspace.feed({"fc.bias": np.ones(6), "text": "a"}), "'text' needs"),
        (lambda: workspace.fetch("fc.wieght"), "one of 'fc.weight'"),
        (lambda: Workspace().run(graph), r"'batch.ids' of type int64\[n\]"),
    ]:
        with pytest.raises(opweld.Error, match=message):
            attempt()
    assert_close(workspace.fetch(workspace.names()), before, tolerance=0)


def test_a_traced_function_runs_by_name_on_copies():
    total, workspace = np.zeros(2), Workspace()
    workspace.feed({"total": total})
    total += 100
    workspace.fetch("total")[:] = 100
    graph = opweld.trace(lambda total: {"total": total + 1}, total)
    workspace.run(graph)
    workspace.run(graph)
    assert workspace.fetch("total").tolist() == [2, 2]


def test_save_and_load(tmp_path, monkeypatch):
    arrays = {
        "half": floats(3, 2).astype("bfloat16").T,
        "scalar": np.array(True),
        "none": floats(0),
    }
    path, saved, loaded = tmp_path / "state.safetensors", Workspace(), Workspace()
    saved.feed(arrays)
    saved.save(path)

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError):
        saved.save(path, ["scalar"])
    assert list(tmp_path.iterdir()) == [path]
    loaded.load(path)
    assert_close(loaded.fetch(list(arrays)), arrays, tolerance=0)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(opweld.InvalidArgument, match="safetensors"):
        loaded.load(path)
