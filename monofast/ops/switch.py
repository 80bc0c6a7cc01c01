"""The sign-switch layer of Sartor, Sinigaglia and Susto, monotone for any weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monofast.ops import backend, switch_reference, switch_staged
from monofast.ops.chain import as_rows, autocast_dtype, check_floating, raise_mismatch
from monofast.ops.engine import Load
from monofast.ops.switch_activation import LEAKY, RELU, Activation, read_activation


def switch_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | nn.Module | Activation = "relu",
    switch: str = "input",
) -> Tensor:
    """A layer that never decreases in any input, whatever the signs of its weights.

    With `W⁻` the negative entries of `weight` (`[out, in]`) and `W⁺` the others:

        switch="input"    W⁺σ(x) + W⁻σ(−x) + b
        switch="output"   σ(W⁺x + b) − σ(W⁻x + b)

    `activation` is σ, by name or as the torch module. With "identity" both mean `|W|x + b`.
    """
    activation = read_activation(activation)
    on_output = is_on_output(switch, activation)
    rows, widths = x, backend.ordinary_widths(x, (weight, bias))
    if widths is None or autocast_dtype(x) is not None:
        x, weight, bias = _checked(x, weight, bias)
        rows, widths = as_rows(x), (weight.shape[1], weight.shape[0])

    parameters = weight, bias
    load = switch_load(rows, activation, on_output)
    fused = backend.pick("switch_forward", rows, parameters, widths, 0, load) is not None
    if not fused and (0 in widths or not backend.pick("switch_stage", rows, parameters)):
        return switch_reference.switch(x, weight, bias, activation, on_output)
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        if rows is weight:  # Dynamo refuses a Function that is given a tensor twice
            rows = rows.view_as(rows)
        y = Switch.call(rows, weight, bias, (activation, on_output, fused))
    else:
        y, _ = _forward(rows, weight, bias, activation, on_output, fused, False)
    return y if x.ndim == 2 else y.reshape(*x.shape[:-1], widths[1])


def switch_load(rows: Tensor, activation: Activation, on_output: bool) -> Load | None:
    """None where the kernel must run even if slower, because only it is exactly monotone."""
    is_exact = not on_output and (activation.family == RELU or activation.is_identity())
    return None if is_exact and rows.dtype.itemsize > 2 else (rows.shape[0], ())


def is_on_output(switch: str, activation: Activation) -> bool:
    """Which formula runs. With the identity, the output's would cancel the bias."""
    if switch == "input":
        return False
    if switch != "output":
        raise ValueError(f"switch must be 'input' or 'output', got {switch!r}")
    return not activation.is_identity()


def _checked(
    x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The arguments as autocast would pass them to `nn.Linear`; raises unless they fit."""
    check_floating(x, "x")
    check_floating(weight, "weight")
    if bias is not None:
        check_floating(bias, "bias")
    dtype = autocast_dtype(x)
    if dtype is not None:
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if weight.ndim != 2:
        raise ValueError(f"weight must be [out, in], got {[*weight.shape]}")
    n_out, n_in = weight.shape
    if x.shape[-1] != n_in:
        raise ValueError(f"weight takes {n_in} features, but x has {x.shape[-1]}")
    dtype, device = x.dtype, x.device
    if weight.dtype is not dtype or weight.device != device:
        raise_mismatch(weight, "weight", x)
    if bias is not None:
        if bias.shape != (n_out,):
            raise ValueError(f"bias must have shape [{n_out}], got {[*bias.shape]}")
        if bias.dtype is not dtype or bias.device != device:
            raise_mismatch(bias, "bias", x)
    return x, weight, bias


def _saved_bytes(y: Tensor, family: int) -> int:
    """`Switch::saved_bytes` in csrc/jobs/switch.h."""
    rows, n_out = y.shape
    if family <= LEAKY:
        return (rows + 127) // 128 * ((n_out + 31) // 32) * 1024
    return (rows + 15) // 16 * n_out * (256 if y.dtype is torch.float64 else 128)


@backend.registered()
def switch_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    family: int,
    shape: Sequence[float],
    on_output: bool,
    save: bool,
) -> list[Tensor]:
    """The output and, if `save`, the slopes of a switch on the output."""
    y = x.new_empty(x.shape[0], weight.shape[0])
    saved = x.new_empty(_saved_bytes(y, family), dtype=torch.uint8) if save else None
    backend.launch("switch_forward", x, (x, weight, bias, family, shape, on_output), y, saved)
    return [y] if saved is None else [y, saved]


@backend.registered()
def switch_backward(
    upstream: Tensor,
    saved: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    family: int,
    shape: Sequence[float],
    on_output: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The wanted ones among the gradients of `x`, `weight` and `bias`."""
    grads = [
        x.new_empty(*x.shape) if wanted[0] else None,
        x.new_empty(*weight.shape) if wanted[1] else None,
        x.new_empty(weight.shape[0]) if wanted[2] else None,
    ]
    layer = (x, weight, bias, family, shape, on_output)
    backend.launch("switch_backward", x, layer, saved, upstream, *grads)
    return backend.present(grads)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    on_output: bool,
    fused: bool,
    save: bool,
) -> tuple[Tensor, Tensor | None]:
    _, family, shape = activation
    if not fused:
        return switch_staged.forward(x, weight, bias, family, shape, on_output)
    results = switch_forward(x, weight, bias, family, shape, on_output, save)
    return results[0], results[1] if save else None


class Switch(backend.Function):
    """A switch on the input saves only `x` and the weight, and activates `x` again in backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: tuple[Activation, bool, bool]
    ) -> Tensor:
        ctx.how = activation, on_output, fused = how
        y, saved = _forward(x, weight, bias, activation, on_output, fused, on_output)
        ctx.save_for_backward(x, weight, bias if on_output else None, saved)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, saved = ctx.saved_tensors
        activation, on_output, fused = ctx.how
        wanted = ctx.needs_input_grad[:3]
        if backend.backward_needs_reference(upstream):
            if wanted[2] and bias is None:  # no gradient depends on an added bias's value
                bias = torch.zeros_like(weight[:, 0], requires_grad=True)

            def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                return switch_reference.switch(x, weight, bias, activation, on_output)

            return *backend.reference_gradients(forward, [x, weight, bias], wanted, upstream), None
        _, family, shape = activation
        run = switch_backward if fused else switch_staged.backward
        found = run(upstream, saved, x, weight, bias, family, shape, on_output, wanted)
        return *backend.spread(found, wanted), None
