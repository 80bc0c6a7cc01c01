"""The CUDA kernels, where they were built and the card can run them."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from monofast import _compat, _native
from monofast.ops.backend.engine import Context, Engine
from monofast.ops.backend.tracing import specialized


class CudaEngine(Engine):
    def __init__(self) -> None:
        self._usable = functools.cache(self._check_device)
        decide = functools.lru_cache(maxsize=1024)(self._decide)
        # Dynamo would trace through a cache, and in torch 2.11 it refuses `self` as an argument.
        self._supports = torch.compiler.assume_constant_result(lambda *question: decide(*question))

    @functools.cached_property
    def module(self) -> Any:
        return _native.load("_cuda")

    def context(self, like: Tensor) -> Context:
        device = like.get_device()
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return 1, device, self.stream(device), tf32

    def stream(self, device: int) -> int:
        """Returns the handle of torch's current stream."""
        return _compat.current_stream_handle(device)

    def supports(self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int) -> bool:
        widths, (n_features,) = specialized(widths), specialized((n_features,))
        return self._supports(kernel, like.get_device(), like.dtype, widths, n_features)

    def describe(self) -> str:
        return "cuda"

    def _decide(
        self, kernel: str, device: int, dtype: torch.dtype, widths: tuple[int, ...], n_features: int
    ) -> bool:
        if not self._usable(device) or not hasattr(self.module, kernel):
            return False
        if kernel == "switch_forward":
            return self.module.fits_switch(device, dtype, *widths)
        return not widths or self.module.fits(device, dtype, widths, n_features)

    def _check_device(self, device: int) -> bool:
        """Whether the kernels can run there; warns if not."""
        try:
            problem = self.module.unusable(device)
        except _native.StaleBinaryError:
            raise
        except ImportError as error:
            problem = f"they were not built ({error})"
        if problem:
            warnings.warn(
                f"monofast cannot use its CUDA kernels: {problem}. Results are the same but "
                "slower. To get the kernels, reinstall monofast with nvcc on PATH or under "
                "CUDA_HOME (CUDA 12 or newer, and no newer than the driver supports), and with "
                "this card in TORCH_CUDA_ARCH_LIST (compute capability 8.0 or newer).",
                stacklevel=2,
            )
        return not problem
