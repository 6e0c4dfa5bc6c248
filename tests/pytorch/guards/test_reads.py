"""Whatever a model reads may change between calls, and what it does not read causes no work."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import operator
import os
import random
import threading
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scripts import assert_plays_like_eager, falls_back, numbers, whole
from torch import nn

import opweld

X = numbers(2, 4)
SCALE = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float


class Mode(enum.Enum):
    ONE = 1.0
    TWO = 2.0


class Lazy:
    def __init__(self):
        self.store = {"value": 1.0}

    def __getattr__(self, name):
        return self.store[name]

    def __getitem__(self, name):
        return self.store[name]

    @property
    def doubled(self):
        return 2 * self.store["value"]


def attribute(read=lambda x: x.value, make=lambda: SimpleNamespace(value=1.0)):
    return make, read, lambda x, value: setattr(x, "value", value)


def item(read, make=lambda: {"value": 1.0}, key="value"):
    return make, read, lambda x, value: x.__setitem__(key, value)


def lazy(read):
    return Lazy, read, lambda x, value: x.store.update(value=value)


def inherited():
    base = type("Base", (), {"value": 1.0})
    return type("Child", (base,), {})()


def default_argument():
    return lambda value=1.0: value


def in_a_cell():
    value = 1.0
    return lambda: value


# How to make a holder, to read a number from it, and to change that number.
PLACES = {
    "attribute": attribute(),
    "slot": attribute(make=lambda: Slotted(1.0)),
    "class": attribute(make=lambda: type("Settings", (), {"value": 1.0})),
    "shadowed class attribute": attribute(make=inherited),
    "base class": (
        inherited,
        lambda x: x.value,
        lambda x, v: setattr(type(x).__base__, "value", v),
    ),
    "module": (lambda: types.ModuleType("m"), lambda x: getattr(x, "value", 1.0), attribute()[2]),
    "thread": (threading.local, lambda x: getattr(x, "value", 1.0), attribute()[2]),
    "function": (lambda: lambda: None, lambda x: getattr(x, "value", 1.0), attribute()[2]),
    "tensor": (lambda: torch.ones(1), lambda x: getattr(x, "value", 1.0), attribute()[2]),
    "computed name": attribute(lambda x: getattr(x, "val" + "UE".lower())),
    "vars": attribute(lambda x: vars(x)["value"]),
    "attrgetter": attribute(operator.attrgetter("value")),
    "copy": attribute(lambda x: copy.copy(x).value),
    "deep copy": attribute(lambda x: copy.deepcopy(x).value, lambda: Slotted(1.0)),
    "asdict": attribute(lambda x: dataclasses.asdict(x)["value"], lambda: Slotted(1.0)),
    "format": attribute(lambda x: float("{0.value}".format(x))),  # noqa: UP030, UP032
    "eval": attribute(lambda x: eval("x.value")),
    "repr": attribute(lambda x: len(repr(x)) + float(repr(x)[-4:-1])),
    "getattr hook": lazy(lambda x: x.value),
    "getitem hook": lazy(lambda x: x["value"]),
    "property": lazy(lambda x: x.doubled),
    "dict": item(lambda x: x["value"]),
    "get": item(lambda x: x.get("value", 1.0), dict),
    "membership": item(lambda x: 2.0 if "value" in x else 1.0, dict),
    "values": item(lambda x: sum(x.values())),
    "keywords": item(lambda x: default_argument()(**x)),
    "merged": item(lambda x: {**x}["value"]),
    "itemgetter": item(lambda x: next(map(operator.itemgetter("value"), [x]))),
    "proxy": item(lambda x: types.MappingProxyType(x)["value"]),
    "chain map": item(lambda x: x["value"], lambda: collections.ChainMap({}, {"value": 1.0})),
    "list": item(lambda x: x[-1], lambda: [0.0, 1.0], 1),
    "slice": item(lambda x: x[1:][0], lambda: [0.0, 1.0], 1),
    "deque": item(max, lambda: collections.deque([0.0, 1.0]), 1),
    "zip": item(lambda x: sorted(zip(x, x, strict=True))[1][0], lambda: [0.0, 1.0], 1),
    "array": item(lambda x: x[1], lambda: np.ones(2), 1),
    "array method": item(lambda x: float(np.mean(x)), lambda: np.ones(2), 1),
    "nested": (lambda: [[1.0]], lambda x: max(y for y in x)[0], lambda x, v: x[0].insert(0, v)),
    "set": (set, len, set.add),
    "length": (list, lambda x: len(x) if x else -1, list.append),
    "enum": (lambda: [Mode.ONE], lambda x: x[0].value, lambda x, _: x.insert(0, Mode.TWO)),
    "default": (default_argument, lambda f: f(), lambda f, v: setattr(f, "__defaults__", (v,))),
    "cell": (in_a_cell, lambda f: f(), lambda f, v: setattr(f.__closure__[0], "cell_contents", v)),
    "partial": (
        lambda: functools.partial(dict, value=1.0),
        lambda f: f()["value"],
        lambda f, v: f.keywords.update(value=v),
    ),
    "context": (lambda: contextvars.ContextVar("v"), lambda x: x.get(1.0), lambda x, v: x.set(v)),
}


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize("name", PLACES)
def test_a_change_is_noticed(name, as_argument):
    make, read, write = PLACES[name]

    def script(system):
        holder = make()
        run = system.infer(lambda x, given=None: x * read(holder if given is None else given))
        seen = []
        for value in (None, 2.0, 3.0):
            if value:
                write(holder, value)
            seen.append(run(X, holder) if as_argument else run(X))
        return seen

    assert_plays_like_eager(script, opweld.Options(strict=True))


@whole(compilations=2)
def test_a_global_that_keeps_changing_becomes_an_input(system):
    global SCALE
    run, seen = system.infer(lambda x: (x / SCALE).softmax(1) * min(1.0, SCALE * 0.3)), []
    for SCALE in (1.0, 2.0, 3.0, 4.0, 5.0):  # noqa: B007
        seen.append(run(X))
    return seen


@whole
def test_a_number_that_an_op_needs_stays_fixed(system):
    model = nn.Sequential(nn.LeakyReLU(), nn.Softmax(0))
    run, seen = system.infer(model), []
    for model[0].negative_slope, model[1].dim in ((0.1, 0), (0.2, 1), (0.3, 0)):
        seen.append(run(X))
    return seen


@whole
def test_a_replaced_method_or_function_is_noticed(system):
    class Layer(nn.Module):
        def forward(self, x):
            return F.relu(x)

    run, relu = system.infer(Layer()), F.relu
    seen = [run(X)]
    try:
        F.relu = torch.sigmoid
        seen.append(run(X))
    finally:
        F.relu = relu
    Layer.forward = lambda self, x: -x
    return *seen, run(X)


@whole
def test_the_environment_is_a_place_like_any_other(system):
    run = system.infer(lambda x: x * float(os.environ.get("OPWELD_TEST_SCALE", "1")))
    with pytest.MonkeyPatch.context() as patch:
        first = run(X)
        patch.setenv("OPWELD_TEST_SCALE", "3")
        return first, run(X)


@whole
def test_a_weak_reference_and_a_cached_function_are_followed(system):
    owner = Lazy()
    reference, table = weakref.ref(owner), functools.cache(lambda n: torch.randn(n))
    run = system.infer(lambda x: x * reference().value + table(4))
    seen = [run(X), run(X)]
    owner.store["value"] = 2.0
    table.cache_clear()
    return *seen, run(X), table(4)


@whole(compilations=1)
def test_what_is_not_read_causes_no_compilation(system):
    def model(x, name, extra, **rest):
        kept = {key: value for key, value in extra.items() if key != "x"}
        return x * len(kept) + rest["offset"]

    run = system.infer(model)
    extras = ({"names": ("a" * n, "b"), "mask": torch.ones(n), "id": f"{n}"} for n in range(2, 6))
    return [run(X, f"file{len(x['mask'])}", x, offset=1, unused=[x]) for x in extras]


@whole
def test_text_matters_once_it_is_looked_at(system):
    run = system.infer(lambda x, how, names: getattr(x, how)() * len(",".join(names)))
    return run(X, "sin", ["a"]), run(X, "cos", ["a"]), run(X, "cos", ["abc"])


@whole(compilations=2)
def test_objects_that_become_one_are_noticed(system):
    run, a, b = system.infer(lambda x, a, b: x * (2 if a is b else 1)), Lazy(), Lazy()
    return run(X, a, b), run(X, a, a), run(X, b, a)


@whole(compilations=1)
def test_a_new_closure_of_the_same_code_is_the_same_model(system):
    run = system.infer(lambda f, x: f(x))
    return [
        run(lambda x, w=weight: x * w, X) for weight in (numbers(4, seed=1), numbers(4, seed=2))
    ]


@whole(compilations=1)
def test_an_array_becomes_a_tensor(system):
    run = system.infer(lambda x, array: x + torch.from_numpy(array))
    return [run(X, np.full(4, value, "float32")) for value in (1, 2, 3)]


@whole(compilations=2)
def test_a_symbolic_size_acts_as_an_integer(system):
    def function(x):
        assert isinstance(len(x), int) and type(x.shape[0]) is int and type(x * 1) is torch.Tensor
        return x / float(max(len(x), 3))

    run = system.infer(function)
    return [run(numbers(rows, 2)) for rows in (2, 3, 4, 5)]


@whole
def test_text_of_a_symbolic_size_is_its_number(system):
    run = system.infer(lambda x: (x * 2, f"{len(x)} rows", str(x.shape)))
    return [run(numbers(rows, 2)) for rows in (2, 3, 4)]


@whole(compilations=1)
def test_random_floats_are_drawn_at_each_call(system):
    held = np.random.default_rng(0)
    draws = lambda: held.beta(1, 1) + random.uniform(0, 1) * np.random.rand()
    run = system.infer(lambda x: x.lerp(x.flip(0), draws()))
    return [run(X) for _ in range(3)], random.random(), held.random()


@whole(compilations=3)
def test_a_draw_may_decide_whether_there_is_another(system):
    def function(x):
        return x * random.random() if random.random() < 0.5 else x.sin()

    run = system.infer(function)
    return [run(X) for _ in range(12)], random.random()


@falls_back("whose state cannot be followed")
def test_an_iterator_goes_on(system):
    class Counter:
        numbers = iter(range(1, 9))

        def __iter__(self):
            return self.numbers

    def function(x):
        for number in Counter():
            return x.sin() * number

    run = system.infer(function)
    return [run(X) for _ in range(3)]


@falls_back("torch.rand")
def test_random_integers_are_not_frozen(system):
    run = system.infer(lambda x: x.roll(np.random.randint(4), 1) * random.random())
    return [run(X) for _ in range(5)]


@falls_back("keeps being compiled anew")
def test_a_list_that_grows_and_is_read_is_not_compiled_for_ever(system):
    seen = []

    def function(x):
        seen.append(None)
        return x * len(seen)

    run = system.infer(function)
    return [run(X) for _ in range(19)]


@whole
def test_the_old_constructors_make_constants(system):
    def function(x):
        return x * torch.Tensor([1, 2, 3, 4]) + torch.FloatTensor(np.ones(4)), torch.LongTensor([2])

    return system.infer(function)(X)


@whole
def test_pytorchs_settings_are_read(system):
    run = system.compile(lambda x: x + torch.is_inference_mode_enabled())
    with torch.no_grad():
        first = run(X)
    with torch.inference_mode():
        return first, run(X)


@whole
def test_values_may_be_keys_and_lengths(system):
    scales = {1: 2.0, 2: 3.0}
    run = system.infer(lambda x, n: [y * scales[n[0].item()] for y in x.split(n.tolist(), 1)])
    return run(X, torch.tensor([1, 3])), run(X, torch.tensor([2, 2]))


@whole
def test_a_parametrization_may_be_added_to_either_module(system):
    models = nn.Linear(4, 4), nn.Linear(4, 4)
    first, second = map(system.compile, models)
    nn.utils.parametrizations.weight_norm(models[0])
    nn.utils.parametrizations.weight_norm(second)
    return first(X), first.weight, second(X), models[1].weight
