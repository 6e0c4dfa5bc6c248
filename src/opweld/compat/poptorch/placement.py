"""Calls that place work and memory on IPUs. They are accepted, and have no effect."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T")


def no_effect(self: T, *settings: Any, **named: Any) -> T:
    """Has no effect."""
    return self


class _Setting:
    def __init__(self, *settings: Any, **named: Any) -> None:
        pass


class _Scope(_Setting):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Block(_Scope):
    @staticmethod
    def useAutoId() -> None:
        pass

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        pass


class NameScope(_Scope):
    pass


class MultiConv(_Scope):
    availableMemoryProportions = partialsTypes = enableConvDithering = no_effect
    planType = perConvReservedTiles = cycleBackOff = no_effect


def BeginBlock(layer_to_call: T, user_id: str | None = None, ipu_id: int | None = None) -> T:
    return layer_to_call


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[[T], T]:
    return lambda function: function


def removeBlocks(module: Any) -> None:
    pass


def CPU(layer_to_call: T, ID: str) -> T:
    return layer_to_call


def set_overlap_for_input(input_tensors: T, mode: Any) -> T:
    return input_tensors


def set_overlap_for_output(output_tensors: T, mode: Any) -> T:
    return output_tensors


class Stage(_Setting):
    ipu = no_effect


class Phase(_Setting):
    stage = ipus = ipu = no_effect


class PipelinedExecution(_Setting):
    def stage(self, block_id: str) -> Stage:
        return Stage()


class ShardedExecution(PipelinedExecution):
    pass


class ParallelPhasedExecution(PipelinedExecution):
    useSeparateBackwardPhase = no_effect

    def phase(self, phase: int) -> Phase:
        return Phase()


class SerialPhasedExecution(ParallelPhasedExecution):
    setTensorsLiveness = no_effect


class TensorLocationSettings:
    minElementsForOffChip = minElementsForReplicatedTensorSharding = no_effect
    useOnChipStorage = useReplicatedTensorSharding = no_effect
    useIOTilesToLoad = useIOTilesToStore = no_effect
