"""Prunes the input pixels of a digits network, and prints its accuracy against its sparsity.

Each pixel's column of the first layer is a group, so the proximal group lasso removes whole pixels.
One network trains on while the strength rises, and the step compiles once.
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import opweld
from opweld.regularizers import GroupL1Norm, L2Norm

STEPS = 600  # for each strength

images, digits = load_digits(return_X_y=True)
parts = train_test_split(images.astype("float32") / 16, digits, random_state=0, stratify=digits)
pixels, held_out_pixels, labels, held_out_labels = map(torch.from_numpy, parts)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
lasso = GroupL1Norm(0.0, groups=[1] * 64, proximal=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, STEPS)
step = opweld.training_model(
    model,
    optimizer,
    loss_fn=nn.functional.cross_entropy,
    # Without the L2 penalty, the second layer would grow to make up for a shrinking first one.
    regularizers={"0.weight": lasso, "2.weight": L2Norm(1e-3)},
)

print("strength  pixels kept  sparsity  held-out accuracy")
results = []
for strength in (0.0, 0.003, 0.01, 0.02, 0.04, 0.07, 0.1):
    lasso.reg_lambda = strength
    for _ in range(STEPS):
        step(pixels, labels)
        scheduler.step()
    kept = model[0].weight.any(0)
    accuracy = (model(held_out_pixels).argmax(1) == held_out_labels).float().mean().item()
    results.append((count := int(kept.sum()), accuracy))
    print(f"{strength:8g}  {count:11}  {1 - count / 64:8.0%}  {accuracy:17.1%}")

print("\nThe pixels that are left:")
for row in kept.view(8, 8):
    print(*("#" if is_kept else "." for is_kept in row))
assert any(count <= 32 and accuracy > 0.9 for count, accuracy in results)
