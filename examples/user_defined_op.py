"""Defines an op outside opweld, checks it with the test kit, and shows that it fuses."""

import numpy as np

import opweld
from opweld import ops, testing


@opweld.define_op
def snake(x, *, frequency=1.0):
    """The periodic activation x + sin²(a x) / a."""
    return x + ops.square(ops.sin(frequency * x)) / frequency


@snake.define_gradient
def snake_gradient(grad, output, x, *, frequency):
    return grad * (1 + ops.sin(2 * frequency * x))


@snake.define_reference
def snake_reference(x, *, frequency):
    return x + np.sin(frequency * x) ** 2 / frequency


def layer(x):
    return snake(x, frequency=2.0)


x = np.random.default_rng(0).normal(size=(4, 8))
testing.check_reference(layer, x)
testing.check_gradients(layer, x, order=2)
testing.check_decomposition(layer, x)
testing.check_devices(layer, x.astype("float32"))
print("snake passes every check")

graph = opweld.trace(lambda x: ops.layer_norm(layer(x)).output, x)
print(graph)
print(opweld.build(graph).report())
