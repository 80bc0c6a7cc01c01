"""The baselines of the whole step must train exactly as monofast does with the paper's settings."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import monofast as mf
from bench import baselines
from bench.step_baselines import ALPHA, DUAL_LR, T, cooper_step, descent_step, handwritten_step


@pytest.mark.parametrize(
    ("make_step", "penalty"),
    [
        (handwritten_step, baselines.autograd_hinge),
        (handwritten_step, baselines.closed_form_hinge),
        (cooper_step, baselines.autograd_hinge),
    ],
)
def test_step_follows_the_same_path(make_step, penalty):
    if make_step is cooper_step:
        pytest.importorskip("cooper")
    ours = nn.Sequential(nn.Linear(3, 9), nn.ReLU(), nn.Linear(9, 5), nn.ReLU(), nn.Linear(5, 1))
    theirs = copy.deepcopy(ours.double())
    x, probes = torch.rand(2, 40, 3, dtype=torch.float64)
    y = x[:, 2:] - x[:, :1]
    features, signs = torch.tensor([0, 2]), torch.tensor([1, -1])

    constraint = mf.MonotoneConstraint(
        ours, [1, 0, -1], ALPHA, bounds=(0, 1), sources="box", t=T, dual_lr=DUAL_LR
    )
    optimizer = mf.PrimalDual(torch.optim.SGD(ours.parameters(), 0.05), constraint)
    our_step = descent_step(optimizer, lambda: F.mse_loss(ours(x), y) + constraint(x, probes))
    sgd = torch.optim.SGD(theirs.parameters(), 0.05)
    their_step = make_step(theirs, sgd, x, y, lambda m: penalty(m, probes, features, signs, T))
    for _ in range(10):
        our_step()
        their_step()

    assert constraint.mu.min() > 0
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-9, atol=1e-12)
