"""Random small models that keep Python state, which also changes between their calls.

`RANDOM_MODELS=500` makes the search longer.
"""

import collections
import os
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scripts import assert_plays_like_eager, gradients, numbers
from torch import nn

PLACES = [
    *("NUMBER", "self.number", "Model.shared", "self.config.inner.number", "self.slotted.number"),
    *("TABLE['a']", "self.items[0]", "self.items[-1]", "self.window[0]", "extra['number']"),
]
READS = [
    *PLACES,
    *("len(self.items)", "sum(TABLE.values())", "max(self.window)", "self.array[1]"),
    *("getattr(self, 'maybe', 2)", "TABLE.get('b', 3)", "len(x)", "self.count.item()"),
]
CHANGES = [
    "{place} = {number}",
    "{place} += 1",
    "{place} = {read}",
    "self.items.append({number})",
    "self.items = [{number}, *self.items[:2]]",
    "self.window.append({read})",
    "TABLE.update(b={number})",
    "TABLE.pop('b', None)",
    "self.maybe = {number}",
    "self.count += 1",
    "self.state = self.state * 0.5 + 1",
    "self.config = SimpleNamespace(inner=SimpleNamespace(number={number}))",
]
WORK = [
    "x = x * {read}",
    "x = x + self.state",
    "x = self.layer(x).tanh()",
    "x = x.sin() if {read} > 2 else x.cos()",
    "x = x.abs() if x.mean() > 0 else x - 1",
    "LOG.append(x.detach().sum())",
    "self.state = x.detach().mean(0)",
    "x = x + random.random()",
]
SOURCE = """
class Model(nn.Module):
    shared = 1

    def __init__(self):
        super().__init__()
        self.layer, self.state, self.array = nn.Linear(3, 3), torch.zeros(3), np.ones(2)
        self.number, self.items, self.window = 2, [1, 2], collections.deque([1], maxlen=2)
        self.config, self.slotted = SimpleNamespace(inner=SimpleNamespace(number=1)), Slotted()
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x, extra):
        global NUMBER
        {body}
        return self.layer(x).square().mean()

def change(self, x, extra, call):
    global NUMBER
    {between}
"""


class Slotted:
    __slots__ = ("number",)

    def __init__(self):
        self.number = 1.5


def random_source(seed):
    rng = random.Random(seed)

    def line(choices):
        number = rng.choice([0, 1, 2, 3, 0.5, 2.5])
        return rng.choice(choices).format(
            place=rng.choice(PLACES), read=rng.choice(READS), number=number
        )

    body = [line(rng.choice([WORK, WORK, CHANGES])) for _ in range(rng.randint(3, 7))]
    outside = [*CHANGES, "self.array[1] = {number}", "self.eval()"]
    between = [f"if call == {rng.randrange(4)}: {line(outside)}" for _ in range(4)]
    return SOURCE.format(body="\n        ".join(body), between="\n    ".join(between))


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_MODELS", "12"))))
def test_a_random_model_does_as_in_pytorch(seed):
    source = random_source(seed)

    def script(system):
        scope = {"NUMBER": 1, "TABLE": {"a": 2}, "LOG": [], "Slotted": Slotted, "nn": nn}
        scope |= {x.__name__: x for x in (torch, random, collections, SimpleNamespace)} | {"np": np}
        exec(source, scope)  # noqa: S102
        model, extra, seen = scope["Model"](), {"number": 1}, []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        run = [system.infer, system.compile, lambda x: system.step(x, optimizer)][seed % 3](model)
        for call in range(5):
            loss = run(x := numbers(2 + call % 3, 3, seed=call), extra)
            if seed % 3 == 1:
                loss.backward()
                seen.append([x.clone() for x in gradients(model)])
            seen.append(loss.detach())
            names = {"self": model, "extra": extra, "x": x}
            seen.append([float(eval(read, scope | names)) for read in READS])
            scope["change"](model, x, extra, call)
        return seen, scope["LOG"], model.state, model.state_dict()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "opweld")
        print(source)
        assert_plays_like_eager(script, None)
