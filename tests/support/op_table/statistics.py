import numpy as np

from op_table import Row, floats, integers
from opweld.ops import attention, log_softmax, softmax
from opweld.ops.control.ignoring import Ignoring
from opweld.ops.control.row_major import by_columns
from opweld.ops.control.within import Within, spans_of
from opweld.ops.math import random, statistics
from opweld.ops.nn import losses
from opweld.ops.nn.written_attention import WrittenAttention

X, Y = floats(3, 4), floats(3, 4, seed=1)
CHANCES, TARGETS = floats(3, 4, low=0.1, high=0.9), floats(3, 4, low=0.1, high=0.9, seed=1)
LABELS, WEIGHTS = np.array([2, -100, 0]), floats(4, low=0.5)
KEY = np.array(-(2**40) - 7)
HEADS = floats(2, 3, 2), floats(1, 4, 2), floats(1, 4, 3)
VISIBLE = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 0, 1]], bool)


def like_numpy(ours, theirs, inputs=(X,), **options):
    def both_ways(function):
        return lambda x: (function(x), function(x, 1, keepdims=True))

    return Row(ours.__name__, both_ways(ours), inputs, both_ways(theirs), **options)


def plain_softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def weighted_cross_entropy(x, labels, weights):
    kept = labels >= 0
    shares = weights[labels[kept]]
    return -(np.log(plain_softmax(x))[kept, labels[kept]] * shares).sum() / shares.sum()


ROWS = [
    like_numpy(statistics.sum, np.sum),
    like_numpy(statistics.prod, np.prod),
    like_numpy(statistics.mean, np.mean),
    like_numpy(statistics.amax, np.max),
    like_numpy(statistics.amin, np.min),
    like_numpy(statistics.var, np.var, order=2),
    like_numpy(statistics.std, np.std),
    like_numpy(statistics.argmax, np.argmax, (integers(3, 9, high=3),), order=0),
    like_numpy(statistics.argmin, np.argmin, order=0),
    like_numpy(statistics.any, np.any, (VISIBLE,), order=0),
    like_numpy(statistics.all, np.all, (VISIBLE,), order=0),
    Row("overall_max", statistics.Overall("max"), (X,), np.max),
    Row(
        "vector_norms",
        lambda x: [statistics.norm(x, 1, order=p) for p in (0, 1, 2, 3, -1, np.inf, -np.inf)],
        (X,),
        lambda x: [np.linalg.norm(x, p, 1) for p in (0, 1, 2, 3, -1, np.inf, -np.inf)],
    ),
    Row(
        "logsumexp", lambda x: statistics.logsumexp(x, 1), (X,), lambda x: np.log(np.exp(x).sum(1))
    ),
    Row(
        "softmax",
        lambda x: (softmax(x, 0), log_softmax(x)),
        (X,),
        lambda x: (plain_softmax(x.astype(float), 0), np.log(plain_softmax(x.astype(float)))),
        order=2,
        dtypes=("float64", "float32", "float16", "bfloat16"),
    ),
    Row("cross_entropy", losses.cross_entropy, (X, LABELS, WEIGHTS), weighted_cross_entropy, 2),
    Row(
        "nll_loss",
        lambda x, labels, w: losses.nll_loss(log_softmax(x), labels, w),
        (X, LABELS, WEIGHTS),
        weighted_cross_entropy,
    ),
    Row(
        "smoothed_cross_entropy",
        lambda x, *targets: [losses.cross_entropy(x, y, label_smoothing=0.2) for y in targets],
        (X, LABELS, CHANCES),
    ),
    Row(
        "distance_losses",
        lambda a, b: [f(a, b) for f in (losses.mse_loss, losses.l1_loss, losses.huber_loss)],
        (X, Y),
    ),
    Row(
        "binary_losses",
        lambda p, t, w: (
            losses.binary_cross_entropy(p, t, w, reduction="sum"),
            losses.binary_cross_entropy_with_logits(p, t, None, w),
        ),
        (CHANCES, TARGETS, WEIGHTS),
    ),
    Row(
        "within",
        lambda x: Within()(x, *spans_of(x > -9, x.shape[1])) * x,
        (floats(3, 4),),
        np.square,
    ),
    Row("attention", lambda *a: attention(*a, grouped=True), (*HEADS, VISIBLE)),
    Row(
        "causal_attention_with_dropout",
        lambda key, *a: attention(*a, causal=True, dropout=0.3, random_key=key),
        (KEY, *HEADS, X),
    ),
    Row(
        "written_attention",
        WrittenAttention((("multiply", 1), ("tanh", 0), ("where", 1)), dropped=False),
        (floats(3, 2), floats(4, 2), floats(4, 3), X, VISIBLE, Y),
    ),
    Row("ignoring", Ignoring(), (X, WEIGHTS)),
    Row("by_columns", by_columns, (X,)),
    Row("dropout", lambda key, x: random.dropout(key, x, 0.4), (KEY, X)),
    Row(
        "random_draws",
        lambda key: (
            random.uniform(key, (3, 5)),
            random.uniform(key, (5,), "float64"),
            random.normal(key, (5,)),
            random.randint(key, (5,), -3, 4),
        ),
        (KEY,),
        order=0,
    ),
]
