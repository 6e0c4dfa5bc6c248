"""Builds a classifier with `Model`, then trains, saves and reloads it in a `Workspace`.

It needs no PyTorch. The data is two interleaved spirals.
"""

import tempfile
from pathlib import Path

import numpy as np

import opweld
from opweld import Spec, ops


def spirals(count, seed):
    random = np.random.default_rng(seed)
    labels, turns = random.integers(2, size=count), random.uniform(1, 7, count)
    angles = turns + np.pi * labels
    points = turns[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    points += random.normal(0, 0.2, points.shape)
    return {"batch": {"points": points.astype("float32"), "labels": labels}}


model = opweld.Model(seed=0)
batch = model.input("batch", {"points": Spec(("n", 2)), "labels": Spec(("n",), "int64")})
hidden = ops.relu(model.batch_norm("bn", model.linear("fc1", batch["points"], 64)))
hidden = ops.relu(model.layer_norm("ln", model.linear("fc2", hidden, 64)))
logits = model.linear("logits", hidden, 2)
loss = ops.cross_entropy(logits, batch["labels"])
model.output("loss", loss)
model.output("accuracy", ops.mean(ops.equal(ops.argmax(logits, 1), batch["labels"]) * 1.0))
for name, gradient in model.gradients(loss).items():
    model.assign(name, model.parameters[name] - 0.2 * gradient)

workspace = opweld.Workspace()
workspace.run(model.init_graph())
training = model.main_graph(keep=())
for step in range(500):
    workspace.feed(spirals(128, seed=step), schema=model.input_schema)
    workspace.run(training)
    if step % 100 == 0:
        print(f"step {step:3}: loss {workspace.fetch('loss'):.4f}")

restored = opweld.Workspace()
with tempfile.TemporaryDirectory() as folder:
    workspace.save(Path(folder, "spirals.safetensors"))
    restored.load(Path(folder, "spirals.safetensors"))
restored.run(model.main_graph(training=False), spirals(1000, seed=10_000))
print(f"held-out accuracy {restored.fetch('accuracy'):.1%}")
print("the intermediate value 'ln' has shape", restored.fetch("ln").shape)
assert restored.fetch("accuracy") > 0.95
