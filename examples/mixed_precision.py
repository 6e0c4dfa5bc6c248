"""Trains a layer-norm network in float32 and at level O2, and compares the losses.

The O2 runs start from the graph as traced, and from its decomposition into primitives.
"""

import numpy as np

import opweld
from opweld import Options, Spec, ops

model = opweld.Model(seed=0)
x, target = model.input("x", Spec((256, 32))), model.input("target", Spec((256, 4)))
hidden = x
for depth in range(2):
    hidden = ops.gelu(model.layer_norm(f"ln{depth}", model.linear(f"fc{depth}", hidden, 64)))
loss = ops.mse_loss(model.linear("head", hidden, 4), target)
model.output("loss", loss)
for name, gradient in model.gradients(loss).items():
    model.assign(name, model.parameters[name] - 0.1 * gradient)

random = np.random.default_rng(0)
inputs = random.normal(size=(256, 32)).astype("float32")
targets = np.tanh(inputs @ random.normal(size=(32, 4)) / 4).astype("float32")


def train(graph, options):
    workspace, losses = opweld.Workspace(options=options), []
    workspace.run(model.init_graph())
    workspace.feed({"x": inputs, "target": targets})
    for _ in range(50):
        workspace.run(graph)
        losses.append(workspace.fetch("loss"))
    return np.array(losses)


graph = model.main_graph(keep=())
exact = train(graph, Options())
print(f"float32: the loss falls from {exact[0]:.4f} to {exact[-1]:.4f}")
for precision in ("bfloat16", "float16"):
    for form, version in {"as traced": graph, "decomposed": opweld.to_prim(graph)}.items():
        gap = abs(train(version, Options(precision=precision, amp_level="O2")) - exact).max()
        print(f"{precision} O2, {form}: the largest gap from float32 is {gap:.1e}")
        assert 0 < gap < 1e-2
