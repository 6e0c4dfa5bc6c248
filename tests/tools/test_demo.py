import re

from typer.testing import CliRunner

from opweld.tools.cli import app


def test_the_demo_learns_the_digits():
    result = CliRunner().invoke(app, ["demo", "--epochs", "8"])
    assert result.exit_code == 0, result.output
    accuracies = dict(re.findall(r"(PyTorch|opweld)\W+([\d.]+)%\W+\d+\.\d+ s", result.output))
    assert float(accuracies["opweld"]) > 95
    assert abs(float(accuracies["opweld"]) - float(accuracies["PyTorch"])) < 1
    assert "matmul" in result.output
