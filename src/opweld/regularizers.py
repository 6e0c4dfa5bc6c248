"""Penalties on the loss, and constraints on a parameter after the optimizer."""

from opweld.training.regularizers.base import Regularizer
from opweld.training.regularizers.constraints import (
    BoundedGradientProjection,
    ConstantNorm,
    MaxNorm,
    SparseL1Norm,
    SparseL2Norm,
    SparseLpNorm,
)
from opweld.training.regularizers.penalties import (
    ElasticNet,
    ElasticNetL1NormTrimmed,
    GroupL1Norm,
    L0ApproxNorm,
    L1Norm,
    L1NormTrimmed,
    L2Norm,
    LogBarrier,
    LpNorm,
)
from opweld.training.regularizers.scopes import current_regularizers, use_regularizers

__all__ = [
    "BoundedGradientProjection",
    "ConstantNorm",
    "ElasticNet",
    "ElasticNetL1NormTrimmed",
    "GroupL1Norm",
    "L0ApproxNorm",
    "L1Norm",
    "L1NormTrimmed",
    "L2Norm",
    "LogBarrier",
    "LpNorm",
    "MaxNorm",
    "Regularizer",
    "SparseL1Norm",
    "SparseL2Norm",
    "SparseLpNorm",
    "current_regularizers",
    "use_regularizers",
]
