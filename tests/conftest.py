import os
import sys
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from monofast._native import native
from monofast.ops.backend.cpu import CpuEngine
from tests.cuda import emulator

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# cuBLAS may otherwise round partial sums to half precision, and so move them across a kink.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

if "PYTEST_XDIST_WORKER" in os.environ:  # teams that spin against each other are slower than one
    torch.set_num_threads(1)

TARGETS = ["pytorch"] if native is None else native.instruction_sets()
if torch.cuda.is_available():
    TARGETS.append("cuda")
if emulator.ACTIVE:
    TARGETS = ["emulated"]


@pytest.fixture(params=TARGETS)
def device(request):
    """Runs a test on every instruction set of this processor, and on the GPU if there is one.

    tests/cuda/test_emulated.py runs it once more, with the CUDA kernels in place of the CPU's.
    Where monofast was installed without its kernels, the test runs on PyTorch's ops.
    """
    if request.param in ("cuda", "pytorch"):
        yield "cuda" if request.param == "cuda" else "cpu"
        return
    if request.param == "emulated":
        with emulator.installed():
            yield "cpu"
        return
    before = native.instruction_set()
    native.use_instruction_set(request.param)
    with mock.patch.object(CpuEngine, "is_faster", lambda *_: True):  # the kernels, at every size
        yield "cpu"
    native.use_instruction_set(before)


@pytest.fixture
def threads():
    """Call it to set torch's thread count for the rest of the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its first settings for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        target = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
            item.add_marker(pytest.mark.skip(reason="this release of torch has no TorchScript"))
        if target in ("cuda", "emulated"):
            item.add_marker("cuda")
        if native is None and item.get_closest_marker("kernels"):
            item.add_marker(pytest.mark.skip("monofast was installed without its kernels"))


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs the CUDA kernels, on a GPU or emulated")
    config.addinivalue_line("markers", "torchscript: skips if torch can no longer script or trace")
    config.addinivalue_line("markers", "kernels: skips if monofast has no native kernels")
