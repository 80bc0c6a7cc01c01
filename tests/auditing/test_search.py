import pytest
import torch

from monofast.auditing import audit
from tests.auditing.checks import Function, assert_genuine, mlp, rows

KINDS = pytest.mark.parametrize("wrap", [Function, lambda f: f], ids=["module", "callable"])


def ramp(x, start, width):
    return (x - start).clamp(0, width)


@KINDS
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("width", [1e-3, 1e-5])
def test_a_narrow_dip_on_a_curved_slope_is_found(wrap, seed, width):
    start = 0.137 + 0.31 * seed
    model = wrap(lambda x: x[:, 0] + x[:, 0] ** 2 / 2 + x[:, 1] - 4 * ramp(x[:, 0], start, width))
    report = audit(model, {0: 1}, rows(), seed=seed)
    assert_genuine(model, report)
    assert report.counterexamples[0].drop == pytest.approx((3 - start) * width, rel=0.15)


@KINDS
def test_a_notch_that_leaves_no_trace_around_it_is_found(wrap):
    model = wrap(lambda x: x[:, 0] - 3 * (5e-5 - (x[:, 0] - 0.6180).abs()).relu())
    assert_genuine(model, audit(model, {0: 1}, rows()))


@KINDS
def test_a_shallow_dip_is_found(wrap):
    model = wrap(lambda x: 1 + x[:, 0] - 1.0002 * ramp(x[:, 0], 0.4, 0.1))
    report = audit(model, {0: 1}, rows())
    assert_genuine(model, report)
    assert report.counterexamples[0].drop == pytest.approx(2e-5, rel=0.1)


@KINDS
@pytest.mark.parametrize("seed", range(2))
def test_a_pocket_that_sampling_misses_is_found(wrap, seed):
    def pocket(x):
        return x[:, 0] - 0.3 * torch.exp(-((x - 0.7) ** 2).sum(1) / 0.04)

    report = audit(wrap(pocket), {0: 1}, rows(features=6), seed=seed)
    assert report.data_rate == 0 and report.box_rate < 2e-4
    assert_genuine(pocket, report)


def test_a_far_corner_of_many_features_is_found():
    def corner(x):
        return x[:, 0] * (0.9 - x[:, 1:].mean(1))

    report = audit(corner, {0: 1}, rows(features=20))
    assert report.data_rate <= 1 / 500 and report.box_rate == 0
    inside = audit(corner, {0: 1}, rows(features=20)[2:], bounds=(0, 1))
    assert inside.data_rate == 0
    assert_genuine(corner, inside)


def test_a_jump_against_the_slope_is_found():
    model = Function(lambda x: -x[:, 1] + 1e-4 * (x[:, 1] > 0.55))
    report = audit(model, {1: -1}, rows())
    assert_genuine(model, report)
    assert report.counterexamples[0].drop == pytest.approx(1e-4, rel=0.05)


def test_a_dip_among_skewed_rows_is_found():
    x = rows(dtype=torch.float64) * 100
    x[2, 0] = 1e9

    def bump(x):
        return (x[:, 0] - 50).abs().clamp(max=5)

    assert_genuine(bump, audit(bump, {0: 1}, x))


def test_the_worst_case_rivals_a_dense_grid():
    model = mlp(2, 32, 32, 1, seed=0)
    axis = torch.linspace(0, 1, 300)
    with torch.no_grad():
        grid = model(torch.cartesian_prod(axis, axis)).view(300, 300)
    worst = [(grid.cummax(axis).values - grid).max().item() for axis in (0, 1)]
    report = audit(model, [1, 1], rows(features=2))
    assert [c.drop for c in report.counterexamples] == pytest.approx(worst, rel=0.03)
