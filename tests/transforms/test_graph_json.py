"""Saved graphs: what survives, what is refused, and that no edit makes one unsafe."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from op_table import floats

import opweld
from opweld import Spec, ops
from opweld.ir.graph import Type
from opweld.ops.control.opaque import Opaque
from opweld.ops.primitives.indexing import ScatterReduce, Take
from opweld.ops.primitives.routines import Nonzero
from opweld.ops.primitives.sources import as_size
from opweld.ops.primitives.views import narrow
from opweld.testing import assert_close
from opweld.transforms.serialization import schema

X, IDS = floats(6, 4), np.array([5, 0, 5])


def sample(x, ids):
    rows = ops.layer_norm(ops.take(x, ids), np.arange(4.0)).output
    return {"rows": ops.where(rows > 0, rows, -np.inf), "more": (x[1::2], None)}


def expected(x):
    rows = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * np.arange(4.0)
    return np.where(rows > 0, rows, -np.inf)[IDS], x[1::2]


GRAPH = opweld.trace(sample, Spec(("n", 4), "float64"), IDS)


def reloaded(function, *examples):
    return opweld.build(opweld.from_json(opweld.to_json(opweld.trace(function, *examples))))


def test_a_graph_comes_back_the_same():
    text = opweld.to_json(GRAPH)
    loaded = opweld.from_json(text)
    assert (str(loaded), loaded.structure) == (str(GRAPH), GRAPH.structure)
    assert opweld.to_json(loaded) == text
    assert_close(opweld.build(loaded)(X, IDS), expected(X))
    with pytest.raises(IndexError, match=r"<test_graph_json.py>:\d+ in sample"):
        opweld.build(loaded)(X[:5], IDS)


def test_a_version_1_file_still_loads():
    text = (Path(__file__).parents[1] / "recorded" / "graph_version_1.json").read_text()
    assert_close(opweld.build(opweld.from_json(text))(floats(9, 4), IDS), expected(floats(9, 4)))


def test_sizes_from_data_come_back():
    assert_close(reloaded(lambda x: x[x[:, 0] > 0][1:], X)(X), X[X[:, 0] > 0][1:])


def test_an_index_without_its_check_gains_one():
    line = floats(6)
    take = reloaded(Take(0), line, IDS)
    scatter = reloaded(ScatterReduce("set", 0), line, IDS, floats(3))
    assert_close(take(line, IDS), line[IDS])
    for bad in (IDS + 1, IDS - 1):
        with pytest.raises(IndexError):
            take(line, bad)
        with pytest.raises(IndexError):
            scatter(line, bad, floats(3))


def test_a_check_with_the_wrong_bound_is_not_believed():
    document = json.loads(opweld.to_json(opweld.trace(ops.take, X, IDS)))
    (bound,) = [n for n in document["nodes"] if n["attributes"].get("value") == 6]
    bound["attributes"]["value"] = 10**6
    with pytest.raises(IndexError):
        opweld.build(opweld.from_json(json.dumps(document)))(X, IDS + 1)


def test_a_size_from_data_gains_a_check():
    run = reloaded(lambda x, count: narrow(x, 0, 0, as_size(count)), X, np.int64(0))
    assert_close(run(X, 6), X)
    for count in (7, -1, 2**62):
        with pytest.raises(opweld.InvalidArgument, match=f"a size of {count}"):
            run(X, count)


def test_a_nonzero_with_a_false_count_is_refused():
    with pytest.raises(opweld.InvalidArgument, match="not the sum of its mask"):
        reloaded(Nonzero(1), IDS > 0)


def test_python_callbacks_are_not_saved():
    opaque = Opaque("mine", (Type(X.shape, X.dtype),), lambda x: [x])
    with pytest.raises(opweld.Unsupported, match="mine"):
        opweld.to_json(opweld.trace(opaque, X))


def first(document, op):
    return next(node for node in document["nodes"] if node["op"] == op)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=2), "version 2, and this release reads version 1"),
        (lambda d: d.update(format="other"), "format"),
        (lambda d: d.pop("outputs"), "malformed"),
        (lambda d: d.update(outputs=[999, 0]), "value 999 is not defined"),
        (lambda d: d.update(structure=[0, 0]), "structure"),
        (lambda d: d.update(structure=json.loads("[" * 40 + "]" * 40)), "nested more than 32"),
        (lambda d: d.update(nodes=[0] * 100_001), "more than 100000 nodes"),
        (lambda d: d["inputs"][1].update(shape=[1] * 33), "more than 32 axes"),
        (lambda d: d["inputs"][1].update(shape=[-3]), "negative"),
        (lambda d: first(d, "Take").update(op="Opaque"), "no op 'Opaque'"),
        (lambda d: first(d, "Take")["attributes"].update(axis="0"), "axis of Take"),
        (lambda d: first(d, "Check")["attributes"].update(error="__name__"), "check has"),
        (lambda d: first(d, "Slice")["attributes"].update(step=0), "slice has"),
        (lambda d: (n := first(d, "Pointwise"))["inputs"].extend(n["inputs"]), "do not fit"),
        (lambda d: first(d, "Constant")["attributes"]["array"]["array"][1].append(2), "32 bytes"),
        (lambda d: first(d, "Full")["attributes"].update(value={"definition": "x"}), "define_op"),
    ],
)
def test_a_damaged_graph_is_refused(damage, message):
    document = json.loads(opweld.to_json(GRAPH))
    damage(document)
    with pytest.raises(opweld.InvalidArgument, match=rf"graph at \$.*{message}"):
        opweld.from_json(json.dumps(document))


@pytest.mark.parametrize(
    ("damage", "place"),
    [
        (lambda d: d.update(version="1"), "$.version:"),
        (lambda d: d["inputs"][1].update(dtype="flaot32"), "$.inputs[1].dtype:"),
        (lambda d: d["inputs"][1].pop("name"), "$.inputs[1]: it is malformed: it lacks the key"),
        (lambda d: d["nodes"][2].update(inputs=["0"]), "$.nodes[2].inputs[0]:"),
        (lambda d: d["nodes"][2]["attributes"].update(x={}), "$.nodes[2].attributes.x:"),
        (lambda d: d["nodes"].insert(3, None), "$.nodes[3]: it needs an object"),
        (lambda d: d.update(outputs=[0, 999]), "$.outputs[1]:"),
        (lambda d: d.update(outputs=0), "$.outputs: it needs a list"),
        (lambda d: d.update(structure=[0, 0]), "$.structure:"),
    ],
)
def test_a_wrong_value_is_refused_with_its_path(damage, place):
    document = json.loads(opweld.to_json(GRAPH))
    damage(document)
    with pytest.raises(opweld.InvalidArgument, match=re.escape(f"graph at {place}")):
        opweld.from_json(json.dumps(document))


def test_a_fault_that_shows_only_in_the_whole_graph_is_traced_to_its_node():
    graph = opweld.trace(lambda mask: Nonzero(1)(mask[::-1]) + 1, IDS > 0)
    number = [type(node.op) for node in graph.nodes].index(Nonzero)
    with pytest.raises(opweld.InvalidArgument, match=rf"\$\.nodes\[{number}\]: the size of a"):
        opweld.from_json(opweld.to_json(graph))


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("", "line 1, column 1 is not JSON"),
        ('{\r\n  "format": “x”}', "line 2, column 13 is not JSON"),
        (b'\xef\xbb\xbf{"caf\xe9": 1}', "the byte at offset 8 is not text"),
        ('["[", ' + "[" * 100_000, "nested more than 32 deep at offset 37"),
        ("[1, " + "9" * 5000 + "]", "the number at offset 4 has too many digits"),
    ],
    ids=["empty", "curly quotes", "cp1252", "deep", "long number"],
)
def test_text_that_is_not_json_is_refused_with_the_place(text, place):
    with pytest.raises(opweld.InvalidArgument, match=place):
        opweld.from_json(text)


def test_text_that_is_cut_deep_or_long_is_refused(monkeypatch):
    text = opweld.to_json(GRAPH)
    for bad in (text[:-20], "[" * 100_000, b"\xff\xfe\xfa", "3"):
        with pytest.raises(opweld.InvalidArgument, match="cannot load"):
            opweld.from_json(bad)
    monkeypatch.setattr(schema, "MAX_CHARACTERS", 100)
    with pytest.raises(opweld.InvalidArgument, match="longer than 100"):
        opweld.from_json(text)
    with pytest.raises(opweld.Unsupported, match="100 characters"):
        opweld.to_json(GRAPH)


def test_text_as_a_windows_editor_saves_it():
    text = opweld.to_json(opweld.trace(lambda x: x + 1, Spec((2,))))
    assert opweld.to_json(opweld.from_json("\ufeff" + text.replace("\n", "\r\n") + "\r\n")) == text
