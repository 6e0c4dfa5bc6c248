"""What the scheduler knows of the hardware. It steers speed, and never the order of a sum."""

from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.dtypes import DType

# The number of threads, which is known only at run time.
THREADS = sizes.symbol("#threads", 1, 1)
# Every buffer starts on a cache line.
ALIGNMENT = 64
# A vector whose elements lie up to this far apart takes only a longer load and a shuffle.
LONGEST_STEP = 4


@dataclass(frozen=True)
class Machine:
    """Rates are for one core and one cycle. The defaults are those of a recent x86 server."""

    vector_bytes: int
    registers: int
    level1_bytes: int
    level2_bytes: int
    level3_bytes: int
    cores: int
    multiply_adds: float = 2  # of whole vectors
    bandwidths: tuple[float, float, float] = (24, 12, 7)  # in bytes: levels 2 and 3, and memory
    launch_cycles: int = 6000  # to start all cores on a kernel, and wait for them
    bfloat16_dot: bool = False
    # Whether a little data is better prefetched into the first cache than into the second.
    prefetches_near: bool = False
    # A long reduction is cut into about this many chunks. All CPUs agree on it, and so do all GPUs.
    chunks: int = 64
    # Then a task is one tile, routines stay whole, and the points of a scatter never conflict.
    is_gpu: bool = False
    # A GPU's program waits so long for its first load. A block of fewer points leaves threads idle.
    latency_cycles: int = 0
    fewest_points: int = 1

    @property
    def grain(self) -> int:
        """Fewer cycles of work than this are not worth a task."""
        return 2 * self.launch_cycles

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
