"""Profiles the training step of a small classifier, and writes the page to the path given."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import opweld


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = (
            nn.Linear(256, 512),
            nn.LayerNorm(512),
            nn.Linear(512, 64),
        )

    def forward(self, x, labels):
        x = self.first(x)
        x = F.gelu(self.norm(x))
        return F.cross_entropy(self.head(x), labels)


model = Classifier()
step = opweld.training_model(model, torch.optim.AdamW(model.parameters()))
profile = step.profile(torch.randn(256, 256), torch.randint(64, (256,)))
print(profile)
profile.save(sys.argv[1] if sys.argv[1:] else "profile.html")
