import numpy as np

from op_table import Row, floats
from opweld.ops.control.custom import define_op


@define_op
def cube(x, *, scale=1.0):
    return scale * x * x * x


@cube.define_gradient
def cube_gradient(grad, output, x, *, scale):
    return grad * (3 * scale) * x * x


@cube.define_reference
def cube_reference(x, *, scale):
    return scale * np.power(x, 3)


ROWS = [Row("user_defined", lambda x: cube(x, scale=0.5), (floats(5),), order=2)]
