"""Whole trainings on the benchmark data, with the constraint's defaults and no tuning per set."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import monofast as mf
from bench.datasets import BENCHMARKS, available, load
from bench.experiments.networks import fused_mlp

SETS = ["compas", "auto", "heart", "blog", "loan_standin"]
STEPS, BATCH, BOX_POINTS = 3000, 128, 10000
SMALL_SET = 1000
"""With fewer rows than this, too few are held out to resolve a rate of 1%, so all are counted."""


class Affine(nn.Module):
    def __init__(self, factor, offset=0.0):
        super().__init__()
        self.factor, self.offset = factor, offset

    def forward(self, x):
        return x * self.factor + self.offset


class Outcome(NamedTuple):
    data_rate: float
    box_rate: float
    explained: float
    """The share of a constant prediction's loss that the model removes, on the training rows."""


@functools.cache
def read(name):
    folder = Path(os.environ.get("MONOFAST_DATA", "no data"))
    if name not in available(folder):
        pytest.skip(f"MONOFAST_DATA does not name a folder that holds {name}")
    (x, y), (x_test, y_test) = load(folder, name, "train"), load(folder, name, "test")
    if not BENCHMARKS[name].classification:
        y, y_test = ((target - y.mean()) / y.std() for target in (y, y_test))
    return x, y, x_test, y_test


def worst_rate(model, x, monotone):
    """The share of rows whose slope has the wrong sign, for the worst feature, by autograd."""
    x = x.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(nn.Sequential(*model)(x).sum(), x)
    return max((sign * slopes[:, i] < 0).double().mean().item() for i, sign in monotone.items())


@functools.cache
def train(name, seed, constrained=True, raw_units=False, output_scale=1, **settings):
    benchmark = BENCHMARKS[name]
    x, y, x_test, y_test = read(name)
    torch.manual_seed(seed)
    model = fused_mlp(benchmark.features, 32, 16, 1)
    if raw_units:
        unit = torch.logspace(-3, 5, benchmark.features)[torch.randperm(benchmark.features)]
        x, x_test = (x + 2) * unit, (x_test + 2) * unit
        model.insert(0, Affine(1 / unit, -2))
    criterion = F.binary_cross_entropy_with_logits if benchmark.classification else F.mse_loss
    if output_scale != 1:
        y, y_test = output_scale * y, output_scale * y_test
        model.append(Affine(output_scale))

    monotone = benchmark.monotone if constrained else {}
    constraint = mf.MonotoneConstraint(model, monotone, in_features=x.shape[1], **settings)
    optimizer = mf.PrimalDual(torch.optim.Adam(model.parameters(), fused=True), constraint)
    for batch in torch.randint(len(x), (STEPS, BATCH)):
        rows, targets = x.index_select(0, batch), y.index_select(0, batch)
        optimizer.zero_grad()
        (criterion(model(rows), targets) + constraint(rows)).backward()
        optimizer.step()

    low, high = x.aminmax(dim=0)
    box = low + (high - low) * torch.rand(BOX_POINTS, len(low))
    real = torch.cat([x, x_test]) if len(x) < SMALL_SET else x_test
    constant = y.mean().logit() if benchmark.classification else y.mean()
    explained = 1 - criterion(model(x), y) / criterion(constant.expand_as(y), y)
    rates = (worst_rate(model, points, benchmark.monotone) for points in (real, box))
    return Outcome(*rates, explained.item())


def mean_outcome(name, seeds, **settings):
    outcomes = torch.tensor([train(name, seed, **settings) for seed in range(seeds)])
    return Outcome(*outcomes.mean(0).tolist())


def assert_monotone_and_well_fitted(name, outcome):
    unconstrained = mean_outcome(name, 1, constrained=False)
    assert unconstrained.data_rate > 0.1, "the data alone gives a monotone model"
    assert outcome.data_rate <= 0.01 and outcome.box_rate <= 0.01
    assert outcome.explained >= 0.9 * unconstrained.explained


@pytest.fixture(autouse=True)
def one_thread(threads):
    threads(1)


@pytest.mark.parametrize("name", SETS)
def test_the_defaults_hold_on_real_rows_and_on_the_box(name):
    assert_monotone_and_well_fitted(name, mean_outcome(name, 5))


@pytest.mark.parametrize("name", SETS)
def test_the_defaults_hold_in_raw_units(name):
    """Inputs from 1e-3 to 1e5 behind a normalising layer, and a regression's output times 1000."""
    output_scale = 1 if BENCHMARKS[name].classification else 1000
    outcome = mean_outcome(name, 5, raw_units=True, output_scale=output_scale)
    assert_monotone_and_well_fitted(name, outcome)


def test_alpha_is_a_dial():
    alphas = torch.tensor([0.01, 0.1, 0.4])
    outcomes = [mean_outcome("compas", 2, alpha=alpha) for alpha in alphas.tolist()]
    rates = torch.tensor([(outcome.data_rate, outcome.box_rate) for outcome in outcomes])
    assert (rates <= alphas[:, None]).all()
    assert (rates[1:] > 2 * rates[:-1]).all()
