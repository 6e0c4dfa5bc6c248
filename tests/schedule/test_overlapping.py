"""A tile's products fetch the rows of the next tile."""

import dataclasses
import re

import pytest
import torch
from eager import STRICT, assert_same

import opweld
from opweld.backends.cpu.host import host_target


def message_passing(x, attributes, weight, pairs):
    messages = (attributes @ weight).tanh() * x[pairs[0]]
    return torch.zeros_like(x).index_add(0, pairs[1], messages)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("terms", "width"), [(64, 64), (116, 40), (64, 200)])
def test_gathered_rows_are_fetched_by_indices_that_exist(terms, width, dynamic, monkeypatch):
    host = host_target()
    machine = dataclasses.replace(host.machine, level2_bytes=1 << 20)
    target = dataclasses.replace(host, machine=machine)
    monkeypatch.setattr("opweld.runtime.backends.host_target", lambda: target)
    torch.manual_seed(0)
    nodes, edges = 40_000, 50_001
    shapes = (nodes, width), (edges, terms), (terms, width)
    inputs = *(torch.randn(shape) / 4 for shape in shapes), torch.randint(nodes, (2, edges))
    options = opweld.Options(strict=True, dynamic=True) if dynamic else STRICT
    run = opweld.inference_model(message_passing, options=options)
    assert_same(run(*inputs), message_passing(*inputs), 1e-3)
    hints = re.findall(r"prefetch (\w+)\[(.*)\] for step in", run.graph("loops"))
    assert len({name for name, _ in hints}) == 2
    assert all(re.search(r"t\d+\[min\(", address) for _, address in hints)


def test_products_within_a_span_set_no_pace():
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    x, run = torch.randn(1, 16, 2048, 64), opweld.inference_model(attend, options=STRICT)
    assert_same(run(x), attend(x), 1e-3)
    assert "for step in" not in run.graph("loops")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_product_fetches_the_long_rows_that_come_next(dynamic, monkeypatch):
    host = host_target()
    machine = dataclasses.replace(host.machine, level2_bytes=1 << 20)
    target = dataclasses.replace(host, machine=machine)
    monkeypatch.setattr("opweld.runtime.backends.host_target", lambda: target)

    def heads(x, weights):
        return (x.softmax(-1) @ weights).softmax(-2)

    inputs = torch.randn(65, 48, 128), torch.randn(65, 128, 64)
    options = opweld.Options(strict=True, dynamic=dynamic)
    run = opweld.inference_model(heads, options=options)
    assert_same(run(*inputs), heads(*inputs), 1e-3)
    wanted = set(re.findall(r"prefetch \d+ from (\w+)\[", run.graph("loops")))
    assert wanted == {"in0", "in1", "out0"}
