"""A native module, and how to call it."""

import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

# The CPU's module, imported after torch so that it shares torch's OpenMP runtime and threads.
native = importlib.import_module("monofast._cpu")

Launch = tuple[int, int, int, bool]
"""Threads, device index (-1 for host memory), stream handle, and whether TF32 is allowed."""
Load = tuple[int, Sequence[float]]
"""The rows that go through a network, and the slopes of its activations."""


class Engine:
    """The kernels for one type of device."""

    module: ModuleType

    def launch(self, like: Tensor) -> Launch:
        """The first argument of every kernel, for tensors on the device of `like`."""
        raise NotImplementedError

    def takes(self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int) -> bool:
        """Whether `kernel` can run on the rows `like` and layers of these widths."""
        raise NotImplementedError

    def pays(
        self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int, load: Load
    ) -> bool:
        """Whether `kernel` is also faster than the reference."""
        return True

    def describe(self, like: Tensor) -> str:
        """A short name for users."""
        raise NotImplementedError


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums over `dtype` are kept."""
    return torch.float64 if dtype is torch.float64 else torch.float32
