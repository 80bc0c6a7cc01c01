import pytest
import torch

from tests.cuda import emulator


@pytest.fixture(params=["emulated"] if emulator.ACTIVE else ["cuda"])
def device(request):
    """The CUDA kernels alone: emulated in the shim's process, and elsewhere on a GPU."""
    if request.param == "emulated":
        with emulator.installed():
            yield "cpu"
    elif torch.cuda.is_available():
        yield "cuda"
    else:
        pytest.skip("needs a GPU; test_emulated.py runs this on the shim")


@pytest.fixture
def precision():
    """Call it with "tf32" to allow TF32 for the rest of the test."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    yield lambda name: setattr(matmul, "fp32_precision", name)
    matmul.fp32_precision = before
