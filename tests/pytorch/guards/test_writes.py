"""A model's side effects happen at each call, once, and with real tensors."""

import collections
import contextlib
import dataclasses
import io
import logging
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scripts import falls_back, gradients, leaf, numbers, outcome, whole
from torch import nn

import opweld

X = numbers(2, 4)
CALLS = 0


@whole(compilations=1)
def test_counters_become_inputs(system):
    global CALLS
    CALLS, total = 0, 0.0

    class Counting(nn.Module):
        seen = 0

        def forward(self, x):
            global CALLS
            nonlocal total
            CALLS += 1
            Counting.seen += len(x)
            total += x.sum().item()
            return x * CALLS / Counting.seen

    run = system.infer(Counting())
    return [run(X) for _ in range(4)], CALLS, Counting.seen, total


@whole(compilations=2)
def test_a_counter_may_choose_the_way(system):
    model = nn.Module()
    model.step = 0

    def function(x):
        model.step += 1
        return x.sin() if model.step % 3 == 0 else x.cos()

    run = system.infer(function)
    return [run(X) for _ in range(8)], model.step


@whole
def test_containers_change_as_in_python(system):
    log, window, table = [], collections.deque(maxlen=2), collections.defaultdict(list)
    names, settings = {"a"}, {"old": 1, "kept": 2}

    def function(x):
        log.extend(row.sum() for row in x)
        window.append(x * 2)
        table["rows"].append({"first": x[0] + 1})
        names.add("b")
        settings.pop("old", None)
        settings.update(new=x.mean())
        return torch.stack(list(window)).sum(0)

    run = system.infer(function)
    results = [run(numbers(2, 4, seed=seed)) for seed in range(4)]
    return results, log, list(window), dict(table), sorted(names), list(settings.items())


@whole(compilations=1)
def test_an_append_does_not_depend_on_what_is_there(system):
    losses = []
    run = system.compile(lambda x: losses.append(x.square().mean()))
    for _ in range(3):
        run(x := leaf(3))
    sum(losses).backward()
    return losses, x.grad


@whole(compilations=3)
def test_a_cache_that_grows_has_a_symbolic_size(system):
    @dataclasses.dataclass
    class Cache:
        keys: torch.Tensor | None = None

    def attend(x, cache):
        cache.keys = x if cache.keys is None else torch.cat([cache.keys, x])
        return (x @ cache.keys.T).softmax(1), cache

    run, cache, seen = system.infer(attend), Cache(), []
    for seed in range(6):
        weights, returned = run(numbers(2, 4, seed=seed), cache)
        seen.append((weights, returned is cache))
    return seen, cache.keys


@whole
def test_an_object_that_is_made_is_new_in_each_call(system):
    class Record:
        def __init__(self, x):
            self.x, self.itself, self.later = x, self, lambda: x * 2

    holder = nn.Module()

    def function(x):
        holder.record = Record(y := x + 1)
        y.label = "shifted"
        return holder.record, y

    run = system.infer(function)
    (first, _), (second, y) = run(X), run(X * 2)
    are_one = second is holder.record is second.itself and second.x is y
    return first.x, second.later(), are_one, y.label


@whole
def test_what_is_shown_is_shown_at_each_call(system):
    logger, shown = logging.getLogger("a model"), io.StringIO()

    def function(x):
        print("rows", len(x), x.argmax())
        logger.warning("peak at %d", x.argmax().item())
        warnings.warn("mind", stacklevel=1)
        return x + 1

    run = system.infer(function)
    logger.handlers = [logging.StreamHandler(shown)]
    with contextlib.redirect_stdout(shown), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(X), run(-X), run(X[:1])
    return shown.getvalue(), [
        (str(x.message), x.lineno) for x in caught if "mind" in str(x.message)
    ]


@whole
def test_data_may_be_assigned(system):
    class Binary(nn.Linear):
        def forward(self, x):
            real = self.weight.data
            self.weight.data = real.sign() + real
            self.bias.data *= 0.5
            return super().forward(x).tanh() + real.sum()

    model = Binary(4, 2)
    run, before = system.compile(model), model.weight.data
    for _ in range(2):
        run(leaf(3, 4)).sum().backward()
    step = system.step(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn=F.mse_loss)
    found = [x.clone() for x in gradients(model)]
    return found, step(X, X[:, :2]), model.state_dict(), before


@whole
def test_an_argument_may_be_made_to_require_gradients(system):
    run, x = system.compile(lambda x: x.requires_grad_().square().sum()), numbers(3)
    run(x).backward()
    return x.requires_grad, x.grad


@whole
def test_views_share_memory(system):
    def function(x):
        y = x * 2
        return x.t()[1], y, *y.chunk(2, 1), x.detach()

    run, seen = system.compile(function), []
    for rows in (2, 3, 4):
        column, y, left, right, alias = run(x := numbers(rows, 4))
        column.zero_(), left.add_(1), y.mul_(2), alias.sub_(1)
        seen.append((x, y, right))
    _, y, left, _, _ = run(x := leaf(2, 4))
    (y.sum() + left.square().sum()).backward()
    return seen, x.grad


@falls_back("NumPy array")
def test_an_array_is_written_once_in_each_call(system):
    counts = np.zeros(2)

    def function(x):
        counts[0] += 1
        return x * 2

    run = system.infer(function)
    return [run(X) for _ in range(3)], counts


@falls_back("text")
def test_a_trace_that_is_given_up_leaves_nothing_behind(system):
    log, model = [], nn.Module()
    model.calls = 0

    def function(x):
        model.calls += 1
        log.append("before")
        try:
            log.append(f"{x.sum():.2f}")
        except BaseException:  # noqa: BLE001
            log.append("swallowed")
        finally:
            log.append("after")
        return x * model.calls

    run = system.infer(function)
    return run(X), run(-X), log, model.calls


def test_the_models_own_errors_are_raised_and_cost_no_tier():
    class BadBatch(Exception):
        pass

    def function(x):
        calls.append(len(x))
        if x.isnan().any():
            raise BadBatch
        return x @ torch.ones(4)

    calls, run = [], opweld.inference_model(function)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert outcome(run, X * torch.nan) == "BadBatch"
        assert outcome(run, X.T) == "RuntimeError"
        torch.testing.assert_close(run(X), X.sum(1))
    assert calls == [2, 4, 2] and run.report().kernels and not run.report().fallbacks


def test_a_step_that_raises_in_pytorch_changes_no_buffer():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(5, 1))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        opweld.training_model(model, loss_fn=F.mse_loss)(X, X)
    assert model[0].num_batches_tracked == 0 and not model[0].running_mean.any()


@whole(compilations=1)
def test_a_queue_is_written_at_its_pointer(system):
    queue, pointer = torch.zeros(6, 4), torch.zeros(1, dtype=torch.int64)

    def enqueue(x):
        with torch.profiler.record_function("enqueue"):
            start = int(pointer)
            queue[start : start + len(x)] = x
            pointer[0] = (start + len(x)) % len(queue)
        return queue.sum(0)

    run = system.infer(enqueue)
    return [run(X + shift) for shift in range(5)], queue


@whole
def test_an_integer_may_outgrow_64_bits(system):
    state = {"seed": 12345}

    def function(x):
        state["seed"] = (state["seed"] * 6364136223846793005 + 1) % 1000003
        return x * (state["seed"] % 7)

    run = system.infer(function)
    return [run(X) for _ in range(3)], state


@whole
def test_a_change_that_raises_is_not_repeated(system):
    items = [1]

    def function(x):
        with contextlib.suppress(ValueError):
            items.remove(2)
        return x + 1

    return system.infer(function)(X), items


@falls_back("t_ resizes")
def test_an_argument_may_be_transposed_in_place(system):
    row = (x := numbers(3, 3))[0]
    return system.infer(lambda x: x.t_() * 2)(x), row, x.stride()


def test_a_number_that_varies_cannot_divide_by_zero():
    run = opweld.inference_model(lambda x, share: (x * (1 / share), 1 / x.sum().item()))
    seen = [outcome(run, *call) for call in ((X, 1.0), (X, 2.0), (X, 0.0), (X * 0, 2.0))]
    assert [x == "ZeroDivisionError" for x in seen] == [False, False, True, True]


@whole
def test_a_mapping_with_attributes_is_written_and_then_read(system):
    class Record(dict):
        scale = 2

    record = Record()

    def function(x):
        record["last"] = x + 1
        return record["last"] * record.scale

    return system.infer(function)(X), dict(record)
