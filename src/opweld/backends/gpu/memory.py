"""A kernel's loads and stores, with the barriers that keep its threads in step."""

from collections import Counter
from collections.abc import Callable, Collection

from opweld.backends.gpu import instructions
from opweld.backends.gpu.writer import Block, Function, Scope, common_shape, stored_as
from opweld.ir.dtypes import BOOL, INT64
from opweld.ir.scalar import Buffer

BARRIER = "tl.debug_barrier()"


class Memory:
    """Which thread holds which element is Triton's choice, and several may hold the same one.

    So a barrier stands between a store and any other access to that buffer. Accesses to the
    `written` buffers stay inside `scope`, where the nests follow one another.
    """

    def __init__(
        self,
        f: Function,
        scope: Scope,
        written: Collection[Buffer],
        pointer: Callable[[Buffer], Block],
    ) -> None:
        self.f, self.scope, self.written, self.pointer = f, scope, written, pointer
        self.loaded: set[Buffer] = set()
        self._unsettled: set[Buffer] = set()
        self._versions: Counter[Buffer] = Counter()

    def load(self, buffer: Buffer, offset: Block, mask: Block | None) -> Block:
        f, dtype = self.f, buffer.dtype
        if buffer in self._unsettled:
            self.scope.lines.append(BARRIER)
            self._unsettled.clear()
        self.loaded.add(buffer)
        operands = self._aligned(self._at(buffer, offset), mask)
        scope = f.deepest(operands, self.scope if buffer in self.written else None)
        code = f"tl.load({', '.join(map(str, operands))}{', 0' if mask else ''})"
        held = stored_as(dtype) if dtype == BOOL else dtype
        value = f.once(scope, code, held, operands[0].shape, self._versions[buffer])
        return instructions.convert(f, value, dtype)

    def prepare_stores(self, scope: Scope, buffers: Collection[Buffer]) -> None:
        if any(buffer in self.loaded or buffer in self._unsettled for buffer in buffers):
            scope.lines.append(BARRIER)

    def store(
        self, scope: Scope, buffer: Buffer, offset: Block, value: Block, mask: Block | None
    ) -> None:
        if buffer.dtype == BOOL:
            value = instructions.convert(self.f, value, stored_as(BOOL))
        operands = self._aligned(self._at(buffer, offset), value, mask)
        scope.lines.append(f"tl.store({', '.join(map(str, operands))})")
        self._unsettled.add(buffer)
        self._versions[buffer] += 1

    def finish_tile(self) -> None:
        """The next tile may touch what this one has."""
        if not self.loaded.isdisjoint(self.written):
            self.scope.lines.append(BARRIER)

    def _at(self, buffer: Buffer, offset: Block) -> Block:
        return self.f.pure("{} + {}", INT64, self.pointer(buffer), offset)

    def _aligned(self, *operands: Block | None) -> list[Block]:
        given = list(filter(None, operands))
        return [self.f.spread(x, common_shape(x.shape for x in given)) for x in given]
