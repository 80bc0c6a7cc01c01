from dataclasses import replace

import pytest
import torch

from bench import harness
from bench.cases import CASES, cuda_cases
from bench.workloads import WORKLOADS, Setup, margin


def test_case_names_are_distinct():
    assert len({case.name for case in CASES}) == len(CASES)


@pytest.mark.parametrize("wrong", [torch.full((3,), 1.1), torch.full((3,), torch.nan), None])
def test_a_baseline_with_another_result_is_refused(wrong):
    def ours():
        return [torch.zeros(2), torch.ones(3)]

    harness.check_agreement(ours, {"right": lambda: [None, torch.ones(3)]}, 0.01)
    with pytest.raises(AssertionError, match="other differs from monofast in result 1"):
        harness.check_agreement(ours, {"other": lambda: [None, wrong]}, 0.01)


def test_peak_memory_counts_a_temporary_and_nothing_earlier():
    torch.ones(80_000_000, dtype=torch.uint8)
    peak = harness.peak_bytes(lambda: torch.ones(40_000_000, dtype=torch.uint8).max(), "cpu")
    if peak is None:
        pytest.skip("this system does not report a peak")
    assert 36e6 < peak < 60e6


def test_kept_memory_counts_each_storage_once():
    x = torch.ones(1000, requires_grad=True)
    assert harness.Backward(lambda: (x * x[:1]).exp(), [x]).kept_bytes() == 8000


@pytest.mark.parametrize(("variant", "least", "most"), [("dense", 1, 1), ("sparse", 0.04, 0.05)])
def test_margin_makes_the_stated_share_of_rows_violate(variant, least, most):
    setup = Setup(replace(CASES[0], rows=1000))
    model, x = setup.network(), setup.x.clone().requires_grad_()
    t, share = margin(setup, model, variant)
    (grad,) = torch.autograd.grad(model(x).sum(), x)
    violating = (grad[:, :4] * setup.signs < t).any(1).sum().item() / 1000
    assert least <= violating <= most
    assert share == pytest.approx(violating)


def test_cuda_targets_name_rivals_that_their_workloads_have():
    for case in cuda_cases():
        small = tuple(min(width, 8) for width in case.widths)
        setup = Setup(replace(case, device="cpu", mode="eager", widths=small, rows=20), "eager")
        rivals = {"fastest", *WORKLOADS[case.kind](setup).baselines}
        assert {target.over for target in case.targets} <= rivals
