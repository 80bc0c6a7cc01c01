import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monofast as mf
from tests import backends, oracle


def check(case, dtype, device, features):
    model, x, twin, x64 = case.build(dtype, device)
    # A third of the rows have no gradient, so the kernel packs the others.
    has_gradient = (torch.arange(len(x)) % 3 != 1)[:, None, None]
    upstream = (torch.randn(len(x), case.widths[-1], len(features)) * has_gradient).to(dtype)

    def results(partials, network, upstream):
        return [partials, *oracle.gradients(partials, upstream, network.parameters())]

    kernels = backends.network_kernels("partials", case.widths, dtype, device, len(set(features)))
    with backends.assert_runs(device, kernels):
        actual = results(mf.input_partials(model, x, features), model, upstream)
    assert actual[0].dtype == dtype
    expected = results(oracle.partials(twin, x64)[..., features], twin, upstream)
    squared = oracle.SquaredTerms(twin, x64)
    terms = results(squared.partials()[..., features], squared, upstream.double().square())
    oracle.assert_matches(actual, expected, dtype, oracle.atol(terms, dtype))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@given(case=oracle.cases(), data=st.data())
def test_matches_autograd(device, dtype, case, data):
    column = st.integers(0, case.widths[0] - 1)
    check(case, dtype, device, data.draw(st.lists(column, min_size=1, max_size=12)))


@pytest.mark.parametrize("case", oracle.LARGE_CASES, ids=lambda case: str(case.widths))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_large_shapes_in_every_feature(device, dtype, case, threads):
    threads(3)
    check(case, dtype, device, list(range(case.widths[0])))


def test_biases_and_x_get_zeros_and_frozen_layers_nothing(device):
    model, x, twin, x64 = oracle.Case([5, 9, 7, 2], 11).build(torch.float32, device)
    model[2].requires_grad_(False)
    with backends.assert_runs(device, backends.both_passes("partials")):
        mf.input_partials(model, x.requires_grad_()).square().sum().backward()
    oracle.partials(twin, x64).square().sum().backward()
    assert model[2].weight.grad is None
    for tensor in (x, model[0].bias, model[4].bias):
        assert torch.equal(tensor.grad, torch.zeros_like(tensor))
    for index in (0, 4):
        oracle.assert_matches(model[index].weight.grad, twin[index].weight.grad, torch.float32)


def test_relu_has_derivative_zero_at_zero(device):
    weights = [torch.ones(1, 1, device=device)] * 2
    x = torch.tensor([[-1.0], [0.0], [1.0]], device=device)
    assert mf.ops.input_partials(x, weights).flatten().tolist() == [0, 0, 1]
    assert mf.ops.input_partials(x, weights, slopes=0.5).flatten().tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("shape", [(4,), (2, 3, 4), (0, 4), (2, 0, 4)])
def test_leading_dimensions(device, shape):
    model = oracle.mlp(4, 6, 3).to(device)
    x = torch.randn(shape, device=device)
    partials = mf.input_partials(model, x, [3, 0])
    assert partials.shape == (*shape[:-1], 3, 2)
    assert torch.equal(partials.reshape(-1, 3, 2), mf.input_partials(model, x.view(-1, 4), [3, 0]))


@pytest.mark.kernels
def test_strided_tensors_and_gradients(device):
    def tensors(strided):
        torch.manual_seed(0)
        made = [torch.randn(5, 40).T[::2], torch.randn(5, 7).T, torch.randn(1, 1).expand(2, 7)]
        made += [torch.randn(14)[::2], torch.randn(5, 2, 1).expand(5, 2, 20).permute(2, 1, 0)]
        return [(t if strided else t.contiguous()).to(device).requires_grad_() for t in made]

    results = []
    for x, first, second, bias, upstream in (tensors(True), tensors(False)):
        partials = mf.ops.input_partials(x, [first, second], [bias, None])
        results.append([partials, *torch.autograd.grad(partials, [first, second, bias], upstream)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_row_has_nan_partials_and_spoils_no_other(device, bad):
    model = oracle.mlp(3, 70, 70, 2).to(device)
    model[0].weight.data.abs_()  # so that -inf closes every unit and the output stays finite
    x = torch.randn(9, 3, device=device)
    clean = mf.input_partials(model, x)
    x[4, 1] = bad
    partials = mf.input_partials(model, x)
    assert partials[4].isnan().all()
    assert torch.equal(partials[:4], clean[:4]) and torch.equal(partials[5:], clean[5:])


def test_twice_differentiable_with_tied_weights(device):
    x = torch.randn(5, 4, dtype=torch.float64, device=device)
    weight = torch.randn(4, 4, dtype=torch.float64, device=device, requires_grad=True)

    def partials(weight):
        return mf.ops.input_partials(x, [weight, weight, weight[:2]], features=[1, 2])

    assert torch.autograd.gradcheck(partials, weight, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(partials, weight)
    plain, differentiable = (
        torch.autograd.grad(partials(weight).sum(), weight, create_graph=create_graph)
        for create_graph in (False, True)
    )
    oracle.assert_matches(differentiable, plain, torch.float64)
