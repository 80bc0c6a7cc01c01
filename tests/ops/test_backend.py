"""Where the CPU leaves a network to torch's matrix products."""

from types import SimpleNamespace

import pytest
import torch

import monofast as mf
from monofast.spec.tensors import autocast_dtype
from tests import oracle

WIDE = [20, 700, 600, 1]


def is_fused(result):
    return isinstance(result.grad_fn, torch.autograd.function.BackwardCFunction)


@pytest.mark.parametrize(("rows", "fused"), [(3, False), (400, True)])
@pytest.mark.kernels
def test_a_wide_network_needs_rows_to_be_fused_and_is_right_either_way(threads, rows, fused):
    threads(2)
    model, x, twin, x64 = oracle.Case(WIDE, rows).build(torch.float64, "cpu", mf.FusedMLP)
    signs = [[1, -1] + [0] * 18]
    assert (mf.which_path(model, x).backend != "pytorch") == fused
    for ours, expected in [
        (mf.monotone_hinge(model, x, signs, 0.1), oracle.hinge(twin, x64, signs, 0.1)),
        (mf.input_partials(model, x), oracle.partials(twin, x64)),
        (model(x), twin(x64)),
    ]:
        assert is_fused(ours) == fused
        upstream = torch.randn_like(expected)
        oracle.assert_matches(
            [ours, *oracle.gradients(ours, upstream, model.parameters())],
            [expected, *oracle.gradients(expected, upstream, twin.parameters())],
            torch.float64,
        )


@pytest.mark.kernels
def test_a_constraint_counts_its_probes_and_not_the_batch(threads):
    threads(2)
    constraint = mf.MonotoneConstraint(oracle.mlp(*WIDE), {0: 1})
    assert constraint(torch.rand(2, 20)).grad_fn.name() == "FusedLagrangianBackward"


@pytest.mark.kernels
def test_large_layers_with_nothing_to_skip_are_left_to_torch():
    x = torch.randn(2000, 20)
    assert not is_fused(oracle.mlp(*WIDE, slopes=[0.1, 0.1], kind=mf.FusedMLP)(x))
    assert not is_fused(oracle.mlp(*WIDE, kind=mf.FusedMLP).bfloat16()(x.bfloat16()))
    assert is_fused(oracle.mlp(20, 64, 1, slopes=[0.1], kind=mf.FusedMLP)(x))


def test_the_choice_compiles_for_any_batch_size(threads):
    threads(2)
    model = oracle.mlp(*WIDE, kind=mf.FusedMLP).double()

    def loss(x):
        return model(x).sum() + mf.monotone_hinge(model, x, {0: 1}, 1.0).sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (3, 5, 400, 450):
        x = torch.randn(rows, 20, dtype=torch.float64)
        oracle.assert_matches(compiled(x), loss(x), torch.float64)


def test_autocast_is_seen_on_a_device_that_torchs_quick_test_overlooks():
    x = SimpleNamespace(is_cpu=False, device=torch.device("mps"), dtype=torch.float32)
    assert autocast_dtype(x) is None
    torch.set_autocast_enabled("mps", True)
    try:
        assert autocast_dtype(x) is torch.get_autocast_dtype("mps")
    finally:
        torch.set_autocast_enabled("mps", False)
