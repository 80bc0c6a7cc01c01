import pytest
import torch

from monofast.ops import backend
from tests.cuda import emulator

ARITHMETICS = {
    "fma": (torch.float32, "ieee"),
    "tf32": (torch.float32, "tf32"),
    "bfloat16": (torch.bfloat16, "ieee"),
    "float16": (torch.float16, "ieee"),
}


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if not backend.select_backend("switch_stage", torch.ones(1, device="cuda")):
        pytest.skip("the kernels cannot run on this GPU")


@pytest.fixture(params=["emulated"] if emulator.ACTIVE else ["cuda"])
def device(request):
    """The CUDA kernels alone: emulated in the shim's process, and elsewhere on a GPU."""
    if request.param == "emulated":
        with emulator.installed():
            yield "cpu"
    else:
        request.getfixturevalue("gpu")
        yield "cuda"


@pytest.fixture
def precision():
    """Call it with "tf32" to allow TF32. Both of torch's switches are reset after the test."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    yield lambda name: setattr(matmul, "fp32_precision", name)
    matmul.allow_tf32 = False  # the older switch, which must not contradict the newer
    matmul.fp32_precision = before


@pytest.fixture(params=ARITHMETICS)
def arithmetic(request, precision):
    """The dtype for each of the kernels' ways to multiply."""
    dtype, name = ARITHMETICS[request.param]
    precision(name)
    return dtype
