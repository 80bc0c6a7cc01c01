"""The CUDA kernels, where they were built and the card can run them."""

import functools
import importlib
import operator
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from monofast.ops.engine import Engine, Launch


class CudaEngine(Engine):
    @functools.cached_property
    def module(self) -> ModuleType:  # type: ignore[override]
        return importlib.import_module("monofast._cuda")

    def launch(self, like: Tensor) -> Launch:
        device = like.get_device()
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return 1, device, self.stream(device), tf32

    def stream(self, device: int) -> int:
        """The handle of torch's current stream, without the cost of making a `Stream`."""
        return torch._C._cuda_getCurrentRawStream(device)

    def takes(self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int) -> bool:
        if torch.compiler.is_compiling():  # the choice needs numbers, where a size may be a symbol
            widths = tuple([operator.index(width) for width in widths])
            n_features = operator.index(n_features)
        return _takes(self, kernel, like.get_device(), like.dtype, widths, n_features)

    def describe(self, like: Tensor) -> str:
        return "cuda"


@torch.compiler.assume_constant_result
def _takes(*question: Any) -> bool:
    """`_decide` behind a plain function, since Dynamo would trace through its cache."""
    return _decide(*question)


@functools.lru_cache(maxsize=1024)
def _decide(
    engine: CudaEngine,
    kernel: str,
    device: int,
    dtype: torch.dtype,
    widths: tuple[int, ...],
    n_features: int,
) -> bool:
    if not _usable(engine, device) or not hasattr(engine.module, kernel):
        return False
    if kernel == "switch_forward":
        return engine.module.fits_switch(device, dtype, *widths)
    return not widths or engine.module.fits(device, dtype, widths, n_features)


@functools.cache
def _usable(engine: CudaEngine, device: int) -> bool:
    try:
        problem = engine.module.unusable(device)
    except ImportError as error:
        problem = f"they were not built ({error})"
    if problem:
        warnings.warn(
            f"monofast cannot use its CUDA kernels: {problem}. Results are the same but slower. "
            "To get the kernels, reinstall monofast with nvcc on PATH or under CUDA_HOME (CUDA 12 "
            "or newer, and no newer than the driver supports), and with this card in "
            "TORCH_CUDA_ARCH_LIST (compute capability 8.0 or newer).",
            stacklevel=2,
        )
    return not problem
