"""The verifier of the loop IR finds each kind of fault that is planted in a right program."""

from dataclasses import replace

import pytest

import opweld
from opweld import Spec, ops
from opweld.errors import InternalError
from opweld.ir.dtypes import INT64
from opweld.ir.loop_verifier import verify_program
from opweld.ir.loops import ReadSize
from opweld.ir.scalar import cast
from opweld.runtime.driver import Driver


@pytest.fixture(scope="module")
def program():
    def step(x, index, count):
        return ops.sum(x[ops.take(ops.sum(x, 1), index) > 0], 0), count + 1

    specs = Spec((9000, 64), "float32"), Spec((9000,), "int64"), Spec((), "int64")
    return Driver(opweld.trace(step, *specs), updates={1: 2}).program


def with_first_nest(program, change):
    first, *others = program.steps
    nests = change(first.nests[0]), *first.nests[1:]
    return replace(program, steps=(replace(first, nests=nests), *others))


def with_wrong_dtype(nest):
    return replace(nest, stores=tuple(replace(x, value=cast(x.value, INT64)) for x in nest.stores))


def in_one_slot(program):
    return replace(program, regions=((tuple(x for r in program.regions for s in r for x in s),),))


FAULTS = {
    "no loop runs over": lambda x: with_first_nest(x, lambda nest: replace(nest, loops=())),
    "another dtype": lambda x: with_first_nest(x, with_wrong_dtype),
    "before it is written": lambda x: replace(x, steps=x.steps[1:]),
    "is not read yet": lambda x: replace(
        x, steps=tuple(step for step in x.steps if not isinstance(step, ReadSize))
    ),
    "have no memory": lambda x: replace(x, regions=()),
    "alive in one slot": in_one_slot,
    "fail after an update": lambda x: replace(
        x, steps=(*x.steps, next(step for step in x.steps if isinstance(step, ReadSize)))
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_found(program, message):
    verify_program(program)
    faulty = FAULTS[message](program)
    if message == "fail after an update":
        faulty = replace(faulty, regions=(tuple((x,) for x in in_one_slot(program).regions[0][0]),))
    with pytest.raises(InternalError, match=message):
        verify_program(faulty)
