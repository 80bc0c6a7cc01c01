"""Whole numbers move between their levels, and jumps show in the rates."""

import numpy as np
import pytest
import torch
from torch import nn

from monofast.auditing import audit
from tests.auditing.checks import Cancelling, Function, assert_genuine, rows


def quick(*args, **kwargs):
    return audit(*args, samples=1024, **kwargs)


def counts(*levels, count=600):
    """A column that cycles through `levels`, beside a continuous one."""
    x = rows(count, 2, dtype=torch.float64)
    x[:, 0] = torch.tensor(levels).repeat(count)[:count]
    return x


def values_seen(x, monotone, column=0, **options):
    seen = set()
    quick(lambda t: seen.update(t[:, column].tolist()) or t[:, 1], monotone, x, **options)
    return seen


class Lookup(nn.Module):
    def __init__(self, *scores):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.tensor(scores)[:, None])

    def forward(self, x):
        assert x[:, 0].equal(x[:, 0].round())
        return self.table(x[:, 0].long()) + x[:, 1:]


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy, torch.Tensor.long])
def test_an_embedding_reaches_its_top_level_and_gets_no_fraction(convert):
    x = convert(counts(0, 1, 2, 3))
    assert quick(Lookup(0.0, 1, 1, 2), [1, 1], x).ok
    report = quick(Lookup(0.0, 1, 2, 1.5), {0: 1}, x)
    assert report.counterexamples[0].values == (2, 3)
    assert (report.step.item(), report.data_rate.item()) == (1, 0.5)
    assert report.box_rate.item() == pytest.approx(0.5, abs=0.05)


def test_a_model_that_needs_integers_gets_them():
    table = np.array([0, 2, 1])
    assert not quick(lambda x: table[x[:, 0]], [1], np.array([[0], [1], [2]])).ok


@pytest.mark.parametrize("top", [70, 5000])
def test_a_rule_for_one_whole_number_is_found(top):
    def rule(x):
        return 0.1 * x[:, 0] - 500 * (x[:, 0] == 65)

    x = counts(*range(top), count=top * 2)
    falls = rule(x + torch.tensor([1, 0])) < rule(x)
    assert audit(rule, {0: 1}, x).data_rate == falls.double().mean()
    assert_genuine(rule, audit(rule, {0: 1}, x[(x[:, 0] - 65).abs() > 3]))


def test_levels_with_gaps_keep_them_unless_bounds_say_otherwise():
    x = counts(12, 24, 60)
    assert values_seen(x, {0: 1}) == values_seen(x, {1: 1}) == {12, 24, 60}
    assert values_seen(x, {0: 1}, bounds={0: (11.5, 62.5)}) == set(range(12, 63))
    report = quick(lambda t: -(t[:, 0] == 60).double(), {0: 1}, x)
    assert report.counterexamples[0].values[1] == report.box[1][0] == 60
    assert report.step == 12 and "at its 3 values" in str(report)


def test_continuous_lets_a_whole_column_take_fractions():
    def dip(x):
        return (x[:, 0] - 0.5).abs()

    clean = quick(dip, {0: 1}, counts(0, 1))
    assert clean.ok and "features [0] hold only whole numbers" in str(clean)
    assert_genuine(dip, quick(dip, {0: 1}, counts(0, 1), continuous=[0]))


@pytest.mark.parametrize(
    ("x", "bounds"),
    [(torch.zeros(1, 2), (0, 1)), (torch.zeros(100, 2), (0, 1)), (torch.eye(2), None)],
    ids=["one row", "one value", "corners"],
)
@pytest.mark.parametrize("column", [0, 1], ids=["constrained", "free"])
def test_too_few_whole_floats_do_not_hide_a_dip_between_them(x, bounds, column):
    def dip(x):
        return x[:, 0] * (1 - 2 * ((x[:, column] - 0.5).abs() < 0.1).float())

    report = quick(dip, {0: 1}, x, bounds=bounds)
    assert_genuine(dip, report)
    assert "they also took fractions" in str(report)
    assert quick(dip, {0: 1}, x.long(), bounds=bounds).ok


def test_too_few_whole_floats_still_move_between_their_levels():
    x, bounds = torch.zeros(1, 2), {0: (0, 3)}
    assert quick(Lookup(0.0, 1, 1, 2), {0: 1}, x, bounds=bounds).ok
    assert not quick(lambda x: x[:, 0] - 5 * (x[:, 0] == 2), {0: 1}, x, bounds=bounds).ok


def test_integers_beyond_float32_keep_their_last_digit():
    x = torch.arange(50)[:, None] + torch.tensor([0, 10**9])
    assert quick(lambda x: x[:, 0] * (1 - 2 * (x[:, 1] % 2)), {0: 1}, x).data_rate == 0.5


@pytest.mark.parametrize(
    ("bounds", "message"), [((0.2, 0.8), "can take none"), ((0.5, 1.5), "nothing can be tested")]
)
def test_bounds_that_leave_no_step_are_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        quick(lambda x: x[:, 0], {0: 1}, counts(0, 1, 2), bounds={0: bounds})


def test_a_single_value_is_audited_on_both_sides():
    assert not quick(lambda x: (x[:, 0] - 6).abs(), {0: 1}, counts(6)).ok
    assert values_seen(counts(1), {0: 1}) == {0, 1}


@pytest.mark.parametrize("first", [0, 1], ids=["all", "first dropped"])
def test_one_hot_columns_stay_one_hot(first):
    x = torch.cat([rows(600, 1), torch.eye(4).repeat(150, 1)[:, first:]], 1)
    assert quick(lambda t: t[:, 0] * (1.5 - t[:, 1:].sum(1)), {0: 1}, x).ok
    assert quick(lambda t: t[:, 0] * (0.5 - t[:, -1]), {0: 1}, x).box_rate > 0.15


@pytest.mark.parametrize("depth", [2, 12])
@pytest.mark.parametrize("top", [5, 1000, 10**6])
def test_rounding_between_levels_raises_no_alarm(depth, top):
    network = Cancelling(depth, 16)
    report = quick(lambda x: network(x / top), [1, 1, 1], (top * rows()).round())
    assert report.ok, report


@pytest.mark.parametrize("wrap", [Function, lambda f: f], ids=["module", "callable"])
@pytest.mark.parametrize(("buckets", "jump"), [(2, 0.1), (16, 0.04), (16, 0.004), (500, 0.003)])
def test_the_jumps_of_a_bucketed_feature_show_in_the_rates(wrap, buckets, jump):
    def model(x):
        return x[:, 0] - jump * (buckets * x[:, 0]).floor().clamp(max=buckets - 1) + x[:, 1]

    x = rows(4000, 2, dtype=torch.float64)

    def share(step):
        return (model(x + torch.tensor([step, 0])) < model(x)).double().mean().item()

    report = audit(wrap(model), {0: 1}, x, samples=4096)
    most = max(share(step) for step in np.geomspace(1e-4, 0.1, 50))
    assert min(report.data_rate, report.box_rate) > 0.6 * most
    assert report.data_rate.item() == pytest.approx(
        share(report.step.item()), abs=0.1 * most + 0.04
    )
