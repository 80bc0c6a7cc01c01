"""The CPU kernels."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from monofast._native import native
from monofast.ops.backend.cpu_cost import crossovers
from monofast.ops.backend.engine import Context, Engine, Load
from monofast.ops.backend.tracing import specialized

_PRICED_AS = {"mlp_forward": "mlp", "switch_forward": "switch"}  # the others sweep a Jacobian


class CpuEngine(Engine):
    module = native

    def context(self, like: Tensor) -> Context:
        return torch.get_num_threads(), -1, 0, False

    def supports(self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int) -> bool:
        return kernel != "switch_stage"

    def is_faster(
        self, kernel: str, like: Tensor, widths: tuple[int, ...], n_features: int, load: Load
    ) -> bool:
        rows, activations = load
        if is_dynamo_compiling():  # the choice needs numbers, where a size may be a symbol
            widths, (n_features,) = specialized(widths), specialized((n_features,))
        skips = len(activations) > 1
        for activation in activations[:-1]:
            skips = skips and activation.name == "relu"
        faster, backward = False, torch.is_grad_enabled()
        for crossover in _crossovers(kernel, widths, n_features, like.dtype, skips, backward):
            if rows < crossover:
                break
            faster = not faster
        return faster

    def describe(self) -> str:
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
    return crossovers(op, widths, n_features, dtype, skips, backward, threads)
