import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import monofast as mf
from monofast.network.activations import make_activation
from tests import backends, oracle
from tests.ops.switches import (
    ACTIVATIONS,
    NAMED,
    SWITCHES,
    check,
    formula,
    layer,
    skip_unless_fused,
)

# (rows, in, out) across the kernels' boundaries: chunks, slabs, threads and partial sums.
LARGE = [(70, 1100, 33), (33, 40, 1100), (700, 130, 200), (3, 600, 600), (40000, 5, 3)]


sizes = st.integers(1, 72) | st.sampled_from([16, 32, 64, 65, 128, 129, 200])


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@given(
    shape=st.tuples(sizes, sizes, sizes),
    activation=st.sampled_from(ACTIVATIONS),
    has_bias=st.booleans(),
    wanted=st.just([True] * 3) | st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_matches_the_formula(device, dtype, switch, shape, activation, has_bias, wanted):
    torch.manual_seed(sum(shape))
    x, weight, bias = layer(*shape, dtype, device)
    check([x, weight, bias if has_bias else None], activation, switch, wanted)


@pytest.mark.parametrize("switch", SWITCHES)
def test_every_activation_and_length_of_tile(device, switch):
    for index, rows in enumerate(range(1, 130, 2)):
        for dtype in (torch.float32, torch.float64):
            check(layer(rows, 9, 5, dtype, device), ACTIVATIONS[index % len(ACTIVATIONS)], switch)


@pytest.mark.parametrize("shape", LARGE, ids=str)
@pytest.mark.parametrize("switch", SWITCHES)
def test_large_shapes(device, switch, shape, threads):
    for count, dtype, activation in [(1, torch.float32, "elu"), (4, torch.float64, "relu")]:
        threads(count)
        check(layer(*shape, dtype, device), activation, switch)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_activations_are_accurate_at_every_scale(device, dtype, activation):
    size = torch.cat([torch.logspace(-20, 20, 200), torch.linspace(0, 20, 200)])
    x = torch.cat([size, -size]).to(device, dtype)[:, None].requires_grad_()
    exact = x.detach().cpu().double().requires_grad_()
    sigma = NAMED.get(activation, activation)
    actual, expected = mf.switch_linear(x, x.new_ones(1, 1), None, activation), sigma(exact)
    eps, tiny = torch.finfo(dtype).eps, torch.finfo(dtype).tiny
    # An exponential magnifies the rounding of its argument by that argument's size.
    allowed = eps * (6 + 3 * exact.abs().clamp(max=1000)) * expected.abs() + 4 * tiny
    assert ((actual.cpu() - expected).abs() <= allowed).all()
    derivative = torch.autograd.grad(actual.sum(), x)[0].cpu().double()
    torch.testing.assert_close(
        derivative, torch.autograd.grad(expected.sum(), exact)[0], rtol=0, atol=4 * eps
    )


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize(
    "activation", ["identity", "relu", "selu", nn.CELU(2.0), "softplus", "tanh"], ids=str
)
def test_twice_differentiable(device, activation, switch):
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(2, 1, 3), (2, 3), (2,)]
    ]

    def forward(*inputs):
        return mf.switch_linear(*inputs, activation, switch)

    assert torch.autograd.gradcheck(forward, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(forward, inputs)


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_the_reference_matches_the_formula(activation, switch):
    inputs = layer(20, 9, 7, torch.float64)
    upstream = torch.randn(20, 7, dtype=torch.float64)
    results = []
    for function in (mf.switch_linear, formula):
        y, pull = torch.func.vjp(lambda *a, f=function: f(*a, activation, switch), *inputs)
        results.append([y, *pull(upstream)])
    oracle.assert_matches(*results, torch.float64)


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_zero_weights_learn(device, switch, zero):
    x = torch.rand(50, 3, device=device)
    weight = torch.full((2, 3), zero, device=device, requires_grad=True)
    mf.switch_linear(x, weight, x.new_ones(2), "relu", switch).sum().backward()
    torch.testing.assert_close(weight.grad, x.sum(0).expand(2, 3))


@pytest.mark.parametrize("shape", [(1, 7, 5), (67, 33, 9), (200, 300, 70), (9, 1100, 600)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_relu_on_the_input_keeps_order_exactly(device, dtype, shape, threads):
    rows, n_in, n_out = shape
    skip_unless_fused(dtype, device, n_in, n_out)
    for scale in (1.0, 1e30):
        weight = torch.randn(n_out, n_in, dtype=dtype, device=device) * scale
        bias = torch.randn(n_out, dtype=dtype, device=device)
        low = torch.randn(rows, n_in, dtype=dtype, device=device)
        high = torch.where(torch.rand_like(low) < 0.2, low.nextafter(low + 1), low)
        threads(1)
        below = mf.switch_linear(low, weight, bias)
        assert below.isfinite().all()
        # Also from another place in a batch of another size, on other threads.
        threads(3)
        above = mf.switch_linear(torch.cat([low[:3], high.flip(0)]), weight, bias)[-rows:].flip(0)
        assert (above >= below).all()
        assert torch.equal(mf.switch_linear(low[-1], weight, bias), below[-1])


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_every_activation_keeps_order(device, dtype, switch):
    for activation in ACTIVATIONS:
        for scale in (1.0, 100.0 if dtype is torch.float16 else 1e12):
            low, weight, bias = layer(40, 70, 20, dtype, device)
            high = low + torch.rand_like(low)
            below, above = mf.switch_linear(
                torch.stack([low, high]), weight * scale, bias, activation, switch
            )
            assert (above >= below).all(), activation


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu", "softplus", "tanh", "sigmoid"])
def test_nan_spreads_as_in_the_formula(device, activation, switch):
    for index in range(3):
        inputs = layer(11, 5, 3, torch.float32, device)
        inputs[index].view(-1)[-1] = torch.nan
        actual = mf.switch_linear(*inputs, activation, switch)
        assert torch.equal(actual.isnan(), formula(*inputs, activation, switch).isnan())


@pytest.mark.kernels
def test_the_input_switch_saves_only_its_input_and_weight(device):
    x, weight, bias = (t.requires_grad_() for t in layer(50, 9, 7, torch.float32, device))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        mf.switch_linear(x, weight, bias, "elu")
    assert [t.data_ptr() for t in saved] == [x.data_ptr(), weight.data_ptr()]


@pytest.mark.parametrize("switch", SWITCHES)
def test_strided_batched_and_empty_tensors(device, switch):
    x, weight, bias = layer(24, 10, 12, torch.float64, device)
    check(
        [x.view(2, 3, 4, 10)[..., ::2], weight.T.contiguous().T[::2, :5], bias[::2]], "elu", switch
    )
    check([x[0].clone(), weight.clone(), bias.clone()], "elu", switch)
    for shape in [(0, 3, 2), (4, 0, 2), (4, 3, 0)]:
        check(layer(*shape, torch.float64, device), "elu", switch)


def test_autocast_runs_in_its_dtype_and_keeps_the_gradients_in_theirs(device):
    inputs = [t.requires_grad_() for t in layer(20, 9, 7, torch.float32, device)]
    expected, upstream = formula(*inputs, "relu", "input"), torch.ones(20, 7)
    with backends.assert_runs(device, backends.both_passes("switch")):
        with torch.autocast(device, torch.bfloat16):
            y = mf.switch_linear(*inputs)
        found = oracle.gradients(y, upstream, inputs)
    assert y.dtype is torch.bfloat16
    assert {gradient.dtype for gradient in found} == {torch.float32}
    oracle.assert_matches(
        [y, *found], [expected, *oracle.gradients(expected, upstream, inputs)], torch.bfloat16
    )


class Shifted(nn.ReLU):
    def forward(self, x):
        return F.relu(x) - x


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        ("silu", "decreases"),
        (nn.GELU(), "decreases"),
        (nn.Mish(), "decreases"),
        (nn.PReLU(), "negative slope"),
        (nn.LeakyReLU(-0.1), "negative_slope=-0.1"),
        (nn.LeakyReLU(float("nan")), "negative_slope=nan"),
        (nn.ELU(-1.0), "alpha=-1"),
        (nn.CELU(0.0), "alpha=0"),
        (nn.Softplus(threshold=1), "steps down"),
        (Shifted(), "not known to be non-decreasing"),
        (make_activation("leaky_relu", -0.1), "negative_slope=-0.1"),
        ("sin", "not known to be non-decreasing"),
    ],
    ids=str,
)
def test_refuses_activations_that_may_decrease(activation, reason):
    with pytest.raises(ValueError, match=reason):
        mf.switch_linear(torch.ones(1, 1), torch.ones(1, 1), activation=activation)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(4, 5)}, ValueError, "weight takes 3 features, but x has 5"),
        ({"x": torch.ones(4, 3).long()}, TypeError, "x must have a floating-point dtype"),
        ({"x": torch.ones(4, 3).double()}, TypeError, "weight has dtype"),
        ({"weight": torch.ones(3)}, ValueError, r"weight must be \[out, in\]"),
        ({"bias": torch.ones(3)}, ValueError, r"bias must have shape \[2\]"),
        ({"bias": torch.ones(2, device="meta")}, ValueError, "bias is on meta"),
        ({"switch": "pre"}, ValueError, "switch must be 'input' or 'output'"),
        ({"activation": torch.sin}, TypeError, "activation must be a name"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        mf.switch_linear(**{"x": torch.ones(4, 3), "weight": torch.ones(2, 3), **change})


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("widths", [(1, 300), (70, 9), (333, 150)], ids=str)
def test_a_few_rows_get_the_bits_that_they_get_in_a_batch(device, widths, dtype, switch):
    skip_unless_fused(dtype, device, *widths)
    like = {"dtype": dtype, "device": device}
    x, weight = torch.randn(150, widths[0], **like), torch.randn(widths[::-1], **like)
    bias = torch.randn(widths[1], **like)
    whole = mf.switch_linear(x, weight, bias, "relu", switch)
    for rows in range(1, 11):
        assert torch.equal(mf.switch_linear(x[-rows:], weight, bias, "relu", switch), whole[-rows:])
