"""What the scheduler knows of the hardware. It steers speed, and never the order of a sum."""

from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.dtypes import DType

# The number of threads, which is known only at run time.
THREADS = sizes.symbol("#threads", 1, 1)
# Less work than this is not worth a task of its own on a CPU, in cycles.
GRAIN = 12_000


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    level1_bytes: int
    level2_bytes: int
    cores: int
    bfloat16_dot: bool = False
    grain: int = GRAIN
    # A long reduction is cut into about this many chunks. All CPUs agree on it, and so do all GPUs.
    chunks: int = 64
    # Then a task is one tile, routines stay whole, and the points of a scatter never conflict.
    is_gpu: bool = False

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // max(4, dtype.itemsize))

    @property
    def tile_vectors(self) -> int:
        """The width of matmul's register tile, in vectors."""
        return 4 if self.registers >= 32 else 2

    def tile_rows(self, vectors: int) -> int:
        """How many rows of accumulators fit beside one row of operands."""
        return min(12, (self.registers - vectors - 2) // vectors)

    def panel(self, dtype: DType) -> int:
        """The width of matmul's register tile, in elements."""
        return self.tile_vectors * self.lanes(dtype)
