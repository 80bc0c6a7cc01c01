"""The sign switch on the vendor's GEMM, with the element-wise work around it fused into stages.

W⁺ and W⁻ are laid side by side, so each pass is one product of twice the size. csrc/jobs/switch.h
says what each stage computes.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from monofast.network.graph import Network
from monofast.ops import backend
from monofast.ops.mlp.reference import full_precision
from monofast.ops.switch import reference


def run(network: Network, x: Tensor) -> Tensor:
    """Applies a network of one switch to the rows `x`."""
    encoded, on_output = backend.encode(network.activations), network.switches[0] == "output"
    return SwitchOnGemm.call(encoded, on_output, x, *network.parameters)


@backend.registered()
def switch_stage(
    stage: str,
    activation: Sequence[float],
    single: Tensor | None,
    pair: Tensor | None,
    gives_pair: bool,
) -> Tensor:
    """Runs one stage. A pair is a matrix of twice the width of a single."""
    like = pair if single is None else single
    assert like is not None
    cols = like.shape[1] // 2 if single is None else like.shape[1]
    result = like.new_empty((like.shape[0], 2 * cols if gives_pair else cols))
    backend.launch("switch_stage", like, stage, activation, single, pair, result)
    return result


class SwitchOnGemm(backend.Function):
    """A switch on the output saves both halves' products, and one on the input only `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        encoded: backend.Encoded,
        on_output: bool,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.encoded, ctx.on_output, numbers = encoded, on_output, encoded.numbers
        halves = _split(weight, numbers, on_output)
        if not on_output:
            ctx.save_for_backward(x, weight, None, None)
            return F.linear(switch_stage("activate_input", numbers, x, None, True), halves, bias)
        z = F.linear(x, halves, None if bias is None else bias.repeat(2))
        ctx.save_for_backward(x, weight, bias, z)
        return switch_stage("activate_output", numbers, None, z, False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, z = ctx.saved_tensors
        on_output, numbers, wanted = ctx.on_output, ctx.encoded.numbers, ctx.needs_input_grad[2:]
        if backend.backward_needs_reference(upstream):

            def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                side = "output" if on_output else "input"
                network = Network([weight, bias], ctx.encoded.activations, switches=[side])
                return reference.output(network, x)

            inputs = [x, weight, reference.bias_for_gradient(weight, bias, wanted[2])]
            return None, None, *backend.reference_gradients(forward, inputs, wanted, upstream)

        if on_output:
            upstream = switch_stage("output_gradient", numbers, upstream, z, True)
        grad_x = grad_weight = None
        with full_precision(x):  # the caller of `backward()` may have autocast on
            if wanted[0]:
                grad_x = torch.mm(upstream, _split(weight, numbers, on_output))
                if not on_output:
                    grad_x = switch_stage("input_gradient", numbers, x, grad_x, False)
            if wanted[1]:
                below = x if on_output else switch_stage("activate_input", numbers, x, None, True)
                signs = weight.reshape(1, -1) if on_output else weight
                halves = torch.mm(upstream.T, below)
                grad_weight = switch_stage("weight_gradient", numbers, signs, halves, False)
                grad_weight = grad_weight.view(weight.shape)
        grad_bias = upstream.reshape(-1, weight.shape[0]).sum(0) if wanted[2] else None
        return None, None, grad_x, grad_weight, grad_bias


def _split(weight: Tensor, activation: Sequence[float], on_output: bool) -> Tensor:
    """Returns W⁺ above W⁻ for a switch on the output, and beside it for one on the input."""
    if not on_output:
        return switch_stage("split_weight", activation, weight, None, True)
    halves = switch_stage("split_weight", activation, weight.reshape(1, -1), None, True)
    return halves.view(-1, weight.shape[1])
