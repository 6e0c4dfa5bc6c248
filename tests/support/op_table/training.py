import numpy as np

from op_table import Row, floats
from opweld import ops, regularizers
from opweld.ops.indexing.row_sparse import Rows
from opweld.ops.primitives.indexing import check_index

IDS = np.array([3, 1, 3, 0])

ROWS = [
    Row(
        "row_sparse",
        lambda x, ids: Rows(check_index("ids", ids, 5), x).table(5),
        (floats(4, 2), IDS),
    ),
    Row(
        "sparse_embedding",
        lambda table, ids: ops.embedding(table, ids, sparse=True),
        (floats(5, 2), IDS),
        lambda table, ids: table[ids],
    ),
    Row(
        "penalty",
        lambda weight: regularizers.L2Norm(0.5).penalty(weight),
        (floats(3, 2),),
        lambda weight: 0.5 * np.square(weight).sum(),
        order=2,
    ),
    Row(
        "constrained_rows",
        lambda weight, ids: regularizers.SparseL2Norm(0.25).constrain(weight, ids),
        (floats(5, 2), IDS),
        lambda weight, ids: weight * np.where(np.isin(np.arange(5), ids), 0.75, 1)[:, None],
    ),
]
