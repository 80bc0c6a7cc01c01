"""The CPU kernels."""

import importlib

import torch
from torch import Tensor

from monofast.ops.engine import Engine, Launch, Load

# Imported after torch, so that it shares torch's OpenMP runtime and threads.
native = importlib.import_module("monofast._cpu")

_ALWAYS_WIDTH = 128
_MOST_GRADIENT_COPIES = 2**28  # elements; in a backward pass each thread has its own gradients


class CpuEngine(Engine):
    module = native

    def launch(self, like: Tensor) -> Launch:
        return torch.get_num_threads(), -1, 0, False

    def takes(self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int) -> bool:
        return True

    def pays(self, kernel: str, like: Tensor, widths: tuple[int, ...], load: Load) -> bool:
        if max(widths) <= _ALWAYS_WIDTH:
            return True
        rows, slopes = load
        weights = sum([widths[i] * widths[i + 1] for i in range(len(widths) - 1)])
        if kernel != "mlp_forward":
            return _enough_rows(rows, weights, (weights - 2**17) // 3072, 56)
        # The backward pass recomputes the forward one. In large layers only the skipping of closed
        # ReLUs repays that, and nothing beats a processor's own half-precision products.
        if weights > 2**18 and (not slopes or any(slopes)):
            return False
        if weights > 2**15 and like.dtype.itemsize == 2:
            return False
        return _enough_rows(rows, weights, (weights - 2**15) // 1024, 160)

    def describe(self, like: Tensor) -> str:
        return f"cpu-{native.instruction_set()}"


def _enough_rows(rows: int, weights: int, least: int, most_per_thread: int) -> bool:
    """Whether the rows repay packing the weights and adding up the threads' gradients."""
    threads = _threads()
    if threads * weights > _MOST_GRADIENT_COPIES:
        return False
    return least <= 0 or rows >= min(least, most_per_thread * threads)


@torch.compiler.assume_constant_result
def _threads() -> int:
    return torch.get_num_threads()
