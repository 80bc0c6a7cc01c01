"""The CUDA kernels, where they were built and the card can run them."""

import functools
import importlib
import operator
import warnings
from types import ModuleType

import torch
from torch import Tensor

from monofast.ops.engine import Engine, Launch


class CudaEngine(Engine):
    def __init__(self) -> None:
        self._usable = functools.cache(self._check_device)
        decide = functools.lru_cache(maxsize=1024)(self._decide)
        # Dynamo would trace through a cache, and in torch 2.11 it refuses `self` as an argument.
        self._takes = torch.compiler.assume_constant_result(lambda *question: decide(*question))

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
        return self._takes(kernel, like.get_device(), like.dtype, widths, n_features)

    def describe(self, like: Tensor) -> str:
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
