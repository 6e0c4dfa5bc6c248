"""The inputs of a trace: each real tensor and varying number, from when the code first uses it."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, track_tensor_tree

from opweld.errors import Unsupported
from opweld.pytorch import placement, private
from opweld.pytorch.capture.draws import Draw, SavedStates
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.dtypes import from_torch
from opweld.pytorch.guards.ledger import Ledger
from opweld.pytorch.guards.places import Place
from opweld.pytorch.guards.watcher import EagerOnly, Retrace, own_line
from opweld.pytorch.layouts import Layout, layout_of
from opweld.pytorch.private import FunctionalTensor, current_value

# PyTorch gives sizes 0 and 1 versions of their own, which a counter can do without.
LEAST_SYMBOL = 2
TRANSFORMED = "vmap and torch.func cannot be compiled; use a batch axis, or autograd.grad"
_SYMBOLS: dict[type, type] = {int: torch.SymInt, float: torch.SymFloat}
_GROWING = operator.mul, operator.lshift, operator.pow
GREATEST_NUMBER = 2**31


@dataclass
class Variation:
    """What a trace leaves symbolic, by the paths of places.

    With `likely`, that includes what tends to change along with a batch's size. With `everything`,
    it includes each axis of the arguments, and a symbol may be 1.
    """

    axes: set[tuple[int, int]] = field(default_factory=set)
    numbers: set[int] = field(default_factory=set)
    likely: bool = False
    everything: bool = False
    # Whether a trace adds what it can tell will change: a counter, or a force field's sizes.
    foresees: bool = True

    @property
    def least(self) -> int:
        return 1 if self.everything else LEAST_SYMBOL

    def has_axis(self, place: Place, tensor: Tensor, axis: int) -> bool:
        is_likely = self.everything or self.likely and (axis == 0 or not tensor.is_floating_point())
        varies = (place.path, axis) in self.axes or place.in_arguments and is_likely
        # An axis of 1 beside others is most often there to be broadcast.
        least = self.least if axis == 0 else LEAST_SYMBOL
        return varies and tensor.shape[axis] >= least and not isinstance(tensor, nn.Parameter)

    def has_number(self, place: Place, value: Any) -> bool:
        is_likely = place.in_arguments and type(value) is int and place.is_in_object()
        return place.path in self.numbers or self.likely and is_likely


@dataclass
class Operand:
    """A tensor that the code reads: the real one, its placeholder, and what the code sees.

    A float that varies is one too, as a tensor with no axes.
    """

    real: Tensor
    place: Place
    layout: Layout
    fake: Tensor
    node: torch.fx.Node
    traced: Tensor
    is_number: bool = False
    is_drawn: bool = False
    history: Any = None
    initial: Any = None
    # Whether the code has called `requires_grad_()` on it.
    is_switched_on: bool = False
    # Whether a result with a gradient has been made from it.
    is_in_history: bool = False
    # What the code sees instead of `traced`, once it has assigned to `.data`.
    rebound: Tensor | None = None

    @property
    def rank(self) -> int:
        """Arguments come first. Floats come last, and of those the random ones."""
        return 2 + self.is_drawn if self.is_number else not self.place.in_arguments


@dataclass
class Integer:
    """`symbol` is the number in `place` plus `offset`."""

    place: Place
    symbol: torch.SymInt
    offset: int
    node: torch.fx.Node


class Operands:
    """With `with_gaps`, a tensor that has gaps in memory has them in the trace too."""

    def __init__(self, fake_mode: Any, variation: Variation, with_gaps: bool) -> None:
        self.tensors: list[Operand] = []
        self.integers: list[Integer] = []
        self.draws: list[Draw] = []
        self.states = SavedStates()
        self.offender: Place | None = None  # a tensor that cannot be an operand
        self.ledger: Ledger
        self._fake_mode, self._variation, self._with_gaps = fake_mode, variation, with_gaps
        self._tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        self._by_id: dict[int, Operand] = {}
        self._kept_alive: list[Tensor] = []
        self._on_each_device: dict[Any, Tensor] = {}
        self._has_inner_gradient = False

    def find(self, x: Any) -> Operand | None:
        """The operand of a real tensor, or of its stand-in."""
        return self._by_id.get(id(x))

    def stand_in(self, x: Tensor) -> Tensor:
        if private.is_transformed(x) and not private.is_bookkeeping(x):
            refuse(TRANSFORMED)
        if isinstance(x, FunctionalTensor) or private.is_bookkeeping(x):
            return x
        operand = self._by_id.get(id(x)) or self._lift(x)
        return operand.traced if operand.rebound is None else operand.rebound

    def rebind(self, operand: Operand, new: Tensor) -> None:
        operand.rebound, self._by_id[id(new)] = new, operand
        self._kept_alive.append(new)

    def symbol_for(self, place: Place, value: float) -> Any:
        """What stands for a number that varies, or None."""
        if not self._variation.has_number(place, value):
            return None
        if isinstance(value, float):
            return self._add_float(value, place).traced.item()
        offset = 0 if place.in_arguments else LEAST_SYMBOL
        if not LEAST_SYMBOL <= value + offset < GREATEST_NUMBER:
            return None
        symbol = self._symbol(value + offset)
        self.integers.append(Integer(place, symbol, offset, self._placeholder(symbol)))
        return symbol - offset if offset else symbol

    def vary_counters(self) -> None:
        """A number that a call reads and changes would have the next call compiled anew."""
        ledger, numbers = self.ledger, self._variation.numbers
        count = len(numbers)
        for owner, key, new in ledger.journal.assignments() if self._variation.foresees else ():
            place = ledger.has_read(owner, key)
            if place is None or (kind := type(place.expected)) not in _SYMBOLS:
                continue
            if type(new) is _SYMBOLS[kind] or (type(new) is kind and new != place.expected):
                numbers.add(place.path)
        if len(numbers) > count:
            raise Retrace

    def note_inner_gradient(self) -> None:
        self._has_inner_gradient = True
        self._vary_force_field()

    def _vary_force_field(self) -> None:
        """A model that takes a gradient and a list of pairs gets other pairs whenever atoms move.

        It is among the slowest to compile, so a version for the first sizes alone is left out.
        """
        variation = self._variation
        is_open = self._has_inner_gradient and variation.foresees and not variation.likely
        if is_open and any(x.place.in_arguments and _lists_pairs(x.real) for x in self.tensors):
            variation.likely = True
            raise Retrace

    def require_no_overflow(self, graph: torch.fx.Graph) -> None:
        """Python's integers have no limit, and a kernel's have 64 bits."""
        greatest = {x.symbol.node.expr: GREATEST_NUMBER for x in self.integers}
        for node in graph.nodes if greatest else ():
            if isinstance(value := node.meta.get("val"), torch.SymInt) and node.target in _GROWING:
                bound = value.node.expr.xreplace(greatest) if node.target is operator.mul else None
                is_affected = not value.node.expr.free_symbols.isdisjoint(greatest)
                if is_affected and (bound is None or bound.is_number and abs(bound) > 2**62):
                    raise Unsupported("an integer that varies could outgrow 64 bits")

    def drawn(self, generator: Any, draw: Draw) -> Any:
        """What stands for a random float. The generator is put back when the trace ends."""
        self.states.keep(generator)
        self.draws.append(draw)
        operand = self._add_float(draw.make(generator), draw.place)
        operand.is_drawn = True
        return operand.traced.item()

    def _add_float(self, value: float, place: Place) -> Operand:
        with private.real_tensors():
            real = torch.tensor(value, dtype=torch.float64, device="cpu")
        operand = self._add(real, place, ())
        operand.is_number = True
        return operand

    def unknown_like(self, x: Tensor) -> tuple[Tensor, torch.fx.Node]:
        """A tensor whose value is filled in after the trace, and its placeholder."""
        with private.NoTorchFunction():
            with private.outside_trace(), self._fake_mode:
                fake = torch.empty_like(current_value(x))
            node = self._placeholder(fake)
            return FunctionalTensor.to_functional(fake), node

    def _lift(self, real: Tensor) -> Operand:
        if (place := self.ledger.place_of(real)) is None:
            refuse("the model uses a tensor that reached it by a way that cannot be followed")
        self.offender = place
        if private.overrides_functions(type(real)):
            message = f"a {type(real).__name__} has ops of its own; pass a plain tensor"
            raise EagerOnly(message, own_line())
        with private.NoTorchFunction():
            from_torch(real.dtype)
            layout_of(real)
            # Here, mixed devices are refused before an op trips over them.
            self._on_each_device[real.device, real.ndim > 0] = real
            placement.common_device(self._on_each_device.values())
            varies = (self._variation.has_axis(place, real, x) for x in range(real.ndim))
            shape = [self._symbol(n) if x else n for n, x in zip(real.shape, varies, strict=True)]
        self.offender = None
        operand = self._add(real, place, shape)
        self._vary_force_field()
        return operand

    def _add(self, real: Tensor, place: Place, shape: Any) -> Operand:
        with private.NoTorchFunction():
            layout = layout_of(real)
            with private.outside_trace(), self._fake_mode:
                strides = layout.strides(shape)
                fake = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
            node = self._placeholder(fake)
            with torch.inference_mode(False), torch.enable_grad():
                traced = FunctionalTensor.to_functional(fake).requires_grad_(real.requires_grad)
                if self._with_gaps and layout.gaps:
                    traced = layout.spread(traced)
                elif real.requires_grad and (place.in_arguments or not real.is_leaf):
                    # Unlike a leaf, the result of an op may be changed in place.
                    traced = traced.clone()
            operand = Operand(real, place, layout, fake, node, traced)
            operand.history, operand.initial = traced.grad_fn, current_value(traced)
        self.tensors.append(operand)
        self._by_id[id(real)] = self._by_id[id(traced)] = operand
        return operand

    def _symbol(self, size: int) -> Any:
        shapes = self._fake_mode.shape_env
        return private.size_symbol(
            shapes, f"size{len(shapes.var_to_range)}", size, self._variation.least
        )

    def _placeholder(self, value: Any) -> torch.fx.Node:
        graph = self._tracer.graph
        with graph.inserting_before(None):
            node = graph.placeholder(f"input{len(graph.nodes)}")
        with private.outside_trace():
            track_tensor_tree(value, self._tracer.proxy(node), constant=None, tracer=self._tracer)
        return node


def _lists_pairs(x: Tensor) -> bool:
    with private.NoTorchFunction():
        return x.dtype in (torch.int32, torch.int64) and x.ndim == 2 and 2 in x.shape
