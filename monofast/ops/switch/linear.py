"""The sign-switch layer of Sartor, Sinigaglia and Susto, which is monotone for any weights."""

from torch import Tensor, nn

from monofast.network.activations import Activation
from monofast.network.graph import Layer, Network, widths_if_plain
from monofast.ops import backend
from monofast.ops.backend.engine import Load
from monofast.ops.switch import gemm, reference, stack
from monofast.ops.switch.arguments import read_activation, read_side
from monofast.spec.tensors import as_rows, autocast_dtype, check_floating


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
    network = Network([Layer(weight, bias, activation, None, read_side(switch, activation))])
    rows, widths = x, widths_if_plain(x, (weight, bias))
    if widths is None or autocast_dtype(x) is not None:
        check_floating(x, "x")
        check_floating(weight, "weight")
        if bias is not None:
            check_floating(bias, "bias")
        if (dtype := autocast_dtype(x)) is not None:
            network, x = network.to(dtype), x.to(dtype)
        rows, widths = as_rows(x), network.check(x)

    (layer,) = network.layers
    parameters = layer.weight, layer.bias
    if backend.select_backend("switch_forward", rows, parameters, widths, 0, _load(rows, layer)):
        y = stack.run(network, parameters, widths, rows)
    elif 0 not in widths and backend.select_backend("switch_stage", rows, parameters):
        y = gemm.run(layer, rows)
    else:
        return reference.output(network, x)
    return y if x.ndim == 2 else y.reshape(*x.shape[:-1], widths[1])


def _load(rows: Tensor, layer: Layer) -> Load | None:
    """Returns None where the kernel must run even if slower, as only it is exactly monotone."""
    is_exact = layer.switch == "input" and layer.activation.name in ("relu", "identity")
    return None if is_exact and rows.dtype.itemsize > 2 else (rows.shape[0], ())
