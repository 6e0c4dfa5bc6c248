"""The `opweld` command."""

from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False)


@app.callback()
def main() -> None:
    """Compiles a model's inference or whole training step into fused native kernels."""


@app.command()
def demo(
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training set.")] = 40,
) -> None:
    """Train a digit classifier with opweld and with plain PyTorch, and compare them."""
    try:
        from opweld.pytorch.demo import run_demo
    except ModuleNotFoundError as error:
        typer.echo(f"The demo needs {error.name}: pip install 'opweld[demo]'", err=True)
        raise typer.Exit(1) from None
    run_demo(epochs)
