"""`poptorch.Options` and the groups of settings inside it."""

import ast
import copy
import operator
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch

from opweld.compat.poptorch import enums, placement
from opweld.compat.poptorch.enums import OutputMode, ReductionType
from opweld.compat.poptorch.placement import no_effect
from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.graph import reject
from opweld.ir.source import current_source


def refuse(what: str, way_out: str) -> NoReturn:
    raise Unsupported(f"{what} is not available in opweld; {way_out}", current_source())


def _positive(call: str, number: Any) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__") or number < 1:
        reject(call, "a positive integer", repr(number))
    return operator.index(number)


class _Group:
    """Settings that are frozen once a model or a loader depends on them."""

    frozen = False

    def _set(self, **values: Any) -> Self:
        if self.frozen and any(getattr(self, name) != x for name, x in values.items()):
            message = "these options are frozen, as a model or a loader uses them; change a clone()"
            raise InvalidArgument(message, current_source())
        vars(self).update(values)
        return self


class TrainingOptions(_Group):
    gradient_accumulation = 1
    accumulation_and_replication_reduction_type = ReductionType.Mean

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        count = _positive("gradientAccumulation", gradient_accumulation)
        return self._set(gradient_accumulation=count)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        if reduction_type not in (ReductionType.Sum, ReductionType.Mean):
            reject("accumulationAndReplicationReductionType", "Sum or Mean", reduction_type)
        return self._set(accumulation_and_replication_reduction_type=reduction_type)

    setMeanAccumulationAndReplicationReductionStrategy = no_effect
    setAutomaticLossScaling = setConvolutionDithering = no_effect


class PrecisionOptions(_Group):
    stochastic_rounding = floating_point_exceptions = False

    def enableStochasticRounding(self, enabled: bool) -> Self:
        """A model with float16 weights is then refused. No other is affected."""
        return self._set(stochastic_rounding=enabled)

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        """A call whose results hold a NaN or a positive infinity then raises an error."""
        return self._set(floating_point_exceptions=enabled)

    def halfFloatCasting(self, half_float_casting: enums.HalfFloatCastingBehavior) -> Self:
        if half_float_casting is not enums.HalfFloatCastingBehavior.HalfUpcastToFloat:
            refuse("FloatDowncastToHalf", "cast the tensors with .half()")
        return self

    setPartialsType = runningStatisticsAlwaysFloat = no_effect


class DistributedOptions(_Group):
    processId, numProcesses = 0, 1

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        if process_id not in range(_positive("configureProcessId", num_processes)):
            reject("configureProcessId", f"an id in [0, {num_processes})", process_id)
        return self._set(processId=process_id, numProcesses=num_processes)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        number, count = os.environ.get(var_process_id, "0"), os.environ.get(var_num_processes, "1")
        return self.configureProcessId(int(number), int(count))

    def disable(self) -> Self:
        return self.configureProcessId(0, 1)


class TensorLocationOptions(_Group):
    numIOTiles = setActivationLocation = setWeightLocation = no_effect
    setOptimizerLocation = setAccumulatorLocation = no_effect


class JitOptions(_Group):
    traceModel = no_effect


class PopartOptions(_Group):
    def set(self, key: str, value: Any) -> Self:
        if key.startswith(("accumulationFactor", "accumulationAndReplication", "replicatedGraph")):
            refuse(f"_Popart.set({key!r})", "use the method of Options for that setting")
        return self

    setEngineOptions = setPatterns = no_effect


class Options(_Group):
    """How a call's batch is cut up, and what it returns. Each setter returns its own object."""

    device_iterations = replication_factor = output_return_period = 1
    output_mode = OutputMode.Default
    random_seed: int | None = None

    def __init__(self) -> None:
        self.Training, self.Precision = TrainingOptions(), PrecisionOptions()
        self.Distributed, self.TensorLocations = DistributedOptions(), TensorLocationOptions()
        self.Jit, self._Popart = JitOptions(), PopartOptions()

    def deviceIterations(self, device_iterations: int) -> Self:
        return self._set(device_iterations=_positive("deviceIterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Self:
        return self._set(replication_factor=_positive("replicationFactor", replication_factor))

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        if not isinstance(output_mode, OutputMode):
            reject("outputMode", "a poptorch.OutputMode", repr(output_mode))
        is_periodic = output_mode is OutputMode.EveryN
        period = _positive("OutputMode.EveryN", output_return_period) if is_periodic else 1
        return self._set(output_mode=output_mode, output_return_period=period)

    def defaultOutputMode(self) -> bool:
        return self.output_mode is OutputMode.Default

    def randomSeed(self, random_seed: int) -> Self:
        torch.manual_seed(random_seed)
        return self._set(random_seed=random_seed)

    def anchorTensor(self, *names: Any, **settings: Any) -> NoReturn:
        refuse("anchorTensor", "return the tensor from forward")

    def enableSyntheticData(self, enabled: bool) -> Self:
        if enabled:
            refuse("enableSyntheticData", "pass random tensors")
        return self

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: Any) -> Self:
        if input_group_size != 1:
            refuse("inputReplicaGrouping", "repeat the input for each replica")
        return self

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Applies one setting from each line, such as `deviceIterations(4)`. It runs no code."""
        try:
            # Unlike "utf-8-sig", this counts a byte order mark in an error's offset.
            text = Path(filepath).read_text("utf-8").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            message = f"{filepath}: the byte at offset {error.start} is not text; save it as UTF-8"
            raise InvalidArgument(message) from None
        # A copy goes first, so that a bad line leaves these options as they were.
        for options in (copy.deepcopy(self), self):
            for number, line in enumerate(text.split("\n"), start=1):
                options._apply(line, f"{filepath}:{number}")
        return self

    def clone(self) -> Self:
        """A copy that is not frozen."""
        other = copy.deepcopy(self)
        other._freeze(False)
        return other

    @property
    def micro_batches(self) -> int:
        """Into how many parts a call's batch is cut."""
        return (
            self.device_iterations * self.Training.gradient_accumulation * self.replication_factor
        )

    def _freeze(self, frozen: bool = True) -> None:
        for group in (self, *vars(self).values()):
            if isinstance(group, _Group):
                group.frozen = frozen

    def _apply(self, line: str, place: str) -> None:
        code = line.lstrip()
        first = column = len(line) - len(code) + 1
        try:
            for statement in ast.parse(code).body:
                column = first + len(code.encode()[: statement.col_offset].decode())
                if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
                    raise TypeError("it must be a call, such as deviceIterations(4)")
                self._evaluate(statement.value)
        except SyntaxError as error:
            column += (error.offset or 1) - 1
            raise InvalidArgument(f"{place}:{column} is not a setting: {error.msg}") from None
        except Unsupported as error:
            raise Unsupported(f"{place}:{column}: {error.message}") from None
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            problem = getattr(error, "message", error)
            raise InvalidArgument(f"{place}:{column} is not a setting: {problem}") from None

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name("poptorch"):
                return _CLASSES
            case ast.Attribute(ast.Name("torch"), name) if name in (
                "half",
                "float",
                "float16",
                "float32",
            ):
                return getattr(torch, name)
            case ast.Name(name) if name in ("_Popart", *_SETTINGS):
                return getattr(self, name)
            case ast.Name(name):
                raise ValueError(f"there is no setting {name}")
            case ast.Attribute(owner, name) if not name.startswith("_"):
                return getattr(self._evaluate(owner), name)
            case ast.Call(function, args, keywords):
                named = {str(x.arg): self._evaluate(x.value) for x in keywords}
                return self._evaluate(function)(*map(self._evaluate, args), **named)
        return ast.literal_eval(node)

    autoRoundNumIPUs = useIpuId = useIpuModel = useOfflineIpuTarget = connectionType = no_effect
    setExecutionStrategy = setAvailableMemoryProportion = syncPattern = broadcastBuffers = no_effect
    enableExecutableCaching = enableProfiling = enableStableNorm = logCycleCount = no_effect
    logDir = modelName = showCompilationProgressBar = relaxOptimizerAttributesChecks = no_effect
    sourceLocationExcludes = appendToLocationExcludes = disableModuleNamescope = no_effect
    maxRepeatLogs = updatableNamedBuffers = no_effect


_CLASSES = SimpleNamespace(
    **{
        name: x
        for module in (enums, placement)
        for name, x in vars(module).items()
        if isinstance(x, type) and x.__module__ == module.__name__
    }
)
_SETTINGS = [name for name in dir(Options()) if name[0] != "_" and name != "loadFromFile"]
