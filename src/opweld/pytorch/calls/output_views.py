"""Keeps the results of a Dynamo graph sharing memory as they do in PyTorch.

Compiled code returns each result in memory of its own. After a graph break, a write to one result
must still show in an argument or another result that it is a view of.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from opweld.pytorch import private


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def split_off_views(module: GraphModule) -> tuple[GraphModule, GraphModule]:
    """A graph to compile, and one for PyTorch that turns its results into the original's.

    The second also repeats each change of grad mode, which may outlast the graph.
    """
    results = module.graph.output_node().all_input_nodes
    chains = [_chain(node) for node in results]
    bases = Counter(chain[-1] for chain in chains)
    shared = (x for x in chains if x[-1].op == "placeholder" or bases[x[-1]] > 1)
    views = {node for chain in shared for node in chain[:-1]}

    tail, needed = Graph(), list[Node]()
    copies: dict[Node, Node] = {}

    def fetch(node: Node) -> Node:
        if node not in copies:
            with tail.inserting_before(None):
                copies[node] = tail.placeholder(node.name)
            needed.insert(0, node)
        return copies[node]

    for node in module.graph.nodes:
        if node in views and example(node) is example(source := _chain(node)[1]):
            copies[node] = fetch(source)  # The op wrote in place, and has done so already.
        elif node in views or node.op == "output" or node.target is private.set_grad_enabled:
            copies[node] = tail.node_copy(node, fetch)

    head, moved = Graph(), dict[Node, Node]()
    head.graph_copy(module.graph, moved)
    head.output(tuple(moved[node] for node in needed))
    return GraphModule(module, head), GraphModule(torch.nn.Module(), tail)


def _chain(node: Node) -> list[Node]:
    """The node, what it is a view of, and so on to the tensor that owns the memory."""
    memory = _storages(node)
    source = next((x for x in node.all_input_nodes if memory & _storages(x)), None)
    # An item of a tuple of new tensors owns its memory.
    if source is None or not isinstance(example(source), Tensor) and len(_chain(source)) == 1:
        return [node]
    return [node, *_chain(source)]


def _storages(node: Node) -> set[Any]:
    tensors = (x for x in private.tree_leaves(example(node)) if isinstance(x, Tensor))
    return {x.untyped_storage() for x in tensors if x.layout == torch.strided}
