"""PopTorch's enumerations. Only `OutputMode` and `ReductionType` bear on results."""

from enum import Enum

OutputMode = Enum("OutputMode", "Final EveryN All Sum Default")
ReductionType = Enum("ReductionType", "Sum Mean NoReduction")

AutoStage = Enum("AutoStage", "SameAsIpu AutoIncrement")
CommGroupType = Enum("CommGroupType", "All Consecutive Orthogonal NoGrouping")
ConnectionType = Enum("ConnectionType", "Always OnDemand Never")
DataLoaderMode = Enum("DataLoaderMode", "Sync Async AsyncRebatched")
HalfFloatCastingBehavior = Enum("HalfFloatCastingBehavior", "FloatDowncastToHalf HalfUpcastToFloat")
Liveness = Enum(
    "Liveness", "AlwaysLive OffChipAfterFwd OffChipAfterFwdNoOverlap OffChipAfterEachPhase"
)
MatMulSerializationMode = Enum(
    "MatMulSerializationMode", "InputChannels ReducingDim OutputChannels Disabled"
)
MeanReductionStrategy = Enum("MeanReductionStrategy", "Running Post")
MultiConvPlanType = Enum("MultiConvPlanType", "Parallel Serial")
OverlapMode = Enum("OverlapMode", "NoOverlap OverlapAccumulationLoop OverlapDeviceIterationLoop")
SharingStrategy = Enum("SharingStrategy", "SharedMemory FileSystem Fork ForkServer")
SyncPattern = Enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder")
