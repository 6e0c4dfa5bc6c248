"""The `opweld` command."""

import contextlib
import logging
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import llvmlite.binding as llvm
import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opweld.backends.cpu.host import host_target
from opweld.backends.cpu.threads import team
from opweld.errors import Error, InvalidArgument
from opweld.ir.source import at_source
from opweld.runtime import cache
from opweld.runtime.archives.arguments import paths_in
from opweld.runtime.archives.loaded import load
from opweld.runtime.profiling.units import quantity
from opweld.tools.export import library
from opweld.tools.export.targets import CPUS, NATIVE
from opweld.tools.input_files import check_output, read_inputs, write_outputs

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode="markdown")
cache_app = typer.Typer(no_args_is_help=True, help="Manage the cache of compiled code.")
app.add_typer(cache_app, name="cache")

StepFile = Annotated[
    Path,
    typer.Argument(
        metavar="STEP",
        help="An archive from `step.save`, or a torch.export .pt2 file. PyTorch's loader can run "
        "code in a .pt2 file, so open only those that you trust.",
    ),
]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="Arrays in .npy, .npz or .safetensors files, as FILE or NAME=FILE. They match the "
        "step's inputs by name, or else in order.",
    ),
]


@app.callback()
def main() -> None:
    """Compiles a model's inference or whole training step into fused native kernels."""


@app.command()
def demo(
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training set.")] = 40,
) -> None:
    """Train a digit classifier with opweld and with plain PyTorch, and compare them."""
    try:
        from opweld.tools.demo import run_demo
    except ModuleNotFoundError as error:
        typer.echo(f"The demo needs {error.name}: pip install 'opweld[demo]'", err=True)
        raise typer.Exit(1) from None
    run_demo(epochs)


@app.command(epilog="Example: `opweld run model.opweld x.npy mask=m.npy -o results.npz`")
def run(
    step_file: StepFile,
    inputs: InputFiles = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Write the results to this .npy, .npz or .safetensors."
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(help="Write an archive with the state that the step leaves.")
    ] = None,
) -> None:
    """Run a saved step once, and summarise its results."""
    with _plain_errors():
        if output:
            check_output(output)
        if save and _is_exported(step_file):
            raise InvalidArgument("--save needs an opweld archive as the step, got a .pt2 file")
        step, arrays = _open(step_file, inputs or [])
        with _working("Compiling and running"):
            result = step(**arrays)
        named = result if isinstance(result, dict) else {"output": result}
        results = {name: x for name, x in paths_in(named).items() if x is not None}
        if output:
            write_outputs(output, results)
        if save:
            step.save(save)
        Console().print(_summary(results))
        if step.kind == "training" and not save:
            typer.echo("The new weights are not kept; use --save for that.", err=True)


@app.command(epilog="Example: `opweld profile model.opweld x.npy --html profile.html`")
def profile(
    step_file: StepFile,
    inputs: InputFiles = None,
    html: Annotated[Path | None, typer.Option(help="Write the profile as a page too.")] = None,
) -> None:
    """Time each kernel of a saved step."""
    with _plain_errors():
        step, arrays = _open(step_file, inputs or [])
        with _working("Compiling and timing"):
            measured = step.profile(**arrays)
        typer.echo(measured)
        if html:
            measured.save(html)


@app.command(epilog="Example: `opweld show model.opweld --stage loops`")
def show(
    step_file: StepFile,
    inputs: InputFiles = None,
    stage: Annotated[str, typer.Option(help="captured, optimized or loops.")] = "loops",
) -> None:
    """Print a saved step's graph or loops. Inputs choose the version, and a .pt2 file needs them."""
    with _plain_errors():
        if inputs or _is_exported(step_file):
            step, arrays = _open(step_file, inputs or [])
            with _working("Compiling"):
                step(**arrays)
        else:
            step = load(step_file)
        typer.echo(step.graph(stage))


@app.command(epilog="Example: `opweld export model.opweld --out build --cpu x86-64-v3`")
def export(
    archive: Annotated[Path, typer.Argument(help="An inference step from `step.save`.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for NAME.h and NAME.o.")],
    name: Annotated[
        str | None, typer.Option(help="A C identifier. By default it is the archive's name.")
    ] = None,
    cpu: Annotated[str, typer.Option(help=f"One of {', '.join(CPUS)}.")] = NATIVE,
) -> None:
    """Write a saved model as a C header and an object file, which need no Python."""
    with _plain_errors(), _working("Compiling"):
        paths = library.export(archive, out, name, cpu)
    for path in paths:
        typer.echo(f"Wrote {path} ({quantity(path.stat().st_size, 'B')})")
    if cpu == NATIVE:
        typer.echo(f"The code is for this CPU, {host_target().name}. For others, use --cpu.")


@app.command()
def info() -> None:
    """Show the CPU's features, the threads, the back ends and the cache."""
    with _plain_errors():
        target, entries, threads = host_target(), cache.entries(), team()
        held = f"{len(entries)} entries, {quantity(sum(entries.values()), 'B')}"
        rows = {
            "opweld": metadata.version("opweld"),
            "CPU": f"{target.name}, with {target.machine.vector_bytes * 8}-bit vectors",
            "CPU features": " ".join(sorted(target.features)),
            "Threads": f"{threads.size()} ({threads.name})",
            "CPU back end": f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}",
            "GPU back end": f"Triton {_version('triton')}",
            "PyTorch": _version("torch"),
            "Cache": f"{held} of {quantity(cache.limit(), 'B')}" if cache.limit() else "off",
            "Cache folder": str(cache.folder()),
        }
    for name, text in rows.items():
        typer.echo(f"{name:14}{text}")


@cache_app.command()
def clear() -> None:
    """Remove all compiled code from the cache."""
    with _plain_errors():
        entries = cache.entries()
        cache.clear()
    size = quantity(sum(entries.values()), "B")
    typer.echo(f"Removed {len(entries)} entries ({size}) from {cache.folder()}")


def _is_exported(path: Path) -> bool:
    return path.suffix.lower() == ".pt2"


def _open(path: Path, inputs: list[str]) -> tuple[Any, dict[str, np.ndarray]]:
    step: Any
    with _working("Loading"):
        if _is_exported(path):
            path.stat()
            from opweld.tools.exported import ExportedStep

            # Its loader logs a traceback for a damaged file.
            logging.getLogger("torch.export").setLevel(logging.ERROR)
            step = ExportedStep(path)
        else:
            step = load(path)
        return step, read_inputs(inputs, step.inputs)


def _summary(results: dict[str, np.ndarray]) -> Table:
    table = Table("Result", "Type", "Least", "Mean", "Greatest", box=box.SIMPLE_HEAD)
    for name, array in results.items():
        numbers = array.astype(np.float64)
        with np.errstate(all="ignore"):
            figures = (numbers.min(), numbers.mean(), numbers.max()) if array.size else ()
        cells = name, f"{array.dtype}{list(array.shape)}", *(f"{x:.6g}" for x in figures)
        table.add_row(*map(Text, cells))
    return table


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _working(what: str) -> contextlib.AbstractContextManager[Any]:
    return Console(stderr=True).status(what)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """A user's mistake ends in one message and exit code 1."""
    try:
        # No line of the user's has called us.
        with at_source(None):
            yield
    except Error as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError as error:
        message = f"out of memory: {error}"
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        message = "a .pt2 file needs PyTorch: pip install 'opweld[torch]'"
    else:
        return
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(1)
