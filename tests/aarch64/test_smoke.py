"""Compiles and runs each op and three models on aarch64, without PyTorch: `make test-aarch64`."""

import os
import platform
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from op_table import all_rows, inputs_in

import opweld
from opweld import testing


def test_this_is_aarch64():
    assert platform.machine() == "aarch64" and llvm.get_process_triple().startswith("aarch64")


@pytest.mark.parametrize("name", ["gcn_train", "resnet_train", "transformer_train"])
def test_a_model_trains_as_eager_does_on_the_host(name):
    stem = Path(os.environ["SAVED_MODELS"], name)
    step, inputs = opweld.load(f"{stem}.opweld"), dict(np.load(f"{stem}.inputs.npz"))
    for loss in np.load(f"{stem}.losses.npy"):
        testing.assert_close(step(*inputs.values()), loss)
    for key, expected in np.load(f"{stem}.state.npz").items():
        testing.assert_close(step.state[key], expected, what=key)


@pytest.mark.parametrize("row", all_rows(), ids=lambda row: row.name)
def test_an_op_matches_its_reference(row):
    has_floats = any(np.asarray(x).dtype == np.float64 for x in row.inputs)
    for dtype in row.dtypes if has_floats else row.dtypes[:1]:
        testing.check_reference(row.function, *inputs_in(row, dtype), reference=row.reference)
