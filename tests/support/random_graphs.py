"""Random graphs of primitives, for comparing compiled code with the NumPy references."""

import random

import numpy as np

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, Type, Value
from opweld.ops.primitives import views
from opweld.ops.primitives.indexing import ScatterReduce, Take, along_axis, check_index
from opweld.ops.primitives.pointwise import cast, maximum, tanh, where
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import full
from opweld.runtime.driver import Driver
from opweld.runtime.interpreter import run_graph
from opweld.transforms.autodiff.backpropagation import backpropagate
from opweld.transforms.rewriting import replay

EXTENTS = (1, 2, 3, 4, 7, 16, 17, 33, 64, 70, 130)
LARGEST = 300_000


def run_on_cpu(graph, arrays, symbol_values, **settings):
    return Driver(graph, **settings).run([x.ctypes.data for x in arrays], symbol_values)


class RandomGraph:
    """The graph for a seed. One axis is symbolic, tuned for `typical` and run with `length`."""

    def __init__(self, seed, length, typical, steps=10):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        batch, self.length = sizes.symbol("n", typical, 2), length
        self.symbols = {batch.atoms[0]: length}
        self.arrays = {}
        rest = [self.random.choice(EXTENTS[:9]) for _ in range(self.random.randint(0, 2))]
        rest.insert(0 if self.random.random() < 0.8 else len(rest), batch)
        self.values = [self.input(tuple(rest))]
        for _ in range(steps):
            x = self.random.choice(self.values[-3:])
            step = self.random.choice(self.STEPS)
            if (made := step(self, x)) is not None:
                self.values.append(made)
        outputs = [self.values[-1], self.random.choice(self.values)]
        if self.random.random() < 0.6:
            floats = [x for x in self.arrays if x.dtype == dtypes.FLOAT64]
            loss = reduce(tanh(outputs[0]), "sum")
            grads = backpropagate([(loss, full((), 1, loss.dtype))], floats)
            outputs += [loss, *(g for g in grads if g is not None)]
        self.graph = Graph(tuple(self.arrays), tuple(outputs))
        # Some outputs overwrite an input of their type, and some other inputs are constants.
        self.updates, free = {}, dict(enumerate(self.arrays))
        for position, y in enumerate(outputs):
            fitting = [at for at, x in free.items() if x.type == y.type]
            if fitting and self.random.random() < 0.5:
                del free[self.updates.setdefault(position, self.random.choice(fitting))]
        self.constants = [at for at in free if self.random.random() < 0.3]

    def concrete(self, shape):
        return tuple(sizes.evaluate(n, self.symbols) for n in shape)

    def fits(self, shape):
        return np.prod(self.concrete(shape)) <= LARGEST

    def input(self, shape, high=None):
        concrete = self.concrete(shape)
        if high is None:
            array = self.numbers.standard_normal(concrete)
        else:
            array = (self.numbers.random(concrete) ** 3 * self.concrete([high])[0]).astype(np.int64)
        value = Value(Type(shape, np.asarray(array).dtype))
        self.arrays[value] = np.asarray(array)
        return value

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def axes(self, x):
        return self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))

    def combine(self, x):
        like = [y for y in self.values if y.shape == x.shape]
        shape = tuple(n if self.random.random() < 0.6 else 1 for n in x.shape)
        y = self.random.choice([self.input(shape), *like])
        choices = [x + y, x * tanh(y), maximum(x, y + 0.5), where(y > 0.123, x, y)]
        return self.random.choice(choices)

    def normalize(self, x):
        if x.ndim:
            kind, axes = self.random.choice(["sum", "max", "deviation"]), self.axes(x)
            return x - tanh(reduce(x, kind, axes, keepdims=True) / 50)

    def reduce(self, x):
        if x.ndim > 1:
            return tanh(reduce(x, self.random.choice(["sum", "min"]), self.axis(x)) / 9)

    def transpose(self, x):
        return views.transpose(x, self.random.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        at, even = self.axis(x), self.random.random() < 0.5
        if even and x.shape[at] in (4, 16, 64, 70) and x.ndim < 4:
            return views.reshape(x, (*x.shape[:at], 2, -1, *x.shape[at + 1 :]))
        return views.reshape(x, (*x.shape[:at], -1, *x.shape[at + 2 :]))

    def slice(self, x):
        at, step = self.axis(x), self.random.choice([1, 1, 2, -1])
        if self.concrete(x.shape)[at] > 4:
            return views.slice_axis(x, at, None if step < 0 else 1, None, step)

    def concat(self, x):
        at = self.axis(x)
        other = self.input(views.replace_axis(x.shape, at, self.random.choice(EXTENTS[:5])))
        if self.fits((*x.shape, 2)):
            return views.concat([tanh(x), other, x], at)

    def matmul(self, x):
        width, batched, turned = self.random.choice(EXTENTS), *self.random.choices([0, 1], k=2)
        batch = x.shape[:-2] if batched else ()
        if self.fits((*x.shape[:-1], width)) and self.fits((*batch, x.shape[-1], width)):
            if turned:
                return tanh(x @ views.swap_axes(self.input((*batch, width, x.shape[-1]))) / 8)
            return tanh(x @ self.input((*batch, x.shape[-1], width)) / 8)

    def index(self, x, at, count, high):
        if self.random.random() < 0.7:
            return along_axis(check_index("test", self.input((count,), high), high), at, x.ndim)
        return check_index("test", self.input(views.replace_axis(x.shape, at, count), high), high)

    def take(self, x):
        at, count = self.axis(x), self.random.choice([5, 40, 3000])
        if self.fits(views.replace_axis(x.shape, at, count)):
            return Take(at)(x, self.index(x, at, count, x.shape[at]))

    def scatter(self, x):
        at, count = self.axis(x), self.random.choice([2, 9, 50])
        if self.fits(shape := views.replace_axis(x.shape, at, count)):
            op = ScatterReduce(self.random.choice(["sum", "sum", "max"]), at)
            return tanh(op(self.input(shape), self.index(x, at, x.shape[at], count), x) / 9)

    def count(self, x):
        return x + cast(
            reduce(cast(x > 0.321, "int32"), "sum", self.axis(x), keepdims=True), x.dtype
        )

    STEPS = (combine, combine, normalize, normalize, reduce, transpose, reshape, slice, concat,
             matmul, matmul, take, scatter, count)  # fmt: skip

    def expected(self):
        return run_graph(self.graph, list(self.arrays.values()), self.symbols)

    def compiled(self, symbolic, run=run_on_cpu):
        graph, symbols = self.graph, self.symbols if symbolic else {}
        if not symbolic:
            fixed = {x: Value(Type(self.concrete(x.shape), x.dtype)) for x in graph.inputs}
            graph = Graph(tuple(fixed.values()), replay(graph.outputs, fixed, sizes=self.symbols))
        arrays = [array.copy() for array in self.arrays.values()]
        settings = {"symbols": list(symbols), "updates": self.updates, "constants": self.constants}
        results = iter(run(graph, arrays, tuple(symbols.values()), **settings))
        positions = range(len(graph.outputs))
        return [
            arrays[self.updates[at]] if at in self.updates else next(results) for at in positions
        ]
