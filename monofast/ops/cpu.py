"""The CPU kernels."""

import importlib

import torch
from torch import Tensor

from monofast.ops.engine import Engine, Launch

# Imported after torch, so that it shares torch's OpenMP runtime and threads.
native = importlib.import_module("monofast._cpu")


class CpuEngine(Engine):
    module = native

    def launch(self, like: Tensor) -> Launch:
        return torch.get_num_threads(), -1, 0, False

    def takes(self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int) -> bool:
        return True

    def describe(self, like: Tensor) -> str:
        return f"cpu-{native.instruction_set()}"
