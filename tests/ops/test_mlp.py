import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monofast as mf
from tests import backends, oracle


def check(case, dtype, device, wants_x=True, frozen=None):
    model, x, twin, x64 = case.build(dtype, device, mf.FusedMLP)
    if frozen is not None and len(case.widths) > 2:
        for network in (model, twin):
            network[2 * (frozen % (len(case.widths) - 1))].requires_grad_(False)
    upstream = torch.randn(len(x), case.widths[-1]).to(dtype)

    def results(network, rows, upstream):
        y = network(rows.requires_grad_(wants_x))
        return [y, *oracle.gradients(y, upstream, [rows, *network.parameters()])]

    with backends.assert_runs(device, backends.network_kernels("mlp", case.widths, dtype, device)):
        actual = results(model, x, upstream)
    assert actual[0].dtype == dtype
    terms = results(oracle.SquaredTerms(twin, x64), x64.square(), upstream.double().square())
    oracle.assert_matches(actual, results(twin, x64, upstream), dtype, oracle.atol(terms, dtype))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@given(case=oracle.cases(), wants_x=st.booleans(), frozen=st.none() | st.integers(0, 4))
def test_matches_autograd(device, dtype, case, wants_x, frozen):
    check(case, dtype, device, wants_x, frozen)


@pytest.mark.parametrize("case", oracle.LARGE_CASES, ids=lambda case: str(case.widths))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_large_shapes(device, dtype, case, threads):
    threads(3)
    check(case, dtype, device)


@pytest.mark.parametrize("widths", [[1000, 1], [333, 3, 200, 2], [1100, 2, 1]], ids=str)
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_thin_layers(device, dtype, widths):
    for rows, wants_x in [(1, True), (37, False), (300, False)]:
        check(oracle.Case(widths, rows, slopes=(0.1, 0.0)), dtype, device, wants_x)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["x", "0.weight", "2.weight", "2.bias"])
def test_nan_and_infinity_spread_as_in_pytorch(device, place, bad):
    model = oracle.mlp(3, 70, 70, 2).to(device)
    x = torch.randn(40, 3, device=device)
    (x if place == "x" else model.get_parameter(place).data).view(-1)[-1] = bad
    assert torch.equal(mf.FusedMLP(*model)(x).isfinite(), model(x).isfinite())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.kernels
def test_every_half_precision_value_rounds_as_in_pytorch(device, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None].to(device)
    for factor in (1.0, 1.5, 0.3):
        weight = torch.tensor([[factor]], dtype=dtype, device=device)
        expected = (x.float() * weight.float()).to(dtype)
        with backends.assert_runs(device, {"mlp_forward"}):
            actual = mf.ops.fused_mlp(x, [weight])
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_twice_differentiable(device):
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(2, 4, 3), (5, 3), (2, 5), (5,)]
    ]

    def forward(x, first, second, bias):
        return mf.ops.fused_mlp(x, [first, second], [bias, None])

    assert torch.autograd.gradcheck(forward, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(forward, inputs)
