"""The benchmark's workloads, at sizes that Triton's interpreter can run.

Each gives a model, its inputs, and what makes its optimizer, or None for inference.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn

SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
# A large eps keeps a gradient that is only rounding error from becoming a whole step.
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
ADAGRAD = functools.partial(torch.optim.Adagrad, lr=0.05, eps=1e-3)


class Calls(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def scored(network, loss):
    return Calls(lambda network, *inputs: loss(network(*inputs[:-1]), inputs[-1]), network)


def skewed_edges(nodes, edges):
    return torch.stack([torch.randint(nodes, (edges,)), (torch.rand(edges) ** 3 * nodes).long()])


def _residual_norms(width):
    norms = nn.LayerNorm(width), nn.LayerNorm(width)
    return Calls(lambda first, second, x: second(x + F.gelu(first(x))), *norms)


def layer_norm_train():
    return scored(_residual_norms(96), F.mse_loss), (torch.randn(70, 96), torch.randn(70, 96)), SGD


def layer_norm_bf16_infer():
    return _residual_norms(48).bfloat16(), (torch.randn(3, 11, 48).bfloat16(),), None


def _batch_norm(layout):
    network = nn.Sequential(nn.BatchNorm2d(6), nn.ReLU(), nn.BatchNorm2d(6), nn.ReLU())
    inputs = tuple(torch.randn(4, 6, 7, 7).contiguous(memory_format=layout) for _ in range(2))
    return scored(network, F.mse_loss), inputs, SGD


def batch_norm_nchw_train():
    return _batch_norm(torch.contiguous_format)


def batch_norm_nhwc_train():
    return _batch_norm(torch.channels_last)


def scatter_reduce_infer():
    def aggregate(x, edges, weight):
        messages = x[edges[0]] * weight[:, None]
        index = edges[1, :, None].expand_as(messages)
        parts = [
            torch.zeros_like(x).scatter_reduce(0, index, messages, how, include_self=False)
            for how in ("mean", "amax", "amin")
        ]
        return torch.cat(parts, dim=1)

    return Calls(aggregate), (torch.randn(40, 12), skewed_edges(40, 200), torch.rand(200)), None


def bucketize_infer():
    lookup = Calls(lambda x, boundaries, values: values[torch.bucketize(x, boundaries)].sum(1))
    return lookup, (torch.randn(50, 32), torch.randn(31).sort().values, torch.randn(32)), None


def einsum_infer():
    def lambda_layer(keys, values, queries):
        context = torch.einsum("bukm,buvm->bkv", keys.softmax(-1), values)
        return torch.einsum("bhkn,bkv->bhvn", queries, context)

    shapes = (2, 2, 4, 20), (2, 2, 6, 20), (2, 3, 4, 20)
    return Calls(lambda_layer), tuple(map(torch.randn, shapes)), None


def _graph_network(name, layers, **options):
    import geometric  # noqa: F401
    from torch_geometric.nn import models

    network = getattr(models, name)(8, 8, num_layers=layers, out_channels=4, **options)
    inputs = torch.randn(30, 8), skewed_edges(30, 100), torch.randint(4, (30,))
    return scored(network, F.cross_entropy), inputs, ADAMW


def gcn_train():
    return _graph_network("GCN", 1)


def sage_train():
    # Only from its second layer on does a gradient pass through the edges.
    return _graph_network("GraphSAGE", 2)


def gat_train():
    return _graph_network("GAT", 1, heads=2)


def recommender_train():
    def recommend(table, buckets, top, dense, ids, boundaries):
        fields = torch.stack([table(ids), buckets(torch.bucketize(dense, boundaries)).mean(1)], 1)
        return top(torch.einsum("bik,bjk->bij", fields, fields).flatten(1)).squeeze(1)

    table = nn.EmbeddingBag(50, 8, mode="mean", sparse=True)
    top = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 1))
    network = Calls(recommend, table, nn.Embedding(8, 8), top)
    ids, boundaries = (torch.rand(12, 3) ** 3 * 49).long(), torch.linspace(-2, 2, 7)
    inputs = torch.randn(12, 5), ids, boundaries, torch.rand(12).round()
    return scored(network, F.binary_cross_entropy_with_logits), inputs, ADAGRAD


def mlp_train():
    def penalised(layers, x, labels):
        weights = layers[0].weight, layers[-1].weight
        penalty = sum(1e-3 * w.abs().sum() + 1e-3 * w.square().sum() for w in weights)
        return F.cross_entropy(layers(x), labels) + penalty

    layers = nn.Sequential(nn.Linear(12, 24), nn.LayerNorm(24), nn.ReLU(), nn.Linear(24, 10))
    return Calls(penalised, layers), (torch.randn(9, 12), torch.randint(10, (9,))), ADAMW


def _encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


def transformer_train():
    network = nn.Sequential(nn.Embedding(20, 16), _encoder(), nn.Linear(16, 20), nn.Flatten(0, 1))
    inputs = torch.randint(20, (2, 6)), torch.randint(20, (12,))
    return scored(network, F.cross_entropy), inputs, ADAMW


def resnet_train():
    body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2, padding=1),
        Calls(lambda body, x: F.relu(x + body(x)), body),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)),
    )
    return scored(network, F.cross_entropy), (torch.randn(3, 3, 8, 8), torch.randint(5, (3,))), SGD


def minilm_infer():
    def encode(words, encoder, tokens, mask):
        states = encoder(words(tokens), src_key_padding_mask=mask == 0)
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    mask = (torch.arange(7) < torch.tensor([[4], [7]])).long()
    return Calls(encode, nn.Embedding(30, 16), _encoder()), (torch.randint(30, (2, 7)), mask), None


WORKLOADS = [make for name, make in dict(globals()).items() if name.endswith(("_train", "_infer"))]
