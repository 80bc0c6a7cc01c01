"""The CPU kernels."""

import operator

import torch
from torch import Tensor
from torch.compiler import is_compiling

from monofast.ops import cpu_cost
from monofast.ops.engine import Engine, Launch, Load, native

_PRICED_AS = {"mlp_forward": "mlp", "switch_forward": "switch"}  # the others sweep a Jacobian


class CpuEngine(Engine):
    module = native

    def launch(self, like: Tensor) -> Launch:
        return torch.get_num_threads(), -1, 0, False

    def takes(self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int) -> bool:
        return kernel != "switch_stage"

    def pays(
        self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int, load: Load
    ) -> bool:
        rows, slopes = load
        if is_compiling():  # the choice needs numbers, where a size may be a symbol
            widths = tuple([operator.index(width) for width in widths])
            n_features = operator.index(n_features)
        skips = len(slopes) > 0 and not any(slopes)
        faster, backward = False, torch.is_grad_enabled()
        for crossover in _crossovers(kernel, widths, n_features, like.dtype, skips, backward):
            if rows < crossover:
                break
            faster = not faster
        return faster

    def describe(self, like: Tensor) -> str:
        return f"cpu-{native.instruction_set()}"


@torch.compiler.assume_constant_result
def _crossovers(
    kernel: str,
    widths: tuple[int, ...],
    n_features: int,
    dtype: torch.dtype,
    skips: bool,
    backward: bool,
) -> tuple[int, ...]:
    op, threads = _PRICED_AS.get(kernel, "jacobian"), torch.get_num_threads()
    return cpu_cost.crossovers(op, widths, n_features, dtype, skips, backward, threads)
