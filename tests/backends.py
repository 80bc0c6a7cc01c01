"""Asserts which kernels ran, so that a silent fallback to PyTorch's ops fails a test.

What to expect comes from the limits in docs/cuda.md, and not from the code that chooses. On the
CPU, the `device` fixture asks for the kernels at every size.
"""

import contextlib
import math
from unittest import mock

import pytest
import torch

from monofast import _native
from monofast.ops import backend
from monofast.ops.backend.cuda import CudaEngine

# Every supported card has this much shared memory for a tile's rows, beside the kernel's own.
_LEAST_SHARED_BYTES = 64 * 1024


class _Recorder:
    """Stands in for a native module, and notes which kernels for networks and layers are called."""

    def __init__(self, module):
        self._module, self.kernels = module, set()

    def __getattr__(self, name):
        function = getattr(self._module, name)
        if not name.endswith(("_forward", "_backward", "_stage")):
            return function

        def record(*arguments):
            self.kernels.add(name)
            return function(*arguments)

        return record


@contextlib.contextmanager
def assert_runs(device, kernels):
    """A scope that must call exactly these kernels, or none if the native module is missing."""
    if _native.native is None:
        assert not backend.ENGINES
        yield
        return
    engine = backend.ENGINES[device]
    with mock.patch.object(engine, "module", _Recorder(engine.module)) as recorder:
        yield
    if recorder.kernels != set(kernels):
        # Not an AssertionError, which a test of a planted bug would take for a wrong result.
        pytest.fail(f"ran the kernels {sorted(recorder.kernels)}, and not {sorted(kernels)}")


def both_passes(op):
    return {f"{op}_forward", f"{op}_backward"}


def is_cuda(device):
    """Whether `device` has the CUDA kernels, on a GPU or on the emulator."""
    return isinstance(backend.ENGINES.get(device), CudaEngine)


def network_kernels(op, widths, dtype, device, n_features=0):
    """The kernels for both passes of `op`, which is "mlp", "partials" or "hinge"."""
    if is_cuda(device):
        least_depth, widest = (1, 128) if op == "mlp" else (2, 256)
        limited = widths[1:-1] or widths  # the hidden widths, or both of a single layer's
        if not least_depth <= len(widths) - 1 <= 16 or max(limited) > widest:
            return set()
        if not _fits_card(f"{op}_forward", widths, dtype, device, n_features):
            return set()
    return both_passes(op)


def switch_kernels(widths, dtype, device, backward=True):
    """The kernels for a switch layer with `widths` inputs and outputs."""
    if is_cuda(device):
        small = math.prod(math.ceil(width / 16) for width in widths) <= 16 * 16
        if not (small and _fits_card("switch_forward", widths, dtype, device)):
            return {"switch_stage"}
    return both_passes("switch") if backward else {"switch_forward"}


def _fits_card(kernel, widths, dtype, device, n_features=0):
    """Whether 32 rows of every layer fit in shared memory. Large ones depend on the card."""
    if dtype == torch.float64:
        return False
    tiles = [*widths, max(widths)] if kernel == "switch_forward" else widths
    if 32 * sum((width + 24) * dtype.itemsize for width in tiles) <= _LEAST_SHARED_BYTES:
        return True
    like = torch.empty(0, dtype=dtype, device=device)
    return backend.ENGINES[device].supports(kernel, like, tuple(widths), n_features)
