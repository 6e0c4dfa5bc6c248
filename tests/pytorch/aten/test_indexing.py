"""PyTorch's indexing ops through capture, their errors, and whole graph networks."""

import copy
import logging

import geometric  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
from eager import assert_like_eager
from torch import nn
from torch.utils._pytree import tree_leaves
from torch_geometric.nn import GCNConv, global_mean_pool, models

import opweld

STRICT = opweld.Options(strict=True)
T = torch.tensor


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_matches(function, *args):
    """Compares the results and the gradients of float arguments with eager's."""

    def observe(run):
        given = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
        results = tree_leaves(run(*given))
        if trained := [y for y in results if y.requires_grad]:
            generator = torch.Generator().manual_seed(1)
            seeds = [torch.rand(y.shape, generator=generator).to(y.dtype) for y in trained]
            torch.autograd.backward(trained, seeds)
        return results, [x.grad for x in given]

    compiled = opweld.compile(function, options=STRICT)
    torch.testing.assert_close(observe(compiled), observe(function), equal_nan=True)


def infer(function, *args, options=STRICT):
    predict = opweld.inference_model(function, options=options)
    torch.testing.assert_close(predict(*args), function(*args), rtol=1e-4, atol=1e-4)
    return predict


def rewrites(predict):
    return [rewrite.name for rewrite in predict.report().rewrites]


def test_scatters():
    def function(x, index, source):
        flat, once = index[:, 0], T([3, 0])
        return (
            x.scatter(0, index, 2.5),
            (x + 1).scatter_add_(-2, index, source),
            x.scatter_add(0, index[:2, :1], source.detach()),
            x.scatter_reduce(0, index, source, "amin", include_self=False),
            x.scatter_reduce(0, index[:, :2], source[:, :2], "mean"),
            x.index_add(0, flat.int(), source, alpha=-2),
            x.clone().index_reduce_(0, flat, source, "prod"),
            x.index_copy(0, once, source[:2]),
            x.index_fill(-1, T([-1, 0]), 7),
            x.index_fill(0, flat, source[0, 0]),
            x.put(flat - 3, source[:, 0], accumulate=True),
            x[0, 0].scatter_add(0, T(0), source[0, 0]),
            (x > 0).scatter_add(0, index, source > 0),
        )

    assert_matches(function, torch.randn(5, 3), torch.randint(4, (6, 3)), torch.randn(6, 3))


def test_gathers_and_subscripts():
    def function(x, index):
        written = x.clone()
        written[x > 0.5] = 0
        written[:, x[0, :, 0] > 0] = x[0, 0]
        written[T([2, 0]), :, T([1, -1])] = x[1, :, :2].T
        return (
            written,
            x.gather(1, index[None]),
            x.index_select(-1, index[0]),
            x.take(index - 5),
            x.take_along_dim(index[:1, :1, None], 1),
            x[index, :, index[0] - 3],
            x[:, index[0], None, 1:],
            x.index_put((index,), x[0], accumulate=True),
        )

    assert_matches(function, torch.randn(3, 4, 5), torch.randint(3, (2, 2)))


def test_sizes_that_depend_on_data():
    def function(x, counts):
        mask, written = x[:, 0] > 0, x.clone()
        written[mask] = x[mask] * 2
        return (
            written,
            x[mask].sum(0),
            x[x > 0],
            x.masked_select(x < 0),
            x.masked_scatter(x > 0, x * 3),
            x.relu().nonzero(),
            x[torch.where(x > 1)],
            x.repeat_interleave(counts, 0),
            x.repeat_interleave(counts, 0, output_size=8),
            x.repeat_interleave(2),
        )

    assert_matches(function, torch.randn(6, 3), T([1, 0, 4, 1, 2, 0]))


@pytest.mark.filterwarnings("ignore:opweld")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_a_weighted_bincount_has_eagers_dtype(dtype):
    def function(counts, weights):
        return counts.bincount(weights, minlength=2) / 2

    # An older tracer has the dtype wrong, so there the call leaves the first tier.
    options = opweld.Options(strict=torch.__version__ >= "2.13")
    given = T([1, 0, 4, 1, 2, 0]), (3 * torch.randn(6)).to(dtype)
    torch.testing.assert_close(opweld.compile(function, options=options)(*given), function(*given))


def test_embeddings():
    def function(weight, ids, scale):
        flat, starts = ids.flatten(), T([0, 1, 1, 7])
        return (
            F.embedding(ids, weight, padding_idx=-2, scale_grad_by_freq=True),
            *(F.embedding_bag(ids, weight, mode=mode, padding_idx=1) for mode in ("mean", "max")),
            F.embedding_bag(ids, weight, mode="sum", per_sample_weights=scale),
            F.embedding_bag(flat.int(), weight, starts.int(), mode="mean"),
            torch.segment_reduce(weight, "max", lengths=T([2, 3])),
            torch.segment_reduce(scale, "mean", offsets=T([[0, 1, 4]] * 3), axis=1),
        )

    assert_matches(function, torch.randn(5, 3), torch.randint(5, (3, 4)), torch.randn(3, 4))


def test_max_norm_rescales_the_rows_that_are_read():
    ours, ids = nn.Embedding(6, 3, max_norm=1.0), T([4, 1, 4])
    theirs = copy.deepcopy(ours)
    torch.testing.assert_close(opweld.inference_model(ours, options=STRICT)(ids), theirs(ids))
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_bags_of_one_length_need_no_scatter():
    predict = infer(nn.EmbeddingBag(9, 4).requires_grad_(False), torch.randint(9, (5, 3)))
    assert "scatter_reduce" not in predict.graph("optimized").op_names()


def test_sorts_scans_and_searches():
    def function(x, edges):
        order = edges.argsort()
        return (
            x.sort(0, descending=True),
            x.sort(stable=True, dim=0),
            x.topk(2, largest=False),
            x.kthvalue(2, 0),
            x.cumsum(0, dtype=torch.float64),
            (x > 0).cumsum(1),
            x.cumprod(1),
            x.cummax(0),
            torch.bucketize(x, edges),
            torch.bucketize(x.int(), edges, right=True, out_int32=True),
            torch.bucketize(0.5, edges.int()),
            torch.searchsorted(edges, x, side="right", sorter=order),
            torch.searchsorted(x, x.flip(1)),
        )

    assert_matches(function, torch.randn(4, 5) * 2, torch.randn(6) * 2)


def test_contractions():
    def function(a, b):
        return (
            torch.einsum("a b c, b c d", a, b),
            torch.einsum("...c,bcd,b...->d", a[0], b, a[0, :, :1]),
            torch.einsum("ab->", a[0].int()),
            torch.tensordot(a, b),
            torch.tensordot(a, b, ([-1], [1])),
            torch.meshgrid(a[0, 0], b[0, 0], indexing="xy"),
            torch.cartesian_prod(a[0, 0], b[0, 0]),
        )

    assert_matches(function, torch.randn(2, 3, 4), torch.randn(3, 4, 5))


def test_cross_products():
    def function(a, b):
        whole = (4 * a).long()
        return (
            torch.linalg.cross(a, b),
            torch.linalg.cross(a[:1], b, dim=1),
            torch.cross(whole, whole.flip(0), dim=-1),
        )

    assert_matches(function, torch.randn(4, 3, 3), torch.randn(4, 3, 3))


def test_halves_accumulate_in_float32():
    def function(x, index):
        return x.new_zeros(2).index_add(0, index, x), x.cumsum(0)[-1]

    predict = opweld.inference_model(function, options=STRICT)
    total, last = predict(torch.ones(1024, dtype=torch.bfloat16), torch.zeros(1024, dtype=int))
    assert total.tolist() == [1024, 0] and last == 1024


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, i: x.index_select(0, i), -1, r"index_select needs indices in \[0, 4\), got -1"),
        (lambda x, i: x[i], -5, r"index needs indices in \[-4, 4\), got -5 at position 1"),
        (
            lambda x, i: x.scatter_add_(0, i[:, None].expand(2, 3), x + 1),
            4,
            r"scatter_add .* got 4",
        ),
        (lambda x, i: F.embedding_bag(T([0, 1]), x, i), 3, r"offsets .* \[0, 2\], got 3"),
    ],
)
def test_a_bad_index_raises_and_changes_nothing(function, bad, message):
    x = torch.ones(4, 3)
    with pytest.raises(IndexError, match=message) as caught:
        opweld.inference_model(function, options=STRICT)(x, T([0, bad]))
    assert "test_indexing.py" in str(caught.value) and isinstance(caught.value, opweld.Error)
    assert x.eq(1).all()


def test_a_masked_write_of_the_wrong_length_raises():
    def function(x, values):
        return x.index_put((x > 0,), values)

    predict = infer(function, T([1.0, -1, 2]), T([5.0, 6]))
    with pytest.raises(opweld.InvalidArgument, match="length of 3 .* got 2"):
        predict(T([1.0, 1, 2]), T([5.0, 6]))


def test_rewrites_are_reported_and_logged(caplog):
    def function(x, index):
        index = index[:, None].expand(-1, x.shape[1])
        messages = x.gather(0, index)
        return [x.scatter_add(0, index, source) for source in (messages, messages.exp())]

    with caplog.at_level(logging.DEBUG, "opweld"):
        predict = infer(function, torch.randn(5, 3), torch.randint(5, (9,)))
    for name in ("remove_index_expansion", "gather_to_take", "group_scatters"):
        assert name in rewrites(predict) and name in caplog.text
    assert "group=2" in str(predict.graph("optimized"))


def test_available_memory_reaches_the_scatter_behind_cheap_ops():
    def function(index, source, share=0.25):
        total = torch.zeros(5, 8).index_add(0, index, source)
        return opweld.set_available_memory(total * 2 + 1, share), total

    args = torch.randint(5, (20,)), torch.randn(20, 8)
    lines = str(infer(function, *args).graph("optimized")).splitlines()
    assert ["memory_share=0.25" in line for line in lines if "scatter_reduce" in line] == [True]
    assert_matches(function, *args)
    for share in (0, 1.5, float("nan")):
        with pytest.raises(opweld.InvalidArgument, match=r"share in \(0, 1\]"):
            function(*args, share)


class GraphClassifier(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, edges, graph, labels):
        return F.cross_entropy(global_mean_pool(self.network(x, edges), graph), labels)


@pytest.mark.parametrize("network", [models.GCN, models.GAT, models.GraphSAGE])
def test_stock_models_train_on_changing_graphs(network):
    ours = GraphClassifier(network(6, 8, num_layers=1, out_channels=8))
    theirs = copy.deepcopy(ours)
    step = opweld.training_model(ours, torch.optim.SGD(ours.parameters(), 0.1), options=STRICT)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for nodes, edges, graphs in (20, 70, 4), (33, 90, 5), (17, 120, 3):
        links, owner = torch.randint(nodes, (2, edges)), torch.arange(nodes) * graphs // nodes
        batch = torch.randn(nodes, 6), links, owner, torch.randint(8, (graphs,))
        optimizer.zero_grad()
        (loss := theirs(*batch)).backward()
        optimizer.step()
        torch.testing.assert_close(step(*batch), loss.detach())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert step.report().compilations <= 2


def test_a_sparse_adjacency():
    adjacency = (torch.rand(7, 7) * (torch.rand(7, 7) < 0.3)).to_sparse_csr()
    x = torch.randn(7, 4)
    infer(lambda a, x: [a @ x, *(torch.sparse.mm(a, x, r) for r in ("mean", "amax"))], adjacency, x)
    infer(GCNConv(4, 3, normalize=False).requires_grad_(False), x, adjacency)


def test_changing_sizes_compile_twice_at_most():
    def function(x, ids, edges, starts):
        return (
            torch.bucketize(x, edges),
            F.embedding_bag(ids, x),
            F.embedding_bag(ids.flatten(), x, starts, mode="max"),
            x.scatter(1, ids[:, :1] % 3, 9.0),
            x.gather(1, ids % 3),
            x.topk(2, 0),
            torch.einsum("nf,mf->mn", x, x.cumsum(0)),
        )

    predict = opweld.inference_model(function, options=STRICT)
    for rows, bags, count in (7, 4, 5), (12, 6, 9), (9, 9, 30):
        ids, starts = torch.randint(rows, (bags, 2)), torch.arange(bags - 1)
        args = torch.randn(rows, 3), ids, torch.randn(count), starts
        torch.testing.assert_close(predict(*args), function(*args))
    assert predict.report().compilations <= 2


def test_a_bag_scales_each_row_by_its_own_frequency():
    # PyTorch's CPU kernel divides by the count of another id, so the values are given here.
    table = nn.EmbeddingBag(5, 1, mode="sum", scale_grad_by_freq=True)
    opweld.compile(table, options=STRICT)(T([[4, 1, 4], [4, 2, 1]])).sum().backward()
    torch.testing.assert_close(table.weight.grad.flatten(), T([0.0, 1, 1, 0, 1]))


@pytest.mark.parametrize("function", [torch.unique, torch.unique_consecutive])
@pytest.mark.skipif(torch.__version__ < "2.13", reason="its tracer gives counts the dtype of x")
def test_distinct_elements(function):
    def parts(x):
        return function(x), *function(x, return_inverse=True, return_counts=True)

    assert_like_eager(parts, *((torch.randint(-3, 4, (5, 7)),) for _ in range(2)))
    assert_like_eager(parts, (torch.tensor([0.5, 0.0, 0.5, 0.5, torch.inf]),))


def test_sparse_matrices_that_the_model_builds():
    def coarsen(places, values, kept):
        listed = torch.sparse_coo_tensor(places, values, (6, 6))
        chosen = listed.index_select(1, kept).to_sparse_csr()
        product = chosen.t().to_sparse_csr() @ (listed.to_sparse_csr() @ chosen)
        return product @ torch.eye(3), product.crow_indices(), listed.coalesce().indices()

    assert_like_eager(
        coarsen, (torch.randint(6, (2, 15)), torch.randn(15), torch.tensor([4, 0, 2]))
    )


def test_a_sparse_matrix_that_leaves_the_model_is_the_real_one():
    def build(places, values):
        return torch.sparse_coo_tensor(places, values, (3, 3))

    given = torch.tensor([[0, 2], [1, 1]]), torch.randn(2)
    with pytest.warns(RuntimeWarning, match="opweld"):
        assert torch.equal(opweld.compile(build)(*given).to_dense(), build(*given).to_dense())
