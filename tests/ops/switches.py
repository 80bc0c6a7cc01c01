"""The published formula of the sign switch, and a check of `switch_linear` against it."""

import pytest
import torch
from torch import nn

import monofast as mf
from monofast.ops import backend
from tests import backends, oracle

NAMED = {
    "identity": nn.Identity(),
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(),
    "elu": nn.ELU(),
    "celu": nn.CELU(),
    "selu": nn.SELU(),
    "softplus": nn.Softplus(threshold=50),
    "tanh": nn.Tanh(),
    "sigmoid": nn.Sigmoid(),
}
MODULES = [nn.LeakyReLU(0.3), nn.LeakyReLU(2.0), nn.ELU(0.4), nn.CELU(2.5), nn.Softplus(3, 50)]
ACTIVATIONS = [*NAMED, *MODULES]
SWITCHES = ["input", "output"]


def formula(x, weight, bias, activation, switch):
    """The layer as published. A weight of zero counts as part of W⁺."""
    sigma = NAMED.get(activation, activation)
    plus, minus = weight * (weight >= 0), weight * (weight < 0)
    bias = 0 if bias is None else bias
    if switch == "input" or activation == "identity":
        return sigma(x) @ plus.T + sigma(-x) @ minus.T + bias
    return sigma(x @ plus.T + bias) - sigma(x @ minus.T + bias)


def layer(rows, n_in, n_out, dtype, device="cpu"):
    """Multiples of powers of two, so that sums are exact and rounding moves none across a kink.

    Some inputs, weights and sums are exactly zero.
    """
    scale = 2.0 ** -(n_in.bit_length() // 2)
    x, weight, bias = torch.randn(rows, n_in), torch.randn(n_out, n_in), torch.randn(n_out)
    values = (x * 16).round() / 16, (weight * 8).round() / 8 * scale, (bias * 16).round() / 16
    return [value.to(device, dtype) for value in values]


def check(inputs, activation, switch, wanted=(True, True, True)):
    dtype = inputs[0].dtype
    inputs = [t if t is None else t.requires_grad_(w) for t, w in zip(inputs, wanted, strict=True)]
    exact = [
        t if t is None else t.detach().cpu().double().requires_grad_(t.requires_grad)
        for t in inputs
    ]
    expected = formula(*exact, activation, switch)
    upstream = torch.randn(expected.shape).to(dtype)

    def results(y, tensors):
        if not expected.requires_grad:
            return [y]
        return [y, *oracle.gradients(y, upstream, [t for t in tensors if t is not None])]

    x, weight, _ = inputs
    device, kernels = x.device.type, ()
    if x.numel() and weight.numel():
        kernels = backends.switch_kernels(weight.shape[::-1], dtype, device, expected.requires_grad)
    with backends.assert_runs(device, kernels):
        actual = results(mf.switch_linear(*inputs, activation, switch), inputs)
    assert actual[0].dtype == dtype
    # The terms are near 1 and may cancel, so a tensor may be as inexact as one term in total.
    atol = [oracle.TOLERANCE[dtype] / max(result.numel(), 1) ** 0.5 for result in actual]
    oracle.assert_matches(actual, results(expected, exact), dtype, atol)


def skip_unless_fused(dtype, device, n_in, n_out):
    x = torch.ones(1, n_in, dtype=dtype, device=device)
    if not backend.select_backend("switch_forward", x, (), (n_in, n_out)):
        pytest.skip("the vendor's matrix product sums in no fixed order")
