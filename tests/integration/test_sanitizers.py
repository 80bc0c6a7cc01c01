"""The kernels' own tests once more, on a build under AddressSanitizer and UBSan."""

import shutil
import sys

import pytest

from monofast._native import native
from tests.cuda import emulator
from tests.integration import sanitized

GRID = ["tests/ops", "tests/layers", "tests/training"]


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which(emulator.COMPILER), reason="needs Linux and g++"
)
@pytest.mark.kernels
def test_the_grid_passes_under_the_sanitizers():
    sanitized.build()
    # The instruction sets share their source, so the narrower ones run for one dtype only.
    *narrower, widest = native.instruction_sets()
    selection = " or ".join([widest, *(f"({name} and float32)" for name in narrower)])
    assert sanitized.pytest(*GRID, "-k", selection).returncode == 0
