import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monofast as mf
from tests import backends, oracle
from tests.ops.hinges import check


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@given(case=oracle.cases(), active_fraction=st.sampled_from([0.05, 0.5, 1.0]))
def test_matches_autograd(device, dtype, case, active_fraction):
    check(case, dtype, device, active_fraction)


@pytest.mark.parametrize("case", oracle.LARGE_CASES, ids=lambda case: str(case.widths))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.kernels
def test_large_shapes(device, dtype, case, threads):
    threads(3)
    check(case, dtype, device, 0.3)


@pytest.mark.parametrize("rows", [1, 50, 130])
@pytest.mark.kernels
def test_sources_have_their_own_margins_and_share_the_widths(device, rows):
    model, x, twin, x64 = oracle.Case([5, 20, 12, 2], 3 * rows).build(torch.float32, device)
    signs, high = [[1, 0, -1, 0, 0], [0, 0, 1, 1, 0]], torch.tensor([1.0, 1.0, 2.0, 0.5, 1.0])
    constraint = mf.MonotoneConstraint(model, signs, 0.0, bounds=(0, high), t=1.0, dual_lr=1.0)
    t, mu = torch.randn(3, 4), torch.rand(3, 4)
    constraint.t.copy_(t), constraint.mu.copy_(mu)
    with backends.assert_runs(device, backends.both_passes("lagrangian")):
        term = constraint(x, probes=x.view(3, rows, 5))
        term.backward()

    slopes = high[[0, 2, 2, 3]] * oracle.signed_partials(twin, x64, signs).view(3, rows, 4)
    gap = t[:, None] - slopes
    expected = (mu * gap.relu().mean(1)).sum()
    oracle.assert_matches(term, expected, torch.float32)
    oracle.assert_matches(
        [parameter.grad for parameter in model.parameters()],
        oracle.gradients(expected, torch.ones(()), twin.parameters()),
        torch.float32,
    )
    at, recorded = constraint.accumulator.layout, constraint.accumulator.values
    for start, end, values in [
        (at.hinge, at.active, gap.relu().mean(1)),
        (at.active, at.violating, (gap > 0).double().mean(1)),
        (at.violating, at.offset, ((gap > 0) & (slopes < 0)).double().mean(1)),
        (at.square, at.sums, twin(x64[:rows]).square().mean(0)),
    ]:
        oracle.assert_matches(recorded[start:end], values.flatten(), torch.float32)


def test_a_hinge_at_its_kink_is_inactive(device):
    weight = torch.tensor([[0.5, 0.25]], device=device, requires_grad=True)
    x = torch.ones(3, 2, device=device)
    with backends.assert_runs(
        device, backends.network_kernels("hinge", [2, 1], x.dtype, device, 2)
    ):
        hinge = mf.ops.monotone_hinge(x, [weight], None, [1, 1], t=0.5)
        hinge.sum().backward()
    assert hinge.tolist() == [0, 0.25]
    oracle.assert_matches(weight.grad, torch.tensor([[0.0, -1.0]]), torch.float32)


@pytest.mark.parametrize(("rows", "t"), [(0, 1.0), (20, -1e6)], ids=["no rows", "none active"])
def test_nothing_active_gives_zeros(device, rows, t):
    model = oracle.mlp(3, 8, 8, 1).to(device)
    hinge = mf.monotone_hinge(model, torch.randn(rows, 3, device=device), [1, 0, -1], t)
    hinge.sum().backward()
    assert hinge.tolist() == [0, 0]
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in model.parameters())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["x", *(f"{i}.{p}" for i in "024" for p in ("weight", "bias"))])
def test_nan_and_infinity_never_pass(device, place, bad):
    model = oracle.mlp(3, 70, 70, 1).to(device)
    x = torch.randn(40, 3, device=device)
    (x if place == "x" else model.get_parameter(place).data).view(-1)[-1] = bad
    assert mf.monotone_hinge(model, x, [1, -1, 0], t=-1e6).isnan().all()


def test_same_input_and_threads_give_the_same_bits(device, threads):
    threads(3)
    model, x, *_ = oracle.Case([9, 64, 40, 2], 3001).build(torch.float32, device)

    def run():
        hinge = mf.monotone_hinge(model, x, {0: 1, 4: -1})
        return [hinge, *torch.autograd.grad(hinge.sum(), list(model.parameters()))]

    first = run()
    assert all(all(map(torch.equal, first, run())) for _ in range(3))


def test_twice_differentiable(device):
    x, *inputs = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(7, 3), (5, 3), (2, 5), (5,), (4,)]
    )

    def hinge(x, first, second, bias, t):
        return mf.ops.monotone_hinge(x, [first, second], [bias, None], [1, 0, -1], t, slopes=0.1)

    assert torch.autograd.gradcheck(hinge, (x, *inputs), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(hinge, (x, *inputs))


def test_a_weight_edited_before_backward_is_detected(device):
    model = oracle.mlp(3, 8, 1).to(device)
    hinge = mf.monotone_hinge(model, torch.randn(4, 3, device=device), [1, 1, 1])
    with torch.no_grad():
        model[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hinge.sum().backward()
