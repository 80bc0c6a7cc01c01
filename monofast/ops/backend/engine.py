"""What each device's kernels must tell `select_backend`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from monofast.network.activations import Activation

Context = tuple[int, int, int, bool]
"""Threads, device index (-1 for host memory), stream handle, and whether TF32 is allowed."""
Load = tuple[int, Sequence[Activation]]
"""The number of rows that go through a network, and the activation after each of its layers."""


class Engine:
    """The kernels for one type of device."""

    module: Any

    def context(self, like: Tensor) -> Context:
        """Returns the first argument of every kernel, for tensors on the device of `like`."""
        raise NotImplementedError

    def supports(self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int) -> bool:
        """Whether `kernel` can run on the rows `like` and layers of these widths."""
        raise NotImplementedError

    def is_faster(
        self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int, load: Load
    ) -> bool:
        """Whether `kernel` is also faster than the reference."""
        return True

    def describe(self) -> str:
        """Returns a short name for users."""
        raise NotImplementedError
