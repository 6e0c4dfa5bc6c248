import numpy as np

from op_table import Row, floats, integers
from opweld import ops
from opweld.ops.indexing.grouped_scatter import GroupedScatter
from opweld.ops.math.scans import running_extreme
from opweld.ops.primitives.indexing import check_index

SCATTERED = floats(4, 3), integers(6, 3, high=3), floats(6, 3)
BAGGED = floats(5, 3), np.array([1, 4, 0, 2, 3]), np.array([0, 2, 2])


def scatter(kind, include_self):
    def function(base, index, source):
        return ops.scatter(base, index, source, kind=kind, include_self=include_self)

    return Row(f"scatter_{kind}_{'with' if include_self else 'without'}_base", function, SCATTERED)


def embedding_bag(mode):
    return Row(f"embedding_bag_{mode}", lambda *xs: ops.embedding_bag(*xs, mode=mode), BAGGED)


def einsum(equation, *shapes):
    return Row(
        f"einsum_{equation}",
        lambda *xs: ops.einsum(equation, *xs),
        tuple(floats(*shape, seed=seed) for seed, shape in enumerate(shapes)),
        lambda *xs: np.einsum(equation, *xs),
    )


def two_scatters(base, index, source):
    index = check_index("scatter", index, base.shape[0])
    return GroupedScatter("sum", 0, 2)(base, index, source, base, index, source * source)


ROWS = [
    *(scatter(kind, False) for kind in ("sum", "prod", "max")),
    *(scatter("mean", include_self) for include_self in (False, True)),
    Row("grouped_scatter", two_scatters, SCATTERED),
    Row(
        "set_available_memory",
        lambda *xs: ops.set_available_memory(ops.scatter(*xs, kind="sum") + 1, 0.5),
        SCATTERED,
    ),
    Row(
        "grouped_matmul",
        ops.grouped_matmul,
        (floats(6, 3), floats(3, 3, 2), np.array([1, 3, 3, 5])),
        lambda x, w, _: np.concatenate(
            [0 * x[:1, :2], x[1:3] @ w[0], x[3:5] @ w[2], 0 * x[5:, :2]]
        ),
        order=2,
    ),
    Row("gather", ops.gather, SCATTERED[:2], lambda x, i: np.take_along_axis(x, i, 0), order=2),
    Row("getitem", lambda x, i: x[::-1, i - 2], SCATTERED[:2], lambda x, i: x[::-1, i - 2]),
    Row("embedding", ops.embedding, SCATTERED[:2], lambda w, ids: w[ids], order=2),
    *map(embedding_bag, ("mean", "max")),
    Row(
        "segment_mean",
        lambda x, lengths: ops.segment_reduce(x, "mean", lengths=lengths),
        (floats(5, 2), np.array([2, 3])),
        lambda x, lengths: np.stack([x[:2].mean(0), x[2:].mean(0)]),
    ),
    Row("running_sum", ops.cumsum, (floats(2, 5),), lambda x: x.cumsum(-1), order=2),
    Row("running_product", ops.cumprod, (floats(2, 5),), lambda x: x.cumprod(-1), order=2),
    Row(
        "running_max",
        lambda x: running_extreme("max", x, 0)[0],
        (floats(5, 2),),
        np.maximum.accumulate,
    ),
    Row("sort", lambda x: ops.sort(x, 0).values, (floats(5, 2),), lambda x: np.sort(x, 0)),
    Row("topk", lambda x: ops.topk(x, 2).values, (floats(2, 5),), lambda x: -np.sort(-x)[:, :2]),
    *(
        Row(
            f"searchsorted_{count}",
            ops.searchsorted,
            (np.linspace(-1.5, 1.5, count), floats(40)),
            np.searchsorted,
            order=0,
        )
        for count in (15, 21, 5000)
    ),
    einsum("nnf->f", (3, 3, 2)),
    einsum("ab,cbd,ad->ca", (2, 3), (4, 3, 2), (2, 2)),
    einsum("ukm,uvm->kv", (2, 2, 16), (2, 3, 16)),
]
