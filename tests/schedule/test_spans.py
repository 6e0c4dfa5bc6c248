"""Attention skips the keys that a tile of queries cannot see."""

import dataclasses
import math
import re

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_like_eager
from threadpoolctl import threadpool_limits

import opweld
from opweld.backends.cpu.host import host_target
from opweld.schedule.tile import assembly


def window(rows, columns, lengths):
    gap = torch.arange(rows)[:, None] - torch.arange(columns)
    return {"attn_mask": (gap >= 0) & (gap < 70)}


def blocks(rows, columns, lengths):
    same = torch.arange(rows)[:, None] // 100 == torch.arange(columns) // 100
    return {"attn_mask": torch.where(same, 0.0, -torch.inf)}


def padding(rows, columns, lengths):
    return {"attn_mask": (torch.arange(columns) < lengths[:, None])[:, None, None]}


def scattered(rows, columns, lengths):
    """Neither end of a row's span rises with the rows, and some rows see nothing."""
    start = (torch.arange(rows) * 37 % 400)[:, None] + lengths[:, None, None, None] // 8
    return {"attn_mask": (torch.arange(columns) >= start) & (torch.arange(columns) < start + 50)}


def causal(rows, columns, lengths):
    return {"is_causal": True}


def attend(mask):
    def function(queries, keys, values, lengths):
        settings = mask(queries.shape[2], keys.shape[2], lengths)
        return F.scaled_dot_product_attention(queries, keys, values, **settings)

    return function


def inputs(rows, columns):
    tensors = (torch.randn(2, 2, n, 16, requires_grad=True) for n in (rows, columns, columns))
    return *tensors, torch.tensor([columns - 1, 65])


@pytest.mark.parametrize("mask", [causal, window, blocks, padding, scattered])
def test_results_and_gradients_match(mask):
    torch.manual_seed(0)
    assert_like_eager(attend(mask), inputs(384, 320), inputs(301, 333))


@pytest.mark.parametrize("mask", [causal, window, padding])
def test_a_key_far_from_every_span_is_never_read(mask):
    queries, keys, values, lengths = (x.detach() for x in inputs(256, 1024))
    values[:, :, 700:] = torch.nan
    run = opweld.inference_model(attend(mask), options=STRICT)
    assert run(queries, keys, values, lengths.clamp(max=300)).isfinite().all()


def test_a_mask_made_of_positions_is_not_kept():
    run, length = opweld.inference_model(attend(window), options=STRICT), 4096
    run(*inputs(length, length))
    shapes = re.findall(r": \w+\[([\d, ]+)\]", str(run.graph("loops")))
    assert max(math.prod(map(int, x.split(","))) for x in shapes) <= length * length // 16


@pytest.mark.parametrize("mask", [causal, window, padding])
@pytest.mark.parametrize(("rows", "columns"), [(100, 600), (700, 900)])
def test_gradients_have_the_same_bits_at_symbolic_sizes_and_any_thread_count(mask, rows, columns):
    def gradients(dynamic, threads):
        options = opweld.Options(strict=True, dynamic=dynamic)
        with threadpool_limits(threads):
            result = opweld.compile(attend(mask), options=options)(*given)
            return torch.autograd.grad(result, given[:3], given[0])

    torch.manual_seed(0)
    given = inputs(rows, columns)
    first = gradients(False, 2)
    for other in (gradients(True, 2), gradients(False, 5)):
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    expected = torch.autograd.grad(attend(mask)(*given), given[:3], given[0])
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-4)


def dropped(rows, columns, lengths):
    return {"dropout_p": 0.25}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mask", [causal, window, padding, scattered, dropped])
def test_a_backward_in_strips_of_queries_has_the_same_bits(mask, dynamic, monkeypatch):
    def gradients(level2_bytes):
        machine = dataclasses.replace(host.machine, level2_bytes=level2_bytes)
        target = dataclasses.replace(host, machine=machine)
        monkeypatch.setattr("opweld.runtime.backends.host_target", lambda: target)
        torch.manual_seed(1)
        options = opweld.Options(strict=True, dynamic=dynamic)
        result = opweld.compile(attend(mask), options=options)(*given)
        return torch.autograd.grad(result, given[:3], given[0])

    torch.manual_seed(0)
    host, given, widths, cut = host_target(), inputs(1100, 450), [], assembly.in_strips
    monkeypatch.setattr(assembly, "in_strips", lambda *x: widths.append(x[1]) or cut(*x))
    whole = gradients(64 << 20)
    assert not widths
    torch.testing.assert_close(gradients(128 << 10), whole, rtol=0, atol=0)
    assert widths and max(widths) < 1100 / 2
