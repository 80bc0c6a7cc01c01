"""The sign-switch layer of Sartor, Sinigaglia and Susto, which is monotone for any weights."""

from torch import Tensor, nn

from monofast.network.activations import Activation
from monofast.network.graph import Network, widths_if_plain
from monofast.ops import backend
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
    """Applies a layer that never decreases in any input, whatever the signs of its weights.

    With `W⁻` the negative entries of `weight` and `W⁺` the others, a switch on the input computes
    `W⁺σ(x) + W⁻σ(−x) + b`, and one on the output `σ(W⁺x + b) − σ(W⁻x + b)`. With the identity, both
    mean `|W|x + b`. The function is also available as `monofast.ops.switch_linear`.

    Args:
        x: The input, `[..., in_features]`.
        weight: The matrix, `[out_features, in_features]`.
        bias: The vector `b`, or None.
        activation: σ, as a torch module or as one of the names "identity", "relu", "leaky_relu",
            "elu", "celu", "selu", "softplus", "tanh" and "sigmoid".
        switch: Which side is activated, "input" or "output".

    Returns:
        The output, `[..., out_features]`.

    Raises:
        TypeError: If a tensor is not floating-point, or the dtypes differ.
        ValueError: If the shapes do not fit, or the activation may decrease, as GELU does.

    Example:
        >>> weight = torch.tensor([[2.0, -3.0]])
        >>> mf.switch_linear(torch.tensor([[-1.0, -1.0], [1.0, 1.0]]), weight).tolist()
        [[-3.0], [2.0]]
    """
    activation = read_activation(activation)
    side = read_side(switch, activation)
    network = Network((weight, bias), (activation,), (), (side,))
    rows, widths = x, widths_if_plain(x, network.parameters)
    if widths is None or autocast_dtype(x) is not None:
        check_floating(x, "x")
        check_floating(weight, "weight")
        if bias is not None:
            check_floating(bias, "bias")
        if (dtype := autocast_dtype(x)) is not None:
            network, x = network.to(dtype), x.to(dtype)
        rows, widths = as_rows(x), network.check(x)

    # Only the kernel is exactly monotone, so where it is, it runs even if it is the slower way.
    is_exact = side == "input" and activation.name in ("relu", "identity") and x.dtype.itemsize > 2
    load = None if is_exact else (rows.shape[0], ())
    if backend.select_backend("switch_forward", rows, network.parameters, widths, 0, load):
        y = stack.run(network, widths, rows)
    elif 0 not in widths and backend.select_backend("switch_stage", rows, network.parameters):
        y = gemm.run(network, rows)
    else:
        return reference.output(network, x)
    return y if rows is x else y.reshape(*x.shape[:-1], widths[1])
