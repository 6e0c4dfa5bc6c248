"""Fits scikit-learn's diabetes data with a proximal L1 penalty, and compares with its Lasso.

Both minimise half the mean squared error plus alpha times the sum of the absolute weights.
"""

import numpy as np
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso
from sklearn.preprocessing import scale
from torch import nn

import opweld
from opweld.regularizers import L1Norm

diabetes = load_diabetes()
features = scale(diabetes.data)
x, y = torch.from_numpy(features), torch.from_numpy(diabetes.target)[:, None]

torch.manual_seed(0)
model = nn.Linear(10, 1, dtype=torch.float64)
# Proximal descent converges at 1 over the loss's largest curvature.
rate = 1 / np.linalg.eigvalsh(features.T @ features / len(features)).max()
l1 = L1Norm(0.0, proximal=True)
step = opweld.training_model(
    model,
    torch.optim.SGD(model.parameters(), lr=rate),
    loss_fn=lambda output, target: nn.functional.mse_loss(output, target) / 2,
    regularizers={"weight": l1},
)

print(f"{'alpha':>5} {'':12}", *(f"{name:>8}" for name in diabetes.feature_names))
for alpha in (20.0, 5.0, 1.0):
    l1.reg_lambda = alpha
    for _ in range(1000):
        step(x, y)
    ours = model.weight.detach().numpy()[0]
    lasso = Lasso(alpha, tol=1e-12).fit(features, diabetes.target)
    for name, weights in (("opweld", ours), ("scikit-learn", lasso.coef_)):
        print(f"{alpha:5g} {name:12}", *(f"{w:8.4f}" if w else f"{0:8}" for w in weights))
    np.testing.assert_array_equal(ours == 0, lasso.coef_ == 0)
    np.testing.assert_allclose([*ours, model.bias.item()], [*lasso.coef_, lasso.intercept_], 1e-6)
print(f"Compilations for the three strengths: {step.report().compilations}")
