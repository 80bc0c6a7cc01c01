import math

import pytest
import torch

from monofast.auditing import audit
from monofast.auditing.rates import upper_bound
from tests.auditing.checks import Function, assert_genuine, mlp, rows


def test_rates_match_autograd():
    model, x = mlp(4, 32, 32, 2), rows(3000, 4)
    report = audit(model, [[1, 0, -1, 0], [0, 1, 0, 1]], x, batch_size=700, samples=2048)
    assert [c[:2] for c in report.constraints] == [(0, 0), (0, 2), (1, 1), (1, 3)]
    assert_genuine(model, report)
    model, x = model.double(), x.double().requires_grad_()
    for (output, feature, sign), rate in zip(
        report.constraints, report.data_rate.tolist(), strict=True
    ):
        (slopes,) = torch.autograd.grad(model(x)[:, output].sum(), x)
        assert rate == pytest.approx(
            (sign * slopes[:, feature] < 0).double().mean().item(), abs=1e-3
        )


@pytest.mark.parametrize("wrap", [Function, lambda f: f], ids=["module", "callable"])
def test_data_and_box_are_counted_apart(wrap):
    x = rows(2000) ** 4
    report = audit(wrap(lambda x: (x[:, 0] - 0.3) ** 2), {0: 1}, x)
    assert report.box_rate.item() == pytest.approx(0.3, abs=0.015)
    assert report.data_rate.item() == pytest.approx(
        (x[:, 0] < 0.3).double().mean().item(), abs=0.01
    )
    assert report.counterexamples[0].drop == pytest.approx(0.09, rel=1e-3)


@pytest.mark.parametrize(
    ("wrap", "tail"), [(Function, 5), (lambda f: f, 2.5)], ids=["module", "callable"]
)
def test_outliers_do_not_make_the_step_jump_over_the_other_rows_dip(wrap, tail):
    x = (tail * torch.randn(2000, 1)).exp()
    report = audit(wrap(lambda x: x + 2 * (1 - x).clamp(-1, 0)), [1], x, samples=1024)
    inside = ((x > 1) & (x < 2)).double().mean().item()
    assert report.data_rate.item() == pytest.approx(inside, abs=0.01)


def test_flat_regions_are_no_violation():
    assert audit(lambda x: torch.zeros(len(x)), [1, -1, 1], rows(), samples=1024).ok
    assert audit(lambda x: (x[:, 0] - 0.5).relu(), [1, -1, 1], rows(), samples=1024).ok
    report = audit(lambda x: -(x[:, 0] - 0.5).relu(), {0: 1}, rows())
    assert report.box_rate.item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 2000), (3e5, 1.7e9)])
def test_units_do_not_matter(scale, offset):
    x = rows() * scale + offset
    report = audit(lambda x: 1e-12 * ((x[:, 0] - offset) / scale - 0.3) ** 2, {0: 1}, x)
    assert report.box_rate.item() == pytest.approx(0.3, abs=0.02)


def test_a_model_that_jumps_is_stepped_to_the_next_value():
    counts = torch.tensor([0, 0, 1, 1, 1, 2, 3, 4.0], dtype=torch.float64)[:, None]
    scores = torch.tensor([100, 101, 100, 102, 103.0], dtype=torch.float64)
    report = audit(lambda x: scores[x[:, 0].round().long()], [1], counts)
    assert (report.step.item(), report.data_rate.item()) == (1, 3 / 8)


def test_step_is_a_share_of_the_range():
    report = audit(lambda x: (x[:, 0] - 3) ** 2, {0: 1}, 10 * rows(), step=0.2)
    assert report.step.item() == 2
    assert report.box_rate.item() == pytest.approx(0.2, abs=0.015)


@pytest.mark.parametrize(("violations", "points"), [(0, 1), (0, 500), (3, 40), (700, 1000)])
def test_the_bound_leaves_five_percent_in_the_binomial_tail(violations, points):
    rate = upper_bound(violations, points, 0.95)
    tail = sum(
        math.comb(points, k) * rate**k * (1 - rate) ** (points - k) for k in range(violations + 1)
    )
    assert tail == pytest.approx(0.05, rel=1e-5)


def test_the_report_bounds_its_rates():
    report = audit(lambda x: x[:, 0] - x[:, 1], [1, 1, 0], rows(300), samples=1000)
    assert report.data_rate.tolist() == report.box_rate.tolist() == [0, 1]
    assert report.data_bound.tolist() == pytest.approx([1 - 0.05 ** (1 / 300), 1])
    assert report.box_bound.tolist() == pytest.approx([1 - 0.05 ** (1 / 1000), 1])
