"""The graph API's examples, and the code in its manual, run with no PyTorch."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_without_torch(code, folder):
    script = f"import sys; sys.modules['torch'] = None\n{code}"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["static_program", "user_defined_op", "mixed_precision"])
def test_an_example_meets_its_own_checks(name, tmp_path):
    run_without_torch((ROOT / "examples" / f"{name}.py").read_text(), tmp_path)


def test_the_manual_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/graph-api.md").read_text(), re.DOTALL)
    assert blocks
    run_without_torch("".join(block for block in blocks if "torch" not in block), tmp_path)
